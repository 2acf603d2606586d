#pragma once

/// \file
/// Ending a communicator. Every step of that can block for ever, so it runs on the communicator's
/// teardown_thread. close.hpp decides how long the owner waits for it.

#include <ncclpp/collectives/registration.hpp>
#include <ncclpp/detail/runtime/watchdog.hpp>

#include <memory>
#include <mutex>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

inline constexpr unsigned ignored_in_teardown =
    comm_state::closed_flag | comm_state::suspended_flag;

/// Waits, under the deadline, for all that NCCL has launched for the communicator.
NCCLPP_COLD inline void drain(owned_comm& comm, device_scope& gpu, const error_context& context) {
  marker_id newest = 0;
  if (call_lock lock = comm.try_lock(ignored_in_teardown)) {
    if (comm.unseen_kernels) {
      pending_call wait = call_without_data(call_kind::wait, context.where);
      tracked_call{comm, lock, {&wait, 1}, gpu}.run([&] { await_unseen_kernels(comm); });
    }
    // It waits for a fence and not for the streams, which may hold later work of the program's.
    const bool unwaited =
        !comm.calls.take_unwaited(comm.wait_streams) || !comm.wait_streams.empty();
    comm.wait_streams.clear();
    comm.wait_calls.clear();
    // ncclCommFinalize waits for the raw calls on an adopted handle, but its abort would end them.
    const bool adopted =
        comm.sharing.adopted() && comm.may_abort_finalize() && !comm.teardown.keep_handle;
    const bool raw_calls =
        (comm.native_taken || comm.captured_by_program || adopted) && !comm.suspended();
    // An adopted handle may be in a graph that ncclpp does not know of.
    const bool refused =
        adopted &&
        !nccl_switch("NCCL_GRAPH_MIXING_SUPPORT").value_or(allows_graph_mixing(comm.settings));
    const bool fenced = comm.calls.has_unmarked() || (unwaited && may_have_unseen_calls(comm)) ||
                        (raw_calls && may_fence(comm) && !refused);
    comm.may_have_raw_work = raw_calls && !fenced;
    newest = record_wait_markers(comm, lock, gpu, fenced, /*for_program=*/false, context);
    comm.calls.mark_deferred(/*all=*/true);
  }
  await_markers(comm, newest);
}

inline void leave_channel(owned_comm& comm) {
  if (!comm.channel || comm.left_channel) return;
  comm.channel->leave();
  comm.left_channel = true;
}

/// From NCCL 2.32 on, this is a barrier among the ranks of a host. Each has a thread for it, so
/// they meet as they would in one group, and the watchdog gives it a deadline.
inline void finalize(owned_comm& comm, const error_context& context) {
  const auto aborted = [&] { return comm.failed() || !comm.handle_gate.is_open(); };
  comm.finalizing = true;
  ncclResult_t result = comm.api.ncclCommFinalize(comm.handle);
  if (result == ncclInProgress) result = comm.await_nccl(no_timeout, aborted);
  comm.finalizing = false;
  if (!aborted()) comm.complete(result, "ncclCommFinalize", context);
}

inline void deregister_and_finalize(owned_comm& comm, bool keep_handle,
                                    const error_context& context) {
  const call_lock lock = comm.try_lock(ignored_in_teardown);
  if (!lock) return;
  std::unique_lock listing{comm.registered_mutex};
  const lean_vector<registered_memory> all = std::move(comm.registered);
  listing.unlock();
  for (const registered_memory memory : all) {
    if (comm.failed()) break;
    unless_exiting([&] { comm.complete(comm.deregister(memory), "deregistering", context); });
  }
  // This waits for other ranks, so it must not hold the gate.
  if (!keep_handle && !comm.failed() && exit_gate.is_open()) finalize(comm, context);
}

inline void destroy_handle(owned_comm& comm, const error_context& context) {
  const ncclResult_t result = comm.api.ncclCommDestroy(comm.handle);
  if (result == ncclSuccess) return;
  comm.fail(nccl_fault(comm.api, result, "ncclCommDestroy", context));
  // It returned early, so nothing is freed and the group that it opened is still open.
  (void)comm.api.ncclCommAbort(comm.handle);
  (void)comm.api.ncclGroupEnd();
}

/// The steps for a healthy communicator. If it fails on the way, its abort frees the handle.
inline void end_in_good_order(owned_comm& comm, bool keep_handle, device_scope& gpu,
                              const error_context& context) {
  if (!comm.failed()) drain(comm, gpu, context);
  comm.drained.open();
  // The other ranks must hear of a failure before they hear that this rank has left.
  if (comm.failed()) return;
  leave_channel(comm);
  unless_exiting([&] { comm.destroy_graphs(); });
  deregister_and_finalize(comm, keep_handle, context);
  comm.wait_for_abort();
  if (comm.failing() || !comm.claim_handle()) return;
  comm.handle_gate.close();
  poll_until([&] { return comm.callers_gone(); });
  const at_scope_exit announce{[&] { comm.handle_gone.open(); }};
  // The owner may have stopped waiting, and reset the GPU since.
  unless_exiting([&] {
    if (!keep_handle && !comm.look_for_reset()) destroy_handle(comm, context);
  });
}

/// Gives up ncclpp's own events, streams and memory. If they are `dead`, it does not call CUDA.
inline void drop_resources(owned_comm& comm, bool dead) noexcept {
  comm.events.destroy(dead);
  comm.scratch_gate.close_and_wait();
  if (dead) comm.forget_helpers();
  comm.free_helpers();
  for (auto* stream : {&comm.fence_stream, &comm.follower_stream, &comm.own_stream}) {
    if (dead && *stream) (*stream)->released = true;
    stream->reset();
  }
}

/// Frees what ncclpp holds on the GPU, unless a reset has done so, or the end of the process is
/// about to.
inline void free_resources(owned_comm& comm) noexcept {
  const bool freed = unless_exiting([&] {
    const bool was_reset = comm.look_for_reset();
    drop_resources(comm, /*dead=*/was_reset);
    comm.kept.close(comm.calls);
    if (!was_reset) registry().run_deferred_frees(comm.device);
  });
  if (!freed) drop_resources(comm, /*dead=*/true);
}

NCCLPP_COLD inline void run_teardown(owned_comm& comm) noexcept {
  const error_context context = comm.context("close", comm.teardown.where);
  device_scope gpu{comm.api};
  try {
    // This comes first, because entering a GPU that has been reset would make a new context.
    if (!comm.fail_if_reset()) {
      gpu.enter(comm.device, context);
      const relaxed_capture relaxed{comm.api};
      end_in_good_order(comm, comm.teardown.keep_handle, gpu, context);
    }
  } catch (const std::exception& caught) {
    comm.fail(fault_of(caught, context));
  }
  comm.drained.open();
  if (comm.failing()) {
    comm.peers_notified.wait();
    if_memory_allows([&] { leave_channel(comm); });
  }
  comm.handle_gone.wait();
  free_resources(comm);
}

/// Returns false if it has begun already. With `keep_handle`, NCCL's communicator is left alive.
NCCLPP_COLD inline bool begin_teardown(const std::shared_ptr<owned_comm>& comm, call_site where,
                                       bool keep_handle = false) noexcept {
  if ((comm->flags.fetch_or(comm_state::closed_flag) & comm_state::closed_flag) != 0) return false;
  comm->closing.open();
  comm->teardown = {where, keep_handle};
  comm->teardown_thread.run(
      [](const std::shared_ptr<owned_comm>& ending) noexcept {
        run_teardown(*ending);
        ending->finished.open();
        watchdog_wakeup().notify();
      },
      comm);
  return true;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
