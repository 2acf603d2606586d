#include <climits>

#include "rig.hpp"

TEST_CASE_METHOD(machine, "a team's ranks follow its list of GPUs") {
  const nc::team team{{nc::device{6}, nc::device{2}, nc::device{4}}};
  std::vector<int> seen;
  for (const nc::communicator& comm : team) {
    seen.insert(seen.end(), {comm.rank(), comm.size(), comm.device().index()});
    CHECK(comm.stream().device() == comm.device());
  }
  CHECK(seen == std::vector{0, 3, 6, 1, 3, 2, 2, 3, 4});
  CHECK_FALSE(team.failed());
  CHECK_NOTHROW(team.check());
  team.set_timeout(std::chrono::seconds{7});
  CHECK(team[2].timeout() == std::chrono::seconds{7});
}

TEST_CASE_METHOD(two_ranks, "a moved-from or closed team is refused") {
  nc::team closed{{1}};
  closed = take(team);
  check_usable(closed);
  closed.close();
  for (nc::team* gone : {&team, &closed}) {
    CHECK_ERROR(nc::usage_error, "moved from or closed", gone->wait());
    CHECK_ERROR(nc::usage_error, "moved from or closed", gone->check());
    CHECK_ERROR(nc::usage_error, "moved from or closed", gone->set_timeout(nc::no_timeout));
    CHECK_ERROR(nc::usage_error, "moved from or closed", gone->split([](int) { return 0; }));
    CHECK_NOTHROW(gone->close());
  }
}

TEST_CASE_METHOD(two_ranks, "an exception in run frees the other ranks, and is the one thrown") {
  const auto body = [](const nc::communicator& comm) {
    if (comm.rank() == 1) throw std::domain_error("bad batch");
    (void)comm.all_reduce_value(1, nc::sum);
  };
  CHECK_THROWS_AS(team.run(body), std::domain_error);
  CHECK(team.failed());
}

TEST_CASE_METHOD(machine, "a team splits into teams that outlive it") {
  std::vector<nc::team> parts =
      nc::team{quiet()}.split([](int rank) { return rank == 3 ? nc::no_color : 9 - rank % 2; });
  std::vector<std::vector<int>> gpus;
  for (const nc::team& part : parts) {
    check_usable(part);
    gpus.emplace_back();
    for (const nc::communicator& comm : part) gpus.back().push_back(comm.device().index());
  }
  CHECK(gpus == std::vector<std::vector<int>>{{1, 5, 7}, {0, 2, 4, 6}});
}

TEST_CASE_METHOD(two_ranks, "the failure of a shrink's child reaches no child of a split") {
  if (nc::nccl_version() < 22700) SKIP("shrink needs NCCL 2.27");
  const int excluded = GENERATE(0, 1);
  const nc::communicator shrunk = team[1 - excluded].shrink({excluded});
  shrunk.abort();
  // A child is known by the number of its call and its color, or by the excluded ranks.
  for (int round = 0; round < 4; ++round) {
    for (const nc::team& part : team.split([](int rank) { return rank; })) check_usable(part);
  }
}

TEST_CASE_METHOD(two_ranks, "a wrong colour or exclusion is refused") {
  CHECK_ERROR(nc::usage_error, "the color is -2", team[0].split(-2));
  CHECK_ERROR(nc::usage_error, "the color is", team.split([](int rank) { return rank * INT_MAX; }));
  if (nc::nccl_version() >= 22700) {
    CHECK_ERROR(nc::usage_error, "no rank is excluded", team[0].shrink({}));
    CHECK_ERROR(nc::rank_error, "no rank 2 among 2", team[0].shrink({1, 2}));
    CHECK_ERROR(nc::rank_error, "an excluded rank does not call", team[0].shrink({0}));
    CHECK(team[1].shrink({0, 0}).previous_ranks() == std::vector{1});
  }
  check_usable(team);
}

TEST_CASE_METHOD(two_ranks, "a registration ends once, with its owner or its communicator") {
  nc::registration first = team[0].register_buffer(x[0]);
  nc::registration second = team[1].register_buffer(x[1]);
  CHECK(first.native() != nullptr);
  CHECK(team[0].register_buffer(x[0].subspan(0, 0)).native() == nullptr);
  CHECK(sim::live().registrations == 2);
  first = take(second);
  CHECK(second.native() == nullptr);
  CHECK(sim::live().registrations == 1);

  sim::fail("ncclCommRegister", ncclSystemError);
  CHECK_ERROR(nc::nccl_error, "ncclCommRegister failed", team[0].register_buffer(x[0]));
  check_usable(team);
  team.close();
  CHECK(sim::live().registrations == 0);
}
