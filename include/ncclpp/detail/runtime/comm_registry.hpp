#pragma once

#include <ncclpp/detail/runtime/owned_comm.hpp>

#include <forward_list>
#include <functional>
#include <mutex>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Asks CUDA whether a call of a failed communicator is still on that stream, or on any.
inline bool has_unreached_marker(owned_comm& comm, stream_id only = unknown_stream) noexcept {
  if (comm.look_for_reset()) return false;
  device_scope gpu{comm.api};
  if (const cudaError_t code = NCCLPP_TRY(comm.api, gpu.try_enter(comm.device))) {
    return code == cudaErrorCudartUnloading;
  }
  const relaxed_capture relaxed{comm.api};
  return comm.events.any_unreached(only);
}

/// The same, but false unless it has been aborted.
inline bool is_still_running(owned_comm& comm, stream_id only = unknown_stream) noexcept {
  return comm.releasing().is_open() && comm.failed() && has_unreached_marker(comm, only);
}

/// The owned communicators of the process, from before their init until their teardown has ended,
/// and the frees that wait for their work.
class comm_registry {
 public:
  /// Guards `comms`. The watchdog holds it while it looks at them, so no abort starts meanwhile.
  std::mutex mutex;
  comm_list comms;

  [[nodiscard]] NCCLPP_COLD comm_list snapshot() {
    const std::lock_guard lock{mutex};
    return comms;
  }

  /// Whether any has unfinished work on that GPU. Here and below, a negative `device` means any.
  [[nodiscard]] bool busy(int device) {
    const std::lock_guard lock{mutex};
    return busy_locked(device);
  }

  /// Whether another rank of `comm` may be in this process, and has not been closed.
  [[nodiscard]] bool has_open_sibling(const owned_comm& comm) {
    const std::lock_guard lock{mutex};
    for (const auto& other : comms) {
      if (!other->closed() && other->may_be_sibling_of(comm)) return true;
    }
    return false;
  }

  /// Steps through them without allocating, and returns null at the end. `place` starts at 0. Those
  /// that come or go meanwhile make it miss none of the others.
  [[nodiscard]] std::shared_ptr<owned_comm> next(std::size_t& place) {
    const std::lock_guard lock{mutex};
    // Backwards, because a removal moves the later ones down.
    const std::size_t end = place == 0 ? comms.size() : (std::min)(place - 1, comms.size());
    place = end;
    return end != 0 ? comms[end - 1] : nullptr;
  }

  /// Whether an abort has left a call running on that GPU. Until it ends, nothing may be freed in
  /// the background: that would block inside the driver, and hold up the program's own CUDA calls.
  [[nodiscard]] bool any_still_running(int device) {
    for (std::size_t place = 0; const auto comm = next(place);) {
      if ((device < 0 || comm->device == device) && is_still_running(*comm)) return true;
    }
    return false;
  }

  /// See runtime_hooks::defer_free.
  bool defer_free(int device, const std::function<void()>& free, bool forced) {
    const std::lock_guard lock{mutex};
    // Without a communicator, nothing is left to wait for, and no probe to run the free.
    bool any_comm = false;
    for (const auto& comm : comms) any_comm = any_comm || device < 0 || comm->device == device;
    if (!any_comm || (!forced && !busy_locked(device))) return false;
    deferred_.push_front({device, free});
    return true;
  }

  /// Whether a free is waiting for that GPU. The caller holds the mutex.
  [[nodiscard]] bool has_frees_locked(int device) const noexcept {
    for (const deferred_free& each : deferred_) {
      if (each.device == device || each.device < 0) return true;
    }
    return false;
  }

  /// Whether run_deferred_frees has anything to do.
  [[nodiscard]] bool has_due_frees(int device) {
    const std::lock_guard lock{mutex};
    for (const deferred_free& each : deferred_) {
      if (is_due(each, device)) return true;
    }
    return false;
  }

  /// Runs the frees for that GPU that no longer have anything to wait for. It can block.
  NCCLPP_COLD void run_deferred_frees(int device) {
    bool must_wait = false;
    const auto free_one = [&] {
      must_wait = any_still_running(-1);
      if (must_wait) return;
      if (const std::function<void()> free = take_due_free(device)) free();
    };
    while (!must_wait && has_due_frees(device)) {
      if (!unless_exiting(free_one)) return;
    }
  }

 private:
  struct deferred_free {
    int device;
    std::function<void()> free;
  };

  [[nodiscard]] bool busy_locked(int device) const noexcept {
    for (const auto& comm : comms) {
      const bool on_it = device < 0 || device == comm->device;
      if (on_it && !comm->flags_raised.is_open() && comm->calls.busy()) return true;
    }
    return false;
  }

  [[nodiscard]] bool is_due(const deferred_free& free, int device) const noexcept {
    return (free.device == device || free.device < 0) && !busy_locked(free.device);
  }

  std::function<void()> take_due_free(int device) {
    const std::lock_guard lock{mutex};
    auto before = deferred_.before_begin();
    for (deferred_free& each : deferred_) {
      if (is_due(each, device)) {
        std::function<void()> taken = std::move(each.free);
        deferred_.erase_after(before);
        return taken;
      }
      ++before;
    }
    return {};
  }

  std::forward_list<deferred_free> deferred_;
};

NCCLPP_SHARED inline comm_registry& registry() {
  // Never destroyed, because ncclpp's threads and the destructors of statics use it.
  static auto* const instance = new comm_registry;
  return *instance;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
