// Meshes: making them, who their ranks are, one failure for all, and recovery.

#include <malloc.h>

#include <atomic>
#include <catch2/generators/catch_generators.hpp>
#include <csignal>

#include "jobs.hpp"

namespace verdict_tests {
namespace {

ranks world_ranks_of(const nc::communicator& comm) {
  ranks found;
  for (const nc::peer& each : comm.peers()) found.push_back(each.world_rank);
  return found;
}

void check_every_axis(nc::mesh& mesh, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    const int size = mesh[name].size();
    CHECK(sum_of_ranks(mesh[name]) == size * (size + 1) / 2);
  }
}

NCCLPP_RANK_PROGRAM(laid_out) {
  const int rank = self.rank();
  self.put_value(fmt::format("pid{}", rank), ::getpid());
  nc::mesh mesh{join(self), {{"dp", nc::rest}, {"pp", 1}, {"tp", std::size_t{2}}}};
  CHECK(mesh.size() == 4);
  CHECK_FALSE(mesh.is_spare());
  CHECK(mesh.world().name() == "world");
  CHECK(mesh["tp"].name() == "tp");
  CHECK(mesh["tp"].rank() == rank % 2);
  CHECK(mesh["dp"].rank() == rank / 2);
  CHECK(mesh["dp"].world_rank() == rank);
  CHECK(world_ranks_of(mesh["tp"]) == ranks{rank / 2 * 2, rank / 2 * 2 + 1});
  CHECK(world_ranks_of(mesh["pp"]) == ranks{rank});
  CHECK(world_ranks_of(mesh["dp"]) == ranks{rank % 2, rank % 2 + 2});
  for (const nc::peer& each : mesh["dp"].peers()) {
    CHECK(each.pid == self.get_value<pid_t>(fmt::format("pid{}", each.world_rank)));
    CHECK(each.host + '\n' == support::read_file("/proc/sys/kernel/hostname"));
  }
  CHECK_THROWS_WITH(mesh["TP"],
                    ContainsSubstring(R"(no axis "TP" in {"dp": rest, "pp": 1, "tp": 2})"));
  check_every_axis(mesh, {"dp", "pp", "tp"});

  const nc::communicator reversed = mesh.world().split(0, -rank);
  const nc::communicator local = reversed.split_by_host();
  CHECK_THAT(reversed.name(), Catch::Matchers::StartsWith("world/split"));
  CHECK(world_ranks_of(local) == ranks{3, 2, 1, 0});
  CHECK(local.world_rank() == rank);
  mesh.wait();
  mesh.close();
  CHECK_FALSE(mesh);
  CHECK_THROWS_AS(mesh.wait(), nc::usage_error);
}

TEST_CASE("a mesh lays its ranks out with the last axis fastest, and they know each other",
          "[gpu]") {
  support::require_ranks("laid_out", 4, job_of(4));
}

NCCLPP_RANK_PROGRAM(on_hosts) {
  const std::string host = self.rank() % 2 == 0 ? "even" : "odd";
  if (::unshare(CLONE_NEWUTS) != 0 || ::sethostname(host.data(), host.size()) != 0) {
    SKIP("a host name of its own needs a UTS namespace");
  }
  const nc::communicator world = join(self);
  nc::communicator local = world.split_by_host();
  CHECK(world_ranks_of(local) == ranks{self.rank() % 2, self.rank() % 2 + 2});
  CHECK(local.peers()[1].host == host);
  CHECK(sum_of_ranks(local) == 3);
}

TEST_CASE("split_by_host groups the ranks by their host's name") {
  support::require_ranks("on_hosts", 4, job_of(4));
}

NCCLPP_RANK_PROGRAM(bad_axes) {
  nc::communicator world = join(self);
  const auto refusal = [&](std::vector<nc::axis> axes) -> std::string {
    try {
      const nc::mesh mesh{std::move(world), std::move(axes)};
    } catch (const nc::size_error& refused) {
      return std::string{"size_error: "} + refused.what();
    } catch (const nc::usage_error& refused) {
      return refused.what();
    }
    return "nothing was thrown";
  };
  const auto size_error = [](const std::string& words) {
    return Catch::Matchers::Matches("size_error.*" + words + ".*");
  };
  CHECK_THAT(refusal({{"a", 3}}), size_error("do not fit the job's 4 ranks: they take 3"));
  CHECK_THAT(refusal({{"a", 2}}), size_error("they take 2"));
  CHECK_THAT(refusal({}), size_error("they take 1"));
  CHECK_THAT(refusal({{"a", nc::rest}, {"b", 3}}), size_error("a multiple of 3"));
  CHECK_THAT(refusal({{"a", nc::rest}, {"b", 8}}), size_error("a multiple of 8"));
  CHECK_THAT(refusal({{"a", nc::rest}, {"b", nc::rest}}), size_error("only one axis"));
  CHECK_THAT(refusal({{"a", 0}, {"b", 4}}), size_error("must be positive"));
  CHECK_THAT(refusal({{"a", -2}, {"b", -2}}), size_error("must be positive"));
  CHECK_THAT(refusal({{"a", 65536}, {"b", 65536}, {"c", 4}}), size_error("do not fit"));
  CHECK_THAT(refusal({{"a", (std::int64_t{1} << 32) + 4}}), size_error("do not fit"));
  CHECK_THAT(refusal({{"a", 2}, {"a", 2}}), ContainsSubstring("\"a\" is repeated"));
  CHECK_THAT(refusal({{"", 4}}), ContainsSubstring("1 to 64 bytes"));
  CHECK_THAT(refusal({{std::string(65, 'x'), 4}}), ContainsSubstring("1 to 64 bytes"));
  CHECK_THAT(refusal({{"a\n", 4}}), ContainsSubstring("control character"));
  CHECK(sum_of_ranks(world) == 10);
  // The world is a temporary here, which unwinding aborts. Every rank must still get its own error.
  CHECK_THROWS_AS((nc::mesh{join(self), {{"a", 3}}}), nc::size_error);
}

TEST_CASE("axes that make no sense are refused on every rank, and the world still works") {
  support::require_ranks("bad_axes", 4, job_of(4));
  nc::communicator bare{nc::unique_id::generate(), 0, 1, nc::device{0}};
  CHECK(world_ranks_of(bare) == ranks{0});
  CHECK_THROWS_AS((nc::mesh{std::move(bare), {{"a", 1}}}), nc::usage_error);
  CHECK_THROWS_AS(nc::mesh{}["a"], nc::usage_error);
}

NCCLPP_RANK_PROGRAM(different_axes) {
  std::vector<nc::axis> axes{{"dp", 2}, {"tp", 2}};
  if (self.rank() == 1 && self.argument() == "order") std::swap(axes[0], axes[1]);
  if (self.rank() == 1 && self.argument() == "size") axes[0].size = 3;
  if (self.rank() == 1 && self.argument() == "number") axes = {{"dp", 4}};
  try {
    const nc::mesh mesh{join(self), axes};
    FAIL("nothing was thrown");
  } catch (const nc::call_mismatch_error& mismatch) {
    CHECK(mismatch.world_suspects() == ranks{1});
    CHECK_THAT(mismatch.what(), ContainsSubstring("different shapes. Rank 1 has") &&
                                    ContainsSubstring(R"(has {"dp": 2, "tp": 2})"));
  }
}

TEST_CASE("ranks that pass different axes all learn who differs") {
  support::require_ranks("different_axes", 4, job_of(4, GENERATE("order", "size", "number")));
}

// Rank 3 hangs or dies. Rank 2 waits for it in "tp", and the others wait for those two in "dp".
NCCLPP_RANK_PROGRAM(loses_a_rank) {
  const bool hangs = self.argument() == "hangs";
  std::atomic<int> handled{0};
  nc::options settings = patient();
  settings.on_failure = [&](const nc::error&) { ++handled; };
  nc::mesh mesh{join(self, settings), {{"dp", nc::rest}, {"tp", 2}}};
  const nc::stream stream{mesh.world().device()};
  const std::vector<float> ones(64, 1);
  nc::device_buffer<float> x(mesh.world().device(), ones);
  const auto step = [&] {
    mesh["tp"].all_reduce(x, nc::sum, stream);
    mesh["dp"].all_reduce(x, nc::sum, stream);
    return x.to_host(stream)[0];
  };
  CHECK(step() == 4);
  if (self.rank() == 0) mesh["dp"].set_timeout(1s);
  self.barrier();
  const clock::time_point start = clock::now();
  if (self.rank() == 3) {
    if (hangs) self.get("recovered");
    std::raise(SIGKILL);
  }
  const std::string key = fmt::format("told{}", self.rank());
  caught_error::record(self, key, step);
  const caught_error caught = caught_error::fetch(self, key);
  fmt::print("rank {} after {:.3f} s: {}\n", self.rank(), seconds_between(start, caught.when),
             caught.what);
  CHECK(caught.type == (hangs ? "timeout_error" : "peer_lost_error"));
  CHECK(caught.world_suspects == "[3]");
  CHECK(caught.what == self.get("told0"));
  if (hangs) {
    CHECK_THAT(caught.what, ContainsSubstring("In \"dp\"") && ContainsSubstring("in \"tp\"") &&
                                ContainsSubstring("World rank 3 (") &&
                                ContainsSubstring("in no call"));
  }
  if (!support::under_sanitizer()) CHECK(seconds_between(start, caught.when) < (hangs ? 2 : 1));
  CHECK(mesh.failed());
  CHECK(handled == 1);

  mesh = nc::recover(std::move(mesh));
  self.put("recovered");
  CHECK(mesh.world().previous_ranks() == ranks{0, 1, 2});
  CHECK(mesh.is_spare() == (self.rank() == 2));
  CHECK(mesh.size() == 2);
  if (mesh.is_spare()) {
    CHECK_THROWS_WITH(mesh["tp"], ContainsSubstring("this process is a spare"));
  } else {
    nc::copy(ones, x, stream);
    CHECK(step() == 2);
  }
  CHECK(sum_of_ranks(mesh.world()) == 6);
  mesh.close();
}

TEST_CASE("a mesh gives all ranks one verdict on a rank that hangs or dies, and recovers",
          "[gpu]") {
  const support::outcomes ended =
      support::run_ranks("loses_a_rank", 4, job_of(4, GENERATE("hangs", "dies")));
  INFO(ended.report());
  for (const int rank : {0, 1, 2}) CHECK(ended[rank].ok());
  fmt::print("{}", ended[0].report());
}

NCCLPP_RANK_PROGRAM(loses_two) {
  nc::mesh mesh{join(self), {{"dp", nc::rest}, {"tp", 2}}};
  // Rank 1 goes first, which makes rank 0 a spare. That then takes the place of rank 4.
  for (const int victim : {1, 4}) {
    if (!mesh.is_spare()) check_every_axis(mesh, {"dp", "tp"});
    self.put(fmt::format("ready{}.{}", victim, self.rank()));
    if (self.rank() == victim) {
      for (const int rank : {0, 2, 3, 4, 5}) self.get(fmt::format("ready{}.{}", victim, rank));
      std::raise(SIGKILL);
    }
    try {
      await_failure(mesh.world());
      FAIL("nothing was thrown");
    } catch (const nc::peer_lost_error& lost) {
      CHECK(lost.world_suspects() == ranks{victim == 1 ? 1 : 3});
    }
    mesh = nc::recover(std::move(mesh));
    CHECK(mesh.size() == 4);
    CHECK(mesh.is_spare() == (victim == 1 && self.rank() == 0));
    CHECK(mesh.world().world_rank() == mesh.world().rank());
  }
  CHECK(mesh["tp"].rank() == self.rank() % 2);
  CHECK(mesh["dp"].rank() == (self.rank() == 2 || self.rank() == 3 ? 0 : 1));
  CHECK(mesh["tp"].peers()[static_cast<std::size_t>(mesh["tp"].rank())].pid == ::getpid());
  self.put_value(fmt::format("pid{}", mesh.world().rank()), ::getpid());
  for (const nc::peer& each : mesh["dp"].peers()) {
    CHECK(each.pid == self.get_value<pid_t>(fmt::format("pid{}", each.world_rank)));
  }
  check_every_axis(mesh, {"dp", "tp"});
}

TEST_CASE("a spare fills the next hole in a mesh") {
  const support::outcomes ended = support::run_ranks("loses_two", 6, job_of(6));
  INFO(ended.report());
  for (const int rank : {0, 2, 3, 5}) CHECK(ended[rank].ok());
}

// Rank 3 dies. Rank 0 hears of that on the world, while rank 1 waits for it in their pair.
NCCLPP_RANK_PROGRAM(recovers_the_parent) {
  nc::communicator world = join(self);
  nc::communicator pair = world.split(self.rank() / 2);
  const nc::stream first{world.device()};
  const nc::stream second{world.device()};
  nc::device_buffer<int> x(world.device(), {1});
  nc::device_buffer<int> y(world.device(), {1});
  CHECK(sum_of_ranks(pair) == 3);
  CHECK(sum_of_ranks(world) == 10);
  self.barrier();
  if (self.rank() == 3) self.get("waiting"), std::raise(SIGKILL);
  if (self.rank() == 1) {
    pair.all_reduce(x, nc::sum, first);
    world.all_reduce(y, nc::sum, second);  // This failure is never thrown.
    self.put("waiting");
  }
  caught_error::record(self, fmt::format("told{}", self.rank()),
                       [&] { self.rank() == 1 ? first.synchronize() : await_failure(world); });
  CHECK(self.get(fmt::format("told{}.world", self.rank())) == "[3]");
  if (self.rank() == 0) CHECK_FALSE(pair.failed());

  world = nc::recover(std::move(world));
  CHECK(world.size() == 3);
  CHECK(pair.failed());
  const std::vector one{1};
  nc::copy(one, x, first);
  nc::copy(one, y, second);
  world.all_reduce(x, nc::sum, first);
  world.all_reduce(y, nc::sum, second);
  CHECK(x.to_host(first) == std::vector{3});
  CHECK(y.to_host(second) == std::vector{3});
}

TEST_CASE("recovering a world frees the ranks that wait in its children, and ends their errors") {
  const support::outcomes ended = support::run_ranks("recovers_the_parent", 4, job_of(4));
  INFO(ended.report());
  for (const int rank : {0, 1, 2}) CHECK(ended[rank].ok());
}

long heap_bytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<long>(heap.uordblks + heap.hblkhd);
}

NCCLPP_RANK_PROGRAM(mesh_memory) {
  nc::mesh mesh{join(self), {{"dp", nc::rest}, {"tp", 2}}};
  std::vector<nc::communicator> children;
  const long before = heap_bytes();
  for (int i = 0; i < 8; ++i) children.push_back(mesh.world().split(0));
  CHECK((heap_bytes() - before) / 8 < 256 * 1024);
  children.clear();

  long settled = 0;
  for (int round = 0; round < 120; ++round) {
    if (round == 20) settled = heap_bytes();
    check_every_axis(mesh, {"dp", "tp"});
    self.barrier();
    mesh = nc::recover(std::move(mesh));
  }
  // Teardowns end in the background, and the allocator takes some 50 KiB for new threads.
  CHECK(support::eventually([&] { return heap_bytes() - settled < 100 * 1024; }, 5s));
}

TEST_CASE("a communicator takes little memory until it is used, and a recovery leaks none") {
  if (support::under_sanitizer()) SKIP("the sanitizers' allocators keep no totals");
  support::require_ranks("mesh_memory", 2, job_of(2));
}

}  // namespace
}  // namespace verdict_tests
