// Freeing memory that CUDA does not wait for by itself. Only a GPU can prove these.

#include <catch2/generators/catch_generators.hpp>
#include <future>

#include "outcome.hpp"

namespace runtime_test {

TEST_CASE("destroying a buffer waits for the work on any stream", "[gpu]") {
  const nc::memory_kind kind = GENERATE(nc::memory_kind::pool, nc::memory_kind::nccl);
  CAPTURE(kind);
  const nc::stream stream{nc::device{0}};
  // With memory to spare in CUDA's own blocks, freeing a little might not have to wait.
  const nc::device_buffer<char> neighbour{nc::device{0}, 1};
  std::optional<nc::device_buffer<float>> data{std::in_place, nc::device{0}, 1024, kind};
  std::promise<void> gate;
  std::future<void> opened = gate.get_future();
  const cudaHostFn_t hold = [](void* until) { static_cast<std::future<void>*>(until)->wait(); };
  REQUIRE(cudaLaunchHostFunc(stream.native(), hold, &opened) == cudaSuccess);
  nc::fill_zero(*data, stream);

  auto destroyed = std::async(std::launch::async, [&] { data.reset(); });
  CHECK(destroyed.wait_for(200ms) == std::future_status::timeout);
  gate.set_value();
  destroyed.get();
  CHECK_NOTHROW(stream.synchronize());
}

TEST_CASE("destroying a buffer disturbs no capture on another thread", "[gpu]") {
  const nc::memory_kind kind =
      GENERATE(nc::memory_kind::standard, nc::memory_kind::pool, nc::memory_kind::nccl);
  CAPTURE(kind);
  const nc::stream stream{nc::device{0}};
  nc::device_buffer<float> captured{nc::device{0}, 8};
  std::optional<nc::device_buffer<float>> data{std::in_place, nc::device{0}, 1024, kind};
  REQUIRE(cudaStreamBeginCapture(stream.native(), cudaStreamCaptureModeGlobal) == cudaSuccess);
  nc::fill_zero(captured, stream);
  std::async(std::launch::async, [&] { data.reset(); }).get();
  cudaGraph_t graph = nullptr;
  REQUIRE(cudaStreamEndCapture(stream.native(), &graph) == cudaSuccess);
  CHECK(cudaGraphDestroy(graph) == cudaSuccess);
}

}  // namespace runtime_test
