#pragma once

#include <ncclpp/cuda/driver_contexts.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Lets the call path skip the CUDA runtime, which would double the cost of the three things that
/// it asks of CUDA. That is only for a thread which already has the communicator's context, and
/// only where the `Api` does not replace those functions.
class shortcut {
 public:
  /// Does nothing unless `device` is current. Before any thread calls applies().
  void learn(const cuda_table& cuda, int device) noexcept {
    const cuda_table& linked = cuda_of<linked_api>;
    if (cuda.cudaGetDevice != linked.cudaGetDevice ||
        cuda.cudaStreamIsCapturing != linked.cudaStreamIsCapturing ||
        cuda.cudaEventRecord != linked.cudaEventRecord) {
      return;
    }
    int current = -1;
    if (!succeeded(cuda, cuda.cudaGetDevice(&current)) || current != device) return;
    const driver_contexts& driver = driver_contexts::get();
    if (driver.direct_calls() == nullptr) return;
    calls_ = *driver.direct_calls();
    get_context_ = driver.context_getter();
    context_ = driver.current();
  }

  /// Whether this thread has the communicator's GPU current, and may use calls().
  [[nodiscard]] bool applies() const noexcept {
    void* current = nullptr;
    return context_ != nullptr && get_context_(&current) == 0 && current == context_;
  }

  [[nodiscard]] stream_calls calls() const noexcept { return calls_; }

 private:
  // Copies of the driver's functions, so that a call finds them beside the handle.
  void* context_ = nullptr;
  int (*get_context_)(void**) = nullptr;
  stream_calls calls_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
