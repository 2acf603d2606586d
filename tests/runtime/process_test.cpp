// The ways in which a process ends or forks while it has communicators.

#include <ncclpp/detail/runtime/comm_registry.hpp>

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <map>

#include "machine.hpp"

namespace runtime_test {
namespace {

/// Runs a one-process rank program, which must end within the bound of teardown.
support::outcome run_alone(const std::string& program, const std::string& argument = {}) {
  support::launch_options options;
  options.argument = argument;
  options.time_limit = 30s;
  support::outcome ended = support::run_ranks(program, 1, options)[0];
  check_within(between(ended.started, ended.ended), allowed_teardown);
  return ended;
}

support::launch_options job_of_two() {
  support::launch_options options;
  options.env = {{"WORLD_SIZE", "2"},
                 {"MASTER_ADDR", "127.0.0.1"},
                 {"MASTER_PORT", std::to_string(support::free_port())}};
  options.rank_env = {{0, {{"RANK", "0"}, {"LOCAL_RANK", "0"}}},
                      {1, {{"RANK", "1"}, {"LOCAL_RANK", "1"}}}};
  return options;
}

// Made before anything of CUDA's or ncclpp's, and so destroyed after it.
std::optional<two_ranks> made_before_main;

}  // namespace

NCCLPP_RANK_PROGRAM(ends_with_communicators) {
  const std::string& how = self.argument();
  if (how == "a global") {
    made_before_main.emplace().both_reduce();
  } else if (how == "a local static") {
    static whole_team all{{0, 1}};
    all.on_each([](auto& comm, auto& x) { comm.all_reduce(x, nc::sum); });
  } else if (how == "exit in a group") {
    static const nc::communicator comm = lone_rank();
    static const nc::detail::at_scope_exit last_call{[] { comm.barrier(); }};
    nc::group([] {
      comm.barrier();
      std::exit(0);
    });
  } else {
    two_ranks two;
    two.both_reduce();
    std::exit(0);
  }
}

TEST_CASE("a process with open communicators ends cleanly and silently") {
  const std::string how = GENERATE("a global", "a local static", "exit", "exit in a group");
  const support::outcome ended = run_alone("ends_with_communicators", how);
  INFO(how << ": " << ended.report());
  CHECK(ended.ok());
  CHECK_FALSE(ended.printed("ncclpp: "));
  CHECK_FALSE(ended.printed("misuse"));
}

NCCLPP_RANK_PROGRAM(ends_while_stuck) {
  const std::string& how = self.argument();
  if (how == "a global") return made_before_main.emplace().reduce_alone();
  if (how == "a local static") {
    static two_ranks kept;
    return kept.reduce_alone();
  }
  two_ranks two;
  two.reduce_alone();
  // It has no handler, so an exception there would end the process by a signal.
  std::thread{[&] { two.comm.wait(); }}.detach();
  std::this_thread::sleep_for(50ms);
  std::exit(0);
}

TEST_CASE("a process ends soon although a collective is stuck, and says so") {
  std::map<std::string, support::ranks> jobs;
  for (const char* how : {"a global", "a local static", "exit"}) {
    support::launch_options options;
    options.argument = how;
    options.time_limit = 20s;
    jobs.try_emplace(how, "ends_while_stuck", 1, options);
  }
  for (auto& [how, job] : jobs) {
    const support::outcome ended = job.wait()[0];
    INFO(how << ": " << ended.report());
    CHECK(ended.ok());
    CHECK(ended.printed("all_reduce #2"));
    check_within(between(ended.started, ended.ended), allowed_teardown);
  }
}

NCCLPP_RANK_PROGRAM(exits_with_a_lock) {
  two_ranks two;
  two.both_reduce();
  // What a signal handler that calls exit() finds, if it has interrupted ncclpp.
  const std::lock_guard interrupted{nc::detail::registry().mutex};
  std::exit(42);
}

TEST_CASE("exit() ends the process although its thread holds a lock of ncclpp's") {
  const support::outcome ended = run_alone("exits_with_a_lock");
  INFO(ended.report());
  CHECK(ended.exit_code == 42);
}

NCCLPP_RANK_PROGRAM(fails_behind_raw_wait) {
  nc::options options = patient();
  if (self.argument() == "exit_on_failure") options.on_failure = nc::exit_on_failure;
  if (self.argument() == "std::exit") options.on_failure = [](auto&) { std::exit(3); };
  two_ranks two{options};
  std::fputs("unflushed, ", stdout);
  two.get_stuck();
  CHECK(cudaStreamSynchronize(two.comm.stream().native()) == cudaSuccess);
  std::puts("used the garbage");
  CHECK_THROWS_AS(two.comm.check(), nc::timeout_error);
  CHECK_THROWS_AS(two.comm.close(), nc::timeout_error);
}

TEST_CASE("the default handler writes the report to standard error once") {
  const support::outcome ended = run_alone("fails_behind_raw_wait");
  INFO(ended.report());
  CHECK(ended.ok());
  const std::string report = "ncclpp: all_reduce #2 (8 x float32, max)";
  CHECK(ended.output.find(report) < ended.output.find("used the garbage"));
  CHECK(ended.output.find(report) == ended.output.rfind(report));
}

TEST_CASE("exit_on_failure ends the process before it can use garbage") {
  const support::outcome ended = run_alone("fails_behind_raw_wait", "exit_on_failure");
  INFO(ended.report());
  CHECK(ended.exit_code == 70);
  CHECK(ended.printed("timed out"));
  CHECK(ended.printed("unflushed"));
  CHECK_FALSE(ended.printed("used the garbage"));
}

TEST_CASE("a handler may call exit") {
  const support::outcome ended = run_alone("fails_behind_raw_wait", "std::exit");
  INFO(ended.report());
  CHECK(ended.exit_code == 3);
  CHECK_FALSE(ended.printed("used the garbage"));
}

NCCLPP_RANK_PROGRAM(forks) {
  std::optional<two_ranks> two{std::in_place};
  std::optional<whole_team> all{std::in_place, nc::device_list{2, 3}};
  two->reduce_alone();
  const pid_t child = fork();
  if (child == 0) {
    const bool refused = ending_of([&] { two->reduce_alone(); }).type == "usage_error" &&
                         ending_of([&] { two->comm.wait(); }).type == "usage_error" &&
                         ending_of([&] { (void)two->comm.history(); }).type == "usage_error";
    two->comm.abort();
    two->comm.close();
    all->team.abort();
    two.reset();
    all.reset();
    // A leak checker cannot run in the child of a process with threads.
    (support::under_sanitizer() ? std::_Exit : std::exit)(refused ? 0 : 1);
  }
  int status = -1;
  REQUIRE(waitpid(child, &status, 0) == child);
  CHECK(status == 0);
  two->peer_reduces();
  two->check_works();
  CHECK_NOTHROW(all->team.wait());
}

TEST_CASE("a forked child ends cleanly, and leaves its parent's communicators alone") {
  const support::outcome ended = run_alone("forks");
  INFO(ended.report());
  CHECK(ended.ok());
  CHECK_FALSE(ended.printed("ncclpp: "));
}

NCCLPP_RANK_PROGRAM(is_suspended) {
  two_ranks two;
  sim::delay_collectives(300ms);
  two.comm.set_timeout(800ms);
  two.both_reduce();
  std::puts("working");
  two.comm.wait();
}

TEST_CASE("a process that was stopped past its deadline looks at the GPU before it gives up") {
  support::ranks job{"is_suspended", 1};
  REQUIRE(job[0].wait_for_output("working"));
  job[0].signal(SIGSTOP);
  std::this_thread::sleep_for(1s);
  job[0].signal(SIGCONT);
  const support::outcomes ended = job.wait();
  INFO(ended.report());
  CHECK(ended.ok());
}

NCCLPP_RANK_PROGRAM(closes_before_its_peer) {
  const auto id = self.from_root([] { return nc::unique_id::generate(); });
  nc::communicator comm{id, self.rank(), 2, nc::device{self.device()}};
  CHECK(comm.all_reduce_value(1, nc::sum) == 2);
  if (self.rank() == 1) self.get("closed");
  check_within(ending_of([&] { comm.close(); }).took(), allowed_teardown);
  self.put("closed");
}

TEST_CASE("close goes on where NCCL waits for a rank that does not close") {
  support::launch_options options;
  options.env = {{"NCCLPP_SIM_TEARDOWN_WAITS", "1"}};
  const support::outcomes ended = support::require_ranks("closes_before_its_peer", 2, options);
  INFO(ended.report());
  CHECK(ended[0].printed("waiting for the other ranks"));
}

NCCLPP_RANK_PROGRAM(closes_in_opposite_orders) {
  nc::communicator parent = nc::connect(nc::job::from_environment(), patient());
  nc::communicator child = parent.split(0);
  for (nc::communicator* comm : {&parent, &child}) CHECK(comm->all_reduce_value(1, nc::sum) == 2);
  check_within(ending_of([&] { (self.rank() == 0 ? parent : child).close(); }).took(),
               allowed_teardown);
  CHECK_NOTHROW((self.rank() == 0 ? child : parent).close());
}

TEST_CASE("the ranks of a job may close their communicators in opposite orders") {
  support::launch_options options = job_of_two();
  options.env["NCCLPP_SIM_TEARDOWN_WAITS"] = "1";
  const support::outcomes ended = support::require_ranks("closes_in_opposite_orders", 2, options);
  INFO(ended.report());
  CHECK_THAT(ended.report(), !ContainsSubstring("ncclpp: "));
}

NCCLPP_RANK_PROGRAM(closes_beside_other_work) {
  nc::communicator comm = nc::connect(nc::job::from_environment(), patient());
  nc::device_buffer<float> data{comm.device(), 8};
  const nc::communicator busy = lone_rank(self.device());
  sim::hold(busy.stream().native());
  busy.barrier();
  const ending closed = ending_of([&] {
    self.rank() == 0 ? comm.all_reduce(data, nc::sum) : comm.all_reduce(data, nc::max);
    comm.close();
  });
  // The rank that closes first may be gone before the calls can be compared.
  if (closed.type == "call_mismatch_error") self.put("found");
  self.barrier();
  CHECK(self.has("found"));
  sim::release();
}

TEST_CASE("close reports a mismatch although another communicator is busy") {
  support::require_ranks("closes_beside_other_work", 2, job_of_two());
}

}  // namespace runtime_test
