// The table of verdicts, for teams.

#include <catch2/generators/catch_generators.hpp>
#include <future>

#include "scenarios.hpp"

namespace verdict_tests {
namespace {

void run_on(nc::team& team, const scenario_run& planned) {
  const support::scratch_folder folder;
  const support::mailbox mail{folder.path()};
  std::vector<std::future<void>> parts;
  for (nc::communicator& comm : team) {
    parts.push_back(std::async(std::launch::async, [&] { planned.run(comm, mail); }));
  }
  for (auto& part : parts) part.get();
  planned.check(mail);
}

TEST_CASE("a team gives the verdicts of a job") {
  nc::team team{{0, 1, 2, 3}, patient()};
  run_on(team,
         GENERATE(scenario_run{"aborted", 1}, scenario_run{"left", 0}, scenario_run{"absent", 0},
                  scenario_run{"hung", 3}, scenario_run{"count", 0}, scenario_run{"type", 1},
                  scenario_run{"reduction", 2}, scenario_run{"root", 3}, scenario_run{"order", 2}));
}

TEST_CASE("a team's child has verdicts of its own") {
  nc::team team{{0, 1, 2, 3}, patient()};
  std::vector<nc::team> children = team.split([](int) { return 0; });
  run_on(children.at(0), GENERATE(scenario_run{"absent", 2}, scenario_run{"type", 0}));
  CHECK_NOTHROW(team.check());
}

TEST_CASE("a mismatch in one thread's group is caught by strict at once, and else by close") {
  const bool strict = GENERATE(false, true);
  nc::options settings = patient();
  if (strict) settings.check_calls = nc::call_check::strict;
  nc::team team{{0, 1, 2}, settings};
  std::vector<nc::device_buffer<float>> x;
  for (nc::communicator& comm : team) x.emplace_back(comm.device(), std::vector<float>(8, 1));
  const auto reduce = [&](nc::reduction of_rank_2) {
    nc::group([&] {
      for (nc::communicator& comm : team) {
        comm.all_reduce(x[static_cast<std::size_t>(comm.rank())],
                        comm.rank() == 2 ? of_rank_2 : nc::reduction{nc::sum});
      }
    });
  };
  reduce(nc::sum);
  team.wait();
  try {
    reduce(nc::max);
    CHECK_FALSE(strict);
    team.close();
    FAIL("nothing was thrown");
  } catch (const nc::call_mismatch_error& mismatch) {
    CHECK(mismatch.suspects() == ranks{2});
  }
}

TEST_CASE("a wrong share of an all_to_all_v is caught by strict at once, and else afterwards") {
  const bool strict = GENERATE(false, true);
  nc::options settings = patient();
  if (strict) settings.check_calls = nc::call_check::strict;
  nc::team team{{0, 1, 2}, settings};
  std::vector<nc::device_buffer<float>> x;
  for (nc::communicator& comm : team) x.emplace_back(comm.device(), std::vector<float>(16, 1));
  const auto exchange = [&](std::size_t from_1_to_2) {
    nc::group([&] {
      for (nc::communicator& comm : team) {
        const std::size_t count = comm.rank() == 2 ? from_1_to_2 : 2;
        nc::device_buffer<float>& own = x[static_cast<std::size_t>(comm.rank())];
        comm.all_to_all_v(own.subspan(0, 6), {2, 2, 2}, own.subspan(8, 4 + count), {2, count, 2});
      }
    });
  };
  exchange(2);
  team.wait();
  try {
    exchange(3);
    CHECK_FALSE(strict);
    await_failure(team[0]);
    FAIL("nothing was thrown");
  } catch (const nc::call_mismatch_error& mismatch) {
    CHECK(mismatch.suspects() == ranks{1, 2});
    CHECK_THAT(mismatch.what(),
               ContainsSubstring("all_to_all_v #2 (2 x float32, to rank 2)") &&
                   ContainsSubstring("all_to_all_v #2 (3 x float32, from rank 1)"));
  }
}

}  // namespace
}  // namespace verdict_tests
