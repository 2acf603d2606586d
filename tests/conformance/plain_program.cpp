// An ordinary NCCL program: one thread sums a vector over every GPU. It knows nothing of ncclpp or
// the simulator, and is linked with either backend as it stands.
#include <cuda_runtime.h>
#include <nccl.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#define CHECKED(call)                                    \
  do {                                                   \
    if (const int code = (call); code != 0) {            \
      std::fprintf(stderr, "%s gave %d\n", #call, code); \
      std::exit(EXIT_FAILURE);                           \
    }                                                    \
  } while (false)

struct Gpu {
  int index = 0;
  cudaStream_t stream = nullptr;
  float* data = nullptr;
};

int main() {
  constexpr std::size_t count = 1 << 20;
  constexpr std::size_t bytes = count * sizeof(float);
  int devices = 0;
  CHECKED(cudaGetDeviceCount(&devices));
  std::vector<ncclComm_t> comms(static_cast<std::size_t>(devices));
  CHECKED(ncclCommInitAll(comms.data(), devices, nullptr));

  std::vector<Gpu> gpus;
  for (ncclComm_t comm : comms) {
    Gpu& gpu = gpus.emplace_back();
    CHECKED(ncclCommCuDevice(comm, &gpu.index));
    CHECKED(cudaSetDevice(gpu.index));
    CHECKED(cudaStreamCreate(&gpu.stream));
    CHECKED(cudaMalloc(&gpu.data, bytes));
    const std::vector<float> values(count, static_cast<float>(gpu.index + 1));
    CHECKED(cudaMemcpy(gpu.data, values.data(), bytes, cudaMemcpyHostToDevice));
  }

  CHECKED(ncclGroupStart());
  for (std::size_t i = 0; i < gpus.size(); ++i) {
    CHECKED(ncclAllReduce(gpus[i].data, gpus[i].data, count, ncclFloat, ncclSum, comms[i],
                          gpus[i].stream));
  }
  CHECKED(ncclGroupEnd());

  const int expected = devices * (devices + 1) / 2;
  bool right = true;
  for (const Gpu& gpu : gpus) {
    std::vector<float> sums(count);
    CHECKED(cudaSetDevice(gpu.index));
    CHECKED(cudaMemcpy(sums.data(), gpu.data, bytes, cudaMemcpyDeviceToHost));
    right = right && sums == std::vector<float>(count, static_cast<float>(expected));
    CHECKED(cudaFree(gpu.data));
    CHECKED(cudaStreamDestroy(gpu.stream));
  }
  for (ncclComm_t comm : comms) CHECKED(ncclCommDestroy(comm));
  std::printf("%d GPUs: the sums are %s\n", devices, right ? "right" : "wrong");
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
