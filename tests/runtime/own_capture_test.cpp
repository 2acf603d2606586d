// A capture that the program begins itself, on a stream that has had ordinary calls.

#include "outcome.hpp"

namespace runtime_test {

NCCLPP_RANK_PROGRAM(captures_by_hand) {
  const nc::device gpu{0};
  nc::communicator comm{nc::unique_id::generate(), 0, 1, gpu};
  nc::device_buffer<float> in{gpu, floats(256, 3.0F)};
  nc::device_buffer<float> out{gpu, 256};
  comm.send_recv(in, 0, out, 0);
  nc::fill_zero(out, comm.stream());
  comm.wait();

  cudaStream_t stream = comm.stream().native();
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  REQUIRE(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) == cudaSuccess);
  comm.send_recv(in, 0, out, 0);
  std::this_thread::sleep_for(300ms);  // The probe looks at the GPU meanwhile.
  REQUIRE(cudaStreamEndCapture(stream, &graph) == cudaSuccess);
  REQUIRE(cudaGraphInstantiate(&executable, graph, 0) == cudaSuccess);
  CHECK(comm.history().back().state == nc::call_state::captured);
  CHECK(out.to_host(stream) == floats(256, 0.0F));

  REQUIRE(cudaGraphLaunch(executable, stream) == cudaSuccess);
  comm.wait(stream);
  CHECK(out.to_host(stream) == floats(256, 3.0F));
  REQUIRE(cudaGraphExecDestroy(executable) == cudaSuccess);
  REQUIRE(cudaGraphDestroy(graph) == cudaSuccess);
  comm.close();
}

TEST_CASE("a call in the program's own capture runs when its graph does", "[gpu]") {
  support::require_ranks("captures_by_hand", 1);
}

}  // namespace runtime_test
