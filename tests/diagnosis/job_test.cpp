// The table of verdicts, for jobs of four processes and for communicators split from them.

#include <atomic>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <csignal>
#include <sstream>

#include "scenarios.hpp"

namespace verdict_tests {
namespace {

// The argument is "whole" or "split", then the name and the faulty rank of each scenario.
NCCLPP_RANK_PROGRAM(scenarios) {
  std::istringstream words{self.argument()};
  std::string kind;
  words >> kind;
  for (scenario_run next; words >> next.name >> next.faulty;) {
    nc::communicator world = join(self);
    nc::communicator child = kind == "split" ? world.split(0, -self.rank()) : nc::communicator{};
    next.run(kind == "split" ? child : world, self);
  }
}

void run_all(const std::string& kind, const std::vector<scenario_run>& runs) {
  std::string argument = kind;
  for (const scenario_run& each : runs) argument += fmt::format(" {} {}", each.name, each.faulty);
  support::ranks job{"scenarios", scenario_size, job_of(scenario_size, argument)};
  int killed = -1;
  try {
    for (const scenario_run& each : runs) {
      const int process = kind == "split" ? scenario_size - 1 - each.faulty : each.faulty;
      if (each.name == "killed") killed = process;
      each.check(job.mail(), [&] { job[process].signal(SIGCONT); });
    }
  } catch (const std::runtime_error& missing) {
    FAIL(missing.what() << '\n' << job.wait().report());
  }
  const support::outcomes ended = job.wait();
  INFO(ended.report());
  for (int rank = 0; rank < scenario_size; ++rank) CHECK(ended[rank].ok() == (rank != killed));
}

TEST_CASE("a job names a rank that is lost", "[gpu]") {
  run_all("whole", {{"aborted", 0}, {"unwound", 3}, {"left", 0}, {"killed", 2}});
}

TEST_CASE("a job names the rank that holds it up", "[gpu]") {
  run_all("whole", {{"absent", 0}, {"hung", 1}, {"frozen", 0}});
}

TEST_CASE("a job names the rank whose call differs", "[gpu]") {
  run_all("whole", {{"count", 0}, {"type", 2}, {"order", 1}});
}

TEST_CASE("a job names other faulty ranks, and the other arguments") {
  run_all("whole", {{"reduction", 0}, {"root", 3}, {"frozen", 2}, {"left", 1}, {"killed", 0}});
}

TEST_CASE("a split communicator names its own ranks", "[gpu]") {
  run_all("split", {{"reduction", 1}, {"killed", 3}});
}

TEST_CASE("a split communicator gives every other verdict") {
  run_all("split",
          {{"aborted", 3}, {"unwound", 0}, {"left", 3}, {"absent", 3}, {"frozen", 3}, {"hung", 0}});
}

// The root is absent, and one rank gives up long before the others would. Its aborted kernel
// signals its neighbours, which would finish with garbage if they had not been told first.
NCCLPP_RANK_PROGRAM(first_to_time_out) {
  for (int hasty = 1; hasty <= std::stoi(self.argument()); ++hasty) {
    nc::communicator comm = join(self);
    nc::device_buffer<float> x(comm.device(), std::vector<float>(1024, 1));
    comm.broadcast(x, 0);
    comm.wait();
    self.barrier();
    if (self.rank() == hasty) comm.set_timeout(300ms);
    if (self.rank() == 0) {
      CHECK_THROWS_AS(await_failure(comm), nc::timeout_error);
    } else {
      const auto receive = [&] {
        comm.broadcast(x, 0);
        comm.wait();
      };
      CHECK_THROWS_AS(receive(), nc::timeout_error);
    }
  }
}

TEST_CASE("no wait succeeds on the garbage of a rank that timed out first", "[gpu]") {
  support::require_ranks("first_to_time_out", 4, job_of(4, support::on_simulator() ? "3" : "1"));
}

NCCLPP_RANK_PROGRAM(strict_mismatch) {
  nc::options settings = patient();
  settings.check_calls = nc::call_check::strict;
  nc::communicator comm = join(self, settings);
  CHECK(sum_of_ranks(comm) == 10);
  nc::device_buffer<float> x(comm.device(), std::vector<float>(8, 1));
  try {
    comm.all_reduce(x, self.rank() == 1 ? nc::reduction{nc::max} : nc::reduction{nc::sum});
    FAIL("the call was enqueued");
  } catch (const nc::call_mismatch_error& mismatch) {
    CHECK(mismatch.suspects() == ranks{1});
  }
  std::vector<float> after(8);
  REQUIRE(cudaMemcpy(after.data(), x.data(), 8 * sizeof(float), cudaMemcpyDefault) == cudaSuccess);
  CHECK(after == std::vector<float>(8, 1));
}

TEST_CASE("strict keeps a mismatched call from running", "[gpu]") {
  support::require_ranks("strict_mismatch", 4, job_of(4));
}

NCCLPP_RANK_PROGRAM(mismatch_then_close) {
  nc::communicator comm = join(self);
  nc::device_buffer<float> x(comm.device(), std::vector<float>(8, 1));
  caught_error::record(self, fmt::format("told{}", self.rank()), [&] {
    comm.all_reduce(x, self.rank() == 1 ? nc::reduction{nc::max} : nc::reduction{nc::sum});
    comm.wait();
    if (self.rank() == 1) self.get("told0");
    comm.close();
  });
  if (self.rank() == 1) CHECK(self.get("told1.type") == "call_mismatch_error");
}

TEST_CASE("a mismatch in the last call comes out in the later rank's close") {
  support::require_ranks("mismatch_then_close", 2, job_of(2));
}

NCCLPP_RANK_PROGRAM(bad_transfer) {
  const bool unmatched = self.argument() == "unmatched";
  nc::communicator comm = join(self);
  nc::device_buffer<float> x(comm.device(), std::vector<float>(8, 1));
  if (unmatched) comm.set_timeout(500ms);
  caught_error::record(self, fmt::format("told{}", self.rank()), [&] {
    if (self.rank() == 1) comm.send(x, 2);
    if (self.rank() == 2 && !unmatched) comm.recv(x.subspan(0, 6), 1);
    await_failure(comm);
  });
  const caught_error caught = caught_error::fetch(self, fmt::format("told{}", self.rank()));
  CHECK(caught.type == (unmatched ? "timeout_error" : "call_mismatch_error"));
  CHECK(caught.suspects == (unmatched ? "[2]" : "[1, 2]"));
  CHECK_THAT(caught.what, ContainsSubstring("send #1 (8 x float32, to rank 2)") &&
                              ContainsSubstring(unmatched ? "matching recv" : "recv #1 (6 x"));
}

TEST_CASE("an unmatched or wrongly sized transfer is named") {
  support::require_ranks("bad_transfer", 3, job_of(3, "unmatched"));
  support::require_ranks("bad_transfer", 3, job_of(3, "wrong size"));
}

NCCLPP_RANK_PROGRAM(long_wait) {
  nc::options settings = patient();
  settings.warn_after = 300ms;
  nc::communicator comm = join(self, settings);
  if (self.rank() == 1) self.get("logged");
  CHECK(sum_of_ranks(comm) == 3);
}

TEST_CASE("a long wait logs whom it is waiting for, and goes on") {
  support::ranks job{"long_wait", 2, job_of(2)};
  CHECK(job[0].wait_for_output("for rank 1 ("));
  job.mail().put("logged");
  const support::outcomes ended = job.wait();
  INFO(ended.report());
  CHECK(ended.ok());
}

struct id_counting_api : nc::linked_api {
  static inline std::atomic<int> ids{0};

  static ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int count,
                                               ncclUniqueId* all, ncclConfig_t* config) {
    ids = count;
    return linked_api::ncclCommInitRankScalable(comm, size, rank, count, all, config);
  }
};

NCCLPP_RANK_PROGRAM(several_ids) {
  nc::options settings = patient();
  // The ranks need not agree. Ranks 0, 2 and 3 bring an id.
  settings.ranks_per_id = self.rank() == 3 ? 3 : 2;
  const auto connect = [&] {
    return nc::connect<id_counting_api>(nc::job::from_environment(), nc::device{self.device()},
                                        settings);
  };
  if (nc::nccl_version() < 22304) {
    CHECK_THROWS_AS(connect(), nc::unsupported_error);
    return;
  }
  auto comm = connect();
  CHECK(id_counting_api::ids == 3);
  CHECK(comm.all_reduce_value(comm.rank(), nc::sum) == 6);
  self.barrier();  // A recovery fails the calls that other ranks are still waiting for.
  comm = nc::recover(std::move(comm));
  CHECK(comm.all_reduce_value(comm.rank(), nc::sum) == 6);
}

void connect_with_several_ids(const char* simulated_version) {
  support::launch_options launch = job_of(4);
  launch.env["NCCLPP_SIM_NCCL_VERSION"] = simulated_version;
  support::require_ranks("several_ids", 4, launch);
}

TEST_CASE("connect gives NCCL the id of each rank that has brought one", "[gpu]") {
  connect_with_several_ids("22304");
}

TEST_CASE("connect refuses ranks_per_id on an older NCCL") { connect_with_several_ids("22203"); }

std::atomic<bool> told_to_stop{false};

// Rank 2 never does what the others wait for. The argument says what that is, and who is stopped.
NCCLPP_RANK_PROGRAM(preempted) {
  const std::string stage = self.argument().substr(2);
  const int stopped = self.argument()[0] - '0';
  std::signal(SIGTERM, [](int) { told_to_stop = true; });
  nc::options settings = patient();
  settings.stop = &told_to_stop;
  if (stage == "connect") settings.connect_timeout = nc::no_timeout;
  settings.warn_after = 400ms;
  nc::communicator comm;
  if (stage != "connect") {
    comm = join(self, settings);
    CHECK(sum_of_ranks(comm) == 6);
  }
  self.barrier();
  if (self.rank() != 2) (void)self.get("go" + std::to_string(self.rank()));
  const auto block = [&] {
    if (stage == "connect") comm = join(self, settings);
    if (stage == "wait") (void)comm.all_reduce_value(1, nc::sum);
    if (stage != "recover") return;
    self.put("recovering" + std::to_string(self.rank()));
    comm = nc::recover(std::move(comm));
  };
  if (self.rank() == stopped) {
    CHECK_THROWS_MATCHES(block(), nc::aborted_error,
                         Catch::Matchers::MessageMatches(ContainsSubstring("options.stop")));
    self.put_value("ended", clock::now());
    if (stage != "wait") return;
  } else if (stage == "recover") {
    if (self.rank() == 2) (void)self.get("ended");
    block();
    CHECK(comm.size() == 2);
  } else if (self.rank() != 2 || stage == "wait") {
    if (self.rank() == 2) support::eventually([&] { return comm.failed(); });
    CHECK_THROWS_WITH(block(), ContainsSubstring(fmt::format("ank {} (", stopped)) &&
                                   ContainsSubstring(") left on purpose"));
  }
  self.put("done" + std::to_string(self.rank()));
  for (int rank = 0; rank < 3; ++rank) {
    if (rank != stopped) (void)self.get("done" + std::to_string(rank));
  }
}

void preempt(int rank, const std::string& stage) {
  CAPTURE(rank, stage);
  support::ranks job{"preempted", 3, job_of(3, fmt::format("{} {}", rank, stage))};
  for (const int waiting : {0, 1}) {
    job.mail().put("go" + std::to_string(waiting));
    if (stage == "recover") {
      (void)job.mail().get("recovering" + std::to_string(waiting));
      std::this_thread::sleep_for(100ms);
    } else {
      CHECK(job[waiting].wait_for_output(stage == "wait" ? "all_reduce #2" : "has waited"));
    }
  }
  const clock::time_point signalled = clock::now();
  job[rank].signal(SIGTERM);
  const support::outcomes ended = job.wait();
  INFO(ended.report());
  REQUIRE(ended.ok());
  const double took = seconds_between(signalled, job.mail().get_value<clock::time_point>("ended"));
  fmt::print("options.stop ended {} on rank {} in {:.3f} s\n", stage, rank, took);
  // The promise is 0.2 s. The rest is room for a busy machine.
  if (!support::under_sanitizer()) CHECK(took < 1.5);
}

TEST_CASE("SIGTERM ends a wait through options.stop, and the others hear why", "[gpu]") {
  preempt(0, "wait");
}

TEST_CASE("options.stop ends a recovery, and the others go on", "[gpu]") { preempt(1, "recover"); }

TEST_CASE("options.stop ends connect, and those that have arrived hear why") {
  preempt(0, "connect");
  preempt(1, "connect");
}

}  // namespace
}  // namespace verdict_tests
