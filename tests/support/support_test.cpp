// Every other suite trusts the launcher to report failures, so it is tested too.

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <support/support.hpp>

using namespace std::chrono_literals;

NCCLPP_RANK_PROGRAM(exchanges) {
  CHECK(self.from_root([] { return 42.5; }) == 42.5);
  self.put("from" + std::to_string(self.rank()), self.argument());
  self.barrier();
  for (int rank = 0; rank < self.size(); ++rank) CHECK(self.has("from" + std::to_string(rank)));
  std::printf("%s %s on %d\n", self.get("from0").c_str(), std::getenv("COLOUR"), self.device());
}

NCCLPP_RANK_PROGRAM(fails_four_checks_on_rank_1) {
  for (int i = 0; i < 4; ++i) CHECK(self.rank() != 1);
}

NCCLPP_RANK_PROGRAM(skips) { SKIP("for a reason"); }

NCCLPP_RANK_PROGRAM(hangs) {
  std::printf("hanging as %d\n", ::getpid());
  ::pause();
}

NCCLPP_RANK_PROGRAM(launches_a_rank) {
  support::ranks inner{"hangs", 1};
  REQUIRE(inner[0].wait_for_output("hanging"));
  self.put_value("pid", inner[0].pid());
  ::pause();
}

namespace {

bool is_gone(pid_t pid) {
  const std::string status = support::read_file("/proc/" + std::to_string(pid) + "/stat");
  return status.empty() || status.find(") Z") != std::string::npos;
}

}  // namespace

TEST_CASE("ranks exchange values; each has its own [environment], too") {
  support::launch_options options;
  options.argument = "hello";
  options.env = {{"COLOUR", "red"}};
  options.rank_env[2] = {{"COLOUR", "blue"}};
  const auto result = support::require_ranks("exchanges", 3, options);
  CHECK(result[1].printed("hello red on 1"));
  CHECK(result[2].printed("hello blue on 2"));
}

TEST_CASE("a failed, skipped or unknown rank program is no success") {
  const auto result = support::run_ranks("fails_four_checks_on_rank_1", 2);
  CHECK_FALSE(result.ok());
  CHECK(result[0].ok());
  CHECK(result[1].exit_code == 1);
  CHECK(support::run_ranks("skips", 1)[0].exit_code == support::skip_status);
  CHECK(support::run_ranks("misspelt", 1)[0].exit_code == 1);
}

TEST_CASE("a signal and the time limit end a process") {
  support::ranks ranks{"hangs", 1};
  REQUIRE(ranks[0].wait_for_output("hanging"));
  const auto before = support::clock::now();
  ranks[0].signal(SIGKILL);
  const auto killed = ranks[0].wait();
  CHECK(killed.signal == SIGKILL);
  CHECK_FALSE(killed.timed_out);
  CHECK(killed.ended >= before);

  const auto late = support::run({"sleep", "60"}, {}, 50ms);
  CHECK(late.timed_out);
  CHECK_FALSE(late.ok());
}

TEST_CASE("no process outlives its launcher") {
  SECTION("that is killed") {
    const support::scratch_folder temporary;  // for what the killed launcher cannot remove
    support::launch_options options;
    options.env = {{"TMPDIR", temporary.path()}};
    support::ranks outer{"launches_a_rank", 1, options};
    const auto pid = outer.mail().get_value<pid_t>("pid");
    outer[0].signal(SIGKILL);
    CHECK(support::eventually([&] { return is_gone(pid); }));
  }
  SECTION("that exits") {
    const pid_t pid = std::stoi(support::run({"sh", "-c", "sleep 60 & echo $!"}).output);
    CHECK(support::eventually([&] { return is_gone(pid); }));
  }
}

TEST_CASE("a port is handed out once") { CHECK(support::free_port() != support::free_port()); }
