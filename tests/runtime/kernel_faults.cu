// The program's own kernels on a real GPU: in graphs, misused, and stuck until an abort. One thread
// drives both ranks. What the host does for them is in arena_test.cpp.

#include <ncclpp/device.cuh>

#include <optional>
#include <thread>

#include "../../examples/kernels/two_ranks.hpp"

#define CHECK(...) check((__VA_ARGS__), #__VA_ARGS__, __LINE__)

namespace {

using namespace std::chrono_literals;
using clock_type = std::chrono::steady_clock;

int failures = 0;

void check(bool holds, const char* claim, int line) {
  if (holds) return;
  std::printf("line %d is false: %s\n", line, claim);
  ++failures;
}

template <class Error, class Body>
bool throws(Body body) {
  try {
    body();
  } catch (const Error&) {
    return true;
  } catch (const std::exception& thrown) {
    std::printf("another error: %s\n", thrown.what());
  }
  return false;
}

__global__ void swap_values(nc::communicator_view comm, nc::window_view<int> inbox, int value,
                            int* out) {
  inbox.peer(1 - comm.rank())[threadIdx.x] = value;
  comm.barrier();
  out[threadIdx.x] = inbox[threadIdx.x];
  comm.barrier();
}

__global__ void wait_for_abort(nc::communicator_view comm, int* out) {
  while (!comm.aborted()) __nanosleep(1000);
  *out = 1;
}

// It lets the next kernel start long before it writes.
__global__ void write_late(int* out, int value) {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  for (int i = 0; i < 20; ++i) __nanosleep(500'000);
  *out = value;
}

__global__ void add_one(nc::communicator_view comm, int* value) {
  comm.await_earlier_work();
  ++*value;
}

constexpr unsigned threads = 32;

/// Two ranks that have swapped values once.
struct ranks {
  explicit ranks(const nc::device_list& devices) : team{make_team(devices)} {
    team.run([&](nc::communicator& comm) {
      const int rank = comm.rank();
      out[rank] = nc::device_buffer<int>(comm.device(), threads);
      kernels[rank] = nc::device_communicator{comm};
      inbox[rank] = nc::window<int>{comm, threads};
    });
    for (const int rank : {0, 1}) swap(rank, 10 + rank);
    CHECK(received(0) == 11 && received(1) == 10);
  }

  void swap(int rank, int value) {
    kernels[rank].launch({1, threads}, swap_values, inbox[rank], value, out[rank]);
  }

  int received(int rank) { return out[rank].to_host(team[rank].stream()).back(); }

  /// Whether reading rank 0's buffer throws, even on a stream that has had no part in the failure.
  template <class Error, class Buffer>
  bool is_marked(const Buffer& buffer) {
    return throws<Error>([&] { (void)buffer.to_host(other); });
  }

  /// After a failure: rank 0's kernel ends, the GPU is unharmed, and the teardown does not hang.
  template <class Error>
  void check_freed(const char* name) {
    const auto start = clock_type::now();
    cudaStream_t stream = team[0].stream().native();
    while (cudaStreamQuery(stream) == cudaErrorNotReady && clock_type::now() - start < 5s) {
      std::this_thread::sleep_for(1ms);
    }
    const std::chrono::duration<double> took = clock_type::now() - start;
    std::printf("%s: the kernel ended %.3f s after the error\n", name, took.count());
    CHECK(cudaStreamQuery(stream) == cudaSuccess);
    if (cudaStreamQuery(stream) != cudaSuccess) std::_Exit(1);  // Everything else would hang.

    CHECK(throws<Error>([&] { swap(0, 0); }));
    CHECK(throws<nc::error>([&] { team.close(); }));
    CHECK(cudaDeviceSynchronize() == cudaSuccess);
  }

  nc::team team;
  nc::stream other{team[0].device()};
  nc::device_buffer<int> out[2];
  nc::device_communicator kernels[2];
  nc::window<int> inbox[2];
};

void check_graphs_and_misuse(ranks&& two) {
  std::optional<nc::graph> graphs[2];
  for (const int rank : {0, 1}) {
    graphs[rank] = nc::capture(two.team[rank].stream(), [&] { two.swap(rank, 20 + rank); });
  }
  for (const int rank : {0, 1}) graphs[rank]->launch(two.team[rank].stream());
  CHECK(two.received(0) == 21 && two.received(1) == 20);

  CHECK(throws<nc::usage_error>([&] { nc::group([&] { two.swap(0, 0); }); }));
  CHECK(throws<nc::usage_error>([&] {
    two.kernels[0].launch({1, threads}, swap_values, two.inbox[1], 0, two.out[0]);
  }));
  CHECK(throws<nc::usage_error>([] { (void)nc::device_communicator{}.view(); }));
  two.team.verify();
}

void check_early_start(ranks&& two) {
  const nc::launch_config early = nc::launch_config{1, 1}.start_early();
  const auto step = [&](int rank, int value) {
    const nc::device_guard guard{two.team[rank].device()};
    write_late<<<1, 1, 0, two.team[rank].stream().native()>>>(two.out[rank].data() + threads - 1,
                                                              value);
    two.kernels[rank].launch(early, add_one, two.out[rank].subspan(threads - 1, 1));
  };
  for (const int rank : {0, 1}) step(rank, 30);
  CHECK(two.received(0) == 31 && two.received(1) == 31);

  std::optional<nc::graph> graphs[2];
  for (const int rank : {0, 1}) {
    graphs[rank] = nc::capture(two.team[rank].stream(), [&] { step(rank, 40); });
  }
  for (const int rank : {0, 1}) graphs[rank]->launch(two.team[rank].stream());
  CHECK(two.received(0) == 41 && two.received(1) == 41);
}

void check_deadline(ranks&& two) {
  two.team.set_timeout(300ms);
  two.swap(0, 0);
  const nc::work stuck = two.team[0].last_work();
  std::vector<int> suspects;
  try {
    stuck.wait();
  } catch (const nc::timeout_error& thrown) {
    suspects = thrown.suspects();
  }
  CHECK(suspects == std::vector<int>{1});
  CHECK(two.is_marked<nc::timeout_error>(two.inbox[0]));
  CHECK(two.is_marked<nc::timeout_error>(two.out[0]));
  two.check_freed<nc::timeout_error>("launch() and a deadline");
}

void check_own_launch(ranks&& two) {
  two.team.set_timeout(300ms);
  const nc::device_guard guard{two.team[0].device()};
  swap_values<<<1, threads, 0, two.team[0].stream().native()>>>(
      two.kernels[0].view(), two.inbox[0].view(), 0, two.out[0].data());
  CHECK(throws<nc::timeout_error>([&] { two.team[0].wait(); }));
  CHECK(two.is_marked<nc::timeout_error>(two.inbox[0]));
  two.check_freed<nc::timeout_error>("<<< >>> and a deadline");
}

void check_own_loop(ranks&& two) {
  two.kernels[0].launch({1, 1}, wait_for_abort, two.out[0]);
  CHECK(!two.team[0].last_work().wait_for(100ms));
  two.team[0].abort();
  CHECK(two.is_marked<nc::aborted_error>(two.out[0]));
  two.check_freed<nc::aborted_error>("a loop of its own and abort()");
}

}  // namespace

int main() {
  const int status = run_on_two_ranks([](const nc::device_list& devices) {
    check_deadline(ranks{devices});
    check_own_launch(ranks{devices});
    check_own_loop(ranks{devices});
    check_graphs_and_misuse(ranks{devices});
    check_early_start(ranks{devices});
  });
  return failures != 0 ? 1 : status;
}
