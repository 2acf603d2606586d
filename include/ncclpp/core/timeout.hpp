#pragma once

#include <ncclpp/core/check.hpp>

#include <chrono>
#include <optional>
#include <string_view>

NCCLPP_BEGIN_NAMESPACE

/// Turns a deadline off.
inline constexpr std::chrono::milliseconds no_timeout = (std::chrono::milliseconds::max)();

namespace detail {

using clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

/// `start + limit`, or the end of time if that would overflow.
constexpr clock::time_point after(clock::time_point start, milliseconds limit) noexcept {
  constexpr clock::time_point never = (clock::time_point::max)();
  return limit >= std::chrono::duration_cast<milliseconds>(never - start) ? never : start + limit;
}

inline milliseconds elapsed_since(clock::time_point start) noexcept {
  return std::chrono::duration_cast<milliseconds>(clock::now() - start);
}

/// Reads "90", "90s", "1.5min" or "500ms", in any case, with spaces around number and unit.
std::optional<milliseconds> parse_duration(std::string_view raw);

/// Never refuses, so that making an `options` cannot; making a communicator does.
milliseconds default_timeout(const char* variable);

void check_timeout_variables(const error_context& context);

void check_timeout(milliseconds limit, const error_context& context,
                   const char* name = "a timeout");

}  // namespace detail
NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/core/timeout.ipp>
#endif
