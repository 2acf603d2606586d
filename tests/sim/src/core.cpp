#include "core.hpp"

#include <pthread.h>
#include <semaphore.h>

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <cstring>
#include <deque>
#include <thread>
#include <utility>
#include <vector>

#include "call.hpp"
#include "stream.hpp"

namespace ncclpp::sim::detail {
namespace {

// Work that nobody waits for starts this late. That keeps streams visibly asynchronous, and lets
// one wake-up serve a burst of calls.
constexpr std::chrono::microseconds launch_latency{200};
constexpr clock::time_point never = clock::time_point::max();

/// Wakes a thread of the program, which takes signals while it sleeps. A condition variable would
/// take the lock again before the signals could be blocked.
class wakeup {
 public:
  wakeup() { sem_init(&semaphore_, 0, 0); }
  ~wakeup() { sem_destroy(&semaphore_); }
  wakeup(const wakeup&) = delete;
  wakeup& operator=(const wakeup&) = delete;

  void notify_one() { sem_post(&semaphore_); }

  /// Releases the lock meanwhile. It may return early.
  void sleep_until(clock::time_point deadline) {
    unlock_and_restore_signals();
    if (deadline == never) {
      sem_wait(&semaphore_);
    } else {
      const std::chrono::nanoseconds end =
          std::chrono::system_clock::now().time_since_epoch() + (deadline - clock::now());
      const timespec limit{end.count() / std::nano::den, end.count() % std::nano::den};
      sem_timedwait(&semaphore_, &limit);
    }
    lock_without_signals();
  }

 private:
  sem_t semaphore_{};
};

struct waiter {
  const poll_function* done = nullptr;
  const function_record* function = nullptr;
  wakeup wake;
  bool finished = false;
  bool cancelled = false;
};

struct scheduler {
  std::mutex lock;
  std::vector<waiter*> waiters;
  bool changed = false;

  bool engine_started = false;
  clock::time_point alarm = never;
  std::vector<clock::time_point> timers;
  std::condition_variable engine_wake;

  std::deque<std::function<void()>> chores;
  std::size_t idle_workers = 0;
  std::condition_variable worker_wake;
};

// Never destroyed: static destructors and detached threads still call in during exit.
scheduler& the_scheduler() {
  static auto* const instance = new scheduler;
  return *instance;
}

thread_local sigset_t signals_before_lock;
// A thread that takes no signals anyway is spared a system call, a quarter of a short call's time.
thread_local bool signals_changed;

/// All that can be blocked, except those of a faulting instruction.
sigset_t asynchronous_signals() {
  sigset_t set{};
  sigfillset(&set);
  for (const int other : {SIGKILL, SIGSTOP, SIGSEGV, SIGBUS, SIGFPE, SIGILL})
    sigdelset(&set, other);
  return set;
}

void sleep_on(std::condition_variable& condition, clock::time_point deadline = never) {
  std::unique_lock<std::mutex> held{big_lock(), std::adopt_lock};
  // NOLINTBEGIN(bugprone-spuriously-wake-up-functions): every caller loops
  if (deadline == never) {
    condition.wait(held);
  } else {
    condition.wait_until(held, deadline);
  }
  // NOLINTEND(bugprone-spuriously-wake-up-functions)
  held.release();
}

void run_engine() {
  const entry held;
  scheduler& s = the_scheduler();
  for (;;) {
    const auto now = clock::now();
    if (now < s.alarm) {
      sleep_on(s.engine_wake, s.alarm);
      continue;
    }
    s.timers.erase(
        std::remove_if(s.timers.begin(), s.timers.end(), [&](auto when) { return when <= now; }),
        s.timers.end());
    s.alarm = s.timers.empty() ? never : *std::min_element(s.timers.begin(), s.timers.end());
    settle();
  }
}

void set_alarm(clock::time_point when) {
  scheduler& s = the_scheduler();
  if (when >= s.alarm) return;
  s.alarm = when;
  if (!std::exchange(s.engine_started, true)) spawn(run_engine);
  s.engine_wake.notify_one();
}

void run_worker() {
  const entry held;
  scheduler& s = the_scheduler();
  for (;;) {
    ++s.idle_workers;
    while (s.chores.empty()) sleep_on(s.worker_wake);
    --s.idle_workers;
    const std::function<void()> chore = std::move(s.chores.front());
    s.chores.pop_front();
    chore();
  }
}

}  // namespace

std::mutex& big_lock() { return the_scheduler().lock; }

bool& inside_flag() noexcept {
  thread_local bool flag = false;
  return flag;
}

void lock_without_signals() {
  sigset_t blocked = asynchronous_signals();
  pthread_sigmask(SIG_BLOCK, &blocked, &signals_before_lock);
  sigorset(&blocked, &blocked, &signals_before_lock);
  signals_changed = std::memcmp(&blocked, &signals_before_lock, sizeof blocked) != 0;
  big_lock().lock();
}

void unlock_and_restore_signals() {
  big_lock().unlock();
  if (signals_changed) pthread_sigmask(SIG_SETMASK, &signals_before_lock, nullptr);
}

entry::entry() {
  inside_flag() = true;
  lock_without_signals();
}

entry::~entry() {
  unlock_and_restore_signals();
  inside_flag() = false;
}

void kick() {
  if (in_forked_child()) return;
  // A change made during settle() is picked up there; any other needs the engine.
  if (!std::exchange(the_scheduler().changed, true)) set_alarm(clock::now() + launch_latency);
}

void kick_at(clock::time_point when) {
  the_scheduler().timers.push_back(when);
  set_alarm(when);
}

void settle() {
  scheduler& s = the_scheduler();
  for (bool again = true; again;) {
    s.changed = false;
    again = run_streams();
    for (waiter* w : s.waiters) {
      if (w->finished || !(*w->done)()) continue;
      w->finished = again = true;
      w->wake.notify_one();
    }
    again = again || s.changed;
  }
}

bool wait_until(const poll_function& done, clock::time_point deadline) {
  scheduler& s = the_scheduler();
  waiter self;
  self.done = &done;
  s.waiters.push_back(&self);
  settle();
  if (!self.finished) {
    self.function = this_thread().function;
    kick();  // for whoever waits to see this call blocked
  }
  while (!self.finished && clock::now() < deadline) self.wake.sleep_until(deadline);
  s.waiters.erase(std::find(s.waiters.begin(), s.waiters.end(), &self));
  require(!self.cancelled, cudaErrorContextIsDestroyed);
  return self.finished;
}

void wait(const poll_function& done) { wait_until(done, never); }

bool is_blocked_in(std::string_view function) {
  const auto& waiters = the_scheduler().waiters;
  return std::any_of(waiters.begin(), waiters.end(), [&](const waiter* w) {
    return !w->finished && w->function != nullptr && w->function->name == function;
  });
}

void cancel_waits() {
  for (waiter* w : the_scheduler().waiters) {
    w->finished = w->cancelled = true;
    w->wake.notify_one();
  }
}

void forget_threads() {
  scheduler& s = the_scheduler();
  s.waiters.clear();
  s.changed = s.engine_started = false;
  s.alarm = never;
  new (&s.engine_wake) std::condition_variable;  // the old one still counts the engine as waiting
}

void spawn(std::function<void()> body) {
  // It inherits the signal mask of this thread, which has the lock.
  std::thread{[run = std::move(body)] {
    pthread_setname_np(pthread_self(), "simulator");  // Or it would have its starter's name.
    run();
  }}.detach();
}

void task::offload(std::function<void()> body) {
  scheduler& s = the_scheduler();
  finished_ = std::make_shared<bool>(false);
  s.chores.emplace_back([body = std::move(body), finished = finished_] {
    big_lock().unlock();
    body();
    big_lock().lock();
    *finished = true;
    settle();
  });
  if (s.chores.size() > s.idle_workers) spawn(run_worker);
  s.worker_wake.notify_one();
}

std::uintptr_t next_id() {
  // Not a valid address, so that a program which looks inside a handle crashes.
  static std::uintptr_t last = std::uintptr_t{0x51} << 56U;
  return last += 16;
}

}  // namespace ncclpp::sim::detail
