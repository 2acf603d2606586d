#pragma once

#include <ncclpp/cuda/stream.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>

NCCLPP_BEGIN_NAMESPACE

/// Where a device_buffer's memory comes from.
enum class memory_kind : std::uint8_t {
  standard,  ///< cudaMalloc.
  pool,      ///< The GPU's stream-ordered pool. Other GPUs need grant_pool_access to reach it.
  nccl,      ///< ncclMemAlloc, which suits registration.
};

namespace detail {

/// Device memory, and how to free it.
struct allocation {
  void* data = nullptr;
  std::size_t bytes = 0;
  int device = -1;
  memory_kind kind = memory_kind::standard;
  cudaStream_t stream = nullptr;  ///< For memory that is freed in a stream's order.
  std::shared_ptr<owned_stream> keeps_stream = {};
  bool captured = false;  ///< It is a node of a graph, as its freeing must be.

  cudaError_t free_now(const api_table& api) const noexcept;

  void free(const api_table& api) noexcept;
};

/// Memory that is ready on every stream, filled from `host` unless that is null.
allocation allocate(const api_table& api, device on, std::size_t bytes, memory_kind kind,
                    const void* host, const error_context& context);

/// Pool memory that is allocated and freed in the order of `stream`.
allocation allocate_on(const api_table& api, const stream_info& stream, std::size_t bytes,
                       error_context context);

/// Page-locked memory that every GPU can reach. Null for no bytes.
void* allocate_pinned(const cuda_table& cuda, device through, std::size_t bytes,
                      const error_context& context);

/// The GPU through whose context `data` was pinned. Refuses any other memory.
int pinned_through(const cuda_table& cuda, const void* data, const error_context& context);

void free_pinned(const cuda_table& cuda, int through, void* data, std::size_t bytes) noexcept;

}  // namespace detail
NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/cuda/allocation.ipp>
#endif
