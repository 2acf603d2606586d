#pragma once

#include <ncclpp/cuda/driver_contexts.hpp>
#include <ncclpp/cuda/memory_view.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_INLINE int locate(const void* data, std::size_t count, std::size_t element_size,
                         std::size_t alignment, const error_context& context) {
  if (checked_bytes(count, element_size, context) == 0) return anywhere;
  if (data == nullptr) refuse<pointer_error>(context, "null pointer to ", count, " elements");
  if (reinterpret_cast<std::uintptr_t>(data) % alignment != 0) {
    refuse<pointer_error>(context, "the pointer is not aligned to ", alignment, " bytes");
  }
  const any_context query;
  cudaPointerAttributes found{};
  NCCLPP_CALL(cuda_of<linked_api>, context, cudaPointerGetAttributes, &found, data);
  if (found.type == cudaMemoryTypeUnregistered) {
    refuse<pointer_error>(context,
                          "the pointer is to pageable host memory, or to memory that was freed, "
                          "and a GPU needs device, pinned or managed memory");
  }
  return found.type == cudaMemoryTypeDevice ? found.device : anywhere;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
