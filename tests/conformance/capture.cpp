#include <functional>

#include "raw.hpp"

namespace raw {
namespace {

using call = std::function<cudaError_t()>;
using codes = std::pair<int, int>;

/// What a call gives during a capture of the stream, and what ending the capture then gives.
codes during_capture(cudaStream_t s, cudaStreamCaptureMode mode, const call& body) {
  ok(cudaStreamBeginCapture(s, mode));
  const cudaError_t inside = body();
  cudaGraph_t graph = nullptr;
  const cudaError_t ended = cudaStreamEndCapture(s, &graph);
  CHECK((graph != nullptr) == (ended == cudaSuccess));
  if (graph != nullptr) ok(cudaGraphDestroy(graph));
  return {inside, ended};
}

void check_codes(const char* what, codes actual, codes expected) {
  INFO(what);
  CHECK(actual.first == expected.first);
  CHECK(actual.second == expected.second);
}

constexpr codes allowed{cudaSuccess, cudaSuccess};
constexpr codes refused{cudaErrorStreamCaptureUnsupported, cudaErrorStreamCaptureInvalidated};

call relaxed(const call& body) {
  return [body] {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    ok(cudaThreadExchangeStreamCaptureMode(&mode));
    const cudaError_t code = body();
    ok(cudaThreadExchangeStreamCaptureMode(&mode));
    return code;
  };
}

call elsewhere(const call& body) {
  return [body] { return in_background(body).get(); };
}

void check_modes() {
  const stream s;
  const stream other;
  const event recorded;
  ok(cudaEventRecord(recorded, other));
  ok(cudaStreamSynchronize(other));
  std::vector<void*> memory;
  const std::map<std::string, call> unsafe{
      {"cudaMalloc", [&] { return cudaMalloc(&memory.emplace_back(), 16); }},
      {"cudaEventQuery", [&] { return cudaEventQuery(recorded); }},
      {"cudaStreamSynchronize", [&] { return cudaStreamSynchronize(other); }}};
  for (const auto& named : unsafe) {
    INFO(named.first);
    const call& body = named.second;
    constexpr auto global = cudaStreamCaptureModeGlobal;
    constexpr auto local = cudaStreamCaptureModeThreadLocal;
    check_codes("global", during_capture(s, global, body), refused);
    check_codes("local", during_capture(s, local, body), refused);
    check_codes("relaxed", during_capture(s, cudaStreamCaptureModeRelaxed, body), allowed);
    check_codes("relaxed thread", during_capture(s, global, relaxed(body)), allowed);
    check_codes("global, elsewhere", during_capture(s, global, elsewhere(body)), refused);
    check_codes("local, elsewhere", during_capture(s, local, elsewhere(body)), allowed);
    check_codes("relaxed elsewhere", during_capture(s, global, elsewhere(relaxed(body))), allowed);
  }
  for (void* pointer : memory) ok(cudaFree(pointer));
}

void check_always_illegal() {
  const stream s;
  const stream blocking{cudaStreamDefault};
  const stream side;
  const event inside;
  const buffer<> x{floats(4)};
  const auto in = [&](const call& body) {
    return during_capture(s, cudaStreamCaptureModeRelaxed, body);
  };
  check_codes("synchronize", in([&] { return cudaStreamSynchronize(s); }), refused);
  check_codes("query", in([&] { return cudaStreamQuery(s); }), refused);
  check_codes("device synchronize", in(cudaDeviceSynchronize), refused);
#if CUDART_VERSION >= 12080
  int device = 0;
  check_codes("get device", in([&] { return cudaStreamGetDevice(s, &device); }), refused);
#endif
  unsigned long long id = 0;
  check_codes("get id", in([&] { return cudaStreamGetId(s, &id); }), refused);
  const call query_captured = [&] {
    ok(cudaEventRecord(inside, s));
    return cudaEventQuery(inside);
  };
  check_codes("captured event", in(query_captured),
              {cudaErrorCapturedEvent, cudaErrorStreamCaptureInvalidated});
  const call fork_only = [&] {
    ok(cudaEventRecord(inside, s));
    ok(cudaStreamWaitEvent(side, inside));
    return cudaMemsetAsync(x, 0, 4, side);
  };
  check_codes("unjoined", in(fork_only), {cudaSuccess, cudaErrorStreamCaptureUnjoined});
  const call use_legacy = [&] { return cudaMemsetAsync(x, 0, 4, cudaStreamLegacy); };
  check_codes("legacy beside non-blocking", in(use_legacy), allowed);
  check_codes("legacy beside blocking",
              during_capture(blocking, cudaStreamCaptureModeRelaxed, use_legacy),
              {cudaErrorStreamCaptureImplicit, cudaErrorStreamCaptureInvalidated});
  CHECK(cudaStreamBeginCapture(cudaStreamLegacy, cudaStreamCaptureModeGlobal) ==
        cudaErrorStreamCaptureUnsupported);
  cudaGraph_t graph = nullptr;
  CHECK(cudaStreamEndCapture(s, &graph) == cudaErrorIllegalState);
}

void check_replay() {
  const stream s;
  const stream side;
  const event link;
  const buffer<> x{floats{1, 2}};
  const buffer<> y{floats(2)};
  int runs = 0;
  ok(cudaStreamBeginCapture(s, cudaStreamCaptureModeGlobal));
  ok(cudaEventRecord(link, s));
  ok(cudaStreamWaitEvent(side, link));
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  ok(cudaStreamIsCapturing(side, &status));
  CHECK(status == cudaStreamCaptureStatusActive);
  ok(cudaMemcpyAsync(y, x, x.bytes(), cudaMemcpyDeviceToDevice, side));
  ok(cudaEventRecord(link, side));
  ok(cudaStreamWaitEvent(s, link));
  const cudaHostFn_t count_run = [](void* counter) { ++*static_cast<int*>(counter); };
  ok(cudaLaunchHostFunc(s, count_run, &runs));
  cudaGraph_t graph = nullptr;
  ok(cudaStreamEndCapture(s, &graph));
  CHECK(y.read(side) == floats{0, 0});

  cudaGraphExec_t executable = nullptr;
  ok(cudaGraphInstantiate(&executable, graph, 0));
  ok(cudaGraphDestroy(graph));
  ok(cudaGraphLaunch(executable, s));
  ok(cudaGraphLaunch(executable, s));
  ok(cudaGraphExecDestroy(executable));
  CHECK(y.read(s) == floats{1, 2});
  CHECK(runs == 2);
}

}  // namespace

TEST_CASE("CUDA: capture and graphs", "[gpu]") {
  check_replay();
  check_modes();
  check_always_illegal();
}

}  // namespace raw
