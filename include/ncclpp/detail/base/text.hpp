#pragma once

/// \file
/// Builds messages without iostreams or fmt, both of which are slow to compile.

#include <ncclpp/errors.hpp>

#include <cstdio>
#include <cstring>
#include <initializer_list>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// One argument of `text`. It may refer to the caller's string, so it must not be stored.
class piece {
 public:
  piece(std::string_view words) noexcept : piece(words.data(), words.size()) {}
  piece(const std::string& words) noexcept : piece(words.data(), words.size()) {}
  piece(const char* words) noexcept : piece(kind::c_string, 0, words) {}
  piece(call_site where) noexcept : piece(kind::site, where.line, where.file) {}
  piece(std::chrono::milliseconds duration) noexcept : piece(kind::duration, duration.count()) {}
  template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
  piece(Integer number) noexcept
      : piece(std::is_same_v<Integer, char> ? kind::letter
              : std::is_signed_v<Integer>   ? kind::integer
                                            : kind::natural,
              static_cast<long long>(number)) {}

  /// Numbers go through snprintf, because std::to_string is far more code to compile.
  NCCLPP_COLD void append_to(std::string& out) const {
    char digits[32] = "";
    switch (kind_) {
      case kind::words: out.append(words_, static_cast<std::size_t>(number_)); return;
      case kind::c_string: out.append(words_); return;
      case kind::letter: out.append(1, static_cast<char>(number_)); return;
      case kind::integer: (void)std::snprintf(digits, sizeof digits, "%lld", number_); break;
      case kind::natural:
        (void)std::snprintf(digits, sizeof digits, "%llu",
                            static_cast<unsigned long long>(number_));
        break;
      case kind::site:
        out.append(file_name(words_));
        (void)std::snprintf(digits, sizeof digits, ":%lld", number_);
        break;
      case kind::duration: print_duration(digits, number_); break;
    }
    out.append(digits);
  }

 private:
  enum class kind : std::uint8_t { words, c_string, letter, integer, natural, site, duration };

  piece(kind what, long long number, const char* words = nullptr) noexcept
      : words_(words), number_(number), kind_(what) {}
  piece(const char* words, std::size_t size) noexcept
      : piece(kind::words, static_cast<long long>(size), words) {}

  static const char* file_name(const char* path) noexcept {
    const char* const slash = std::strrchr(path, '/');
    return slash != nullptr ? slash + 1 : path;
  }

  /// "250 ms", "1.5 s" or "10 min". It uses integers only, so the locale has no effect.
  static void print_duration(char (&out)[32], long long ms) noexcept {
    const bool minutes = ms >= 120'000;
    const char* const unit = minutes ? "min" : "s";
    const long long tenths = ms / (minutes ? 6000 : 100);
    if (ms < 1000) {
      (void)std::snprintf(out, sizeof out, "%lld ms", ms);
    } else if (tenths % 10 == 0) {
      (void)std::snprintf(out, sizeof out, "%lld %s", tenths / 10, unit);
    } else {
      (void)std::snprintf(out, sizeof out, "%lld.%lld %s", tenths / 10, tenths % 10, unit);
    }
  }

  const char* words_;
  long long number_;  // For kind::words, their length.
  kind kind_;
};

NCCLPP_COLD inline void append(std::string& out, std::initializer_list<piece> pieces) {
  for (const piece& each : pieces) each.append_to(out);
}

NCCLPP_COLD inline std::string join(std::initializer_list<piece> pieces) {
  std::string out;
  append(out, pieces);
  return out;
}

/// Joins strings, integers, call sites and milliseconds into a message. It takes them by value, so
/// that literals of all lengths share one instantiation.
template <class... Pieces>
NCCLPP_COLD std::string text(Pieces... pieces) {
  return join({pieces...});
}

/// `raw` without the white space around it.
inline std::string_view trimmed(std::string_view raw) noexcept {
  constexpr std::string_view space = " \t\r\n";
  const auto first = raw.find_first_not_of(space);
  if (first == std::string_view::npos) return {};
  return raw.substr(first, raw.find_last_not_of(space) - first + 1);
}

/// `raw` with its ASCII letters in lower case, whatever the locale.
inline std::string lower_case(std::string_view raw) {
  std::string out{raw};
  for (char& letter : out) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return out;
}

/// From `start` on, puts spaces in place of the characters that control a terminal.
NCCLPP_COLD inline void make_printable(std::string& out, std::size_t start = 0) noexcept {
  for (std::size_t i = start; i < out.size(); ++i) {
    const auto byte = static_cast<unsigned char>(out[i]);
    const auto next = static_cast<unsigned char>(out[i + 1]);
    if (byte < 0x20 || byte == 0x7f) out[i] = ' ';
    if (byte == 0xc2 && next >= 0x80 && next < 0xa0) out[i] = out[i + 1] = ' ';  // C1, in UTF-8.
  }
}

/// At most `limit` bytes of `raw`, made printable.
NCCLPP_COLD inline std::string printable(std::string_view raw,
                                         std::size_t limit = std::string_view::npos) {
  std::string out{raw.substr(0, limit)};
  make_printable(out);
  if (raw.size() > limit) out.replace(limit - 3, 3, "...");
  return out;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
