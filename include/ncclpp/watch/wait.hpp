#pragma once

#include <ncclpp/watch/watched_call.hpp>

#include <mutex>
#include <optional>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Fails the communicator if NCCL has an asynchronous error. Any thread may call it.
inline void look_for_async_error(monitor& m) {
  ncclResult_t state = ncclSuccess;
  {
    // Asking a non-blocking communicator is no pure read, so it must not race with another asker.
    std::unique_lock only_asker{m.call_mutex, std::defer_lock};
    if (m.link.nonblocking && (m.native_taken || !only_asker.try_lock())) return;
    const gate::pass inside{m.nccl_gate};
    if (inside) state = m.link.state();
  }
  if (state == ncclSuccess || state == ncclInProgress || m.failed()) return;
  m.report(asynchronous_fault(m.link, state, m.current_context()));
}

/// Retires finished marks, and fails the communicator on a CUDA error. Needs what poll() needs.
inline void look_for_progress(monitor& m, bool thorough, ticket newest = any_ticket) {
  const cudaError_t code = m.events.poll(thorough, newest);
  if (code == cudaSuccess) return;
  m.fail(cuda_fault(m.link.api, code, "the work on the stream", m.current_context()));
}

/// Puts a mark on each of m.call_streams, and with `fenced` one behind all that NCCL has launched.
///
/// The marks of the calls themselves will not do. Inside the program's own ncclGroupStart, which
/// NCCL does not reveal, they went onto the stream before the kernels.
inline ticket mark_ends(monitor& m, bool fenced, const error_context& context) {
  if (fenced) add_stream(m, m.link.fence_stream(context), context);
  m.events.recycle();
  m.events.reserve(m.call_streams.size(), context);
  pending_call call = call_without_data(call_kind::wait, context.where);
  begin(m, {&call, 1}, /*captured=*/false);
  if (m.link.nonblocking) settle(m, ncclInProgress, "an earlier call", context);
  if (fenced && !m.failed()) settle(m, m.link.enqueue_fence(), "ncclGroupEnd", context);
  return finish(m, m.link.runtime_calls(), context);
}

/// Returns when the marks up to `newest` are reached, or the communicator has failed. The deadline
/// is the watchdog's to keep.
inline void await_marks(monitor& m, ticket newest, stream_id only = unknown_stream) {
  const relaxed_capture relaxed{m.link.api};
  poll_until([&] {
    look_for_progress(m, /*thorough=*/false, newest);
    return m.failed() || !m.calls.outstanding(newest, only);
  });
  look_for_async_error(m);
}

/// Lists in m.call_streams the streams to wait for. Returns whether others need a fence.
inline bool choose_unwaited(monitor& m, const error_context& context) {
  const bool complete = m.calls.take_unwaited(m.wait_streams);
  for (const auto& stream : m.wait_streams) {
    if (stream == nullptr || stream->released) continue;
    check_waitable(info_of(*stream), context);
    add_stream(m, info_of(*stream), context);
  }
  return !complete;
}

/// A wait in two halves, so that a team can start all of its members' before it blocks.
class wait_in_progress {
 public:
  /// For `stream`, or for all that the communicator has enqueued if that is null.
  wait_in_progress(monitor& m, const stream_info* stream, std::optional<milliseconds> limit,
                   const error_context& context)
      : monitor_(m), context_(context), override_(m.limits, limit) {
    m.throw_if_unusable(context);
    refuse_inside_group(context);
    if (thread_scopes.capture != nullptr && stream == nullptr) {
      refuse(context, "this waits, and the calls of the open capture do not run yet");
    }
    fail_on_device_fault(m, context, [&] { mark(stream); });
  }

  /// Blocks, and leaves it to the caller to look for a failure.
  void await() {
    if (monitor_.failed()) return;
    const device_scope scope{monitor_.link.api, monitor_.link.device, context_};
    await_marks(monitor_, newest_, only_);
  }

 private:
  void mark(const stream_info* stream) {
    monitor& m = monitor_;
    const error_context& context = context_;
    const device_scope scope{m.link.api, m.link.device, context};
    enter(m, context);
    const entered inside{m};
    const at_scope_exit unpin{[&] { m.wait_streams.clear(); }};
    m.call_streams.clear();
    try {
      if (stream != nullptr) {
        check_waitable(*stream, context);
        add_stream(m, *stream, context);
        only_ = m.call_streams.back().stream.id;
      }
      const bool fenced = stream == nullptr && choose_unwaited(m, context);
      for (const auto& marked : m.call_streams) failures().throw_if_failed(marked.stream.id);
      newest_ = mark_ends(m, fenced, context);
    } catch (...) {
      if (stream == nullptr) m.calls.distrust();
      throw;
    }
  }

  monitor& monitor_;
  error_context context_;
  deadlines::override_scope override_;
  ticket newest_ = 0;
  stream_id only_ = unknown_stream;
};

inline void wait(monitor& m, const stream_info* stream, std::optional<milliseconds> limit,
                 const error_context& context) {
  wait_in_progress{m, stream, limit, context}.await();
  m.throw_if_failed();
}

/// The wait of a borrowed communicator. It can give up, but cannot free the GPU.
inline void wait_unwatched(connection& link, const stream_info& stream, milliseconds limit,
                           const error_context& context) {
  const device_scope scope{link.api, link.device, context};
  check_waitable(stream, context);
  const relaxed_capture relaxed{link.api};
  cudaError_t code = cudaErrorNotReady;
  const auto done = [&] {
    const ncclResult_t state = link.state();
    if (state == ncclInProgress) return false;
    if (state != ncclSuccess) throw_fault(asynchronous_fault(link, state, context));
    code = link.api.cudaStreamQuery(stream.handle);
    return code != cudaErrorNotReady;
  };
  if (poll_until(done, limit)) return finish_wait(stream, code, "cudaStreamQuery", context);
  throw timeout_error(text(heading(context), "timed out after ", limit,
                           ". The communicator is borrowed, so its work is still on the GPU: its "
                           "owner must call ncclCommAbort"),
                      context);
}

}  // namespace detail
NCCLPP_END_NAMESPACE
