// C = A W' with K split across the ranks, as in a tensor-parallel layer. The ranks' products must
// be summed, and each rank gets M / ranks rows of the sum. One kernel does all of it: its epilogue
// writes each tile straight into the window of the rank that owns those rows.

#include <ncclpp/device.cuh>

#include <cublas_v2.h>
#include <mma.h>

#include <memory>
#include <numeric>
#include <stdexcept>

#include "two_ranks.hpp"

namespace {

namespace wmma = nvcuda::wmma;

// On each rank A is m x k, and W is n x k. All matrices are stored by rows.
constexpr int m = 1024;
constexpr int n = 1024;
constexpr int k = 256;

// A block computes a tile, each of its four warps a quarter of that, and a tensor core a fragment.
constexpr int tile = 64;
constexpr int fragment = 16;
constexpr int threads = 128;
constexpr int tiles = m / tile * (n / tile);

// Multiplies 32 rows of `a` with 32 rows of `w`.
__device__ void multiply_quarter(const __half* a, const __half* w, float* out) {
  wmma::fragment<wmma::accumulator, fragment, fragment, fragment, float> sums[2][2];
  for (auto& row : sums) {
    for (auto& sum : row) wmma::fill_fragment(sum, 0.0F);
  }
  for (int at = 0; at < k; at += fragment) {
    wmma::fragment<wmma::matrix_a, fragment, fragment, fragment, __half, wmma::row_major> left[2];
    wmma::fragment<wmma::matrix_b, fragment, fragment, fragment, __half, wmma::col_major> right[2];
    for (int i = 0; i < 2; ++i) {
      wmma::load_matrix_sync(left[i], a + i * fragment * k + at, k);
      wmma::load_matrix_sync(right[i], w + i * fragment * k + at, k);
    }
    for (int i = 0; i < 2; ++i) {
      for (int j = 0; j < 2; ++j) wmma::mma_sync(sums[i][j], left[i], right[j], sums[i][j]);
    }
  }
  for (int i = 0; i < 2; ++i) {
    for (int j = 0; j < 2; ++j) {
      wmma::store_matrix_sync(out + (i * n + j) * fragment, sums[i][j], n, wmma::mem_row_major);
    }
  }
}

// `inbox` has room for this rank's rows from each rank. A block takes the same tiles on every rank,
// so it has to wait only for the blocks of the same number.
__global__ void multiply_and_scatter(nc::communicator_view comm, nc::window_view<float> inbox,
                                     const __half* a, const __half* w, float* c) {
  const int rows = m / comm.size();
  const int warp = threadIdx.x / warpSize;
  for (int t = blockIdx.x; t < tiles; t += gridDim.x) {
    const int row = t / (n / tile) * tile + warp / 2 * (tile / 2);
    const int column = t % (n / tile) * tile + warp % 2 * (tile / 2);
    float* const owner = inbox.peer(row / rows) + comm.rank() * rows * n;
    multiply_quarter(a + row * k, w + column * k, owner + row % rows * n + column);
  }
  comm.barrier();

  const float* const received = inbox.data();
  for (int t = blockIdx.x; t < tiles; t += gridDim.x) {
    const int row = t / (n / tile) * tile;
    if (row / rows != comm.rank()) continue;
    for (int i = 4 * threadIdx.x; i < tile * tile; i += 4 * threads) {
      const int at = (row % rows + i / tile) * n + t % (n / tile) * tile + i % tile;
      float4 sum{};
      for (int rank = 0; rank < comm.size(); ++rank) {
        const float4 part = *reinterpret_cast<const float4*>(received + rank * rows * n + at);
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      *reinterpret_cast<float4*>(c + at) = sum;
    }
  }
  comm.barrier();  // The next call must not overwrite what is still being read.
}

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) throw std::runtime_error(cublasGetStatusString(status));
}

// Small whole numbers, so that every product and sum is exact.
template <class T>
std::vector<T> matrix_of(int rows, unsigned seed) {
  std::vector<T> values(rows * k);
  for (T& value : values) {
    seed = seed * 1664525 + 1013904223;
    value = T(int(seed >> 29) - 4);
  }
  return values;
}

std::vector<float> rows_on_host(int owner, int ranks) {
  const int rows = m / ranks;
  std::vector<float> c(rows * n);
  for (int rank = 0; rank < ranks; ++rank) {
    const std::vector<int> a = matrix_of<int>(m, 2 * rank);
    const std::vector<int> w = matrix_of<int>(n, 2 * rank + 1);
    for (int i = 0; i < rows * n; ++i) {
      const int* const row = &a[(owner * rows + i / n) * k];
      c[i] += float(std::inner_product(row, row + k, &w[i % n * k], 0));
    }
  }
  return c;
}

// Blocks wait for each other, so those of all ranks on the GPU must fit on it at once.
int blocks_that_fit(nc::device gpu, int ranks_on_it) {
  int processors = 0;
  int on_each = 0;
  if (cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, gpu.index()) ||
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&on_each, multiply_and_scatter, threads, 0)) {
    throw std::runtime_error(cudaGetErrorString(cudaGetLastError()));
  }
  return std::min(tiles, processors * on_each / ranks_on_it);
}

void run_rank(const nc::communicator& comm) {
  const std::vector<float> expected = rows_on_host(comm.rank(), comm.size());
  const nc::device_buffer<__half> a(comm.device(), matrix_of<__half>(m, 2 * comm.rank()));
  const nc::device_buffer<__half> w(comm.device(), matrix_of<__half>(n, 2 * comm.rank() + 1));
  nc::device_buffer<float> product(comm.device(), m * n);
  nc::device_buffer<float> fused(comm.device(), expected.size());
  nc::device_buffer<float> unfused(comm.device(), expected.size());

  cublasHandle_t blas = nullptr;
  check(cublasCreate(&blas));
  const std::unique_ptr<cublasContext, decltype(&cublasDestroy)> owner{blas, cublasDestroy};
  check(cublasSetStream(blas, comm.stream().native()));
  const auto multiply = [&] {
    const float one = 1;
    const float zero = 0;
    // cuBLAS stores by columns, so it computes C' = W A'.
    check(cublasGemmEx(blas, CUBLAS_OP_T, CUBLAS_OP_N, n, m, k, &one, w.data(), CUDA_R_16F, k,
                       a.data(), CUDA_R_16F, k, &zero, product.data(), CUDA_R_32F, n,
                       CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  };
  // Loading a kernel can wait for the whole GPU, so it is done before any rank's kernel waits.
  multiply();
  comm.stream().synchronize();
  const int blocks = blocks_that_fit(comm.device(), comm.size());

  nc::window<float> inbox(comm, m * n);
  const nc::device_communicator kernels{comm, {/*barriers=*/blocks}};

  const auto measure = [&](const char* name, const nc::device_buffer<float>& c,
                           const auto& compute) {
    const auto check_result = [&] {
      if (c.to_host(comm.stream()) != expected) throw std::runtime_error("the product is wrong");
    };
    compute();
    check_result();
    const double time = microseconds_each(10, {{comm, compute}}).front();
    check_result();
    if (comm.rank() == 0) std::printf("%-28s right, %6.1f us\n", name, time);
  };
  if (comm.rank() == 0) std::printf("%d x %d x %d on each of %d ranks\n", m, n, k, comm.size());
  measure("one kernel", fused, [&] {
    kernels.launch({blocks, threads}, multiply_and_scatter, inbox, a, w, fused);
  });
  measure("cuBLAS, then reduce_scatter", unfused, [&] {
    multiply();
    comm.reduce_scatter(product, unfused, nc::sum);
  });
}

}  // namespace

int main() {
  return run_on_two_ranks([](const nc::device_list& devices) {
    nc::team team = make_team(devices);
    warm_up(team);
    team.run(run_rank);
    team.close();
  });
}
