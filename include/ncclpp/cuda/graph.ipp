#pragma once

#include <ncclpp/cuda/graph.hpp>
#include <ncclpp/cuda/graph_state.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_INLINE std::shared_ptr<graph_state> capture_graph(const cuda_table& cuda,
                                                         const stream_info& stream,
                                                         function_ref<> body, call_site where) {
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
    body();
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

NCCLPP_INLINE void launch_graph(graph_state& graph, const stream_ref& stream, call_site where) {
  graph.launch(stream, where);
}

NCCLPP_INLINE cudaGraphExec_t executable_of(graph_state& graph) noexcept { return graph.native(); }

}  // namespace detail
NCCLPP_END_NAMESPACE
