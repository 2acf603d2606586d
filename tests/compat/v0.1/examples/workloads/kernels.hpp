#pragma once

// The workloads' kernels. Each function enqueues one on the current GPU.

#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

/// -1, 0 or 1, from a place in a matrix alone: every rank can make its part of the same data.
__host__ __device__ inline int pattern(int matrix, int row, int column) {
  std::uint32_t x = static_cast<std::uint32_t>(row) * 0x9E3779B1U +
                    static_cast<std::uint32_t>(column) * 0x85EBCA77U +
                    static_cast<std::uint32_t>(matrix) * 0xC2B2AE3DU;
  x = (x ^ (x >> 15U)) * 0x2C1B3C6DU;
  x = (x ^ (x >> 13U)) * 0x297A2D39U;
  return static_cast<int>((x >> 16U) % 3U) - 1;
}

/// A block of a row-major matrix.
struct block {
  int first_row, rows, first_column, columns;
};

void fill_pattern(__half* out, int matrix, block part, cudaStream_t stream);

/// The mean of the four neighbours of a cell that is not on the border.
__host__ __device__ inline float relaxed(const float* cell, int width) {
  return (cell[-1] + cell[1] + cell[-width] + cell[width]) * 0.25F;
}

/// Relaxes `rows` rows from `first_row` on, but for their first and last cell.
void relax_rows(const float* in, float* out, int width, int first_row, int rows,
                cudaStream_t stream);

/// A network with one hidden layer, which learns a made-up function from made-up samples.
namespace model {

constexpr int inputs = 32;
constexpr int hidden = 96;
constexpr int parameters = inputs * hidden + hidden;
constexpr int batch = 256;

/// Adds the loss, and its gradient, of samples `first`, `first + stride` and so on of the batch.
void add_gradients(const float* weights, float* gradients, float* loss, int first, int stride,
                   cudaStream_t stream);

/// Gradient descent with momentum.
void descend(float* weights, float* momentum, const float* gradients, std::size_t count,
             cudaStream_t stream);

}  // namespace model
