#pragma once

/// \file
/// Orders the copies, waits and frees of the light headers behind the calls of all communicators,
/// and ends them by the deadline even if an abort cannot stop a call. These are bodies of the
/// runtime_hooks.

#include <ncclpp/detail/cuda/allocation.hpp>
#include <ncclpp/detail/runtime/stop.hpp>
#include <ncclpp/detail/runtime/wait.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// How long a kernel gets to end after its abort, before it counts as one that cannot be stopped.
inline constexpr milliseconds abort_grace{500};

/// Waits until the markers up to `newest` are reached, or an abort has stopped their calls. Returns
/// false if it could not, or if this thread must not wait for it.
inline bool await_end_or_abort(owned_comm& comm, marker_id newest) noexcept {
  if (comm.look_for_reset()) return true;
  device_scope gpu{comm.api};
  if (!comm.failed() && NCCLPP_TRY(comm.api, gpu.try_enter(comm.device)) == cudaSuccess) {
    const relaxed_capture relaxed{comm.api};
    poll_until([&] {
      // An error is left for the probe to find again.
      return NCCLPP_TRY(comm.api, comm.events.poll(/*thorough=*/false, newest)) != cudaSuccess ||
             comm.failed() || !comm.calls.outstanding(newest);
    });
  }
  if (!comm.failed()) return true;
  // A failure handler would be waiting for the abort, which waits for the handler.
  if (current_thread.in_failure_handler) return false;
  // The abort may be waiting for a frozen rank, which must not hold up the error of options::stop.
  if (was_stopped(comm) && !comm.failure_state().thrown && !comm.releasing().is_open())
    return false;
  if (!comm.releasing().wait_for(handler_limit + milliseconds{1000})) return false;
  const milliseconds grace = comm.survived_abort ? milliseconds{} : abort_grace;
  if (poll_until([&] { return !is_still_running(comm); }, grace)) return true;
  comm.survived_abort = true;
  return false;
}

/// Gives their markers to this thread's deferred calls, and to another's that bear on this use of
/// `stream` and `access`.
NCCLPP_COLD inline void mark_deferred_calls(const stream_info& stream, const memory_query& access,
                                            const error_context& context) {
  for (std::size_t next = 0; const auto comm = registry().next(next);) {
    if (!comm->calls.has_unmarked() || !comm->usable()) continue;
    if (in_raw_group() || comm->fail_if_reset()) continue;
    const call_tracker::relation deferred =
        comm->calls.deferred_and(stream.handle != nullptr ? stream.identify() : stream.id, access);
    if (!deferred.launched && !deferred.on_stream && !deferred.conflict) continue;
    if (current_thread.group != nullptr) {
      // A fence would join this group. The thread has marked its own calls before it.
      if (deferred.on_stream || !deferred.conflict) continue;
      refuse(context,
             "a call inside another thread's ncclGroupStart uses this memory on another stream. "
             "Wait for it before this group");
    }
    device_scope gpu{comm->api, comm->device, context};
    if (call_lock lock = comm->try_lock()) {
      mark_deferred(*comm, lock, gpu, &stream, /*waits=*/false, context);
    }
  }
}

/// The same as order_behind_calls, for the calls that have reached their streams.
inline void order_behind_markers(const stream_info& stream, const memory_query& access,
                                 const error_context& context) {
  mark_deferred_calls(stream, access, context);
  for (std::size_t next = 0; const auto comm = registry().next(next);) {
    for (std::size_t index = 0, count = comm->calls.stream_count(); index < count; ++index) {
      const call_tracker::candidate last = comm->calls.last_conflict(index, access, stream.id);
      if (last.event == nullptr) continue;
      if (comm->look_for_reset()) break;
      // To wait for a failed call on the GPU would taint the stream.
      if (comm->failed() && await_end_or_abort(*comm, last.id)) break;
      check(comm->api, comm->events.make_wait(stream.handle, last.event), "cudaStreamWaitEvent",
            context);
      note_dependency(stream, last.stream, last.time);
    }
  }
}

/// See order_behind_calls in cuda/stream_order.hpp.
inline void order_behind_owned_calls(const stream_info& stream, memory_access access,
                                     const error_context& context) {
  if (in_forked_child()) return;
  const bool captured = is_capturing(stream.cuda(), stream.handle, context);
  if (graph_state* const graph = graph_state::being_captured()) {
    captured_work& work = captured_work::of(*graph);
    work.order_behind_calls(stream, captured, access, context);
    if (captured) work.add_copy(access);
  }
  if (!captured) order_behind_markers(stream, {access}, context);
}

/// See runtime_hooks::await_writers.
inline void await_writers(const stream_info& reader, byte_range memory,
                          const error_context& context) {
  if (in_forked_child()) return;
  const memory_access access{memory, {}};
  if (graph_state* const graph = graph_state::being_captured()) {
    captured_work::of(*graph).order_behind_calls(reader, /*captured=*/false, access, context);
  }
  mark_deferred_calls(reader, {access}, context);
  for (std::size_t next = 0; const auto comm = registry().next(next);) {
    for (std::size_t index = 0, count = comm->calls.stream_count(); index < count; ++index) {
      const call_tracker::candidate last = comm->calls.last_conflict(index, {access});
      if (last.event == nullptr || comm->failed() || comm->fail_if_reset()) continue;
      const device_scope gpu{comm->api, comm->device, context};
      await_markers(*comm, last.id, last.stream);
    }
  }
}

/// Once a failure has been dealt with, it taints nothing. Its kernel may still never end.
inline void refuse_if_stuck(stream_id stream, milliseconds waited, const error_context& context) {
  for (std::size_t next = 0; const auto comm = registry().next(next);) {
    if (waited < comm->timeout.load() || !is_still_running(*comm, stream)) continue;
    refuse<timeout_error>(context, "timed out after ", comm->timeout.load(),
                          ". The stream still holds a call of a communicator that has failed, and "
                          "the abort has not stopped it. The failure was: ",
                          comm->failure_state().cause.message);
  }
}

/// See runtime_hooks::poll_while_calls_run.
inline cudaError_t poll_while_calls_run(const cuda_table& cuda, const stream_info& stream,
                                        cudaEvent_t event, clock::time_point as_of,
                                        const error_context& context) {
  if (in_forked_child()) return cudaErrorNotReady;
  mark_deferred_calls(stream, {}, context);
  bool any_busy = false;
  for (std::size_t next = 0; const auto comm = any_busy ? nullptr : registry().next(next);) {
    any_busy = comm->calls.busy();
  }
  if (!any_busy) return cudaErrorNotReady;

  const auto query = [&] {
    return event != nullptr ? cuda.cudaEventQuery(event) : cuda.cudaStreamQuery(stream.handle);
  };
  cudaError_t code = query();
  if (code != cudaErrorNotReady) return code;
  // The stream itself might never be empty, if another thread keeps adding to it.
  cudaEvent_t own = nullptr;
  const at_scope_exit destroy{[&] {
    if (own != nullptr) NCCLPP_TRY(cuda, cuda.cudaEventDestroy(own));
  }};
  if (event == nullptr) {
    NCCLPP_CALL(cuda, context, cudaEventCreateWithFlags, &own, cudaEventDisableTiming);
    // This fails for a raw stream of another GPU than the current one.
    if (NCCLPP_TRY(cuda, cuda.cudaEventRecord(own, stream.handle)) == cudaSuccess) event = own;
  }

  const stream_id id = stream.handle != nullptr ? stream.identify() : stream.id;
  const clock::time_point start = clock::now();
  const auto done = [&] {
    code = query();
    if (code == cudaErrorNotReady) throw_if_tainted(id, as_of);
    return code != cudaErrorNotReady;
  };
  while (!poll_until(done, abort_grace)) {
    if (id != unknown_stream) refuse_if_stuck(id, elapsed_since(start), context);
  }
  return code;
}

/// See runtime_hooks::defer_free.
inline bool defer_free(int device, const pending_free& free, bool forced) {
  try {
    if (!forced) mark_deferred_calls({nullptr}, {}, {"free", {}});
  } catch (const error&) {
    // The communicator has failed, which the next line finds.
  }
  return registry().defer_free(device, free, forced || registry().any_still_running(device));
}

/// See runtime_hooks::await_calls.
inline bool await_calls(int device, byte_range memory) noexcept {
  const memory_query freed{{{}, memory}};
  try {
    mark_deferred_calls({nullptr}, freed, {"free", {}});
  } catch (const std::exception&) {
    // The free itself waits for the GPU.
  }
  for (std::size_t next = 0; const auto comm = registry().next(next);) {
    marker_id newest = comm->device == device ? comm->calls.newest_marker() : 0;
    for (std::size_t index = 0, count = comm->calls.stream_count(); index < count; ++index) {
      newest = (std::max)(newest, comm->calls.last_conflict(index, freed).id);
    }
    if (comm->calls.outstanding(newest) && !await_end_or_abort(*comm, newest)) return false;
  }
  return true;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
