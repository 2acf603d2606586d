#pragma once

/// \file
/// Launches kernels through the driver, which spares the runtime's search for the kernel.

#include <ncclpp/detail/cuda/driver.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Launches the program's kernels on one GPU, which must be current. Not thread-safe.
class kernel_launcher {
 public:
  /// As cudaLaunchKernel.
  [[nodiscard]] cudaError_t operator()(const void* kernel, dim3 blocks, dim3 threads,
                                       void** arguments, std::size_t shared_bytes,
                                       cudaStream_t stream) noexcept {
    // The runtime gives a thread its context on first use, and the driver does not.
    if (last_function_ == nullptr || kernel != last_kernel_ ||
        driver_contexts::get().thread_is_unbound()) {
      if (const cudaError_t code = look_up(kernel)) return code;
    }
    const auto shared = static_cast<unsigned>(shared_bytes);
    if (shared != shared_bytes) return cudaErrorInvalidValue;
    return launch_(last_function_, blocks.x, blocks.y, blocks.z, threads.x, threads.y, threads.z,
                   shared, stream, arguments, nullptr);
  }

 private:
  cudaError_t look_up(const void* kernel) noexcept {
    if (launch_ == nullptr && !find_in_driver("cuLaunchKernel", launch_)) {
      return cudaErrorNotSupported;
    }
    last_kernel_ = kernel;
    last_function_ = nullptr;
    return cudaGetFuncBySymbol(&last_function_, kernel);
  }

  driver_launch launch_ = nullptr;
  const void* last_kernel_ = nullptr;
  cudaFunction_t last_function_ = nullptr;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
