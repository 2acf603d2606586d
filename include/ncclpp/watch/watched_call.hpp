#pragma once

/// \file
/// The steps that put a call under its communicator's deadline, in order: enter, prepare, begin,
/// (the call itself,) finish, leave. The communicator's GPU must be current for prepare and finish.

#include <ncclpp/watch/monitor.hpp>

#include <algorithm>
#include <memory>
#include <utility>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Becomes the one thread that may call NCCL, unless the communicator has failed or, for all but
/// its teardown, is closing.
[[nodiscard]] inline bool try_enter(monitor& m, bool teardown = false) noexcept {
  const auto usable = [&] { return !m.failed() && (teardown || !m.closing.is_open()); };
  if (in_forked_child() || !usable()) return false;
  m.call_mutex.lock();
  if (usable() && m.nccl_gate.is_open()) return true;
  m.call_mutex.unlock();
  return false;
}

inline void enter(monitor& m, const error_context& context) {
  // The gate closes only after a failure or a close, so this throws.
  while (!try_enter(m)) m.throw_if_unusable(context);
}

inline void leave(monitor& m) noexcept { m.call_mutex.unlock(); }

/// Follows leave. Up to NCCL 2.26 the job of a non-blocking call lives in its caller's
/// thread-local storage, so a caller that gave up on it stays until the abort has joined it.
inline void linger(monitor& m) noexcept {
  if (m.link.nonblocking && m.failed() && !thread_scopes.in_failure_handler) {
    m.flags_raised.wait_for(handler_limit + milliseconds{1000});
  }
}

/// Leaves at the end of a scope.
class entered {
 public:
  explicit entered(monitor& m) noexcept : monitor_(m) {}
  entered(const entered&) = delete;
  entered& operator=(const entered&) = delete;
  ~entered() {
    leave(monitor_);
    linger(monitor_);
  }

 private:
  monitor& monitor_;
};

/// Not one that an exception cancelled: the program has dealt with that, and is trying again.
inline bool stops_other_calls(const std::shared_ptr<failure>& found) noexcept {
  return found && !(found->cancelled && found->orphaned);
}

/// Refuses to send the other ranks what a failed call left behind.
NCCLPP_COLD inline void refuse_spoiled_input(const connection& link, call_range calls) {
  for (const pending_call& call : calls) {
    const bool root_only = call.kind == call_kind::broadcast || call.kind == call_kind::scatter;
    if (call.in == nullptr || (root_only && call.peer != link.rank)) continue;
    const bool every_share = call.kind == call_kind::reduce_scatter ||
                             call.kind == call_kind::all_to_all || call.kind == call_kind::scatter;
    const auto shares = static_cast<std::size_t>(every_share ? link.size : 1);
    const auto found =
        failures().find(byte_range{call.in, call.count * size_of(call.type) * shares});
    if (stops_other_calls(found)) found->raise();
  }
}

/// The failure, if any, of another communicator whose garbage is ahead on the call's streams.
NCCLPP_COLD inline std::shared_ptr<failure> upstream_failure(const monitor& m) {
  for (const marked_stream& marked : m.call_streams) {
    auto found = failures().find(marked.stream.id);
    if (stops_other_calls(found)) return found;
  }
  return nullptr;
}

/// A failure from now on finds the calls. One since `prepare` may not have.
inline void fail_if_downstream(monitor& m) {
  if (!failures().any()) return;
  if (const auto upstream = upstream_failure(m)) m.inherit(upstream->cause);
}

NCCLPP_COLD inline void refuse_spoiled(const monitor& m, call_range calls) {
  if (const auto upstream = upstream_failure(m)) upstream->raise();
  refuse_spoiled_input(m.link, calls);
}

inline void add_stream(monitor& m, stream_info stream, const error_context& context) {
  if (stream.id == unknown_stream) {
    NCCLPP_CALL(m.link.api, context, cudaStreamGetId, stream.handle, &stream.id);
  }
  m.call_streams.push_back({stream});
}

inline bool is_capturing(const monitor& m, cudaStream_t stream, stream_calls cuda,
                         const error_context& context) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(m.link.api, cuda.is_capturing(stream, &status), "cudaStreamIsCapturing", context);
  return status != cudaStreamCaptureStatusNone;
}

/// The part of `prepare` for calls that will run now, once m.call_streams lists their streams.
inline void admit(monitor& m, call_range calls, const error_context& context) {
  if (failures().any()) refuse_spoiled(m, calls);
  m.events.reserve(m.call_streams.size(), context);
}

/// All that can refuse the calls. Returns whether they are being captured.
inline bool prepare(monitor& m, call_range calls, stream_calls cuda, const error_context& context) {
  m.call_streams.clear();
  bool captured = false;
  cudaStream_t previous = nullptr;
  for (const pending_call& call : calls) {
    cudaStream_t handle = call.stream.handle;
    if (handle == std::exchange(previous, handle)) continue;
    const auto same = [&](const marked_stream& known) { return known.stream.handle == handle; };
    if (&call != calls.first && std::any_of(m.call_streams.begin(), m.call_streams.end(), same))
      continue;
    const bool capturing = is_capturing(m, handle, cuda, context);
    if (&call != calls.first && capturing != captured) {
      refuse(context, "some of the group's streams are being captured, and some are not");
    }
    captured = capturing;
    if (!captured) add_stream(m, call.stream, context);
  }
  if (captured) {
    m.note_capture();
  } else {
    admit(m, calls, context);
  }
  return captured;
}

/// Runs checks that leave the communicator as it was, unless they find that its GPU is lost.
template <class Checks>
void fail_on_device_fault(monitor& m, const error_context& context, Checks checks) {
  try {
    checks();
  } catch (const device_fault_error& caught) {
    m.fail(fault_of(caught, context));
    m.throw_if_failed();
    throw;
  }
}

/// Starts the clock. From here on the calls count, so whatever goes wrong fails the communicator.
inline void begin(monitor& m, call_range calls, bool captured) {
  m.calls.begin(calls, m.call_streams, captured ? call_state::captured : call_state::enqueued);
  fail_if_downstream(m);
}

inline void tell_peers(monitor& m, call_range calls) {
  if (m.channel()) m.channel()->note(calls.first, calls.size, sizeof(pending_call));
}

inline void confirm_with_peers(monitor& m) {
  if (m.channel() && m.settings().check_calls == call_check::strict) m.channel()->confirm();
}

/// Marks the end of the calls on their streams. Returns the ticket of the last mark.
inline ticket finish(monitor& m, stream_calls cuda, const error_context& context) {
  for (marked_stream& marked : m.call_streams) {
    marked.event = m.events.take();
    const cudaError_t code = cuda.record_event(marked.event, marked.stream.handle);
    if (code != cudaSuccess) m.fail(cuda_fault(m.link.api, code, "cudaEventRecord", context));
  }
  const ticket last = m.calls.end(m.call_streams);
  fail_if_downstream(m);
  return last;
}

/// Sees a call that returned `result` through to its end, and fails the communicator on an error.
NCCLPP_COLD inline void settle(monitor& m, ncclResult_t result, const char* call,
                               const error_context& context) {
  if (result == ncclInProgress) result = m.link.settle([&] { return m.failed(); });
  if (result == ncclSuccess || m.failed()) return;
  m.report(communicator_fault(m.link, result, call, context));
}

}  // namespace detail
NCCLPP_END_NAMESPACE
