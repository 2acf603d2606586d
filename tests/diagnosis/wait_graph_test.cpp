#include <catch2/generators/catch_generators.hpp>

#include "analyzer_fixture.hpp"

namespace verdict_tests {
namespace {

constexpr auto timeout = detail::fault_kind::timeout;
constexpr auto peer_lost = detail::fault_kind::peer_lost;

TEST_CASE("a rank that never made the call is named with its last one") {
  mock_trial trial{4};
  trial.all(call_of(nc::call_kind::broadcast, 1, 0));
  trial.all_hang_in(all_reduce(1), {0});
  trial.pass(5s);
  CHECK(trial.accusation().empty());
  trial[2].complains({timeout, "it timed out", {}, {}, 0, "Some advice."});
  trial.pass();
  CHECK_THAT(
      trial.verdict(timeout, {0}).message,
      Catch::Matchers::StartsWith(
          "all_reduce #2 (1 x float32, sum) at train.cpp:637 timed out after 30 s on ranks "
          "1-3. Rank 0 (node0, pid 4700, GPU 0000:1c:00.0) never called it. It is alive; its "
          "last call was broadcast #1 (1 x float32, root 0) at train.cpp:637, ") &&
          Catch::Matchers::EndsWith(" ago. Some advice."));
}

TEST_CASE("a frozen rank ends nothing before the deadline, and is then marked unresponsive") {
  mock_trial trial{4};
  const bool made_the_call = GENERATE(false, true);
  trial.all_hang_in(all_reduce(), made_the_call ? ranks{} : ranks{1});
  trial.pass();
  trial[1].frozen = true;
  trial.pass(29s);
  CHECK(trial.accusation().empty());
  trial[3].complains();
  trial.pass(200ms);
  CHECK_THAT(trial.verdict(timeout, {1}).message,
             ContainsSubstring("on ranks 0, 2-3. Rank 1 (node0, pid 4701, GPU 0000:1c:00.0) is "
                               "unresponsive") &&
                 ContainsSubstring("silent for 29.1 s"));
}

TEST_CASE("a rank that is merely slow to answer is not accused") {
  mock_trial trial{4};
  const ranks absent = GENERATE(ranks{}, ranks{0});
  trial.all_hang_in(all_reduce(), absent);
  trial.pass();
  trial[1].frozen = true;
  trial[2].complains();
  trial.pass(200ms);
  trial.verdict(timeout, absent);
}

TEST_CASE("a frozen bystander is not accused of a transfer between two others") {
  mock_trial trial{3};
  trial[0].hangs_in(recv_from(1));
  trial.pass();
  trial[2].frozen = true;
  trial.pass(5s);
  trial[0].complains();
  trial.pass(200ms);
  CHECK_THAT(trial.verdict(timeout, {1}).message,
             ContainsSubstring("never called the matching send"));
}

TEST_CASE("a call that every rank made points at the transport") {
  mock_trial trial{4};
  trial.all_hang_in(all_reduce());
  trial[1].complains();
  trial.pass();
  CHECK_THAT(trial.verdict(timeout, {}).message,
             ContainsSubstring("on ranks 0-3. Every rank made the call") &&
                 ContainsSubstring("transport or the hardware"));
}

TEST_CASE("a rank is not accused of calls that others enqueued behind the one that hangs") {
  mock_trial trial{3};
  const auto exchange_halos = [&](int rank) {
    trial[rank].hangs_in(send_to((rank + 1) % 3)).grouped_with(recv_from((rank + 2) % 3));
  };
  SECTION("collectives") {
    trial.all_hang_in(all_reduce());
    trial.all(all_reduce(), {0});
    trial[1].calls(send_to(2));
  }
  SECTION("transfers") {
    for (const int rank : {0, 1, 2, 1, 2, 2}) exchange_halos(rank);
    trial[2].calls(all_reduce());
  }
  trial[GENERATE(0, 1, 2)].complains();
  trial.pass();
  CHECK_THAT(trial.verdict(timeout, {}).message, ContainsSubstring("transport or the hardware"));
}

TEST_CASE("a matching call that is enqueued behind another wait is followed to its cause") {
  mock_trial trial{4};
  trial[1].hangs_in(recv_from(0)).calls(send_to(2));
  trial[2].hangs_in(recv_from(1)).calls(send_to(3));
  trial[3].hangs_in(recv_from(2));
  trial.all(all_reduce(), {0});
  trial[GENERATE(1, 2, 3)].complains();
  trial.pass();
  trial.verdict(timeout, {0});
}

TEST_CASE("ranks that each send before they receive are waiting for each other") {
  mock_trial trial{2};
  trial[0].hangs_in(send_to(1)).calls(recv_from(1));
  trial[1].hangs_in(send_to(0)).calls(recv_from(0));
  trial[0].complains();
  trial.pass();
  CHECK_THAT(trial.verdict(timeout, {}).message, ContainsSubstring("waiting for each other"));
}

TEST_CASE("a failure from elsewhere calls no rank lost whose will may be on its way") {
  mock_trial trial{3};
  trial.all(all_reduce());
  trial.pass();
  trial.settling = GENERATE(true, false);
  trial[2].who.gone = true;
  const detail::fault news{detail::fault_kind::peer_lost, "Another communicator timed out."};
  trial[0].own.amend([&](detail::stance& s) { s.failure = std::make_shared<detail::fault>(news); });
  trial.pass();
  REQUIRE(trial.judge().verdict() != nullptr);
  CHECK(trial.judge().verdict()->suspects == (trial.settling ? ranks{} : ranks{2}));
}

TEST_CASE("a pipeline behind a transfer that both ends made accuses nobody") {
  mock_trial trial{3};
  trial[0].hangs_in(send_to(1));
  trial[1].hangs_in(recv_from(0)).calls(send_to(2));
  trial[2].hangs_in(recv_from(1));
  trial[GENERATE(0, 1, 2)].complains();
  trial.pass();
  trial.verdict(timeout, {});
}

TEST_CASE("later calls count where a rank cannot see which of its calls have finished") {
  mock_trial trial{3};
  trial.all_hang_in(all_reduce(), {0});
  trial[0].calls(all_reduce());
  trial.all(all_reduce(), {0});
  trial[1].member->lose_sight_of_gpu();
  trial[1].complains();
  trial.pass();
  trial.verdict(timeout, {0});
}

TEST_CASE("a chain of waits is followed to its end, whoever times out first") {
  mock_trial trial{4};
  trial[0].hangs_in(recv_from(1));
  trial[1].hangs_in(recv_from(2));
  trial[2].hangs_in(recv_from(3));
  trial[GENERATE(0, 1, 2)].complains();
  trial.pass();
  trial.verdict(timeout, {3});
}

TEST_CASE("in a deadlock the rank that is not in the collective is at fault") {
  mock_trial trial{4};
  trial.all_hang_in(all_reduce(), {2});
  trial[2].hangs_in(recv_from(0));
  trial[GENERATE(0, 1, 2)].complains();
  trial.pass();
  CHECK_THAT(trial.verdict(timeout, {2}).message, ContainsSubstring("waiting for each other"));
}

TEST_CASE("two ranks that both send first are both named") {
  mock_trial trial{3};
  trial[0].hangs_in(send_to(1));
  trial[1].hangs_in(send_to(0)).complains();
  trial.pass();
  trial.verdict(timeout, {0, 1});
}

TEST_CASE("the unmatched call of a group is found behind its matched first one") {
  mock_trial trial{3};
  trial[0].hangs_in(send_to(1)).grouped_with(recv_from(2)).complains();
  trial[1].calls(recv_from(0));
  trial.pass();
  trial.verdict(timeout, {2});
}

TEST_CASE("a rank that did not launch its graph is named") {
  mock_trial trial{3};
  trial.all(all_reduce());
  trial.all(call_of(nc::call_kind::graph_launch));
  trial.all_hang_in(call_of(nc::call_kind::graph_launch), {1});
  trial[0].complains();
  trial.pass();
  CHECK_THAT(trial.verdict(timeout, {1}).message, ContainsSubstring("never launched it"));
}

TEST_CASE("a rank that may have made the call through the native handle is given the benefit") {
  mock_trial trial{4};
  trial[1].takes_native();
  trial.all_hang_in(all_reduce(), {1, 2});
  trial[0].complains();
  trial.pass();
  CHECK_THAT(trial.verdict(timeout, {2}).message, ContainsSubstring("native handle"));
}

TEST_CASE("the report on half of a large job stays short") {
  mock_trial trial{300};
  ranks absent;
  for (int rank = 0; rank < 300; rank += 2) absent.push_back(rank);
  trial.all_hang_in(all_reduce(), absent);
  trial[1].complains();
  trial.pass();
  CHECK(trial.verdict(timeout, absent).message.size() < 1000);
}

TEST_CASE("a long wait can ask whom it is waiting for, and nothing fails") {
  mock_trial trial{3};
  trial.all_hang_in(all_reduce(), {1});
  trial[2].own.amend([](detail::stance& s) { ++s.query; });
  trial.pass();
  CHECK(trial[2].own.told().view.waiting_for == "rank 1 (node0, pid 4701, GPU 0000:1c:00.0)");
  CHECK(trial.accusation().empty());
}

TEST_CASE("a process that ends without leaving is lost, and outranks NCCL's error") {
  mock_trial trial{3};
  trial.all(all_reduce());
  trial.pass();
  trial[0].who.gone = true;
  trial[1].complains({detail::fault_kind::transport, "remote error"});
  trial.pass();
  CHECK_THAT(trial.verdict(peer_lost, {0}).message,
             ContainsSubstring("Rank 0 (node0, pid 4700, GPU 0000:1c:00.0) is gone") &&
                 ContainsSubstring("all_reduce #1"));
}

TEST_CASE("NCCL's error is put down to a rank only if that rank does not answer") {
  mock_trial trial{3};
  trial.pass();
  const bool dying = GENERATE(false, true);
  trial[2].frozen = dying;
  trial[1].complains({detail::fault_kind::transport, "remote error", {}, {}, ncclRemoteError});
  trial.pass(200ms);
  if (dying) {
    trial.verdict(peer_lost, {2});
  } else {
    CHECK(trial.verdict(detail::fault_kind::transport, {}).code == ncclRemoteError);
  }
}

TEST_CASE("a local failure reaches the others with its cause, and flags wait for all of them") {
  mock_trial trial{3};
  trial[1].own.amend([](detail::stance& s) {
    s.failure = std::make_shared<detail::fault>(detail::fault{detail::fault_kind::cuda, "Xid\n79"});
  });
  trial.pass();
  CHECK_THAT(trial.verdict(peer_lost, {1}).message, ContainsSubstring("failed: Xid 79."));
  for (int rank = 0; rank < 3; ++rank) {
    CHECK_FALSE(trial[0].own.told().release);
    trial[rank].own.amend([](detail::stance& s) { s.ready = true; });
    trial.pass();
  }
  CHECK(trial[0].own.told().release);
}

TEST_CASE("a rank that passes on another communicator's failure is no suspect") {
  mock_trial trial{3};
  const bool one_died = GENERATE(false, true);
  trial[2].who.gone = one_died;
  trial[1].own.amend([](detail::stance& s) {
    s.failure = std::make_shared<detail::fault>(detail::fault{peer_lost, "Rank 5 is gone"});
  });
  trial.pass();
  trial.verdict(peer_lost, one_died ? ranks{2} : ranks{});
}

TEST_CASE("a rank that left behind a partition is not lost once its will arrives") {
  mock_trial trial{3};
  trial.all(all_reduce());
  trial.pass();
  detail::statement will = trial.judge().will_of(2);
  trial[2].frozen = true;
  trial.pass(1s);
  trial.judge().inherit(2, std::move(will), trial[0].who.heard);
  const bool overtook_a_statement = GENERATE(false, true);
  if (overtook_a_statement) trial.judge().hear(2, {}, trial[0].who.heard);
  trial[2].who.gone = true;
  trial.pass(1s);
  CHECK(trial.accusation().empty());
}

TEST_CASE("a new referee adopts the verdict that any rank holds") {
  mock_trial trial{4};
  trial.all_hang_in(all_reduce(), {3});
  trial.pass();
  trial[1].frozen = true;
  trial[2].complains();
  trial.pass(200ms);
  const std::string first = trial.accusation();
  trial[2].who.gone = true;
  trial.replace_referee();
  trial.pass();
  CHECK(trial.verdict(timeout, {3}).message == first);
}

}  // namespace
}  // namespace verdict_tests
