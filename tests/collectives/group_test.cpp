#include <catch2/matchers/catch_matchers_exception.hpp>
#include <future>
#include <thread>

#include "rig.hpp"

TEST_CASE_METHOD(two_ranks, "a group whose body throws issues nothing") {
  CHECK_THROWS_AS(nc::group([&] {
                    sum_all();
                    team[0].broadcast(x[0], 9);
                  }),
                  nc::rank_error);
  CHECK(sim::calls("ncclAllReduce") == 0);
  CHECK(sim::group_depth() == 0);
  nc::group([&] { sum_all(); });
  CHECK(first_on(0) == 3);
}

TEST_CASE_METHOD(two_ranks, "nested groups are issued by the outermost, less those that threw") {
  nc::group([&] {
    nc::group([&] { sum_all(); });
    const auto gives_up = [&] {
      sum_all();
      throw std::runtime_error("the program's own");
    };
    CHECK_THROWS_AS(nc::group(gives_up), std::runtime_error);
    CHECK_THROWS_AS(team[0].send_recv(x[0].part(0, 2), 1, x[0].part(1, 2), 9), nc::rank_error);
    sum_all();
    CHECK(sim::calls("ncclAllReduce") == 0);
  });
  CHECK(first_on(1) == 6);
  CHECK(sim::calls("ncclSend") == 0);
  CHECK_NOTHROW(nc::group([] {}));
}

#ifdef __x86_64__
// g++ refuses to compile a call of an always_inline function from here.
template <class Body>
[[gnu::target("arch=nehalem")]] static void group_for_another_processor(const Body& body) {
  nc::group(body);
}

TEST_CASE_METHOD(two_ranks, "a function that is compiled for another processor can have a group") {
  group_for_another_processor([&] { sum_all(); });
  CHECK(first_on(0) == 3);
}
#endif

TEST_CASE_METHOD(two_ranks, "a rank's transfers to itself pair up in order, and by their bytes") {
  const nc::communicator& comm = team[0];
  floats into(comm.device(), {0, 0, 0, 0});
  nc::device_buffer<double> one_double(comm.device(), 1);
  const auto send = [&](std::size_t count, nc::call_site where = nc::call_site::current()) {
    comm.send(x[0].subspan(0, count), 0, {}, where);
  };
  const auto recv = [&](std::size_t count, nc::call_site where = nc::call_site::current()) {
    comm.recv(into.subspan(count - 1, count), 0, {}, where);
  };
  const auto in_vain = [](auto calls) {
    CHECK_THROWS_AS(nc::group([&] { calls(), throw std::range_error{"no"}; }), std::range_error);
  };

  const std::string unpaired = "must be in one group";
  CHECK_ERROR(nc::usage_error, unpaired, nc::group([&] { send(1), send(1); }));
  CHECK_ERROR(nc::usage_error, unpaired, nc::group([&] { send(1), recv(1), recv(1); }));
  CHECK_ERROR(nc::usage_error, unpaired, nc::group([&] { send(1), in_vain([&] { recv(1); }); }));
  const std::string unequal = "4 bytes, and receives 8";
  CHECK_ERROR(nc::size_error, unequal, nc::group([&] { send(1), recv(2); }));
  CHECK_ERROR(nc::size_error, unequal, nc::group([&] { send(1), comm.recv(one_double, 0); }));
  CHECK_ERROR(nc::size_error, unequal, nc::group([&] { send(1), send(2), recv(2), recv(1); }));
  CHECK(sim::calls("ncclSend") == 0);

  nc::group([&] { send(2), comm.recv(one_double, 0); });
  nc::group([&] { recv(1), in_vain([&] { send(2); }), send(1); });
  nc::group([&] { send(1), send(2), recv(1), recv(2); });
  comm.wait();
  CHECK(into.to_host(comm.stream()) == std::vector<float>{1, 1, 1, 0});
}

TEST_CASE_METHOD(two_ranks, "a group works in the destructor of a thread_local") {
  std::thread{[&] {
    // Made before the storage of the thread's groups, and so destroyed after it.
    thread_local const nc::detail::at_scope_exit last{[this] { nc::group([&] { sum_all(); }); }};
    nc::group([&] { sum_all(); });
  }}.join();
  CHECK(first_on(0) == 6);
}

TEST_CASE_METHOD(two_ranks, "an owner destroyed in a group is released after the group is issued") {
  check_usable(team);
  const sim::resources before = sim::live();
  nc::group([&] {
    for (const nc::communicator& comm : team) {
      const nc::stream stream{comm.device()};
      const floats in(comm.device(), {5, 5, 5, 5});
      const floats factor(comm.device(), {2});
      comm.all_reduce(in, x[comm.rank()], nc::premul_sum{factor}, stream);
    }
    CHECK(sim::live().allocations == before.allocations + 4);
  });
  CHECK(first_on(0) == 20);
  CHECK(sim::live().allocations == before.allocations);
}

TEST_CASE_METHOD(two_ranks,
                 "owners destroyed in a group in a capture are released with the graph") {
  const nc::stream stream{team[0].device()};
  std::optional<floats> doomed{std::in_place, team[0].device(), 8};
  const sim::resources before = sim::live();
  {
    const nc::graph graph = nc::capture(stream, [&] { nc::group([&] { doomed.reset(); }); });
    CHECK(sim::live().allocations == before.allocations);
  }
  CHECK(sim::live().allocations == before.allocations - 1);
}

TEST_CASE_METHOD(two_ranks, "a release that a group has postponed may use a group itself") {
  int releases = 0;
  const auto release = [&] {
    ++releases;
    nc::group([&] { sum_all(); });
  };
  nc::group([&] {
    sum_all();
    nc::detail::release_when_unused(release);
    nc::detail::release_when_unused(release);
  });
  CHECK(releases == 2);
  CHECK(first_on(0) == 12);
}

const auto says_closed =
    Catch::Matchers::MessageMatches(Catch::Matchers::EndsWith("has been closed"));

TEST_CASE_METHOD(machine, "a group keeps a communicator's state for as long as it is open") {
  nc::options settings = quiet();
  auto captured = std::make_shared<int>();
  const std::weak_ptr<int> state = captured;
  settings.on_failure = [kept = std::move(captured)](const nc::error&) {};
  nc::team team{{0}, std::exchange(settings, {})};
  const floats in(team[0].device(), {1});
  floats out(team[0].device(), {0});
  const auto exchange = [&] { team[0].send_recv(in, 0, out, 0); };
  const auto destroy = [&] { (void)take(team); };
  const auto is_freed_within = [&](int ms) {  // ncclpp's own threads let go a little later.
    return nc::detail::poll_until([&] { return state.expired(); }, std::chrono::milliseconds{ms});
  };
  const auto destroy_in_group_from_elsewhere = [&] {
    const auto body = [&] {
      exchange();
      std::async(std::launch::async, destroy).get();
      CHECK_FALSE(is_freed_within(300));
    };
    CHECK_THROWS_MATCHES(nc::group(body), nc::usage_error, says_closed);
  };

  SECTION("destroyed after the group") { exchange(), destroy(); }
  SECTION("destroyed by another thread after the group") {
    exchange();
    std::async(std::launch::async, destroy).get();
  }
  SECTION("destroyed in the group") {
    nc::group([&] { exchange(), destroy(); });
    CHECK(out.to_host(nc::stream_ref::null_stream())[0] == 1);
  }
  SECTION("destroyed by another thread in a group of its maker's") {
    destroy_in_group_from_elsewhere();
  }
  SECTION("destroyed by another thread in a group of a third's") {
    std::async(std::launch::async, destroy_in_group_from_elsewhere).get();
  }
  CHECK(is_freed_within(20'000));
}

TEST_CASE_METHOD(machine,
                 "a group keeps the stream of a communicator that another thread destroys") {
  nc::team team{{0}, quiet()};
  const floats in(team[0].device(), {1});
  floats out(team[0].device(), {0});
  const auto body = [&] {
    team[0].send_recv(in, 0, out, 0);
    const nc::stream_ref stream = team[0].stream();
    std::async(std::launch::async, [&] { (void)take(team); }).get();
    CHECK(cudaStreamQuery(stream.native()) == cudaSuccess);
  };
  CHECK_THROWS_MATCHES(nc::group(body), nc::usage_error, says_closed);
}

TEST_CASE_METHOD(two_ranks, "a group is not affected by the communicator or stream of the last") {
  const nc::stream beside{team[0].device()};
  floats into[2] = {floats(team[0].device(), 4), floats(team[1].device(), 4)};
  const auto to_itself = [&](int rank, auto&... stream) {
    nc::group([&] {
      team[rank].send(x[rank], rank, stream...);
      team[rank].recv(into[rank], rank, stream...);
    });
    team[rank].wait(stream...);
    CHECK(into[rank].to_host(team[rank].stream())[0] == float(rank + 1));
    nc::copy(x[1 - rank], into[rank], team[rank].stream());
    team.wait();
  };
  to_itself(0);
  to_itself(1);
  to_itself(0, beside);
  to_itself(0);
  CHECK(team[0].history().size() == 6);
  CHECK(team[1].history().size() == 2);
}

TEST_CASE_METHOD(two_ranks, "a team destroyed in a group first makes its calls") {
  nc::group([&] {
    sum_all();
    const nc::team last_owner = take(team);
  });
  CHECK(x[1].to_host(nc::stream_ref::null_stream())[0] == 3);
}

TEST_CASE_METHOD(two_ranks, "whatever waits is refused in a group, which goes on") {
  using error = nc::usage_error;
  nc::communicator& comm = team[0];
  nc::group([&] {
    sum_all();
    CHECK_ERROR(error, "inside a group", team.wait());
    CHECK_ERROR(error, "inside a group", team.run([](nc::communicator&) {}));
    CHECK_ERROR(error, "inside a group", comm.wait());
    CHECK_ERROR(error, "inside a group", comm.stream().synchronize());
    CHECK_ERROR(error, "inside a group", x[0].to_host(comm.stream()));
    CHECK_ERROR(error, "inside a group", comm.all_reduce_value(1, nc::sum));
    CHECK_ERROR(error, "inside a group", comm.register_buffer(x[0]));
    CHECK_ERROR(error, "inside a group", comm.split(0));
    CHECK_ERROR(error, "inside a group", comm.close());
    CHECK_ERROR(error, "inside a group", comm.release());
    CHECK_ERROR(error, "inside a group", nc::team(quiet()));
  });
  CHECK(first_on(0) == 3);
}

TEST_CASE_METHOD(two_ranks, "a group belongs to its thread") {
  const auto on_rank_one = [&] {
    team[1].all_reduce(x[1], nc::sum);
    team[1].wait();
  };
  std::future<void> other;
  nc::group([&] {
    team[0].all_reduce(x[0], nc::sum);
    other = std::async(std::launch::async, on_rank_one);
    CHECK(support::eventually([] { return sim::calls("ncclAllReduce") == 1; }));
  });
  other.get();
  CHECK(first_on(0) == 3);
}

TEST_CASE_METHOD(two_ranks,
                 "a share of nothing may be no_buffer, if another buffer gives the type") {
  floats whole(nc::device{7}, 4);
  floats nothing;
  const auto none = nc::no_buffer;
  CHECK_ERROR(nc::pointer_error, "pass an empty buffer", team[0].gather_v(none, none, {}, 1));
  CHECK_ERROR(nc::pointer_error, "pass an empty buffer", team[0].scatter_v(none, none, {}, 1));
  CHECK_ERROR(nc::pointer_error, "pass an empty buffer", team[0].all_gather_v(none, none, {0, 0}));
  const auto exchange = [&](auto on_rank_0, auto on_rank_1) {
    nc::group([&] {
      on_rank_0(team[0]);
      on_rank_1(team[1]);
    });
  };
  exchange([&](auto& comm) { comm.gather_v(nothing, nc::no_buffer, {}, 1); },
           [&](auto& comm) {
             comm.gather_v(x[1], whole, {0, 4}, 1);
           });
  exchange(
      [&](auto& comm) {
        comm.all_gather_v(nc::no_buffer, x[0], {0, 4});
      },
      [&](auto& comm) {
        comm.all_gather_v(whole, whole, {0, 4});
      });
  exchange(
      [&](auto& comm) {
        comm.reduce_scatter_v(x[0], nc::no_buffer, {0, 4}, nc::sum);
      },
      [&](auto& comm) {
        comm.reduce_scatter_v(whole, whole, {0, 4}, nc::sum);
      });
  exchange([&](auto& comm) { comm.scatter_v(nc::no_buffer, nothing, {}, 1); },
           [&](auto& comm) {
             comm.scatter_v(whole, x[1], {0, 4}, 1);
           });
  CHECK(first_on(1) == 4);
  // Ranks compare their calls within a second, and closing completes that.
  CHECK_NOTHROW(team.close());
}

namespace {

/// The program's own blocking communicators, with rank 0 adopted and rank 1 borrowed.
struct half_ported : machine {
  half_ported() {
    const int devices[] = {5, 7};
    REQUIRE(ncclCommInitAll(raw, 2, devices) == ncclSuccess);
    owner = nc::communicator::adopt(raw[0], quiet());
  }
  half_ported(const half_ported&) = delete;
  half_ported& operator=(const half_ported&) = delete;
  ~half_ported() { (void)ncclCommDestroy(raw[1]); }

  void raw_sum() {
    REQUIRE(ncclAllReduce(y.data(), y.data(), 1, ncclFloat, ncclSum, raw[1], stream.native()) ==
            ncclSuccess);
  }

  ncclComm_t raw[2] = {};
  nc::stream stream{nc::device{7}};
  floats x = floats(nc::device{5}, {1});
  floats y = floats(nc::device{7}, {2});
  nc::communicator owner;
};

}  // namespace

TEST_CASE_METHOD(half_ported, "raw calls and borrowed handles join a group") {
  nc::group([&] {
    owner.all_reduce(x, nc::sum);
    raw_sum();
  });
  const nc::communicator_ref borrowed{raw[1]};
  nc::group([&] {
    owner.all_reduce(x, nc::sum);
    borrowed.all_reduce(y, nc::sum, stream);
  });
  CHECK(x.to_host(owner.stream())[0] == 6);
  CHECK(y.to_host(stream)[0] == 6);
}

TEST_CASE_METHOD(half_ported, "calls work inside the program's own group, and wait covers them") {
  const nc::stream side{nc::device{5}};
  sim::delay_collectives(std::chrono::milliseconds{100});
  REQUIRE(ncclGroupStart() == ncclSuccess);
  owner.all_reduce(x, nc::sum, side);
  raw_sum();
  REQUIRE(ncclGroupEnd() == ncclSuccess);
  owner.wait();
  CHECK(side.done());
  CHECK(x.to_host(side)[0] == 3);

  floats copy(nc::device{5}, 1);
  REQUIRE(ncclGroupStart() == ncclSuccess);
  owner.send(x, 0);
  owner.recv(copy, 0);
  REQUIRE(ncclGroupEnd() == ncclSuccess);
  owner.wait();
  CHECK(copy.to_host(side)[0] == 3);
}

TEST_CASE_METHOD(half_ported, "a borrowed handle refuses what only an owner can do") {
  const nc::communicator_ref borrowed{raw[1]};
  CHECK_ERROR(nc::usage_error, "no stream of its own", borrowed.all_reduce(y, nc::sum));
  CHECK_ERROR(nc::usage_error, "no stream of its own", borrowed.wait());
  CHECK_ERROR(nc::usage_error, "borrowed", borrowed.abort());
  CHECK_ERROR(nc::usage_error, "borrowed", borrowed.history());
  CHECK_ERROR(nc::usage_error, "the handle is null", nc::communicator_ref(ncclComm_t{}));
  CHECK_ERROR(nc::usage_error, "the handle is null", nc::communicator::adopt(nullptr));
  CHECK(borrowed.native() == raw[1]);
  {
    const nc::registration kept = borrowed.register_buffer(y);
    CHECK(sim::live().registrations == 1);
  }
  CHECK(sim::live().registrations == 0);
}

// A thread's first group has no slots yet, and so stores its transfers in another way.
TEST_CASE_METHOD(two_ranks, "transfers in a thread's later groups are checked as in its first") {
  const nc::communicator& comm = team[0];
  floats into(comm.device(), {0, 0, 0, 0});
  const nc::stream beside{comm.device()};
  const auto exchange = [&] { comm.send(x[0], 0), comm.recv(into, 0); };
  nc::group(exchange);
  comm.wait();
  const auto sent = sim::calls("ncclSend");

  CHECK_ERROR(nc::rank_error, "peer 2", nc::group([&] { comm.send(x[0], 2); }));
  CHECK_ERROR(nc::rank_error, "peer -1", nc::group([&] { comm.recv(into, -1); }));
  CHECK_ERROR(nc::device_mismatch_error, "input", nc::group([&] { comm.send(x[1], 1); }));
  CHECK_ERROR(nc::device_mismatch_error, "output", nc::group([&] { comm.recv(x[1], 1); }));
  const nc::stream_ref foreign = team[1].stream();
  CHECK_ERROR(nc::device_mismatch_error, "stream", nc::group([&] { comm.send(x[0], 1, foreign); }));
  const auto captured = [&](auto body) { (void)nc::capture(beside, [&] { nc::group(body); }); };
  CHECK_ERROR(nc::usage_error, "names no stream", captured([&] { comm.send(x[0], 0); }));
  floats other(comm.device(), {5, 5, 5, 5});
  const std::string early = "would run before";
  CHECK_ERROR(nc::usage_error, early,
              nc::group([&] { exchange(), nc::copy(into, other, beside); }));
  CHECK_ERROR(nc::usage_error, early,
              nc::group([&] { exchange(), nc::copy(other, x[0], beside); }));
  CHECK(sim::calls("ncclSend") == sent);

  nc::group([&] {
    comm.send(other, 1, beside);
    nc::copy(other, into, beside);  // Reading what is sent conflicts with nothing.
    team[1].recv(x[1], 0);
  });
  CHECK(first_on(1) == 5);
  team.close();
  CHECK_ERROR(nc::usage_error, "closed", nc::group([&] { comm.send(x[0], 0); }));
}
