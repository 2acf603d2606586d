// Memory stays flat however long a communicator is used, and however many come and go.

#include <fmt/format.h>
#include <malloc.h>

#include <csignal>

#include "machine.hpp"

namespace runtime_test {
namespace {

/// In use on the heap, by the library and the simulator together.
long long heap_bytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<long long>(heap.uordblks) + static_cast<long long>(heap.hblkhd);
}

/// Runs `round` a tenth of `rounds` times to warm up, and then the rest.
void check_flat(int rounds, long long slack, const std::function<void(int)>& round,
                const std::function<void()>& settle) {
  if (support::under_sanitizer()) SKIP("a sanitizer replaces the heap");
  long long warm = 0;
  for (int i = 0; i < rounds; ++i) {
    round(i);
    if (i != rounds / 10) continue;
    settle();
    warm = heap_bytes();
  }
  settle();
  const long long growth = heap_bytes() - warm;
  fmt::print("the heap grew by {} bytes, from {}\n", growth, warm);
  CHECK(growth <= slack);
}

}  // namespace

TEST_CASE_METHOD(machine, "memory stays flat over ten million calls", "[slow]") {
  const nc::communicator comm = lone_rank();
  nc::device_buffer<float> x{comm.device(), {1}};
  const nc::stream_ref stream = comm.stream();
  REQUIRE(cudaSetDevice(0) == cudaSuccess);
  // The program never waits through the library, which must notice by itself what has finished.
  const auto hundred_calls = [&](int) {
    // Otherwise half of the time goes on the simulator's blocking and unblocking of signals.
    sigset_t all;
    sigset_t usual;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &usual);
    for (int i = 0; i < 100; ++i) comm.all_reduce(x, nc::sum);
    pthread_sigmask(SIG_SETMASK, &usual, nullptr);
    cudaStreamSynchronize(stream.native());
  };
  check_flat(100'000, 64 << 10, hundred_calls, [&] { comm.wait(); });
  CHECK(comm.history().back().number == 10'000'000);
  CHECK(sim::live().events <= 1024);
}

TEST_CASE_METHOD(machine, "memory stays flat over a thousand lives", "[slow]") {
  const auto life = [](int i) {
    whole_team all{{0, 1}};
    std::vector<nc::graph> graphs;
    for (auto& comm : all.team) {
      const nc::stream side{comm.device()};
      graphs.push_back(nc::capture(side, [&] { comm.barrier(side); }));
      graphs.back().launch(side);
    }
    all.team.wait();
    if (i % 3 == 1) (void)all.team.split([](int) { return 0; });
    if (i % 3 != 2) return;
    // Now a failure taints every stream that was ever used, and every other one is never thrown.
    (void)all.team[0].native();
    all.team[0].barrier();
    all.team.abort();
    if (i % 2 == 0) CHECK_THROWS_AS(all.team.wait(), nc::aborted_error);
  };
  nc::set_log_handler([](std::string_view) {});
  check_flat(1000, 64 << 10, life,
             [] { CHECK(support::eventually([] { return library_threads().empty(); })); });
}

}  // namespace runtime_test
