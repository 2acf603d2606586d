#pragma once

/// \file
/// Launches kernels through the driver, which spares the runtime's search for the kernel.

#include <ncclpp/detail/cuda/driver.hpp>

#include <cuda.h>

#include <optional>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Launches the program's kernels on one GPU, which must be current. Not thread-safe.
class kernel_launcher {
 public:
  /// As cudaLaunchKernel. For `early`, see launch_config::start_early.
  [[nodiscard]] cudaError_t operator()(const void* kernel, dim3 blocks, dim3 threads,
                                       void** arguments, std::size_t shared_bytes,
                                       cudaStream_t stream, bool early) noexcept {
    // The runtime gives a thread its context on first use, and the driver does not.
    if (function_ == nullptr || kernel != kernel_ || driver_contexts::get().thread_is_unbound()) {
      if (const cudaError_t code = look_up(kernel)) return code;
    }
    if (early && !can_wait_) {
      cudaFuncAttributes found{};
      if (const cudaError_t code = cudaFuncGetAttributes(&found, kernel)) return code;
      can_wait_ = found.ptxVersion >= 90;
    }
    const auto shared = static_cast<unsigned>(shared_bytes);
    if (shared != shared_bytes) return cudaErrorInvalidValue;

    CUlaunchAttribute overlap{};
    overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    overlap.value.programmaticStreamSerializationAllowed = 1;
    const CUlaunchConfig config{blocks.x,  blocks.y, blocks.z, threads.x, threads.y,
                                threads.z, shared,   stream,   &overlap,  early && *can_wait_};
    // The driver's error codes are those of the runtime.
    return static_cast<cudaError_t>(launch_(&config, function_, arguments, nullptr));
  }

 private:
  cudaError_t look_up(const void* kernel) noexcept {
    if (launch_ == nullptr && !find_in_driver("cuLaunchKernelEx", launch_)) {
      return cudaErrorNotSupported;
    }
    kernel_ = kernel;
    function_ = nullptr;
    can_wait_.reset();
    return cudaGetFuncBySymbol(&function_, kernel);
  }

  decltype(&cuLaunchKernelEx) launch_ = nullptr;
  // Of the last kernel.
  const void* kernel_ = nullptr;
  cudaFunction_t function_ = nullptr;
  std::optional<bool> can_wait_;  // It was compiled for GPUs that have await_earlier_work.
};

}  // namespace detail
NCCLPP_END_NAMESPACE
