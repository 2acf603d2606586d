#pragma once

#include <ncclpp/core/text.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// "250 ms", "1.5 s", "10 min". Built from integers, so the locale has no say.
inline void append_span(std::string& out, std::chrono::milliseconds span) {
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

NCCLPP_INLINE void piece::append_to(std::string& out) const {
  switch (kind_) {
    case kind::words:
      out += words_;
      break;
    case kind::letter:
      out += static_cast<char>(number_);
      break;
    case kind::integer:
      out += std::to_string(number_);
      break;
    case kind::natural:
      out += std::to_string(static_cast<std::uint64_t>(number_));
      break;
    case kind::site:
      out += words_.substr(words_.rfind('/') + 1);
      out += ':';
      out += std::to_string(number_);
      break;
    case kind::span:
      append_span(out, std::chrono::milliseconds{number_});
      break;
  }
}

NCCLPP_COLD NCCLPP_INLINE std::string join(std::initializer_list<piece> pieces) {
  std::string out;
  for (const piece& each : pieces) each.append_to(out);
  return out;
}

NCCLPP_INLINE std::string_view trimmed(std::string_view raw) noexcept {
  constexpr std::string_view space = " \t\r\n";
  const auto first = raw.find_first_not_of(space);
  if (first == std::string_view::npos) return {};
  return raw.substr(first, raw.find_last_not_of(space) - first + 1);
}

}  // namespace detail
NCCLPP_END_NAMESPACE
