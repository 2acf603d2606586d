#include <base/expect.hpp>
#include <ncclpp/cuda/device_buffer.hpp>
#include <ncclpp/cuda/event.hpp>
#include <ncclpp/cuda/peer_access.hpp>
#include <ncclpp/cuda/pinned_buffer.hpp>

#include "gpu.hpp"

static_assert(std::is_convertible_v<cudaStream_t, nc::stream_ref>);
static_assert(std::is_convertible_v<const nc::stream&, nc::stream_ref>);
static_assert(!std::is_constructible_v<nc::stream_ref, int>);
static_assert(!std::is_constructible_v<nc::stream_ref, std::nullptr_t>);
static_assert(!std::is_convertible_v<nc::stream, nc::stream_ref>);
static_assert(!std::is_convertible_v<int, nc::device>);
static_assert(is_move_only<nc::stream> && is_move_only<nc::event> && is_move_only<nc::peer_access>);

TEST_CASE("a device describes itself, and one that is not there is refused", "[gpu]") {
  REQUIRE(nc::device::count() >= 1);
  CHECK(nc::device_list::all().size() == static_cast<std::size_t>(nc::device::count()));
  CHECK(nc::device::current() == gpu);
  CHECK(gpu.attribute(cudaDevAttrWarpSize) == 32);
  int by_address = -1;
  CHECK(cudaDeviceGetByPCIBusId(&by_address, gpu.bus_id().c_str()) == cudaSuccess);
  CHECK(by_address == 0);
  CHECK(nc::enable_peer_access(gpu, gpu) == nc::peer_state::same_device);

  for (const nc::device absent : {nc::device{nc::device::count()}, nc::device{-1}}) {
    const std::string text = "there is no GPU " + std::to_string(absent.index());
    CHECK_ERROR(nc::usage_error, text, absent.bus_id());
    CHECK_ERROR(nc::usage_error, text, nc::device_guard(absent));
    CHECK_ERROR(nc::usage_error, text, nc::stream(absent));
    CHECK_ERROR(nc::usage_error, text, nc::event(absent));
    CHECK_ERROR(nc::usage_error, text, nc::device_buffer<int>(absent, 0));
    CHECK_ERROR(nc::usage_error, text, nc::pinned_buffer<int>(absent, 0));
    CHECK_ERROR(nc::usage_error, text, nc::enable_peer_access(gpu, absent));
  }
  CHECK(cudaGetLastError() == cudaSuccess);
}

TEST_CASE("a stream is non-blocking and has the priority asked for", "[gpu]") {
  const nc::stream normal{gpu};
  const nc::stream urgent{gpu, nc::stream_priority::high};
  int least = 0;
  int greatest = 0;
  unsigned flags = 0;
  REQUIRE(cudaDeviceGetStreamPriorityRange(&least, &greatest) == cudaSuccess);
  REQUIRE(cudaStreamGetFlags(normal.native(), &flags) == cudaSuccess);
  CHECK(flags == cudaStreamNonBlocking);
  CHECK(normal.priority() == 0);
  CHECK(urgent.priority() == greatest);
  CHECK(nc::stream{gpu, -1}.priority() == -1);
  CHECK(normal.device() == gpu);
  CHECK(nc::stream_ref{normal} == nc::stream_ref{normal.native()});
  CHECK(nc::stream_ref{normal} != nc::stream_ref{urgent});
}

TEST_CASE("the default streams can be used and not owned", "[gpu]") {
  CHECK(nc::stream_ref{cudaStream_t{}} == nc::stream_ref::null_stream());
  for (const auto stream : {nc::stream_ref::null_stream(), nc::stream_ref::per_thread()}) {
    CHECK_FALSE(stream.device());
    nc::device_buffer<int> x(stream, 2);
    nc::fill_zero(x, stream);
    CHECK(x.to_host(stream) == std::vector{0, 0});
    CHECK(stream.done());
    CHECK_ERROR(nc::usage_error, "cannot be owned", nc::stream::adopt(stream.native(), gpu));
  }
}

TEST_CASE("streams and events wait for each other without the host", "[gpu]") {
  const nc::stream first{gpu};
  const nc::stream second{gpu};
  const nc::stream third{gpu};
  nc::event start{gpu, nc::event_timing::on};
  nc::event stop{gpu, nc::event_timing::on};
  start.record(first);
  start.synchronize();

  closed_gate gate{first.native()};
  stop.record(first);
  second.wait_for(first);
  third.wait_for(stop);
  std::this_thread::sleep_for(std::chrono::milliseconds{20});
  CHECK_FALSE(stop.done());
  CHECK_FALSE(second.done());
  CHECK_FALSE(third.done());
  gate.open();
  second.synchronize();
  third.synchronize();
  CHECK(first.done());
  CHECK(stop.done());
  CHECK(stop.since(start) >= std::chrono::milliseconds{15});
  CHECK(cudaGetLastError() == cudaSuccess);
}

TEST_CASE("streams and events are moved, released and adopted", "[gpu]") {
  nc::stream stream{gpu};
  nc::event event{gpu};
  cudaStream_t raw_stream = stream.native();
  cudaEvent_t raw_event = event.native();
  nc::stream moved_stream = take(stream);
  nc::event moved_event = take(event);
  CHECK_ERROR(nc::usage_error, "moved from", stream.synchronize());
  CHECK_ERROR(nc::usage_error, "moved from", event.record(moved_stream));
  CHECK_ERROR(nc::usage_error, "moved from", moved_stream.wait_for(event));
  CHECK_THROWS_AS(moved_event.record(stream), nc::usage_error);

  CHECK(moved_stream.release() == raw_stream);
  CHECK(moved_event.release() == raw_event);
  CHECK(moved_stream.native() == nullptr);
  CHECK(moved_event.native() == nullptr);
  stream = nc::stream::adopt(raw_stream, gpu);
  event = nc::event::adopt(raw_event, gpu);
  event.record(stream);
  event.synchronize();
  CHECK(event.device() == gpu);
  CHECK_ERROR(nc::cuda_error, "cudaEventElapsedTime", event.since(event));
  CHECK(cudaGetLastError() == cudaSuccess);
}

TEST_CASE("a wait that would invalidate a capture is refused", "[gpu]") {
  const nc::stream stream{gpu};
  nc::event event{gpu};
  nc::device_buffer<int> x(gpu, {1});
  REQUIRE(cudaStreamBeginCapture(stream.native(), cudaStreamCaptureModeGlobal) == cudaSuccess);
  nc::fill_zero(x, stream.native());
  event.record(stream);
  CHECK_ERROR(nc::usage_error, "being captured", stream.synchronize());
  CHECK_ERROR(nc::usage_error, "being captured", x.to_host(stream));
  CHECK_ERROR(nc::usage_error, "in a capture", event.synchronize());
  cudaGraph_t graph = nullptr;
  CHECK(cudaStreamEndCapture(stream.native(), &graph) == cudaSuccess);
  CHECK(cudaGraphDestroy(graph) == cudaSuccess);
  CHECK(x.to_host(stream) == std::vector{1});
}
