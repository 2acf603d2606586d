// Ranks that are paused while the others end, through more than one coordinator, and then resume.

#include <algorithm>
#include <catch2/generators/catch_generators.hpp>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "jobs.hpp"

namespace verdict_tests {
namespace {

// It closes its communicators if it is told "close", and otherwise waits for them to fail.
NCCLPP_RANK_PROGRAM(ends_when_told) {
  nc::communicator world = join(self);
  nc::communicator child = world.split(0, -self.rank());
  CHECK(sum_of_ranks(child) == 28);
  self.put(fmt::format("ready{}", self.rank()));
  const bool closes = self.get(fmt::format("end{}", self.rank())) == "close";
  caught_error::record(self, fmt::format("told{}", self.rank()), [&] {
    if (!closes) await_failure(world);
    child.close();
    world.close();
  });
  if (!closes) std::_Exit(0);  // Without a last report, as under exit_on_failure.
}

TEST_CASE("ranks that resume after all others have ended know how they did", "[slow]") {
  // Rank 0 is the coordinator, and ranks 1, 2 and 6 are its standbys. One of those four must run.
  const ranks paused = GENERATE(ranks{0}, ranks{1}, ranks{3}, ranks{1, 2, 3, 4});
  const bool crash = GENERATE(false, true);
  CAPTURE(paused, crash);
  support::ranks job{"ends_when_told", 7, job_of(7)};
  const auto is_paused = [&](int rank) {
    return std::count(paused.begin(), paused.end(), rank) > 0;
  };
  const auto end = [&](int rank, bool closes) {
    job.mail().put(fmt::format("end{}", rank), closes ? "close" : "fail");
    job[rank].wait();
  };
  for (int rank = 0; rank < 7; ++rank) job.mail().get(fmt::format("ready{}", rank));

  for (const int rank : paused) job[rank].signal(SIGSTOP);
  for (int rank = 0; rank < 7; ++rank) {
    if (is_paused(rank)) continue;
    if (crash && rank == 5) {
      job[rank].signal(SIGKILL);
    } else {
      end(rank, !crash || rank < 5);
    }
  }
  for (const int rank : paused) job[rank].signal(SIGCONT);
  std::this_thread::sleep_for(1s);  // Time for a false verdict.
  for (const int rank : paused) end(rank, !crash);

  for (int rank = 0; rank < 7; ++rank) {
    if (crash && rank == 5) continue;
    const bool fails = crash && (rank > 5 || is_paused(rank));
    const caught_error told = caught_error::fetch(job.mail(), fmt::format("told{}", rank));
    CAPTURE(rank, told.what);
    CHECK(told.type == (fails ? "peer_lost_error" : "nothing"));
    CHECK(told.world_suspects == (fails ? "[5]" : ""));
  }
}

}  // namespace
}  // namespace verdict_tests
