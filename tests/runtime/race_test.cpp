// A failure that comes in the middle of something else.

#include <ncclpp/detail/runtime/owned_comm.hpp>

#include "machine.hpp"

namespace runtime_test {
namespace {

namespace nd = nc::detail;

nd::owned_comm& state_of(const nc::communicator& comm) {
  return nd::as_owned(*nd::access::state(comm));
}

/// Has no memory for the log of calls.
struct full_channel final : nd::peer_channel {
  void note(const nd::noted_call*, std::size_t, std::size_t) override { throw std::bad_alloc{}; }
  void attach(std::weak_ptr<nd::channel_member>) override {}
  void confirm(bool) override {}
  bool verify() override { return true; }
  void note_native() override {}
  nd::fault explain(const nd::fault& seen) override { return seen; }
  std::string waiting_for() override { return {}; }
  void announce(const nd::fault&) override {}
  void await_abort_permission(milliseconds /*limit*/) override {}
  void leave() override {}
  bool peers_busy() override { return false; }
  std::shared_ptr<peer_channel> child(std::uint64_t, int, int, std::optional<nc::call_check>,
                                      const nd::child_role&) override {
    return nullptr;
  }
  std::vector<int> members(std::chrono::milliseconds) override { return {}; }
  [[nodiscard]] nc::peer process_of(int) const override { return {}; }
  bool await_next_collective() override { return false; }
  void publish_calls() override {}
};

}  // namespace

TEST_CASE_METHOD(machine,
                 "a close while a failure is being recorded does not pass for a clean one") {
  whole_team both{{0, 1}};
  sim::stall_collectives(0);
  both.on_each([](auto& comm, auto& data) { comm.all_reduce(data, nc::sum); });

  // The failing thread is held up just after it has begun.
  nd::owned_comm& first = state_of(both.team[0]);
  first.flags |= nd::comm_state::failing_flag;
  auto closing = in_background([&] { both.team[0].close(); });
  CHECK(still_blocked(closing, 200ms));
  CHECK_FALSE(first.left_channel);
  first.fail({nd::fault_kind::aborted, "aborted"});

  CHECK(closing.get().type == "aborted_error");
  CHECK_THROWS_AS(both.team[1].wait(), nc::comm_error);
  CHECK_THROWS_AS(both.x[1].to_host(both.team[1].stream()), nc::comm_error);
}

TEST_CASE_METHOD(machine, "a group is not launched if one communicator fails while another waits") {
  sim::set_nccl_version(GENERATE(22105, 22800));
  nc::options options = patient();
  options.check_calls = nc::call_check::strict;
  // A group takes its communicators in the order of their addresses.
  const bool lone_first = GENERATE(false, true);
  nc::communicator lone;
  if (lone_first) lone = lone_rank(0, options);
  whole_team both{{0, 1}, options};
  if (!lone_first) lone = lone_rank(0, options);
  nc::device_buffer<float> data{lone.device(), {1}};

  const auto launched = sim::calls("ncclAllReduce");
  auto grouped = in_background([&] {
    nc::group([&] {
      both.team[0].all_reduce(both.x[0], nc::sum);
      lone.all_reduce(data, nc::sum);
    });
  });
  REQUIRE(support::eventually([&] { return lone.history().size() == 1; }));
  CHECK(still_blocked(grouped));
  lone.abort();
  std::this_thread::sleep_for(1200ms);  // By now an old NCCL's handle has been freed.
  const ending late = ending_of([&] { both.team[1].all_reduce(both.x[1], nc::sum); });
  CAPTURE(late.message);
  CHECK(grouped.get().type == "aborted_error");
  CHECK(both.team[0].failed());
  CHECK(sim::calls("ncclAllReduce") <= launched + 1);  // Only rank 1's, if that was in time.
}

TEST_CASE_METHOD(machine, "a borrowed communicator's error in a group blames no owned rank") {
  nc::options options = patient();
  options.blocking = true;  // As the raw handle is, which it is grouped with.
  whole_team both{{0, 1}, options};
  ncclComm_t handle = nullptr;
  const int gpu = 2;
  REQUIRE(ncclCommInitAll(&handle, 1, &gpu) == ncclSuccess);
  {
    const nc::communicator_ref borrowed{handle};
    const nc::stream stream{nc::device{gpu}};
    nc::device_buffer<float> data{nc::device{gpu}, {1}};
    sim::fail("ncclBroadcast", ncclInvalidArgument);
    const auto calls = [&] {
      both.team[0].all_reduce(both.x[0], nc::sum);
      borrowed.broadcast(data, 0, stream);
    };
    CHECK_THROWS_AS(nc::group(calls), nc::nccl_error);
    REQUIRE(support::eventually([&] { return both.team[1].failed(); }));
    CHECK(suspects_of(both.team[1]).empty());
  }
  CHECK(ncclCommAbort(handle) == ncclSuccess);
}

TEST_CASE_METHOD(machine, "a wait does not return for a call that there was no memory to track") {
  full_channel full;
  two_ranks two;
  state_of(two.comm).calls.channel = &full;
  two.reduce_alone();
  CHECK_THROWS_AS(two.comm.wait(), nc::aborted_error);
}

TEST_CASE_METHOD(machine, "a captured call's parts taint nothing beyond its output") {
  const nc::stream other{nc::device{0}};
  const nc::device_buffer<float> in{nc::device{0}, floats(8, 1.0F)};
  nc::device_buffer<float> both{nc::device{0}, floats(16, 7.0F)};
  whole_team pair{{0, 1}};
  const std::vector<std::size_t> counts{4, 4};
  nc::device_buffer<float> theirs{nc::device{1}, 8};
  nc::group([&] {  // NCCL connects on first use, which a capture would not allow.
    pair.team[0].all_to_all_v(in, counts, pair.x[0], counts);
    pair.team[1].all_to_all_v(pair.x[1], counts, theirs, counts);
  });
  pair.team.wait();
  cudaStream_t stream = pair.team[0].stream().native();
  cudaGraph_t graph = nullptr;
  REQUIRE(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) == cudaSuccess);
  pair.team[0].all_to_all_v(in, counts, both.part(0, 2), counts);
  REQUIRE(cudaStreamEndCapture(stream, &graph) == cudaSuccess);
  REQUIRE(cudaGraphDestroy(graph) == cudaSuccess);
  pair.team.abort();
  CHECK_THROWS_AS(both.part(0, 2).to_host(other), nc::aborted_error);
  CHECK(both.part(1, 2).to_host(other) == floats(8, 7.0F));
}

}  // namespace runtime_test
