// The root cause across plain splits and teams. random_mesh_test.cpp has the many chains.

#include <catch2/generators/catch_generators.hpp>
#include <csignal>
#include <future>
#include <ncclpp/sim.hpp>

#include "jobs.hpp"

namespace verdict_tests {
namespace {

nc::communicator split_named(const nc::communicator& parent, int color, const char* name,
                             nc::options settings = patient()) {
  nc::communicator child = parent.split(color, 0, [&] {
    if (NCCL_VERSION_CODE >= 22700) settings.comm_name = name;
    return settings;
  }());
  sum_of_ranks(child);
  return child;
}

std::string quoted(const nc::communicator& comm) { return '"' + comm.name() + '"'; }

template <class Body>
caught_error thrown_by(const support::mailbox& mail, int rank, Body body) {
  const std::string key = fmt::format("told{}", rank);
  caught_error::record(mail, key, body);
  return caught_error::fetch(mail, key);
}

// The last rank uses the two communicators in the other order.
NCCLPP_RANK_PROGRAM(opposite_orders) {
  const nc::communicator world = join(self);
  const nc::communicator a = split_named(world, 0, "a");
  const nc::communicator b = split_named(world, 0, "b");
  const nc::stream one{world.device()};
  const nc::stream two{world.device()};
  const nc::stream& second_stream = self.argument() == "one stream" ? one : two;
  nc::device_buffer<float> x(world.device(), 8);
  nc::device_buffer<float> y(world.device(), 8);
  const bool odd = self.rank() == self.size() - 1;
  self.barrier();
  for (const nc::communicator* each : {&a, &b}) each->set_timeout(1s);
  const caught_error caught = thrown_by(self, self.rank(), [&] {
    (odd ? b : a).all_reduce(x, nc::sum, one);
    if (self.argument() == "waits") one.synchronize();
    if (self.argument() == "events") two.wait_for(one);
    (odd ? a : b).all_reduce(y, nc::sum, second_stream);
    second_stream.synchronize();
  });
  INFO(caught.what);
  CHECK(caught.world_suspects == (self.size() == 2 ? "[0, 1]" : "[2]"));
  CHECK_THAT(caught.what, ContainsSubstring("waiting for each other") &&
                              ContainsSubstring(quoted(a)) && ContainsSubstring(quoted(b)));
}

TEST_CASE("two communicators that are used in opposite orders are a cycle") {
  const int size = GENERATE(2, 3);
  support::require_ranks("opposite_orders", size,
                         job_of(size, GENERATE("one stream", "waits", "events")));
}

// Rank 1 has enqueued a call that rank 0 makes later, and then hangs. That only looks like a cycle.
NCCLPP_RANK_PROGRAM(hangs_after_enqueuing) {
  const nc::communicator world = join(self);
  nc::communicator other = split_named(world, 0, "other");
  nc::device_buffer<float> x(world.device(), 8);
  world.barrier(), world.wait();
  if (self.rank() == 1) {
    world.all_reduce(x, nc::sum);
    self.get("told0");
    return world.abort();
  }
  other.set_timeout(1s);
  CHECK(thrown_by(self, 0, [&] { sum_of_ranks(other); }).world_suspects == "[1]");
}

TEST_CASE("a rank that hangs with a call enqueued is the only suspect") {
  support::require_ranks("hangs_after_enqueuing", 2, job_of(2));
}

NCCLPP_RANK_PROGRAM(waits_for_own_kernel) {
  nc::communicator comm = join(self);
  sum_of_ranks(comm);
  self.barrier();
  const nc::detail::at_scope_exit release{[] { nc::sim::release(); }};
  if (self.rank() == 1) nc::sim::hold(comm.stream().native());
  const caught_error caught = thrown_by(self, self.rank(), [&] {
    if (self.rank() == 1) comm.wait(comm.stream(), 1s);
    comm.barrier(), comm.wait();
  });
  INFO(caught.what);
  CHECK(caught.suspects == "[1]");
  CHECK_THAT(caught.what, !ContainsSubstring("network"));
}

TEST_CASE("a rank that times out on its own kernel, while others need it, is the suspect") {
  support::require_ranks("waits_for_own_kernel", 3, job_of(3));
}

// Rank 2 ends in one of several ways, while the others wait for it through two children.
NCCLPP_RANK_PROGRAM(ends) {
  const std::string& how = self.argument();
  const auto run = [&] {
    const nc::communicator world = join(self);
    nc::communicator low = split_named(world, self.rank() == 2, "low");
    nc::communicator high = split_named(world, self.rank() == 0, "high");
    nc::device_buffer<float> x(world.device(), 8);
    self.barrier();
    if (self.rank() == 2) {
      if (how == "exit")
        high.all_reduce(x, nc::sum), std::exit(0);  // NOLINT(concurrency-mt-unsafe)
      if (how == "allocation") x = nc::device_buffer<float>(world.device(), std::size_t{1} << 40);
      void* memory = nullptr;
      if (how == "raw" && cudaMalloc(&memory, std::size_t{1} << 42) != cudaSuccess)
        throw std::runtime_error{"no memory"};
      const nc::stream own{world.device()};
      nc::sim::inject_device_fault(self.device());
      own.synchronize();
    }
    if (self.rank() == 1 && how == "exit") await_failure(high);
    if (self.rank() == 1) sum_of_ranks(high);
    sum_of_ranks(low);
  };
  if (self.rank() == 2) {
    CHECK_THROWS_AS(run(), std::runtime_error);
    return;
  }
  const caught_error caught = thrown_by(self, self.rank(), run);
  INFO(caught.what);
  CHECK(caught.type == "peer_lost_error");
  CHECK(caught.world_suspects == "[2]");
  CHECK(caught.suspects == (self.rank() == 1 ? "[1]" : "[]"));
  CHECK_THAT(caught.what, ContainsSubstring(how == "exit"    ? "is exiting"
                                            : how == "fault" ? "cudaErrorIllegalAddress"
                                                             : "cudaErrorMemoryAllocation"));
}

TEST_CASE("what ended a process reaches every rank, also through those that it unwinds") {
  support::require_ranks("ends", 3, job_of(3, GENERATE("exit", "allocation", "raw", "fault")));
}

// Rank 2 hangs. Rank 0, which coordinates, times out and ends at once. Rank 1 waits for rank 0.
NCCLPP_RANK_PROGRAM(coordinator_exits) {
  nc::options settings = patient();
  if (self.rank() == 0) settings.on_failure = nc::exit_on_failure;
  const nc::communicator world = join(self, settings);
  nc::communicator outer = split_named(world, self.rank() == 1, "outer", settings);
  nc::communicator low = split_named(world, self.rank() == 2, "low", settings);
  self.barrier();
  if (self.rank() == 2) return void(self.get("told1"));
  outer.set_timeout(1s);
  const caught_error caught =
      thrown_by(self, self.rank(), [&] { sum_of_ranks(outer), sum_of_ranks(low); });
  INFO(caught.what);
  CHECK(caught.world_suspects == "[2]");
}

TEST_CASE("a rank that ends because of a verdict is not its cause") {
  const support::outcomes ended = support::run_ranks("coordinator_exits", 3, job_of(3));
  INFO(ended.report());
  CHECK(ended[1].ok());
}

// The pair goes on after rank 2 has died. A later hang in it is a matter of its own.
NCCLPP_RANK_PROGRAM(outlives_a_failure) {
  nc::communicator world = join(self);
  nc::communicator pair = split_named(world, self.rank() == 2, "pair");
  nc::device_buffer<int> x(world.device(), {1});
  const nc::stream own{world.device()};
  nc::event done{world.device()};
  world.all_reduce(x, nc::sum, own);
  done.record(own);
  if (self.argument() == "stream") own.synchronize();
  if (self.argument() == "event") done.synchronize();
  if (self.argument() == "read") (void)x.to_host(own);
  if (self.argument() == "other") pair.wait(own);
  self.barrier();
  if (self.rank() == 2) std::raise(SIGKILL);
  CHECK_THROWS_AS(await_failure(world), nc::peer_lost_error);
  pair.all_reduce(x, nc::sum, own);
  CHECK(x.to_host(own) == std::vector{6});
  if (self.argument() != "other") return;
  if (self.rank() == 1) return void(self.get("told0"));
  pair.set_timeout(1s);
  CHECK(thrown_by(self, 0, [&] { sum_of_ranks(pair); }).world_suspects == "[1]");
}

TEST_CASE("work that a wait has seen finish stays finished when a peer dies") {
  const support::outcomes ended = support::run_ranks(
      "outlives_a_failure", 3, job_of(3, GENERATE("stream", "event", "read", "other")));
  INFO(ended.report());
  CHECK((ended[0].ok() && ended[1].ok()));
}

NCCLPP_RANK_PROGRAM(fails_in_split) {
  const nc::communicator world = join(self);
  // The child's own stream is made after NCCL's split.
  if (self.rank() == 2) nc::sim::fail("cudaStreamCreateWithPriority", cudaErrorUnknown);
  if (self.rank() != 2) nc::sim::hang("cudaStreamCreateWithPriority");
  auto released = std::async(std::launch::async, [&] { self.get("failed"), nc::sim::release(); });
  if (self.rank() == 2) {
    CHECK_THROWS_AS(world.split(0, -self.rank()), nc::cuda_error);
    return self.put("failed");
  }
  const caught_error caught =
      thrown_by(self, self.rank(), [&] { (void)world.split(0, -self.rank()); });
  CHECK(caught.suspects == "[2]");
  CHECK(caught.world_suspects == "[2]");
}

TEST_CASE("the error of a split has the parent's numbers") {
  support::require_ranks("fails_in_split", 3, job_of(3));
}

// A 2 x 2 grid of plain splits, in which ranks 2 and 3 misbehave in the way that the argument
// names.
NCCLPP_RANK_PROGRAM(grid) {
  const std::string& how = self.argument();
  const int rank = self.rank();
  nc::communicator world = join(self);
  nc::communicator row = split_named(world, rank / 2, "row");
  nc::communicator column = split_named(world, rank % 2, "column");
  const nc::detail::at_scope_exit release{[] { nc::sim::release(); }};
  self.barrier();
  if (how == "busy" && rank >= 2) {
    while (row.all_reduce_value(self.has("told0") ? 1 : 0, nc::max) == 0) {
    }
  } else if (how == "both GPUs") {
    if (rank >= 2) nc::sim::hold(row.stream().native()), row.barrier();
    if (rank == 0) column.set_timeout(1s);
    if (rank == 0)
      CHECK(thrown_by(self, 0, [&] { sum_of_ranks(column); }).world_suspects == "[2, 3]");
  } else if (how == "leaves") {
    if (rank == 2) row.set_timeout(500ms);
    if (rank == 2) CHECK(thrown_by(self, 2, [&] { sum_of_ranks(row); }).world_suspects == "[3]");
    if (rank == 2) return column = {}, row = {}, world = {}, self.put("left");
    if (rank == 0) self.get("left"), std::this_thread::sleep_for(1200ms);
    if (rank == 0) CHECK(thrown_by(self, 0, [&] { sum_of_ranks(column); }).world_suspects == "[3]");
  } else if (how == "handled") {  // Rank 3's abort is over when rank 2 hangs.
    if (rank == 3) row.abort();
    if (rank >= 2) CHECK_THROWS(await_failure(row));
    self.barrier();
    std::this_thread::sleep_for(100ms);
    world.set_timeout(1500ms);
    if (rank != 2)
      CHECK(thrown_by(self, rank, [&] { sum_of_ranks(world); }).world_suspects == "[2]");
  } else if (rank == 0) {  // Which of the busy pair is between two calls is a matter of chance.
    column.set_timeout(1s);
    CHECK_THAT(thrown_by(self, 0, [&] { sum_of_ranks(column); }).world_suspects,
               Catch::Matchers::Matches(R"(\[(2|3|2, 3)\])"));
  }
  self.get("told0");
}

TEST_CASE("a grid blames a pair that is busy or stuck, and no rank for another's failure") {
  support::require_ranks("grid", 4, job_of(4, GENERATE("busy", "both GPUs", "leaves", "handled")));
}

// Rank 1 hangs. Rank 0 waits for it in a row, and only rank 3's column has a short deadline.
NCCLPP_RANK_PROGRAM(waits_for_the_suspect) {
  const int rank = self.rank();
  nc::communicator world = join(self);
  nc::communicator row = split_named(world, rank / 2, "row");
  nc::communicator column = split_named(world, rank % 2, "column");
  nc::communicator alone = split_named(world, rank, "alone");
  self.barrier();
  if (rank == 1) self.get("told0"), std::raise(SIGKILL);
  column.set_timeout(500ms);
  const caught_error caught = thrown_by(self, rank, [&] {
    rank == 2 ? await_failure(world) : void(sum_of_ranks(rank == 0 ? row : column));
  });
  CHECK(caught.world_suspects == "[1]");
  if (rank == 3) sum_of_ranks(alone);  // A call in the handler does not make this rank the cause.
  world = nc::recover(std::move(world));
  CHECK(world.size() == 3);
}

TEST_CASE("recovering a world frees a rank that waits for the suspect in a child") {
  const support::outcomes ended = support::run_ranks("waits_for_the_suspect", 4, job_of(4));
  INFO(ended.report());
  for (const int rank : {0, 2, 3}) CHECK(ended[rank].ok());
}

NCCLPP_RANK_PROGRAM(cut_short) {
  nc::communicator world = join(self);
  nc::communicator pair = split_named(world, 0, "pair");
  const nc::stream own{world.device()};
  nc::device_buffer<int> x(world.device(), {1});
  self.barrier();
  if (self.rank() == 0) pair.all_reduce(x, nc::sum, own);
  if (self.rank() == 1) REQUIRE(support::eventually([&] { return pair.failed(); }));
  world = nc::recover(std::move(world));
  if (self.rank() == 0) CHECK_THROWS_AS(x.to_host(own), nc::comm_error);
  pair = {};
  CHECK_NOTHROW(x.to_host(own));
}

TEST_CASE("a call that a recovery cuts short in a healthy child does not pass for finished") {
  support::require_ranks("cut_short", 2, job_of(2));
}

NCCLPP_RANK_PROGRAM(two_hang) {
  nc::mesh mesh{join(self), {{"dp", 2}, {"tp", 2}}};
  sum_of_ranks(mesh["tp"]);
  mesh["tp"].set_timeout(3s);
  self.barrier();
  if (self.rank() % 2 == 1) return void(self.get("told0"));
  CHECK(thrown_by(self, self.rank(), [&] { sum_of_ranks(mesh["tp"]); }).world_suspects == "[1, 3]");
}

TEST_CASE("a mesh's one verdict names every rank that hangs") {
  support::require_ranks("two_hang", 4, job_of(4));
}

TEST_CASE("a team's member that hangs with a call enqueued is the only suspect") {
  nc::team team{{0, 1}, patient()};
  std::vector<nc::team> other = team.split([](int) { return 0; });
  for (nc::team* each : {&team, &other[0]}) {
    nc::group([&] { (*each)[0].barrier(), (*each)[1].barrier(); });
    each->wait();
  }
  team[1].barrier();
  other[0][0].barrier();
  try {
    other[0][0].wait(500ms);
    FAIL("nothing was thrown");
  } catch (const nc::timeout_error& late) {
    CHECK(late.world_suspects() == ranks{1});
  }
  team.abort();
}

TEST_CASE("a team's children follow a wait through each other") {
  const bool gpu = GENERATE(false, true);
  nc::team team{{0, 1, 2, 3}, patient()};
  std::vector<nc::team> rows = team.split([](int rank) { return rank / 2; });
  std::vector<nc::team> columns = team.split([](int rank) { return rank % 2; });
  const support::scratch_folder folder;
  const support::mailbox mail{folder.path()};
  team.run([&](nc::communicator& comm) {
    const int rank = comm.rank();
    nc::communicator& row = rows[static_cast<std::size_t>(rank / 2)][rank % 2];
    nc::communicator& column = columns[static_cast<std::size_t>(rank % 2)][rank / 2];
    sum_of_ranks(row), sum_of_ranks(column);
    column.set_timeout(1s);
    row.set_timeout(2s);
    if (rank == 3 && !gpu) return;
    if (rank == 3) nc::sim::hold(row.stream().native());
    caught_error::record(mail, fmt::format("told{}", rank), [&] {
      row.barrier(), row.wait();
      column.barrier(), column.wait();
    });
  });
  nc::sim::release();
  for (const int rank : {0, 1, 2}) {
    const caught_error caught = caught_error::fetch(mail, fmt::format("told{}", rank));
    INFO(caught.what);
    CHECK(caught.world_suspects == "[3]");
    CHECK(caught.suspects == (rank == 0 ? "[]" : "[1]"));
    CHECK_THAT(caught.what, ContainsSubstring(gpu ? "its GPU has not reached it" : "in no call"));
  }
}

TEST_CASE("the network is blamed only when every GPU has reached the call") {
  const bool held = GENERATE(false, true);
  nc::team team{{0, 1}, patient()};
  nc::group([&] { team[0].barrier(), team[1].barrier(); });
  team.wait();
  if (!held) nc::sim::stall_collectives();
  for (const nc::communicator& comm : team) {
    if (held) nc::sim::hold(comm.stream().native());
  }
  nc::group([&] { team[0].barrier(), team[1].barrier(); });
  CHECK_THROWS_WITH(team.wait(500ms), ContainsSubstring(held ? "no GPU has reached it"
                                                             : "transport or the hardware"));
  nc::sim::release();
}

}  // namespace
}  // namespace verdict_tests
