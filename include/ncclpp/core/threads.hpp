#pragma once

/// \file
/// ncclpp's background threads, and how they wait for each other and for exit().

#include <ncclpp/core/timeout.hpp>

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The thread that is running exit(), once ncclpp knows of it.
NCCLPP_SHARED inline std::atomic<std::thread::id> exiting_thread{std::thread::id{}};

/// Called before throwing because exit() has closed a communicator. On any other thread the
/// exception may have no handler, and turn a clean exit into a crash, so it lets the exit go first.
NCCLPP_COLD inline void yield_to_exit() noexcept {
  const std::thread::id exiting = exiting_thread;
  if (exiting == std::thread::id{} || exiting == std::this_thread::get_id()) return;
  std::this_thread::sleep_for(std::chrono::seconds{5});
}

/// Something that happens once, and that threads can wait for.
class latch {
 public:
  void open() noexcept {
    const std::lock_guard lock{mutex_};
    open_ = true;
    opened_.notify_all();
  }

  [[nodiscard]] bool is_open() const noexcept { return open_; }

  void wait() const {
    std::unique_lock lock{mutex_};
    opened_.wait(lock, [this] { return is_open(); });
  }

  /// Returns whether it opened in time.
  NCCLPP_COLD bool wait_for(milliseconds limit) const {
    std::unique_lock lock{mutex_};
    return opened_.wait_until(lock, after(clock::now(), limit), [this] { return is_open(); });
  }

 private:
  mutable std::mutex mutex_;
  mutable std::condition_variable opened_;
  std::atomic<bool> open_{false};
};

/// Runs `task` on a thread that nobody joins, so that it can be abandoned inside a driver that
/// never returns. The thread takes none of the program's signals. Returns false if the system has
/// no thread to give. `name` has at most 15 characters.
[[nodiscard]] inline bool start_thread(const char* name, std::function<void()> task) noexcept {
  sigset_t blocked;
  sigset_t previous;
  sigfillset(&blocked);
  // Crash handlers must still see a crash.
  for (const int own : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&blocked, own);
  pthread_sigmask(SIG_BLOCK, &blocked, &previous);
  bool started = true;
  try {
    std::thread([name, task = std::move(task)] {
      pthread_setname_np(pthread_self(), name);
      task();
    }).detach();
  } catch (const std::exception&) {
    started = false;
  }
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  return started;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
