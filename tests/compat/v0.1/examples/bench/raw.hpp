#pragma once

// What the raw side of a comparison needs.

#include <ncclpp/cuda/driver_contexts.hpp>
#include <ncclpp/ncclpp.hpp>

#include <fmt/format.h>

#include <map>
#include <mutex>
#include <stdexcept>

namespace nc = ncclpp;

namespace bench {

inline void check(cudaError_t result) {
  if (result == cudaSuccess) return;
  throw std::runtime_error{fmt::format("a raw CUDA call failed: {}", cudaGetErrorString(result))};
}

inline void check(ncclResult_t result) {
  if (result == ncclSuccess) return;
  throw std::runtime_error{fmt::format("a raw NCCL call failed: {} ({})",
                                       ncclGetErrorString(result), ncclGetLastError(nullptr))};
}

/// For a call on a non-blocking communicator.
inline void check_begun(ncclResult_t result) {
  if (result != ncclInProgress) check(result);
}

/// Polls a non-blocking communicator until it has finished the call that gave `result`.
inline void settle(ncclResult_t result, ncclComm_t handle) {
  while (result == ncclInProgress) check(ncclCommGetAsyncError(handle, &result));
  check(result);
}

/// The driver's own capture query and event record, which are the ones that ncclpp calls.
inline const nc::detail::stream_calls& direct_calls() {
  const auto* const found = nc::detail::driver_contexts::get().direct_calls();
  if (found == nullptr) throw std::runtime_error{"the driver does not give out cuEventRecord"};
  return *found;
}

/// Notes the handles that ncclpp creates, so that raw calls can use the very same communicator. Two
/// communicators differ by a few percent through memory placement alone, and `native()` would turn
/// off the comparison of calls between ranks, which is part of what is measured.
class tapped_api : public nc::linked_api {
 public:
  // NOLINTNEXTLINE(readability-identifier-naming): hides NCCL's function.
  static ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank,
                                             ncclConfig_t* config) {
    const ncclResult_t result = linked_api::ncclCommInitRankConfig(made, size, id, rank, config);
    const std::lock_guard lock{mutex_};
    handles_[rank] = *made;
    return result;
  }

  /// The handle of the communicator that `rank` made last.
  static ncclComm_t latest_handle(int rank) {
    const std::lock_guard lock{mutex_};
    return handles_.at(rank);
  }

 private:
  static inline std::mutex mutex_;
  static inline std::map<int, ncclComm_t> handles_;
};

using communicator = nc::basic_communicator<tapped_api>;

/// A graph that raw calls captured.
class raw_graph {
 public:
  template <class Body>
  raw_graph(cudaStream_t stream, const Body& body) {
    cudaGraph_t captured = nullptr;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    body();
    check(cudaStreamEndCapture(stream, &captured));
    check(cudaGraphInstantiate(&executable_, captured, 0ULL));
    check(cudaGraphDestroy(captured));
  }
  raw_graph(const raw_graph&) = delete;
  raw_graph& operator=(const raw_graph&) = delete;
  ~raw_graph() { (void)cudaGraphExecDestroy(executable_); }

  void launch(cudaStream_t stream) const { check(cudaGraphLaunch(executable_, stream)); }

 private:
  cudaGraphExec_t executable_ = nullptr;
};

}  // namespace bench
