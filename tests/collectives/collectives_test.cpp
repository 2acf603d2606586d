// Runs the collective cases with ranks as threads, as one thread's groups, and as processes.

#include <fmt/core.h>

#include <catch2/generators/catch_generators.hpp>
#include <deque>
#include <ncclpp/team.hpp>
#include <numeric>
#include <support/library.hpp>
#include <support/support.hpp>

#include "cases.hpp"

namespace cases {
namespace {

using findings = std::vector<std::string>;
using support::patient;

nc::team team_of(int size) {
  if (nc::device::count() < size) SKIP("needs NCCLPP_SIM_DEVICES=" << size);
  std::vector<int> devices(static_cast<std::size_t>(size));
  std::iota(devices.begin(), devices.end(), 0);
  return nc::team{devices, patient()};
}

void add_all_data_cases(script& calls, const nc::communicator& comm) {
  const bool slow = !support::on_simulator() && comm.size() > 2;
  const placements which = slow ? placements::alternating : placements::both;
  add_reductions(calls, comm, which);
  add_movements(calls, comm, which);
  add_empty_calls(calls, comm);
}

void match_the_reference(participant& self) {
  script calls;
  add_all_data_cases(calls, self.comm);
  self.play(calls, self.comm.stream());
}

/// Those that take the native handle come late, because ranks then stop comparing their calls.
constexpr std::pair<const char*, void (*)(participant&)> all_cases[] = {
    {"512 doubles", sum_512_doubles},
    {"random data", match_the_reference},
    {"pre-multiplied sums", scale_by_factors},
    {"other element types", use_other_element_types},
    {"host values", reduce_host_values},
    {"barrier", meet_at_a_barrier},
    {"streams", use_every_kind_of_stream},
    {"memory", use_every_kind_of_memory},
    {"registration", register_memory},
    {"split and shrink", split_and_shrink},
    {"references", borrow_the_handle},
    {"send and recv for an older NCCL", fall_back_to_send_and_recv},
    {"release and adopt", release_and_adopt},
    {"a lone send", send_to_self_alone},
    // Last, because a raw ncclCommDestroy would deadlock with the other threads' next collective.
    {"a raw rank", join_a_raw_rank}};

/// Prints as it goes, so that the log of a rank that was killed says how far it came.
findings run_all_cases(nc::communicator& comm) {
  participant self{comm};
  const nc::device_guard guard{self.device};
  for (const auto& [name, run] : all_cases) {
    const auto start = support::clock::now();
    const std::size_t known = self.wrong.size();
    run(self);
    const std::chrono::duration<double> took = support::clock::now() - start;
    if (self.rank == 0)
      fmt::print(stderr, "{} ranks, {}: {:.2f} s\n", self.size, name, took.count());
    for (std::size_t i = known; i < self.wrong.size(); ++i) {
      fmt::print(stderr, "rank {}, {}: {}\n", self.rank, name, self.wrong[i]);
    }
  }
  return self.wrong;
}

void require_processes(int size) {
  support::launch_options options;
  options.time_limit = std::chrono::seconds{180};
  fmt::print("{}", support::require_ranks("collectives", size, options)[0].output);
}

constexpr std::size_t past_int_max = (std::size_t{1} << 31U) + 5;

/// All zeros but three marks, which the simulator keeps without using the memory.
struct long_buffer {
  static constexpr std::size_t marks[] = {0, past_int_max - 5, past_int_max - 1};

  long_buffer(const nc::communicator& comm, std::uint8_t mark)
      : bytes(comm.device(), past_int_max) {
    const std::vector<std::uint8_t> one{mark};
    nc::fill_zero(bytes, comm.stream());
    for (const std::size_t at : marks) nc::copy(one, bytes.subspan(at, 1), comm.stream());
    comm.stream().synchronize();
  }

  void check(const nc::communicator& comm, std::uint8_t mark) const {
    using values = std::vector<std::uint8_t>;
    CHECK(bytes.subspan(0, 2).to_host(comm.stream()) == values{mark, 0});
    CHECK(bytes.subspan(past_int_max - 6, 6).to_host(comm.stream()) ==
          values{0, mark, 0, 0, 0, mark});
  }

  nc::device_buffer<std::uint8_t> bytes;
};

}  // namespace

NCCLPP_RANK_PROGRAM(collectives) {
  const auto id = self.from_root([] { return nc::unique_id::generate(); });
  nc::communicator comm{id, self.rank(), self.size(), nc::device{self.device()}, patient()};
  CHECK(run_all_cases(comm) == findings{});
  self.barrier();
  comm.close();
}

TEST_CASE("collectives are right in one process", "[gpu]") { require_processes(1); }
TEST_CASE("collectives are right between two processes", "[gpu]") { require_processes(2); }
TEST_CASE("collectives are right among four processes", "[gpu]") { require_processes(4); }

TEST_CASE("collectives stay inside their buffers on one rank", "[memcheck]") {
  nc::communicator comm{nc::unique_id::generate(), 0, 1, nc::device{0}, patient()};
  CHECK(run_all_cases(comm) == findings{});
  comm.close();
}

TEST_CASE("collectives are right with a thread for each GPU") {
  const int size = GENERATE(1, 2, 3, 8);
  CAPTURE(size);
  nc::team team = team_of(size);
  std::vector<findings> wrong(static_cast<std::size_t>(size));
  team.run([&](nc::communicator& comm) {
    findings& own = wrong[static_cast<std::size_t>(comm.rank())];
    own = run_all_cases(comm);
  });
  for (const findings& of_rank : wrong) CHECK(of_rank == findings{});
  team.close();
}

TEST_CASE("collectives are right with one thread for all GPUs") {
  const int size = GENERATE(1, 2, 3, 8);
  CAPTURE(size);
  nc::team team = team_of(size);
  std::deque<script> scripts;
  for (const nc::communicator& comm : team) {
    add_all_data_cases(scripts.emplace_back(), comm);
    scripts.back().upload(comm.device());
  }
  REQUIRE(scripts[0].size() > 500);
  for (std::size_t i = 0; i < scripts[0].size(); ++i) {
    nc::group([&] {
      for (script& calls : scripts) calls.enqueue(i);
    });
  }
  team.wait();
  for (std::size_t rank = 0; rank < scripts.size(); ++rank) {
    CHECK(scripts[rank].verify(team[rank].stream()) == findings{});
  }
}

TEST_CASE("a count above 2^31 arrives whole on one rank", "[gpu][slow]") {
  const nc::team team = team_of(1);
  const nc::communicator& comm = team[0];
  const long_buffer x{comm, 7};
  long_buffer y{comm, 1};
  comm.all_reduce(x.bytes, y.bytes, nc::sum);
  y.check(comm, 7);
  y = long_buffer{comm, 1};
  comm.send_recv(x.bytes, 0, y.bytes, 0);
  y.check(comm, 7);
}

TEST_CASE("a count above 2^31 is summed between two ranks", "[slow]") {
  const nc::team team = team_of(2);
  long_buffer x[] = {{team[0], 3}, {team[1], 4}};
  nc::group([&] {
    for (const nc::communicator& comm : team) comm.all_reduce(x[comm.rank()].bytes, nc::sum);
  });
  for (const nc::communicator& comm : team) x[comm.rank()].check(comm, 7);
}

}  // namespace cases
