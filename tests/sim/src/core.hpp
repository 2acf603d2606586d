// The simulator's scheduler.
//
// One mutex guards all state, and everything declared in src/ expects it to be held. Whatever can
// block is a poll function: it does what it can and says whether it has finished. Polls run on
// whichever thread next settles the machine, so they must not depend on the calling thread.
#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

namespace ncclpp::sim::detail {

using clock = std::chrono::steady_clock;
using poll_function = std::function<bool()>;

/// Thrown inside an API function to make it return the code.
struct cuda_failure {
  cudaError_t code;
};
struct nccl_failure {
  ncclResult_t code;
};

inline void require(bool condition, cudaError_t code = cudaErrorInvalidValue) {
  if (!condition) throw cuda_failure{code};
}

/// Writes a call's result through the program's pointer.
template <class Out, class Value>
void store(Out* out, const Value& value) {
  require(out != nullptr);
  *out = value;
}

/// For the simulator's own threads, which take no signals.
std::mutex& big_lock();
/// For any other thread. Its signals are blocked for as long as it has the lock, because a handler
/// may call exit(), whose handlers and destructors call the simulator again.
void lock_without_signals();
void unlock_and_restore_signals();

/// Holds the lock, and marks the thread as inside the simulator.
class entry {
 public:
  entry();
  ~entry();
  entry(const entry&) = delete;
  entry& operator=(const entry&) = delete;
};

/// Whether this thread runs the simulator's code. Needs no lock.
bool& inside_flag() noexcept;

/// Says that state has changed. The machine settles shortly, on another thread.
void kick();
void kick_at(clock::time_point when);
/// Runs streams and wakes waiters until nothing more can happen.
void settle();
/// Blocks, with the lock released, until the poll has finished.
void wait(const poll_function& done);
/// The same, but gives up at the deadline and returns false.
bool wait_until(const poll_function& done, clock::time_point deadline);
bool is_blocked_in(std::string_view function);
/// Makes every blocked call fail.
void cancel_waits();

/// In a forked child: forgets the threads that did not survive.
void forget_threads();

/// Starts a detached thread that takes no signals. It begins without the lock.
void spawn(std::function<void()> body);

/// One step of a poll that may be too slow to run under the lock.
class task {
 public:
  /// Starts `body` on the first call, and returns whether it has finished. It runs at once if it
  /// touches few bytes, and otherwise on a worker, so it must own all that it uses.
  template <class Body>
  bool run(std::size_t bytes, Body&& body) {
    if (finished_) return *finished_;
    if (done_) return true;
    if (bytes > inline_limit) {
      offload(std::forward<Body>(body));
      return false;
    }
    body();
    return done_ = true;
  }

  /// Whether a worker is still running the body.
  [[nodiscard]] bool busy() const { return finished_ && !*finished_; }

 private:
  static constexpr std::size_t inline_limit = std::size_t{256} * 1024;
  void offload(std::function<void()> body);

  bool done_ = false;
  std::shared_ptr<bool> finished_;
};

/// A number that is never handed out twice, and is safe to show as an opaque pointer.
std::uintptr_t next_id();

template <class Handle>
Handle to_handle(std::uintptr_t id) {
  return reinterpret_cast<Handle>(id);
}
inline std::uintptr_t to_id(const void* handle) { return reinterpret_cast<std::uintptr_t>(handle); }

}  // namespace ncclpp::sim::detail
