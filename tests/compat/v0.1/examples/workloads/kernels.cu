#include "kernels.hpp"

#include <stdexcept>

namespace {

template <class Function>
__global__ void run_each(std::size_t count, Function function) {
  const std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) function(i);
}

/// Calls `function(i)` on the GPU for each i below `count`.
template <class Function>
void for_each(std::size_t count, cudaStream_t stream, Function function) {
  if (count == 0) return;
  run_each<<<static_cast<unsigned>((count + 255) / 256), 256, 0, stream>>>(count, function);
  const cudaError_t launched = cudaGetLastError();
  if (launched != cudaSuccess) throw std::runtime_error(cudaGetErrorString(launched));
}

}  // namespace

void fill_pattern(__half* out, int matrix, block part, cudaStream_t stream) {
  for_each(std::size_t(part.rows) * part.columns, stream, [=] __device__(std::size_t i) {
    out[i] = __int2half_rn(pattern(matrix, part.first_row + int(i / part.columns),
                                   part.first_column + int(i % part.columns)));
  });
}

void relax_rows(const float* in, float* out, int width, int first_row, int rows,
                cudaStream_t stream) {
  for_each(std::size_t(rows) * (width - 2), stream, [=] __device__(std::size_t i) {
    const std::size_t cell = (first_row + i / (width - 2)) * width + 1 + i % (width - 2);
    out[cell] = relaxed(in + cell, width);
  });
}

void model::add_gradients(const float* weights, float* gradients, float* loss, int first,
                          int stride, cudaStream_t stream) {
  for_each((batch - first + stride - 1) / stride, stream, [=] __device__(std::size_t i) {
    const int sample = first + int(i) * stride;
    float x[inputs];
    for (int j = 0; j < inputs; ++j) x[j] = float(pattern(0, sample, j));

    const float* const outer = weights + inputs * hidden;
    float active[hidden];
    float miss = -(sinf(x[0] + x[1]) + 0.5F * x[2]);
    for (int h = 0; h < hidden; ++h) {
      float sum = 0;
      for (int j = 0; j < inputs; ++j) sum += weights[h * inputs + j] * x[j];
      active[h] = tanhf(sum);
      miss += outer[h] * active[h];
    }
    atomicAdd(loss, miss * miss / batch);

    const float slope = 2 * miss / batch;
    for (int h = 0; h < hidden; ++h) {
      atomicAdd(&gradients[inputs * hidden + h], slope * active[h]);
      const float back = slope * outer[h] * (1 - active[h] * active[h]);
      for (int j = 0; j < inputs; ++j) atomicAdd(&gradients[h * inputs + j], back * x[j]);
    }
  });
}

void model::descend(float* weights, float* momentum, const float* gradients, std::size_t count,
                    cudaStream_t stream) {
  for_each(count, stream, [=] __device__(std::size_t i) {
    momentum[i] = 0.5F * momentum[i] + gradients[i];
    weights[i] -= 0.05F * momentum[i];
  });
}
