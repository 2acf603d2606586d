// Each way in which raw NCCL hangs, on communicators that have no side channel to help them.

#include <thread>

#include "drill.hpp"

namespace runtime_test {
namespace {

/// A stream that ncclpp does not own.
struct raw_stream {
  raw_stream() {
    REQUIRE(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking) == cudaSuccess);
  }
  raw_stream(const raw_stream&) = delete;
  raw_stream& operator=(const raw_stream&) = delete;
  ~raw_stream() { cudaStreamDestroy(handle); }

  cudaStream_t handle = nullptr;
};

void all_reduce_in_raw_group(drill_rank& me, const raw_stream& on) {
  REQUIRE(ncclGroupStart() == ncclSuccess);
  me.comm.all_reduce(*me.x, nc::sum, on.handle);
  const ncclResult_t ended = ncclGroupEnd();
  REQUIRE((ended == ncclSuccess || ended == ncclInProgress));
}

/// A team of `size` ranks in this process, connected.
struct shared_team {
  shared_team(const drill_rank& me, int size) : team{devices(size), me.options} {
    for (auto& comm : team) x.emplace_back(comm.device(), floats(1024, 1.0F));
    nc::group([&] {
      for (auto& comm : team) comm.all_reduce(of(comm), nc::sum);
    });
    nc::group([&] {
      for (auto& comm : team) comm.broadcast(of(comm), 0);
    });
    team.wait();
    REQUIRE(x[0].to_host(team[0].stream()) == floats(1024, static_cast<float>(size)));
    team.set_timeout(me.deadline);
  }

  static std::vector<int> devices(int size) {
    std::vector<int> all;
    for (int rank = 0; rank < size; ++rank) all.push_back(support::on_simulator() ? rank : 0);
    return all;
  }

  nc::device_buffer<float>& of(const nc::communicator& comm) {
    return x[static_cast<std::size_t>(comm.rank())];
  }

  nc::team team;
  std::vector<nc::device_buffer<float>> x;
};

}  // namespace

NCCLPP_RANK_PROGRAM(counts_differ) {
  drill_rank me{self};
  me.join_and_warm_up();
  me.suffer([&] {
    me.comm.all_reduce(me.x->subspan(0, self.rank() == 0 ? 1024 : 1000), nc::sum);
    me.comm.wait();
  });
}

NCCLPP_RANK_PROGRAM(operations_differ) {
  drill_rank me{self};
  me.join_and_warm_up();
  me.suffer([&] {
    self.rank() == 0 ? me.comm.all_reduce(*me.x, nc::sum) : me.comm.broadcast(*me.x, 0);
    me.comm.wait();
  });
}

NCCLPP_RANK_PROGRAM(last_rank_skips) {
  drill_rank me{self};
  me.join_and_warm_up();
  if (self.rank() == self.size() - 1) return me.stand_by();
  me.suffer([&] {
    me.comm.all_reduce(*me.x, nc::sum);
    me.comm.wait();
  });
  CHECK_THROWS_AS(me.x->to_host(me.comm.stream()), nc::comm_error);
}

TEST_CASE("ranks that disagree on a collective time out", "[gpu][serial]") {
  run_drills({{"counts_differ", 2, {0, 1}}, {"operations_differ", 2, {0, 1}}});
}

TEST_CASE("a rank that skips a collective makes the others time out", "[gpu][serial]") {
  run_drills({{"last_rank_skips", 4, {0, 1, 2}, "timeout_error", "all_reduce #3 (1024 x float32"},
              nonblocking({"last_rank_skips"})});
}

NCCLPP_RANK_PROGRAM(never_joins) {
  drill_rank me{self};
  // Long enough for NCCL to load its kernels and reach the wait for the other rank.
  if (!support::on_simulator()) me.deadline = 2s;
  me.options.connect_timeout = me.deadline;
  me.suffer_on_rank_0([&] { me.join(); });
}

TEST_CASE("init times out when a rank never joins", "[gpu][serial]") {
  const drill plan{"never_joins", 2, {0}, "timeout_error", "Some rank did not join"};
  run_drills({plan, nonblocking(plan)});
}

NCCLPP_RANK_PROGRAM(skips_first_collective) {
  drill_rank me{self};
  me.join();
  me.suffer_on_rank_0([&] {
    me.comm.all_reduce(*me.x, nc::sum);
    me.comm.wait();
  });
}

TEST_CASE("the first collective times out when a rank never makes it", "[gpu][serial]") {
  const drill plan{"skips_first_collective", 2, {0}, "timeout_error", "all_reduce #1"};
  run_drills({plan, nonblocking(plan)});
}

NCCLPP_RANK_PROGRAM(blocked_in_synchronize) {
  drill_rank me{self};
  me.join_and_warm_up();
  me.suffer_on_rank_0([&] {
    me.comm.all_reduce(*me.x, nc::sum);
    CHECK(cudaStreamSynchronize(me.comm.stream().native()) == cudaSuccess);
    me.comm.check();
  });
}

NCCLPP_RANK_PROGRAM(blocked_in_free) {
  drill_rank me{self};
  me.join_and_warm_up();
  void* memory = nullptr;
  REQUIRE(cudaMalloc(&memory, std::size_t{4} << 20U) == cudaSuccess);
  me.suffer_on_rank_0([&] {
    me.comm.all_reduce(*me.x, nc::sum);
    CHECK(cudaFree(std::exchange(memory, nullptr)) == cudaSuccess);
    me.comm.check();
  });
  CHECK(cudaFree(memory) == cudaSuccess);
}

TEST_CASE("the deadline frees a program that is blocked in CUDA", "[gpu][serial]") {
  run_drills({{"blocked_in_synchronize"}, {"blocked_in_free"}, nonblocking({"blocked_in_free"})});
}

NCCLPP_RANK_PROGRAM(blocked_in_close) {
  drill_rank me{self};
  me.join_and_warm_up();
  me.suffer_on_rank_0([&] {
    me.comm.all_reduce(*me.x, nc::sum);
    me.comm.close();
  });
}

TEST_CASE("closing behind a stuck collective times out", "[gpu][serial]") {
  run_drills({{"blocked_in_close", 2, {0}, "timeout_error", "all_reduce #3"}});
}

NCCLPP_RANK_PROGRAM(skips_replay) {
  drill_rank me{self};
  me.join_and_warm_up();
  const nc::graph step = nc::capture(me.comm.stream(), [&] { me.comm.all_reduce(*me.x, nc::sum); });
  step.launch(me.comm.stream());
  me.comm.wait();
  CHECK(me.x->to_host(me.comm.stream()) == floats(1024, 4.0F));
  me.suffer_on_rank_0([&] {
    step.launch(me.comm.stream());
    me.comm.wait();
  });
  // While the graph is still there.
  if (self.rank() == 0) CHECK_THROWS_AS(me.comm.close(), nc::timeout_error);
}

TEST_CASE("a graph replay times out, and the graph does not hold up the abort", "[gpu][serial]") {
  const drill plan{"skips_replay", 2, {0}, "timeout_error", "graph_launch #2"};
  run_drills({plan, nonblocking(plan)});
}

NCCLPP_RANK_PROGRAM(keeps_own_graph) {
  drill_rank me{self};
  me.join_and_warm_up();
  cudaStream_t stream = me.comm.stream().native();
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  REQUIRE(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal) == cudaSuccess);
  me.comm.all_reduce(*me.x, nc::sum);
  REQUIRE(cudaStreamEndCapture(stream, &graph) == cudaSuccess);
  REQUIRE(cudaGraphInstantiate(&executable, graph, 0) == cudaSuccess);
  REQUIRE(cudaGraphDestroy(graph) == cudaSuccess);
  const auto replay = [&] {
    REQUIRE(cudaGraphLaunch(executable, stream) == cudaSuccess);
    me.comm.wait(stream);
  };
  replay();
  CHECK(me.x->to_host(stream) == floats(1024, 4.0F));
  me.suffer_on_rank_0(replay);
  me.strands_memory = self.rank() == 0;
  if (self.rank() != 0) CHECK(cudaGraphExecDestroy(executable) == cudaSuccess);
}

TEST_CASE("a process ends although its own graph keeps NCCL from aborting", "[gpu][serial]") {
  run_drills({{"keeps_own_graph", 2, {0}, "timeout_error", "every graph that captured it"}});
}

NCCLPP_RANK_PROGRAM(in_raw_group) {
  drill_rank me{self};
  me.join_and_warm_up();
  const raw_stream theirs;
  const nc::stream unrelated{me.gpu};
  // Twice, since the first fence may wait for the GPU only to load its kernel.
  for (const float sum : {4.0F, 8.0F}) {
    self.barrier();
    const bool late = self.rank() == 1;
    const std::string called = "called " + std::to_string(sum);
    if (late) std::this_thread::sleep_for(200ms);
    if (late) self.put(called);
    all_reduce_in_raw_group(me, theirs);
    me.comm.wait();
    CHECK(self.has(called));
    CHECK(me.x->to_host(unrelated) == floats(1024, sum));
  }
  me.suffer_on_rank_0([&] {
    all_reduce_in_raw_group(me, theirs);
    me.comm.wait();
  });
}

TEST_CASE("a wait covers calls in the program's own group on its own stream", "[gpu][serial]") {
  run_drills({{"in_raw_group"}, nonblocking({"in_raw_group"})});
}

NCCLPP_RANK_PROGRAM(illegal_address) {
  drill_rank me{self};
  me.join_and_warm_up();
  me.deadline = 3s;
  floats pageable(1024);
  me.suffer_on_rank_0([&] {
    me.strands_memory = true;
    const ncclResult_t result =
        ncclAllReduce(pageable.data(), pageable.data(), pageable.size(), ncclFloat, ncclSum,
                      me.comm.native(), me.comm.stream().native());
    CHECK((result == ncclSuccess || result == ncclInProgress));
    me.comm.wait(me.comm.stream());
  });
}

TEST_CASE("a sticky fault is a device_fault_error, and the process ends", "[gpu][serial]") {
  run_drills({{"illegal_address", 2, {0}, "device_fault_error"}});
}

NCCLPP_RANK_PROGRAM(peer_is_killed) {
  drill_rank me{self};
  me.join_and_warm_up();
  // Time for the kernel to close the dead rank's sockets.
  if (!support::on_simulator()) me.deadline = 3s;
  if (self.rank() == 1) me.die();
  me.suffer([&] {
    me.comm.all_reduce(*me.x, nc::sum);
    me.comm.wait();
  });
}

TEST_CASE("a rank killed on another host is a transport_error", "[gpu][serial]") {
  run_drills({{"peer_is_killed", 2, {0}, "transport_error", {}, {}, 1}});
}

TEST_CASE("a rank killed on the same host makes the other time out", "[gpu][serial]") {
  run_drills({on_one_host({"peer_is_killed", 2, {0}, "timeout_error", {}, {}, 1})});
}

NCCLPP_RANK_PROGRAM(team_drives_one_rank) {
  drill_rank me{self};
  shared_team both{me, 2};
  me.suffer([&] {
    both.team[0].all_reduce(both.x[0], nc::sum);
    both.team.wait();
  });
}

NCCLPP_RANK_PROGRAM(team_neighbour_aborts) {
  drill_rank me{self};
  shared_team three{me, 3};
  me.suffer([&] {
    nc::group([&] {
      three.team[1].broadcast(three.x[1], 0);
      three.team[2].broadcast(three.x[2], 0);
    });
    // Without the root it must be stuck, or what follows would prove nothing.
    std::this_thread::sleep_for(50ms);
    REQUIRE_FALSE(three.team[2].stream().done());
    three.team[1].abort();
    // Rank 2's kernel now finishes, with garbage.
    CHECK(cudaStreamSynchronize(three.team[2].stream().native()) == cudaSuccess);
    three.team[2].wait();
  });
  CHECK_THROWS_AS(three.x[2].to_host(three.team[2].stream()), nc::comm_error);
}

TEST_CASE("a team gets free, and none of it takes garbage for success", "[gpu][serial]") {
  run_drills({on_one_host({"team_drives_one_rank", 1}),
              on_one_host({"team_neighbour_aborts", 1, {0}, "peer_lost_error"})});
}

}  // namespace runtime_test
