// An all-reduce of 1 KiB in one kernel. Each rank writes its input into every rank's window, and
// then, after a barrier, sums what it has been given.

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
  comm.await_earlier_work();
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

using input = nc::device_span<const float>;
using output = nc::device_span<float>;

template <class AllReduce>
void check_sums(const nc::communicator& comm, input in, output out, AllReduce all_reduce) {
  for (int call = 0; call < checked_calls; ++call) {
    all_reduce(in.part(call, checked_calls), out.part(call, checked_calls));
  }
  if (out.to_host(comm.stream()) != sums_on_host(comm.size())) {
    throw std::runtime_error("the sums are wrong");
  }
}

void run_rank(const nc::communicator& comm, const nc::communicator& baseline) {
  const nc::device_buffer<float> in(comm.device(), inputs_of(comm.rank()));
  nc::device_buffer<float> out(comm.device(), std::vector<float>(2 * in.size()));
  const nc::device_communicator kernels{comm, {/*barriers=*/1}};
  nc::window<float> inbox(comm, 2 * comm.size() * count);

  int half = 0;
  const auto in_turn = [&](input from, output to) {
    kernels.launch({1, count}, sum_over_ranks, inbox, half ^= 1, from, to);
  };
  const auto early = [&](input from, output to) {
    const nc::launch_config config{1, count};
    kernels.launch(config.start_early(), sum_over_ranks, inbox, half ^= 1, from, to);
  };
  check_sums(comm, in, out.part(0, 2), in_turn);
  check_sums(comm, in, out.part(1, 2), early);
  if (comm.rank() == 0) std::puts("the sums are right");

  const input from = in.subspan(0, count);
  const output to = out.subspan(0, count);
  const auto with_nccl = [&, handle = baseline.native(), stream = baseline.stream().native()] {
    const ncclResult_t result =
        ncclAllReduce(from.data(), to.data(), count, ncclFloat, ncclSum, handle, stream);
    if (result != ncclSuccess) throw std::runtime_error(ncclGetErrorString(result));
  };
  const std::vector<double> us = microseconds_each(timed_calls, {{baseline, with_nccl},
                                                                 {comm, [&] { in_turn(from, to); }},
                                                                 {comm, [&] { early(from, to); }}});
  if (comm.rank() != 0) return;
  std::printf("ncclAllReduce on cudaMalloc memory %6.1f us\n", us[0]);
  std::printf("one kernel %30.1f us, %.2f times as fast\n", us[1], us[0] / us[1]);
  std::printf("one kernel that starts early %12.1f us, %.2f times as fast\n", us[2], us[0] / us[2]);
}

}  // namespace

int main() {
  return run_on_two_ranks([](const nc::device_list& devices) {
    nc::team team = make_team(devices);
    const nc::team baseline = make_team(devices);  // It has no window, and is used raw.
    warm_up(baseline);
    load_kernels(devices, sum_over_ranks);
    team.run([&](nc::communicator& comm) { run_rank(comm, baseline[comm.rank()]); });
    team.close();
  });
}
