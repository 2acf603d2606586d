// Teardown ends: in any order, during unwinding, and when NCCL or the driver will not return.

#include <algorithm>
#include <array>
#include <numeric>

#include "machine.hpp"

namespace runtime_test {

TEST_CASE_METHOD(machine, "close and the destructor finish outstanding work") {
  two_ranks two;
  const nc::stream stream{nc::device{0}};
  const bool closes = GENERATE(true, false);
  two.comm.all_reduce(two.x, nc::sum, stream);
  auto end = in_background([&] { closes ? two.comm.close() : void(two.comm = {}); });
  CHECK(still_blocked(end));
  two.peer.all_reduce(two.y, nc::sum);
  CHECK(end.get().type == "success");
  CHECK(stream.done());
  CHECK(two.x.to_host(stream) == floats(8, 4.0F));
  CHECK(sim::calls("ncclCommAbort") == 0);
  CHECK(logged().empty());
}

TEST_CASE_METHOD(machine, "close reports a timeout once, and the destructor logs it") {
  two_ranks two;
  SECTION("close") {
    check_times_out(brief, [&] {
      two.get_stuck();
      two.comm.close();
    });
    CHECK_NOTHROW(two.comm.close());
  }
  SECTION("the destructor") {
    two.get_stuck();
    const ending destroyed = ending_of([&] { two.comm = {}; });
    CHECK(destroyed.type == "success");
    check_within(destroyed.took(), brief + allowed_lateness);
  }
  CHECK(logged("all_reduce #2").size() == 1);
}

TEST_CASE_METHOD(machine, "close reports what NCCL says, and still frees") {
  nc::communicator comm = lone_rank();
  sim::fail(GENERATE("ncclCommFinalize", "ncclCommDestroy"), ncclInternalError);
  CHECK_THROWS_AS(comm.close(), nc::nccl_error);
}

TEST_CASE_METHOD(machine, "a closed communicator and references to it refuse calls") {
  two_ranks two;
  const nc::communicator_ref ref = two.comm;
  two.comm.close();
  CHECK_FALSE(two.comm);
  CHECK_THROWS_AS(two.reduce_alone(), nc::usage_error);
  CHECK_THROWS_AS(two.comm.wait(), nc::usage_error);
  two.comm = {};
  CHECK_THROWS_AS(ref.barrier(), nc::usage_error);
  CHECK(ref.history().size() == 1);
}

TEST_CASE_METHOD(machine, "a failed communicator is aborted without waiting for its peers") {
  two_ranks two;
  two.reduce_alone();
  two.comm.abort();
  check_within(ending_of([&] { two.comm = {}; }).took(), 1s);
  CHECK(sim::calls("ncclCommFinalize") == 0);
}

TEST_CASE_METHOD(machine, "owners can be destroyed in any order, with work done or stuck") {
  const bool stuck = GENERATE(false, true);
  std::array<std::size_t, 4> order{};
  std::iota(order.begin(), order.end(), 0);
  do {
    CAPTURE(stuck, order);
    two_ranks two;
    std::optional<nc::stream> stream{nc::device{0}};
    std::optional<nc::device_buffer<float>> x{std::move(two.x)};
    std::optional graph{nc::capture(*stream, [&] { two.comm.all_reduce(*x, nc::max, *stream); })};
    graph->launch(*stream);
    stuck ? two.comm.set_timeout(1ms) : two.peer_reduces();
    const std::function<void()> destroy[] = {[&] { two.comm = {}; }, [&] { stream.reset(); },
                                             [&] { x.reset(); }, [&] { graph.reset(); }};
    for (const std::size_t next : order) check_within(ending_of(destroy[next]).took(), 1s);
  } while (std::next_permutation(order.begin(), order.end()));
  CHECK(logged().size() - logged("aborting the closed").size() == (stuck ? 24 : 0));
  CHECK(logged("abandoned").empty());
}

TEST_CASE_METHOD(machine, "one thread can destroy ranks, children and registrations in any order") {
  std::array<std::size_t, 4> order{};
  std::iota(order.begin(), order.end(), 0);
  do {
    CAPTURE(order);
    two_ranks parent;
    two_ranks child{parent.split()};
    nc::registration registered = parent.comm.register_buffer(parent.x);
    parent.both_reduce();
    child.both_reduce();
    const std::function<void()> destroy[] = {[&] { parent.comm = {}; }, [&] { parent.peer = {}; },
                                             [&] { child.comm = {}; }, [&] { registered = {}; }};
    for (const std::size_t next : order) check_within(ending_of(destroy[next]).took(), 1s);
  } while (std::next_permutation(order.begin(), order.end()));
  CHECK(logged().empty());
}

TEST_CASE_METHOD(machine, "unwinding aborts, and no owner waits out the deadline") {
  const nc::memory_kind kind =
      GENERATE(nc::memory_kind::standard, nc::memory_kind::pool, nc::memory_kind::nccl);
  two_ranks two;
  const auto train = [&] {
    const nc::communicator comm = std::move(two.comm);
    // All of these go before the communicator does.
    nc::device_buffer<float> data{comm.device(), 8, kind};
    const nc::pinned_buffer<float> staging(8);
    const nc::registration registered = comm.register_buffer(data);
    const nc::stream stream{comm.device()};
    comm.all_reduce(data, nc::max, stream);
    throw std::logic_error{"bad batch"};
  };
  check_within(ending_of([&] { CHECK_THROWS_AS(train(), std::logic_error); }).took(), 1s);
  CHECK(sim::calls("ncclCommAbort") == 1);
  CHECK(logged().empty());
}

TEST_CASE_METHOD(machine, "a buffer unwound under healthy work is freed only after that work") {
  two_ranks two;
  const std::size_t before = sim::live().allocations;
  const auto step = [&] {
    nc::device_buffer<float> data{nc::device{0}, floats(8, 9.0F)};
    two.comm.all_reduce(data, nc::max);
    throw std::logic_error{"caught nearby"};
  };
  CHECK_THROWS_AS(step(), std::logic_error);
  CHECK(sim::live().allocations == before + 1);
  two.peer_reduces();
  CHECK(two.y.to_host(two.peer.stream()) == floats(8, 9.0F));
  CHECK(support::eventually([&] { return sim::live().allocations == before; }));
  CHECK_NOTHROW(two.comm.wait());
}

TEST_CASE_METHOD(machine, "a team is aborted by unwinding") {
  const auto train = [] {
    whole_team all{{0, 1, 2}};
    all.team[1].all_reduce(all.x[1], nc::max);
    throw std::logic_error{"bad batch"};
  };
  check_within(ending_of([&] { CHECK_THROWS_AS(train(), std::logic_error); }).took(), 2s);
  CHECK(sim::calls("ncclCommAbort") == 3);
}

TEST_CASE_METHOD(machine, "unwinding aborts the rest of a team whose first member has closed") {
  const auto train = [] {
    whole_team all{{0, 1, 2}};
    all.team.set_timeout(5s);
    all.team[0].close();
    sim::stall_collectives();
    nc::group([&] {  // Matched, so that no verdict ends it in the abort's place.
      all.team[2].send(all.x[2], 1);
      all.team[1].recv(all.x[1], 2);
    });
    throw std::logic_error{"bad batch"};
  };
  check_within(ending_of([&] { CHECK_THROWS_AS(train(), std::logic_error); }).took(), 2s);
}

TEST_CASE_METHOD(machine, "a team that NCCL will not free is abandoned as soon as one rank") {
  whole_team all{{0, 1, 2, 3}};
  sim::hang("ncclCommDestroy");
  check_within(ending_of([&] { all.team.close(); }).took(), allowed_teardown);
  CHECK(logged("abandoned").size() == 4);
  sim::release();
}

TEST_CASE_METHOD(machine, "a communicator made and ended within a destructor closes in order") {
  struct cleanup {
    ~cleanup() { lone_rank().barrier(); }
  };
  const auto unwind = [] {
    const cleanup on_the_way;
    throw std::logic_error{"unrelated"};
  };
  CHECK_THROWS_AS(unwind(), std::logic_error);
  CHECK(sim::calls("ncclCommAbort") == 0);
}

TEST_CASE_METHOD(machine, "release keeps the handle until teardown has stopped using it") {
  two_ranks busy;
  nc::communicator comm = lone_rank();
  const nc::registration registered = comm.register_buffer(busy.x);
  busy.reduce_alone();
  sim::hang("ncclCommDeregister");
  ncclComm_t handle = nullptr;
  auto releasing = in_background([&] { handle = comm.release(); });
  CHECK(still_blocked(releasing, 300ms));
  sim::release();
  CHECK(releasing.get().type == "success");
  busy.peer_reduces();
  CHECK(ncclCommDestroy(handle) == ncclSuccess);
}

TEST_CASE_METHOD(machine, "teardown abandons what will not return, says so, and frees it later") {
  // Side by side on four GPUs, since each takes seconds.
  const std::array<const char*, 4> stuck_in{"ncclCommFinalize", "ncclCommAbort", "cudaFree", "*"};
  std::vector<nc::communicator> comms;
  comms.reserve(4);
  for (int gpu = 0; gpu < 4; ++gpu) comms.push_back(lone_rank(gpu));
  std::vector<std::future<ending>> closes;
  for (nc::communicator& comm : comms) {
    const int gpu = comm.device().index();
    sim::hang(stuck_in[static_cast<std::size_t>(gpu)], gpu);
    if (gpu == 1) sim::hang("ncclGroupEnd", gpu);  // The second phase of an abort.
    if (gpu == 1) comm.abort();
    closes.push_back(in_background([&comm] { comm.close(); }));
  }
  for (std::size_t gpu = 0; gpu < 4; ++gpu) {
    CAPTURE(stuck_in[gpu], logged());
    check_within(closes[gpu].get().took(), allowed_teardown);
    const std::string text = "abandoned the communicator of rank 0 on GPU " + std::to_string(gpu);
    // A close that has a failure to throw does not wait for the freeing.
    if (gpu == 1) support::eventually([&] { return !logged(text).empty(); }, 5s);
    const auto lines = logged(text);
    REQUIRE(lines.size() == 1);
    CHECK_THAT(lines[0], ContainsSubstring("has not returned"));
  }
  sim::release();
}

TEST_CASE_METHOD(machine, "one thread closes ranks in turn although finalize is a barrier") {
  sim::set_nccl_version(23207);
  std::vector<nc::communicator> comms;
  if (GENERATE(true, false)) {
    std::array<ncclComm_t, 4> handles{};
    REQUIRE(ncclCommInitAll(handles.data(), 4, nullptr) == ncclSuccess);
    for (ncclComm_t each : handles) comms.push_back(nc::communicator::adopt(each));
  } else {
    nc::options options = patient();
    options.blocking = GENERATE(true, false);
    nc::team team{{0, 1, 2, 3}, options};
    for (nc::communicator& each : team) comms.push_back(std::move(each));
  }
  for (nc::communicator& each : comms) check_within(ending_of([&] { each.close(); }).took(), 1s);
  // The last close has waited for all of them.
  CHECK(sim::live().communicators + sim::live().events == 0);
  CHECK(sim::calls("ncclCommAbort") == 0);
  CHECK(logged().empty());
}

TEST_CASE_METHOD(machine, "finalize does not wait for a rank in this process that has aborted") {
  sim::set_nccl_version(23207);
  two_ranks two;
  const bool aborts_first = GENERATE(true, false);
  if (aborts_first) two.peer.abort();
  check_within(ending_of([&] { CHECK_NOTHROW(two.comm.close()); }).took(), 1s);
  if (!aborts_first) two.peer.abort();
  two.peer = {};
  CHECK(support::eventually([] { return sim::live().communicators == 0; }, 5s));
  CHECK(logged("abandoned").empty());
}

TEST_CASE_METHOD(machine, "finalize has a deadline, whose passing is no failure") {
  sim::set_nccl_version(23207);
  std::array<ncclComm_t, 2> handles{};
  REQUIRE(ncclCommInitAll(handles.data(), 2, nullptr) == ncclSuccess);
  nc::communicator comm = nc::communicator::adopt(handles[0], unshared());
  comm.set_timeout(brief);
  REQUIRE(ncclCommAbort(handles[1]) == ncclSuccess);
  CHECK_NOTHROW(comm.close());
  CHECK(support::eventually([] { return sim::live().communicators == 0; }, 5s));
  CHECK(logged("timed out").empty());
  CHECK(logged("aborting the closed communicator of rank 0").size() == 1);
}

namespace {

/// Two ranks that can be closed, and the raw handles that an abort of them would reach.
two_ranks with_raw_handles(const std::string& how, std::vector<ncclComm_t>& raw) {
  if (how != "a released parent") {
    raw = raw_pair(how == "a raw parent" ? 1 : 0);
    if (how == "a raw parent") return adopted(raw_children(raw));
    return adopted(raw, how == "adopted" ? patient() : unshared());
  }
  nc::options options = patient();
  options.split_share = true;
  two_ranks parent{options};
  two_ranks child{parent.split()};
  raw = {parent.comm.release(), parent.peer.release()};
  return child;
}

}  // namespace

NCCLPP_RANK_PROGRAM(closes_during_a_raw_call) {
  const std::string& how = self.argument();
  sim::reset(2);
  sim::set_nccl_version(how == "an older NCCL" ? 22807 : 23207);
  if (how == "no fence allowed") setenv("NCCL_GRAPH_MIXING_SUPPORT", "0", 1);
  std::vector<ncclComm_t> raw;
  two_ranks two = with_raw_handles(how, raw);
  const std::array streams{nc::stream{nc::device{0}}, nc::stream{nc::device{1}}};
  const auto raw_sum = [&](std::size_t rank) {
    float* const data = (rank == 0 ? two.x : two.y).data();
    CHECK(ncclAllReduce(data, data, 8, ncclFloat, ncclSum, raw[rank], streams[rank].native()) == 0);
  };
  nc::group([&] {
    for (const std::size_t rank : {0U, 1U}) raw_sum(rank);
  });
  raw_sum(0);
  two.comm.set_timeout(brief);
  auto closed = in_background([&] { two.comm.close(); });
  if (how == "fenced") {
    CHECK(closed.get().type == "timeout_error");
    return;
  }
  std::this_thread::sleep_for(2300ms);  // Finalize gets two seconds at least.
  raw_sum(1);
  CHECK(two.x.to_host(streams[0]) == floats(8, 8.0F));
  CHECK(closed.get().type == "success");
  CHECK(sim::calls("ncclCommAbort") == 0);
}

TEST_CASE("the deadline of finalize ends no raw call unnoticed") {
  support::check_with_each_argument(
      "closes_during_a_raw_call", {"adopted", "a raw parent", "a released parent", "an older NCCL",
                                   "fenced", "no fence allowed"});
}

TEST_CASE_METHOD(machine, "before finalize is a barrier, close gives it time beside open ranks") {
  sim::set_nccl_version(22807);
  two_ranks two;
  sim::hang("ncclCommFinalize", 0);
  auto closed = in_background([&] { two.comm.close(); });
  CHECK(still_blocked(closed, 300ms));
  sim::release();
  CHECK(closed.get().type == "success");
}

NCCLPP_RANK_PROGRAM(resets_under_a_team) {
  sim::reset(2);
  {
    const nc::team team{{0, 1}, patient()};
    for (const int gpu : {1, 0}) {
      REQUIRE(cudaSetDevice(gpu) == cudaSuccess);
      REQUIRE(cudaDeviceReset() == cudaSuccess);
    }
    CHECK_THROWS_AS(team[0].barrier(), nc::error);
    std::this_thread::sleep_for(400ms);
    CHECK(team[1].failed());
  }
  CHECK(sim::calls("ncclCommAbort") == 0);
  CHECK_FALSE(sim::has_context(1));
}

TEST_CASE("a rank that fails through another finds that its GPU was reset") {
  const support::outcomes ended = support::require_ranks("resets_under_a_team", 1);
  INFO(ended.report());
  CHECK_FALSE(ended[0].printed("misuse"));
}

TEST_CASE_METHOD(machine, "finalize is not aborted while that would end a relative's work") {
  sim::set_nccl_version(23207);
  nc::options options = patient();
  options.split_share = true;
  two_ranks parent{options};
  two_ranks child{parent.split()};
  child.comm.set_timeout(brief);
  child.comm.close();
  std::this_thread::sleep_for(2200ms);
  CHECK(sim::calls("ncclCommAbort") == 0);
  parent.check_works();
}

TEST_CASE_METHOD(machine, "a destructor goes on although the driver answers nothing") {
  std::optional<nc::team> team{std::in_place, nc::device_list{0, 1, 2}, patient()};
  sim::hang("*");
  auto destroyed = in_background([&] { team.reset(); });
  CHECK_FALSE(still_blocked(destroyed, support::under_sanitizer() ? ample : allowed_teardown));
  CHECK(logged("abandoned").size() == 3);
  sim::release();
}

TEST_CASE_METHOD(machine, "init gives up although NCCL does not return") {
  nc::options options;
  options.connect_timeout = brief;
  sim::hang("ncclCommInitRankConfig");
  const ending gave_up = ending_of([&] { lone_rank(0, options); });
  CHECK(gave_up.type == "timeout_error");
  check_within(gave_up.took(), brief + allowed_teardown);
  CHECK(support::eventually([&] { return logged("abandoned").size() == 1; }));
}

TEST_CASE_METHOD(machine, "the handler can read the history of a communicator that is going") {
  const nc::communicator* going = nullptr;
  std::atomic<std::size_t> calls{0};
  nc::options options = patient();
  options.on_failure = [&](const nc::error&) { calls = going->history().size(); };
  two_ranks two{options};
  {
    const nc::communicator comm = std::move(two.comm);
    going = &comm;
    comm.all_reduce(two.x, nc::max);
    comm.set_timeout(brief);
  }
  CHECK(calls == 2);
}

}  // namespace runtime_test
