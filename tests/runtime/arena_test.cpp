// Arenas, windows, and what the host does for the program's own kernels. The simulator runs no
// kernel, so a host function that waits as NCCL's barrier does takes its place. kernel_faults.cu
// has real ones.

#include <atomic>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstdlib>
#include <ncclpp/detail/call/kernel_call.hpp>
#include <optional>

#include "thread_ranks.hpp"

namespace runtime_test {
namespace arena_test {

using Catch::Matchers::ContainsSubstring;

constexpr std::size_t arena_bytes = 1 << 16;

/// A team with an arena for each member.
struct two_arenas {
  explicit two_arenas(const nc::options& options = patient())
      : team{{0, support::on_simulator() ? 1 : 0}, options} {
    team.run([&](nc::communicator& comm) { arenas[comm.rank()] = nc::arena{comm, arena_bytes}; });
  }

  std::string mismatch() const {
    const ending result = ending_of([&] { team.verify(); });
    CHECK(result.type == "call_mismatch_error");
    return result.message;
  }

  nc::team team;
  nc::arena arenas[2];
};

/// The results of some calls on an arena's memory, one after the other.
floats use_arena(const nc::communicator& comm, nc::arena& arena) {
  (void)arena.allocate<char>(3);
  const nc::device_span<float> sums = arena.allocate<float>(3);
  const nc::device_span<float> parts = arena.allocate<float>(2);
  const nc::device_span<float> untouched = arena.allocate<float>(1);
  const floats own(3, static_cast<float>(comm.rank() + 1));
  nc::copy(own, sums, comm.stream());
  nc::copy(sums.subspan(0, 1), parts.part(comm.rank(), 2), comm.stream());
  comm.all_reduce(sums, nc::sum);
  comm.all_gather(parts.part(comm.rank(), 2), parts);
  comm.reduce_scatter(parts, parts.part(comm.rank(), 2), nc::sum);
  comm.all_gather(parts.part(comm.rank(), 2), parts);
  comm.wait();
  floats all;
  for (const auto& each : {sums, parts, untouched}) {
    for (const float value : each.to_host(comm.stream())) all.push_back(value);
  }
  return all;
}

const floats expected_of_arena{3, 3, 3, 2, 4, 0};

NCCLPP_RANK_PROGRAM(threads_use_an_arena) {
  two_arenas two;
  CHECK(two.arenas[0].symmetric() == (nc::nccl_version() >= 22907));
  floats results[2];
  two.team.run([&](nc::communicator& comm) {
    results[comm.rank()] = use_arena(comm, two.arenas[comm.rank()]);
  });
  two.team.verify();
  for (const floats& result : results) CHECK(result == expected_of_arena);

  two.arenas[0] = {};
  CHECK(two.team[0].history().back().kind == nc::call_kind::deregister);
  two.team.close();  // The other arena outlives its communicator.
}

TEST_CASE("an arena is a symmetric window where an abort can free one", "[gpu]") {
  const int version = GENERATE(23207, 22903, 22105);
  if (support::on_simulator() || version == 23207) require_threads("threads_use_an_arena", version);
}

NCCLPP_RANK_PROGRAM(processes_use_an_arena) {
  const auto id = self.from_root([] { return nc::unique_id::generate(); });
  nc::communicator comm{id, self.rank(), self.size(), nc::device{self.device()}, patient()};
  nc::arena arena{comm, arena_bytes};
  if (support::on_simulator()) CHECK_FALSE(arena.symmetric());  // A real network may allow one.
  CHECK(use_arena(comm, arena) == expected_of_arena);
}

TEST_CASE("an arena works between hosts, where NCCL makes no window", "[gpu]") {
  support::launch_options options;
  options.time_limit = 30s;
  options.env = {{"NCCLPP_SIM_NCCL_VERSION", "23207"}};
  options.rank_env = {{0, {{"NCCL_HOSTID", "first"}}}, {1, {{"NCCL_HOSTID", "second"}}}};
  support::require_ranks("processes_use_an_arena", 2, options);
}

TEST_CASE("an arena hands out aligned memory until it is full", "[gpu]") {
  const nc::team team{{0}, patient()};
  nc::arena arena{team[0], 1000};
  const nc::device_span<char> first = arena.allocate<char>(257);
  CHECK(arena.allocate<double>(0).empty());
  CHECK(arena.used() == 512);
  CHECK_THROWS_AS(arena.allocate<float>(123), nc::out_of_memory_error);
  CHECK_THROWS_AS(arena.allocate<float>(~std::size_t{0} / 2), nc::size_error);
  const nc::device_span<float> second = arena.allocate<float>(122);
  CHECK(static_cast<void*>(second.data()) == first.data() + 512);
  CHECK(second.device() == team[0].device());
  CHECK(second.to_host(team[0].stream()) == floats(122, 0.0F));
  CHECK(arena.used() == arena.capacity());
  CHECK_THROWS_AS(arena.allocate<char>(1), nc::out_of_memory_error);
  CHECK_NOTHROW(team.verify());
}

TEST_CASE("an arena is refused where it cannot be made or used") {
  nc::team team{{0}, patient()};
  CHECK_THROWS_AS(nc::arena(team[0], 0), nc::size_error);
  CHECK_THROWS_AS(nc::arena(team[0], ~std::size_t{0}), nc::size_error);
  CHECK_THROWS_AS(nc::arena(team[0], std::size_t{1} << 50U), nc::out_of_memory_error);
  CHECK_THROWS_AS(nc::arena(nc::communicator{}, 8), nc::usage_error);
  nc::group([&] { CHECK_THROWS_AS(nc::arena(team[0], 8), nc::usage_error); });
  CHECK_THROWS_AS(nc::arena{}.allocate<int>(1), nc::usage_error);

  const nc::communicator_ref borrowed{team[0].native()};
  CHECK(nc::arena(borrowed, 8).allocate<int>(2).size() == 2);
  nc::arena arena{team[0], 8};
  team.abort();
  CHECK_THROWS_AS(arena.allocate<int>(1), nc::aborted_error);
}

TEST_CASE("an address tells its arena, its offset and the padding behind it") {
  const nc::team team{{0}, patient()};
  const auto place_of = [&](const auto& memory) {
    const nc::detail::arena_place found = nc::detail::find_in_arena(
        *nc::detail::access::state(team[0]), {memory.data(), memory.size_bytes()});
    return std::vector<std::size_t>{found.arena, found.offset, found.padding};
  };
  using numbers = std::vector<std::size_t>;
  std::optional<nc::arena> first{std::in_place, team[0], 1024};
  nc::arena second{team[0], 1024};
  const auto a = first->allocate<float>(64);
  const auto b = first->allocate<float>(10);
  const auto c = second.allocate<float>(1);
  CHECK(place_of(a) == numbers{1, 0, 0});
  CHECK(place_of(b) == numbers{1, 256, 216});
  CHECK(place_of(b.subspan(1, 8)) == numbers{1, 260, 0});
  CHECK(place_of(nc::device_buffer<float>{team[0].device(), 8}) == numbers{0, 0, 0});
  first.reset();
  CHECK(place_of(b) == numbers{0, 0, 0});
  CHECK(place_of(c) == numbers{2, 0, 252});
}

TEST_CASE("one thread allocates for a whole team, even where calls are checked strictly") {
  nc::options strict = patient();
  strict.check_calls = nc::call_check::strict;
  two_arenas two{strict};
  nc::device_span<float> data[2];
  for (const int rank : {0, 1}) data[rank] = two.arenas[rank].allocate<float>(8);
  nc::group([&] {
    for (const int rank : {0, 1}) two.team[rank].all_reduce(data[rank], nc::sum);
  });
  CHECK_NOTHROW(two.team.verify());
}

TEST_CASE_METHOD(two_arenas, "ranks that carve differently get a mismatch") {
  const std::string what = GENERATE("count", "type", "offsets");
  nc::arena others[2];
  team.run([&](nc::communicator& comm) { others[comm.rank()] = nc::arena{comm, arena_bytes}; });
  (void)arenas[0].allocate<float>(10);
  if (what == "count") (void)arenas[1].allocate<float>(11);
  if (what == "type") (void)arenas[1].allocate<int>(10);
  if (what == "offsets") (void)others[1].allocate<float>(10);
  CHECK_THAT(mismatch(), ContainsSubstring("disagree on the " + what) &&
                             ContainsSubstring("allocate #") &&
                             ContainsSubstring("(10 x float32) at arena_test.cpp"));
}

TEST_CASE("arenas of different sizes are a mismatch") {
  nc::team team{{0, 1}, patient()};
  const ending result = ending_of([&] {
    team.run([](nc::communicator& comm) {
      const nc::arena arena{comm, comm.rank() == 0 ? 1024U : 2048U};
      comm.verify();
    });
  });
  CHECK(result.type == "call_mismatch_error");
  CHECK_THAT(result.message, ContainsSubstring("arena #1 (2048 x uint8)"));
}

TEST_CASE_METHOD(two_arenas, "ranks that pass different parts of an arena get a mismatch") {
  const std::string call = GENERATE("all_reduce", "outside", "all_gather", "reduce_scatter");
  CAPTURE(call);
  nc::device_buffer<float> outside{team[1].device(), 8};
  nc::device_span<float> small[2];
  nc::device_span<float> large[2];
  for (const int rank : {0, 1}) {
    small[rank] = arenas[rank].allocate<float>(4);
    large[rank] = arenas[rank].allocate<float>(16).part(rank, 2);
  }
  if (call == "outside") large[1] = outside;
  (void)ending_of([&] {
    nc::group([&] {
      for (const int rank : {0, 1}) {
        if (call == "all_gather") {
          team[rank].all_gather(small[rank], large[rank]);
        } else if (call == "reduce_scatter") {
          team[rank].reduce_scatter(large[rank], small[rank], nc::sum);
        } else {
          team[rank].all_reduce(large[rank], nc::sum);
        }
      }
    });
  });
  CHECK_THAT(mismatch(), ContainsSubstring("the offsets in an arena or window of collective #"));
}

NCCLPP_RANK_PROGRAM(threads_use_a_window) {
  nc::team team{{0, support::on_simulator() ? 1 : 0}, patient()};
  if (nc::nccl_version() < 22700) {
    CHECK_THROWS_AS(nc::window<float>(team[0], 8), nc::unsupported_error);
    return;
  }
  nc::window<float> windows[2];
  floats results[2];
  team.run([&](nc::communicator& comm) {
    nc::window<float>& own = windows[comm.rank()] = nc::window<float>{comm, 3};
    const floats values(2, static_cast<float>(comm.rank() + 1));
    nc::copy(values, own.subspan(1, 2), comm.stream());
    comm.all_reduce(own, nc::sum);
    results[comm.rank()] = own.to_host(comm.stream());
  });
  team.verify();
  for (const floats& result : results) CHECK(result == floats{0, 3, 3});
  CHECK(windows[0].native() != nullptr);

  const nc::window<float> taken = std::move(windows[0]);
  CHECK(taken.size() == 3);
  CHECK_THROWS_AS(team[0].all_reduce(windows[0], nc::sum), nc::usage_error);
  CHECK_THROWS_AS(nc::window<float>(team[0], 0), nc::size_error);
}

TEST_CASE("a window is a buffer that starts as zeros", "[gpu]") {
  const int version = GENERATE(23207, 22809, 22105);
  if (support::on_simulator() || version == 23207) require_threads("threads_use_a_window", version);
}

/// A team whose members each have a window, and the host's half of a device communicator.
struct two_kernels {
  two_kernels() {
    team.run([&](nc::communicator& comm) {
      const auto count_in = [](std::atomic<int>& counter) {
        return [&counter](ncclComm_t) {
          ++counter;
          return ncclSuccess;
        };
      };
      resources[comm.rank()].emplace(nc::detail::access::state(comm), 1, count_in(created),
                                     count_in(destroyed), nc::call_site{});
      inbox[comm.rank()] = nc::window<float>{comm, 8};
    });
    abort_flag = resources[0]->abort_flag();
  }

  static nc::team with_device_api() {
    ::setenv("NCCLPP_SIM_NCCL_VERSION", "23207", 1);
    if (nc::nccl_version() != 23207) SKIP("the simulator is already running in this process");
    return nc::team{{0, 1}, patient()};
  }

  cudaError_t enqueue_stand_in(cudaStream_t stream) {
    const cudaHostFn_t wait = [](void* data) {
      auto& self = *static_cast<two_kernels*>(data);
      const auto aborted = [&] { return __atomic_load_n(self.abort_flag, __ATOMIC_SEQ_CST) != 0; };
      if (support::eventually([&] { return self.peer_arrived || aborted(); }, 20s)) ++self.ended;
    };
    return cudaLaunchHostFunc(stream, wait, this);
  }

  /// As device_communicator::launch does, on rank 0.
  void launch(cudaError_t result = cudaSuccess) {
    nc::detail::kernel_call<3> call{
        nc::detail::access::state(team[0]), {}, nc::call_site::current()};
    call.writes(nc::detail::unlocated_view(inbox[0]));
    call.reads(nc::detail::unlocated_view(in));
    call.writes(nc::detail::unlocated_view(out));
    call.submit(
        [&](cudaStream_t on) { return result != cudaSuccess ? result : enqueue_stand_in(on); });
  }

  /// As device_communicator::view and a launch of the program's own do.
  void launch_unseen(nc::stream_ref stream) {
    resources[0]->shared_comm()->expect_unseen_kernels({});
    REQUIRE(enqueue_stand_in(stream.native()) == cudaSuccess);
  }

  template <class Buffer>
  std::string reading(const Buffer& buffer) const {
    return ending_of([&] { (void)buffer.to_host(other); }).type;
  }

  std::atomic<int> created{0};
  std::atomic<int> destroyed{0};
  std::atomic<int> ended{0};
  std::atomic<bool> peer_arrived{false};
  const std::uint32_t* abort_flag = nullptr;
  nc::team team = with_device_api();
  nc::stream other{nc::device{0}};
  nc::device_buffer<float> in{nc::device{0}, 8};
  nc::device_buffer<float> out{nc::device{0}, 8};
  nc::window<float> inbox[2];
  std::optional<nc::detail::device_resources> resources[2];
};

TEST_CASE_METHOD(two_kernels, "a kernel is a call, and its resources are freed behind it") {
  CHECK(created == 2);
  launch();
  CHECK(team[0].history().back().kind == nc::call_kind::kernel);
  CHECK_FALSE(team[0].last_work().wait_for(20ms));
  nc::group([&] { CHECK_THROWS_AS(launch(), nc::usage_error); });
  peer_arrived = true;
  resources[0].reset();
  CHECK(ended == 1);
  CHECK(destroyed == 1);
  CHECK(*abort_flag == 0);
}

TEST_CASE_METHOD(two_kernels, "a call on another stream comes after a kernel") {
  launch();
  const nc::detail::optional_stream named{other};
  nc::detail::kernel_call<0> next{nc::detail::access::state(team[0]), named, {}};
  next.submit([](cudaStream_t) { return cudaSuccess; });
  CHECK_FALSE(team[0].last_work().wait_for(50ms));
  peer_arrived = true;
  team[0].last_work().wait();
  CHECK(ended == 1);
}

TEST_CASE_METHOD(two_kernels, "two kernels of one graph run in turn, on whatever streams") {
  const nc::stream_ref origin = team[0].stream();
  std::atomic<bool> second_ran{false};
  const nc::graph replay = nc::capture(origin, [&] {
    other.wait_for(origin);
    launch();
    const nc::detail::optional_stream named{other};
    nc::detail::kernel_call<0> next{nc::detail::access::state(team[0]), named, {}};
    const cudaHostFn_t note = [](void* flag) { *static_cast<std::atomic<bool>*>(flag) = true; };
    next.submit([&](cudaStream_t on) { return cudaLaunchHostFunc(on, note, &second_ran); });
    origin.wait_for(other);
  });
  replay.launch(origin);
  CHECK_FALSE(support::eventually([&] { return second_ran.load(); }, 100ms));
  peer_arrived = true;
  team[0].wait();
  CHECK(second_ran);
}

TEST_CASE_METHOD(two_kernels, "a work does not wait for later calls to free what it has kept") {
  const bool is_arena = GENERATE(false, true);
  nc::arena arenas[2];
  team.run([&](nc::communicator& comm) { arenas[comm.rank()] = nc::arena{comm, arena_bytes}; });
  const nc::communicator& comm = team[0];
  const nc::work finished = comm.last_work();
  nc::window<float> spare = std::exchange(inbox[0], {});
  launch();
  is_arena ? finished.keep(std::move(arenas[0])) : finished.keep(std::move(spare));
  CHECK(finished.done());
  CHECK(ended == 0);
  CHECK(comm.history().back().kind == nc::call_kind::kernel);
  peer_arrived = true;
  comm.wait();
  CHECK(comm.history().back().kind == nc::call_kind::deregister);
}

TEST_CASE_METHOD(two_kernels, "a copy cannot overtake any output of a captured kernel") {
  const nc::graph replay = nc::capture(team[0].stream(), [&] {
    launch();
    CHECK_THROWS_AS(nc::fill_zero(inbox[0], other), nc::usage_error);
    CHECK_THROWS_AS(nc::fill_zero(out, other), nc::usage_error);
  });
}

TEST_CASE_METHOD(two_kernels, "a stuck kernel times out, is freed, and has its outputs marked") {
  const bool captured = GENERATE(false, true);
  std::optional<nc::graph> replay;
  if (captured) replay = nc::capture(team[0].stream(), [&] { launch(); });
  captured ? replay->launch(team[0].stream()) : launch();
  team.set_timeout(100ms);
  const ending result = ending_of([&] { team[0].stream().synchronize(); });
  CHECK(result.type == "timeout_error");
  if (!captured) CHECK_THAT(result.message, ContainsSubstring("kernel #5 at arena_test.cpp"));
  CHECK(support::eventually([&] { return ended == 1; }, 10s));
  CHECK(reading(inbox[0]) == "timeout_error");
  CHECK(reading(out) == "timeout_error");
  CHECK(reading(in) == "success");
  resources[0].reset();
  CHECK(destroyed == 0);
}

TEST_CASE_METHOD(two_kernels, "a kernel that CUDA refuses fails every rank") {
  CHECK(ending_of([&] { launch(cudaErrorInvalidConfiguration); }).type == "cuda_error");
  CHECK(support::eventually([&] { return team[1].failed(); }));
}

TEST_CASE_METHOD(two_kernels, "a kernel that the program launches has a deadline in every wait") {
  const std::string wait = GENERATE("wait", "named stream", "window", "resources", "close");
  CAPTURE(wait);
  const nc::stream own{nc::device{0}};
  launch_unseen(wait == "wait" ? team[0].stream() : nc::stream_ref{own});
  team.set_timeout(100ms);
  (void)ending_of([&] {
    if (wait == "wait") team[0].wait();
    if (wait == "named stream") team[0].wait(own);
    if (wait == "window") inbox[0] = {};
    if (wait == "resources") resources[0].reset();
    if (wait == "close") team[0].close();
  });
  CHECK(team[0].failed());
  CHECK(support::eventually([&] { return ended == 1; }, 10s));
  if (wait != "window" && wait != "close") CHECK(reading(inbox[0]) == "timeout_error");
}

TEST_CASE("kernels are refused on an NCCL whose waits ignore an abort") {
  ::setenv("NCCLPP_SIM_NCCL_VERSION", "22903", 1);
  if (nc::nccl_version() != 22903) SKIP("the simulator is already running in this process");
  const nc::team team{{0}, patient()};
  CHECK_THROWS_AS(nc::detail::device_resources(nc::detail::access::state(team[0]), 1, {}, {}, {}),
                  nc::unsupported_error);
}

}  // namespace arena_test
}  // namespace runtime_test
