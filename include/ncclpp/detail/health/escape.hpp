#pragma once

/// \file
/// Makes outside text, which may hold any bytes, safe for a terminal and for JSON.

#include <ncclpp/core/json_string.hpp>

#include <fmt/format.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

NCCLPP_BEGIN_NAMESPACE
namespace health::detail {

struct character {
  std::optional<std::uint32_t> code;  // null for a byte that is not valid UTF-8
  std::size_t size = 1;
};

inline character first_character(std::string_view text) {
  const auto byte = [&](std::size_t i) -> std::uint32_t {
    return static_cast<unsigned char>(text[i]);
  };
  if (byte(0) < 0x80) return {byte(0)};
  const std::size_t size = ncclpp::detail::multibyte_length(text);
  if (size == 0) return {};
  std::uint32_t code = byte(0) & (0x7fU >> size);
  for (std::size_t i = 1; i < size; ++i) code = code << 6 | (byte(i) & 0x3f);
  return {code, size};
}

// Control characters, and those that break lines or change the direction of writing.
inline bool steers_display(std::uint32_t code) {
  return code < 0x20 || (code >= 0x7f && code < 0xa0) || code == 0x61c || code == 0x200e ||
         code == 0x200f || (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
}

inline std::string printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const character next = first_character(text);
    const std::string_view bytes = text.substr(0, next.size);
    if (next.code && !steers_display(*next.code)) {
      out += bytes;
    } else {
      for (const char byte : bytes)
        out += fmt::format("\\x{:02x}", static_cast<unsigned char>(byte));
    }
    text.remove_prefix(next.size);
  }
  return out;
}

// A JSON string in plain ASCII. An invalid byte becomes the replacement character.
inline std::string json_string(std::string_view text) {
  std::string out = "\"";
  while (!text.empty()) {
    const character next = first_character(text);
    const std::uint32_t code = next.code.value_or(0xfffd);
    if (code == '"' || code == '\\') out += '\\';
    if (code >= 0x20 && code < 0x7f) {
      out += static_cast<char>(code);
    } else if (code < 0x10000) {
      out += fmt::format("\\u{:04x}", code);
    } else {
      out += fmt::format("\\u{:04x}\\u{:04x}", 0xd800 + ((code - 0x10000) >> 10),
                         0xdc00 + (code & 0x3ff));
    }
    text.remove_prefix(next.size);
  }
  return out + '"';
}

}  // namespace health::detail
NCCLPP_END_NAMESPACE
