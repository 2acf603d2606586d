#pragma once

#include <ncclpp/core/timeout.hpp>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Paces a polling loop: it spins at first, and then oversleeps by about 1% of the time waited.
class backoff {
 public:
  void pause() noexcept {
    using std::chrono::microseconds;
    const clock::duration waited = clock::now() - start_;
    if (waited < microseconds{50}) return;
    if (waited < microseconds{5000}) return std::this_thread::yield();
    std::this_thread::sleep_for((std::min)(waited / 128, clock::duration{microseconds{2000}}));
  }

 private:
  clock::time_point start_ = clock::now();
};

/// Polls until `done` is true, and returns false if `limit` passes first.
template <class Done>
bool poll_until(Done done, milliseconds limit = no_timeout) {
  if (done()) return true;
  const clock::time_point deadline = after(clock::now(), limit);
  for (backoff pace; !done(); pace.pause()) {
    if (clock::now() >= deadline) return false;
  }
  return true;
}

/// Counts the threads that are using something, so that it can be closed to newcomers and freed
/// once they have left.
class gate {
 public:
  [[nodiscard]] bool enter() noexcept {
    if ((word_.fetch_add(1, std::memory_order_acquire) & closed) == 0) return true;
    leave();
    return false;
  }

  void leave() noexcept { word_.fetch_sub(1, std::memory_order_release); }

  void close() noexcept { word_.fetch_or(closed); }

  [[nodiscard]] bool is_open() const noexcept { return (word_.load() & closed) == 0; }

  [[nodiscard]] bool empty() const noexcept { return (word_.load() & ~closed) == 0; }

  /// Inside the gate for a scope, unless it is closed.
  class pass {
   public:
    explicit pass(gate& through) noexcept : gate_(through.enter() ? &through : nullptr) {}
    pass(const pass&) = delete;
    pass& operator=(const pass&) = delete;
    ~pass() {
      if (gate_ != nullptr) gate_->leave();
    }
    explicit operator bool() const noexcept { return gate_ != nullptr; }

   private:
    gate* gate_;
  };

 private:
  static constexpr std::uint32_t closed = 1U << 31U;
  std::atomic<std::uint32_t> word_{0};
};

/// Wakes a thread that otherwise works at its own pace.
class doorbell {
 public:
  void ring() noexcept {
    const std::lock_guard lock{mutex_};
    rung_ = true;
    woken_.notify_one();
  }

  void wait_for(milliseconds limit) {
    std::unique_lock lock{mutex_};
    woken_.wait_until(lock, after(clock::now(), limit), [this] { return rung_; });
    rung_ = false;
  }

 private:
  std::mutex mutex_;
  std::condition_variable woken_;
  bool rung_ = false;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
