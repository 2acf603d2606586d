#pragma once

#include <charconv>
#include <cstddef>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

/// A command line of whole numbers, each with a default.
class arguments {
 public:
  arguments(int argc, char** argv, const char* usage)
      : words_(argv + 1, argv + argc), usage_(usage) {}

  /// Takes the next word, if it is `flag`.
  bool flag(std::string_view flag) {
    if (next_ == words_.size() || words_[next_] != flag) return false;
    ++next_;
    return true;
  }

  /// Takes the next word, unless there is none or it is a flag.
  int number(int otherwise, int least = 1) {
    if (next_ == words_.size() || words_[next_].substr(0, 2) == "--") return otherwise;
    const std::string_view word = words_[next_++];
    int value = 0;
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
    require(error == std::errc{} && end == word.data() + word.size() && value >= least);
    return value;
  }

  /// Takes the next word, which must be there.
  std::string word() {
    require(next_ < words_.size());
    return std::string{words_[next_++]};
  }

  void finish() const { require(next_ == words_.size()); }

  void require(bool holds) const {
    if (!holds) throw std::invalid_argument(std::string{"usage: "} + usage_);
  }

 private:
  std::vector<std::string_view> words_;
  const char* usage_;
  std::size_t next_ = 0;
};

/// The number of elements in a matrix.
inline std::size_t elements(int rows, int columns = 1) {
  return static_cast<std::size_t>(rows) * static_cast<std::size_t>(columns);
}
