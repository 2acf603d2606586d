#pragma once

/// \file
/// The last step of a call: handing it to NCCL, and finding out what an error from NCCL means.

#include <ncclpp/detail/call/raw_group.hpp>

#include <cstring>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// NCCL's group on this thread. The destructor ends it, because a group that is left open would
/// swallow every later call.
class nccl_group {
 public:
  nccl_group() = default;
  nccl_group(const nccl_table& nccl, call_site where) { start(nccl, where); }
  nccl_group(const nccl_group&) = delete;
  nccl_group& operator=(const nccl_group&) = delete;
  ~nccl_group() { (void)end(); }

  void start(const nccl_table& nccl, call_site where) {
    if (const ncclResult_t result = nccl.ncclGroupStart()) cannot_start(nccl, result, where);
    nccl_ = &nccl;
  }

  [[nodiscard]] bool is_open() const noexcept { return nccl_ != nullptr; }

  /// Only while it is open.
  [[nodiscard]] const nccl_table& api() const noexcept { return *nccl_; }

  [[nodiscard]] ncclResult_t end() noexcept {
    return NCCLPP_LIKELY(is_open()) ? std::exchange(nccl_, nullptr)->ncclGroupEnd() : ncclSuccess;
  }

 private:
  [[noreturn]] NCCLPP_COLD static void cannot_start(const nccl_table& nccl, ncclResult_t result,
                                                    call_site where) {
    if (const char* const why = nccl.load_error()) refuse<unsupported_error>({"group", where}, why);
    throw_error(nccl, result, "ncclGroupStart", {"group", where});
  }

  const nccl_table* nccl_ = nullptr;
};

/// Errors in a batch are reported under the name and call site of its first call.
inline error_context context_of(const batch& b) noexcept {
  return b.comm->context(name_of(b.calls.first->kind), b.calls.first->where);
}

inline bool is_error(ncclResult_t result) noexcept {
  return NCCLPP_UNLIKELY(result != ncclSuccess) && result != ncclInProgress;
}

/// Describes an error that a call on `comm` returned.
NCCLPP_COLD inline fault communicator_fault(const comm_state& comm, ncclResult_t code,
                                            std::string_view call, const error_context& context) {
  const api_table& api = comm.api;
  fault made = nccl_fault(api, code, call, context);
  if (code == ncclRemoteError || code == ncclSystemError) made.kind = fault_kind::transport;
  if (code != ncclUnhandledCudaError) return made;

  // NCCL hides CUDA's code. If it is a sticky one, these calls return it too.
  const relaxed_capture relaxed{api};
  cudaEvent_t event = nullptr;
  cudaError_t cause = api.cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  if (cause == cudaSuccess) {
    cause = api.cudaEventQuery(event);
    succeeded(api, api.cudaEventDestroy(event));
  }
  succeeded(api, cause);
  return is_sticky(cause) ? cuda_fault(api, cause, call, context) : made;
}

/// Describes an error that ncclCommGetAsyncError reported.
NCCLPP_COLD inline fault asynchronous_fault(const comm_state& comm, ncclResult_t code,
                                            const error_context& context) {
  fault made = communicator_fault(comm, code, "communication", context);
  if (made.kind == fault_kind::nccl) made.kind = fault_kind::transport;
  return made;
}

inline bool any_failed(batch_range batches) noexcept {
  for (const batch& b : batches) {
    if (NCCLPP_UNLIKELY(b.comm->has_failed())) return true;
  }
  return false;
}

/// Throws for an error that NCCL returned to `culprit`, and first fails that if it is owned.
[[noreturn]] NCCLPP_COLD inline void launch_failed(batch_range batches, const batch& culprit,
                                                   ncclResult_t result, bool from_group = false) {
  // An abort makes blocked calls return an error. The caller reports the earlier failure instead.
  if (any_failed(batches)) throw_fault({fault_kind::aborted, "the call was aborted"});
  comm_state& comm = *culprit.comm;
  fault seen =
      communicator_fault(comm, result, from_group ? "its group" : "the call", context_of(culprit));
  seen.from_group = from_group;
  if (comm.owner != nullptr) comm.owner->diagnose_and_fail(comm, seen);
  throw_fault(seen);
}

/// The same for the result of a single call. NCCL refuses a lone transfer to the rank itself,
/// unless the program has an ncclGroupStart of its own open.
[[noreturn]] NCCLPP_COLD inline void call_failed(batch_range batches, const batch& culprit,
                                                 ncclResult_t result, bool in_group,
                                                 device_scope& gpu) {
  gpu.resync();
  const pending_call& call = *culprit.calls.first;
  const bool to_itself =
      is_transfer(call.kind) && !is_one_sided(call.kind) && call.peer == culprit.comm->rank;
  if (result == ncclInvalidUsage && to_itself && !in_group && !culprit.comm->nonblocking) {
    refuse(context_of(culprit),
           "a rank's send to itself and the matching recv must be in one group; use send_recv");
  }
  launch_failed(batches, culprit, result);
}

/// The same for the result of a whole group, where NCCL does not say whose error it is. If the
/// group spans several GPUs, a culprit is named only if its GPU has a sticky error.
[[noreturn]] NCCLPP_COLD inline void group_failed(batch_range batches, const batch& asked,
                                                  ncclResult_t result, device_scope& gpu) {
  gpu.resync();
  const batch* reporter = &asked;
  bool one_gpu = true;
  for (const batch& b : batches) {
    one_gpu = one_gpu && b.comm->device == asked.comm->device;
    if (reporter->comm->owner == nullptr) reporter = &b;
  }
  if (one_gpu) launch_failed(batches, asked, result);
  for (const batch& b : batches) {
    gpu.enter(b.comm->device, context_of(b));
    const fault seen = communicator_fault(*b.comm, result, "the call", context_of(b));
    if (seen.kind == fault_kind::cuda) launch_failed(batches, b, result);
  }
  launch_failed(batches, *reporter, result, /*from_group=*/true);
}

/// For a call inside `capture` that names no stream.
NCCLPP_COLD inline void require_captured(const comm_state& comm, const error_context& context) {
  if (is_capturing(comm.api, comm.stream.handle, context)) return;
  refuse(context,
         "the call names no stream, and comm.stream() is not being captured. It would run now, and "
         "not in the graph: pass the stream that `capture` was given");
}

inline ncclResult_t launch_nothing(comm_state& /*comm*/, const pending_call& /*call*/) {
  return ncclSuccess;
}

/// The launch function of a call that may need a proxy stream, a premul_sum operator or both.
NCCLPP_COLD inline ncclResult_t launch_with_helpers(comm_state& comm, const pending_call& given) {
  pending_call call = given;
  if (call.stream_handle == cudaStreamPerThread && comm.nonblocking) {
    call.stream_handle = comm.enter_proxy_stream(comm.context(name_of(call.kind), call.where));
  }
  if (call.reduction != reduction_kind::premul_sum) return call.plain_launch(comm, call);

  // NCCL copies the operator into the call, so it can be destroyed at once. That is always inside a
  // group: outside one, a non-blocking communicator would refuse to destroy it.
  void* scalar = call.scale.bytes;
  if (call.scale.on_device) std::memcpy(&scalar, call.scale.bytes, sizeof scalar);
  const ncclResult_t made = comm.api.ncclRedOpCreatePreMulSum(
      &call.nccl_op, scalar, call.nccl_type,
      call.scale.on_device ? ncclScalarDevice : ncclScalarHostImmediate, comm.handle);
  if (made != ncclSuccess) return made;
  const ncclResult_t result = call.plain_launch(comm, call);
  const ncclResult_t destroyed = comm.api.ncclRedOpDestroy(call.nccl_op, comm.handle);
  return result != ncclSuccess ? result : destroyed;
}

/// The end of launch_calls after an error, or when a communicator is non-blocking and NCCL has only
/// begun the calls.
NCCLPP_COLD inline void finish_launch(batch_range batches, ncclResult_t result, device_scope& gpu) {
  if (is_error(result)) group_failed(batches, *batches.first, result, gpu);
  for (const batch& b : batches) {
    comm_state& comm = *b.comm;
    if (result == ncclInProgress) {
      comm.nonblocking = true;
      // An owner's deadline is kept by the watchdog, which fails it.
      const milliseconds limit = comm.owner != nullptr ? no_timeout : comm.timeout.load();
      const ncclResult_t outcome = comm.await_nccl(limit, [&] { return any_failed(batches); });
      if (outcome == ncclInProgress && !any_failed(batches)) {
        refuse<timeout_error>(context_of(b), "NCCL has not enqueued it after ", limit,
                              ". The communicator is borrowed: its owner must call ncclCommAbort");
      }
      if (outcome != ncclSuccess) group_failed(batches, b, outcome, gpu);
    }
    if (!comm.proxy_in_use) continue;
    gpu.enter(comm.device, context_of(b));
    comm.leave_proxy_stream(context_of(b));
  }
}

/// Makes NCCL's C calls, of which there is at least one. Returns the first error, or else the last
/// result.
inline ncclResult_t launch_each(comm_state& comm, call_range calls) {
  for (const pending_call* call = calls.begin();;) {
    const ncclResult_t result = call->launch(comm, *call);
    if (NCCLPP_UNLIKELY(is_error(result)) || ++call == calls.end()) return result;
  }
}

/// Comes before a launch, which could hide that the program's own group has ended.
inline void look_for_end_of_raw_group(const nccl_group* own) noexcept {
  thread_deferred_calls* const earlier = thread_deferred_calls::current();
  if (NCCLPP_UNLIKELY(earlier != nullptr)) earlier->look_for_end(own != nullptr ? 1 : 0);
}

/// Hands the calls to NCCL, and ends `group` unless it is null. When it returns, they are on their
/// streams. A usage_error means that nothing was enqueued. After any other error, NCCL has dropped
/// the calls of all the communicators, and `group` may still be open.
inline void launch_calls(batch_range batches, nccl_group* group, device_scope& gpu) {
  look_for_end_of_raw_group(group);
  ncclResult_t result = ncclSuccess;
  for (const batch& b : batches) {
    if (!gpu.is_on(b.comm->device)) gpu.enter(b.comm->device, context_of(b));
    result = launch_each(*b.comm, b.calls);
    if (is_error(result)) call_failed(batches, b, result, group != nullptr, gpu);
  }
  if (group != nullptr) result = group->end();
  const bool nonblocking = batches.first->comm->nonblocking;  // Then all of them are.
  if (NCCLPP_UNLIKELY(result != ncclSuccess) || NCCLPP_UNLIKELY(nonblocking))
    finish_launch(batches, result, gpu);
  if (NCCLPP_UNLIKELY(!surely_launched())) note_if_deferred(batches);
}

/// The end of launch_plain, if the batch's result is not success or it may have been deferred.
NCCLPP_COLD inline void finish_plain_launch(comm_state& comm, call_range calls,
                                            ncclResult_t result) {
  const batch only{&comm, calls};
  device_scope gpu{comm.api};
  gpu.assume(comm.device);
  if (result != ncclSuccess) finish_launch({&only, 1}, result, gpu);
  note_if_deferred({&only, 1});
}

/// call_failed for launch_plain.
[[noreturn]] NCCLPP_COLD inline void plain_call_failed(comm_state& comm, call_range calls,
                                                       ncclResult_t result, bool in_group) {
  const batch only{&comm, calls};
  device_scope gpu{comm.api};
  gpu.assume(comm.device);
  call_failed({&only, 1}, only, result, in_group, gpu);
}

/// launch_calls for one blocking communicator whose GPU is current.
inline void launch_plain(comm_state& comm, call_range calls, nccl_group* group) {
  look_for_end_of_raw_group(group);
  ncclResult_t result = launch_each(comm, calls);
  if (NCCLPP_UNLIKELY(is_error(result))) plain_call_failed(comm, calls, result, group != nullptr);
  if (NCCLPP_LIKELY(group != nullptr)) result = group->end();
  if (NCCLPP_UNLIKELY(result != ncclSuccess) || NCCLPP_UNLIKELY(!surely_launched())) {
    finish_plain_launch(comm, calls, result);
  }
}

}  // namespace detail
NCCLPP_END_NAMESPACE
