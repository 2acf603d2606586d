#pragma once

/// \file
/// How streams, buffers and graphs reach the runtime without including it.
///
/// An aborted collective leaves garbage in its output, and its stream still reports success. Such
/// memory and streams are *tainted*, and every wait and copy to the host must ask whether it
/// touched any. Only the runtime knows, and it installs these hooks when it makes its first
/// communicator. Until then nothing can be tainted, and the functions here do nothing.

#include <ncclpp/detail/base/clock.hpp>
#include <ncclpp/detail/base/process.hpp>

#include <atomic>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// CUDA's id of a stream. Unlike a handle, it is never reused.
using stream_id = unsigned long long;
inline constexpr stream_id unknown_stream = ~stream_id{0};

class graph_state;
class pending_free;
struct stream_info;

/// Function pointers, not virtual functions: g++ would guess the target of a virtual call, and
/// compile the runtime again in every file that can see it.
struct runtime_hooks {
  void (*throw_if_stream_tainted)(stream_id, clock::time_point as_of);
  void (*throw_if_memory_tainted)(byte_range);
  void (*forget_stream)(stream_id) noexcept;
  void (*forget_memory)(byte_range) noexcept;
  void (*note_dependency)(stream_id waiter, stream_id source, clock::time_point as_of);
  void (*retire_finished)(int device) noexcept;
  void (*begin_wait)(int device);
  void (*end_wait)(int device) noexcept;
  /// Puts the thread's deferred calls (see call/raw_group.hpp) under their deadline, if it can.
  void (*mark_deferred)(const error_context&);
  /// See cuda/stream_order.hpp.
  void (*order_behind_calls)(const stream_info&, memory_access, const error_context&);
  /// Waits on the host until the calls that write `memory` have finished or failed.
  void (*await_writers)(const stream_info& reader, byte_range memory, const error_context&);
  /// Polls an event that was recorded on a stream at the time `as_of`, or else the stream itself,
  /// and throws as soon as that is tainted: CUDA's own wait would not end if an abort cannot stop a
  /// kernel. It returns cudaErrorNotReady at once if no call is unfinished.
  cudaError_t (*poll_while_calls_run)(const cuda_table&, const stream_info&, cudaEvent_t,
                                      clock::time_point as_of, const error_context&);
  /// Waits for the calls on that GPU, and for any that use `memory`. Returns false if one cannot be
  /// stopped, so that freeing would block for ever.
  bool (*await_calls)(int device, byte_range memory) noexcept;
  /// Takes over `free`, and returns true, if `forced` or a communicator has unfinished work on that
  /// GPU.
  bool (*defer_free)(int device, const pending_free& free, bool forced);
  void (*end_capture)(graph_state&) noexcept;
  /// The program may launch it without ncclpp.
  void (*note_native_graph)(graph_state&) noexcept;
  /// Launches a graph under the deadlines of the communicators that it captured.
  void (*launch_graph)(graph_state&, const stream_info&, const error_context&);
};

inline const runtime_hooks* hooks() noexcept {
  return this_process.hooks.load(std::memory_order_acquire);
}

NCCLPP_COLD inline void call_mark_deferred(const char* operation, call_site where) {
  if (hooks() != nullptr) hooks()->mark_deferred({operation, where});
}

/// Comes before a group or capture, inside which the thread's deferred calls cannot be marked.
inline void mark_own_deferred_calls(const char* operation, call_site where) {
  if (NCCLPP_UNLIKELY(current_thread.deferred != nullptr)) call_mark_deferred(operation, where);
}

inline bool any_tainted() noexcept { return this_process.any_tainted.load(); }

/// Follows a wait for work on that GPU, or on any if negative, and precedes its check for taints.
/// The calls that have finished by now are then not tainted if their communicator fails later.
inline void retire_finished(int device) noexcept {
  if (const runtime_hooks* const runtime = hooks()) runtime->retire_finished(device);
}

/// Throws the failure, if there is one, that taints what `stream` held at the time `as_of`.
inline void throw_if_tainted(stream_id stream,
                             clock::time_point as_of = (clock::time_point::max)()) {
  if (any_tainted()) hooks()->throw_if_stream_tainted(stream, as_of);
}

inline void throw_if_tainted(byte_range memory) {
  if (any_tainted()) hooks()->throw_if_memory_tainted(memory);
}

/// For a stream that is being destroyed.
inline void clear_taint(stream_id stream) noexcept {
  if (any_tainted()) hooks()->forget_stream(stream);
}

/// For memory that has just been freed or allocated.
inline void clear_taint(byte_range memory) noexcept {
  if (any_tainted()) hooks()->forget_memory(memory);
}

/// Spans a wait for the GPU and the checks after it. Meanwhile another thread may catch a failure
/// and destroy its communicator, which clears the taint; this thread still finds it.
class wait_scope {
 public:
  /// `device` is negative if it is not known.
  explicit wait_scope(int device) : hooks_(hooks()), device_(device) {
    if (hooks_ != nullptr) hooks_->begin_wait(device);
  }
  wait_scope(const wait_scope&) = delete;
  wait_scope& operator=(const wait_scope&) = delete;
  ~wait_scope() {
    if (hooks_ != nullptr) hooks_->end_wait(device_);
  }

 private:
  const runtime_hooks* hooks_;
  int device_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
