// Capture and graphs.
#include <algorithm>

#include "call.hpp"
#include "machine.hpp"
#include "stream.hpp"

namespace ncclpp::sim::detail {
namespace {

using node_list = std::vector<graph_node>;
using graph_map = handle_map<const node_list>;

/// One launch of a graph: runs each node once those before it have finished.
class graph_launch {
 public:
  explicit graph_launch(const node_list& nodes) {
    for (const graph_node& node : nodes) {
      steps_.push_back({node.make(), {node.after.begin(), node.after.end()}});
    }
  }

  bool operator()() {
    const auto finished = [&](std::size_t index) { return !steps_[index].work; };
    for (std::size_t index = first_open_; index < steps_.size(); ++index) {
      step& next = steps_[index];
      if (next.work && std::all_of(next.after.begin(), next.after.end(), finished) && next.work()) {
        next.work = nullptr;
        kick();
      }
    }
    while (first_open_ < steps_.size() && finished(first_open_)) ++first_open_;
    return first_open_ == steps_.size();
  }

 private:
  struct step {
    poll_function work;
    std::vector<std::size_t> after;
  };
  std::vector<step> steps_;
  std::size_t first_open_ = 0;
};

/// Whether every node leads to the frontier.
bool all_joined(const node_list& nodes, std::set<std::size_t> frontier) {
  for (const graph_node& node : nodes) frontier.insert(node.after.begin(), node.after.end());
  return frontier.size() == nodes.size();
}

template <class Handle>
Handle add_graph(graph_map& map, std::shared_ptr<const node_list> nodes) {
  const std::uintptr_t id = next_id();
  map[id] = std::move(nodes);
  return to_handle<Handle>(id);
}

std::shared_ptr<const node_list> find_graph(const graph_map& map, const void* handle) {
  const auto found = map.find(to_id(handle));
  if (found != map.end()) return found->second;
  if (handle != nullptr) misuse("the graph is destroyed, or never existed");
  throw cuda_failure{cudaErrorInvalidValue};
}

void destroy_graph(graph_map& map, const void* handle) {
  find_graph(map, handle);
  map.erase(to_id(handle));
  kick();
}

cudaError_t instantiate(const char* name, cudaGraphExec_t* executable, cudaGraph_t graph) {
  return cuda_call(name, [&] {
    require(executable != nullptr);
    current_context();
    *executable =
        add_graph<cudaGraphExec_t>(machine().executables, find_graph(machine().graphs, graph));
  });
}

cudaError_t capture_info(const char* name, cudaStream_t handle, cudaStreamCaptureStatus* status,
                         unsigned long long* id, bool wants_nodes) {
  return cuda_call(name, [&] {
    const auto stream = use_stream(handle);
    require(implicit_capture(*stream) == nullptr, cudaErrorStreamCaptureImplicit);
    if (!stream->capture) return store(status, cudaStreamCaptureStatusNone);
    require(!wants_nodes, cudaErrorNotSupported);
    store(status, stream->capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                               : cudaStreamCaptureStatusActive);
    if (id != nullptr) *id = stream->capture->id;
  });
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): it clears the pointers that it came from
node_list end_capture(std::shared_ptr<capture_state> capture) {
  capture->ended = true;
  for (const stream_ptr& stream : std::exchange(capture->streams, {})) {
    stream->capture = nullptr;
    stream->frontier.clear();
  }
  auto& all = machine().captures;
  all.erase(std::remove(all.begin(), all.end(), capture), all.end());
  kick();
  return std::exchange(capture->nodes, {});
}

NCCLPP_SIM_API cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return cuda_call(__func__, [&] {
    const auto origin = use_stream(stream);
    require(!origin->legacy, cudaErrorStreamCaptureUnsupported);
    require(!origin->capture, cudaErrorIllegalState);
    origin->capture = std::make_shared<capture_state>();
    origin->capture->thread = this_thread().id;
    origin->capture->mode = mode;
    origin->capture->streams = {origin};
    machine().captures.push_back(origin->capture);
  });
}

NCCLPP_SIM_API cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  return cuda_call(__func__, [&] {
    const auto origin = find_stream(stream, this_thread().device);
    const auto capture = origin->capture;
    if (pGraph != nullptr) *pGraph = nullptr;
    require(capture != nullptr, cudaErrorIllegalState);
    if (capture->streams.front() != origin)
      break_capture(*capture, cudaErrorStreamCaptureUnmatched);
    const bool own_thread =
        capture->mode == cudaStreamCaptureModeRelaxed || capture->thread == this_thread().id;
    const bool joined = all_joined(capture->nodes, origin->frontier);
    auto nodes = std::make_shared<const node_list>(end_capture(capture));
    context_of(origin->device);
    require(own_thread, cudaErrorStreamCaptureWrongThread);
    require(!capture->invalidated, cudaErrorStreamCaptureInvalidated);
    require(joined, cudaErrorStreamCaptureUnjoined);
    if (pGraph == nullptr || this_thread().injected != 0) return;
    *pGraph = add_graph<cudaGraph_t>(machine().graphs, std::move(nodes));
  });
}

NCCLPP_SIM_API cudaError_t cudaStreamIsCapturing(cudaStream_t stream,
                                                 cudaStreamCaptureStatus* pCaptureStatus) {
  return capture_info(__func__, stream, pCaptureStatus, nullptr, false);
}

// CUDA 12's header renames this to _v2. CUDA 13 adds a parameter.
NCCLPP_SIM_API cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream,
                                                    cudaStreamCaptureStatus* captureStatus_out,
                                                    unsigned long long* id_out,
                                                    cudaGraph_t* graph_out,
                                                    const cudaGraphNode_t** dependencies_out,
#if CUDART_VERSION >= 13000
                                                    const cudaGraphEdgeData** /*edgeData_out*/,
#endif
                                                    size_t* /*numDependencies_out*/) {
  return capture_info(__func__, stream, captureStatus_out, id_out,
                      graph_out != nullptr || dependencies_out != nullptr);
}

NCCLPP_SIM_API cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return cuda_call(__func__, [&] {
    require(mode != nullptr);
    thread_state& thread = this_thread();
    thread.bound = device_at(thread.device).has_context = true;
    std::swap(*mode, thread.capture_mode);
  });
}

NCCLPP_SIM_API cudaError_t cudaGraphInstantiate(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                                unsigned long long /*flags*/) {
  return instantiate(__func__, pGraphExec, graph);
}

NCCLPP_SIM_API cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* pGraphExec,
                                                         cudaGraph_t graph,
                                                         unsigned long long /*flags*/) {
  return instantiate(__func__, pGraphExec, graph);
}

NCCLPP_SIM_API cudaError_t cudaGraphUpload(cudaGraphExec_t graphExec, cudaStream_t stream) {
  return cuda_call(__func__, [&] {
    use_stream(stream);
    find_graph(machine().executables, graphExec);
  });
}

NCCLPP_SIM_API cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  return cuda_call(__func__, [&] {
    const auto state = use_stream(stream);
    if (state->capture) break_capture(*state->capture, cudaErrorStreamCaptureUnsupported);
    submit_factory(state, [nodes = find_graph(machine().executables, graphExec)] {
      return poll_function{graph_launch{*nodes}};
    });
  });
}

NCCLPP_SIM_API cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return cuda_call(__func__, [&] { destroy_graph(machine().graphs, graph); });
}

NCCLPP_SIM_API cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
  return cuda_call(__func__, [&] { destroy_graph(machine().executables, graphExec); });
}

}  // namespace ncclpp::sim::detail
