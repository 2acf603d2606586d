#pragma once

/// \file
/// What follows a failure. The watchdog starts it on the communicator's abort_thread.
/// No step needs a new thread, and one that runs out of memory is left out.
///
/// NCCL's documented way to a timeout is a non-blocking communicator, which starts a thread for
/// every call. A blocking one can be aborted too, in two phases. Inside a group, ncclCommAbort only
/// raises the *abort flags*, which make every stuck call and kernel return. ncclGroupEnd then frees
/// the communicator, and can wait until no thread is inside NCCL any more.

#include <ncclpp/detail/cuda/allocation.hpp>
#include <ncclpp/detail/runtime/abort_hold.hpp>
#include <ncclpp/detail/runtime/dump.hpp>
#include <ncclpp/detail/runtime/stop.hpp>

#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Whether aborting `failed` would let work of `other` run on garbage.
inline bool is_downstream(const owned_comm& other, const owned_comm& failed) {
  if (other.shares_abort_flags(failed)) return true;
  for (const stream_since busy : other.calls.busy_streams()) {
    if (taints().taints(failed.failure_state(), busy.stream, busy.since)) return true;
  }
  return false;
}

/// Whether both are one rank's communicators in the same mesh.
inline bool in_one_mesh(const owned_comm& a, const owned_comm& b) noexcept {
  return a.member == b.member && (a.family.mesh_axis || b.family.mesh_axis) &&
         a.family.mesh() == b.family.mesh();
}

NCCLPP_COLD inline void call_failure_handler(const std::shared_ptr<owned_comm>& comm) noexcept {
  current_thread.in_failure_handler = true;
  try {
    try {
      throw_fault_or_spare(comm->failure_state().cause);
    } catch (const error& failure) {
      comm->settings.on_failure(failure);
    }
  } catch (...) {
    log("the failure handler threw an exception, which is ignored");
  }
  comm->family.handler->finished.open();
}

/// Ends the process for an exit_on_failure that is stuck in writing its output.
[[noreturn]] NCCLPP_COLD inline void finish_exit_on_failure() noexcept {
  if_memory_allows([] {
    const auto flushed = start_awaitable_task([] { (void)std::fflush(stdout); });
    if (flushed) flushed->wait_for(milliseconds{100});
  });
  std::_Exit(failure_exit_status);
}

/// Runs the failure handler, unless another rank in this process has started it, and waits for it
/// for a bounded time.
inline void run_failure_handler(const std::shared_ptr<owned_comm>& comm) {
  handler_run& run = *comm->family.handler;
  if (!run.enabled || !comm->settings.on_failure) return;
  if (run.started.exchange(true)) return run.finished.wait();
  run.thread.run(call_failure_handler, comm);
  if (run.finished.wait_for(handler_limit)) return;
  if (exiting_on_failure) finish_exit_on_failure();
  if_memory_allows([] {
    log_without_blocking(
        text("the failure handler has not returned after ", handler_limit, "; aborting anyway"));
  });
  run.finished.open();
}

/// Tells the other ranks. The first report decides the verdict, so a rank whose failure is only
/// indirect lets the ranks in this process that know the cause report first.
inline void announce_failure(const owned_comm& comm) {
  if (!comm.channel) return;
  const failure& own = comm.failure_state();
  if (!own.indirect) return comm.channel->announce(own.cause);
  for (std::size_t place = 0; const auto other = registry().next(place);) {
    const bool same_comm = other->family.id == comm.family.id;
    if (same_comm && other->channel && other->failed() && !other->failure_state().indirect) {
      other->channel->announce(other->failure_state().cause);
    }
  }
  fault passed_on{fault_kind::peer_lost, own.cause.message};
  passed_on.world_suspects = own.cause.world_suspects;
  comm.channel->announce(passed_on);
}

/// Marks the communicators that are downstream of `comm`, because a list of them would need memory.
/// Where two have the same bit, each only waits for some that it need not.
inline std::uint64_t upstream_bit(const owned_comm& comm) noexcept {
  return std::uint64_t{1} << (comm.family.abort_flags % 64);
}

/// Whether NCCL has finished with every call that a failed communicator gave it. That of a
/// non-blocking one goes on after its caller has let go of the lock.
inline bool nccl_has_returned(owned_comm& comm) noexcept {
  const call_lock only_caller{comm.call_mutex, std::try_to_lock};
  if (!only_caller || !comm.nonblocking) return only_caller.owns_lock();
  const gate::guard handle_exists{comm.handle_gate};
  return handle_exists && comm.handle_known.is_open() && !comm.native_taken &&
         comm.async_state() != ncclInProgress;
}

/// Gives the other ranks their time to acknowledge the failure. A thread that is blocked in NCCL
/// waits that long for options::stop, so it is cut short if the abort has no kernel to end.
inline void await_acknowledgements(owned_comm& comm) {
  if (!was_stopped(comm)) return comm.channel->await_abort_permission();
  constexpr milliseconds briefly = peer_ack_limit / 5;
  comm.channel->await_abort_permission(briefly);
  const call_tracker::snapshot seen = comm.calls.look();
  comm.nccl_returned = nccl_has_returned(comm);
  // A call that was in NCCL at the failure and has returned since may have launched a kernel.
  if ((seen.on_host && comm.nccl_returned) || seen.on_gpu || may_have_unmarked_work(comm)) {
    comm.channel->await_abort_permission(peer_ack_limit - briefly);
  }
}

/// Notifies every reachable rank before ncclCommAbort: an aborted kernel lets its peers finish with
/// wrong data.
inline void notify_before_abort(const std::shared_ptr<owned_comm>& comm) {
  for (std::size_t place = 0; const auto other = registry().next(place);) {
    if (other == comm) continue;
    bool is_behind = true;  // Unless there is memory to find out.
    if_memory_allows([&] { is_behind = is_downstream(*other, *comm); });
    if (!is_behind && !in_one_mesh(*other, *comm)) continue;
    // What follows from a guess is one too, unless there is a channel to warn the other ranks.
    const failure& own = comm->failure_state();
    other->inherit(own.cause, own.cancelled, own.guessed && other->family.adopted());
    if (is_behind && other->failed()) other->upstream |= upstream_bit(*comm);
  }
  if (!if_memory_allows([&] { announce_failure(*comm); })) {
    for (std::size_t place = 0; const auto other = registry().next(place);) {
      if (other->family.id == comm->family.id) other->inherit(comm->failure_state().cause);
    }
  }
  start_dump(*comm);  // Before the handler, which may end the process.
  run_failure_handler(comm);
  await_dumps(milliseconds{50});  // An exception that nothing catches ends the process too.
  comm->failure_state().handled.open();

  // Once this rank says that it is ready, its peers may abort, which also ends this rank's kernel.
  // So the ranks of the downstream communicators must be notified first. The wait is short, because
  // two communicators can be downstream of each other.
  const auto await_downstream = [&](milliseconds limit) {
    const countdown all{limit};
    for (std::size_t place = 0; const auto other = registry().next(place);) {
      if (other == comm || (other->upstream & upstream_bit(*comm)) == 0) continue;
      other->peers_notified.wait_for(all.left());
    }
  };
  await_downstream(peer_ack_limit);
  if (comm->channel) if_memory_allows([&] { await_acknowledgements(*comm); });
  comm->peers_notified.open();
  await_downstream(handler_limit);
}

/// A reset of the GPU leaves nothing to abort. The probe looks, because the driver may be blocked
/// until the abort.
inline void await_reset_check(owned_comm& comm) {
  comm.awaits_reset_check = true;
  watchdog_wakeup().notify();
  poll_until([&] { return !comm.awaits_reset_check; }, milliseconds{100});
  comm.awaits_reset_check = false;
}

inline void abort_handle(owned_comm& comm) {
  const api_table& api = comm.api;
  const auto callers_gone = [&] { return comm.callers_gone(); };
  const auto destroy_graphs = [&] {
    succeeded(api, api.cudaSetDevice(comm.device));
    comm.destroy_graphs();
  };
  comm.handle_gate.close();
  poll_until([&] { return comm.handle_known.is_open() || callers_gone(); });
  if (comm.handle == nullptr || comm.reset_seen()) return;

  if (std::uint32_t* const flag = comm.kernel_abort_flag)
    __atomic_store_n(flag, 1, __ATOMIC_SEQ_CST);
  const bool two_phases =
      comm.version >= since::grouped_abort && api.ncclGroupStart() == ncclSuccess;
  // The callers of a non-blocking communicator only poll, and leave by themselves.
  if (comm.nonblocking || !two_phases) poll_until(callers_gone, milliseconds{1000});
  if (!two_phases) unless_exiting(destroy_graphs);
  // In two phases no CUDA call comes before this one, because the driver may be blocked until then.
  ncclResult_t result = api.ncclCommAbort(comm.handle);
  comm.flags_raised.open();
  poll_until(callers_gone);
  if (two_phases) {
    unless_exiting(destroy_graphs);
    // The program may be inside NCCL without ncclpp's knowledge. With the native handle or a view
    // that can last until it closes the communicator. Otherwise it is in its own ncclGroupEnd,
    // which the abort flags have just released.
    comm.closing.wait_for(comm.native_taken || comm.unseen_kernels ? no_timeout
                                                                   : milliseconds{1000});
    poll_until([&] {
      const gate::guard entered{exit_gate};
      if (!entered) return false;  // It stays in the registry, so that later frees see its call.
      comm.abort_meets_call = registry().any_still_running(comm.device);
      return !comm.abort_meets_call;
    });
    unless_exiting([&] {
      if (comm.look_for_reset()) return;  // The open group ends with this thread.
      const relaxed_capture relaxed{api};
      if (comm.has_kernels()) wait_for_gpu(api);  // NCCL waits only for its own.
      const ncclResult_t freed = api.ncclGroupEnd();
      if (result == ncclSuccess) result = freed;
    });
  }
  if (result == ncclSuccess) return;
  if_memory_allows([&] {
    log_without_blocking(
        nccl_fault(api, result, "ncclCommAbort", comm.context("abort", {})).message);
  });
}

/// Ends an ncclCommFinalize that is still waiting for other ranks. The communicator's work has
/// finished and its owner has closed it, so this is no failure.
NCCLPP_COLD inline void abort_finalize(const std::shared_ptr<owned_comm>& comm) noexcept {
  if (!comm->claim_handle()) return;
  if_memory_allows([&] {
    log_without_blocking(text("aborting the closed communicator of rank ", comm->rank, " on GPU ",
                              comm->device,
                              " to free it: another rank on this host has not closed its own"));
  });
  (void)comm->look_for_reset();
  abort_handle(*comm);
  comm->handle_gone.open();
}

NCCLPP_COLD inline void run_abort(const std::shared_ptr<owned_comm>& comm) noexcept {
  notify_before_abort(comm);
  for (std::size_t place = 0; const auto other = registry().next(place);) {
    if (other->may_be_sibling_of(*comm)) other->neighbour_gone = true;
  }
  hold_back_abort(*comm);
  const bool ours = comm->claim_handle();
  if (ours && comm->connected && !comm->reset_seen()) await_reset_check(*comm);
  if (ours) abort_handle(*comm);
  comm->flags_raised.open();
  if (ours) comm->handle_gone.open();
}

}  // namespace detail
NCCLPP_END_NAMESPACE
