#pragma once

/// \file
/// Everything that an owned communicator asks of NCCL or puts on a stream goes through a
/// tracked_call: collectives and groups (submit.hpp), graph launches, waits, and calls that set
/// things up.

#include <ncclpp/detail/runtime/owned_comm.hpp>

#include <cstddef>
#include <exception>
#include <memory>
#include <utility>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Returns `found`, unless that failure is no reason to stop other communicators: the program gave
/// its communicator up and destroyed it, so it has dealt with the failure and is trying again.
inline std::shared_ptr<failure> unless_dealt_with(std::shared_ptr<failure> found) noexcept {
  return found && found->cancelled && found->comm_gone ? nullptr : std::move(found);
}

/// Puts one communicator's calls under its deadline, in its flight recorder, and before the other
/// ranks for comparison:
///
///     call_lock lock = comm.lock(...);
///     tracked_call call{comm, lock, calls, gpu};  // May refuse, and then nothing has changed.
///     call.run([&] { ... });                      // From here on, an error fails `comm`.
///
/// Calls on several communicators that go to NCCL together have one each. Each is given the one
/// before it, and run() on the last covers them all. They are locked in the order of their
/// addresses, so that two threads cannot each hold a lock that the other needs.
class tracked_call {
 public:
  tracked_call(owned_comm& comm, call_lock& lock, call_range calls, device_scope& gpu,
               tracked_call* previous = nullptr)
      : comm_(comm), lock_(lock), calls_(calls), gpu_(gpu), previous_(previous) {
    if (comm.driver.applies()) {
      cuda_ = comm.driver.calls();
      gpu.assume(comm.device);
    } else {
      cuda_ = {comm.api.cudaStreamIsCapturing, comm.api.cudaEventRecord};
    }
    try {
      prepare();
    } catch (const device_fault_error& caught) {
      fail_for_lost_gpu(comm, caught, context());
      throw;
    }
  }

  tracked_call(const tracked_call&) = delete;
  tracked_call& operator=(const tracked_call&) = delete;

  ~tracked_call() {
    if (comm_.nonblocking && comm_.failed()) wait_for_abort();
  }

  /// Starts the clock, calls `launch`, and records a marker behind the calls on each of their
  /// streams. If a communicator has failed or `launch` throws, they all fail, and the caller should
  /// throw that. The exception is a usage_error, by which `launch` says that it enqueued nothing.
  template <class Launch>
  void run(const Launch& launch) {
    try {
      const clock::time_point now = clock::now();
      for (tracked_call* each = this; each != nullptr; each = each->previous_) each->begin(now);
      bool failing = false;
      for (tracked_call* each = this; each != nullptr; each = each->previous_) {
        if (each->comm_.strict || each->comm_.nonblocking) each->wait_until_ready();
        failing = failing || (each->comm_.flags & comm_state::failing_flag) != 0;
      }
      if (failing) return fail_all(nullptr);
      launch();
    } catch (const usage_error&) {
      end_refused();
      throw;
    } catch (const std::exception& caught) {
      return fail_all(&caught);
    }
    for (tracked_call* each = this; each != nullptr; each = each->previous_) each->end();
  }

  [[nodiscard]] owned_comm& comm() const noexcept { return comm_; }

  /// For an error that shows before the calls begin: only a sticky one fails the communicator.
  NCCLPP_COLD static void fail_for_lost_gpu(owned_comm& comm, const device_fault_error& caught,
                                            const error_context& context) {
    comm.fail(fault_of(caught, context));
    comm.throw_if_failed();
  }

 private:
  [[nodiscard]] NCCLPP_COLD error_context context() const noexcept {
    const pending_call& call = *calls_.first;
    const bool graph = call.kind == call_kind::graph_launch;
    return comm_.context(graph ? "graph::launch" : name_of(call.kind), call.where);
  }

  /// Finds the streams that need a marker, and makes every check that can refuse the calls.
  void prepare() {
    std::size_t markers = 0;
    for (pending_call& call : calls_) {
      call.event = nullptr;
      call.needs_marker = is_first_on_stream(call) && !is_captured(call);
      if (!call.needs_marker) continue;
      ++markers;
      if (call.stream.id == unknown_stream) identify(call.stream);
    }
    if (captured_) return prepare_capture(markers);
    if (any_tainted()) refuse_tainted();
    comm_.events.reserve(markers, [this] { return context(); });
  }

  [[nodiscard]] bool is_first_on_stream(const pending_call& call) const noexcept {
    for (const pending_call* earlier = &call; earlier != calls_.first;) {
      if ((--earlier)->stream.handle == call.stream.handle) return false;
    }
    return call.stream.handle != nullptr;
  }

  [[nodiscard]] bool is_captured(const pending_call& call) {
    if (!gpu_.is_on(comm_.device)) gpu_.enter(comm_.device, context());
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    const cudaError_t code = cuda_.is_capturing(call.stream.handle, &status);
    if (code != cudaSuccess) throw_error(comm_.api, code, "cudaStreamIsCapturing", context());
    if (status == cudaStreamCaptureStatusNone) return false;
    captured_ = true;
    return true;
  }

  NCCLPP_COLD void identify(stream_info& stream) const {
    NCCLPP_CALL(comm_.api, context(), cudaStreamGetId, stream.handle, &stream.id);
  }

  /// Captured calls do not run now, so they get no markers. The graph's launches are tracked.
  NCCLPP_COLD void prepare_capture(std::size_t uncaptured_streams) const {
    if (calls_.first->kind == call_kind::wait) refuse_wait_in_capture(context());
    if (calls_.first->kind == call_kind::graph_launch) refuse_launch_in_capture(context());
    if (uncaptured_streams != 0) {
      refuse(context(), "some of the group's streams are being captured, and some are not");
    }
    comm_.note_capture();
  }

  /// The failure of another communicator that taints one of the streams, or null.
  [[nodiscard]] std::shared_ptr<failure> failure_on_streams() const {
    for (const pending_call& call : calls_) {
      if (!call.needs_marker) continue;
      if (auto found = unless_dealt_with(taints().find(call.stream.id))) return found;
    }
    return nullptr;
  }

  /// Refuses to send the other ranks the garbage of a failed call. A wait sends nothing.
  NCCLPP_COLD void refuse_tainted() const {
    if (calls_.first->kind == call_kind::wait) return;
    if (const auto found = failure_on_streams()) found->raise();
    for (const pending_call& call : calls_) {
      const auto found = unless_dealt_with(taints().find(byte_range{call.in, call.in_bytes}));
      if (found) found->raise();
    }
  }

  /// For a taint that appeared since prepare(). Once the calls are in the tracker, the abort of the
  /// failed communicator finds them too, but it may have looked just before.
  NCCLPP_COLD void inherit_taint() const noexcept {
    if (const auto found = failure_on_streams()) comm_.inherit(found->cause);
  }

  void begin(clock::time_point now) {
    for (pending_call& call : calls_) {
      if (call.needs_marker) call.event = comm_.events.take();
    }
    comm_.calls.begin(calls_, now, captured_ ? call_state::captured : call_state::enqueued);
    if (any_tainted()) inherit_taint();
  }

  /// Waits for NCCL to finish an earlier non-blocking call and, in strict mode, for the other ranks
  /// to confirm that they make the same calls.
  NCCLPP_COLD void wait_until_ready() const {
    if (comm_.nonblocking && comm_.handle != nullptr) {
      comm_.complete(ncclInProgress, "an earlier call", context());
    }
    const call_kind kind = calls_.first->kind;
    if (comm_.strict && comm_.channel && (is_collective(kind) || is_transfer(kind))) {
      comm_.flush_calls();
      comm_.channel->confirm();
    }
  }

  void end() noexcept {
    for (const pending_call& call : calls_) {
      if (call.event == nullptr) continue;
      if (!gpu_.is_on(comm_.device) && !enter_gpu()) break;
      const cudaError_t code = cuda_.record_event(call.event, call.stream.handle);
      if (code != cudaSuccess) fail(code, "cudaEventRecord");
    }
    comm_.calls.end();
    if (any_tainted()) inherit_taint();
  }

  NCCLPP_COLD void end_refused() noexcept {
    for (tracked_call* each = this; each != nullptr; each = each->previous_) each->end();
  }

  [[gnu::noinline]] bool enter_gpu() noexcept {
    const cudaError_t code = gpu_.try_enter(comm_.device);
    if (code != cudaSuccess) fail(code, "cudaSetDevice");
    return code == cudaSuccess;
  }

  NCCLPP_COLD void fail(cudaError_t code, const char* function) const noexcept {
    comm_.fail(cuda_fault(comm_.api, code, function, context()));
  }

  /// NCCL drops a whole group for one error, so none of the communicators is in step with its peers
  /// any more. If one has failed already, that is the cause, and `caught` only follows from it.
  NCCLPP_COLD void fail_all(const std::exception* caught) const noexcept {
    first_cause earlier{/*to_throw=*/false};
    for (const tracked_call* each = this; each != nullptr; each = each->previous_) {
      const owned_comm& comm = each->comm_;
      poll_until([&] { return comm.failed() || (comm.flags & comm_state::failing_flag) == 0; });
      earlier.consider(comm);
    }
    const fault why =
        earlier.get() != nullptr ? earlier.get()->cause : fault_of(*caught, context());
    for (const tracked_call* each = this; each != nullptr; each = each->previous_) {
      each->comm_.inherit(why);
    }
  }

  /// An abort waits for the call lock, so all of them are released before any is waited for.
  NCCLPP_COLD void wait_for_abort() noexcept {
    for (tracked_call* each = this; each != nullptr; each = each->previous_) {
      if (each->lock_) each->lock_.unlock();
    }
    comm_.wait_for_abort();
  }

  owned_comm& comm_;
  call_lock& lock_;
  const call_range calls_;
  device_scope& gpu_;
  tracked_call* const previous_;
  stream_calls cuda_;
  bool captured_ = false;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
