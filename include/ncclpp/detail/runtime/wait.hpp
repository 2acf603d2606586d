#pragma once

/// \file
/// How the host waits for an owned communicator: it records new markers, and polls them.
///
/// The markers of the calls themselves are not enough. A wait also covers what follows the calls on
/// their streams, and the markers of deferred calls went onto the stream before the kernels did.

#include <ncclpp/detail/runtime/comm_registry.hpp>
#include <ncclpp/detail/runtime/nccl_config.hpp>
#include <ncclpp/detail/runtime/tracked_call.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Fails the communicator if NCCL has an asynchronous error. Any thread may call it.
inline void poll_async_error(owned_comm& comm) {
  ncclResult_t state = ncclSuccess;
  {
    // On a non-blocking communicator the query changes NCCL's state, so two must not race.
    call_lock only_caller{comm.call_mutex, std::defer_lock};
    if (comm.nonblocking && (comm.native_taken || !only_caller.try_lock())) return;
    const gate::guard handle_exists{comm.handle_gate};
    if (handle_exists) state = comm.async_state();
  }
  if (!is_error(state) || comm.failed()) return;
  comm.diagnose_and_fail(asynchronous_fault(comm, state, comm.current_context()));
}

/// As event_pool::poll, but a CUDA error fails the communicator.
inline void poll_markers(owned_comm& comm, bool thorough, marker_id newest = any_marker) {
  const cudaError_t code = comm.events.poll(thorough, newest);
  if (code == cudaSuccess) return;
  comm.fail(cuda_fault(comm.api, code, "the work on the stream", comm.current_context()));
}

/// Whether a wait for `awaited` may have seen calls of `other` finish. Ranks that share a GPU wait
/// for themselves, and each question about an event takes CUDA two or three microseconds.
inline bool may_cover(const owned_comm& awaited, const owned_comm& other) noexcept {
  const world_member& own = *awaited.member;
  return &other != &awaited && (other.member->world != own.world || other.member->rank == own.rank);
}

/// See `retire_finished`. An error is left for the probe to find again.
inline void retire_finished_on(int device, const owned_comm* awaited = nullptr) noexcept {
  for (std::size_t next = 0; const auto comm = registry().next(next);) {
    if (device >= 0 && device != comm->device) continue;
    if (awaited != nullptr && !may_cover(*awaited, *comm)) continue;
    if (!comm->usable() || !comm->calls.busy()) continue;
    device_scope gpu{comm->api};
    if (NCCLPP_TRY(comm->api, gpu.try_enter(comm->device)) != cudaSuccess) continue;
    const relaxed_capture relaxed{comm->api};
    NCCLPP_TRY(comm->api, comm->events.poll(/*thorough=*/true));
  }
}

/// Returns when the markers up to `newest` are reached, or the communicator has failed. It has no
/// deadline of its own: the watchdog fails the communicator.
inline void await_markers(owned_comm& comm, marker_id newest, stream_id only = unknown_stream) {
  const wait_scope waiting{comm.device};
  const relaxed_capture relaxed{comm.api};
  poll_until([&] {
    poll_markers(comm, /*thorough=*/false, newest);
    return comm.failed() || !comm.calls.outstanding(newest, only);
  });
  poll_async_error(comm);
}

/// Enqueues a *fence*: a transfer to the rank itself, on a stream of ncclpp's. NCCL runs the
/// launches of a communicator in order, whatever their streams. So the fence ends after all of
/// them, and it touches no stream that the program may have destroyed.
inline ncclResult_t enqueue_fence(owned_comm& comm, const error_context& context) {
  const api_table& api = comm.api;
  char* const bytes = comm.scratch(comm_state::fence_offset, context);
  cudaStream_t on = comm.fence_stream->handle;
  ncclResult_t result = api.ncclGroupStart();
  if (result != ncclSuccess) return result;
  result = api.ncclSend(bytes, 1, ncclUint8, comm.rank, comm.handle, on);
  if (result == ncclSuccess)
    result = api.ncclRecv(bytes + 16, 1, ncclUint8, comm.rank, comm.handle, on);
  const ncclResult_t ended = api.ncclGroupEnd();
  return result != ncclSuccess ? result : ended;
}

/// Whether NCCL allows a fence at any time. Without graph mixing, which `configure` can turn off
/// too, it forbids a call beside a running graph.
inline bool may_fence(const owned_comm& comm) noexcept {
  if (!comm.captured) return true;
  return nccl_switch("NCCL_GRAPH_MIXING_SUPPORT")
      .value_or(!comm.settings.configure && allows_graph_mixing(comm.settings));
}

/// Whether to look, with a fence, for calls that have no marker behind them and are not known of.
inline bool may_have_unseen_calls(const owned_comm& comm) noexcept {
  return (comm.native_taken || group_depth_place == 0) && may_fence(comm);
}

inline void add_wait_call(owned_comm& comm, const stream_info& stream, call_site where) {
  comm.wait_calls.emplace_back() = call_without_data(call_kind::wait, where);
  comm.wait_calls.back().set_stream(stream);
}

/// Records a marker on each stream in comm.wait_calls and, if `fenced`, one behind a fence. With
/// `for_program`, it first throws the failure that taints any of them. Returns the newest marker.
inline marker_id record_wait_markers(owned_comm& comm, call_lock& lock, device_scope& gpu,
                                     bool fenced, bool for_program, const error_context& context) {
  // NCCL has waited for the whole GPU in suspending, and could not run a fence now.
  fenced = fenced && !comm.suspended();
  if (fenced) add_wait_call(comm, comm.helper_stream(comm.fence_stream, context), context.where);
  if (comm.wait_calls.empty()) add_wait_call(comm, {nullptr}, context.where);
  // The next calls then use the slots and events that are still in the caches.
  comm.calls.make_room(comm.wait_calls.size());
  comm.events.recycle();

  const call_range calls{comm.wait_calls.data(), comm.wait_calls.size()};
  link_streams(calls);
  tracked_call call{comm, lock, calls, gpu};
  const std::size_t chosen = comm.wait_calls.size() - (fenced ? 1 : 0);
  for (std::size_t i = 0; for_program && i < chosen; ++i) {
    if (const auto found = any_tainted() ? taints().find(comm.wait_calls[i].stream) : nullptr) {
      comm.raise(*found);
    }
  }
  call.run([&] {
    if (fenced) comm.complete(enqueue_fence(comm, context), "ncclGroupEnd", context);
  });
  return comm.calls.newest_marker();
}

/// Records markers behind the deferred calls, which puts them under the deadline. `alive` may be a
/// stream of the program's that is known to exist. Returns false if some got none.
///
/// The group of another thread may still be open. So its calls stay unmarked, and only a wait for
/// the communicator, which the program must not make at such a time, may use a fence for them.
NCCLPP_COLD inline bool mark_deferred(owned_comm& comm, call_lock& lock, device_scope& gpu,
                                      const stream_info* alive, bool waits,
                                      const error_context& context) {
  if (!comm.calls.has_unmarked()) return true;
  const at_scope_exit release_streams{[&] { comm.wait_streams.clear(); }};
  const bool usable = alive != nullptr && alive->handle != nullptr &&
                      (alive->device < 0 || alive->device == comm.device);
  const stream_id known = usable ? alive->identify() : unknown_stream;
  const call_tracker::relation deferred = comm.calls.deferred_and(known, {});
  bool complete = comm.calls.deferred_streams(comm.wait_streams, known);
  comm.wait_calls.clear();
  if (deferred.on_stream) add_wait_call(comm, *alive, context.where);
  for (const auto& each : comm.wait_streams) {
    if (is_capturing(comm.api, each->handle, context)) {
      complete = false;
    } else {
      add_wait_call(comm, info_of(*each), context.where);
    }
  }
  // A launch of ncclpp's own marks the calls first, so only the program's graph can be running.
  const bool fenced =
      !complete && (deferred.launched || waits) && (!comm.captured_by_program || may_fence(comm));
  record_wait_markers(comm, lock, gpu, fenced, /*for_program=*/false, context);
  comm.calls.mark_deferred(deferred.launched && (complete || fenced));
  return complete || fenced;
}

/// For deferred calls that mark_deferred could not reach.
[[noreturn]] NCCLPP_COLD inline void refuse_unmarked(const error_context& context) {
  refuse(context,
         "without graph mixing, a call inside the program's own ncclGroupStart on a raw stream can "
         "be waited for only by naming that stream");
}

/// A wait in two steps, so that a team can start those of all its members before it blocks.
class pending_wait {
 public:
  /// For `stream`, or for all that the communicator has enqueued if that is null.
  pending_wait(owned_comm& comm, const stream_info* stream, std::optional<milliseconds> limit,
               const error_context& context)
      : comm_(comm), context_(context), override_(comm.limits, limit) {
    if (!comm.usable()) comm.require_usable(context, comm_state::suspended_flag);
    refuse_inside_group(context);
    // Without a stream, it waits for whatever the raw group holds.
    if (is_deferred(stream != nullptr ? stream->handle : nullptr, {}) ||
        (stream == nullptr && comm.calls.has_unmarked() && in_raw_group())) {
      refuse_inside_raw_group(context);
    }
    if (current_thread.capture != nullptr && stream == nullptr) {
      refuse(context, "this waits, and the calls of the open capture do not run yet");
    }
    try {
      record_markers(stream);
    } catch (const device_fault_error& caught) {
      fail_for_lost_gpu(comm, caught, context);
      throw;
    }
  }

  /// Blocks, and leaves it to the caller to look for a failure.
  void await() {
    if (comm_.failed()) return;
    const device_scope gpu{comm_.api, comm_.device, context_};
    await_markers(comm_, newest_, only_);
    retire_finished_on(comm_.device, &comm_);
    comm_.kept.release(comm_.calls);
  }

 private:
  void record_markers(const stream_info* stream) {
    device_scope gpu{comm_.api, comm_.device, context_};
    call_lock lock = comm_.lock(context_.operation, context_.where, comm_state::suspended_flag);
    if (comm_.calls.has_unmarked() && !in_raw_group()) {
      if (!mark_deferred(comm_, lock, gpu, stream, /*waits=*/true, context_) && stream == nullptr) {
        refuse_unmarked(context_);
      }
    }
    const at_scope_exit release_streams{[this] { comm_.wait_streams.clear(); }};
    comm_.wait_calls.clear();
    try {
      const bool fenced = stream == nullptr && !comm_.calls.take_unwaited(comm_.wait_streams) &&
                          may_have_unseen_calls(comm_);
      if (stream != nullptr || comm_.unseen_kernels) {
        add_wait_call(comm_, stream != nullptr ? *stream : comm_.stream, context_.where);
      }
      for (const auto& each : comm_.wait_streams) {
        add_wait_call(comm_, info_of(*each), context_.where);
      }
      newest_ = record_wait_markers(comm_, lock, gpu, fenced, /*for_program=*/true, context_);
      if (stream == nullptr) return;
      only_ = comm_.wait_calls.front().stream;
      comm_.calls.note_waited(only_);
    } catch (...) {
      if (stream == nullptr) comm_.calls.lose_unwaited();
      throw;
    }
  }

  owned_comm& comm_;
  error_context context_;
  deadlines::override_scope override_;
  marker_id newest_ = 0;
  stream_id only_ = unknown_stream;
};

inline void wait_owned(comm_state& state, const stream_info* stream,
                       std::optional<milliseconds> limit, const error_context& context) {
  pending_wait{as_owned(state), stream, limit, context}.await();
  as_owned(state).throw_if_failed();
  release_behind_raw_groups();
}

/// Waits, under the deadline, until the other ranks are known to have made the calls so far.
NCCLPP_COLD inline void verify_owned(comm_state& state, const error_context& context) {
  owned_comm& comm = as_owned(state);
  wait_owned(comm, nullptr, std::nullopt, context);
  if (comm.size == 1) return;
  bool compared = false;
  if (comm.channel) {
    device_scope gpu{comm.api};
    call_lock lock = comm.lock(context.operation, context.where, comm_state::suspended_flag);
    pending_call call = call_without_data(call_kind::wait, context.where);
    tracked_call{comm, lock, {&call, 1}, gpu}.run([&] {
      comm.flush_calls();
      compared = comm.channel->verify();
    });
  }
  comm.throw_if_failed();
  if (compared) return;
  refuse(context, "the ranks' calls are not compared. ",
         comm.channel ? "Either options::check_calls is off, or it is not set and a rank has taken "
                        "native(), or a rank is too many calls ahead"
                      : "That needs a team or connect(), and not a unique_id or adopt()");
}

}  // namespace detail
NCCLPP_END_NAMESPACE
