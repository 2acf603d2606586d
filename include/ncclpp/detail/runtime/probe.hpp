#pragma once

#include <ncclpp/detail/runtime/comm_registry.hpp>
#include <ncclpp/detail/runtime/wait.hpp>

#include <memory>
#include <mutex>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The thread that asks CUDA and NCCL how the communicators on one GPU are doing. Any of its calls
/// can block behind a stuck kernel, which is why the watchdog does not make them itself.
class probe {
 public:
  explicit probe(int gpu) noexcept : device(gpu) {}

  /// How often the watchdog wakes it while a call is unfinished.
  static constexpr milliseconds busy_interval{20};

  const int device;
  wakeup_event wakeup;

  /// Starts the thread unless it is running. It ends when its GPU has no communicator or deferred
  /// free left. The caller holds the registry's mutex.
  [[nodiscard]] bool start() {
    running_ = running_ || start_lasting_thread(thread_kind::probe, [this] { run(); });
    return running_;
  }

 private:
  static constexpr milliseconds idle_interval{250};

  void run() noexcept {
    std::shared_ptr<latch> freed;
    for (;;) {
      wakeup.wait_for(idle_interval);
      {
        const std::lock_guard lock{registry().mutex};
        running_ = registry().has_frees_locked(device);
        for (const auto& comm : registry().comms) running_ = running_ || comm->device == device;
        if (!running_) return;
      }
      for (std::size_t place = 0; const auto comm = registry().next(place);) {
        if (comm->device == device) if_memory_allows([&] { poll(*comm); });
      }
      // Freeing waits for the program's own kernels, and finished calls would meanwhile look stuck.
      const gate::guard entered{exit_gate};
      if (entered && (!freed || freed->is_open()) && registry().has_due_frees(device) &&
          !registry().any_still_running(-1)) {
        if_memory_allows([&] {
          freed = start_awaitable_task([gpu = device] { registry().run_deferred_frees(gpu); });
        });
      }
    }
  }

  static void poll(owned_comm& comm) {
    const clock::time_point start = clock::now();
    if (comm.failed()) return answer_abort(comm);
    // The teardown polls for itself, and exit() may be unloading CUDA by the time that it is done.
    if (comm.drained.is_open() || comm.fail_if_reset()) return;
    if (comm.connected) {
      // The GPU comes first, because changing the capture mode would create a context on GPU 0.
      cudaError_t code = comm.api.cudaSetDevice(comm.device);
      if (code == cudaSuccess) {
        const relaxed_capture relaxed{comm.api};
        poll_markers(comm, /*thorough=*/true);
        code = comm.events.poll_starts();
        // If a kernel of the program's has faulted, the other ranks should hear of it at once.
        if (code == cudaSuccess) code = comm.events.sticky_error();
        if (!comm.timed && comm.size > 1) sample_waiting(comm, start);
      }
      if (code != cudaSuccess) {
        comm.fail(cuda_fault(comm.api, code, "a kernel", comm.current_context()));
      }
    }
    comm.probed_at = start;
    if (comm.connected) poll_async_error(comm);
  }

  /// Asks CUDA what the abort of a failed communicator is waiting to know.
  static void answer_abort(owned_comm& comm) {
    const gate::guard entered{exit_gate};
    if (!entered) return;
    if (comm.awaits_reset_check) {
      (void)comm.look_for_reset();
      comm.awaits_reset_check = false;
    }
    // A call that the failure met on the host has no marker, so only its deadline ends the wait.
    if (comm.awaits_own_work && !comm.calls.look().on_host && !has_unreached_marker(comm)) {
      comm.awaits_own_work = false;
    }
  }

  /// Estimates world_member::waited from whether a call is running each time that this looks.
  static void sample_waiting(owned_comm& comm, clock::time_point now) {
    const call_tracker::snapshot seen = comm.calls.look();
    const bool running = seen.on_gpu ? seen.on_gpu->progress == call_progress::reached
                                     : seen.on_host && !connects(seen.on_host->call.kind);
    if (!running) return;
    const clock::duration since_last = now - comm.probed_at.load();
    comm.member->waited += std::min<std::chrono::nanoseconds>(since_last, busy_interval).count();
  }

  bool running_ = false;  // Guarded by the registry's mutex.
};

}  // namespace detail
NCCLPP_END_NAMESPACE
