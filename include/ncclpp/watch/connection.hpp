#pragma once

#include <ncclpp/core/version.hpp>
#include <ncclpp/cuda/stream.hpp>
#include <ncclpp/watch/gate.hpp>
#include <ncclpp/watch/registered_memory.hpp>
#include <ncclpp/watch/shortcut.hpp>

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// NCCL's communicator, owned or borrowed, and the few resources that calls on it need. Unless a
/// function says otherwise, its GPU must be current and one thread uses it at a time.
struct connection {
  connection(const api_table& table, int nccl_version) noexcept
      : api(table), version(nccl_version) {}
  connection(const connection&) = delete;
  connection& operator=(const connection&) = delete;
  ~connection() { free_helpers(); }

  const api_table& api;
  const int version;
  ncclComm_t handle = nullptr;
  int rank = -1;
  int size = 0;
  int device = -1;
  /// No call reports the mode. An owner learns it at init, others at the first ncclInProgress.
  std::atomic<bool> nonblocking{false};
  shortcut direct;

  std::shared_ptr<const void> keeps_config;  ///< NCCL keeps a pointer to the name.
  std::mutex registered_mutex;
  std::vector<registered_memory> registered;

  // Where things are in scratch().
  static constexpr std::size_t barrier_offset = 0;
  static constexpr std::size_t fence_offset = 32;
  static constexpr std::size_t value_offset = 128;
  static constexpr std::size_t value_size = 128;

  [[nodiscard]] error_context context(const char* operation, call_site where) const noexcept {
    return {operation, where, rank, device};
  }

  [[nodiscard]] stream_calls runtime_calls() const noexcept {
    return {api.cudaStreamIsCapturing, api.cudaEventRecord};
  }

  /// Fills in the rank, size and GPU from the handle.
  void describe(const error_context& context) {
    NCCLPP_CALL(api, context, ncclCommUserRank, handle, &rank);
    NCCLPP_CALL(api, context, ncclCommCount, handle, &size);
    NCCLPP_CALL(api, context, ncclCommCuDevice, handle, &device);
  }

  /// The communicator's asynchronous state. Any thread may ask a blocking communicator.
  [[nodiscard]] ncclResult_t state() const noexcept {
    ncclResult_t found = ncclSuccess;
    const ncclResult_t asked = api.ncclCommGetAsyncError(handle, &found);
    return asked != ncclSuccess ? asked : found;
  }

  /// Polls until NCCL has finished the last call, or `give_up` says to.
  template <class GiveUp>
  [[nodiscard]] ncclResult_t settle(GiveUp give_up) noexcept {
    ncclResult_t result = ncclSuccess;
    poll_until([&] {
      result = state();
      if (result == ncclInProgress) nonblocking = true;
      return result != ncclInProgress || give_up();
    });
    return result;
  }

  /// A little device memory. An owner has it from the start, so that any thread may ask; after
  /// free_helpers() the address is good only for a call that will be refused.
  [[nodiscard]] char* scratch(std::size_t offset, const error_context& context) {
    if (scratch_ == nullptr) {
      const device_scope scope{api, device, context};
      const relaxed_capture relaxed{api};
      void* memory = nullptr;
      NCCLPP_CALL(api, context, cudaMalloc, &memory, value_offset + value_size);
      watch_for_fork();
      scratch_ = static_cast<char*>(memory);
    }
    return scratch_ + offset;
  }

  /// A stream of ncclpp's own, for fences.
  [[nodiscard]] stream_info fence_stream(const error_context& context) {
    return info_of(lazily(fence_stream_, context));
  }

  /// A stream that follows graphs launched on another GPU. Not the fence stream, because it shares
  /// the failures of the streams that it has followed.
  [[nodiscard]] stream_info replay_stream(const error_context& context) {
    return info_of(lazily(replay_stream_, context));
  }

  /// NCCL runs a communicator's launches in order, whatever their streams. So this transfer to
  /// itself ends after all of them, and touches no stream that the program may have destroyed.
  [[nodiscard]] ncclResult_t enqueue_fence() const noexcept {
    char* const bytes = scratch_ + fence_offset;
    const ncclResult_t opened = api.ncclGroupStart();
    if (opened != ncclSuccess) return opened;
    cudaStream_t on = fence_stream_->handle;
    ncclResult_t result = api.ncclSend(bytes, 1, ncclUint8, rank, handle, on);
    if (result == ncclSuccess) result = api.ncclRecv(bytes + 16, 1, ncclUint8, rank, handle, on);
    const ncclResult_t ended = api.ncclGroupEnd();
    return result != ncclSuccess ? result : ended;
  }

  /// A non-blocking communicator launches from another thread, where the per-thread stream is
  /// another stream. This returns a stand-in that follows the caller's.
  [[nodiscard]] NCCLPP_COLD cudaStream_t enter_bridge(const error_context& context) {
    cudaStream_t bridge = lazily(bridge_stream_, context).handle;
    chain(cudaStreamPerThread, bridge, context);
    return bridge;
  }

  /// Makes the caller's per-thread stream follow the stand-in.
  NCCLPP_COLD void leave_bridge(const error_context& context) {
    chain(bridge_stream_->handle, cudaStreamPerThread, context);
  }

  [[nodiscard]] ncclResult_t deregister(registered_memory memory) const noexcept {
    return memory.window ? api.ncclCommWindowDeregister(handle, memory.handle)
                         : api.ncclCommDeregister(handle, memory.handle);
  }

  /// May wait for the whole GPU. Any GPU may be current.
  void free_helpers() noexcept {
    fence_stream_.reset();
    replay_stream_.reset();
    bridge_stream_.reset();
    if (scratch_ == nullptr || std::exchange(scratch_freed_, true)) return;
    release_on(api, device, [this] { return api.cudaFree(scratch_); });
  }

 private:
  owned_stream& lazily(std::shared_ptr<owned_stream>& stream, const error_context& context) const {
    if (!stream) stream = make_stream(api, device, 0, context);
    return *stream;
  }

  void chain(cudaStream_t first, cudaStream_t second, const error_context& context) const {
    cudaEvent_t event = nullptr;
    NCCLPP_CALL(api, context, cudaEventCreateWithFlags, &event, cudaEventDisableTiming);
    const at_scope_exit destroy{[&] { succeeded(api, api.cudaEventDestroy(event)); }};
    NCCLPP_CALL(api, context, cudaEventRecord, event, first);
    NCCLPP_CALL(api, context, cudaStreamWaitEvent, second, event, 0U);
  }

  char* scratch_ = nullptr;
  bool scratch_freed_ = false;
  std::shared_ptr<owned_stream> fence_stream_;
  std::shared_ptr<owned_stream> replay_stream_;
  std::shared_ptr<owned_stream> bridge_stream_;
};

/// Describes an error that a communicator returned, or reported later.
NCCLPP_COLD inline fault communicator_fault(const connection& link, ncclResult_t code,
                                            std::string_view call, const error_context& context) {
  fault made = nccl_fault(link.api, code, call, context);
  if (code == ncclRemoteError || code == ncclSystemError) made.kind = fault_kind::transport;
  if (code != ncclUnhandledCudaError) return made;
  // NCCL hides the code, but after a sticky fault even this call returns it.
  const relaxed_capture relaxed{link.api};
  cudaEvent_t event = nullptr;
  cudaError_t cause = link.api.cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  if (cause == cudaSuccess) {
    cause = link.api.cudaEventQuery(event);
    succeeded(link.api, link.api.cudaEventDestroy(event));
  }
  succeeded(link.api, cause);
  return is_sticky(cause) ? cuda_fault(link.api, cause, call, context) : made;
}

/// Describes an asynchronous error.
NCCLPP_COLD inline fault asynchronous_fault(const connection& link, ncclResult_t code,
                                            const error_context& context) {
  fault made = communicator_fault(link, code, "communication", context);
  if (made.kind == fault_kind::nccl) made.kind = fault_kind::transport;
  return made;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
