// What an engine exchanges: shares of a workspace, host values, and tensors in virtual memory.

#include <array>
#include <atomic>
#include <catch2/generators/catch_generators.hpp>
#include <diagnosis/jobs.hpp>
#include <support/virtual_memory.hpp>

#include "cases.hpp"

namespace cases {
namespace exchanges {

using ints = std::vector<int>;
using support::patient;

// Each rank has a slot of five rows in a workspace, the last rank's first. A row is two elements.
constexpr int slot = 5;
constexpr int width = 2;

struct workspace {
  explicit workspace(const participant& self)
      : expected(static_cast<std::size_t>(self.size * slot * width), -1),
        memory(self.device, expected) {
    for (int rank = 0; rank < self.size; ++rank)
      offsets.push_back((self.size - 1 - rank) * slot + 1);
  }

  void expect_share(int rank, int rows, int value) {
    std::fill_n(expected.begin() + offsets[static_cast<std::size_t>(rank)] * width, rows * width,
                value);
  }

  bool is_right(const participant& self) const {
    return memory.to_host(self.comm.stream()) == expected;
  }

  ints expected;
  nc::device_buffer<int> memory;
  std::vector<std::int64_t> offsets;
};

void place_shares(participant& self) {
  const nc::communicator& comm = self.comm;
  const auto rows_of = [](int rank) { return (rank + 2) % 3; };
  const auto own_of = [&](int value) {
    return ints(static_cast<std::size_t>(rows_of(self.rank) * width), value);
  };
  workspace all{self};
  workspace in_place{self};
  workspace at_root{self};
  std::vector<std::int16_t> rows;
  const int root = self.size - 1;
  for (int rank = 0; rank < self.size; ++rank) {
    rows.push_back(static_cast<std::int16_t>(rows_of(rank)));
    all.expect_share(rank, rows_of(rank), rank + 1);
    if (self.rank == root) at_root.expect_share(rank, rows_of(rank), rank + 1);
  }
  in_place.expected = all.expected;
  const nc::shares shares = nc::shares{rows, all.offsets}.times(width);
  const nc::device_buffer<int> own(self.device, own_of(self.rank + 1));
  nc::device_buffer<int> summed(self.device, own_of(0));
  nc::device_buffer<int> back(self.device, own_of(0));
  const auto own_place = in_place.memory.subspan(
      static_cast<std::size_t>(all.offsets[static_cast<std::size_t>(self.rank)] * width),
      own.size());

  comm.all_gather_v(own, all.memory, shares);
  nc::copy(own, own_place, comm.stream());
  comm.all_gather_v(own_place, in_place.memory, shares);
  comm.reduce_scatter_v(all.memory, summed, shares, nc::sum);
  comm.gather_v(own, at_root.memory, shares, root);
  comm.scatter_v(at_root.memory, back, shares, root);
  comm.wait();
  self.expect(all.is_right(self), "all_gather_v fills the shares and leaves the gaps");
  self.expect(in_place.is_right(self), "so it does in place");
  self.expect(at_root.is_right(self), "gather_v does so on the root alone");
  self.expect(summed.to_host(comm.stream()) == own_of(self.size * (self.rank + 1)),
              "reduce_scatter_v sums this rank's share");
  self.expect(back.to_host(comm.stream()) == own_of(self.rank + 1), "scatter_v undoes gather_v");
}

void exchange_inside_one_workspace(participant& self) {
  workspace both{self};
  std::vector<std::uint8_t> sent;
  ints received;
  ints behind;
  for (int peer = 0; peer < self.size; ++peer) {
    sent.push_back(static_cast<std::uint8_t>((self.rank + 2 * peer + 1) % 3));
    received.push_back((peer + 2 * self.rank + 1) % 3);
    behind.push_back(static_cast<int>(both.offsets[static_cast<std::size_t>(peer)]) + 2);
    both.expect_share(peer, sent.back(), 100 * self.rank + peer);
  }
  const ints before = both.expected;
  nc::copy(before, both.memory, self.comm.stream());
  self.comm.all_to_all_v(both.memory, nc::shares{sent, both.offsets}.times(width), both.memory,
                         nc::shares{received, behind}.times(width));
  both.offsets.assign(behind.begin(), behind.end());
  for (int peer = 0; peer < self.size; ++peer) {
    both.expect_share(peer, received[static_cast<std::size_t>(peer)], 100 * peer + self.rank);
  }
  self.expect(both.is_right(self), "all_to_all_v sends from some shares and receives into others");
}

/// It has padding, and no default constructor.
struct request {
  request(int from, int to) : kind(static_cast<char>(from)), weight(0.5 * to) {}
  bool operator==(const request& other) const {
    return kind == other.kind && weight == other.weight;
  }

  char kind;
  double weight;
};

std::string letters(int from, int to, std::size_t length) {
  std::string made(length, '\0');
  for (std::size_t i = 0; i < length; ++i) {
    made[i] = static_cast<char>(i % 251 + static_cast<std::size_t>(7 * from + to));
  }
  return made;
}

/// Makes the three calls with `value(from, to)`.
template <class Make>
void exchange_all_ways(participant& self, const std::string& what, Make value) {
  std::vector<decltype(value(0, 0))> of_all;
  auto sent = of_all;
  auto received = of_all;
  for (int rank = 0; rank < self.size; ++rank) {
    of_all.push_back(value(rank, 0));
    sent.push_back(value(self.rank, rank));
    received.push_back(value(rank, self.rank));
  }
  const int root = self.size / 2;
  self.expect(self.comm.broadcast_value(value(self.rank, 0), root) == value(root, 0),
              "broadcast_value of " + what);
  self.expect(self.comm.all_gather_value(value(self.rank, 0)) == of_all,
              "all_gather_value of " + what);
  self.expect(self.comm.all_to_all_value(sent) == received, "all_to_all_value of " + what);
}

void exchange_values(participant& self) {
  const auto length = [](int from, int to) { return std::size_t(from) * 3 + std::size_t(to); };
  exchange_all_ways(self, "structs", [](int from, int to) { return request{from, to}; });
  exchange_all_ways(self, "bools", [](int from, int to) { return (from + to) % 2 == 1; });
  exchange_all_ways(self, "large arrays", [](int from, int to) {
    std::array<int, 300> made{from};
    made.back() = to;
    return made;
  });
  exchange_all_ways(self, "strings, some empty",
                    [&](int from, int to) { return letters(from, to, length(from, to)); });
  exchange_all_ways(self, "strings around the size of the first collective", [&](int from, int to) {
    return letters(from, to, 95 + length(0, from + to) % 3);
  });
  exchange_all_ways(self, "vectors", [&](int from, int to) {
    return std::vector<request>(9 * length(from, to), request{from, to});
  });
  exchange_all_ways(self, "vectors of bool",
                    [&](int from, int to) { return std::vector<bool>(length(from, to), to != 1); });
  if (self.size > 3) return;
  exchange_all_ways(self, "one string that takes several collectives", [&](int from, int to) {
    return letters(from, to, from == self.size / 2 && to == 0 ? 4'300'001 : 1000);
  });
}

void exchange_beside_a_busy_stream(participant& self) {
  const auto exchange = [&] {
    exchange_all_ways(self, "strings beside a busy stream",
                      [](int from, int to) { return letters(from, to, 500); });
  };
  exchange();  // NCCL may wait for the GPU as it connects.
  const nc::stream busy{self.device};
  std::atomic<bool> done{false};
  const cudaHostFn_t hold = [](void* flag) {
    support::eventually([=] { return static_cast<std::atomic<bool>*>(flag)->load(); },
                        std::chrono::seconds{10});
  };
  self.expect(cudaLaunchHostFunc(busy.native(), hold, &done) == cudaSuccess, "the stream is held");
  exchange();
  self.expect(!busy.done(), "host values do not wait for another stream");
  done = true;
  busy.synchronize();
}

void use_virtual_memory(participant& self) {
  const support::segment memory{self.device.index()};
  const nc::device_span<float> across{memory.seam() - 8, 16};
  self.expect(across.device() == self.device, "virtual memory belongs to its GPU");
  const std::vector<float> own(16, static_cast<float>(self.rank + 1));
  nc::copy(own, across, self.comm.stream());
  self.comm.all_reduce(across, nc::sum);
  self.expect(across.to_host(self.comm.stream()) ==
                  std::vector<float>(16, static_cast<float>(self.triangle())),
              "a tensor in two mappings is summed");
}

std::vector<std::string> run_all(nc::communicator& comm, bool alone_in_process) {
  participant self{comm};
  const nc::device_guard guard{self.device};
  place_shares(self);
  exchange_inside_one_workspace(self);
  exchange_values(self);
  use_virtual_memory(self);
  // A process runs one host function at a time.
  if (alone_in_process) exchange_beside_a_busy_stream(self);
  return self.wrong;
}

NCCLPP_RANK_PROGRAM(exchanges) {
  nc::communicator comm = verdict_tests::join(self);
  CHECK(run_all(comm, true) == std::vector<std::string>{});
  comm.verify();
  self.barrier();
  try {
    self.rank() == 1 ? (void)comm.all_gather_value(1.0F) : (void)comm.all_gather_value(1);
    FAIL("an int passed for a float");
  } catch (const nc::call_mismatch_error& mismatch) {
    CHECK_THAT(mismatch.what(),
               verdict_tests::ContainsSubstring("Rank 0 passed int, and rank 1 passed float"));
    CHECK(mismatch.suspects() == ints{1});
    CHECK(mismatch.world_suspects() == ints{1});
  }
  CHECK(comm.failed());
  self.barrier();
}

TEST_CASE("shares, host values and virtual memory are right among three processes", "[gpu]") {
  support::launch_options launch = verdict_tests::job_of(3);
  launch.time_limit = std::chrono::seconds{45};
  // Otherwise the held stream may share a hardware queue with the communicator's.
  launch.env["CUDA_DEVICE_MAX_CONNECTIONS"] = "32";
  support::require_ranks("exchanges", 3, launch);
}

TEST_CASE("shares, host values and virtual memory are right in a team") {
  const int size = GENERATE(1, 2, 8);
  CAPTURE(size);
  if (nc::device::count() < size) SKIP("needs NCCLPP_SIM_DEVICES=" << size);
  ints devices;
  for (int rank = 0; rank < size; ++rank) devices.push_back(rank);
  nc::team team{devices, patient()};
  std::vector<std::vector<std::string>> wrong(devices.size());
  team.run([&](nc::communicator& comm) {
    wrong[static_cast<std::size_t>(comm.rank())] = run_all(comm, size == 1);
  });
  for (const auto& of_rank : wrong) CHECK(of_rank == std::vector<std::string>{});
  team.close();
}

}  // namespace exchanges
}  // namespace cases
