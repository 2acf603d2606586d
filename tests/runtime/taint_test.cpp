// An aborted kernel looks like success, so streams, events and memory must say otherwise.

#include "machine.hpp"

namespace runtime_test {
namespace {

void await_failure(const nc::communicator& comm) {
  REQUIRE(support::eventually([&] { return comm.failed(); }));
  const nc::device_guard guard{comm.device()};
  REQUIRE(cudaDeviceSynchronize() == cudaSuccess);
}

struct tainting : machine {
  nc::stream stream{nc::device{0}};
  nc::stream other{nc::device{0}};
  nc::device_buffer<float> input{nc::device{0}, floats(8, 5.0F)};
  two_ranks two;

  void enqueue_stuck() { two.comm.all_reduce(input, two.x, nc::max, stream); }
  void fail() {
    two.comm.abort();
    await_failure(two.comm);
  }
};

}  // namespace

TEST_CASE_METHOD(tainting, "a stream that carried failed work throws, and others do not") {
  enqueue_stuck();
  auto blocked = in_background([&] { stream.synchronize(); });
  CHECK(still_blocked(blocked));
  fail();
  CHECK(blocked.get().type == "aborted_error");
  CHECK_THROWS_AS(stream.synchronize(), nc::aborted_error);
  CHECK_THROWS_AS(stream.done(), nc::aborted_error);
  CHECK_THROWS_AS(nc::stream_ref{stream.native()}.synchronize(), nc::aborted_error);
  CHECK_THROWS_AS(input.to_host(stream), nc::aborted_error);
  CHECK_NOTHROW(other.synchronize());
  CHECK_NOTHROW(two.comm.stream().synchronize());
}

TEST_CASE_METHOD(tainting, "the default streams are tainted like any other") {
  const nc::stream_ref on = GENERATE(nc::stream_ref::null_stream(), nc::stream_ref::per_thread());
  two.comm.all_reduce(two.x, nc::max, on);
  fail();
  CHECK_THROWS_AS(input.to_host(on), nc::aborted_error);
  CHECK(two.y.to_host(on) == floats(8, 2.0F));
}

TEST_CASE_METHOD(tainting, "the output of failed work throws on any stream, its input on none") {
  enqueue_stuck();
  fail();
  floats host(8);
  CHECK_THROWS_AS(two.x.to_host(other), nc::aborted_error);
  CHECK_THROWS_AS(two.x.subspan(7, 1).to_host(other), nc::aborted_error);
  CHECK_THROWS_AS(nc::copy(two.x, host, other), nc::aborted_error);
  CHECK(input.to_host(other) == floats(8, 5.0F));
}

TEST_CASE_METHOD(tainting, "the output of a stuck call throws however many calls came after it") {
  enqueue_stuck();
  for (int i = 0; i < 1100; ++i) two.comm.barrier(stream);
  fail();
  CHECK_THROWS_AS(two.x.to_host(other), nc::aborted_error);
}

TEST_CASE_METHOD(tainting, "the output of a failed replay throws on any stream") {
  const nc::graph step = nc::capture(stream, [&] { enqueue_stuck(); });
  step.launch(stream);
  fail();
  CHECK_THROWS_AS(two.x.to_host(stream), nc::aborted_error);
  CHECK_THROWS_AS(two.x.to_host(other), nc::aborted_error);
}

TEST_CASE_METHOD(tainting, "results that were complete before the failure can be read") {
  two.both_reduce();
  REQUIRE(cudaStreamSynchronize(two.comm.stream().native()) == cudaSuccess);
  two.comm.all_reduce(input, nc::max, stream);
  two.comm.set_timeout(brief);
  await_failure(two.comm);
  CHECK(two.x.to_host(two.comm.stream()) == floats(8, 2.0F));
}

TEST_CASE_METHOD(tainting, "an event throws if it was recorded after the failed work") {
  nc::event before{nc::device{0}};
  nc::event after{nc::device{0}};
  before.record(stream);
  enqueue_stuck();
  after.record(stream);
  fail();
  CHECK_NOTHROW(before.synchronize());
  CHECK_THROWS_AS(after.synchronize(), nc::aborted_error);
  CHECK_THROWS_AS(after.done(), nc::aborted_error);
  other.wait_for(before);
  CHECK_NOTHROW(other.synchronize());
  other.wait_for(after);
  CHECK_THROWS_AS(other.synchronize(), nc::aborted_error);
}

TEST_CASE_METHOD(tainting, "streams that wait for failed work throw, through any chain") {
  const nc::stream too_early{nc::device{0}};
  const nc::stream elsewhere{nc::device{2}};
  too_early.wait_for(stream);
  enqueue_stuck();
  {
    const nc::stream link{nc::device{0}};
    link.wait_for(stream);
    elsewhere.wait_for(link);
  }
  fail();
  CHECK_THROWS_AS(elsewhere.synchronize(), nc::aborted_error);
  CHECK_NOTHROW(too_early.synchronize());
}

TEST_CASE_METHOD(tainting, "a dependency on failed work is kept among thousands of older ones") {
  for (int i = 0; i < 4200; ++i) nc::stream{nc::device{0}}.wait_for(other);
  enqueue_stuck();
  other.wait_for(stream);
  fail();
  CHECK_THROWS_AS(other.synchronize(), nc::aborted_error);
}

TEST_CASE_METHOD(tainting, "another communicator does not pass garbage on") {
  const nc::communicator next = lone_rank();
  enqueue_stuck();
  SECTION("a call that was already behind the failed work fails") {
    next.all_reduce(two.x, input, nc::sum, stream);
    fail();
    CHECK_THROWS_AS(next.wait(), nc::aborted_error);
    CHECK_THROWS_AS(input.to_host(other), nc::aborted_error);
  }
  SECTION("a later call on that stream is refused") {
    fail();
    CHECK_THROWS_AS(next.all_reduce(two.x, input, nc::sum, stream), nc::aborted_error);
    CHECK_THROWS_AS(next.wait(stream), nc::aborted_error);
    CHECK(next.all_reduce_value(3, nc::sum) == 3);
  }
  SECTION("a later call that reads the garbage on another stream is refused") {
    fail();
    CHECK_THROWS_AS(next.all_reduce(two.x, input, nc::sum, other), nc::aborted_error);
  }
}

TEST_CASE_METHOD(tainting, "a call that is still connecting behind failed work fails too") {
  two_ranks next{patient(), /*connected=*/false};
  enqueue_stuck();
  auto connecting = in_background([&] {
    next.comm.all_reduce(two.x, next.x, nc::max, stream);
    next.comm.wait();
  });
  REQUIRE(support::eventually([&] { return next.comm.history().size() == 1; }));
  // By the time its peer comes, the failure is forgotten.
  two.comm.abort();
  CHECK_THROWS_AS(two.comm.close(), nc::aborted_error);
  next.peer.set_timeout(brief);
  (void)ending_of([&] { next.peer_reduces(); });
  CHECK(connecting.get().type == "aborted_error");
}

TEST_CASE_METHOD(machine, "no kernel is released while the ranks behind it are being warned") {
  const nc::stream shared{nc::device{0}};
  std::promise<std::pair<std::uint64_t, clock::time_point>> aborts_so_far;
  nc::options slow_to_answer = patient();
  slow_to_answer.on_failure = [&](const nc::error&) {
    std::this_thread::sleep_for(50ms);
    const std::uint64_t aborts = sim::calls("ncclCommAbort");
    aborts_so_far.set_value({aborts, clock::now()});
  };
  whole_team first{{0, 1}};
  whole_team second{{0, 2}, slow_to_answer};
  sim::stall_collectives(1);
  for (whole_team* each : {&first, &second}) {
    nc::group([&] {
      each->team[0].all_reduce(first.x[0], nc::sum, shared);
      each->team[1].all_reduce(each->x[1], nc::sum);
    });
  }
  const clock::time_point start = clock::now();
  first.team.abort();
  CHECK_THROWS_AS(second.x[1].to_host(second.team[1].stream()), nc::comm_error);
  const auto [aborts, counted_at] = aborts_so_far.get_future().get();
  // On a busy machine the ranks' 200 ms may have run out.
  CHECK((aborts == 0 || between(start, counted_at) >= 200ms));
}

TEST_CASE_METHOD(machine,
                 "the stream of a native handle is tainted however many others were used") {
  const nc::communicator comm = lone_rank();
  nc::device_buffer<float> data{comm.device(), floats(8, 1.0F)};
  (void)comm.native();
  std::vector<nc::stream> others;
  for (int i = 0; i < 40; ++i) {
    comm.all_reduce(data, nc::sum, others.emplace_back(comm.device()));
    comm.wait();
  }
  comm.abort();
  CHECK_THROWS_AS(comm.stream().synchronize(), nc::aborted_error);
}

TEST_CASE_METHOD(machine, "a child that nobody takes raises no flags behind its parent's back") {
  nc::options sharing = patient();
  sharing.split_share = true;
  two_ranks two{sharing};
  sim::fail("ncclCommCount", ncclSystemError);
  auto other = in_background([&] { (void)two.peer.split(0); });
  const ending own = ending_of([&] { (void)two.comm.split(0); });
  REQUIRE((own.type == "success") != (other.get().type == "success"));
  const bool first = own.type != "success";
  const ending alone = ending_of([&] {
    first ? two.reduce_alone() : two.peer_reduces();
    (first ? two.comm : two.peer).wait(1s);
  });
  CHECK(alone.type == "aborted_error");
}

TEST_CASE_METHOD(machine, "a child is not born with abort flags that its parent has raised") {
  nc::options sharing = patient();
  sharing.split_share = true;
  const nc::communicator parent = lone_rank(0, sharing);
  sim::hang("ncclCommCount");  // NCCL has made the child, and the watchdog does not know it yet.
  auto splitting = in_background([&] { (void)parent.split(0); });
  REQUIRE(sim::wait_until_blocked("ncclCommCount"));
  parent.abort();
  CHECK(support::eventually([] { return sim::calls("ncclCommAbort") == 1; }));
  sim::release();
  CHECK(splitting.get().type == "aborted_error");
}

TEST_CASE_METHOD(tainting, "a failure is forgotten once it is thrown and its communicator gone") {
  enqueue_stuck();
  fail();
  SECTION("thrown first") {
    CHECK_THROWS_AS(stream.synchronize(), nc::aborted_error);
    CHECK_THROWS_AS(stream.synchronize(), nc::aborted_error);
    two.comm = {};
  }
  SECTION("gone first") {
    two.comm = {};
    CHECK_THROWS_AS(two.x.to_host(stream), nc::aborted_error);
  }
  const nc::communicator recovered = lone_rank();
  recovered.all_reduce(input, two.x, nc::sum, stream);
  CHECK(two.x.to_host(stream) == floats(8, 5.0F));
}

TEST_CASE_METHOD(tainting, "a new stream or buffer does not inherit a failure with an address") {
  sim::reuse_stream_handles();
  enqueue_stuck();
  fail();
  cudaStream_t old_handle = stream.native();
  { const nc::stream destroyed = std::move(stream); }
  { const nc::device_buffer<float> freed = std::move(two.x); }
  const nc::stream fresh{nc::device{0}};
  REQUIRE(fresh.native() == old_handle);
  const nc::device_buffer<float> memory{nc::device{0}, floats(8, 7.0F)};
  CHECK(memory.to_host(fresh) == floats(8, 7.0F));
}

TEST_CASE_METHOD(tainting, "a wait that began before a failure was forgotten still throws it") {
  nc::event after{nc::device{0}};
  enqueue_stuck();
  sim::hold(stream.native());  // A long kernel behind the collective.
  after.record(stream);
  std::vector<std::future<ending>> waits;
  waits.push_back(in_background([&] { stream.synchronize(); }));
  waits.push_back(in_background([&] { (void)two.x.to_host(stream); }));
  waits.push_back(in_background([&] { after.synchronize(); }));
  CHECK(still_blocked(waits[0], 2 * brief));
  two.comm.abort();
  CHECK_THROWS_AS(two.comm.close(), nc::aborted_error);
  CHECK_NOTHROW(other.synchronize());
  sim::release();
  for (auto& wait : waits) CHECK(wait.get().type == "aborted_error");
  CHECK_NOTHROW(stream.synchronize());
}

}  // namespace runtime_test
