#pragma once

// Runs a program whose two ranks are threads, and times their calls.

#include <ncclpp/team.hpp>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <stdexcept>
#include <vector>

namespace nc = ncclpp;

/// Two GPUs, or else the one twice. Call it before anything else of CUDA's or NCCL's.
inline nc::device_list two_ranks() {
  // Streams that share a queue of the GPU would put one rank's kernel behind the other's.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*overwrite=*/0);
  if (nc::device::count() >= 2) return {0, 1};
  if (nc::nccl_version() < 23003) {
    throw nc::unsupported_error("two ranks need two GPUs, or NCCL 2.30.3 to share one", {});
  }
  setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", /*overwrite=*/0);
  setenv("NCCL_NVLS_ENABLE", "0", /*overwrite=*/0);
  setenv("NCCL_MAX_CTAS", "16", /*overwrite=*/0);
  return {0, 0};
}

inline nc::team make_team(const nc::device_list& devices) {
  nc::options options;
  options.timeout = options.connect_timeout = std::chrono::seconds{15};
  return nc::team{devices, options};
}

/// Has NCCL connect, with one thread for both ranks. It allocates as it does so, which on a shared
/// GPU can wait for the kernel of a rank that is ahead.
inline void warm_up(const nc::team& team) {
  std::vector<nc::device_buffer<float>> data;
  for (const auto& comm : team) data.emplace_back(comm.device(), std::vector<float>(256));
  nc::group([&] {
    for (const auto& comm : team) comm.all_reduce(data[comm.rank()], nc::sum);
  });
  nc::group([&] {
    for (const auto& comm : team) {
      auto& own = data[comm.rank()];
      comm.reduce_scatter(own, own.part(comm.rank(), comm.size()), nc::sum);
    }
  });
  team.wait();
}

/// CUDA loads a kernel at its first launch, and on a shared GPU that too can wait for the kernel of
/// a rank that is ahead. Asking about a kernel loads it now.
template <class... Kernels>
void load_kernels(const nc::device_list& devices, Kernels... kernels) {
  for (const nc::device gpu : devices) {
    const nc::device_guard current{gpu};
    cudaFuncAttributes attributes{};
    if (((cudaFuncGetAttributes(&attributes, kernels) != cudaSuccess) || ...)) {
      throw std::runtime_error("a kernel cannot be loaded");
    }
  }
}

/// The exit status of `program(devices)`, which is 77 where it cannot run.
template <class Program>
int run_on_two_ranks(Program program) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  try {
    program(two_ranks());
    return 0;
  } catch (const nc::unsupported_error& lacking) {
    std::printf("SKIPPED: %s\n", lacking.what());
    return 77;
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "%s\n", failure.what());
    return 1;
  }
}

/// One way to do the work that is timed, on a communicator's own stream.
struct timed_call {
  const nc::communicator& comm;
  std::function<void()> call;
};

/// Every rank calls this. For each way it gives the time from the first of `calls` calls until all
/// have finished, in microseconds for each call. That is the median of 41 runs, taken in turn.
inline std::vector<double> microseconds_each(int calls, const std::vector<timed_call>& ways) {
  std::vector<std::vector<double>> runs(ways.size());
  for (int run = 0; run < 41; ++run) {
    for (std::size_t way = 0; way < ways.size(); ++way) {
      const auto& [comm, call] = ways[way];
      call();  // This brings the ranks into step. The very first also connects, and loads kernels.
      comm.wait(comm.stream());
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < calls; ++i) call();
      comm.wait(comm.stream());
      const auto took = std::chrono::steady_clock::now() - start;
      runs[way].push_back(std::chrono::duration<double, std::micro>{took}.count() / calls);
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& times : runs) {
    std::sort(times.begin(), times.end());
    medians.push_back(times[times.size() / 2]);
  }
  return medians;
}
