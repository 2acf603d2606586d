// Calls are queued for the tracker, and timed by a cycle counter. Neither may show in the results.

#include <ncclpp/detail/runtime/call_clock.hpp>
#include <set>

#include "machine.hpp"

namespace runtime_test {

TEST_CASE("a call's time stays close to steady_clock") {
  nc::detail::call_clock call_time;
  const auto slack = std::chrono::microseconds{20};
  int outside = 0;
  for (const clock::time_point end = clock::now() + 300ms; clock::now() < end;) {
    // Bursts and pauses, so that both the counter and fresh readings are used.
    for (int i = 0; i < 2000; ++i) {
      const clock::time_point before = clock::now();
      const clock::time_point seen = call_time.now();
      outside += seen < before - slack || seen > clock::now() + slack;
    }
    std::this_thread::sleep_for(1ms);
  }
  CHECK(outside == 0);
}

TEST_CASE_METHOD(machine, "calls are numbered in order, however many the queue has to take") {
  two_ranks two;
  const std::uint64_t first = two.comm.history().back().number + 1;
  std::uint64_t made = 0;
  for (const int calls : {1, 255, 3, 700, 1}) {
    nc::group([&] {
      for (int i = 0; i < calls; ++i) two.both_reduce();
    });
    made += static_cast<std::uint64_t>(calls);
  }
  two.comm.wait();
  two.peer.wait();
  const nc::call_history history = two.comm.history();
  REQUIRE(history.size() > made);
  for (std::uint64_t i = 0; i < made; ++i) {
    const nc::call_record& call = history[history.size() - made + i];
    REQUIRE(call.number == first + i);
    REQUIRE(call.state == nc::call_state::completed);
  }
}

TEST_CASE_METHOD(machine, "a stuck call is named although hundreds were queued behind it") {
  two_ranks two;
  const std::uint64_t stuck = two.comm.history().back().number + 1;
  for (int i = 0; i < 600; ++i) two.reduce_alone();
  const std::string message = check_times_out(brief, [&] { two.comm.wait(brief); });
  CHECK_THAT(message, ContainsSubstring("all_reduce #" + std::to_string(stuck) + " "));
}

TEST_CASE_METHOD(machine, "a call that turns out to be captured has no deadline and no marker") {
  two_ranks two;  // Its earlier calls make the next one on this stream routine.
  cudaStream_t stream = two.comm.stream().native();
  cudaGraph_t graph = nullptr;
  REQUIRE(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) == cudaSuccess);
  const auto recorded = sim::calls("cudaEventRecord");
  const int calls = GENERATE(1, 3);
  nc::group([&] {
    for (int i = 0; i < calls; ++i) two.reduce_alone();
  });
  CHECK(sim::calls("cudaEventRecord") == recorded);
  REQUIRE(cudaStreamEndCapture(stream, &graph) == cudaSuccess);

  two.comm.set_timeout(20ms);
  std::this_thread::sleep_for(200ms);
  CHECK_FALSE(two.comm.failed());
  const nc::call_history history = two.comm.history();
  const auto is_captured = [](const auto& call) { return call.state == nc::call_state::captured; };
  CHECK(std::count_if(history.begin(), history.end(), is_captured) == calls);

  // The program may launch its graph on any stream, so a failure taints the output everywhere.
  CHECK(cudaGraphDestroy(graph) == cudaSuccess);
  two.comm.abort();
  const nc::stream other{nc::device{0}};
  CHECK_THROWS_AS(two.x.to_host(other), nc::aborted_error);
}

TEST_CASE_METHOD(machine, "every thread of the library is of one of four kinds") {
  nc::options options = patient();
  std::promise<std::vector<std::string>> in_handler;
  options.on_failure = [&](const nc::error&) { in_handler.set_value(library_threads()); };
  whole_team both{{0, 1}, options};
  both.team[0].all_reduce(both.x[0], nc::sum);
  check_times_out(brief, [&] { both.team[0].wait(brief); });
  const std::vector<std::string> names = in_handler.get_future().get();
  CHECK(std::set(names.begin(), names.end()) ==
        std::set<std::string>{"ncclpp-channel", "ncclpp-probe", "ncclpp-task", "ncclpp-watchdog"});
}

}  // namespace runtime_test
