#pragma once

/// \file
/// Reading /proc and /sys under a replaceable root. Whatever cannot be read comes back empty.

#include <ncclpp/detail/base/text.hpp>

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>

NCCLPP_BEGIN_NAMESPACE
namespace health::detail {

using ncclpp::detail::trimmed;

inline bool starts_with(std::string_view text, std::string_view prefix) {
  return text.substr(0, prefix.size()) == prefix;
}

// The pieces between any of the separators, without empty ones.
inline std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> pieces;
  while (!text.empty()) {
    const std::size_t end = (std::min)(text.find_first_of(separators), text.size());
    if (end > 0) pieces.emplace_back(text.substr(0, end));
    text.remove_prefix((std::min)(end + 1, text.size()));
  }
  return pieces;
}

// The number at the start of the text.
template <class Integer = std::uint64_t>
std::optional<Integer> number(std::string_view text, int base = 10) {
  text = trimmed(text);
  if (base == 16 && starts_with(text, "0x")) text.remove_prefix(2);
  Integer value{};
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), value, base);
  return parsed.ec == std::errc{} ? std::optional{value} : std::nullopt;
}

// The rest of the first line that starts with the label.
inline std::string field(std::string_view text, std::string_view label) {
  for (const std::string& line : split(text, "\n")) {
    if (starts_with(line, label)) return std::string{trimmed(line.substr(label.size()))};
  }
  return {};
}

class file_tree {
 public:
  explicit file_tree(std::string root = {}) : root_{std::move(root)} {
    while (!root_.empty() && root_.back() == '/') root_.pop_back();
  }

  std::string locate(const std::string& path) const { return root_ + path; }

  bool exists(const std::string& path) const { return ::access(locate(path).c_str(), F_OK) == 0; }

  std::string read(const std::string& path, std::size_t limit = std::size_t{1} << 20) const {
    std::string text;
    const int file = ::open(locate(path).c_str(), O_RDONLY | O_CLOEXEC);
    if (file < 0) return text;
    std::array<char, 16384> block{};
    while (text.size() < limit) {
      const ssize_t got = ::read(file, block.data(), (std::min)(block.size(), limit - text.size()));
      if (got < 0 && errno == EINTR) continue;
      if (got <= 0) break;
      text.append(block.data(), static_cast<std::size_t>(got));
    }
    ::close(file);
    return text;
  }

  std::string line(const std::string& path) const { return std::string{trimmed(read(path))}; }

  // A link's target; null if it cannot be read, with the reason in errno.
  std::optional<std::string> link(const std::string& path) const {
    std::array<char, 4096> target{};
    const ssize_t size = ::readlink(locate(path).c_str(), target.data(), target.size());
    if (size < 0) return std::nullopt;
    return std::string{target.data(), static_cast<std::size_t>(size)};
  }

  // A directory's entries, sorted. Sets `*denied` if permission is what was lacking.
  std::vector<std::string> list(const std::string& path, bool* denied = nullptr) const {
    std::vector<std::string> names;
    DIR* directory = ::opendir(locate(path).c_str());
    if (directory == nullptr) {
      if (denied != nullptr && (errno == EACCES || errno == EPERM)) *denied = true;
      return names;
    }
    while (const dirent* entry = ::readdir(directory)) {
      if (entry->d_name[0] != '.') names.emplace_back(entry->d_name);
    }
    ::closedir(directory);
    std::sort(names.begin(), names.end());
    return names;
  }

 private:
  std::string root_;
};

}  // namespace health::detail
NCCLPP_END_NAMESPACE
