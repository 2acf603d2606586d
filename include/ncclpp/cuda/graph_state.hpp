#pragma once

#include <ncclpp/core/release_list.hpp>
#include <ncclpp/core/work_registry.hpp>
#include <ncclpp/cuda/stream_ref.hpp>

#include <algorithm>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// A graph, shared with the communicators that it captured: NCCL cannot free a communicator while
/// such a graph exists, so their teardown retires it. Inherits the owners destroyed in its capture.
class graph_state : public release_list, public std::enable_shared_from_this<graph_state> {
 public:
  graph_state(const cuda_table& cuda, int device) noexcept : cuda_(cuda), device_(device) {}
  graph_state(const graph_state&) = delete;
  graph_state& operator=(const graph_state&) = delete;
  ~graph_state() { retire(); }

  /// The graph that this thread's `capture` is making, or null.
  static graph_state* being_captured() noexcept {
    return static_cast<graph_state*>(thread_scopes.capture);
  }

  /// Returns whether `source` is new to it.
  bool add_source(std::shared_ptr<work_source> source) {
    // Kept in address order, which is the order that communicators are locked in.
    const auto place = std::lower_bound(sources_.begin(), sources_.end(), source);
    if (place != sources_.end() && *place == source) return false;
    sources_.insert(place, std::move(source));
    return true;
  }

  /// Takes over `captured`, whatever happens.
  void instantiate(cudaGraph_t captured, const error_context& context) {
    // The executable holds all that a launch needs.
    const at_scope_exit destroy{[&] { succeeded(cuda_, cuda_.cudaGraphDestroy(captured)); }};
    const std::lock_guard lock{mutex_};
    if (retired_) return;
    cudaGraphExec_t made = nullptr;
    NCCLPP_CALL(cuda_, context, cudaGraphInstantiate, &made, captured, 0ULL);
    executable_ = made;
  }

  void launch(const stream_ref& stream, call_site where) {
    const error_context context{"graph::launch", where, -1, device_};
    stream_info on = access::state(stream);
    if (thread_scopes.group != nullptr) refuse(context, "a graph cannot be launched in a group");
    if (on.device >= 0 && on.device != device_) {
      refuse<device_mismatch_error>(context, "stream is on GPU ", on.device, ", graph on GPU ",
                                    device_);
    }
    const device_scope scope{cuda_, device_, context};
    on.device = device_;
    launch_through(0, {access::construct<stream_ref>(on), context});
  }

  void retire() noexcept {
    if (in_forked_child()) return;
    const std::lock_guard lock{mutex_};
    retired_ = true;
    if (executable_ == nullptr) return;
    release_on(cuda_, device_, [this] { return cuda_.cudaGraphExecDestroy(executable_); });
    executable_ = nullptr;
  }

  [[nodiscard]] cudaGraphExec_t native() noexcept {
    const std::lock_guard lock{mutex_};
    return executable_;
  }

 private:
  struct request {
    const stream_ref& stream;
    const error_context& context;
    graph_state* graph = nullptr;
    std::size_t next = 0;
  };

  void launch_through(std::size_t source, request r) {
    if (source < sources_.size()) {
      r.graph = this;
      r.next = source + 1;
      // One reference is small enough for std::function not to allocate.
      sources_[source]->replay(r.stream, r.context.where,
                               [&r] { r.graph->launch_through(r.next, r); });
      return;
    }
    const std::lock_guard lock{mutex_};
    if (retired_) refuse(r.context, "a communicator that this graph captured has been closed");
    NCCLPP_CALL(cuda_, r.context, cudaGraphLaunch, executable_, r.stream.native());
  }

  const cuda_table& cuda_;
  const int device_;
  std::vector<std::shared_ptr<work_source>> sources_;  // fixed once the capture has ended
  std::mutex mutex_;
  cudaGraphExec_t executable_ = nullptr;
  bool retired_ = false;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
