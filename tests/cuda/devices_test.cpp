#include <base/expect.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <ncclpp/cuda/device_buffer.hpp>
#include <ncclpp/cuda/event.hpp>

using some_gpus = expect::clean_machine<3>;

TEST_CASE_METHOD(some_gpus, "a guard restores the GPU, whatever the scope chose") {
  REQUIRE(cudaSetDevice(1) == cudaSuccess);
  {
    const nc::device_guard outer{nc::device{2}};
    {
      const nc::device_guard inner{nc::device{2}};
      REQUIRE(cudaSetDevice(0) == cudaSuccess);
    }
    CHECK(nc::device::current() == nc::device{2});
  }
  CHECK(nc::device::current() == nc::device{1});
  CHECK_ERROR(nc::usage_error, "no GPU 3: this process sees 3", nc::device_guard(nc::device{3}));
  CHECK(nc::device::current() == nc::device{1});
}

TEST_CASE("a device list comes from braces and vectors") {
  const auto indices = [](const nc::device_list& list) {
    std::vector<int> all;
    for (const nc::device gpu : list) all.push_back(gpu.index());
    return all;
  };
  CHECK(indices({}).empty());
  CHECK(indices({0}) == std::vector{0});
  CHECK(indices({2, 0}) == std::vector{2, 0});
  CHECK(indices({nc::device{2}, nc::device{0}}) == std::vector{2, 0});
  CHECK(indices(std::vector{2, 0}) == std::vector{2, 0});
  CHECK(indices(std::vector{nc::device{1}}) == std::vector{1});
}

TEST_CASE_METHOD(some_gpus, "a copy between GPUs needs no peer access") {
  sim::set_peer_capable(sim::any_device, sim::any_device, GENERATE(true, false));
  const nc::stream stream{nc::device{2}};
  for (const auto kind :
       {nc::memory_kind::standard, nc::memory_kind::pool, nc::memory_kind::nccl}) {
    const nc::device_buffer<int> from(nc::device{1}, {1, 2}, kind);
    nc::device_buffer<int> to(nc::device{2}, 2, kind);
    nc::copy(from, to, stream);
    CHECK(to.to_host(stream) == std::vector{1, 2});
  }
}

TEST_CASE_METHOD(some_gpus, "a stream of another GPU is refused where CUDA can tell") {
  const nc::stream stream{nc::device{1}};
  nc::event event{nc::device{2}};
  CHECK_ERROR(nc::device_mismatch_error, "stream is on GPU 1, event on GPU 2",
              event.record(stream));
#if CUDART_VERSION >= 12080
  CHECK(nc::stream_ref{stream.native()}.device() == nc::device{1});
  CHECK_ERROR(nc::device_mismatch_error, "on GPU 1, not on GPU 2",
              nc::stream::adopt(stream.native(), nc::device{2}));
#endif
  sim::fail("cudaStreamGetDevice", cudaErrorCallRequiresNewerDriver);
  CHECK_FALSE(nc::stream_ref{stream.native()}.device());
  CHECK(cudaGetLastError() == cudaSuccess);
}

TEST_CASE_METHOD(some_gpus,
                 "counting GPUs gives 0 where there is none, and throws for a bad driver") {
  sim::set_driver(sim::driver::missing);
  CHECK(nc::device::count() == 0);
  CHECK_ERROR(nc::cuda_error, "No NVIDIA driver", nc::stream(nc::device{0}));
  sim::set_driver(sim::driver::no_gpu);
  CHECK(nc::device::count() == 0);
  CHECK_ERROR(nc::cuda_error, "No GPU is visible", nc::device_buffer<int>(nc::device{0}, 1));
  sim::set_driver(sim::driver::too_old);
  CHECK_ERROR(nc::cuda_error, "The driver is too old", nc::device::count());
}
