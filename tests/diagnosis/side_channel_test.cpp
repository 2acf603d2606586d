// Real sockets and threads, with fake communicators.

#include <catch2/generators/catch_generators.hpp>
#include <future>
#include <ncclpp/detail/bootstrap/recovery_agreement.hpp>
#include <ncclpp/detail/net/socket_transport.hpp>
#include <support/support.hpp>

#include "analyzer_fixture.hpp"

namespace verdict_tests {
namespace {

struct end_of_channel {
  explicit end_of_channel(std::shared_ptr<detail::peer_channel> own) : channel{std::move(own)} {
    channel->attach(member);
  }

  void calls(const detail::noted_call& call, bool stuck = false) const {
    const detail::noted_call numbered = member->begin(call, stuck);
    channel->note(&numbered, 1, sizeof numbered);
  }

  [[nodiscard]] detail::fault verdict() const {
    REQUIRE(support::eventually([&] { return member->failed(); }, 10s));
    return *member->cause();
  }

  void exits() {
    channel->leave();
    channel.reset();
  }

  std::shared_ptr<fake_member> member = std::make_shared<fake_member>();
  std::shared_ptr<detail::peer_channel> channel;
};

// A rank that is not started is a frozen one: its listener is open and nobody accepts. Dropping its
// roster then kills it.
class socket_job {
 public:
  explicit socket_job(int size, const ranks& frozen = {}) {
    std::vector<detail::roster_entry> entries;
    const detail::digest key = detail::random_digest();
    for (int rank = 0; rank < size; ++rank) {
      rosters_[rank] = {rank, {}, key, {}, detail::listener::local()};
      entries.push_back({"node", 100 + rank, "gpu", rosters_[rank].own_listener.address()});
    }
    for (int rank = 0; rank < size; ++rank) {
      rosters_[rank].entries = detail::roster_table{entries};
      if (!std::count(frozen.begin(), frozen.end(), rank)) resume(rank);
    }
  }

  void resume(int rank) { ends_.emplace(rank, make_side_channel(std::move(rosters_[rank]), {})); }
  void kill_frozen(int rank) { rosters_.erase(rank); }
  end_of_channel& operator[](int rank) { return ends_.at(rank); }

 private:
  std::map<int, detail::job_roster> rosters_;
  std::map<int, end_of_channel> ends_;
};

TEST_CASE("the coordinator's role passes on as ranks finish, and what they did is remembered") {
  socket_job job{8};
  for (int rank = 0; rank < 8; ++rank) job[rank].calls(all_reduce());
  const ranks early = GENERATE(ranks{0, 1, 2, 3, 4, 5}, ranks{7, 1, 2, 0, 6, 3});
  for (const int rank : early) job[rank].exits();
  auto& remaining = job[early.front() == 0 ? 7 : 4];
  CHECK(remaining.channel->waiting_for().empty());
  CHECK(remaining.member->cause().value_or(detail::fault{}).message == "");
  remaining.calls(all_reduce(), true);
  const detail::fault verdict = remaining.verdict();
  CHECK_THAT(verdict.message, ContainsSubstring("left the communicator without calling"));
  CHECK(verdict.suspects.size() == early.size());
}

TEST_CASE("waiting for a silent rank's record delays no communicator that it is not in") {
  socket_job job{4, {2, 3}};
  end_of_channel first{job[0].channel->child(1, 0, 2, {}, {})};
  end_of_channel second{job[1].channel->child(1, 1, 2, {}, {})};
  std::this_thread::sleep_for(1s);  // Both count as silent by then.
  job.kill_frozen(2);
  std::this_thread::sleep_for(300ms);
  first.calls(all_reduce(8));
  second.calls(all_reduce(9));
  first.channel->leave();
  second.channel->leave();
  CHECK(second.member->failed());
}

TEST_CASE("many ranks that finish at once blame nobody") {
  for (int round = 0; round < 3; ++round) {
    socket_job job{24};
    std::vector<std::future<void>> done;
    for (int rank = 0; rank < 24; ++rank) {
      done.push_back(std::async(std::launch::async, [&job, rank] {
        job[rank].calls(all_reduce());
        std::this_thread::sleep_for(rank % 5 * 3ms);
        if (rank != 11) job[rank].exits();
      }));
    }
    done.clear();
    CHECK(job[11].channel->waiting_for().empty());
    CHECK(job[11].member->cause().value_or(detail::fault{}).message == "");
  }
}

TEST_CASE("a verdict is reached with the coordinator and its first standbys frozen") {
  socket_job job{6, {0, 1, 2}};
  for (const int rank : {3, 4, 5}) job[rank].calls(all_reduce(), true);
  const auto start = detail::clock::now();
  job[4].channel->explain(timed_out());
  if (!support::under_sanitizer()) CHECK(detail::elapsed_since(start) < 500ms);
  CHECK(job[3].verdict().suspects == ranks{0, 1, 2});
  CHECK(job[5].verdict().message == job[3].verdict().message);
  job.resume(0);
  CHECK(job[0].verdict().message == job[3].verdict().message);
}

TEST_CASE("a death is noticed while the coordinator is frozen") {
  socket_job job{4, {0, 2}};
  job.kill_frozen(2);
  CHECK(job[1].verdict().suspects == ranks{2});
  CHECK(job[3].verdict().kind == detail::fault_kind::peer_lost);
}

TEST_CASE("a child has its own ranks and verdict, and outlives its parent and coordinator") {
  socket_job job{4};
  std::vector<end_of_channel> odd;
  for (const int rank : {3, 1})
    odd.emplace_back(job[rank].channel->child(7, rank == 3 ? 0 : 1, 2, {}, {}));
  for (int rank = 0; rank < 4; ++rank) job[rank].exits();
  odd[1].calls(all_reduce(), true);
  odd[1].channel->explain(timed_out());
  CHECK_THAT(odd[0].verdict().message,
             ContainsSubstring("Rank 0 (world rank 3, node, pid 103, GPU gpu)"));
  CHECK(odd[1].verdict().suspects == ranks{0});
}

TEST_CASE("a rank that is stuck on another communicator is reported with that call") {
  socket_job job{3};
  std::vector<end_of_channel> pair;
  for (const int rank : {1, 2})
    pair.emplace_back(job[rank].channel->child(7, rank - 1, 2, {}, {"pair"}));
  pair[0].calls(recv_from(1), true);
  for (const int rank : {0, 2}) job[rank].calls(all_reduce(), true);
  job[0].channel->explain(timed_out());
  CHECK_THAT(job[0].verdict().message, ContainsSubstring("it has been waiting in recv #1") &&
                                           ContainsSubstring("in \"pair\""));
}

TEST_CASE("a rank that drops its channel without leaving fails the others") {
  socket_job job{3};
  job[GENERATE(0, 1)].channel.reset();
  CHECK(job[2].verdict().kind == detail::fault_kind::peer_lost);
}

TEST_CASE("a rank that has left knows whether another on its host is still busy") {
  socket_job job{2};
  CHECK(job[1].channel->waiting_for().empty());
  job[0].channel->leave();
  CHECK(job[0].channel->peers_busy());
  job[1].exits();
  CHECK(support::eventually([&] { return !job[0].channel->peers_busy(); }, 5s));
}

TEST_CASE("survivors agree on their new ranks and share an id") {
  socket_job job{4, {0}};
  job.kill_frozen(0);
  std::map<int, detail::recovery_agreement> agreements;
  for (const int rank : {1, 2, 3}) {
    agreements.try_emplace(rank, std::static_pointer_cast<detail::rank_channel>(job[rank].channel),
                           20s, nc::error_context{"recover"});
  }
  for (auto& [rank, agreement] : agreements) {
    agreement.next_attempt();
    CHECK(agreement.rank() == rank - 1);
    CHECK(agreement.previous_ranks() == ranks{1, 2, 3});
    CHECK(agreement.share([] { return "id"; }) == "id");
  }
}

}  // namespace
}  // namespace verdict_tests
