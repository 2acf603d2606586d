#include "raw.hpp"

namespace raw {
namespace {

unsigned long long id_of(cudaStream_t s) {
  unsigned long long id = 0;
  ok(cudaStreamGetId(s, &id));
  return id;
}

void check_identities() {
  const auto first = id_of(stream{});
  CHECK(id_of(stream{}) != first);
  CHECK(id_of(nullptr) == id_of(cudaStreamLegacy));
  const auto own = id_of(cudaStreamPerThread);
  CHECK(in_background([] { return id_of(cudaStreamPerThread); }).get() != own);

  int least = 0;
  int greatest = 0;
  ok(cudaDeviceGetStreamPriorityRange(&least, &greatest));
  cudaStream_t urgent = nullptr;
  ok(cudaStreamCreateWithPriority(&urgent, cudaStreamNonBlocking, -1000));
  int priority = 0;
  ok(cudaStreamGetPriority(urgent, &priority));
  CHECK(priority == greatest);
  CHECK(greatest < least);
  ok(cudaStreamDestroy(urgent));
}

void check_events() {
  const stream held;
  const stream follower;
  const event start{cudaEventDefault};
  const event end{cudaEventDefault};
  const event untimed;
  float ms = 0;
  CHECK(cudaEventQuery(end) == cudaSuccess);
  CHECK(cudaEventElapsedTime(&ms, start, end) == cudaErrorInvalidResourceHandle);
  cudaGetLastError();

  ok(cudaEventRecord(start, held));
  ok(cudaEventSynchronize(start));
  gate closed{held};
  ok(cudaEventRecord(end, held));
  ok(cudaStreamWaitEvent(follower, end));
  CHECK(stays_busy(follower, 20ms));
  CHECK(cudaEventQuery(end) == cudaErrorNotReady);
  CHECK(cudaGetLastError() == cudaSuccess);
  CHECK(cudaEventElapsedTime(&ms, start, end) == cudaErrorNotReady);
  closed.open();
  ok(cudaEventRecord(untimed, follower));
  ok(cudaEventSynchronize(untimed));
  ok(cudaEventElapsedTime(&ms, start, end));
  CHECK(ms >= 15);
  CHECK(cudaEventElapsedTime(&ms, start, untimed) == cudaErrorInvalidResourceHandle);
}

void check_legacy_order() {
  const stream blocking{cudaStreamDefault};
  const stream independent;
  const event after_blocking;
  const event after_own;
  const event after_independent;
  gate closed{cudaStreamLegacy};
  ok(cudaEventRecord(after_blocking, blocking));
  ok(cudaEventRecord(after_own, cudaStreamPerThread));
  ok(cudaEventRecord(after_independent, independent));
  CHECK(support::eventually([&] { return cudaEventQuery(after_independent) == cudaSuccess; }, 2s));
  CHECK(cudaEventQuery(after_blocking) == cudaErrorNotReady);
  CHECK(cudaEventQuery(after_own) == cudaErrorNotReady);
  closed.open();
  ok(cudaDeviceSynchronize());
  CHECK(cudaEventQuery(after_blocking) == cudaSuccess);
}

void check_what_waits() {
  void* on_device = nullptr;
  void* pinned = nullptr;
  ok(cudaMalloc(&on_device, 1024));
  ok(cudaMallocHost(&pinned, 1024));
  for (const bool host : {false, true}) {
    CAPTURE(host);
    cudaStream_t held = nullptr;
    ok(cudaStreamCreateWithFlags(&held, cudaStreamNonBlocking));
    gate closed{held};
    ok(cudaStreamDestroy(held));  // does not wait
    auto freeing = in_background([&] { return host ? cudaFreeHost(pinned) : cudaFree(on_device); });
    CHECK(still_blocked(freeing));
    closed.open();
    CHECK(freeing.get() == cudaSuccess);
  }
}

}  // namespace

TEST_CASE("CUDA: streams and events", "[gpu]") {
  check_identities();
  check_events();
  check_legacy_order();
  check_what_waits();
}

}  // namespace raw
