#include <catch2/generators/catch_generators.hpp>

#include "analyzer_fixture.hpp"

namespace verdict_tests {
namespace {

// One letter a rank: it bids, has exited, is frozen, has closed, or is alive and does nothing.
struct recovery_trial : mock_trial {
  explicit recovery_trial(std::string_view fates, int outsiders = 0)
      : mock_trial{static_cast<int>(fates.size())} {
    pass();
    int rank = 0;
    for (const char fate : fates) {
      party& one = (*this)[rank++];
      one.who.gone = fate == 'x';
      one.frozen = fate == 'f';
      if (fate == 'c') one.leaves();
      if (fate != 'b') continue;
      one.hangs_in(all_reduce()).complains();
      one.bids(outsiders);
    }
  }

  ranks survivors() { return judge().plan() ? judge().plan()->survivors : ranks{}; }
};

TEST_CASE("recovery needs a majority of the ranks not known to have exited") {
  const auto [fates, survivors] = GENERATE(table<std::string, ranks>({
      {"xbbb", {1, 2, 3}},
      {"xxxb", {3}},
      {"ccbx", {2}},
      {"bbbf", {0, 1, 2}},
      {"bbff", {0, 1}},  // An exact half, with the lowest.
      {"ffbb", {}},
      {"xbf", {1}},
      {"xfb", {}},
      {"bfff", {}},
  }));
  INFO(fates);
  recovery_trial trial{fates};
  trial.pass(2s);
  CHECK(trial.survivors() == survivors);
  const auto told = trial[static_cast<int>(fates.find('b'))].own.told();
  CHECK((told.plan != nullptr) == !survivors.empty());
  CHECK((told.refusal != nullptr) == survivors.empty());
}

TEST_CASE("recovery waits for a healthy rank, and for a short while for a suspect") {
  SECTION("healthy") {
    recovery_trial trial{"xbb-"};
    trial.pass(30s);
    CHECK(trial.survivors().empty());
    trial[3].bids();
    trial.pass();
    CHECK(trial.survivors() == ranks{1, 2, 3});
  }
  SECTION("suspect") {
    recovery_trial trial{"bb-"};
    trial.pass(4s);
    CHECK(trial.survivors().empty());
    trial.pass(2s);
    CHECK(trial.survivors() == ranks{0, 1});
    CHECK(trial.judge().plan()->outsiders == 1);
    CHECK(trial[2].own.told().plan != nullptr);
  }
}

TEST_CASE("ranks that an unfinished recovery left out keep their vote") {
  recovery_trial trial{"bbx", 2};
  trial.pass(2s);
  CHECK(trial.survivors().empty());
  CHECK(trial[0].own.told().refusal != nullptr);
}

TEST_CASE("a plan outlives its referee, so a rank that thaws cannot make another") {
  recovery_trial trial{"fbb"};
  trial.pass(2s);
  trial[1].who.gone = true;
  trial.replace_referee();
  trial[0].bids();
  trial.pass();
  CHECK(trial.survivors() == ranks{1, 2});
}

}  // namespace
}  // namespace verdict_tests
