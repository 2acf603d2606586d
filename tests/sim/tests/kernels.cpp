// The program's own kernels. A plain function's address does for a kernel's here; tests/packaging
// has nvcc's <<<>>>.
#include <cuda_runtime.h>

#include "rig.hpp"

// Their header is missing from some versions of NCCL.
extern "C" ncclResult_t ncclCommQueryProperties(ncclComm_t, void*);
extern "C" ncclResult_t ncclDevCommCreate(ncclComm_t, const void*, void*);

namespace raw {
namespace {

struct alignas(64) range {
  float* begin;
  float* end;
};

void scale_kernel(float* /*x*/, float /*factor*/) { std::puts("scale_kernel ran"); }
void count_kernel(char /*first*/, range /*over*/) { std::puts("count_kernel ran"); }

void scale_on_host(float* x, float factor) {
  const sim::kernel_launch shape = sim::current_launch();
  for (unsigned i = 0; i < shape.grid.x * shape.block.x; ++i) x[i] *= factor;
}

template <class... Parameters>
cudaError_t launch_on(cudaStream_t on, dim3 grid, dim3 block, void (*kernel)(Parameters...),
                      std::decay_t<Parameters>... arguments) {
  void* addresses[] = {&arguments...};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), grid, block, addresses, 0, on);
}

}  // namespace

NCCLPP_RANK_PROGRAM(unreplaced_kernel) {
  const stream s;
  const buffer<> x{floats{1}};
  for (int i = 0; i < 2; ++i)
    CHECK(launch_on(s, 1, 1, scale_kernel, x, 2) == cudaErrorNotSupported);
  CHECK(cudaGetLastError() == cudaErrorNotSupported);
  CHECK(x.read(s) == floats{1});
}

TEST_CASE("sim: a kernel without a replacement fails to launch, and says why once") {
  const std::string output = support::require_ranks("unreplaced_kernel", 1)[0].output;
  CHECK(output.find("replace_kernel") != std::string::npos);
  CHECK(output.find("replace_kernel") == output.rfind("replace_kernel"));
}

TEST_CASE("sim: a replacement runs in stream order, between collectives") {
  sim::replace_kernel(scale_kernel, scale_on_host);
  rig team{2};
  team.connect();
  sim::hold(team[0].s);
  for (int round = 0; round < 2; ++round) {
    for (auto& r : team.ranks) {
      ok(cudaSetDevice(r.rank));
      ok(launch_on(r.s, 2, 3, scale_kernel, r.x.data + 1, static_cast<float>(r.rank + 2)));
      ok(r.sum());
    }
  }
  CHECK(stays_busy(team[1].s, 10ms));
  sim::release();
  const floats sums = team[1].x.read(team[1].s);
  CHECK(floats(sums.begin(), sums.begin() + 8) == floats{6, 40, 40, 40, 40, 40, 40, 6});
  CHECK(sim::calls("cudaLaunchKernel") == 4);
}

TEST_CASE("sim: a graph replays a kernel with the arguments of its capture") {
  sim::reset(1);
  sim::replace_kernel(scale_kernel, scale_on_host);
  const stream s;
  const buffer<> x{floats{1, 1}};
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  ok(cudaStreamBeginCapture(s, cudaStreamCaptureModeGlobal));
  ok(launch_on(s, 1, 1, scale_kernel, x, 3));
  ok(cudaStreamEndCapture(s, &graph));
  ok(cudaGraphInstantiate(&executable, graph, 0));
  CHECK(x.read(s) == floats{1, 1});
  for (int i = 0; i < 2; ++i) ok(cudaGraphLaunch(executable, s));
  CHECK(x.read(s) == floats{9, 1});
}

TEST_CASE("sim: a replacement reaches the pointers in a struct through host_pointer") {
  sim::reset(2);
  ok(cudaSetDevice(1));
  sim::replace_kernel(count_kernel, [](char first, const range& over) {
    if (reinterpret_cast<std::uintptr_t>(&over) % alignof(range) != 0) std::abort();
    auto next = static_cast<float>(first * sim::current_launch().device);
    for (float* x = sim::host_pointer(over.begin); x != sim::host_pointer(over.end);) *x++ = next++;
  });
  const stream s;
  const buffer<> x{floats(3)};
  ok(launch_on(s, 1, 1, count_kernel, 5, {x, x.data + 3}));
  ok(launch_on(s, 1, 1, count_kernel, 9, {nullptr, nullptr}));
  CHECK(x.read(s) == floats{5, 6, 7});
  CHECK_THROWS_AS(sim::host_pointer(x.data), std::logic_error);
  CHECK_THROWS_AS(sim::current_launch(), std::logic_error);
}

TEST_CASE("sim: a kernel that goes wrong is a sticky fault") {
  sim::reset(2);
  sim::replace_kernel(scale_kernel, scale_on_host);
  const buffer<> on_gpu_0{floats{1}};
  ok(cudaSetDevice(1));
  const stream s;
  float pageable = 1;
  float* argument = on_gpu_0;
  cudaError_t expected = cudaErrorIllegalAddress;
  SECTION("another GPU's memory") {}
  SECTION("pageable memory") { argument = &pageable; }
  SECTION("with peer access it does not") {
    ok(cudaDeviceEnablePeerAccess(0, 0));
    expected = cudaSuccess;
  }
  SECTION("an exception") {
    sim::replace_kernel(scale_kernel, [](float*, float) { throw std::runtime_error{"no"}; });
    argument = nullptr;
    expected = cudaErrorLaunchFailure;
  }
  ok(launch_on(s, 1, 1, scale_kernel, argument, 2));
  CHECK(cudaStreamSynchronize(s) == expected);
  CHECK(cudaDeviceSynchronize() == expected);
  CHECK(pageable == 1);
}

TEST_CASE("sim: a launch is held to the GPU's limits") {
  sim::reset(2);
  sim::replace_kernel(scale_kernel, [](float*, float) {});
  const stream s;
  const auto with = [&](dim3 grid, dim3 block) {
    return launch_on(s, grid, block, scale_kernel, nullptr, 0);
  };
  CHECK(with({1 << 20, 65535}, {16, 1, 64}) == cudaSuccess);
  CHECK(with(0, 1) == cudaErrorInvalidConfiguration);
  CHECK(with(1, {1, 1, 0}) == cudaErrorInvalidConfiguration);
  CHECK(with(1, {32, 33}) == cudaErrorInvalidConfiguration);
  CHECK(with({1, 65536}, 1) == cudaErrorInvalidConfiguration);

  const auto* const address = reinterpret_cast<const void*>(scale_kernel);
  const cudaLaunchConfig_t much_shared{1, 1, 64 << 10, s, nullptr, 0};
  CHECK(cudaLaunchKernelEx(&much_shared, scale_kernel, nullptr, 0.0F) == cudaErrorInvalidValue);
  ok(cudaFuncSetAttribute(address, cudaFuncAttributeMaxDynamicSharedMemorySize, 64 << 10));
  CHECK(cudaLaunchKernelEx(&much_shared, scale_kernel, nullptr, 0.0F) == cudaSuccess);

  cudaFuncAttributes attributes{};
  ok(cudaFuncGetAttributes(&attributes, address));
  CHECK(attributes.maxDynamicSharedSizeBytes == 64 << 10);
  int blocks = 0;
  ok(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, address, 256, 0));
  CHECK(blocks == 8);

  ok(cudaSetDevice(1));
  CHECK(with(1, 1) == cudaErrorInvalidResourceHandle);
}

TEST_CASE("sim: NCCL says that it has no device API") {
  rig team{2, [] { sim::set_nccl_version(22907); }};
  struct {
    std::size_t size = 64;
    unsigned magic = 0xcafebeef;
    unsigned version = 22907;
    int rank = -1, ranks = -1, device = -1, nvml_device = -1;
    bool device_api = true, multimem = true;
  } properties;
  ok(ncclCommQueryProperties(team[1].comm, &properties));
  CHECK((properties.rank == 1 && properties.ranks == 2 && properties.device == 1));
  CHECK_FALSE(properties.device_api);
  properties.magic = 0;
  CHECK(ncclCommQueryProperties(team[1].comm, &properties) == ncclInvalidUsage);
  CHECK(ncclDevCommCreate(team[1].comm, &properties, &properties) == ncclInvalidUsage);
}

}  // namespace raw
