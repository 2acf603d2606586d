#pragma once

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

template <class Body>
std::shared_ptr<graph_state> capture_graph(const cuda_table& cuda, const stream_info& stream,
                                           Body&& body, call_site where) {
  error_context context{"capture", where, -1, stream.device};
  if (thread_scopes.group != nullptr || thread_scopes.capture != nullptr) {
    refuse(context, "a capture cannot begin inside a group or another capture");
  }
  if (stream.handle == cudaStreamLegacy) refuse(context, "the null stream cannot be captured");
  if (context.device < 0) NCCLPP_CALL(cuda, context, cudaGetDevice, &context.device);
  device_scope scope{cuda, context.device, context};
  const at_scope_exit resync{[&] { scope.resync(); }};
  watch_for_fork();
  auto made = std::make_shared<graph_state>(cuda, context.device);

  NCCLPP_CALL(cuda, context, cudaStreamBeginCapture, stream.handle,
              cudaStreamCaptureModeThreadLocal);
  cudaGraph_t captured = nullptr;
  thread_scopes.capture = made.get();
  try {
    std::forward<Body>(body)();
  } catch (...) {
    thread_scopes.capture = nullptr;
    if (succeeded(cuda, cuda.cudaStreamEndCapture(stream.handle, &captured))) {
      succeeded(cuda, cuda.cudaGraphDestroy(captured));
    }
    throw;
  }
  thread_scopes.capture = nullptr;
  NCCLPP_CALL(cuda, context, cudaStreamEndCapture, stream.handle, &captured);
  made->instantiate(captured, context);
  return made;
}

}  // namespace detail

/// Owns a captured graph. Move-only. It may outlive the communicators that it captured, but then
/// cannot be launched.
template <class Api = linked_api>
class basic_graph {
 public:
  /// \cond
  basic_graph(basic_graph&&) noexcept = default;
  basic_graph& operator=(basic_graph&& other) noexcept {
    basic_graph taken{std::move(other)};
    state_.swap(taken.state_);
    return *this;
  }
  ~basic_graph() { detail::drop_when_unused(state_); }
  /// \endcond

  /// Enqueues one replay, under the deadline of the communicators that it captured. Throws their
  /// failure, usage_error if one is closed, device_mismatch_error and cuda_error. Thread-safe.
  void launch(stream_ref stream, call_site where = call_site::current()) const {
    if (!state_) detail::refuse({"graph::launch", where}, "the graph was moved from");
    state_->launch(stream, where);
  }

  /// CUDA's handle. Null if moved from, and once a captured communicator has failed or closed.
  [[nodiscard]] cudaGraphExec_t native() const noexcept {
    return state_ ? state_->native() : nullptr;
  }

 private:
  friend detail::access;

  explicit basic_graph(std::shared_ptr<detail::graph_state> state) noexcept
      : state_(std::move(state)) {}

  std::shared_ptr<detail::graph_state> state_;
};

/// basic_graph for the linked libraries.
using graph = basic_graph<>;

/// Records what `body` puts on `stream`, and on streams that wait for it, instead of running it.
/// The stream's GPU is current in `body`. If `body` throws, the capture is ended and dropped. An
/// owner destroyed in `body` lives as long as the graph. Throws usage_error and cuda_error.
template <class Api = linked_api, class Body>
[[nodiscard]] basic_graph<Api> capture(stream_ref stream, Body&& body,
                                       call_site where = call_site::current()) {
  return detail::access::construct<basic_graph<Api>>(detail::capture_graph(
      detail::cuda_of<Api>, detail::access::state(stream), std::forward<Body>(body), where));
}

NCCLPP_END_NAMESPACE
