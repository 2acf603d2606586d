#pragma once

/// \file
/// ncclpp's background threads, and the ways in which they wait for each other.

#include <ncclpp/detail/base/clock.hpp>
#include <ncclpp/detail/base/process.hpp>
#include <ncclpp/log.hpp>

#include <poll.h>
#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Something that happens once, and that threads can wait for.
class latch {
 public:
  void open() noexcept {
    const std::lock_guard lock{mutex_};
    open_ = true;
    opened_.notify_all();
  }

  [[nodiscard]] bool is_open() const noexcept { return open_; }

  void wait() const { wait_for(no_timeout); }

  /// Returns whether it opened in time.
  NCCLPP_COLD bool wait_for(milliseconds limit) const {
    const countdown deadline{limit};
    std::unique_lock lock{mutex_};
    while (!open_ && !deadline.expired()) opened_.wait_until(lock, deadline.next_check());
    return open_;
  }

 private:
  mutable std::mutex mutex_;
  mutable std::condition_variable opened_;
  std::atomic<bool> open_{false};
};

/// Ends the pause of one thread that otherwise works at intervals.
class wakeup_event {
 public:
  void notify() noexcept {
    const std::lock_guard lock{mutex_};
    notified_ = true;
    woken_.notify_one();
  }

  void wait_for(milliseconds limit) {
    const clock::time_point deadline = after(clock::now(), limit);
    std::unique_lock lock{mutex_};
    while (!notified_ && woken_.wait_until(lock, deadline) == std::cv_status::no_timeout) {
    }
    notified_ = false;
  }

 private:
  std::mutex mutex_;
  std::condition_variable woken_;
  bool notified_ = false;
};

/// A lock that is seldom contended. It costs one atomic instruction, where a mutex costs two and
/// two calls. A thread that has to wait soon yields, and then sleeps.
class spin_lock {
 public:
  void lock() noexcept {
    if (!lock_if_free()) wait_and_lock();
  }
  /// The first attempt. For polling, try_lock() is cheaper.
  [[nodiscard]] bool lock_if_free() noexcept { return !held_.exchange(true); }
  [[nodiscard]] bool try_lock() noexcept {
    return !held_.load(std::memory_order_relaxed) && !held_.exchange(true);
  }
  void unlock() noexcept { held_.store(false, std::memory_order_release); }

  /// This and lock() are sequentially consistent. So if one thread locks and then reads a flag,
  /// while another sets the flag and then calls this, at least one of them sees the other.
  [[nodiscard]] bool is_held() const noexcept { return held_.load(); }

 private:
  NCCLPP_COLD void wait_and_lock() noexcept {
    poll_until([this] { return try_lock(); });
  }

  std::atomic<bool> held_{false};
};

/// Every thread that ncclpp starts is of one of these kinds.
enum class thread_kind : std::uint8_t {
  watchdog,  ///< Enforces the deadlines of the process. It never calls CUDA or NCCL.
  probe,     ///< Asks one GPU which calls have finished.
  channel,   ///< Talks to the other ranks of a job or team.
  task,      ///< Does one thing that may block for ever, so that its starter can give up on it.
};

/// The thread's name in a debugger or in `top`.
constexpr const char* thread_name(thread_kind kind) noexcept {
  switch (kind) {
    case thread_kind::watchdog: return "ncclpp-watchdog";
    case thread_kind::probe: return "ncclpp-probe";
    case thread_kind::channel: return "ncclpp-channel";
    case thread_kind::task: break;
  }
  return "ncclpp-task";
}

/// glibc gives a thread its heap, and the thread-local variables of a library from dlopen, only at
/// their first use. By then the address space may be used up, and for the latter it then aborts.
inline void claim_thread_memory() noexcept {
  void* const volatile first = std::malloc(1);
  std::free(first);
  [[maybe_unused]] const volatile bool in_this_library = current_thread.in_failure_handler;
  [[maybe_unused]] const volatile int in_the_cxx_library = std::uncaught_exceptions();
}

/// Runs `body` on a detached thread, which can be abandoned inside a driver call that never
/// returns. The thread receives none of the program's signals. Returns false if the system refuses
/// to start a thread.
[[nodiscard]] NCCLPP_COLD inline bool start_thread(thread_kind kind,
                                                   std::function<void()> body) noexcept {
  struct start {
    thread_kind kind;
    std::function<void()> body;

    static void* run(void* argument) {
      auto* const self = static_cast<start*>(argument);
      pthread_setname_np(pthread_self(), thread_name(self->kind));
      claim_thread_memory();
      self->body();
      delete self;
      return nullptr;
    }
  };
  auto* const argument = new (std::nothrow) start{kind, std::move(body)};
  if (argument == nullptr) return false;

  sigset_t blocked;
  sigset_t previous;
  sigfillset(&blocked);
  // The program's crash handlers must still see a crash.
  for (const int own : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&blocked, own);
  pthread_sigmask(SIG_BLOCK, &blocked, &previous);
  pthread_t thread{};
  const bool started = pthread_create(&thread, nullptr, start::run, argument) == 0;
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);

  if (started) {
    pthread_detach(thread);
  } else {
    delete argument;
  }
  return started;
}

/// The same for a thread that must work when memory has run out. It returns once the thread has
/// claimed its memory, or after a second.
[[nodiscard]] NCCLPP_COLD inline bool start_lasting_thread(thread_kind kind,
                                                           std::function<void()> body) {
  const auto running = std::make_shared<latch>();
  const bool started = start_thread(kind, [running, run = std::move(body)] {
    running->open();
    run();
  });
  if (started) running->wait_for(milliseconds{1000});
  return started;
}

[[nodiscard]] inline bool start_task(std::function<void()> body) noexcept {
  return start_thread(thread_kind::task, std::move(body));
}

/// The same, but returns a latch that opens when `body` has returned, or null in place of false.
[[nodiscard]] NCCLPP_COLD inline std::shared_ptr<latch> start_awaitable_task(
    std::function<void()> body) {
  auto done = std::make_shared<latch>();
  const bool started = start_task([done, run = std::move(body)] {
    run();
    done->open();
  });
  return started ? done : nullptr;
}

/// Logs for a thread that has a deadline to keep, although standard error may be a full pipe or the
/// log handler stuck. Without a thread or memory for that, it passes the handler by, and
/// writes to standard error if that has room.
NCCLPP_COLD inline void log_without_blocking(std::string_view message) noexcept {
  std::shared_ptr<latch> done;
  if_memory_allows(
      [&] { done = start_awaitable_task([line = std::string{message}] { log(line); }); });
  pollfd standard_error{fileno(stderr), POLLOUT, 0};
  if (done) {
    done->wait_for(milliseconds{100});
  } else if (::poll(&standard_error, 1, 0) == 1) {
    write_to_standard_error(message);
  }
}

}  // namespace detail
NCCLPP_END_NAMESPACE
