#pragma once

#include <ncclpp/cuda/stream.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_INLINE std::shared_ptr<owned_stream> make_stream(const cuda_table& cuda, int index,
                                                        int priority,
                                                        const error_context& context) {
  watch_for_fork();
  auto made = std::make_shared<owned_stream>(cuda, index);
  cudaStream_t handle = nullptr;
  NCCLPP_CALL(cuda, context, cudaStreamCreateWithPriority, &handle, cudaStreamNonBlocking,
              priority);
  made->handle = handle;
  NCCLPP_CALL(cuda, context, cudaStreamGetId, handle, &made->id);
  return made;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
