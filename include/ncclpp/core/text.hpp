#pragma once

#include <ncclpp/core/call_site.hpp>

#include <chrono>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// One part of a message. It refers to a string, and is not for keeping.
class piece {
 public:
  piece(std::string_view words) noexcept : words_(words) {}
  piece(const std::string& words) noexcept : words_(words) {}
  piece(const char* words) noexcept : words_(words) {}
  piece(call_site where) noexcept : piece(kind::site, where.line, where.file) {}
  piece(std::chrono::milliseconds span) noexcept : piece(kind::span, span.count()) {}
  template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
  piece(Integer number) noexcept
      : piece(std::is_same_v<Integer, char> ? kind::letter
              : std::is_signed_v<Integer>   ? kind::integer
                                            : kind::natural,
              static_cast<std::int64_t>(number)) {}

  void append_to(std::string& out) const;

 private:
  enum class kind : std::uint8_t { words, letter, integer, natural, site, span };

  piece(kind what, std::int64_t number, std::string_view words = {}) noexcept
      : words_(words), number_(number), kind_(what) {}

  std::string_view words_;
  std::int64_t number_ = 0;
  kind kind_ = kind::words;
};

std::string join(std::initializer_list<piece> pieces);

/// Joins strings, integers, call sites and milliseconds into a message.
template <class... Pieces>
NCCLPP_COLD std::string text(const Pieces&... pieces) {
  return join({piece{pieces}...});
}

/// `raw` without the white space around it.
std::string_view trimmed(std::string_view raw) noexcept;

}  // namespace detail
NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/core/text.ipp>
#endif
