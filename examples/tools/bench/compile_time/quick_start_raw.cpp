// examples/quick_start.cpp in raw CUDA and NCCL: the baseline of the compile_time script.

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <cstdio>
#include <stdexcept>
#include <vector>

namespace {

void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error{cudaGetErrorString(result)};
}

void check(ncclResult_t result) {
  if (result != ncclSuccess) throw std::runtime_error{ncclGetErrorString(result)};
}

}  // namespace

int main() try {
  constexpr std::size_t count = 512;
  int n = 0;
  check(cudaGetDeviceCount(&n));
  const auto size = static_cast<std::size_t>(n);
  std::vector<ncclComm_t> comms(size);
  std::vector<cudaStream_t> streams(size);
  std::vector<void*> x(size);
  check(ncclCommInitAll(comms.data(), n, nullptr));
  for (std::size_t i = 0; i < size; ++i) {
    const std::vector<int> host(count, static_cast<int>(i) + 1);
    check(cudaSetDevice(static_cast<int>(i)));
    check(cudaStreamCreate(&streams[i]));
    check(cudaMalloc(&x[i], count * sizeof(int)));
    check(cudaMemcpy(x[i], host.data(), count * sizeof(int), cudaMemcpyHostToDevice));
  }

  check(ncclGroupStart());
  for (std::size_t i = 0; i < size; ++i) {
    check(ncclAllReduce(x[i], x[i], count, ncclInt, ncclSum, comms[i], streams[i]));
  }
  check(ncclGroupEnd());
  for (cudaStream_t stream : streams) check(cudaStreamSynchronize(stream));

  std::vector<int> result(count);
  check(cudaMemcpy(result.data(), x[0], count * sizeof(int), cudaMemcpyDeviceToHost));
  for (std::size_t i = 0; i < size; ++i) {
    check(ncclCommDestroy(comms[i]));
    check(cudaFree(x[i]));
    check(cudaStreamDestroy(streams[i]));
  }
  std::printf("sum over %d GPU%s: %d\n", n, n == 1 ? "" : "s", result[0]);
  return result == std::vector<int>(count, n * (n + 1) / 2) ? 0 : 1;
} catch (const std::runtime_error& e) {
  std::fprintf(stderr, "%s\n", e.what());
  return 1;
}
