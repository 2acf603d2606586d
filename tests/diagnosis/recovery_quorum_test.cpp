#include <catch2/generators/catch_generators.hpp>

#include "analyzer_fixture.hpp"

namespace verdict_tests {
namespace {

// One letter a rank: it asks to recover (r), has exited (x), is frozen (f), has closed (c), or is
// idle.
struct recovery_fixture : analyzer_fixture {
  explicit recovery_fixture(std::string_view states, int excluded = 0)
      : analyzer_fixture{static_cast<int>(states.size())} {
    pass();
    int rank = 0;
    for (const char state : states) {
      test_rank& one = (*this)[rank++];
      one.process.exited = state == 'x';
      one.frozen = state == 'f';
      if (state == 'c') one.leaves();
      if (state != 'r') continue;
      one.hangs_in(all_reduce()).observes();
      one.asks_to_recover(excluded);
    }
  }

  ranks survivors() { return analyzer().plan() ? analyzer().plan()->survivors : ranks{}; }
};

TEST_CASE("recovery needs a majority of the ranks not known to have exited") {
  const auto [states, survivors] = GENERATE(table<std::string, ranks>({
      {"xrrr", {1, 2, 3}},
      {"xxxr", {3}},
      {"ccrx", {2}},
      {"rrrf", {0, 1, 2}},
      {"rrff", {0, 1}},  // An exact half, with the lowest.
      {"ffrr", {}},
      {"xrf", {1}},
      {"xfr", {}},
      {"rfff", {}},
  }));
  INFO(states);
  recovery_fixture job{states};
  job.pass(2s);
  CHECK(job.survivors() == survivors);
  const auto known = job[static_cast<int>(states.find('r'))].reporter.decisions();
  CHECK((known.plan != nullptr) == !survivors.empty());
  CHECK((known.refusal != nullptr) == survivors.empty());
}

TEST_CASE("recovery waits for a healthy rank, and for a short while for a suspect") {
  SECTION("healthy") {
    recovery_fixture job{"xrr-"};
    job.pass(30s);
    CHECK(job.survivors().empty());
    job[3].asks_to_recover();
    job.pass();
    CHECK(job.survivors() == ranks{1, 2, 3});
  }
  SECTION("suspect") {
    recovery_fixture job{"rr-"};
    job.pass(4s);
    CHECK(job.survivors().empty());
    job.pass(2s);
    CHECK(job.survivors() == ranks{0, 1});
    CHECK(job.analyzer().plan()->excluded == 1);
    CHECK(job[2].reporter.decisions().plan != nullptr);
  }
}

TEST_CASE("ranks that an unfinished recovery left out still count") {
  recovery_fixture job{"rrx", 2};
  job.pass(2s);
  CHECK(job.survivors().empty());
  CHECK(job[0].reporter.decisions().refusal != nullptr);
}

TEST_CASE("a plan outlives its analyzer, so a rank that resumes cannot make another") {
  recovery_fixture job{"frr"};
  job.pass(2s);
  job[1].process.exited = true;
  job.replace_analyzer();
  job[0].asks_to_recover();
  job.pass();
  CHECK(job.survivors() == ranks{1, 2});
}

}  // namespace
}  // namespace verdict_tests
