#pragma once

#include <ncclpp/core/log.hpp>
#include <ncclpp/core/timeout.hpp>

#include <algorithm>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The deadline of a rendezvous, and the one log line of a long wait.
class wait_limit {
 public:
  explicit wait_limit(milliseconds timeout, milliseconds warn_after = no_timeout)
      : deadline_{after(start_, timeout)}, warning_{after(start_, warn_after)} {}

  clock::time_point deadline() const noexcept { return deadline_; }
  bool expired() const noexcept { return clock::now() >= deadline_; }
  milliseconds waited() const noexcept { return elapsed_since(start_); }

  /// `limit`, or the time left if that is less.
  milliseconds at_most(milliseconds limit) const noexcept {
    const auto left = std::chrono::ceil<milliseconds>(deadline_ - clock::now());
    return std::clamp(left, milliseconds{1}, limit);
  }

  /// Logs whom `rank` waits for, once that is due. Returns when to look at the clock again.
  template <class Describe>
  clock::time_point remind(int rank, Describe awaited) {
    if (clock::now() >= warning_) {
      warning_ = (clock::time_point::max)();
      log(text("connect on rank ", rank, " has waited ", waited(), " for ", awaited()));
    }
    return (std::min)(deadline_, warning_);
  }

 private:
  clock::time_point start_ = clock::now();
  clock::time_point deadline_;
  clock::time_point warning_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
