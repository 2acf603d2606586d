#pragma once

/// \file
/// Living in somebody else's process: forks, exit and background threads.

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

NCCLPP_SHARED inline std::atomic<bool> forked_flag{false};

/// Whether this is a child of a process that owned CUDA resources. They are the parent's: CUDA
/// does not work here, our threads are gone and our locks may be held, so owners release nothing.
inline bool in_forked_child() noexcept { return forked_flag.load(std::memory_order_relaxed); }

/// Called by whatever first comes to own a CUDA resource.
inline void watch_for_fork() noexcept {
  [[maybe_unused]] static const int once =
      pthread_atfork(nullptr, nullptr, [] { forked_flag.store(true); });
}

/// The thread that is running exit(), once ncclpp knows of it.
NCCLPP_SHARED inline std::atomic<std::thread::id> exiting_thread{std::thread::id{}};

/// Called before throwing because exit() has closed a communicator. On any other thread the
/// exception may have no handler, and turn a clean exit into a crash, so it lets the exit go first.
inline void yield_to_exit() noexcept {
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
  bool wait_for(milliseconds limit) const {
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

/// Runs a function when the scope ends.
template <class Function>
class at_scope_exit {
 public:
  explicit at_scope_exit(Function function) : function_(std::move(function)) {}
  at_scope_exit(const at_scope_exit&) = delete;
  at_scope_exit& operator=(const at_scope_exit&) = delete;
  ~at_scope_exit() { function_(); }

 private:
  Function function_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
