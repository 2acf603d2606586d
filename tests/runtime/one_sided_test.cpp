// put, signal and wait_signal. Nothing can end a wait for a missing signal, so each case has
// processes of its own.

#include <catch2/generators/catch_generators.hpp>
#include <cstdlib>
#include <optional>

#include "../diagnosis/jobs.hpp"
#include "thread_ranks.hpp"

namespace runtime_test {
namespace one_sided_test {

using Catch::Matchers::ContainsSubstring;
using verdict_tests::caught_error;

/// One rank's windows. The outbox holds 10 * rank + 1, and the next three numbers.
struct mailboxes {
  mailboxes() = default;
  explicit mailboxes(const nc::communicator& comm) : outbox{comm, 4}, inbox{comm, 6} {
    const auto first = static_cast<float>(10 * comm.rank() + 1);
    const floats values{first, first + 1, first + 2, first + 3};
    nc::copy(values, outbox, comm.stream());
    comm.stream().synchronize();
  }

  nc::window<float> outbox;
  nc::window<float> inbox;
};

struct two_ranks {
  two_ranks() {
    team.run([&](nc::communicator& comm) { boxes[comm.rank()] = mailboxes{comm}; });
  }

  floats received(std::size_t rank) const {
    team.wait();
    return boxes[rank].inbox.to_host(team[rank].stream());
  }

  nc::team team{two_gpus(), patient()};
  mailboxes boxes[2];
};

NCCLPP_RANK_PROGRAM(threads_put) {
  two_ranks two;
  nc::team& team = two.team;
  auto& boxes = two.boxes;
  // The receiver has made no call yet.
  team[0].put(boxes[0].outbox, 1, boxes[0].inbox, 2);
  team[0].wait();
  team[1].wait_signal(0);
  CHECK(two.received(1) == floats{0, 0, 1, 2, 3, 4});
  CHECK(two.received(0) == floats(6, 0));
  CHECK_THAT(to_string(team[0].history().back()),
             ContainsSubstring("put #1 (4 x float32, to rank 1) at one_sided_test.cpp"));
  CHECK_THAT(to_string(team[1].history().back()),
             ContainsSubstring("wait_signal #1 (from rank 0) at one_sided_test.cpp"));

  nc::group([&] {
    for (const int rank : {0, 1}) {
      const nc::communicator& comm = team[static_cast<std::size_t>(rank)];
      mailboxes& own = boxes[rank];
      comm.put(own.outbox.subspan(3, 1), 1 - rank, own.inbox, 0);
      comm.put(own.outbox.subspan(0, 1), rank, own.inbox, 1);
      comm.put(own.outbox.subspan(0, 0), 1 - rank, own.inbox, 6);
      comm.signal(1 - rank);
      for (const int from : {1 - rank, rank, 1 - rank, 1 - rank}) comm.wait_signal(from);
    }
  });
  CHECK(two.received(0) == floats{14, 1, 0, 0, 0, 0});
  CHECK(two.received(1) == floats{4, 11, 1, 2, 3, 4});
  team.verify();
}

TEST_CASE("a put lands at its offset, alone or in a group", "[gpu]") {
  const int version = GENERATE(23207, 22907);
  if (support::on_simulator() || version == 23207) require_threads("threads_put", version);
}

NCCLPP_RANK_PROGRAM(threads_wait_for_a_late_put) {
  two_ranks two;
  auto& [team, boxes] = two;
  const nc::stream other{team[1].device()};
  nc::pinned_buffer<float> seen{team[1].device(), 6};
  team[1].wait_signal(0);
  nc::copy(boxes[1].inbox, seen, other);
  CHECK_FALSE(team[1].last_work().wait_for(50ms));
  team[0].put(boxes[0].outbox, 1, boxes[0].inbox, 0);
  other.synchronize();
  CHECK(floats(seen.data(), seen.data() + 6) == floats{1, 2, 3, 4, 0, 0});
}

// On one GPU, the waiting copy could hold up the put's in the copy engine that they share.
TEST_CASE("a copy from a window comes behind the wait for its signal, on any stream") {
  require_threads("threads_wait_for_a_late_put", 23207);
}

NCCLPP_RANK_PROGRAM(threads_replay_puts) {
  two_ranks two;
  const auto capture = [&](int rank) {
    const nc::communicator& comm = two.team[static_cast<std::size_t>(rank)];
    return nc::capture(comm.stream(), [&] {
      comm.put(two.boxes[rank].outbox, 1 - rank, two.boxes[rank].inbox, 1);
      comm.wait_signal(1 - rank);
    });
  };
  if (nc::nccl_version() < 23003) {
    CHECK_THROWS_AS(capture(0), nc::usage_error);
    return;
  }
  const nc::graph graphs[] = {capture(0), capture(1)};
  for (const float round : {1.0F, 2.0F, 3.0F}) {
    const floats values(4, round);
    nc::copy(values, two.boxes[0].outbox, two.team[0].stream());
    two.team[0].stream().synchronize();
    for (const std::size_t rank : {0U, 1U}) graphs[rank].launch(two.team[rank].stream());
    CHECK(two.received(1) == floats{0, round, round, round, round, 0});
  }
  two.team.verify();
}

TEST_CASE("a graph puts at every launch, from NCCL 2.30.3 on", "[gpu]") {
  const int version = GENERATE(23207, 22907);
  if (support::on_simulator() || version == 23207) require_threads("threads_replay_puts", version);
}

NCCLPP_RANK_PROGRAM(threads_put_wrongly) {
  two_ranks two;
  const nc::communicator& comm = two.team[0];
  nc::window<float>& outbox = two.boxes[0].outbox;
  nc::window<float>& inbox = two.boxes[0].inbox;
  const std::size_t recorded = comm.history().size();

  for (const int peer : {-1, 2}) {
    CHECK_THROWS_AS(comm.put(outbox, peer, inbox, 0), nc::rank_error);
    CHECK_THROWS_AS(comm.signal(peer), nc::rank_error);
    CHECK_THROWS_AS(comm.wait_signal(peer), nc::rank_error);
  }
  for (const std::size_t offset : {std::size_t{3}, std::size_t{7}, SIZE_MAX, SIZE_MAX / 4 + 1}) {
    CHECK_THROWS_AS(comm.put(outbox, 1, inbox, offset), nc::size_error);
  }
  const nc::device_span<int> integers{reinterpret_cast<int*>(outbox.data()), 4};
  CHECK_THROWS_AS(comm.put(nc::any_span{integers}, 1, inbox, 0), nc::usage_error);
  const nc::device_buffer<float> outside{comm.device(), 4};
  CHECK_THROWS_AS(comm.put(outside, 1, inbox, 0), nc::pointer_error);
  CHECK_THROWS_AS(comm.put(inbox.subspan(0, 4), 0, inbox, 2), nc::overlap_error);
  CHECK_THROWS_AS(comm.put(outbox, 1, two.boxes[1].inbox, 0), nc::usage_error);
  const nc::window<float> empty;
  CHECK_THROWS_AS(comm.put(outbox, 1, empty, 0), nc::usage_error);
  CHECK(comm.history().size() == recorded);

  comm.put(outbox, 1, inbox, 0);
  two.team[1].wait_signal(0);
  CHECK(two.received(1) == floats{1, 2, 3, 4, 0, 0});
}

TEST_CASE("a wrong one-sided call is a typed error, and leaves the communicator whole", "[gpu]") {
  require_threads("threads_put_wrongly", 23207);
}

NCCLPP_RANK_PROGRAM(threads_put_from_other_memory) {
  two_ranks two;
  nc::arena arenas[2];
  two.team.run([&](nc::communicator& comm) {
    arenas[comm.rank()] = nc::arena{comm, 1024};
    const nc::device_span<float> source = arenas[comm.rank()].allocate<float>(1);
    if (comm.rank() == 1) return comm.wait_signal(0);
    const floats seven{7};
    nc::copy(seven, source, comm.stream());
    comm.put(source, 1, two.boxes[0].inbox, 5);
  });
  CHECK(two.received(1) == floats{0, 0, 0, 0, 0, 7});

  const nc::communicator_ref borrowed[] = {nc::communicator_ref{two.team[0].native()},
                                           nc::communicator_ref{two.team[1].native()}};
  two.team.run([&](nc::communicator& comm) {
    const nc::communicator_ref& own = borrowed[comm.rank()];
    nc::window<int> slots{own, 2};
    const nc::communicator_ref again{comm.native()};
    again.put(slots.subspan(0, 1), 1 - comm.rank(), slots, 1, comm.stream());
    own.wait_signal(1 - comm.rank(), comm.stream());
    own.wait(comm.stream());
  });
}

TEST_CASE("a put may come from an arena, or go through a borrowed handle") {
  require_threads("threads_put_from_other_memory", GENERATE(23207, 23007));
}

NCCLPP_RANK_PROGRAM(signals_are_unavailable) {
  const auto id = self.from_root([] { return nc::unique_id::generate(); });
  const nc::communicator comm{id, self.rank(), 2, nc::device{self.device()}, patient()};
  if (nc::nccl_version() >= 22907) CHECK_THROWS_AS(comm.signal(0), nc::usage_error);
  nc::window<float> slots{comm, 2};
  if (slots.native() != nullptr && nc::nccl_version() >= 22907) SKIP("this network has windows");
  CHECK_THROWS_AS(comm.put(slots.subspan(0, 1), 0, slots, 1), nc::unsupported_error);
  CHECK_THROWS_AS(comm.signal(0), nc::unsupported_error);
  CHECK_THROWS_AS(comm.wait_signal(0), nc::unsupported_error);
  comm.barrier();
  comm.wait();
}

TEST_CASE("one-sided calls are unsupported on an older NCCL, and between unmapped GPUs", "[gpu]") {
  const std::string version = GENERATE("23207", "22809");
  if (!support::on_simulator() && version != "23207") return;
  support::launch_options options;
  options.time_limit = 30s;
  options.env = {{"NCCLPP_SIM_NCCL_VERSION", version}};
  options.rank_env = {{0, {{"NCCL_HOSTID", "first"}}}, {1, {{"NCCL_HOSTID", "second"}}}};
  support::require_ranks("signals_are_unavailable", 2, options);
}

NCCLPP_RANK_PROGRAM(threads_have_no_context) {
  ::setenv("NCCL_NUM_RMA_CTX", "0", 1);
  const two_ranks two;
  CHECK_THROWS_AS(two.team[0].signal(1), nc::unsupported_error);
  CHECK_FALSE(two.team.failed());
}

TEST_CASE("one-sided calls are unsupported if NCCL is to have no context for them") {
  require_threads("threads_have_no_context", 23207);
}

NCCLPP_RANK_PROGRAM(threads_miss_a_signal) {
  constexpr milliseconds deadline = 300ms;
  std::optional<two_ranks> two{std::in_place};
  const nc::communicator& comm = two->team[1];
  std::optional<nc::stream> other{std::in_place, comm.device()};
  comm.set_timeout(deadline);
  comm.wait_signal(0);
  std::vector<int> suspects;
  const ending waited = ending_of([&] {
    try {
      (void)two->boxes[1].inbox.to_host(*other);
    } catch (const nc::comm_error& failure) {
      suspects = failure.suspects();
      throw;
    }
  });
  CHECK(waited.type == "timeout_error");
  CHECK(suspects == std::vector{0});
  CHECK_THAT(waited.message, ContainsSubstring("wait_signal #1 (from rank 0)") &&
                                 ContainsSubstring("never sent the signal"));
  CHECK(ending_of([&] { comm.wait(); }).type == "timeout_error");
  CHECK(ending_of([&] { comm.stream().synchronize(); }).type == "timeout_error");
  const ending destroyed = ending_of([&] { other.reset(), two.reset(); });
  if (support::under_sanitizer()) return;
  CHECK(waited.took() <= deadline + 2 * allowed_lateness);
  CHECK(destroyed.took() <= allowed_teardown + 2 * allowed_lateness);
}

TEST_CASE("a missing signal times out, and every wait, destructor and the process end", "[gpu]") {
  const std::string output = run_threads("threads_miss_a_signal", 23207);
  CHECK_THAT(output, !ContainsSubstring("misuse"));
}

NCCLPP_RANK_PROGRAM(threads_signal_without_set_up) {
  nc::team team{two_gpus(), patient()};
  nc::arena arenas[2];
  team.run([&](nc::communicator& comm) { arenas[comm.rank()] = nc::arena{comm, 1024}; });
  team.set_timeout(200ms);
  const ending result = ending_of([&] { team[0].signal(1); });
  CHECK(result.type == "timeout_error");
  CHECK_THAT(result.message, ContainsSubstring("until every rank has made one"));
}

TEST_CASE("a timeout says that before NCCL 2.32 the first one-sided call needs all ranks") {
  (void)run_threads("threads_signal_without_set_up", 23007);
}

support::launch_options job_of_three(const std::string& argument = {}) {
  support::launch_options options = verdict_tests::job_of(3, argument);
  options.env["NCCLPP_SIM_NCCL_VERSION"] = "23207";
  return options;
}

NCCLPP_RANK_PROGRAM(processes_put_around_a_ring) {
  nc::communicator comm = verdict_tests::join(self);
  const int next = (self.rank() + 1) % 3;
  const int previous = (self.rank() + 2) % 3;
  mailboxes own{comm};
  const nc::device_buffer<int> in{comm.device(), 1};
  nc::device_buffer<int> out{comm.device(), 1};
  // The sender has the put before the send, and the receiver has them the other way round.
  comm.put(own.outbox, next, own.inbox, 0);
  comm.send_recv(in, next, out, previous);
  comm.wait_signal(previous);
  CHECK(own.inbox.to_host(comm.stream())[0] == static_cast<float>(10 * previous + 1));
  // Nobody waits for these, and rank 0 has left before rank 2 sends its own.
  if (self.rank() == 2) self.get("closed");
  comm.signal(next);
  comm.verify();
  comm.close();
  if (self.rank() == 0) self.put("closed");
}

TEST_CASE("signals pair apart from sends, and need not be waited for") {
  support::launch_options options = job_of_three();
  options.env["NCCLPP_SIM_NCCL_VERSION"] = "23007";  // Its close() waits for no other rank.
  const support::outcomes ended = support::require_ranks("processes_put_around_a_ring", 3, options);
  CHECK_THAT(ended.report(), !ContainsSubstring("ncclpp: ") && !ContainsSubstring("misuse"));
}

// Rank 1 waits for a signal that does not come.
NCCLPP_RANK_PROGRAM(processes_miss_a_signal) {
  const nc::communicator comm = verdict_tests::join(self);
  const std::string& how = self.argument();
  const int rank = self.rank();
  mailboxes own{comm};
  const auto exchange = [&] {
    if (rank != 0) comm.put(own.outbox, (rank + 1) % 3, own.inbox, 0);
    comm.wait_signal((rank + 2) % 3);
  };
  std::optional<nc::graph> replay;
  if (how == "graph") {
    replay = nc::capture(comm.stream(), exchange);
    if (rank == 0) comm.signal(1);  // This one is not counted with those of graphs.
  }
  self.barrier();
  comm.set_timeout(300ms);
  caught_error::record(self, std::to_string(rank), [&] {
    if (how == "group") nc::group(exchange);
    if (how == "graph") replay->launch(comm.stream());
    if (how == "second" && rank == 0) comm.signal(1);
    if (how == "second" && rank == 1) comm.wait_signal(0), comm.wait_signal(0);
    if (how == "own" && rank == 1) comm.wait_signal(1);
    if (how == "own came" && rank == 1) {
      comm.signal(1);
      nc::group([&] { comm.wait_signal(1), comm.wait_signal(0); });
    }
    if (how == "barrier" || how == "wait and barrier") {
      if (rank == 1) comm.wait_signal(0);
      if (how != "barrier") comm.wait();
      comm.barrier();
    }
    verdict_tests::await_failure(comm);
  });
  self.barrier();
  std::_Exit(0);  // The teardown would only wait out its grace.
}

TEST_CASE("every rank of a job hears who has not sent a signal") {
  const std::string how =
      GENERATE("second", "group", "graph", "own", "own came", "barrier", "wait and barrier");
  support::ranks job{"processes_miss_a_signal", 3, job_of_three(how)};
  for (const char* rank : {"0", "1", "2"}) {
    const caught_error caught = caught_error::fetch(job.mail(), rank);
    CAPTURE(how, rank, caught.what);
    CHECK(caught.type == "timeout_error");
    CHECK(caught.suspects == (how == "own" ? "[1]" : "[0]"));
    CHECK_THAT(caught.what, ContainsSubstring("never sent the signal that rank 1 waits for"));
  }
  CHECK(job.wait().ok());
}

}  // namespace one_sided_test
}  // namespace runtime_test
