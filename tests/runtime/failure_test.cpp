// A failure is never silent: its cause is kept, thrown again, and handed to the handler first.

#include <atomic>

#include "machine.hpp"

namespace runtime_test {
namespace {

nc::options handled_by(std::function<void(const nc::error&)> handler) {
  nc::options options = patient();
  options.on_failure = std::move(handler);
  return options;
}

}  // namespace

TEST_CASE_METHOD(machine, "every later call throws the first cause") {
  two_ranks two;
  const nc::communicator& comm = two.comm;
  const nc::communicator_ref ref = comm;
  two.get_stuck();
  const ending first = ending_of([&] { comm.wait(); });
  REQUIRE(first.type == "timeout_error");
  comm.abort();
  sim::inject_async_error_on(0);

  const auto issued = sim::calls("ncclAllReduce");
  const std::vector<std::function<void()>> later = {
      [&] { comm.check(); },
      [&] { comm.wait(); },
      [&] { comm.wait(comm.stream()); },
      [&] { comm.all_reduce(two.x, nc::sum); },
      [&] { comm.barrier(); },
      [&] { comm.send(two.x, 1); },
      [&] { (void)comm.all_reduce_value(1, nc::sum); },
      [&] { (void)comm.split(0); },
      [&] { (void)comm.register_buffer(two.x); },
      [&] { (void)comm.native(); },
      [&] { ref.all_reduce(two.x, nc::sum); },
      [&] { nc::group([&] { comm.barrier(); }); },
      [&] { (void)nc::capture(comm.stream(), [&] { comm.barrier(); }); },
      [&] { comm.stream().synchronize(); },
      [&] { (void)two.x.to_host(comm.stream()); },
      [&] { (void)two.comm.release(); },
      [&] { two.comm.close(); }};
  for (std::size_t i = 0; i < later.size(); ++i) {
    const ending again = ending_of(later[i]);
    CAPTURE(i);
    CHECK(again.type == first.type);
    CHECK(again.message == first.message);
  }
  CHECK(sim::calls("ncclAllReduce") == issued);
  CHECK(logged() == std::vector{first.message});
}

TEST_CASE_METHOD(machine, "a timeout says which call, where, and on which rank and GPU") {
  two_ranks two;
  two.peer.all_reduce(two.y, nc::max, {}, {"train.cpp", 637});
  try {
    two.peer.wait(brief);
    FAIL("no error");
  } catch (const nc::timeout_error& e) {
    CHECK(e.operation() == "all_reduce");
    CHECK(std::string{e.where().file} == "train.cpp");
    CHECK(e.where().line == 637);
    CHECK(e.rank() == 1);
    CHECK(e.device() == 1);
    CHECK(e.suspects().empty());
  }
}

TEST_CASE_METHOD(machine, "the handler runs before the stuck kernels are released") {
  std::vector<std::string> seen;
  cudaStream_t stream = nullptr;
  two_ranks two{handled_by([&](const nc::error& failure) {
    std::this_thread::sleep_for(brief);
    seen.push_back(class_of(failure));
    seen.emplace_back(cudaGetErrorName(cudaStreamQuery(stream)));
  })};
  stream = two.comm.stream().native();
  two.get_stuck();
  CHECK(cudaStreamSynchronize(stream) == cudaSuccess);
  CHECK_THROWS_AS(two.comm.check(), nc::timeout_error);
  CHECK(seen == std::vector<std::string>{"timeout_error", "cudaErrorNotReady"});
  CHECK(logged().empty());
}

TEST_CASE_METHOD(machine, "a handler that does not return holds things up for two seconds") {
  std::promise<void> let_go;
  two_ranks two{handled_by([done = let_go.get_future().share()](auto&) { done.wait(); })};
  check_times_out(brief + 2s, [&] {
    two.get_stuck();
    CHECK(cudaStreamSynchronize(two.comm.stream().native()) == cudaSuccess);
    two.comm.check();
  });
  CHECK(logged("handler has not returned").size() == 1);
  let_go.set_value();
}

TEST_CASE_METHOD(machine, "a handler may throw, or be empty") {
  const bool throws = GENERATE(true, false);
  two_ranks two{throws ? handled_by([](auto&) { throw 1; }) : handled_by({})};
  two.get_stuck();
  CHECK_THROWS_AS(two.comm.wait(), nc::timeout_error);
  CHECK(logged().size() == (throws ? 1 : 0));
}

TEST_CASE_METHOD(machine, "a handler may ask the communicator about the failure") {
  const nc::communicator* comm = nullptr;
  std::string checked;
  std::string json;
  two_ranks two{handled_by([&](auto&) {
    checked = ending_of([&] { comm->check(); }).type;
    comm->abort();
    json = comm->history().to_json();
  })};
  comm = &two.comm;
  check_times_out(brief, [&] {
    two.get_stuck();
    two.comm.wait();
  });
  CHECK(checked == "timeout_error");
  CHECK_THAT(json, ContainsSubstring(R"("state":"failed")"));
}

TEST_CASE_METHOD(machine, "a team's handler runs once, before any member's kernel is released") {
  std::atomic<int> runs{0};
  std::atomic<std::uint64_t> aborts_before{0};
  {
    whole_team all{{0, 1, 2, 3}, handled_by([&](auto&) {
                     std::this_thread::sleep_for(brief);
                     aborts_before = sim::calls("ncclCommAbort");
                     ++runs;
                   })};
    all.on_each([](auto& comm, auto& x) { comm.all_reduce(x, nc::max); }, 1);
    CHECK_THROWS_AS(all.team.wait(brief), nc::timeout_error);
    CHECK_THROWS_AS(all.team.check(), nc::timeout_error);
  }
  CHECK(runs == 1);
  CHECK(aborts_before == 0);
  CHECK(sim::calls("ncclCommAbort") == 4);
}

TEST_CASE_METHOD(machine, "no member of a team takes a neighbour's abort for success") {
  whole_team all{{0, 1, 2, 3}};
  all.on_each([](auto& comm, auto& x) { comm.broadcast(x, 0); }, 1);
  std::vector<std::future<ending>> waits;
  waits.push_back(in_background([&] { all.team[2].wait(); }));
  waits.push_back(in_background([&] { all.team[2].stream().synchronize(); }));
  waits.push_back(in_background([&] { (void)all.x[3].to_host(all.team[3].stream()); }));
  CHECK(still_blocked(waits[0]));
  all.team[1].abort();
  for (auto& wait : waits) CHECK(wait.get().type == "peer_lost_error");
  CHECK(all.team.failed());
  CHECK_THROWS_AS(all.team.wait(), nc::aborted_error);
}

TEST_CASE_METHOD(machine, "an asynchronous error is a transport_error, long before the deadline") {
  nc::options options = patient();
  options.blocking = GENERATE(true, false);
  const ncclResult_t code = GENERATE(ncclRemoteError, ncclSystemError, ncclInternalError);
  two_ranks two{options};
  two.reduce_alone();
  sim::inject_async_error_on(0, code);
  const ending freed = ending_of([&] { two.comm.stream().synchronize(); });
  CHECK(freed.type == "transport_error");
  check_within(freed.took(), allowed_lateness);
  try {
    two.comm.wait();
    FAIL("no error");
  } catch (const nc::transport_error& e) {
    CHECK(e.code() == code);
    CHECK(logged() == std::vector<std::string>{e.what()});
  }
}

TEST_CASE_METHOD(machine, "an asynchronous error of an idle communicator is found") {
  two_ranks two;
  sim::inject_async_error_on(0);
  SECTION("by check, at once") { CHECK_THROWS_AS(two.comm.check(), nc::transport_error); }
  SECTION("by the watchdog") {
    CHECK(support::eventually([&] { return logged().size() == 1; }));
  }
}

TEST_CASE_METHOD(machine, "a sticky fault is a device_fault_error, wherever it is met") {
  std::promise<std::string> handled;
  two_ranks two{handled_by([&](const nc::error& e) { handled.set_value(class_of(e)); })};
  SECTION("by the watchdog") {
    two.reduce_alone();
    sim::inject_device_fault(0);
  }
  SECTION("by a wait") {
    two.reduce_alone();
    auto waiter = in_background([&] { two.comm.wait(); });
    CHECK(still_blocked(waiter));
    sim::inject_device_fault(0);
    CHECK(waiter.get().type == "device_fault_error");
  }
  SECTION("by the next call") {
    sim::inject_device_fault(0);
    CHECK_THROWS_AS(two.reduce_alone(), nc::device_fault_error);
  }
  auto type = handled.get_future();
  REQUIRE(type.wait_for(5s) == std::future_status::ready);
  CHECK(type.get() == "device_fault_error");
  CHECK_THROWS_AS(two.comm.check(), nc::device_fault_error);
  CHECK_THROWS_AS(two.comm.close(), nc::device_fault_error);
}

TEST_CASE_METHOD(machine, "a sticky fault on one member fails its team") {
  whole_team all{{0, 1}};
  sim::stall_collectives();
  all.on_each([](auto& comm, auto& x) { comm.all_reduce(x, nc::max); });
  sim::inject_device_fault(1);
  CHECK_THROWS_AS(all.team[0].wait(), nc::peer_lost_error);
  CHECK_THROWS_AS(all.team.wait(), nc::device_fault_error);
}

TEST_CASE_METHOD(machine, "a thread that forgets the group is told so") {
  if (NCCL_VERSION_CODE < 22200) SKIP("collectives connect on first use from NCCL 2.22");
  const auto check_hint = [](const nc::communicator& comm, nc::device_buffer<float>& x) {
    comm.set_timeout(brief);
    CHECK_THAT(check_times_out(brief, [&] { comm.all_reduce(x, nc::sum); }),
               ContainsSubstring("ncclpp::group"));
  };
  two_ranks two{patient(), /*connected=*/false};
  check_hint(two.comm, two.x);
  const nc::team team{{0, 1}};
  check_hint(team[1], two.y);
}

TEST_CASE_METHOD(machine, "ranks that both send before they receive are told so") {
  whole_team all{{0, 1}};
  std::vector<nc::device_buffer<float>> out;
  for (auto& comm : all.team) out.emplace_back(comm.device(), 8);
  const bool connected = GENERATE(false, true);
  if (connected) {
    all.on_each([&](auto& comm, auto& x) {
      const int other = 1 - comm.rank();
      comm.send_recv(x, other, out[static_cast<std::size_t>(comm.rank())], other);
    });
    all.team.wait();
  }
  all.team.set_timeout(brief);
  const std::string message = check_times_out(brief, [&] {
    all.team.run([&](nc::communicator& comm) {
      const auto rank = static_cast<std::size_t>(comm.rank());
      comm.send(all.x[rank], 1 - comm.rank());
      comm.recv(out[rank], 1 - comm.rank());
      comm.wait();
    });
  });
  CHECK_THAT(message, ContainsSubstring("send_recv"));
}

TEST_CASE_METHOD(machine, "waiting inside a group is refused, and harms nothing") {
  whole_team all{{0, 1}};
  nc::communicator& comm = all.team[0];
  nc::group([&] {
    CHECK_THROWS_AS(comm.wait(), nc::usage_error);
    CHECK_THROWS_AS(comm.wait(comm.stream()), nc::usage_error);
    CHECK_THROWS_AS(all.team.wait(), nc::usage_error);
    CHECK_THROWS_AS(comm.stream().synchronize(), nc::usage_error);
    CHECK_THROWS_AS(all.x[0].to_host(comm.stream()), nc::usage_error);
    CHECK_THROWS_AS(comm.split(0), nc::usage_error);
    CHECK_THROWS_AS(comm.close(), nc::usage_error);
    CHECK_THROWS_AS(lone_rank(), nc::usage_error);
    all.on_each([](auto& member, auto& x) { member.all_reduce(x, nc::sum); });
  });
  CHECK(all.x[0].to_host(comm.stream()) == floats(8, 2.0F));
}

}  // namespace runtime_test
