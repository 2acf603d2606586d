#pragma once

#include <ncclpp/cuda/stream_ref.hpp>
#include <ncclpp/detail/cuda/graph_state.hpp>

#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

template <class = void>  // Compiled only where it is used.
std::shared_ptr<graph_state> capture_graph(const cuda_table& cuda, const stream_info& stream,
                                           function_ref<void()> body, call_site where) {
  error_context context{"capture", where, -1, stream.device};
  if (current_thread.group != nullptr || current_thread.capture != nullptr) {
    refuse(context, "a capture cannot begin inside a group or another capture");
  }
  if (stream.handle == cudaStreamLegacy) refuse(context, "the null stream cannot be captured");
  if (context.device < 0) NCCLPP_CALL(cuda, context, cudaGetDevice, &context.device);
  device_scope scope{cuda, context.device, context};
  const at_scope_exit resync{[&] { scope.resync(); }};
  watch_for_fork();
  mark_own_deferred_calls("capture", where);
  std::shared_ptr<graph_state> made{new graph_state{cuda, context.device}};
  made->self = made;

  NCCLPP_CALL(cuda, context, cudaStreamBeginCapture, stream.handle,
              cudaStreamCaptureModeThreadLocal);
  cudaGraph_t captured = nullptr;
  current_thread.capture = made.get();
  const at_scope_exit end_capture{[graph = made.get()] {
    if (graph->work) hooks()->end_capture(*graph);
  }};
  try {
    body();
  } catch (...) {
    current_thread.capture = nullptr;
    if (NCCLPP_TRY(cuda, cuda.cudaStreamEndCapture(stream.handle, &captured)) == cudaSuccess) {
      NCCLPP_TRY(cuda, cuda.cudaGraphDestroy(captured));
    }
    throw;
  }
  current_thread.capture = nullptr;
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
  ~basic_graph() { detail::drop_when_unused(std::move(state_)); }
  /// \endcond

  /// Enqueues one replay, under the deadline of the communicators that it captured. Throws their
  /// failure, usage_error if one is closed, device_mismatch_error and cuda_error. Thread-safe.
  void launch(stream_ref stream, call_site where = call_site::current()) const {
    if (!state_) detail::refuse({"graph::launch", where}, "the graph was moved from");
    state_->launch(detail::access::state(stream), where);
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
      detail::cuda_of<Api>, detail::access::state(stream), [&] { std::forward<Body>(body)(); },
      where));
}

NCCLPP_END_NAMESPACE
