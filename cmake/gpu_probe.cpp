// Run while configuring: succeeds if CUDA can use a GPU, and prints what it found.

#include <cuda_runtime_api.h>

#include <cstdio>

int main() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess) {
    std::printf("no usable GPU: %s", cudaGetErrorString(status));
    return 1;
  }
  std::printf("CUDA sees %d GPU%s", count, count == 1 ? "" : "s");
  return count > 0 ? 0 : 1;
}
