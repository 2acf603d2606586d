#pragma once

#include <ncclpp/watch/gate.hpp>

#include <atomic>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// A lock for books that every call writes and other threads seldom read. Uncontended, it costs one
/// atomic instruction where a mutex costs two and two calls. A waiter soon yields, and then sleeps.
class spin_lock {
 public:
  void lock() noexcept {
    if (held_.exchange(true, std::memory_order_acquire)) wait_and_lock();
  }

  void unlock() noexcept { held_.store(false, std::memory_order_release); }

 private:
  NCCLPP_COLD void wait_and_lock() noexcept {
    poll_until([this] {
      return !held_.load(std::memory_order_relaxed) &&
             !held_.exchange(true, std::memory_order_acquire);
    });
  }

  std::atomic<bool> held_{false};
};

}  // namespace detail
NCCLPP_END_NAMESPACE
