#pragma once

/// \file
/// Time limits: their arithmetic, the variables that set them, and polling under one.

#include <ncclpp/detail/base/check.hpp>

#include <sched.h>

#include <atomic>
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

/// Measures the time in which the process runs, so that no deadline passes while a job is
/// suspended. Nothing tells a process that it was stopped. So whoever waits under a limit reads
/// this clock at least every `reading_interval`, and a longer gap between two readings counts only
/// in part.
class running_clock {
 public:
  static constexpr milliseconds reading_interval{50};

  /// Only the difference between two readings means anything. It is thread-safe and takes no lock,
  /// which a forked child could find held.
  NCCLPP_COLD clock::duration now() noexcept {
    // The clock is read first, so that a thread which is held up here sees no gap that is not one.
    const clock::duration real = clock::now().time_since_epoch();
    for (clock::duration skipped = skipped_;;) {
      clock::duration latest = latest_;
      const clock::duration excess = real - skipped - latest - longest_gap;
      if (excess > clock::duration{}) {
        if (!skipped_.compare_exchange_strong(skipped, skipped + excess)) continue;
        skipped += excess;
      }
      const clock::duration reading = real - skipped;
      while (latest < reading && !latest_.compare_exchange_weak(latest, reading)) {
      }
      return latest < reading ? reading : latest;
    }
  }

 private:
  static constexpr clock::duration longest_gap = milliseconds{125};

  std::atomic<clock::duration> skipped_{clock::duration{}};  // The time that has not counted.
  std::atomic<clock::duration> latest_{clock::duration{}};   // The highest reading so far.
};

NCCLPP_SHARED inline running_clock running_time;

/// What options::stop points to.
using stop_flag = std::atomic<bool>;

inline bool is_set(const stop_flag* stop) noexcept { return stop != nullptr && *stop; }

/// A time limit that counts running time. It begins when it is made, and ends early with `stop`.
class countdown {
 public:
  explicit countdown(milliseconds limit, const stop_flag* stop = nullptr) noexcept
      : limit_(limit),
        start_(limit == no_timeout ? clock::duration{} : running_time.now()),
        stop_(stop) {}

  [[nodiscard]] const stop_flag* stop() const noexcept { return stop_; }

  /// Zero or less once it has expired.
  [[nodiscard]] milliseconds left() const noexcept {
    if (is_set(stop_)) return {};
    if (limit_ == no_timeout) return no_timeout;
    return limit_ - std::chrono::duration_cast<milliseconds>(running_time.now() - start_);
  }

  [[nodiscard]] bool expired() const noexcept { return left() <= milliseconds::zero(); }

  /// When a thread that sleeps must wake up to ask again.
  [[nodiscard]] clock::time_point next_check() const noexcept {
    const milliseconds rest = left();
    const bool distant =
        (rest != no_timeout || stop_ != nullptr) && rest > running_clock::reading_interval;
    return after(clock::now(), distant ? running_clock::reading_interval : rest);
  }

 private:
  milliseconds limit_;
  clock::duration start_;
  const stop_flag* stop_;
};

/// The milliseconds in a unit, which is in lower case, or 0 if it is none.
inline double unit_length(std::string_view unit) noexcept {
  if (unit.size() > 2 && unit.back() == 's') unit.remove_suffix(1);  // A plural.
  if (unit == "ms" || unit == "msec" || unit == "millisecond") return 1;
  if (unit == "s" || unit == "sec" || unit == "second") return 1e3;
  if (unit == "m" || unit == "min" || unit == "minute") return 6e4;
  if (unit == "h" || unit == "hr" || unit == "hour") return 36e5;
  return unit == "d" || unit == "day" ? 864e5 : 0;
}

/// Reads "90", "30sec", "10m", "1.5h", "1h30m", "500ms" or "off", in any case, with spaces around
/// numbers and units. A number without a unit is in seconds, and must stand alone.
NCCLPP_COLD inline std::optional<milliseconds> parse_duration(std::string_view raw) {
  const std::string lower = lower_case(trimmed(raw));
  if (lower == "off" || lower == "none" || lower == "never" || lower == "inf") return no_timeout;
  constexpr std::string_view numerals = "0123456789.";
  double total = 0;
  for (std::string_view rest = lower; !rest.empty();) {
    const std::string_view number = rest.substr(0, rest.find_first_not_of(numerals));
    rest.remove_prefix(number.size());
    const std::string_view unit = rest.substr(0, rest.find_first_of(numerals));
    rest.remove_prefix(unit.size());
    const double length = number == lower ? 1e3 : unit_length(trimmed(unit));
    const std::size_t point = number.find('.');
    if (length == 0 || number.empty() || number == "." || point != number.rfind('.')) return {};

    double digits = 0;
    double scale = 1;
    for (std::size_t i = 0; i < number.size(); ++i) {
      if (i != point) digits = digits * 10 + (number[i] - '0');
      if (i > point) scale *= 10;
    }
    total += digits * length / scale;
  }
  if (!(total >= 1)) return std::nullopt;
  return total < 1e15 ? milliseconds{static_cast<milliseconds::rep>(total)} : no_timeout;
}

inline constexpr milliseconds usual_timeout = std::chrono::minutes{10};

/// The default for a deadline, or nothing if the variable holds nonsense.
inline std::optional<milliseconds> timeout_from(const char* variable) {
  const char* const value = std::getenv(variable);
  if (value == nullptr || trimmed(value).empty()) return usual_timeout;
  return parse_duration(value);
}

/// Ignores a bad value, so that constructing `options` cannot throw. Making a communicator
/// reports it, through check_timeout_variables.
inline milliseconds default_timeout(const char* variable) {
  return timeout_from(variable).value_or(usual_timeout);
}

inline void check_timeout_variables(const error_context& context) {
  for (const char* variable : {"NCCLPP_TIMEOUT", "NCCLPP_CONNECT_TIMEOUT"}) {
    if (timeout_from(variable)) continue;
    refuse(context, variable, " is \"", printable(trimmed(std::getenv(variable)), 128),
           "\", which is not a positive duration such as 90, 30s, 10m, 1.5h or 500ms, nor off");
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
  const countdown deadline{limit};
  while (!done()) {
    const std::int64_t waited_ns = std::chrono::nanoseconds{clock::now() - start}.count();
    if (waited_ns >= 50'000 && deadline.expired()) return false;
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
