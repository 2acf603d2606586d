#pragma once

#include <ncclpp/watch/gate.hpp>

#include <atomic>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// A lock that every call takes and other threads seldom want. Uncontended, it costs one
/// atomic instruction where a mutex costs two and two calls. A waiter soon yields, and then sleeps.
class spin_lock {
 public:
  void lock() noexcept {
    if (held_.exchange(true)) wait_and_lock();
  }

  [[nodiscard]] bool try_lock() noexcept {
    return !held_.load(std::memory_order_relaxed) && !held_.exchange(true);
  }

  void unlock() noexcept { held_.store(false, std::memory_order_release); }

  /// Sequentially consistent, as locking is: of a thread that locks and then reads a flag, and one
  /// that sets the flag and then asks this, at least one sees the other.
  [[nodiscard]] bool is_held() const noexcept { return held_.load(); }

 private:
  NCCLPP_COLD void wait_and_lock() noexcept {
    poll_until([this] { return try_lock(); });
  }

  std::atomic<bool> held_{false};
};

}  // namespace detail
NCCLPP_END_NAMESPACE
