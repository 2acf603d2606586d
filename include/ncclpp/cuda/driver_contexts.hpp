#pragma once

#include <ncclpp/core/check.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// What every watched call asks of its stream. The driver's handles and codes are the runtime's.
struct stream_calls {
  cudaError_t (*is_capturing)(cudaStream_t, cudaStreamCaptureStatus*) = nullptr;
  cudaError_t (*record_event)(cudaEvent_t, cudaStream_t) = nullptr;
};

/// The driver's view of which context a thread has, reached through the runtime so that nothing
/// links to libcuda. A thread that never chose a GPU is on GPU 0 by the runtime's account, and
/// putting it back with cudaSetDevice(0) would cost that GPU a context of hundreds of megabytes.
class driver_contexts {
 public:
  static const driver_contexts& get() noexcept {
    static const driver_contexts functions;
    return functions;
  }

  /// The calling thread's context. Null if it has none, or the driver cannot be asked.
  [[nodiscard]] void* current() const noexcept {
    void* context = nullptr;
    return complete_ && get_current_(&context) == 0 ? context : nullptr;
  }

  /// cuCtxGetCurrent, which is there if current() has ever given a context.
  [[nodiscard]] auto context_getter() const noexcept { return get_current_; }

  /// The driver's own forms of these calls, which need a current context. Null if it lacks one.
  [[nodiscard]] const stream_calls* direct_calls() const noexcept {
    return direct_ ? &calls_ : nullptr;
  }

  [[nodiscard]] bool thread_is_unbound() const noexcept {
    void* context = nullptr;
    return complete_ && get_current_(&context) == 0 && context == nullptr;
  }

  /// Makes a GPU current without the runtime remembering it as the thread's choice.
  [[nodiscard]] bool bind(int index) const noexcept {
    int handle = 0;
    void* context = nullptr;
    // The runtime's own reference keeps the context alive after ours is released.
    if (!succeeded(cuda_of<linked_api>, cudaInitDevice(index, 0, 0))) return false;
    if (device_get_(&handle, index) != 0 || retain_(&context, handle) != 0) return false;
    const bool bound = set_current_(context) == 0;
    release_(handle);
    return bound;
  }

  /// The first GPU on which the process has a context, or -1.
  [[nodiscard]] int first_in_use() const noexcept {
    int handle = 0;
    for (int index = 0; device_get_(&handle, index) == 0; ++index) {
      unsigned flags = 0;
      int active = 0;
      if (get_state_(handle, &flags, &active) == 0 && active != 0) return index;
    }
    return -1;
  }

  void unbind() const noexcept { set_current_(nullptr); }

 private:
  driver_contexts() noexcept
      : complete_(find("cuCtxGetCurrent", get_current_) && find("cuCtxSetCurrent", set_current_) &&
                  find("cuDeviceGet", device_get_) && find("cuDevicePrimaryCtxRetain", retain_) &&
                  find("cuDevicePrimaryCtxRelease", release_) &&
                  find("cuDevicePrimaryCtxGetState", get_state_)),
        direct_(find("cuStreamIsCapturing", calls_.is_capturing) &&
                find("cuEventRecord", calls_.record_event)) {}

  template <class Function>
  static bool find(const char* name, Function*& function) noexcept {
    void* address = nullptr;
#if CUDART_VERSION >= 13000
    const cudaError_t code =
        cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, nullptr);
#else
    const cudaError_t code = cudaGetDriverEntryPoint(name, &address, cudaEnableDefault, nullptr);
#endif
    function = reinterpret_cast<Function*>(address);
    return succeeded(cuda_of<linked_api>, code) && address != nullptr;
  }

  int (*get_current_)(void**) = nullptr;
  int (*set_current_)(void*) = nullptr;
  int (*device_get_)(int*, int) = nullptr;
  int (*retain_)(void**, int) = nullptr;
  int (*release_)(int) = nullptr;
  int (*get_state_)(int, unsigned*, int*) = nullptr;
  stream_calls calls_;
  bool complete_;
  bool direct_;
};

/// For asking which GPU a pointer or stream belongs to. The question needs a context, and any will
/// do, so a thread that has none borrows one instead of making one on GPU 0.
class any_context {
 public:
  any_context() noexcept {
    const driver_contexts& driver = driver_contexts::get();
    const int lender = driver.thread_is_unbound() ? driver.first_in_use() : -1;
    borrowed_ = lender > 0 && driver.bind(lender);
  }
  any_context(const any_context&) = delete;
  any_context& operator=(const any_context&) = delete;
  ~any_context() {
    if (borrowed_) driver_contexts::get().unbind();
  }

 private:
  bool borrowed_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
