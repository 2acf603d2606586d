// Launches kernels with <<<>>> on the simulator, before and after they have replacements.
#include <cstdio>
#include <ncclpp/sim.hpp>

__global__ void fill(float* x, float value) { x[threadIdx.x] = value; }

template <class T>
__global__ void add(T* x, T value) {
  x[threadIdx.x] += value;
}

int main() {
  namespace sim = ncclpp::sim;
  float* x = nullptr;
  if (cudaMalloc(&x, 4 * sizeof(float)) != cudaSuccess) return 1;
  fill<<<1, 4>>>(x, 1);
  if (cudaGetLastError() != cudaErrorNotSupported) return 2;

  sim::replace_kernel(fill, [](float* data, float value) {
    for (unsigned i = 0; i < sim::current_launch().block.x; ++i) data[i] = value;
  });
  sim::replace_kernel(add<float>, [](float* data, float value) {
    for (unsigned i = 0; i < sim::current_launch().block.x; ++i) data[i] += value;
  });
  // The inner launch comes between the outer one's configuration and its call.
  add<<<1, 2>>>((fill<<<1, 4>>>(x, 1), x), 3.0F);

  float values[4] = {};
  if (cudaMemcpy(values, x, sizeof values, cudaMemcpyDeviceToHost) != cudaSuccess) return 3;
  std::printf("the kernels' values sum to %g\n", values[0] + values[1] + values[2] + values[3]);
}
