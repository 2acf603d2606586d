// A failure that travels through streams, groups and GPUs must not accuse those it passes.

#include <catch2/generators/catch_generators_range.hpp>

#include "machine.hpp"

namespace runtime_test {
namespace {

/// Three connected ranks, of which the last two exchange data.
struct exchanging : machine {
  explicit exchanging(const nc::options& options = patient()) : all{{0, 1, 2}, options} {
    for (auto& comm : all.team) inbox.emplace_back(comm.device(), 8);
    nc::group([&] { exchange(); });
    all.team.wait();
  }

  void send() {
    all.team[1].send(all.x[1], 2);
    all.team[2].send(all.x[2], 1);
  }
  void receive() {
    all.team[1].recv(inbox[1], 2);
    all.team[2].recv(inbox[2], 1);
  }
  void exchange() {
    send();
    receive();
  }
  void exchange_in_raw_group() {
    REQUIRE(ncclGroupStart() == ncclSuccess);
    exchange();
    const ncclResult_t ended = ncclGroupEnd();
    CHECK((ended == ncclSuccess || ended == ncclInProgress));
  }

  /// Whom the rank that took no part is told to blame.
  std::vector<int> accused() {
    REQUIRE(support::eventually([&] { return all.team[0].failed(); }));
    return suspects_of(all.team[0]);
  }

  whole_team all;
  std::vector<nc::device_buffer<float>> inbox;
};

nc::options in_either_mode() {
  nc::options options = patient();
  options.blocking = GENERATE(true, false) && abort_has_two_phases();
  return options;
}

}  // namespace

TEST_CASE_METHOD(machine, "a timeout accuses no rank of the communicator behind it") {
  const nc::stream shared{nc::device{0}};
  whole_team first{{0, 1}};
  whole_team second{{0, 2}};
  first.team[0].all_reduce(first.x[0], nc::sum, shared);
  second.team[0].all_reduce(second.x[0], nc::sum, shared);
  first.team[0].set_timeout(brief);
  REQUIRE(support::eventually([&] { return second.team[1].failed(); }));
  CHECK_THROWS_AS(second.team[0].check(), nc::timeout_error);
  try {
    second.team[1].check();
    FAIL("nothing was thrown");
  } catch (const nc::peer_lost_error& told) {
    CHECK(told.suspects().empty());
    CHECK_THAT(told.what(), ContainsSubstring("another communicator") &&
                                ContainsSubstring("timed out after 100 ms"));
  }
}

TEST_CASE_METHOD(machine, "of members that were grouped, the one with the error is accused") {
  GENERATE(range(0, 8));  // Their threads race to tell.
  whole_team all{{0, 1, 2}};
  sim::fail("ncclRecv", ncclInvalidArgument);
  const auto transfer = [&] {
    all.team[0].send(all.x[0], 1);
    all.team[1].recv(all.x[1], 0);
  };
  CHECK_THROWS_AS(nc::group(transfer), nc::nccl_error);
  REQUIRE(support::eventually([&] { return all.team[2].failed(); }));
  CHECK(suspects_of(all.team[2]) == std::vector{1});
}

TEST_CASE_METHOD(machine, "a fault of another GPU accuses no rank of the communicator behind it") {
  whole_team first{{0, 1}};
  whole_team second{{2, 3}};
  first.team[0].all_reduce(first.x[0], nc::sum);
  second.team[0].stream().wait_for(first.team[0].stream());
  second.team[0].all_reduce(second.x[0], nc::sum);
  sim::inject_device_fault(0);
  REQUIRE(support::eventually([&] { return second.team[1].failed(); }));
  CHECK(suspects_of(second.team[1]).empty());
}

TEST_CASE_METHOD(machine, "another GPU's error accuses nobody at third hand either") {
  whole_team first{{0, 1}};
  whole_team second{{2, 3}};
  whole_team third{{2, 3}};
  second.team[0].all_reduce(second.x[0], nc::sum);
  third.team[0].all_reduce(third.x[0], nc::sum, second.team[0].stream());
  sim::fail("ncclBroadcast", ncclInvalidArgument);
  const auto both = [&] {
    first.team[0].broadcast(first.x[0], 0);
    second.team[0].broadcast(second.x[0], 0);
  };
  CHECK_THROWS_AS(nc::group(both), nc::nccl_error);
  REQUIRE(support::eventually([&] { return second.team[1].failed() && third.team[1].failed(); }));
  CHECK(suspects_of(second.team[1]).empty());
  CHECK(suspects_of(third.team[1]).empty());
}

TEST_CASE("of a group that fails as a whole, the rank whose GPU is lost is accused") {
  exchanging ranks;
  sim::hang("ncclGroupEnd");
  auto calling = in_background([&] { nc::group([&] { ranks.exchange(); }); });
  REQUIRE(sim::wait_until_blocked("ncclGroupEnd"));
  sim::inject_device_fault(2);
  sim::release();
  const ending own = calling.get();
  CHECK(own.type == "device_fault_error");
  CHECK_THAT(own.message, ContainsSubstring("on GPU 2"));
  CHECK(ranks.accused() == std::vector{2});
}

TEST_CASE("a group that fails as a whole accuses nobody if no GPU is lost") {
  exchanging ranks;
  sim::fail("ncclGroupEnd", GENERATE(ncclUnhandledCudaError, ncclInvalidUsage));
  const ending own = ending_of([&] { nc::group([&] { ranks.exchange(); }); });
  CHECK(own.type == "nccl_error");
  CHECK_THAT(own.message, ContainsSubstring("its group failed"));
  CHECK(ranks.accused().empty());
}

TEST_CASE("a stalled exchange in the program's own groups accuses nobody") {
  exchanging ranks{in_either_mode()};
  const int first_to_time_out = GENERATE(1, 0);
  sim::stall_collectives();
  ranks.exchange_in_raw_group();
  ranks.exchange_in_raw_group();
  // The others would follow after their wait.
  ranks.all.team[0].all_reduce(ranks.all.x[0], nc::max);
  check_times_out(brief, [&] { ranks.all.team[first_to_time_out].wait(brief); });
  CHECK(ranks.accused().empty());
}

TEST_CASE("a long wait logs whom it is for, even where a timeout would accuse nobody") {
  nc::options options = patient();
  options.warn_after = brief;
  exchanging ranks{options};
  ranks.send();
  ranks.receive();
  CHECK(support::eventually([&] { return !ranks.logged(" for rank 2").empty(); }));
  CHECK(support::eventually([&] { return !ranks.logged(" for rank 1").empty(); }));
  ranks.all.team.abort();
}

}  // namespace runtime_test
