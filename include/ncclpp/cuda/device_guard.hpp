#pragma once

#include <ncclpp/core/process.hpp>
#include <ncclpp/cuda/device.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The driver's view of which context a thread has, reached through the runtime so that nothing
/// links to libcuda. A thread that never chose a GPU is on GPU 0 by the runtime's account, and
/// putting it back with cudaSetDevice(0) would cost that GPU a context of hundreds of megabytes.
class driver_contexts {
 public:
  static const driver_contexts& get() noexcept {
    static const driver_contexts functions;
    return functions;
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
                  find("cuDevicePrimaryCtxGetState", get_state_)) {}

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
  bool complete_;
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

/// Makes one GPU after another current, and restores the thread's own at the end.
class device_scope {
 public:
  explicit device_scope(const cuda_table& cuda) noexcept : cuda_(cuda) {}
  /// Leaves the thread as it is if `index` is negative.
  device_scope(const cuda_table& cuda, int index, const error_context& context)
      : device_scope(cuda) {
    if (index >= 0) enter(index, context);
  }
  /// For a GPU that the program named, which may not exist.
  device_scope(const cuda_table& cuda, device target, const error_context& context)
      : device_scope(cuda) {
    if (target.index() < 0) check_device(cuda, target.index(), context);
    enter(target.index(), context);
  }
  device_scope(const device_scope&) = delete;
  device_scope& operator=(const device_scope&) = delete;

  ~device_scope() {
    if (unbound_) {
      driver_contexts::get().unbind();
    } else if (current_ != previous_) {
      succeeded(cuda_, cuda_.cudaSetDevice(previous_));
    }
  }

  void enter(int index, const error_context& context) {
    const cudaError_t code = try_enter(index);
    if (code == cudaErrorInvalidDevice) {
      succeeded(cuda_, code);
      check_device(cuda_, index, context);
    }
    check(cuda_, code, "cudaSetDevice", context);
  }

  [[nodiscard]] cudaError_t try_enter(int index) noexcept {
    if (previous_ < 0) {
      int found = 0;
      if (const cudaError_t code = cuda_.cudaGetDevice(&found)) return code;
      previous_ = current_ = found;
    }
    return index == current_ ? cudaSuccess : change_to(index);
  }

  /// After code that may have left any GPU current: the program's, or an NCCL call that failed.
  void resync() noexcept {
    if (previous_ >= 0) succeeded(cuda_, cuda_.cudaGetDevice(&current_));
  }

 private:
  cudaError_t change_to(int index) noexcept {
    const driver_contexts& driver = driver_contexts::get();
    if (previous_ == 0 && current_ == 0 && driver.thread_is_unbound()) unbound_ = true;
    if (!unbound_ || !driver.bind(index)) {
      if (const cudaError_t code = cuda_.cudaSetDevice(index)) return code;
    }
    current_ = index;
    return cudaSuccess;
  }

  const cuda_table& cuda_;
  int previous_ = -1;
  int current_ = -1;
  bool unbound_ = false;
};

/// Lets this thread allocate, free and query while any thread captures, without harm to the
/// capture. Enter the GPU first: the exchange can make a context.
class relaxed_capture {
 public:
  explicit relaxed_capture(const cuda_table& cuda) noexcept
      : cuda_(cuda), entered_(succeeded(cuda, cuda.cudaThreadExchangeStreamCaptureMode(&mode_))) {}
  relaxed_capture(const relaxed_capture&) = delete;
  relaxed_capture& operator=(const relaxed_capture&) = delete;
  ~relaxed_capture() {
    if (entered_) succeeded(cuda_, cuda_.cudaThreadExchangeStreamCaptureMode(&mode_));
  }

 private:
  const cuda_table& cuda_;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
  bool entered_;
};

/// Runs a destructor's CUDA calls on their own GPU, or not at all once CUDA has shut down.
template <class Release>
void release_on(const cuda_table& cuda, int index, const Release& release) noexcept {
  if (in_forked_child()) return;
  device_scope scope{cuda};
  if (index >= 0) {
    const cudaError_t code = scope.try_enter(index);
    // With UVA a release works from any GPU, so other errors are no reason to leak.
    if (!succeeded(cuda, code) && code == cudaErrorCudartUnloading) return;
  }
  const relaxed_capture relaxed{cuda};
  succeeded(cuda, release());
}

}  // namespace detail

/// Makes a GPU current on this thread until the end of the scope. Restoring makes no context on a
/// GPU that the thread had not used.
template <class Api = linked_api>
class basic_device_guard {
 public:
  /// Throws usage_error if there is no such GPU, and cuda_error.
  explicit basic_device_guard(device target, call_site where = call_site::current())
      : scope_(detail::cuda_of<Api>, target, {"device_guard", where, -1, target.index()}) {}

  basic_device_guard(const basic_device_guard&) = delete;
  basic_device_guard& operator=(const basic_device_guard&) = delete;

  /// Restores the GPU even if the scope chose another with cudaSetDevice.
  ~basic_device_guard() { scope_.resync(); }

 private:
  detail::device_scope scope_;
};

/// basic_device_guard for the linked libraries.
using device_guard = basic_device_guard<>;

NCCLPP_END_NAMESPACE
