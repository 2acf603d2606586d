#pragma once

/// \file
/// The few functions of the CUDA driver that ncclpp calls. They are looked up through the CUDA
/// runtime, so that no program has to link libcuda.

#include <ncclpp/api.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_COLD inline void* driver_address(const char* name) noexcept {
  void* address = nullptr;
  const unread_error unread{cuda_of<linked_api>};
#if CUDART_VERSION >= 13000
  const cudaError_t code =
      cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, nullptr);
#else
  const cudaError_t code = cudaGetDriverEntryPoint(name, &address, cudaEnableDefault, nullptr);
#endif
  return unread.tolerate(code) == cudaSuccess ? address : nullptr;
}

/// Looks up the form that a function has in CUDA 12, and says whether the driver has it.
template <class Function>
bool find_in_driver(const char* name, Function*& function) noexcept {
  function = reinterpret_cast<Function*>(driver_address(name));
  return function != nullptr;
}

/// cuLaunchKernel. The driver's error codes are those of the runtime.
using driver_launch = cudaError_t (*)(void* function, unsigned blocks_x, unsigned blocks_y,
                                      unsigned blocks_z, unsigned threads_x, unsigned threads_y,
                                      unsigned threads_z, unsigned shared_bytes, cudaStream_t,
                                      void** arguments, void** extra);

/// The two things that every tracked call asks of CUDA, as the CUDA runtime's functions or the
/// driver's. The two have the same handles and error codes.
struct stream_calls {
  cudaError_t (*is_capturing)(cudaStream_t, cudaStreamCaptureStatus*) = nullptr;
  cudaError_t (*record_event)(cudaEvent_t, cudaStream_t) = nullptr;
};

/// Reads and sets the context of a thread. The CUDA runtime reports GPU 0 for a thread that never
/// chose a GPU, and "restoring" that with cudaSetDevice(0) would create a context of hundreds of
/// megabytes there. Only the driver can tell the two cases apart.
class driver_contexts {
 public:
  static const driver_contexts& get() noexcept {
    static const driver_contexts functions;
    return functions;
  }

  /// cuCtxGetId, which takes null for the thread's context. Null if the driver cannot be asked. A
  /// reset may keep a context's handle, but not its id.
  [[nodiscard]] auto id_getter() const noexcept { return complete_ ? get_id_ : nullptr; }

  /// Whether a GPU's primary context, which had this id, is known to have been destroyed.
  [[nodiscard]] NCCLPP_COLD bool is_gone(int index, unsigned long long id) const noexcept {
    int handle = 0;
    unsigned flags = 0;
    int active = 0;
    if (device_get_(&handle, index) != 0 || get_state_(handle, &flags, &active) != 0) return false;
    if (active == 0) return true;
    void* context = nullptr;
    if (retain_(&context, handle) != 0) return false;
    unsigned long long now = 0;
    const bool replaced = get_id_(context, &now) == 0 && now != id;
    release_(handle);
    return replaced;
  }

  /// The driver's own forms of these calls, which need a current context. Null if it lacks one.
  [[nodiscard]] const stream_calls* direct_calls() const noexcept {
    return direct_ ? &calls_ : nullptr;
  }

  [[nodiscard]] bool thread_is_unbound() const noexcept {
    void* context = nullptr;
    return complete_ && get_current_(&context) == 0 && context == nullptr;
  }

  /// Makes a GPU current without the CUDA runtime remembering it as the thread's choice.
  [[nodiscard]] NCCLPP_COLD bool bind(int index) const noexcept {
    int handle = 0;
    void* context = nullptr;
    // The CUDA runtime's own reference keeps the context alive after ours is released.
    if (NCCLPP_TRY(cuda_of<linked_api>, cudaInitDevice(index, 0, 0)) != cudaSuccess) return false;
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
  NCCLPP_COLD driver_contexts() noexcept
      : complete_(find_in_driver("cuCtxGetCurrent", get_current_) &&
                  find_in_driver("cuCtxSetCurrent", set_current_) &&
                  find_in_driver("cuDeviceGet", device_get_) &&
                  find_in_driver("cuDevicePrimaryCtxRetain", retain_) &&
                  find_in_driver("cuDevicePrimaryCtxRelease", release_) &&
                  find_in_driver("cuDevicePrimaryCtxGetState", get_state_) &&
                  find_in_driver("cuCtxGetId", get_id_)),
        direct_(find_in_driver("cuStreamIsCapturing", calls_.is_capturing) &&
                find_in_driver("cuEventRecord", calls_.record_event)) {}

  int (*get_current_)(void**) = nullptr;
  int (*set_current_)(void*) = nullptr;
  int (*device_get_)(int*, int) = nullptr;
  int (*retain_)(void**, int) = nullptr;
  int (*release_)(int) = nullptr;
  int (*get_state_)(int, unsigned*, int*) = nullptr;
  int (*get_id_)(void*, unsigned long long*) = nullptr;
  stream_calls calls_;
  bool complete_;
  bool direct_;
};

/// Gives the thread a context while it asks which GPU a pointer or stream belongs to. Any context
/// will do, so a thread that has none borrows one instead of creating one on GPU 0.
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

/// Lets a call use the driver directly, because going through the CUDA runtime doubles the cost of
/// the device query, the capture query and the event. It applies only to a thread that has the
/// communicator's context current, and only if the `Api` replaces none of those three functions.
/// The same comparison of contexts keeps a call off the dead handles of a GPU that has been reset.
class driver_fast_path {
 public:
  /// Does nothing unless `device` is current. It must come before any thread calls applies().
  void enable(const cuda_table& cuda, int device) noexcept {
    int current = -1;
    if (!succeeded(cuda, cuda.cudaGetDevice(&current)) || current != device) return;
    const driver_contexts& driver = driver_contexts::get();
    if (driver.id_getter() == nullptr || driver.id_getter()(nullptr, &context_id_) != 0) return;
    get_id_ = driver.id_getter();
    const cuda_table& linked = cuda_of<linked_api>;
    if (driver.direct_calls() != nullptr && cuda.cudaGetDevice == linked.cudaGetDevice &&
        cuda.cudaStreamIsCapturing == linked.cudaStreamIsCapturing &&
        cuda.cudaEventRecord == linked.cudaEventRecord) {
      calls_ = *driver.direct_calls();
    }
  }

  /// Whether this thread has the communicator's GPU current, and may use calls().
  [[nodiscard]] bool applies() const noexcept {
    return NCCLPP_LIKELY(calls_.record_event != nullptr) && has_id_of_current();
  }

  /// Whether this thread is known to have the context that enable() found.
  [[nodiscard]] bool context_is_current() const noexcept {
    return get_id_ != nullptr && has_id_of_current();
  }

  /// Whether that context, which must be the primary one of `device`, is known to be destroyed.
  [[nodiscard]] bool context_is_gone(int device) const noexcept {
    return get_id_ != nullptr && !has_id_of_current() &&
           driver_contexts::get().is_gone(device, context_id_);
  }

  [[nodiscard]] const stream_calls& calls() const noexcept { return calls_; }

 private:
  [[nodiscard]] bool has_id_of_current() const noexcept {
    unsigned long long current = 0;
    return NCCLPP_LIKELY(get_id_(nullptr, &current) == 0) && NCCLPP_LIKELY(current == context_id_);
  }

  // Copies of the driver's functions, so that a call finds them beside the handle.
  unsigned long long context_id_ = 0;
  int (*get_id_)(void*, unsigned long long*) = nullptr;
  stream_calls calls_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
