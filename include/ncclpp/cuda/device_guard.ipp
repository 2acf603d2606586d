#pragma once

#include <ncclpp/cuda/device_guard.hpp>
#include <ncclpp/cuda/driver_contexts.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_COLD NCCLPP_INLINE void device_scope::cannot_enter(int index, cudaError_t code,
                                                          const error_context& context) const {
  if (code == cudaErrorInvalidDevice) {
    succeeded(cuda_, code);
    check_device(cuda_, index, context);
  }
  throw_error(cuda_, code, "cudaSetDevice", context);
}

NCCLPP_COLD NCCLPP_INLINE void device_scope::unbind() noexcept { driver_contexts::get().unbind(); }

NCCLPP_INLINE cudaError_t device_scope::change_to(int index) noexcept {
  const driver_contexts& driver = driver_contexts::get();
  if (previous_ == 0 && current_ == 0 && driver.thread_is_unbound()) unbound_ = true;
  if (!unbound_ || !driver.bind(index)) {
    if (const cudaError_t code = cuda_.cudaSetDevice(index)) return code;
  }
  current_ = index;
  return cudaSuccess;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
