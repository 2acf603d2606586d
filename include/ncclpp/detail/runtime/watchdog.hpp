#pragma once

#include <ncclpp/detail/runtime/abort.hpp>
#include <ncclpp/detail/runtime/probe.hpp>
#include <ncclpp/detail/runtime/stop.hpp>

#include <forward_list>
#include <memory>
#include <mutex>
#include <new>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Enforces the deadlines of every communicator in the process, and starts the abort of each one
/// that fails. Its thread makes no CUDA or NCCL call and waits for no other thread: a *probe*
/// thread for each GPU asks CUDA which calls have finished, and anything else that can block runs
/// on a thread of the communicator's own. It ends when the last communicator does.
class watchdog {
 public:
  /// Adds `comm` to the registry, and sets aside all that its failure and teardown will need.
  /// Returns false if the system refuses to start a thread.
  [[nodiscard]] bool watch(const std::shared_ptr<owned_comm>& comm) {
    (void)the_spare_errors();
    (void)taints();
    (void)watchdog_wakeup();
    bool started = true;
    for_each_thread(*comm, [&](standby_thread& each) { started = each.retain() && started; });
    bool listed = false;
    const at_scope_exit undo{[&] {
      if (!listed) release_threads(*comm);
    }};
    const std::lock_guard lock{registry().mutex};
    running_ = running_ || start_lasting_thread(thread_kind::watchdog, [this] { run(); });
    if (!started || !running_ || !probe_of(comm->device).start()) return false;
    registry().comms.push_back(comm);
    return listed = true;
  }

  /// Waits a moment for the probe, so that a failure which follows does not count finished work
  /// among the unfinished. `even_if_idle` lets it find a GPU that is lost or reset.
  void refresh(const owned_comm& comm, bool even_if_idle = false) {
    if (comm.failed() || (!even_if_idle && !comm.calls.busy())) return;
    const clock::time_point asked = clock::now();
    {
      const std::lock_guard lock{registry().mutex};
      probe_of(comm.device).wakeup.notify();
    }
    poll_until([&] { return comm.probed_at.load() >= asked; }, probe_wait_limit);
  }

 private:
  static constexpr milliseconds probe_wait_limit{60};

  /// However short the timeout is, ncclCommFinalize gets this long.
  static constexpr milliseconds least_finalize_limit{2000};

  static void for_each_thread(owned_comm& comm, function_ref<void(standby_thread&)> action) {
    action(comm.abort_thread);
    action(comm.teardown_thread);
    if (comm.settings.on_failure) action(comm.family.handler->thread);
  }

  static void release_threads(owned_comm& comm) noexcept {
    for_each_thread(comm, [](standby_thread& each) { each.release(); });
  }

  /// By how much the time that the process has run lags the clock. It grows in each pause.
  static clock::duration time_stopped() noexcept {
    const clock::duration running = running_time.now();
    return clock::now().time_since_epoch() - running;
  }

  void run() noexcept {
    clock::duration stopped = time_stopped();
    for (;;) {
      watchdog_wakeup().wait_for(probe::busy_interval);
      std::shared_ptr<owned_comm> ended;
      const at_scope_exit destroy_outside_the_lock{[&] {
        while (ended) ended = std::exchange(ended->watched.next_ended, nullptr);
      }};
      const std::lock_guard lock{registry().mutex};
      comm_list& comms = registry().comms;
      // Deadlines are compared with this reading, so that a pause from here on cannot count.
      const clock::time_point now = clock::now();
      if (const clock::duration pause = time_stopped() - stopped; pause > probe::busy_interval) {
        stopped += pause;
        for (const auto& comm : comms) comm->limits.note_pause(comm->calls.look(), pause);
      }
      for (auto comm = comms.begin(); comm != comms.end();) {
        if (inspect(*comm, now)) {
          ++comm;
          continue;
        }
        probe_of((*comm)->device).wakeup.notify();
        release_threads(**comm);
        (*comm)->watched.next_ended = std::exchange(ended, *comm);
        comm = comms.erase(comm);
      }
      running_ = !comms.empty();
      if (!running_) return;
    }
  }

  /// Returns whether the communicator still needs watching.
  bool inspect(const std::shared_ptr<owned_comm>& comm, clock::time_point now) {
    const bool finished = comm->finished.is_open();
    if (comm->failed()) {
      if (!std::exchange(comm->watched.aborting, true)) comm->abort_thread.run(run_abort, comm);
      if (comm->awaits_reset_check || comm->awaits_own_work) probe_of(comm->device).wakeup.notify();
      return !finished || !comm->peers_notified.is_open();
    }
    fail_if_stopped(*comm);
    if (comm->finalizing && comm->may_abort_finalize()) check_finalize(comm);
    if (!finished && !comm->watched.diagnosing) check_deadline(comm, now);
    return !finished;
  }

  /// From NCCL 2.32 on, ncclCommFinalize waits for the other ranks on the host, and for ever if one
  /// has aborted or died. Only an abort ends that.
  static void check_finalize(const std::shared_ptr<owned_comm>& comm) {
    std::optional<countdown>& limit = comm->watched.finalize_limit;
    if (!limit) limit.emplace((std::max)(comm->timeout.load(), least_finalize_limit));
    if (comm->watched.ending_finalize || (!comm->neighbour_gone && !limit->expired())) return;
    if (abort_may_reach_others(*comm)) return;
    comm->watched.ending_finalize = true;
    comm->abort_thread.run(abort_finalize, comm);
  }

  /// Whether its abort could leave garbage in the work of a communicator that has the same flags.
  static bool abort_may_reach_others(const owned_comm& comm) {
    for (const auto& other : registry().comms) {
      if (other->flags_raised.is_open() || (other->drained.is_open() && !other->failed())) continue;
      if (other->shares_abort_flags(comm) || other->may_share_abort_flags(comm)) return true;
    }
    return false;
  }

  NCCLPP_COLD void check_deadline(const std::shared_ptr<owned_comm>& comm, clock::time_point now) {
    const clock::time_point probed_at = comm->probed_at;  // Read first, so that `seen` is newer.
    const call_tracker::snapshot seen = comm->calls.look();
    if (seen.out_of_memory) return comm->fail(fault_of(std::bad_alloc{}, comm->current_context()));
    const std::optional<timed_call> urgent = comm->limits.most_urgent(seen);
    std::optional<clock::time_point>& overdue_since = comm->watched.overdue_since;
    if (urgent) probe_of(comm->device).wakeup.notify();
    if (!urgent || now < urgent->deadline()) {
      overdue_since.reset();
      if (urgent && now >= after(urgent->since, comm->settings.warn_after)) warn(comm, *urgent);
      return;
    }
    // The work may have finished since the probe last looked, so that gets one more look first.
    if (!overdue_since) overdue_since = now;
    if (probed_at < *overdue_since && now < *overdue_since + probe_wait_limit) return;

    const error_context context = comm->context(name_of(urgent->call.kind), urgent->call.where);
    if (urgent->exiting) {
      // The others are still within their own deadlines, so this rank is the one at fault.
      return comm->fail(fault_or_bare(fault_kind::aborted, [&] {
        return fault{fault_kind::aborted,
                     text(comm->prefix(), "rank ", comm->rank, "'s process is exiting, and ",
                          to_string(urgent->call), " timed out after ", urgent->limit, " more"),
                     context};
      }));
    }
    comm->timed_out = fault_or_bare(fault_kind::timeout, [&] {
      fault late =
          timeout_fault(*urgent, seen.last, context, comm->size, has_other_local_ranks(*comm));
      late.message.insert(0, comm->prefix());
      return late;
    });
    comm->watched.diagnosing = true;
    // This asks the other ranks for a verdict, which may take 300 ms.
    comm->abort_thread.run(
        [](const std::shared_ptr<owned_comm>& late) noexcept {
          late->diagnose_and_fail(late->timed_out);
        },
        comm);
  }

  /// Logs a slow call, once.
  static void warn(const std::shared_ptr<owned_comm>& comm, const timed_call& slow) {
    if (std::exchange(comm->watched.slow_call, slow.call.time) == slow.call.time) return;
    const auto write = [comm, slow] {
      const std::string whom = comm->channel ? comm->channel->waiting_for() : "";
      log(text(comm->prefix(), to_string(slow.call), " on rank ", comm->rank, " has waited ",
               elapsed_since(slow.since), whom.empty() ? "" : " for ", whom,
               slow.limit == no_timeout ? "" : text(", and gives up after ", slow.limit)));
    };
    if_memory_allows([&] { (void)start_task([write] { if_memory_allows(write); }); });
  }

  /// Whether this process holds other ranks of the same communicator.
  [[nodiscard]] static bool has_other_local_ranks(const owned_comm& comm) noexcept {
    for (const auto& other : registry().comms) {
      if (other.get() != &comm && other->family.id == comm.family.id) return true;
    }
    return false;
  }

  probe& probe_of(int device) {
    for (probe& each : probes_) {
      if (each.device == device) return each;
    }
    return probes_.emplace_front(device);
  }

  // Both are guarded by the registry's mutex.
  std::forward_list<probe> probes_;
  bool running_ = false;
};

NCCLPP_SHARED inline watchdog& the_watchdog() {
  // Never destroyed, because its threads may outlive the statics.
  static auto* const instance = new watchdog;
  return *instance;
}

/// "was unwound by an exception", with what can be known of that on the thread that it unwinds.
NCCLPP_COLD inline std::string unwinding_in_words() noexcept try {
  const std::string_view own = error_in_flight::message();
  if (!own.empty()) return text("was unwound by an exception (", own, ")");
  const cudaError_t code = cudaPeekAtLastError();
  if (code == cudaSuccess) return "was unwound by an exception";
  return text("was unwound by an exception (CUDA's last error is ", cudaGetErrorName(code), ", ",
              cudaGetErrorString(code), ")");
} catch (const std::bad_alloc&) {
  return "was unwound";  // A std::string holds this in place.
}

/// "was aborted at train.cpp:637 (the loss is NaN)"
NCCLPP_COLD inline std::string aborted_in_words(std::string_view reason, call_site where) noexcept
    try {
  std::string words = text("was aborted at ", where);
  if (!reason.empty()) words.append(" (").append(printable(reason, 1000)) += ')';
  return words;
} catch (const std::bad_alloc&) {
  return "was aborted";
}

/// Fails communicators as one, because the program asks for it. With `cancelled`, the program has
/// an exception of its own already, so no failure handler runs.
NCCLPP_COLD inline void abort_together(const comm_list& comms, std::string_view why, bool cancelled,
                                       call_site where) {
  for (const auto& comm : comms) the_watchdog().refresh(*comm, comm->connected);
  const std::lock_guard no_abort_starts{registry().mutex};
  for (const auto& comm : comms) {
    if (cancelled && !comm->failed()) comm->family.handler->enabled = false;
    if (cancelled) comm->member->note_giving_up();
    fault made{fault_kind::aborted, no_memory_for_message, comm->context("abort", where)};
    if_memory_allows([&] {
      made.message = text(comm->prefix(), "rank ", comm->rank, "'s communicator ", why);
      if (const auto waiting = comm->status().waiting) {
        made.message += text(", before ", to_string(*waiting), " had finished");
      }
      made.world_suspects = {comm->world_rank};
    });
    comm->fail(std::move(made), cancelled);
  }
}

}  // namespace detail
NCCLPP_END_NAMESPACE
