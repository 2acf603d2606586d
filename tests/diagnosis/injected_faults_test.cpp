// Faults that only the simulator can provide.

#include <catch2/generators/catch_generators.hpp>
#include <filesystem>
#include <ncclpp/sim.hpp>

#include "jobs.hpp"

namespace verdict_tests {
namespace {

void inject(const std::string& fault, int device) {
  if (fault == "GPU fault") nc::sim::inject_device_fault(device);
  if (fault == "network error") nc::sim::inject_async_error_on(device);
}

NCCLPP_RANK_PROGRAM(injected) {
  nc::communicator comm = join(self);
  nc::device_buffer<float> x(comm.device(), std::vector<float>(8, 1));
  CHECK(sum_of_ranks(comm) == 6);
  self.barrier();
  const clock::time_point start = clock::now();
  if (self.rank() == 0) inject(self.argument(), self.device());
  const auto work = [&] {
    comm.all_reduce(x, nc::sum);
    comm.wait();
  };
  const bool gpu = self.argument() == "GPU fault";
  if (self.rank() == 0 && gpu) {
    CHECK_THROWS_AS(work(), nc::device_fault_error);
    self.get("told1");  // Without closing it.
    return;
  }
  const std::string key = fmt::format("told{}", self.rank());
  caught_error::record(self, key, work);
  const caught_error caught = caught_error::fetch(self, key);
  CHECK(caught.what == self.get("told1"));
  CHECK(caught.type == (gpu ? "peer_lost_error" : "transport_error"));
  CHECK(caught.suspects == (gpu ? "[0]" : "[]"));
  CHECK_THAT(caught.what,
             ContainsSubstring(gpu ? "cudaErrorIllegalAddress" : "failed on rank 0 ("));
  if (!support::under_sanitizer()) CHECK(caught.when - start < 1s);
}

TEST_CASE("a GPU fault or a network error on one rank reaches the others with its cause") {
  support::require_ranks("injected", 3, job_of(3, GENERATE("GPU fault", "network error")));
}

TEST_CASE("a GPU fault in a team reaches the other members with its cause") {
  const nc::detail::at_scope_exit mend{[] { nc::sim::reset(); }};
  nc::team team{{0, 1, 2}, patient()};
  nc::device_buffer<float> x(team[1].device(), 8);
  inject("GPU fault", 1);
  CHECK_THROWS_AS((team[1].all_reduce(x, nc::sum), team[1].wait()), nc::device_fault_error);
  try {
    await_failure(team[2]);
    FAIL("nothing was thrown");
  } catch (const nc::peer_lost_error& lost) {
    CHECK(lost.suspects() == ranks{1});
    CHECK_THAT(lost.what(), ContainsSubstring("cudaErrorIllegalAddress"));
  }
}

std::size_t threads_named(const std::string& name) {
  const std::vector<std::string> names = support::thread_names();
  return static_cast<std::size_t>(std::count(names.begin(), names.end(), name));
}

bool comes_to(std::size_t count, const std::string& name) {
  return support::eventually([&] { return threads_named(name) == count; }, 5s);
}

NCCLPP_RANK_PROGRAM(threads) {
  {
    nc::communicator world = join(self);
    nc::communicator first = world.split(0);
    nc::communicator second = first.split(0);
    CHECK(comes_to(self.size() > 1 ? 1 : 0, "ncclpp-channel"));
  }
  CHECK(comes_to(0, "ncclpp-channel"));
}

TEST_CASE("a job or team and its children share one thread, and a rank alone has none") {
  support::require_ranks("threads", 1, job_of(1));
  support::require_ranks("threads", 2, job_of(2));
  {
    const nc::team alone{{0}};
    nc::team team{{0, 1, 2, 3}};
    const std::vector<nc::team> halves = team.split([](int rank) { return rank / 2; });
    CHECK(comes_to(1, "ncclpp-channel"));
  }
  CHECK(comes_to(0, "ncclpp-channel"));
}

}  // namespace
}  // namespace verdict_tests
