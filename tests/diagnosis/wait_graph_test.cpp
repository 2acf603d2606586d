#include <catch2/generators/catch_generators.hpp>

#include "analyzer_fixture.hpp"

namespace verdict_tests {
namespace {

constexpr auto timeout = detail::fault_kind::timeout;
constexpr auto peer_lost = detail::fault_kind::peer_lost;

TEST_CASE("a rank that never made the call is named with its last one") {
  analyzer_fixture job{4};
  job.all(call_of(nc::call_kind::broadcast, 1, 0));
  job.all_hang_in(all_reduce(1), {0});
  job.pass(5s);
  CHECK(job.verdict_text().empty());
  job[2].observes({timeout, "it timed out", {}, {}, 0, "Some advice."});
  job.pass();
  CHECK_THAT(job.verdict(timeout, {0}).message,
             Catch::Matchers::StartsWith(
                 "all_reduce #2 (1 x float32, sum) at train.cpp:637 timed out after 30 s on ranks "
                 "1-3. Rank 0 (node0, pid 4700, GPU 0000:1c:00.0) never called it. It is alive, "
                 "and in no call; its "
                 "last call was broadcast #1 (1 x float32, root 0) at train.cpp:637, ") &&
                 Catch::Matchers::EndsWith(" ago. Some advice."));
}

TEST_CASE("a frozen rank ends nothing before the deadline, and is then marked unresponsive") {
  analyzer_fixture job{4};
  const bool made_the_call = GENERATE(false, true);
  job.all_hang_in(all_reduce(), made_the_call ? ranks{} : ranks{1});
  job.pass();
  job[1].frozen = true;
  job.pass(29s);
  CHECK(job.verdict_text().empty());
  job[3].observes();
  job.pass(200ms);
  CHECK_THAT(job.verdict(timeout, {1}).message,
             ContainsSubstring("on ranks 0, 2-3. Rank 1 (node0, pid 4701, GPU 0000:1c:00.0) is "
                               "unresponsive") &&
                 ContainsSubstring("silent for 29.1 s"));
}

TEST_CASE("a rank that is merely slow to answer is not blamed") {
  analyzer_fixture job{4};
  const ranks absent = GENERATE(ranks{}, ranks{0});
  job.all_hang_in(all_reduce(), absent);
  job.pass();
  job[1].frozen = true;
  job[2].observes();
  job.pass(200ms);
  job.verdict(timeout, absent);
}

TEST_CASE("an uninvolved frozen rank is not blamed for a transfer between two others") {
  analyzer_fixture job{3};
  job[0].hangs_in(recv_from(1));
  job.pass();
  job[2].frozen = true;
  job.pass(5s);
  job[0].observes();
  job.pass(200ms);
  CHECK_THAT(job.verdict(timeout, {1}).message,
             ContainsSubstring("never called the matching send"));
}

TEST_CASE("a call that every rank made points at the transport") {
  analyzer_fixture job{4};
  job.all_hang_in(all_reduce());
  job[1].observes();
  job.pass();
  CHECK_THAT(job.verdict(timeout, {}).message,
             ContainsSubstring("on ranks 0-3. Every rank made the call") &&
                 ContainsSubstring("transport or the hardware"));
}

TEST_CASE("a rank is not blamed for calls that others enqueued behind the one that hangs") {
  analyzer_fixture job{3};
  const auto exchange_halos = [&](int rank) {
    job[rank].hangs_in(send_to((rank + 1) % 3)).grouped_with(recv_from((rank + 2) % 3));
  };
  SECTION("collectives") {
    job.all_hang_in(all_reduce());
    job.all(all_reduce(), {0});
    job[1].calls(send_to(2));
  }
  SECTION("transfers") {
    for (const int rank : {0, 1, 2, 1, 2, 2}) exchange_halos(rank);
    job[2].calls(all_reduce());
  }
  job[GENERATE(0, 1, 2)].observes();
  job.pass();
  CHECK_THAT(job.verdict(timeout, {}).message, ContainsSubstring("transport or the hardware"));
}

TEST_CASE("a matching call that is enqueued behind another wait is followed to its cause") {
  analyzer_fixture job{4};
  job[1].hangs_in(recv_from(0)).calls(send_to(2));
  job[2].hangs_in(recv_from(1)).calls(send_to(3));
  job[3].hangs_in(recv_from(2));
  job.all(all_reduce(), {0});
  job[GENERATE(1, 2, 3)].observes();
  job.pass();
  job.verdict(timeout, {0});
}

TEST_CASE("ranks that each send before they receive are waiting for each other") {
  analyzer_fixture job{2};
  job[0].hangs_in(send_to(1)).calls(recv_from(1));
  job[1].hangs_in(send_to(0)).calls(recv_from(0));
  job[0].observes();
  job.pass();
  CHECK_THAT(job.verdict(timeout, {}).message, ContainsSubstring("waiting for each other"));
}

TEST_CASE("a failure from elsewhere calls no rank lost whose final report may be on its way") {
  analyzer_fixture job{3};
  job.all(all_reduce());
  job.pass();
  job.catching_up = GENERATE(true, false);
  job[2].process.exited = true;
  const detail::fault news{detail::fault_kind::peer_lost, "Another communicator timed out."};
  job[0].reporter.update(
      [&](detail::reported_state& s) { s.failure = std::make_shared<detail::fault>(news); });
  job.pass();
  REQUIRE(job.analyzer().verdict() != nullptr);
  CHECK(job.analyzer().verdict()->suspects == (job.catching_up ? ranks{} : ranks{2}));
}

TEST_CASE("a pipeline behind a transfer that both ends made blames nobody") {
  analyzer_fixture job{3};
  job[0].hangs_in(send_to(1));
  job[1].hangs_in(recv_from(0)).calls(send_to(2));
  job[2].hangs_in(recv_from(1));
  job[GENERATE(0, 1, 2)].observes();
  job.pass();
  job.verdict(timeout, {});
}

TEST_CASE("later calls count where a rank cannot see which of its calls have finished") {
  analyzer_fixture job{3};
  job.all_hang_in(all_reduce(), {0});
  job[0].calls(all_reduce());
  job.all(all_reduce(), {0});
  job[1].member->lose_sight_of_gpu();
  job[1].observes();
  job.pass();
  job.verdict(timeout, {0});
}

TEST_CASE("a chain of waits is followed to its end, whoever times out first") {
  analyzer_fixture job{4};
  job[0].hangs_in(recv_from(1));
  job[1].hangs_in(recv_from(2));
  job[2].hangs_in(recv_from(3));
  job[GENERATE(0, 1, 2)].observes();
  job.pass();
  job.verdict(timeout, {3});
}

TEST_CASE("in a deadlock the rank that is not in the collective is at fault") {
  analyzer_fixture job{4};
  job.all_hang_in(all_reduce(), {2});
  job[2].hangs_in(recv_from(0));
  job[GENERATE(0, 1, 2)].observes();
  job.pass();
  CHECK_THAT(job.verdict(timeout, {2}).message, ContainsSubstring("waiting for each other"));
}

TEST_CASE("two ranks that both send first are both named") {
  analyzer_fixture job{3};
  job[0].hangs_in(send_to(1));
  job[1].hangs_in(send_to(0)).observes();
  job.pass();
  job.verdict(timeout, {0, 1});
}

TEST_CASE("the unmatched call of a group is found behind its matched first one") {
  analyzer_fixture job{3};
  job[0].hangs_in(send_to(1)).grouped_with(recv_from(2)).observes();
  job[1].calls(recv_from(0));
  job.pass();
  job.verdict(timeout, {2});
}

TEST_CASE("a rank that did not launch its graph is named") {
  analyzer_fixture job{3};
  job.all(all_reduce());
  job.all(call_of(nc::call_kind::graph_launch));
  job.all_hang_in(call_of(nc::call_kind::graph_launch), {1});
  job[0].observes();
  job.pass();
  CHECK_THAT(job.verdict(timeout, {1}).message, ContainsSubstring("never launched it"));
}

TEST_CASE("a rank that may have made the call through the native handle is not blamed for it") {
  analyzer_fixture job{4};
  job[1].takes_native();
  job.all_hang_in(all_reduce(), {1, 2});
  job[0].observes();
  job.pass();
  CHECK_THAT(job.verdict(timeout, {2}).message, ContainsSubstring("native handle"));
}

TEST_CASE("the report on half of a large job stays short") {
  analyzer_fixture job{300};
  ranks absent;
  for (int rank = 0; rank < 300; rank += 2) absent.push_back(rank);
  job.all_hang_in(all_reduce(), absent);
  job[1].observes();
  job.pass();
  CHECK(job.verdict(timeout, absent).message.size() < 1000);
}

TEST_CASE("a long wait can ask whom it is waiting for, and nothing fails") {
  analyzer_fixture job{3};
  job.all_hang_in(all_reduce(), {1});
  job[2].reporter.update([](detail::reported_state& s) { ++s.query; });
  job.pass();
  CHECK(job[2].reporter.decisions().result.waiting_for ==
        "rank 1 (node0, pid 4701, GPU 0000:1c:00.0)");
  CHECK(job.verdict_text().empty());
}

TEST_CASE("a process that ends without leaving is lost, and takes priority over NCCL's error") {
  analyzer_fixture job{3};
  job.all(all_reduce());
  job.pass();
  job[0].process.exited = true;
  job[1].observes({detail::fault_kind::transport, "remote error"});
  job.pass();
  CHECK_THAT(job.verdict(peer_lost, {0}).message,
             ContainsSubstring("Rank 0 (node0, pid 4700, GPU 0000:1c:00.0) is gone") &&
                 ContainsSubstring("all_reduce #1"));
}

TEST_CASE("NCCL's error is put down to a rank only if that rank does not answer") {
  analyzer_fixture job{3};
  job.pass();
  const bool dying = GENERATE(false, true);
  job[2].frozen = dying;
  job[1].observes({detail::fault_kind::transport, "remote error", {}, {}, ncclRemoteError});
  job.pass(200ms);
  if (dying) {
    job.verdict(peer_lost, {2});
  } else {
    CHECK(job.verdict(detail::fault_kind::transport, {}).code == ncclRemoteError);
  }
}

TEST_CASE("a local failure reaches the others with its cause, and flags wait for all of them") {
  analyzer_fixture job{3};
  job[1].reporter.update([](detail::reported_state& s) {
    s.failure = std::make_shared<detail::fault>(detail::fault{detail::fault_kind::cuda, "Xid\n79"});
  });
  job.pass();
  CHECK_THAT(job.verdict(peer_lost, {1}).message, ContainsSubstring("failed: Xid 79."));
  for (int rank = 0; rank < 3; ++rank) {
    CHECK_FALSE(job[0].reporter.decisions().may_abort);
    job[rank].reporter.update([](detail::reported_state& s) { s.ready_to_abort = true; });
    job.pass();
  }
  CHECK(job[0].reporter.decisions().may_abort);
}

TEST_CASE("a rank that passes on another communicator's failure is no suspect") {
  analyzer_fixture job{3};
  const bool one_died = GENERATE(false, true);
  job[2].process.exited = one_died;
  job[1].reporter.update([](detail::reported_state& s) {
    s.failure = std::make_shared<detail::fault>(detail::fault{peer_lost, "Rank 5 is gone"});
  });
  job.pass();
  job.verdict(peer_lost, one_died ? ranks{2} : ranks{});
}

TEST_CASE("a rank that left behind a partition is not lost once its final report arrives") {
  analyzer_fixture job{3};
  job.all(all_reduce());
  job.pass();
  detail::rank_report final_report = job.analyzer().final_report(2);
  job[2].frozen = true;
  job.pass(1s);
  job.analyzer().restore(2, std::move(final_report), job[0].process.last_heard);
  const bool overtook_a_report = GENERATE(false, true);
  if (overtook_a_report) job.analyzer().receive(2, {}, job[0].process.last_heard);
  job[2].process.exited = true;
  job.pass(1s);
  CHECK(job.verdict_text().empty());
}

TEST_CASE("a commit is granted to all ranks or to none, whenever one of them dies") {
  analyzer_fixture job{3};
  const bool all_prepared = GENERATE(false, true);
  for (int rank = 0; rank < (all_prepared ? 3 : 2); ++rank) {
    job[rank].reporter.update([](detail::reported_state& s) { s.prepared = 7; });
  }
  job[1].frozen = true;
  job.analyzer().receive(1, job[1].reporter.make_report(job[1].cursor), {});
  job.pass();
  job[2].process.exited = true;
  job[1].frozen = false;
  job.pass(200ms);
  job.verdict(peer_lost, {2});
  for (const int rank : {0, 1})
    CHECK(job[rank].reporter.decisions().committed == (all_prepared ? 7 : 0));
}

TEST_CASE("a timeout whose call has finished meanwhile still gets a verdict") {
  analyzer_fixture job{3};
  job[0].calls(send_to(1)).observes();
  job[1].hangs_in(all_reduce());
  job.pass();
  CHECK_FALSE(job.verdict_text().empty());
}

TEST_CASE("a new analyzer adopts the verdict that any rank holds") {
  analyzer_fixture job{4};
  job.all_hang_in(all_reduce(), {3});
  job.pass();
  job[1].frozen = true;
  job[2].observes();
  job.pass(200ms);
  const std::string first = job.verdict_text();
  job[2].process.exited = true;
  job.replace_analyzer();
  job.pass();
  CHECK(job.verdict(timeout, {3}).message == first);
}

}  // namespace
}  // namespace verdict_tests
