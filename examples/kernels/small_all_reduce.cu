// An all-reduce of 1 KiB in one kernel. Each rank writes its input into every rank's window, and
// after one barrier sums what it has been given.

#include <ncclpp/device.cuh>

#include <stdexcept>

#include "two_ranks.hpp"

namespace {

constexpr int count = 256;
constexpr int checked_calls = 8;
constexpr int timed_calls = 100;

// Calls use the two halves of `inbox` in turn. A rank can be only one barrier ahead of another, so
// it never overwrites what that one is still reading.
__global__ void sum_over_ranks(nc::communicator_view comm, nc::window_view<float> inbox, int half,
                               const float* in, float* out) {
  const int first = half * comm.size() * count + threadIdx.x;
  const float own = in[threadIdx.x];
  for (int rank = 0; rank < comm.size(); ++rank) {
    inbox.peer(rank)[first + comm.rank() * count] = own;
  }
  comm.barrier();
  float sum = 0;
  for (int rank = 0; rank < comm.size(); ++rank) sum += inbox[first + rank * count];
  out[threadIdx.x] = sum;
}

// Small whole numbers, whose sums are exact.
std::vector<float> inputs_of(int rank) {
  std::vector<float> values(checked_calls * count);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = float(i % 1009 * (rank + 2) + rank);
  return values;
}

std::vector<float> sums_on_host(int ranks) {
  std::vector<float> sums(checked_calls * count);
  for (int rank = 0; rank < ranks; ++rank) {
    const std::vector<float> values = inputs_of(rank);
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += values[i];
  }
  return sums;
}

void run_rank(const nc::communicator& comm, const nc::communicator& baseline) {
  const nc::device_buffer<float> in(comm.device(), inputs_of(comm.rank()));
  nc::device_buffer<float> out(comm.device(), in.size());
  const nc::device_communicator kernels{comm, {/*barriers=*/1}};
  nc::window<float> inbox(comm, 2 * comm.size() * count);

  int half = 0;
  const auto all_reduce = [&](nc::device_span<const float> from, nc::device_span<float> to) {
    kernels.launch({1, count}, sum_over_ranks, inbox, half ^= 1, from, to);
  };
  for (int call = 0; call < checked_calls; ++call) {
    all_reduce(in.part(call, checked_calls), out.part(call, checked_calls));
  }
  if (out.to_host(comm.stream()) != sums_on_host(comm.size())) {
    throw std::runtime_error("the sums are wrong");
  }
  if (comm.rank() == 0) std::puts("the sums are right");

  const nc::device_span<const float> from = in.subspan(0, count);
  const nc::device_span<float> to = out.subspan(0, count);
  const auto by_launch = [&] { all_reduce(from, to); };

  const nc::communicator_view comm_view = kernels.view();
  const nc::window_view<float> inbox_view = inbox.view();
  cudaStream_t stream = comm.stream().native();
  const auto by_chevrons = [&] {
    sum_over_ranks<<<1, count, 0, stream>>>(comm_view, inbox_view, half ^= 1, from.data(),
                                            to.data());
  };

  const auto by_nccl = [&, handle = baseline.native(), on = baseline.stream().native()] {
    const ncclResult_t result =
        ncclAllReduce(from.data(), to.data(), count, ncclFloat, ncclSum, handle, on);
    if (result != ncclSuccess) throw std::runtime_error(ncclGetErrorString(result));
  };

  const std::vector<double> us =
      microseconds_each(timed_calls, {{baseline, by_nccl}, {comm, by_launch}, {comm, by_chevrons}});
  if (cudaGetLastError() != cudaSuccess) throw std::runtime_error("a launch failed");
  if (comm.rank() != 0) return;
  std::printf("ncclAllReduce on cudaMalloc memory  %6.1f us\n", us[0]);
  std::printf("one kernel, by launch()  %17.1f us, %.2f times as fast\n", us[1], us[0] / us[1]);
  std::printf("one kernel, by <<< >>>   %17.1f us, %.2f times as fast\n", us[2], us[0] / us[2]);
}

}  // namespace

int main() {
  return run_on_two_ranks([](const nc::device_list& devices) {
    nc::team team = make_team(devices);
    const nc::team baseline = make_team(devices);  // It has no window, and is used raw.
    warm_up(baseline);
    team.run([&](nc::communicator& comm) { run_rank(comm, baseline[comm.rank()]); });
    team.close();
  });
}
