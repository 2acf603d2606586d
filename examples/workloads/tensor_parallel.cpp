// C = A B in half precision, with K split across the ranks, as in a tensor-parallel layer. Each
// rank multiplies its slices, and a reduce-scatter sums the products and gives it M / ranks rows.
// Done in chunks on two streams, the sum of one chunk hides behind the product of the next.

#include <ncclpp/health/device.hpp>
#include <ncclpp/health/speed_of_light.hpp>
#include <ncclpp/ncclpp.hpp>

#include <cublas_v2.h>
#include <fmt/core.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "arguments.hpp"
#include "kernels.hpp"

namespace nc = ncclpp;

namespace {

constexpr int overlapped_chunks = 4;
constexpr int repeats = 3;

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) throw std::runtime_error(cublasGetStatusString(status));
}

class sharded_product {
 public:
  sharded_product(nc::communicator_ref comm, int m, int n, int whole_k)
      : comm_(std::move(comm)), m_(m), n_(n), k_(whole_k / comm_.size()) {
    cublasHandle_t handle = nullptr;
    check(cublasCreate(&handle));
    blas_.reset(handle);
    check(cublasSetStream(handle, compute_.native()));
    fill_pattern(a_.data(), 0, {0, m_, comm_.rank() * k_, k_}, compute_.native());
    fill_pattern(b_.data(), 1, {comm_.rank() * k_, k_, 0, n_}, compute_.native());
  }

  // One chunk is the plain sequence.
  void run(int chunks) {
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const nc::device_span<__half> product = products_.part(chunk, chunks);
      multiply(chunk, chunks, product);
      network_.wait_for(compute_);
      comm_.reduce_scatter(product, c_.part(chunk, chunks), nc::sum, network_);
    }
    compute_.wait_for(network_);
  }

  // The time of one run in seconds, on the slowest rank.
  double time(int chunks) {
    run(chunks);  // NCCL connects, and cuBLAS picks its kernels
    nc::fill_zero(c_, compute_);
    nc::event start{comm_.device(), nc::event_timing::on};
    nc::event stop{comm_.device(), nc::event_timing::on};
    start.record(compute_);
    for (int i = 0; i < repeats; ++i) run(chunks);
    stop.record(compute_);
    return comm_.all_reduce_value(stop.since(start).count() / repeats, nc::max);
  }

  [[nodiscard]] std::vector<__half> result() const { return c_.to_host(compute_); }

 private:
  // A chunk takes some rows from each rank's share, so that its reduce-scatter serves them all.
  void multiply(int chunk, int chunks, nc::device_span<__half> product) {
    const int share = m_ / comm_.size();
    const int rows = share / chunks;
    const float one = 1;
    const float zero = 0;
    // cuBLAS is column-major, so this asks for the transpose, B' A'.
    check(cublasGemmStridedBatchedEx(
        blas_.get(), CUBLAS_OP_N, CUBLAS_OP_N, n_, rows, k_, &one, b_.data(), CUDA_R_16F, n_, 0,
        a_.data() + elements(chunk * rows, k_), CUDA_R_16F, k_, 1LL * share * k_, &zero,
        product.data(), CUDA_R_16F, n_, 1LL * rows * n_, comm_.size(), CUBLAS_COMPUTE_32F,
        CUBLAS_GEMM_DEFAULT));
  }

  nc::communicator_ref comm_;
  int m_, n_, k_;
  nc::stream compute_{comm_.device()};
  nc::stream network_{comm_.device(), nc::stream_priority::high};
  nc::device_buffer<__half> a_{comm_.device(), elements(m_, k_)};
  nc::device_buffer<__half> b_{comm_.device(), elements(k_, n_)};
  nc::device_buffer<__half> products_{comm_.device(), elements(m_, n_)};
  nc::device_buffer<__half> c_{comm_.device(), elements(m_ / comm_.size(), n_)};
  std::unique_ptr<cublasContext, decltype(&cublasDestroy)> blas_{nullptr, cublasDestroy};
};

// The sums are small whole numbers, which half precision holds exactly. Checks one element of each
// row against the host, in a column that moves.
int count_wrong(const std::vector<__half>& c, int first_row, int n, int k) {
  int wrong = 0;
  for (int row = 0; elements(row, n) < c.size(); ++row) {
    const int column = static_cast<int>(elements(row, 97) % elements(n));
    int expected = 0;
    for (int i = 0; i < k; ++i) expected += pattern(0, first_row + row, i) * pattern(1, i, column);
    wrong += __half2float(c[elements(row, n) + elements(column)]) != static_cast<float>(expected);
  }
  return wrong;
}

}  // namespace

int main(int argc, char** argv) try {
  int m = 4096;
  int n = 12288;
  int k = 49152;
  arguments given{"tensor_parallel [M N K], where M divides by 4 x ranks, K by ranks"};
  given.add_number("M", m);
  given.add_number("N", n);
  given.add_number("K", k);
  given.parse(argc, argv);

  const nc::communicator comm = nc::connect(nc::job::from_environment());
  given.require(m % (overlapped_chunks * comm.size()) == 0 && k % comm.size() == 0);
  const nc::device_guard guard{comm.device()};
  sharded_product product{comm, m, n, k};

  const double plain = product.time(1);
  const std::vector<__half> c = product.result();
  const double overlapped = product.time(overlapped_chunks);
  const auto equal = [](__half x, __half y) { return __half2float(x) == __half2float(y); };
  const bool agree = std::equal(c.begin(), c.end(), product.result().begin(), equal);
  const int wrong = comm.all_reduce_value(
      count_wrong(c, comm.rank() * (m / comm.size()), n, k) + (agree ? 0 : 1), nc::sum);

  if (comm.rank() == 0) {
    const nc::health::figure light =
        nc::health::matmul_time(nc::health::limits_of(comm.device()), nc::health::precision::fp16,
                                elements(m), elements(n), elements(k / comm.size()));
    fmt::print("{} x {} x {} on {} rank(s): {}\n", m, n, k, comm.size(), wrong ? "WRONG" : "right");
    fmt::print("  plain           {:9.3f} ms\n", plain * 1e3);
    fmt::print("  overlapped      {:9.3f} ms\n", overlapped * 1e3);
    fmt::print("  speed of light  {:9.3f} ms ({}; the product alone, on a GPU of its own)\n",
               light.value * 1e3, name_of(light.origin));
  }
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& e) {
  fmt::print(stderr, "{}\n", e.what());
  return 1;
}
