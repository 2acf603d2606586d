#pragma once

/// \file
/// Allocating and freeing the memory of device_buffer and pinned_buffer.

#include <ncclpp/cuda/memory.hpp>
#include <ncclpp/detail/cuda/stream_order.hpp>

#include <memory>
#include <new>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Waits for the GPU as freeing cudaMalloc's memory does. cudaDeviceSynchronize would invalidate a
/// capture on any thread, in any mode.
inline void wait_for_gpu(const cuda_table& cuda) noexcept {
  void* token = nullptr;
  const bool allocated = NCCLPP_TRY(cuda, cuda.cudaMalloc(&token, 1)) == cudaSuccess;
  NCCLPP_TRY(cuda, allocated ? cuda.cudaFree(token) : cuda.cudaDeviceSynchronize());
}

/// Device memory, and how to free it.
struct allocation {
  void* data = nullptr;
  std::size_t bytes = 0;
  int device = -1;
  memory_kind kind = memory_kind::standard;
  cudaStream_t stream = nullptr;  ///< For memory that is freed in a stream's order.
  std::shared_ptr<owned_stream> keeps_stream = {};
  bool captured = false;  ///< It was allocated in a capture, so its free must be captured too.

  [[nodiscard]] bool is_ordered() const noexcept {
    return stream != nullptr && !(keeps_stream && keeps_stream->released);
  }

  cudaError_t free_now(const cuda_table& cuda, const nccl_table& nccl) const noexcept {
    try {
      if (is_ordered()) {
        const stream_info on = keeps_stream ? info_of(*keeps_stream) : stream_info{stream};
        order_behind_calls(on, {{}, {data, bytes}}, {"free", {}, -1, device});
        return cuda.cudaFreeAsync(data, stream);
      }
    } catch (const std::exception&) {
      // Then it waits for the GPU.
    }
    // Only cudaMalloc's memory makes its free wait for the work that uses it.
    if (kind != memory_kind::standard) wait_for_gpu(cuda);
    if (kind != memory_kind::nccl) return cuda.cudaFree(data);
    (void)nccl.ncclMemFree(data);
    return cudaSuccess;
  }

  void free(const cuda_table& cuda, const nccl_table& nccl) noexcept;
};

/// A free that may have to wait: for the end of a group or capture, and then for calls.
class pending_free {
 public:
  /// With no `nccl`, it is pinned host memory, and `device` is the GPU that it was pinned through.
  pending_free(const cuda_table& cuda, const nccl_table* nccl, allocation memory) noexcept
      : cuda_(&cuda), nccl_(nccl), memory_(std::move(memory)) {}

  /// Freeing waits for the whole GPU, with no deadline. So the runtime first waits for the calls
  /// there, and takes the free over if one cannot be stopped. It does that during unwinding too,
  /// where the wait would keep the exception from the `catch` that aborts a stuck call.
  [[gnu::noinline]] void operator()() const noexcept {
    const byte_range range{memory_.data, memory_.bytes};
    if (!due_ && hand_over(range)) return;
    release_on(*cuda_, memory_.device, [this] {
      return nccl_ != nullptr ? memory_.free_now(*cuda_, *nccl_)
                              : cuda_->cudaFreeHost(memory_.data);
    });
    clear_taint(range);
  }

 private:
  /// Returns false if the memory can be freed now.
  bool hand_over(byte_range range) const noexcept {
    release_behind_raw_groups();
    const runtime_hooks* const runtime = hooks();
    const bool deferred = is_deferred(nullptr, {{}, range});
    const bool must_not_wait =
        runtime != nullptr &&
        (std::uncaught_exceptions() > 0 || (current_thread.defers_frees && !memory_.is_ordered()));
    const bool stuck = !deferred && !must_not_wait && runtime != nullptr && !memory_.is_ordered() &&
                       !runtime->await_calls(memory_.device, range);
    if (!deferred && !must_not_wait && !stuck) return false;
    try {
      pending_free later = *this;
      later.due_ = !deferred;
      const int device = nccl_ != nullptr ? memory_.device : -1;
      if (!deferred) return runtime->defer_free(device, later, stuck);
      current_thread.deferred->add(later);
      return true;
    } catch (const std::bad_alloc&) {
      return deferred || stuck;  // Then a leak does less harm.
    }
  }

  const cuda_table* cuda_;
  const nccl_table* nccl_;
  allocation memory_;
  bool due_ = false;
};

[[gnu::noinline]] inline void allocation::free(const cuda_table& cuda,
                                               const nccl_table& nccl) noexcept {
  if (data != nullptr && !in_forked_child()) {
    if (captured && current_thread.group == nullptr) {
      release_on(cuda, device, [&] { return free_now(cuda, nccl); });
    } else {
      release_when_unused(pending_free{cuda, &nccl, *this});
    }
  }
  drop_when_unused(std::move(keeps_stream));
  *this = {};
}

[[noreturn]] NCCLPP_COLD inline void allocation_failed(const cuda_table& cuda, cudaError_t code,
                                                       std::size_t bytes,
                                                       const error_context& context) {
  throw_error(cuda, code, text("allocating ", bytes, " bytes").c_str(), context);
}

/// Returns CUDA's code if memory has run out, which NCCL says only in its warning.
NCCLPP_COLD inline cudaError_t allocate_from_nccl(const nccl_table& nccl, void** data,
                                                  std::size_t bytes, const error_context& context) {
  open_nccl(nccl, context);
  const ncclResult_t result = nccl.ncclMemAlloc(data, bytes);
  if (result == ncclSuccess) return cudaSuccess;
  if (last_warning(nccl).find("out of memory") == std::string::npos) {
    throw_error(nccl, result, "ncclMemAlloc", context);
  }
  return cudaErrorMemoryAllocation;
}

/// Memory that is ready on every stream, filled from `host` unless that is null.
inline allocation allocate(const cuda_table& cuda, const nccl_table& nccl, device on,
                           std::size_t bytes, memory_kind kind, const void* host,
                           const error_context& context) {
  const device_scope scope{cuda, on, context};
  allocation made{nullptr, bytes, on.index(), kind};
  if (bytes == 0) return made;
  watch_for_fork();
  const relaxed_capture relaxed{cuda};
  // A temporary stream does not wait for the program's work, and is not part of its capture.
  const bool needs_stream = host != nullptr || kind == memory_kind::pool;
  const auto own = needs_stream ? make_stream(cuda, on.index(), 0, context) : nullptr;

  cudaError_t code = cudaSuccess;
  if (kind == memory_kind::standard) {
    code = cuda.cudaMalloc(&made.data, bytes);
  } else if (kind == memory_kind::pool) {
    code = cuda.cudaMallocAsync(&made.data, bytes, own->handle);
  } else {
    code = allocate_from_nccl(nccl, &made.data, bytes, context);
  }
  if (code != cudaSuccess) allocation_failed(cuda, code, bytes, context);
  clear_taint(byte_range{made.data, bytes});  // It may be that of a failed call's output.

  try {
    if (host != nullptr) {
      NCCLPP_CALL(cuda, context, cudaMemcpyAsync, made.data, host, bytes, cudaMemcpyDefault,
                  own->handle);
    }
    if (own) NCCLPP_CALL(cuda, context, cudaStreamSynchronize, own->handle);
  } catch (...) {
    made.free(cuda, nccl);
    throw;
  }
  return made;
}

/// Pool memory that is allocated and freed in the order of `stream`.
inline allocation allocate_on(const cuda_table& cuda, const stream_info& stream, std::size_t bytes,
                              error_context context) {
  context.device = stream.device;
  if (context.device < 0) NCCLPP_CALL(cuda, context, cudaGetDevice, &context.device);
  const device_scope scope{cuda, context.device, context};
  allocation made{nullptr, bytes, context.device, memory_kind::pool};
  if (bytes == 0) return made;
  watch_for_fork();
  // The per-thread stream may be another one by the time of the free.
  if (stream.handle != cudaStreamPerThread) made.stream = stream.handle;
  if (stream.owner != nullptr) made.keeps_stream = stream.owner->self.lock();
  made.captured = is_capturing(cuda, stream.handle, context);
  const cudaError_t code = cuda.cudaMallocAsync(&made.data, bytes, stream.handle);
  if (code != cudaSuccess) allocation_failed(cuda, code, bytes, context);
  clear_taint(byte_range{made.data, bytes});
  return made;
}

/// Page-locked memory that every GPU can reach. Null for no bytes.
inline void* allocate_pinned(const cuda_table& cuda, device through, std::size_t bytes,
                             const error_context& context) {
  const device_scope scope{cuda, through, context};
  if (bytes == 0) return nullptr;
  const relaxed_capture relaxed{cuda};
  void* memory = nullptr;
  const cudaError_t code =
      cuda.cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
  if (code != cudaSuccess) allocation_failed(cuda, code, bytes, context);
  watch_for_fork();
  clear_taint(byte_range{memory, bytes});
  return memory;
}

/// The GPU through whose context `data` was pinned. Refuses any other memory.
inline int pinned_through(const cuda_table& cuda, const void* data, const error_context& context) {
  const any_context query;
  cudaPointerAttributes found{};
  NCCLPP_CALL(cuda, context, cudaPointerGetAttributes, &found, data);
  if (found.type != cudaMemoryTypeHost)
    refuse<pointer_error>(context, "the memory is not pinned host memory");
  return found.device;
}

inline void free_pinned(const cuda_table& cuda, int through, void* data,
                        std::size_t bytes) noexcept {
  release_when_unused(pending_free{cuda, nullptr, {data, bytes, through}});
}

}  // namespace detail
NCCLPP_END_NAMESPACE
