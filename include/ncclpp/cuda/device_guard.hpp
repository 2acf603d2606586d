#pragma once

#include <ncclpp/core/process.hpp>
#include <ncclpp/cuda/device.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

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
      unbind();
    } else if (current_ != previous_) {
      succeeded(cuda_, cuda_.cudaSetDevice(previous_));
    }
  }

  void enter(int index, const error_context& context) {
    if (const cudaError_t code = try_enter(index)) cannot_enter(index, code, context);
  }

  [[nodiscard]] bool is_on(int index) const noexcept { return current_ == index; }

  /// For a caller who knows which GPU is current, before it enters any.
  void assume(int index) noexcept { previous_ = current_ = index; }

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
  [[noreturn]] void cannot_enter(int index, cudaError_t code, const error_context& context) const;
  static void unbind() noexcept;
  cudaError_t change_to(int index) noexcept;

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

#if NCCLPP_DEFINITIONS
#include <ncclpp/cuda/device_guard.ipp>
#endif
