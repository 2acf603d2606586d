#pragma once

#include <ncclpp/core/call_site.hpp>

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

inline void append(std::string& out, std::string_view piece) { out += piece; }

template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
void append(std::string& out, Integer piece) {
  if constexpr (std::is_same_v<Integer, char>) {
    out += piece;
  } else {
    out += std::to_string(piece);
  }
}

/// "train.cpp:637"
inline void append(std::string& out, call_site where) {
  const std::string_view path = where.file;
  out += path.substr(path.rfind('/') + 1);
  out += ':';
  out += std::to_string(where.line);
}

/// "250 ms", "1.5 s", "10 min". Built from integers, so the locale has no say.
inline void append(std::string& out, std::chrono::milliseconds span) {
  const std::int64_t ms = span.count();
  if (ms < 1000) {
    out += std::to_string(ms) + " ms";
    return;
  }
  const bool minutes = ms >= 120'000;
  const std::int64_t tenths = ms / (minutes ? 6000 : 100);
  out += std::to_string(tenths / 10);
  if (tenths % 10 != 0) out += '.' + std::to_string(tenths % 10);
  out += minutes ? " min" : " s";
}

/// Joins strings, integers, call sites and milliseconds into a message.
template <class... Pieces>
NCCLPP_COLD std::string text(const Pieces&... pieces) {
  std::string out;
  (append(out, pieces), ...);
  return out;
}

/// `raw` without the white space around it.
inline std::string_view trimmed(std::string_view raw) noexcept {
  constexpr std::string_view space = " \t\r\n";
  const auto first = raw.find_first_not_of(space);
  if (first == std::string_view::npos) return {};
  return raw.substr(first, raw.find_last_not_of(space) - first + 1);
}

}  // namespace detail
NCCLPP_END_NAMESPACE
