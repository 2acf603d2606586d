#pragma once

#include <ncclpp/core/function_ref.hpp>
#include <ncclpp/cuda/stream_ref.hpp>

#include <memory>
#include <utility>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

class graph_state;

std::shared_ptr<graph_state> capture_graph(const cuda_table& cuda, const stream_info& stream,
                                           function_ref<> body, call_site where);

void launch_graph(graph_state& graph, const stream_ref& stream, call_site where);

cudaGraphExec_t executable_of(graph_state& graph) noexcept;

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
    detail::launch_graph(*state_, stream, where);
  }

  /// CUDA's handle. Null if moved from, and once a captured communicator has failed or closed.
  [[nodiscard]] cudaGraphExec_t native() const noexcept {
    return state_ ? detail::executable_of(*state_) : nullptr;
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

#if NCCLPP_DEFINITIONS
#include <ncclpp/cuda/graph.ipp>
#endif
