#pragma once

/// \file
/// Time limits: their arithmetic, the variables that set them, and polling under one.

#include <ncclpp/detail/base/check.hpp>

#include <sched.h>

#include <cstdlib>
#include <ctime>

NCCLPP_BEGIN_NAMESPACE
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
inline std::optional<milliseconds> parse_duration(std::string_view raw) {
  raw = trimmed(raw);
  double value = 0;
  double scale = 1;
  bool fraction = false;
  for (; !raw.empty(); raw.remove_prefix(1)) {
    if (raw.front() == '.' && !fraction) {
      fraction = true;
    } else if (raw.front() >= '0' && raw.front() <= '9') {
      value = value * 10 + (raw.front() - '0');
      if (fraction) scale *= 10;
    } else {
      break;
    }
  }
  std::string unit{trimmed(raw)};
  for (char& letter : unit) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  const double unit_ms = unit.empty() || unit == "s" ? 1e3 : unit == "min" ? 6e4 : unit == "ms";
  const double total = value * unit_ms / scale;
  if (!(total >= 1)) return std::nullopt;  // no digits, no such unit, or zero
  return total < 1e15 ? milliseconds{static_cast<milliseconds::rep>(total)} : no_timeout;
}

/// The default for a deadline, or nothing if the variable holds nonsense.
inline std::optional<milliseconds> timeout_from(const char* variable) {
  const char* const value = std::getenv(variable);
  if (value == nullptr || trimmed(value).empty()) return std::chrono::minutes{10};
  return parse_duration(value);
}

/// Ignores a bad value, so that constructing `options` cannot throw. Making a communicator
/// reports it, through check_timeout_variables.
inline milliseconds default_timeout(const char* variable) {
  return timeout_from(variable).value_or(std::chrono::minutes{10});
}

inline void check_timeout_variables(const error_context& context) {
  for (const char* variable : {"NCCLPP_TIMEOUT", "NCCLPP_CONNECT_TIMEOUT"}) {
    if (timeout_from(variable)) continue;
    refuse(context, variable, " is \"", trimmed(std::getenv(variable)),
           "\", which is not a positive duration such as 90, 90s, 1.5min or 500ms");
  }
}

inline void check_timeout(milliseconds limit, const error_context& context,
                          const char* name = "a timeout") {
  if (limit > milliseconds::zero()) return;
  refuse(context, name, " must be positive, and is ", limit,
         ". Use ncclpp::no_timeout to turn it off");
}

/// Polls until `done()` is true, and returns false if `limit` passes first. It spins at first, then
/// yields, and then sleeps for about 1% of the time that it has waited.
inline bool poll_until(function_ref<bool()> done, milliseconds limit = no_timeout) {
  if (done()) return true;
  const clock::time_point start = clock::now();
  const clock::time_point deadline = after(start, limit);
  while (!done()) {
    const clock::time_point now = clock::now();
    if (now >= deadline) return false;
    const std::int64_t waited_ns = std::chrono::nanoseconds{now - start}.count();
    if (waited_ns >= 5'000'000) {
      const timespec pause{0, waited_ns < 256'000'000 ? waited_ns / 128 : 2'000'000};
      nanosleep(&pause, nullptr);
    } else if (waited_ns >= 50'000) {
      sched_yield();
    }
  }
  return true;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
