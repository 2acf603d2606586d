#include <catch2/generators/catch_generators.hpp>
#include <random>

#include "analyzer_fixture.hpp"

namespace verdict_tests {
namespace {

constexpr auto mismatch = detail::fault_kind::mismatch;

TEST_CASE("a mismatch names the first call that differs, both sides and the minority") {
  mock_trial trial{4};
  trial.all(all_reduce());
  trial.all(all_reduce(1024), {2});
  trial[2].calls(all_reduce(1000));
  trial.all(all_reduce());
  trial.pass();
  CHECK(trial.verdict(mismatch, {2}).message ==
        "Ranks disagree on the count of collective #2. Rank 2 (node0, pid 4702, GPU 0000:1c:00.0) "
        "called all_reduce #2 (1000 x float32, sum) at train.cpp:637. Ranks 0-1, 3 called "
        "all_reduce #2 (1024 x float32, sum) at train.cpp:637.");
}

TEST_CASE("each argument that must agree is named") {
  const detail::noted_call right = call_of(nc::call_kind::reduce, 8, 0);
  detail::noted_call wrong = right;
  const std::string what = GENERATE("type", "reduction", "root", "operation");
  if (what == "type") wrong.type = nc::datatype::int32;
  if (what == "reduction") wrong.reduction = nc::reduction_kind::max;
  if (what == "root") wrong.peer = 1;
  if (what == "operation") wrong.kind = nc::call_kind::broadcast;
  mock_trial trial{3};
  trial[0].calls(wrong);
  trial.all(right, {0});
  trial.pass();
  CHECK_THAT(trial.verdict(mismatch, {0}).message, ContainsSubstring("disagree on the " + what));
}

TEST_CASE("in a tie both sides are suspects") {
  mock_trial trial{4};
  trial.all(all_reduce(1), {0, 1});
  trial.all(all_reduce(2), {2, 3});
  trial.pass();
  trial.verdict(mismatch, {0, 1, 2, 3});
}

TEST_CASE("a vote waits a little for the ranks that can break a tie") {
  mock_trial trial{4};
  trial[0].calls(all_reduce(1));
  trial[1].calls(all_reduce(2));
  trial.pass(300ms);
  CHECK(trial.accusation().empty());
  SECTION("they come") {
    trial.all(all_reduce(2), {0, 1});
    trial.pass();
    trial.verdict(mismatch, {0});
  }
  SECTION("they do not") {
    trial.pass(150ms);
    trial.verdict(mismatch, {0, 1});
  }
}

TEST_CASE("of two ranks that go wrong the earlier is reported") {
  const int earlier = GENERATE(1, 4);
  mock_trial trial{5};
  for (int call = 1; call <= 20; ++call) {
    for (int rank = 0; rank < 5; ++rank) {
      const bool wrong = (call == 5 && rank == earlier) || (call == 10 && rank == 2);
      trial[rank].calls(all_reduce(wrong ? 1 : 2));
    }
  }
  trial.pass();
  CHECK_THAT(trial.verdict(mismatch, {earlier}).message, ContainsSubstring("collective #5."));
}

TEST_CASE("ranks that are thousands of calls apart are compared call by call") {
  mock_trial trial{3};
  const auto run = [&](int rank, std::size_t first, std::size_t last) {
    for (std::size_t i = first; i <= last; ++i) trial[rank].calls(all_reduce(i));
  };
  run(0, 1, 15'000);
  run(1, 1, 9000);
  run(2, 1, 2999);
  trial.pass(1s);
  CHECK(trial.accusation().empty());
  CHECK(trial.questions == 1);
  trial[2].hangs_in(all_reduce(7));
  trial.pass();
  CHECK_THAT(trial.verdict(mismatch, {2}).message,
             ContainsSubstring("#3000 (7 x") && ContainsSubstring("#3000 (3000 x"));
}

TEST_CASE("a difference that has left the ring is narrowed to a range") {
  mock_trial trial{3};
  for (int call = 1; call <= 20'000; ++call) {
    for (int rank = 0; rank < 3; ++rank) trial[rank].calls(all_reduce(call == 200 && rank == 1));
  }
  trial.pass();
  CHECK_THAT(trial.verdict(mismatch, {1}).message,
             ContainsSubstring("one of collectives #193 to #256"));
}

TEST_CASE("a frozen rank that is ahead does not keep the others from being compared") {
  mock_trial trial{4};
  for (int i = 0; i < 9; ++i) trial[0].calls(all_reduce());
  trial.pass();
  trial[0].frozen = true;
  trial.all(all_reduce(), {0, 1});
  trial.all(all_reduce(), {0, 1});
  trial[1].calls(all_reduce(1));
  trial.pass(700ms);
  trial.verdict(mismatch, {1});
}

TEST_CASE("sends and receives are compared per ordered pair") {
  mock_trial trial{3};
  trial[0].calls(send_to(1, 5)).calls(send_to(2, 6)).calls(recv_from(1, 7)).calls(send_to(1, 1));
  trial[1].calls(send_to(0, 7)).calls(recv_from(0, 5));
  trial[2].calls(recv_from(0, 6));
  trial.pass(1s);
  CHECK(trial.accusation().empty());
  trial[1].calls(recv_from(0, 2));
  trial.pass();
  CHECK_THAT(trial.verdict(mismatch, {0, 1}).message,
             ContainsSubstring("the count of transfer 2 from rank 0 to rank 1") &&
                 ContainsSubstring("send #4 (1 x float32, to rank 1)") &&
                 ContainsSubstring("recv #3 (2 x float32, from rank 0)"));
}

TEST_CASE("a wrong share of an uneven collective is named by that collective") {
  mock_trial trial{2};
  for (const int rank : {0, 1}) {
    detail::noted_call part = rank == 0 ? send_to(1, 3) : recv_from(0, 4);
    part.part = true;
    trial[rank].calls(call_of(nc::call_kind::all_to_all_v, rank == 0 ? 10 : 20)).calls(part);
  }
  trial.pass();
  CHECK_THAT(trial.verdict(mismatch, {0, 1}).message,
             ContainsSubstring("all_to_all_v #1 (3 x float32, to rank 1) at train.cpp:637"));
}

TEST_CASE("with checks off or a native handle taken, a difference is only evidence") {
  const bool native = GENERATE(false, true);
  mock_trial trial{3, native ? std::nullopt : std::optional{nc::call_check::off}};
  if (native) trial[2].takes_native();
  trial.all_hang_in(all_reduce(1), {1});
  trial[1].hangs_in(all_reduce(2));
  trial.pass(2s);
  CHECK(trial.accusation().empty());
  trial[0].complains();
  trial.pass();
  CHECK_THAT(trial.verdict(detail::fault_kind::timeout, native ? ranks{} : ranks{1}).message,
             ContainsSubstring("This may be why: Ranks disagree on the count"));
}

TEST_CASE("a rank that leaves is no fault until a call goes beyond its counts") {
  mock_trial trial{3};
  const bool pair = GENERATE(false, true);
  const bool failover = GENERATE(false, true);
  trial[0].calls(all_reduce()).calls(recv_from(1)).leaves();
  trial.pass();
  CHECK(trial[0].own.told().farewell);
  trial[0].who.gone = true;
  if (failover) trial.replace_referee();
  trial.all(all_reduce(), {0});
  trial[1].calls(send_to(0)).calls(send_to(2));
  trial.pass(2s);
  CHECK(trial.accusation().empty());
  trial[1].hangs_in(pair ? send_to(0) : all_reduce());
  trial.pass();
  CHECK_THAT(
      trial.verdict(detail::fault_kind::peer_lost, {0}).message,
      ContainsSubstring(pair ? "without matching send #3" : "without calling all_reduce #2"));
}

TEST_CASE("a call beyond the counts of a leaver that took the native handle is no fault") {
  mock_trial trial{2};
  trial[0].takes_native();
  trial[0].leaves();
  trial[1].calls(all_reduce()).leaves();
  trial.pass(1s);
  CHECK(trial.accusation().empty());
}

TEST_CASE("the later rank to leave learns of a mismatch before its farewell") {
  mock_trial trial{2};
  trial[0].calls(all_reduce(1)).calls(send_to(1)).leaves();
  trial.pass();
  trial[0].who.gone = true;
  if (GENERATE(false, true)) trial.replace_referee();
  const bool differs = GENERATE(false, true);
  trial[1].calls(all_reduce(differs ? 2 : 1));
  if (differs) trial[1].calls(recv_from(0));
  trial[1].leaves();
  trial.pass();
  REQUIRE(trial[1].member->failed());
  CHECK_THAT(trial.verdict(mismatch, differs ? ranks{0, 1} : ranks{1}).message,
             ContainsSubstring(differs ? "all_reduce #1 (1 x" : "without matching send #1"));
}

TEST_CASE("strict confirms a collective only once every rank has made the same one") {
  mock_trial trial{{nc::call_check::strict, nc::call_check::strict, nc::call_check::off}};
  trial[0].calls(all_reduce()).confirms();
  trial[1].calls(all_reduce()).confirms();
  trial.pass(1s);
  CHECK_FALSE(trial[0].confirmed());
  const bool same = GENERATE(false, true);
  trial[2].calls(all_reduce(same ? 8 : 9));
  trial.pass();
  CHECK(trial[0].confirmed() == same);
  CHECK(trial[1].confirmed() == same);
  if (!same) trial.verdict(mismatch, {2});
}

TEST_CASE("strict compares a whole group, and does not wait for a rank that groups otherwise") {
  mock_trial trial{2, nc::call_check::strict};
  const auto group = [&](int rank, const std::vector<detail::noted_call>& calls) {
    trial[rank].own.calls().note(calls.data(), calls.size(), sizeof calls[0]);
    trial[rank].confirms();
    trial.pass();
  };
  group(0, {all_reduce(1), all_reduce(2)});
  const bool apart = GENERATE(false, true);
  group(1, apart ? std::vector{all_reduce(1)} : std::vector{all_reduce(1), all_reduce(3)});
  CHECK(trial[0].confirmed() == apart);
  CHECK(trial[1].confirmed() == apart);
}

TEST_CASE("strict lets the first end of a transfer go, and stops a second that differs") {
  mock_trial trial{2, nc::call_check::strict};
  for (const int rank : {0, 1}) trial[rank].calls(send_to(1 - rank)).confirms();
  trial.pass();
  CHECK((trial[0].confirmed() && trial[1].confirmed()));
  trial[1].calls(recv_from(0, 9)).confirms();
  trial.pass();
  CHECK_FALSE(trial[1].confirmed());
  trial.verdict(mismatch, {0, 1});
}

TEST_CASE("correct ranks are never accused, however they are interleaved") {
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 random{seed};
    const auto below = [&](int limit) { return static_cast<int>(random() % unsigned(limit)); };
    constexpr int size = 5;
    std::map<int, std::deque<detail::noted_call>> program;
    for (int i = 0; i < 400; ++i) {
      const int from = below(size);
      const int to = below(size);
      const std::size_t count = random() % 3;
      for (int rank = 0; rank < size; ++rank) {
        if (from == to) program[rank].push_back(all_reduce(count));
        if (from != to && rank == from) program[rank].push_back(send_to(to, count));
        if (from != to && rank == to) program[rank].push_back(recv_from(from, count));
      }
    }
    mock_trial trial{size};
    for (int gone = 0; gone < size;) {
      const int rank = below(size);
      auto& party = trial[rank];
      if (party.who.gone) continue;
      party.frozen = below(4) == 0;
      for (int burst = below(40); !party.frozen && burst > 0 && !program[rank].empty(); --burst) {
        party.calls(program[rank].front());
        program[rank].pop_front();
      }
      if (program[rank].empty()) party.leaves();
      trial.pass(below(5) == 0 ? 600ms : 10ms);
      if (party.own.told().farewell) gone += party.who.gone = true;
      if (below(10) == 0) trial.replace_referee();
      INFO("seed " << seed);
      REQUIRE(trial.accusation().empty());
    }
  }
}

}  // namespace
}  // namespace verdict_tests
