#pragma once

#include <ncclpp/detail/base/text.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The length of the well-formed UTF-8 sequence of two or more bytes that `raw` starts with, or 0.
inline std::size_t multibyte_length(std::string_view raw) noexcept {
  const auto byte = [&](std::size_t i) {
    return i < raw.size() ? static_cast<unsigned char>(raw[i]) : 0U;
  };
  const unsigned lead = byte(0);
  if (lead < 0xC2 || lead > 0xF4) return 0;
  const unsigned low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const unsigned high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  if (byte(1) < low || byte(1) > high) return 0;
  const std::size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  for (std::size_t i = 2; i < length; ++i) {
    if ((byte(i) & 0xC0U) != 0x80) return 0;
  }
  return length;
}

/// A JSON string, whatever the bytes.
inline std::string json_string(std::string_view raw) {
  std::string out = "\"";
  for (std::size_t step = 1; !raw.empty(); raw.remove_prefix(step)) {
    const auto byte = static_cast<unsigned char>(raw.front());
    step = 1;
    if (byte == '"' || byte == '\\') {
      out += {'\\', raw.front()};
    } else if (byte < 0x20 || byte == 0x7F) {
      out += text("\\u00", byte / 16, "0123456789abcdef"[byte % 16]);
    } else if (byte < 0x80) {
      out += raw.front();
    } else if (const std::size_t length = multibyte_length(raw)) {
      out += raw.substr(0, step = length);
    } else {
      out += "\\ufffd";
    }
  }
  return out + '"';
}

}  // namespace detail
NCCLPP_END_NAMESPACE
