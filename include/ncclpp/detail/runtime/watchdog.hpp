#pragma once

#include <ncclpp/detail/runtime/abort.hpp>
#include <ncclpp/detail/runtime/probe.hpp>

#include <forward_list>
#include <memory>
#include <mutex>
#include <new>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Enforces the deadlines of every communicator in the process, and starts the abort of each one
/// that fails. Its thread makes no CUDA or NCCL call and waits for no other thread: a *probe*
/// thread for each GPU asks CUDA which calls have finished, and anything else that can block runs
/// on a short-lived thread, called a *task*. It ends when the last communicator does.
class watchdog {
 public:
  /// Adds `comm` to the registry. Returns false if the system refuses to start a thread.
  [[nodiscard]] bool watch(const std::shared_ptr<owned_comm>& comm) {
    const std::lock_guard lock{registry().mutex};
    running_ = running_ || start_thread(thread_kind::watchdog, [this] { run(); });
    if (!running_ || !probe_of(comm->device).start()) return false;
    registry().comms.push_back(comm);
    return true;
  }

  /// Waits a moment for the probe, so that a failure which follows does not count finished work
  /// among the unfinished. `even_if_idle` lets it find a GPU that is lost.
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

  void run() noexcept {
    for (comm_list ended;; ended.clear()) {  // They are destroyed outside the lock.
      watchdog_wakeup().wait_for(probe::busy_interval);
      const std::lock_guard lock{registry().mutex};
      comm_list& comms = registry().comms;
      for (auto comm = comms.begin(); comm != comms.end();) {
        if (inspect(*comm)) {
          ++comm;
          continue;
        }
        probe_of((*comm)->device).wakeup.notify();
        ended.push_back(*comm);
        comm = comms.erase(comm);
      }
      running_ = !comms.empty();
      if (!running_) return;
    }
  }

  /// Returns whether the communicator still needs watching.
  bool inspect(const std::shared_ptr<owned_comm>& comm) {
    const bool finished = comm->finished.is_open();
    if (comm->failed() && !comm->watched.aborting) {
      comm->watched.aborting =
          start_task([comm, all = registry().comms]() mutable { run_abort(comm, std::move(all)); });
      return true;
    }
    if (!finished && !comm->failed() && !comm->watched.diagnosing) check_deadline(comm);
    return !finished;
  }

  void check_deadline(const std::shared_ptr<owned_comm>& comm) {
    const clock::time_point probed_at = comm->probed_at;  // Read first, so that `seen` is newer.
    const call_tracker::snapshot seen = comm->calls.look();
    if (seen.out_of_memory) return comm->fail(fault_of(std::bad_alloc{}, comm->current_context()));
    const std::optional<timed_call> urgent = comm->limits.most_urgent(seen);
    std::optional<clock::time_point>& overdue_since = comm->watched.overdue_since;
    const clock::time_point now = clock::now();
    if (urgent) probe_of(comm->device).wakeup.notify();
    if (!urgent || now < urgent->deadline()) {
      overdue_since.reset();
      if (urgent && now >= after(urgent->since, comm->settings.warn_after)) warn(comm, *urgent);
      return;
    }
    // The whole process may have been stopped while the work finished, so the probe gets one more
    // look first.
    if (!overdue_since) overdue_since = now;
    if (probed_at < *overdue_since && now < *overdue_since + probe_wait_limit) return;

    const error_context context = comm->context(name_of(urgent->call.kind), urgent->call.where);
    fault late =
        timeout_fault(*urgent, seen.last, context, comm->size, has_other_local_ranks(*comm));
    late.message.insert(0, comm->prefix());
    if (urgent->exiting) {
      // The others are still within their own deadlines, so this rank is the one at fault.
      return comm->fail({fault_kind::aborted,
                         text(comm->prefix(), "rank ", comm->rank, "'s process is exiting, and ",
                              to_string(urgent->call), " timed out after ", urgent->limit, " more"),
                         context});
    }
    comm->watched.diagnosing = true;
    // This asks the other ranks for a verdict, which may take 300 ms.
    if (!start_task([comm, late] { comm->diagnose_and_fail(late); })) comm->fail(late);
  }

  /// Logs a slow call, once.
  static void warn(const std::shared_ptr<owned_comm>& comm, const timed_call& slow) {
    if (std::exchange(comm->watched.slow_call, slow.call.time) == slow.call.time) return;
    (void)start_task([comm, slow] {
      const std::string whom = comm->channel ? comm->channel->waiting_for() : "";
      log(text(comm->prefix(), to_string(slow.call), " on rank ", comm->rank, " has waited ",
               elapsed_since(slow.since), whom.empty() ? "" : " for ", whom,
               slow.limit == no_timeout ? "" : text(", and gives up after ", slow.limit)));
    });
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
NCCLPP_COLD inline std::string unwinding_in_words() {
  const std::string_view own = error_in_flight::message();
  if (!own.empty()) return text("was unwound by an exception (", own, ")");
  const cudaError_t code = cudaPeekAtLastError();
  if (code == cudaSuccess) return "was unwound by an exception";
  return text("was unwound by an exception (CUDA's last error is ", cudaGetErrorName(code), ", ",
              cudaGetErrorString(code), ")");
}

/// Fails communicators as one, because the program asks for it. With `cancelled`, the program has
/// an exception of its own already, so no failure handler runs.
NCCLPP_COLD inline void abort_together(const comm_list& comms, std::string_view why, bool cancelled,
                                       call_site where) {
  for (const auto& comm : comms) the_watchdog().refresh(*comm, cancelled && comm->connected);
  const std::lock_guard no_abort_starts{registry().mutex};
  for (const auto& comm : comms) {
    if (cancelled && !comm->failed()) comm->family.handler->enabled = false;
    if (cancelled) comm->member->note_giving_up();
    fault made{fault_kind::aborted, {}, comm->context("abort", where)};
    made.message = text(comm->prefix(), "rank ", comm->rank, "'s communicator ", why);
    if (const auto waiting = comm->status().waiting) {
      made.message += text(", before ", to_string(*waiting), " had finished");
    }
    made.world_suspects = {comm->world_rank};
    comm->fail(std::move(made), cancelled);
  }
}

}  // namespace detail
NCCLPP_END_NAMESPACE
