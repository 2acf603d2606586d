#pragma once

/// \file
/// Everything that an owned communicator asks of NCCL or puts on a stream goes through a
/// tracked_call: collectives and groups (submit.hpp), graph launches, waits, and calls that set
/// things up.
///
/// A *marker* is the CUDA event that is recorded behind a call, to learn when it has finished. A
/// stream or buffer is *tainted* if a failed call has left garbage on it: see taint_registry.hpp.

#include <ncclpp/detail/runtime/call_order.hpp>
#include <ncclpp/detail/runtime/captured_work.hpp>

#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Returns `found`, unless that failure is no reason to stop other communicators: the program gave
/// its communicator up and destroyed or recovered it, so it has dealt with the failure and is
/// trying again.
inline std::shared_ptr<failure> unless_dealt_with(std::shared_ptr<failure> found) noexcept {
  const bool dealt_with = found && (found->superseded || (found->cancelled && found->comm_gone));
  return dealt_with ? nullptr : std::move(found);
}

/// For an error that shows before a call has begun: only a sticky one fails the communicator.
NCCLPP_COLD inline void fail_for_lost_gpu(owned_comm& comm, const device_fault_error& caught,
                                          const error_context& context) {
  comm.fail(fault_of(caught, context));
  comm.throw_if_failed();
}

/// Puts one communicator's calls under its deadline and in its flight recorder, and has them
/// compared with those of the other ranks:
///
///     call_lock lock = comm.lock(operation, where);
///     tracked_call call{comm, lock, calls, gpu};  // May refuse, and then nothing has changed.
///     call.run([&] { ... });                      // From here on, an error fails `comm`.
///
/// Calls on several communicators that go to NCCL together have one each. Each is given the one
/// before it, and run() on the last covers them all. They are locked in the order of their
/// addresses, so that two threads cannot each hold a lock that the other needs.
///
/// The rarely used functions are static, so that a FLAT caller can keep the object in registers.
class tracked_call {
 public:
  tracked_call(owned_comm& comm, call_lock& lock, call_range calls, device_scope& gpu,
               tracked_call* previous = nullptr)
      : comm_(comm), lock_(lock), calls_(calls), gpu_(&gpu), previous_(previous) {
    if (NCCLPP_UNLIKELY(calls.first->stream_handle == nullptr)) {
      if (comm.fail_if_reset()) comm.throw_if_failed();
      return;
    }
    try {
      prepare();
    } catch (const device_fault_error& caught) {
      fail_for_lost_gpu(comm, caught, context());
      throw;
    }
  }

  /// For calls that are_plain(). This is the same object, but the compiler can drop most of it.
  struct plain {};
  tracked_call(plain /*tag*/, owned_comm& comm, call_lock& lock, call_range calls) noexcept
      : comm_(comm),
        lock_(lock),
        calls_(calls),
        cuda_(&comm.driver.calls()),
        marked_(calls.first),
        routine_(true),
        plain_(true) {}

  /// Follows owned_comm::try_lock_for_plain_calls. Calls are *plain* if that has succeeded and they
  /// are routine.
  [[nodiscard]] static bool are_plain(owned_comm& comm, const pending_call& first) {
    if (has_gap_timed(comm)) comm.time.note_begin();
    // A long computation evicts these from the caches. They load meanwhile.
    comm.calls.prefetch();
    comm.events.prefetch();
    __builtin_prefetch(&comm.api.ncclAllReduce);
    if (NCCLPP_UNLIKELY(comm.flags != 0) || NCCLPP_UNLIKELY(comm.nonblocking) ||
        NCCLPP_UNLIKELY(!may_be_routine(comm, first))) {
      return false;
    }
    try {
      return NCCLPP_LIKELY(!is_captured(comm, first, comm.driver.calls()));
    } catch (const device_fault_error& caught) {
      fail_for_lost_gpu(comm, caught, context(comm, first));
      throw;
    }
  }

  tracked_call(const tracked_call&) = delete;
  tracked_call& operator=(const tracked_call&) = delete;

  ~tracked_call() {
    if (NCCLPP_UNLIKELY(comm_.nonblocking) && comm_.failed())
      wait_for_abort(comm_, std::move(lock_), previous_);
  }

  /// Starts the deadline, calls `launch`, and records a marker behind the calls on each of their
  /// streams. If a communicator has failed or `launch` throws, they all fail, and the caller should
  /// throw that. The exception is a usage_error, by which `launch` says that it enqueued nothing.
  [[gnu::noinline]] void run(function_ref<void()> launch) { run_inline(launch); }

  /// The same, with code of its own for this caller.
  template <class Launch>
  void run_inline(const Launch& launch) {
    try {
      const bool noted_by_are_plain = plain_ && has_gap_timed(comm_);
      if (!noted_by_are_plain) comm_.time.note_begin();
      const clock::time_point now = comm_.time.began();
      for_each([now](tracked_call& each) { each.begin(now); });
      for_each([](tracked_call& each) { each.wait_until_ready(); });
      for_each([](tracked_call& each) { each.record_starts(); });
      // This comes after all the waits, because one communicator can fail while another waits.
      bool failing = false;
      for_each([&failing](tracked_call& each) { failing = failing || each.comm_.failing(); });
      if (NCCLPP_UNLIKELY(failing)) return fail_all(comm_, calls_, previous_, nullptr);
      launch();
    } catch (const usage_error&) {
      for_each([](tracked_call& each) { each.end(); });
      throw;
    } catch (const std::exception& caught) {
      return fail_all(comm_, calls_, previous_, &caught);
    }
    for_each([](tracked_call& each) { each.end(); });
  }

 private:
  template <class Action>
  void for_each(const Action& action) {
    action(*this);
    for (tracked_call* each = previous_; each != nullptr; each = each->previous_) action(*each);
  }

  /// Makes every check that can refuse the calls, and reserves their markers.
  void prepare() {
    cuda_ = &comm_.driver.calls();
    if (NCCLPP_LIKELY(comm_.driver.applies())) {
      gpu_->assume(comm_.device);
    } else {
      cuda_ = &comm_.cudart_calls;
      gpu_->enter(comm_.device, context());
      if (!comm_.driver.context_is_current() && comm_.fail_if_reset()) comm_.throw_if_failed();
    }
    marked_ = calls_.first;
    routine_ = may_be_routine(comm_, *marked_) && !is_captured(comm_, *marked_, *cuda_);
    if (NCCLPP_UNLIKELY(!routine_) && !check_streams(comm_, calls_, *cuda_)) marked_ = nullptr;
  }

  /// Calls are *routine* if no check could refuse them, and they are on the same stream as the
  /// last. This tells all of that but whether the stream is being captured.
  static bool may_be_routine(const owned_comm& comm, const pending_call& first) noexcept {
    return NCCLPP_LIKELY(first.launch != nullptr) && NCCLPP_LIKELY(first.next_stream == nullptr) &&
           NCCLPP_LIKELY(comm.calls.is_latest_stream(first.stream)) &&
           NCCLPP_LIKELY(comm.events.available() >= 2) && NCCLPP_LIKELY(!any_tainted());
  }

  /// Whether the gap since the last call decides on a start marker. Then a plain call reads the
  /// clock before the capture query, which can wait for another thread's launch. Otherwise it does
  /// so afterwards, where that costs less.
  static bool has_gap_timed(const owned_comm& comm) noexcept { return comm.size > 1; }

  /// The first call on the stream after that of `call`, or null.
  [[nodiscard]] pending_call* next_marked(const pending_call* call) const noexcept {
    return plain_ ? nullptr : call->next_stream;
  }

  /// Records a marker or a start marker on each stream.
  void record(cudaEvent_t pending_call::*event) noexcept {
    for (const pending_call* call = marked_; call != nullptr; call = next_marked(call)) {
      if (!plain_ && !gpu_->is_on(comm_.device) && !try_enter_gpu(comm_, calls_, *gpu_)) break;
      const cudaError_t code = cuda_->record_event(call->*event, call->stream_handle);
      if (NCCLPP_UNLIKELY(code != cudaSuccess)) fail(comm_, calls_, code, "cudaEventRecord");
    }
  }

  void begin(clock::time_point now) {
    // A start marker tells a slow GPU from slow peers, and a lone rank has none.
    const bool wanted = comm_.size > 1 && (!routine_ || !comm_.time.is_back_to_back());
    starts_ = plain_ ? wanted : (wanted || comm_.timed) && calls_.first->kind != call_kind::wait;
    for (pending_call* call = marked_; call != nullptr; call = next_marked(call)) {
      call->event = comm_.events.take();
      call->start = NCCLPP_UNLIKELY(starts_) ? comm_.events.take() : nullptr;
    }
    comm_.calls.begin(calls_, now);
    // This comes after the queue's fence, which would wait for it.
    event_pool::prefetch(calls_.first->event);
    if (NCCLPP_UNLIKELY(starts_)) event_pool::prefetch(calls_.first->start);
    if (NCCLPP_UNLIKELY(any_tainted())) inherit_taint(comm_, marked_);
  }

  void wait_until_ready() const {
    if (!plain_ && (comm_.strict || comm_.nonblocking)) wait_for_nccl_and_peers(comm_, calls_);
  }

  void record_starts() noexcept {
    if (NCCLPP_UNLIKELY(starts_)) record(&pending_call::start);
  }

  void end() noexcept {
    record(&pending_call::event);
    if (!plain_ && marked_ == nullptr) note_captured(comm_, calls_, *gpu_);
    comm_.calls.end();
    if (has_gap_timed(comm_) && (routine_ || starts_)) comm_.time.note_end();
    if (NCCLPP_UNLIKELY(any_tainted())) inherit_taint(comm_, marked_);
  }

  [[nodiscard]] error_context context() const noexcept { return context(comm_, *calls_.first); }

  NCCLPP_COLD static error_context context(const owned_comm& comm,
                                           const pending_call& call) noexcept {
    const bool graph = call.kind == call_kind::graph_launch;
    return comm.context(graph ? "graph::launch" : name_of(call.kind), call.where);
  }

  static bool is_captured(const owned_comm& comm, const pending_call& call,
                          const stream_calls& cuda) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    const cudaError_t code = cuda.is_capturing(call.stream_handle, &status);
    if (NCCLPP_UNLIKELY(code != cudaSuccess))
      throw_error(comm.api, code, "cudaStreamIsCapturing", context(comm, call));
    return status != cudaStreamCaptureStatusNone;
  }

  /// The checks for calls that are not routine. Returns false if they are being captured.
  [[gnu::noinline]] static bool check_streams(owned_comm& comm, call_range calls,
                                              const stream_calls& cuda) {
    std::size_t streams = 0;
    std::size_t captured = 0;
    for (pending_call* call = calls.first; call != nullptr; call = call->next_stream, ++streams) {
      if (is_captured(comm, *call, cuda)) {
        ++captured;
        continue;
      }
      if (call->stream == unknown_stream) {
        NCCLPP_CALL(comm.api, context(comm, *call), cudaStreamGetId, call->stream_handle,
                    &call->stream);
      }
      if (!comm.calls.is_latest_stream(call->stream))
        change_stream(comm, calls, *call, context(comm, *call));
    }
    if (captured != 0) {
      prepare_capture(comm, calls, captured == streams);
      return false;
    }
    if (any_tainted()) refuse_tainted(comm, calls);
    if (comm.events.available() < 2 * streams)
      comm.events.restock(2 * streams, context(comm, *calls.first));
    return true;
  }

  /// Captured calls do not run now, so they get no markers. The graph's launches are tracked.
  NCCLPP_COLD static void prepare_capture(owned_comm& comm, call_range calls, bool all_streams) {
    const error_context first = context(comm, *calls.first);
    if (calls.first->kind == call_kind::wait) refuse_wait_in_capture(first);
    if (calls.first->kind == call_kind::graph_launch) refuse_launch_in_capture(first);
    if (comm.settings.graph_usage_mode == 0)
      refuse(first, "options::graph_usage_mode is 0, which promises NCCL that nothing is captured");
    if (!all_streams)
      refuse(first, "some of the group's streams are being captured, and some are not");
    graph_state* const graph = graph_state::being_captured();
    for (pending_call& call : calls) {
      call.state = call_state::captured;
      if (graph == nullptr || !comm.orders_streams) continue;
      const captured_work& work = captured_work::of(*graph);
      work.order_behind_calls({call.stream_handle}, /*captured=*/true, call.memory, first);
      if (comm.has_kernels() && !call.part) {
        work.order_behind_last_call(comm, call.stream_handle, first);
      }
    }
    calls.first->graph = graph;
    comm.note_capture();
  }

  NCCLPP_COLD static void note_captured(owned_comm& comm, call_range calls,
                                        device_scope& gpu) noexcept {
    graph_state* const graph = graph_state::being_captured();
    if (graph == nullptr || calls.first->state != call_state::captured) return;
    const error_context first = context(comm, *calls.first);
    try {
      gpu.enter(comm.device, first);
      captured_work::of(*graph).add_calls(comm, calls, first);
    } catch (const std::exception& caught) {
      comm.fail(fault_of(caught, first));
    }
  }

  /// The failure of another communicator that taints one of the streams from `call` on, or null.
  static std::shared_ptr<failure> failure_on_streams(const pending_call* call) {
    for (; call != nullptr; call = call->next_stream) {
      if (auto found = unless_dealt_with(taints().find(call->stream))) return found;
    }
    return nullptr;
  }

  /// Refuses to send the other ranks the garbage of a failed call. A wait sends nothing.
  NCCLPP_COLD static void refuse_tainted(const owned_comm& comm, call_range calls) {
    if (calls.first->kind == call_kind::wait) return;
    if (const auto found = failure_on_streams(calls.first)) comm.raise(*found);
    for (const pending_call& call : calls) {
      const auto found = unless_dealt_with(taints().find(call.memory.read));
      if (found) comm.raise(*found);
    }
  }

  /// For a taint that has appeared since prepare(). Once the calls are in the tracker, the abort of
  /// the failed communicator finds them too, but it may have looked just before.
  NCCLPP_COLD static void inherit_taint(owned_comm& comm, const pending_call* marked) noexcept {
    if (const auto found = failure_on_streams(marked)) comm.inherit(found->cause);
  }

  /// Waits for NCCL to finish an earlier non-blocking call and, in strict mode, for the other ranks
  /// to confirm that they make the same calls.
  NCCLPP_COLD static void wait_for_nccl_and_peers(owned_comm& comm, call_range calls) {
    if (comm.failing()) return;
    if (comm.nonblocking && comm.handle != nullptr) {
      comm.complete(ncclInProgress, "an earlier call", context(comm, *calls.first));
    }
    const call_kind kind = calls.first->kind;
    if (comm.strict && comm.channel && traits_of(kind).scope != call_scope::local) {
      comm.flush_calls();
      comm.channel->confirm(kind == call_kind::graph_launch);
    }
  }

  [[gnu::noinline]] static bool try_enter_gpu(owned_comm& comm, call_range calls,
                                              device_scope& gpu) noexcept {
    const cudaError_t code = gpu.try_enter(comm.device);
    if (code != cudaSuccess) fail(comm, calls, code, "cudaSetDevice");
    return code == cudaSuccess;
  }

  NCCLPP_COLD static void fail(owned_comm& comm, call_range calls, cudaError_t code,
                               const char* function) noexcept {
    comm.fail(cuda_fault(comm.api, code, function, context(comm, *calls.first)));
  }

  /// NCCL drops a whole group for one error, so none of the communicators is in step with its peers
  /// any more. If one has failed already, that is the cause, and `caught` only follows from it.
  NCCLPP_COLD static void fail_all(owned_comm& last, call_range calls, const tracked_call* previous,
                                   const std::exception* caught) noexcept {
    const auto for_all = [&](function_ref<void(owned_comm&)> action) {
      action(last);
      for (auto* each = previous; each != nullptr; each = each->previous_) action(each->comm_);
    };
    first_cause earlier{/*to_throw=*/false};
    for_all([&](owned_comm& comm) {
      comm.await_failure_recorded();
      earlier.consider(comm);
    });
    const fault why = earlier.get() != nullptr ? copy_of(earlier.get()->cause)
                                               : fault_of(*caught, context(last, *calls.first));
    for_all([&](owned_comm& comm) { comm.inherit(why); });
  }

  /// An abort waits for the call lock, so all of them are released before any is waited for.
  NCCLPP_COLD static void wait_for_abort(const owned_comm& comm, call_lock lock,
                                         const tracked_call* previous) noexcept {
    if (lock) lock.unlock();
    for (auto* each = previous; each != nullptr; each = each->previous_) {
      if (each->lock_) each->lock_.unlock();
    }
    comm.wait_for_abort();
  }

  owned_comm& comm_;
  call_lock& lock_;
  const call_range calls_;
  device_scope* const gpu_ = nullptr;  // Null for plain calls.
  tracked_call* const previous_ = nullptr;
  const stream_calls* cuda_ = nullptr;
  pending_call* marked_ = nullptr;  // The first call, unless the calls get no markers.
  bool routine_ = false;
  const bool plain_ = false;
  bool starts_ = false;  // The calls get start markers.
};

}  // namespace detail
NCCLPP_END_NAMESPACE
