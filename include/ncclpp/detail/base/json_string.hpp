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

/// A JSON string, whatever the bytes. It has no control character, so it is also safe to log.
NCCLPP_COLD inline std::string json_string(std::string_view raw) {
  std::string out = "\"";
  const auto escape = [&](unsigned char code) {
    constexpr const char* digits = "0123456789abcdef";
    out += {'\\', 'u', '0', '0', digits[code / 16], digits[code % 16]};
  };
  for (std::size_t step = 1; !raw.empty(); raw.remove_prefix(step)) {
    const auto byte = static_cast<unsigned char>(raw.front());
    step = 1;
    if (byte == '"' || byte == '\\') {
      out += {'\\', raw.front()};
    } else if (byte < 0x20 || byte == 0x7F) {
      escape(byte);
    } else if (byte < 0x80) {
      out += raw.front();
    } else if (const std::size_t length = multibyte_length(raw)) {
      step = length;
      const auto second = static_cast<unsigned char>(raw[1]);
      if (byte == 0xC2 && second < 0xA0) {
        escape(second);  // U+0080 to U+009F control a terminal too.
      } else {
        out += raw.substr(0, length);
      }
    } else {
      out += "\\ufffd";
    }
  }
  return out + '"';
}

}  // namespace detail
NCCLPP_END_NAMESPACE
