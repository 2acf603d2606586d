// The watchdog works whatever the program is doing, and is a good guest.

#include <csignal>
#include <ctime>
#include <ncclpp/detail/runtime/owned_comm.hpp>

#include "machine.hpp"

namespace runtime_test {

TEST_CASE_METHOD(machine, "a deadline passes while the program never calls the library") {
  two_ranks two;
  two.get_stuck();
  REQUIRE(cudaSetDevice(0) == cudaSuccess);
  CHECK(cudaDeviceSynchronize() == cudaSuccess);
  CHECK(two.comm.failed());
  CHECK(logged("timed out").size() == 1);
}

TEST_CASE_METHOD(machine, "a deadline is kept while CUDA blocks every thread that calls it") {
  two_ranks two;
  const char* const function = GENERATE("cudaEventQuery", "cudaSetDevice", "*");
  two.reduce_alone();
  sim::hang(function, 0);
  two.comm.set_timeout(brief);
  const clock::time_point start = clock::now();
  CHECK(support::eventually([&] { return two.comm.failed(); }));
  check_within(between(start, clock::now()), brief + allowed_lateness);
  CHECK_THROWS_AS(two.comm.check(), nc::timeout_error);
  sim::release();
}

TEST_CASE_METHOD(machine, "a rank is unsure of its unfinished call while CUDA does not answer") {
  two_ranks two;
  const auto& state = nc::detail::as_owned(*nc::detail::access::state(two.comm));
  two.reduce_alone();
  std::this_thread::sleep_for(700ms);  // Longer than a look at the GPU stays fresh.
  CHECK(support::eventually([&] { return !state.status().unsure; }));
  sim::hang("cudaEventQuery", 0);
  CHECK(support::eventually([&] { return state.status().unsure; }));
  sim::release();
  CHECK(support::eventually([&] { return !state.status().unsure; }));
  CHECK(state.status().waiting);
  two.peer_reduces();
}

TEST_CASE_METHOD(machine, "a stuck GPU does not make healthy work on another time out") {
  two_ranks two;
  const nc::communicator healthy = lone_rank(2);
  nc::device_buffer<float> data{healthy.device(), {1}};
  two.reduce_alone();
  sim::hang("cudaEventQuery", 0);
  REQUIRE(sim::wait_until_blocked("cudaEventQuery"));
  healthy.set_timeout(200ms);
  healthy.all_reduce(data, nc::sum);
  std::this_thread::sleep_for(400ms);
  CHECK_FALSE(healthy.failed());
  sim::release();
  two.peer_reduces();
}

TEST_CASE_METHOD(machine, "a buffer that is slow to free does not make finished work time out") {
  two_ranks two;
  const nc::stream long_kernel{nc::device{0}};
  two.reduce_alone();
  const auto unwind = [&] {
    const nc::device_buffer<float> freed_later{nc::device{0}, 8};
    sim::hold(long_kernel.native());
    throw std::logic_error{"no"};
  };
  CHECK_THROWS_AS(unwind(), std::logic_error);
  two.peer_reduces();
  two.comm.wait();
  REQUIRE(sim::wait_until_blocked("cudaFree"));

  two.both_reduce();
  two.comm.stream().synchronize();
  two.comm.set_timeout(4 * brief);
  std::this_thread::sleep_for(7 * brief);
  CHECK_FALSE(two.comm.failed());
  sim::release();
}

TEST_CASE_METHOD(machine, "the watchdog disturbs no capture on another thread") {
  two_ranks two;
  const nc::stream stream{nc::device{0}};
  nc::device_buffer<float> data{nc::device{0}, 8};
  two.reduce_alone();
  // The global mode forbids unsafe calls on every thread of the process.
  REQUIRE(cudaStreamBeginCapture(stream.native(), cudaStreamCaptureModeGlobal) == cudaSuccess);
  nc::fill_zero(data, stream);
  const auto queries = sim::calls("cudaEventQuery");
  CHECK(support::eventually([&] { return sim::calls("cudaEventQuery") > queries + 1; }));
  two.comm.set_timeout(brief);
  CHECK(support::eventually([] { return sim::calls("ncclCommAbort") == 1; }));
  std::this_thread::sleep_for(brief);
  cudaGraph_t graph = nullptr;
  CHECK(cudaStreamEndCapture(stream.native(), &graph) == cudaSuccess);
  CHECK(cudaGraphDestroy(graph) == cudaSuccess);
  CHECK_THROWS_AS(two.comm.check(), nc::timeout_error);
}

TEST_CASE_METHOD(machine, "nothing makes a context on a GPU that the program did not name") {
  nc::options options = patient();
  options.blocking = GENERATE(true, false);
  const bool fails = GENERATE(false, true);
  CAPTURE(*options.blocking, fails);
  {
    whole_team all{{2, 3}, options};
    (void)all.team.split([](int) { return 0; });
    if (fails) {
      all.team[0].all_reduce(all.x[0], nc::max);
      CHECK_THROWS_AS(all.team.wait(brief), nc::timeout_error);
    }
  }
  CHECK(support::eventually([] { return library_threads().empty(); }));
  CHECK_FALSE(sim::has_context(0));
  CHECK_FALSE(sim::has_context(1));
}

TEST_CASE_METHOD(machine, "idle communicators use under 1% of a core", "[serial]") {
  if (support::under_sanitizer()) SKIP("a sanitizer's own work would be counted");
  const whole_team all{{0, 1, 2, 3}};
  std::this_thread::sleep_for(100ms);
  const std::clock_t before = std::clock();
  const milliseconds idle = ending_of([] { std::this_thread::sleep_for(2s); }).took();
  const double used_ms = 1000.0 * static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC;
  CHECK(used_ms < 0.01 * static_cast<double>(idle.count()));
}

TEST_CASE_METHOD(machine, "the library's threads take none of the program's signals") {
  std::promise<sigset_t> in_handler;
  nc::options options = patient();
  options.on_failure = [&](const nc::error&) {
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
    in_handler.set_value(blocked);
  };
  const nc::communicator comm = lone_rank(0, options);
  comm.abort();
  const sigset_t theirs = in_handler.get_future().get();
  sigset_t ours;
  pthread_sigmask(SIG_BLOCK, nullptr, &ours);
  for (const int number : {SIGINT, SIGTERM, SIGUSR1}) {
    CHECK(sigismember(&theirs, number) == 1);
    CHECK(sigismember(&ours, number) == 0);
  }
}

TEST_CASE_METHOD(machine, "the threads end with the last communicator, and come back") {
  for (int round = 0; round < 2; ++round) {
    {
      two_ranks two;
      CHECK_FALSE(library_threads().empty());
      two.get_stuck();
      CHECK_THROWS_AS(two.comm.wait(), nc::timeout_error);
    }
    CHECK(support::eventually([] { return library_threads().empty(); }));
  }
}

}  // namespace runtime_test
