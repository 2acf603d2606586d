#include "sockets.hpp"
#include "variables.hpp"

#include <ncclpp/detail/bootstrap/rendezvous.hpp>
#include <ncclpp/job/job.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <future>
#include <numeric>
#include <support/environment.hpp>

namespace nc = ncclpp;
namespace nd = ncclpp::detail;
using namespace std::chrono_literals;

namespace {

// How one rank's rendezvous ended.
struct meeting {
  nd::roster roster;
  std::string failure;
  std::vector<int> suspects;
};

// A rank, played by a thread. A test changes what it will claim, and then starts it.
struct player {
  explicit player(const nc::job& job)
      : plan{*nd::access::state(job)},
        self{nd::describe_rank(plan.place, nd::text("gpu", job.rank()), 22809)} {}

  meeting meet() const {
    const auto make_id = [] { return nd::nccl_id_bytes{'i', 'd'}; };
    try {
      return {
          nd::rendezvous{plan, self, nd::wait_limit{timeout, warn_after}}.run(make_id, {"connect"}),
          {},
          {}};
    } catch (const nc::rendezvous_error& failure) {
      return {{}, failure.what(), failure.suspects()};
    }
  }

  std::future<meeting> start() const {
    return std::async(std::launch::async, [copy = *this] { return copy.meet(); });
  }

  nd::job_plan plan;
  nd::arrival self;
  std::chrono::milliseconds timeout = 30s;
  std::chrono::milliseconds warn_after = nc::no_timeout;
};

std::vector<player> players_at(int port, const std::vector<int>& ranks, int size) {
  std::vector<player> result;
  result.reserve(ranks.size());
  for (const int rank : ranks) {
    result.emplace_back(nc::job::from_address({rank, size}, nd::text("localhost:", port)));
  }
  return result;
}

std::vector<player> players(const std::vector<int>& ranks, int size) {
  return players_at(support::free_port(), ranks, size);
}

player player_by_file(int rank, const std::string& path) {
  return player{nc::job::from_file({rank, 2, rank, 2}, path)};
}

std::vector<meeting> meet_all(const std::vector<player>& cast) {
  std::vector<std::future<meeting>> running;
  std::vector<meeting> results;
  for (const player& each : cast) running.push_back(each.start());  // NOLINT(performance-*)
  for (auto& each : running) results.push_back(each.get());         // NOLINT(performance-*)
  return results;
}

void check_failed(const meeting& result, const std::string& words,
                  const std::vector<int>& suspects) {
  CHECK_THAT(result.failure, Catch::Matchers::ContainsSubstring(words));
  CHECK(result.suspects == suspects);
}

void check_all_fail(const std::vector<player>& cast, const std::string& words,
                    const std::vector<int>& suspects) {
  const std::vector<meeting> results = meet_all(cast);
  for (const meeting& each : results) {
    check_failed(each, words, suspects);
    CHECK(each.failure == results.front().failure);
  }
}

void check_all_meet(const std::vector<player>& cast) {
  for (const meeting& each : meet_all(cast)) CHECK(each.failure.empty());
}

void wait_until_listening(const player& root) {
  REQUIRE(support::eventually(
      [&] { return bool{sockets::plain_client(root.plan.pass.local_address())}; }));
}

}  // namespace

TEST_CASE("every rank gets the same roster, and a door at its address") {
  const std::vector<meeting> results = meet_all(players({0, 1, 2, 3}, 4));
  for (int rank = 0; rank < 4; ++rank) {
    const meeting& result = results[static_cast<std::size_t>(rank)];
    REQUIRE(result.failure.empty());
    CHECK(result.roster.rank == rank);
    CHECK(result.roster.size() == 4);
    CHECK(result.roster.nccl_id == nd::nccl_id_bytes{'i', 'd'});
    CHECK(result.roster.key == results[0].roster.key);
    CHECK(result.roster[3].gpu == "gpu3");
    CHECK(result.roster[3].pid == ::getpid());
    CHECK_FALSE(result.roster.door.address().is_tcp());
    CHECK(results[0].roster[rank].address == result.roster.door.address());
  }
}

TEST_CASE("1,024 ranks meet", "[slow]") {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  if (files.rlim_max < 4096) SKIP("the hard limit on open files is too low");
  nd::raise_descriptor_limit();
  std::vector<int> ranks(1024);
  std::iota(ranks.rbegin(), ranks.rend(), 0);
  check_all_meet(players(ranks, 1024));
}

TEST_CASE("ranks that never arrive are named, at the first deadline of any rank") {
  std::vector<player> cast = players({0, 2}, 5);
  SECTION("rank 0's") { cast[0].timeout = 1500ms; }
  SECTION("another rank's") { cast[1].timeout = 1500ms; }
  check_all_fail(cast, "ranks 1, 3-4 never arrived", {1, 3, 4});
}

TEST_CASE("a missing rank 0 is named, and a long wait is logged once") {
  std::vector<std::string> lines;
  nc::set_log_handler([&](std::string_view line) { lines.emplace_back(line); });
  player alone = players({1}, 2)[0];
  alone.timeout = 300ms;
  alone.warn_after = 10ms;
  check_failed(alone.meet(), "rank 0 never arrived", {0});
  nc::set_log_handler({});
  REQUIRE(lines.size() == 1);
  CHECK_THAT(lines[0], Catch::Matchers::ContainsSubstring("for rank 0"));
}

TEST_CASE("a rank claimed twice is named") {
  check_all_fail(players({0, 1, 1}, 3), "rank 1 is claimed twice", {1});
  check_all_fail(players({0, 0}, 2), "rank 0 is claimed twice", {0});
}

TEST_CASE("ranks that disagree are told so, and the minority is suspected") {
  std::vector<player> cast = players({0, 1, 2}, 3);
  SECTION("on the size") {
    cast[0].self.size = 4;
    cast[1].timeout = 1500ms;
    check_all_fail(cast, "size: 3 on ranks 1-2", {0});
  }
  SECTION("on NCCL's version") {
    cast[2].self.nccl_version = 22705;
    check_all_fail(cast, "2.27.5 on rank 2", {2});
  }
  SECTION("with no majority") {
    cast[1].self.nccl_version = 23007;
    cast[2].self.nccl_version = 22705;
    check_all_fail(cast, "2.30.7 on rank 1", {0, 1, 2});
  }
}

TEST_CASE("two ranks share a GPU only if that is meant") {
  const auto sharing = [](int version, const variables::table& first,
                          const variables::table& last) {
    std::vector<player> cast = players({0, 1, 2}, 3);
    for (player& each : cast) {
      variables::replace(each.self.rank == 2 ? last : first);
      each.self = nd::describe_rank(each.plan.place, each.self.rank == 1 ? "b" : "a", version);
    }
    variables::replace({});
    return cast;
  };
  const variables::table same_id = {{"NCCL_HOSTID", "one"}};
  const variables::table enabled = {{"NCCL_MULTI_RANK_GPU_ENABLE", "1"}};
  check_all_fail(sharing(23007, {}, {}), "ranks 0, 2 use the same GPU", {0, 2});
  check_all_fail(sharing(23007, same_id, same_id), "same GPU", {0, 2});
  check_all_fail(sharing(22809, enabled, enabled), "same GPU", {0, 2});
  check_all_meet(sharing(22809, same_id, {{"NCCL_HOSTID", "two"}}));
  check_all_meet(sharing(23007, enabled, enabled));
}

TEST_CASE("a rank that arrives and dies ends the wait for the others") {
  std::vector<player> cast = players({0, 1}, 3);
  cast[0].timeout = nc::no_timeout;
  auto root = cast[0].start();
  {
    nd::wait_limit limit{30s};
    nd::approach{cast[1].plan}.find(limit).value().send(nd::rendezvous_message::arrive,
                                                        cast[1].self.encode());
  }
  check_failed(root.get(), "arrived, and then left", {1});
}

TEST_CASE("strangers neither end nor stall a rendezvous") {
  const std::vector<player> cast = players({0, 1}, 2);
  auto root = cast[0].start();
  wait_until_listening(cast[0]);
  const nd::endpoint where = cast[0].plan.pass.local_address();
  const std::array strangers{sockets::plain_client(where),
                             sockets::plain_client(where, std::string(4096, '\xff')),
                             sockets::plain_client(where, "ncclpp\r\nfuture")};
  player outsider = cast[1];
  outsider.plan.secret = "a guess";
  outsider.timeout = 1s;
  check_failed(outsider.meet(), "another NCCLPP_SECRET", {0});

  CHECK(cast[1].meet().failure.empty());
  CHECK(root.get().failure.empty());
}

TEST_CASE("a rank 0 of another protocol version is refused at once") {
  player guest = players({1}, 2)[0];
  guest.timeout = nc::no_timeout;
  const nd::listener future{guest.plan.pass.local_address()};
  auto running = guest.start();
  const nd::descriptor greeted =
      sockets::plain_server(future, nd::writer{}.raw(nd::handshake::magic).u32(99).take());
  check_failed(running.get(), "speaks version 99", {0});
}

TEST_CASE("successive rendezvous of one job never mix") {
  const support::scratch_folder folder;
  const std::string path = folder.path() + "/job";
  std::vector<player> cast = players({0, 1, 2}, 3);
  SECTION("by address") {}
  SECTION("by file") { cast = {player_by_file(0, path), player_by_file(1, path)}; }

  const auto meet_often = [](const player& each) {
    std::vector<nd::digest> keys(20);
    for (nd::digest& key : keys) key = each.meet().roster.key;
    return keys;
  };
  std::vector<std::future<std::vector<nd::digest>>> others;
  for (std::size_t rank = 1; rank < cast.size(); ++rank) {
    others.push_back(std::async(std::launch::async, meet_often, cast[rank]));
  }
  const std::vector<nd::digest> keys = meet_often(cast[0]);
  for (auto& each : others) CHECK((each.get() == keys));
  CHECK((std::adjacent_find(keys.begin(), keys.end()) == keys.end()));
}

TEST_CASE("a job meets through a file") {
  const support::scratch_folder folder;
  const std::string path = folder.path() + "/job";
  struct stat status {};

  SECTION("that is private, and gone afterwards") {
    auto root = player_by_file(0, path).start();
    REQUIRE(support::eventually([&] { return ::stat(path.c_str(), &status) == 0; }));
    CHECK((status.st_mode & 0777U) == 0600U);
    CHECK(player_by_file(1, path).meet().failure.empty());
    CHECK(root.get().failure.empty());
    CHECK(::stat(path.c_str(), &status) != 0);
  }
  SECTION("that a dead job left behind") {
    support::write_file(path, nd::job_ticket::issue(true).encode());
    check_all_meet({player_by_file(1, path), player_by_file(0, path)});
  }
  SECTION("unless a live job is using it") {
    auto first = player_by_file(0, path).start();
    REQUIRE(support::eventually([&] { return ::stat(path.c_str(), &status) == 0; }));
    check_failed(player_by_file(0, path).meet(), "rank 0 is claimed twice", {0});
    check_failed(first.get(), "rank 0 is claimed twice", {0});
  }
  SECTION("unless it holds something else") {
    support::write_file(path, "a checkpoint");
    check_failed(player_by_file(0, path).meet(), "is not overwritten", {0});
    CHECK(support::read_file(path) == "a checkpoint");
  }
  SECTION("unless it cannot be written") {
    check_failed(player_by_file(0, path + "/missing").meet(), "cannot write " + path, {0});
  }
}

TEST_CASE("a job meets through a broadcast") {
  std::string carried;
  const auto send = [&](void* data, std::size_t size) {
    carried.assign(static_cast<char*>(data), size);
  };
  const auto receive = [&](void* data, std::size_t size) {
    carried.copy(static_cast<char*>(data), size);
  };
  check_all_meet({player{nc::job::from_broadcast({0, 2, 0, 2}, send)},
                  player{nc::job::from_broadcast({1, 2, 1, 2}, receive)}});
}
