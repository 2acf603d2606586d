#pragma once

/// \file
/// Loads copy_kernel.cu from its PTX, and launches it.

#include <ncclpp/detail/cuda/copy_kernel_ptx.hpp>
#include <ncclpp/detail/cuda/copy_piece.hpp>
#include <ncclpp/detail/cuda/stream_info.hpp>

#include <mutex>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The kernel in one GPU's context, where it stays for as long as that lives.
class copy_kernel {
 public:
  /// Loads it, unless the context has it already. That happens under a lock, so no rank that
  /// shares the GPU can start a bucket's call, and wait in it, while another is still loading.
  NCCLPP_COLD static copy_kernel on_gpu(const cuda_table& cuda, const error_context& context) {
    constexpr int most_gpus = 256;
    static struct {
      std::mutex mutex;
      unsigned long long context_id = 0;
      copy_kernel kernel;
    } gpus[most_gpus];

    const device_scope scope{cuda, context.device, context};
    const driver_contexts& driver = driver_contexts::get();
    if (driver.thread_is_unbound()) NCCLPP_CALL(cuda, context, cudaSetDevice, context.device);
    unsigned long long id = 0;
    const bool identified = driver.id_getter() != nullptr && driver.id_getter()(nullptr, &id) == 0;

    auto& gpu = gpus[context.device % most_gpus];
    const std::lock_guard lock{gpu.mutex};
    if (!identified || gpu.kernel.function_ == nullptr || gpu.context_id != id) {
      gpu.kernel = load(cuda, context);
      gpu.context_id = id;
    }
    return gpu.kernel;
  }

  /// `pieces` is in GPU memory. The kernel's context must be current.
  [[nodiscard]] cudaError_t launch(array_view<const copy_piece> pieces, char* scratch, bool packs,
                                   cudaStream_t stream) const noexcept {
    int direction = packs ? 1 : 0;
    void* arguments[] = {&pieces.first, &scratch, &direction};
    return launch_(function_, static_cast<unsigned>(pieces.size()), 1, 1, copy_piece::threads, 1, 1,
                   0, stream, arguments, nullptr);
  }

 private:
  static copy_kernel load(const cuda_table& cuda, const error_context& context) {
    copy_kernel made;
    cudaError_t (*load_module)(void**, const void*) = nullptr;
    cudaError_t (*get_function)(void**, void*, const char*) = nullptr;
    if (!find_in_driver("cuModuleLoadData", load_module) ||
        !find_in_driver("cuModuleGetFunction", get_function) ||
        !find_in_driver("cuLaunchKernel", made.launch_)) {
      refuse<unsupported_error>(context, "the copy kernel cannot be loaded by this driver");
    }
    // Loading may wait for the whole GPU, with no deadline.
    if (hooks() != nullptr && !hooks()->await_calls(context.device, {})) {
      refuse<timeout_error>(context, "the copy kernel cannot be loaded while a call is stuck");
    }
    const relaxed_capture relaxed{cuda};
    void* module = nullptr;
    cudaError_t code = load_module(&module, copy_kernel_ptx);
    if (code == cudaSuccess) code = get_function(&made.function_, module, "ncclpp_copy_pieces");
    check(cuda, code, "the copy kernel cannot be loaded: the driver's compilation of its PTX",
          context);
    return made;
  }

  driver_launch launch_ = nullptr;
  void* function_ = nullptr;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
