#include <catch2/generators/catch_generators.hpp>
#include <future>
#include <ncclpp/detail/runtime/scalable_init.hpp>

#include "rig.hpp"

static_assert(std::is_trivially_copyable_v<nc::unique_id>);
static_assert(!std::is_copy_constructible_v<nc::communicator> &&
              std::is_nothrow_move_constructible_v<nc::communicator>);
static_assert(!std::is_copy_constructible_v<nc::team> &&
              std::is_nothrow_move_constructible_v<nc::team>);
static_assert(!std::is_convertible_v<nc::communicator, nc::communicator_ref>);

TEST_CASE_METHOD(machine, "a machine that cannot work is explained, by exception or by value") {
  const auto [state, advice] = GENERATE(table<sim::driver, std::string>(
      {{sim::driver::missing, "No NVIDIA driver was found: install one"},
       {sim::driver::no_gpu, "No GPU is visible: check CUDA_VISIBLE_DEVICES"},
       {sim::driver::too_old, "Update the driver, or build with an older toolkit"}}));
  sim::set_driver(state);
  const nc::unique_id id = nc::unique_id::generate();
  const nc::device gpu{0};
  CHECK_ERROR(nc::cuda_error, advice, nc::team(quiet()));
  CHECK_ERROR(nc::cuda_error, advice, nc::team({0, 1}));
  CHECK_ERROR(nc::cuda_error, advice, nc::communicator(id, 0, 1, gpu));
  CHECK_ERROR(nc::cuda_error, advice, nc::team::try_create().value());
  CHECK_ERROR(nc::cuda_error, advice, nc::communicator::try_create(id, 0, 1, gpu).value());
  const auto attempt = nc::team::try_create({0});
  REQUIRE_FALSE(attempt);
  CHECK_THAT(attempt.error().what(), Catch::Matchers::ContainsSubstring(advice));
}

TEST_CASE_METHOD(machine, "try_create gives a working team or communicator") {
  const auto all = nc::team::try_create();
  REQUIRE(all);
  CHECK(all->size() == 8);
  check_usable(nc::team::try_create({3, 1}).value());
  const auto alone = nc::communicator::try_create(nc::unique_id::generate(), 0, 1, nc::device{2});
  CHECK(alone->all_reduce_value(4, nc::prod) == 4);
}

TEST_CASE_METHOD(machine, "ranks join through a list of ids") {
  sim::set_nccl_version(22304);
  const nc::unique_id a = nc::unique_id::generate();
  const nc::unique_id b = nc::unique_id::generate();
  const nc::device gpu{0};
  using ids = std::vector<nc::unique_id>;
  CHECK_ERROR(nc::size_error, "there are 0 ids", nc::communicator(ids{}, 0, 2, gpu));
  CHECK_ERROR(nc::size_error, "there are 2 ids", nc::communicator({a, b}, 0, 1, gpu));
  CHECK_ERROR(nc::usage_error, "id 1 is blank", nc::communicator(ids{a, {}}, 0, 2, gpu));
  CHECK_ERROR(nc::usage_error, "id 2 repeats", nc::communicator({a, b, a}, 0, 3, gpu));
  CHECK_ERROR(nc::usage_error, "the unique_id is blank", nc::communicator({}, 0, 1, gpu));
  nc::options settings = quiet();
  settings.ranks_per_id = 0;
  CHECK_ERROR(nc::usage_error, "ranks_per_id is 0", nc::team({0}, settings));

  const nc::unique_id both[] = {a, b};
  const auto run = [&](int rank) {
    return nc::communicator{both, rank, 3, nc::device{rank}, quiet()}.all_reduce_value(1, nc::sum);
  };
  std::future<int> others[] = {std::async(std::launch::async, run, 1),
                               std::async(std::launch::async, run, 2)};
  CHECK(run(0) + others[0].get() + others[1].get() == 9);
  CHECK(sim::calls("ncclCommInitRankScalable") == 3);

  sim::set_nccl_version(22303);
  settings.ranks_per_id = 8;
  CHECK_ERROR(nc::unsupported_error, "needs NCCL 2.23.4", nc::communicator(both, 0, 2, gpu));
  CHECK_ERROR(nc::unsupported_error, "needs NCCL 2.23.4", nc::team({0}, settings));
}

TEST_CASE_METHOD(machine,
                 "a large job brings one id for each 128 ranks, where NCCL takes several") {
  const auto makers = [](int version, int size, std::optional<int> ranks_per_id = {}) {
    nc::options settings;
    settings.ranks_per_id = ranks_per_id;
    int count = 1;
    for (int rank = 0; rank < size; ++rank) {
      const auto& api = nc::detail::api_of<nc::linked_api>;
      count +=
          nc::detail::extra_id_of(api, version, rank, size, settings, {"connect"}).empty() ? 0 : 1;
    }
    return count;
  };
  CHECK(makers(22304, 128) == 1);
  CHECK(makers(22304, 1025) == 9);
  CHECK(makers(22303, 1025) == 1);
  CHECK(makers(22304, 4096, 1) == 1024);
  const expect::variable fixed_address{"NCCL_COMM_ID", "127.0.0.1:1"};
  CHECK(makers(22304, 1025) == 1);
}

TEST_CASE_METHOD(machine, "wrong arguments to a constructor are refused before NCCL sees them") {
  const nc::unique_id id = nc::unique_id::generate();
  const nc::device gpu{0};
  CHECK(id != nc::unique_id::generate());
  CHECK(id == nc::unique_id{id.native()});
  CHECK_ERROR(nc::usage_error, "duplicate GPU: GPU 1 is in the list twice", nc::team({1, 2, 1}));
  CHECK_ERROR(nc::usage_error, "no GPU 8: this process sees 8", nc::team({0, 8}));
  CHECK_ERROR(nc::usage_error, "at least one GPU", nc::team(nc::device_list{}));
  CHECK_ERROR(nc::usage_error, "no GPU -1", nc::communicator(id, 0, 1, nc::device{-1}));
  CHECK_ERROR(nc::usage_error, "blank", nc::communicator(nc::unique_id{}, 0, 1, gpu));
  CHECK_ERROR(nc::rank_error, "no rank 2 among 2", nc::communicator(id, 2, 2, gpu));
  CHECK_ERROR(nc::rank_error, "no rank -1 among 2", nc::communicator(id, -1, 2, gpu));
  CHECK_ERROR(nc::rank_error, "no rank 0 among 0", nc::communicator(id, 0, 0, gpu));
  CHECK(sim::calls("ncclCommInitRankConfig") == 0);
}

TEST_CASE_METHOD(machine, "two communicators on one GPU are told so") {
  const nc::unique_id id = nc::unique_id::generate();
  const auto join = [&](int rank) {
    return nc::communicator::try_create(id, rank, 2, nc::device{1}, quiet());
  };
  auto other = std::async(std::launch::async, join, 1);
  for (const auto& attempt : {join(0), other.get()}) {
    REQUIRE_THROWS_AS(attempt.value(), nc::nccl_error);
    CHECK_THAT(attempt.error().what(),
               Catch::Matchers::ContainsSubstring("Two ranks are on one GPU: give each its own"));
  }
}

TEST_CASE_METHOD(machine, "a failed init names the versions in use, and leaves nothing behind") {
  sim::fail("ncclCommInitRankConfig", ncclSystemError, GENERATE(1, 3));
  CHECK_ERROR(nc::nccl_error, "In use: NCCL 2.", nc::team({1, 2, 3}, quiet()));
  check_usable(nc::team{{1, 2, 3}, quiet()});
}

TEST_CASE_METHOD(machine, "a team makes no context on other GPUs, and keeps the current one") {
  const bool has_chosen = GENERATE(false, true);
  if (has_chosen) REQUIRE(cudaSetDevice(4) == cudaSuccess);
  {
    nc::team team{{6, 2}, quiet()};
    check_usable(team);
    team.run([](const nc::communicator& comm) { (void)comm.all_reduce_value(1, nc::sum); });
    floats x(team[0].device(), 1);
    const nc::registration kept = team[0].register_buffer(x);
    check_usable(team.split([](int) { return 0; }).at(0));
  }
  for (int gpu = 0; gpu < 8; ++gpu) {
    CAPTURE(gpu);
    CHECK(sim::has_context(gpu) == (gpu == 6 || gpu == 2 || (has_chosen && gpu == 4)));
  }
  CHECK(nc::device::current().index() == (has_chosen ? 4 : 0));
}

TEST_CASE_METHOD(machine, "error 704 from peer access that NCCL enabled harms nothing") {
  const bool ours_first = GENERATE(true, false);
  const nc::device from{7};
  const nc::device to{0};
  if (ours_first) CHECK(nc::enable_peer_access(from, to) == nc::peer_state::enabled);
  const nc::team team;
  CHECK(nc::peer_access{to, nc::device{1}});
  check_usable(team);
  REQUIRE(sim::peer_access_enabled(7, 0));

  CHECK(nc::enable_peer_access(from, to) == nc::peer_state::already_enabled);
  CHECK(nc::peer_access{from, to, nc::on_exit::restore}.state() == nc::peer_state::already_enabled);
  CHECK(cudaGetLastError() == cudaSuccess);
  CHECK(sim::peer_access_enabled(7, 0));
  check_usable(team);
}

TEST_CASE_METHOD(machine, "eight threads race each other and NCCL to enable peer access") {
  const bool with_nccl = GENERATE(false, true);
  nc::team team{quiet()};
  std::atomic<int> enabled{0};
  std::atomic<int> already{0};
  std::atomic<int> wrong{0};
  team.run([&](const nc::communicator& comm) {
    if (with_nccl && comm.rank() % 2 == 0) comm.barrier();
    for (const nc::peer_link& link : nc::enable_peer_access(nc::device_list::all())) {
      enabled += link.state == nc::peer_state::enabled;
      already += link.state == nc::peer_state::already_enabled;
    }
    wrong += cudaGetLastError() != cudaSuccess || nc::device::current() != comm.device();
    if (with_nccl && comm.rank() % 2 == 1) comm.barrier();
  });
  CHECK(enabled <= 56);
  CHECK(enabled + already == 8 * 56);
  CHECK(wrong == 0);
  for (int pair = 0; pair < 64; ++pair) {
    CHECK(sim::peer_access_enabled(pair / 8, pair % 8) == (pair / 8 != pair % 8));
  }
  check_usable(team);
}

TEST_CASE_METHOD(machine, "what the standard library constructs names none of its headers") {
  const auto check_no_site = [](const std::string& operation, const auto& make) {
    const auto thrown = expect::thrown_by<nc::usage_error>(make);
    CHECK_THAT(thrown.what(), Catch::Matchers::StartsWith(operation + ": "));
    CHECK(thrown.where().line == 0);
    CHECK(*thrown.where().file == '\0');
  };
  const nc::device missing{99};
  std::vector<floats> buffers;
  check_no_site("device_buffer", [&] { buffers.emplace_back(missing, 1U); });
  check_no_site("device_buffer", [&] { (void)std::make_unique<floats>(missing, 1U); });
  check_no_site("stream", [&] { std::optional<nc::stream>{}.emplace(missing); });
  check_no_site("team", [&] { (void)std::make_shared<nc::team>(nc::device_list{missing}); });
  const auto standard = nc::memory_kind::standard;
  CHECK_ERROR(nc::usage_error, "99",
              buffers.emplace_back(missing, 1U, standard, nc::call_site::current()));

  const auto team = std::make_unique<nc::team>(nc::device_list{0});
  CHECK_THAT((*team)[0].history().to_json(), !Catch::Matchers::ContainsSubstring("/c++/"));
}

TEST_CASE_METHOD(machine, "partitions of one GPU are two GPUs, where NCCL can tell") {
  sim::set_device_attribute(1, cudaDevAttrPciBusId, nc::device{0}.attribute(cudaDevAttrPciBusId));
  REQUIRE(nc::device{0}.bus_id() == nc::device{1}.bus_id());
  const auto connect_both = [] {
    std::promise<std::string> sent;
    const auto run = [&](int rank) -> std::string {
      const auto broadcast = [&](void* data, std::size_t size) {
        if (rank == 0) return sent.set_value({static_cast<const char*>(data), size});
        sent.get_future().get().copy(static_cast<char*>(data), size);
      };
      try {
        const auto comm =
            nc::connect(nc::job::from_broadcast({rank, 2, rank, 2}, broadcast), quiet());
        return std::to_string(comm.all_reduce_value(rank + 1, nc::sum));
      } catch (const nc::error& failure) {
        return failure.what();
      }
    };
    auto second = std::async(std::launch::async, run, 1);
    const std::string first = run(0);
    return first + ' ' + second.get();
  };
  sim::set_nccl_version(23007);
  CHECK(connect_both() == "3 3");
  check_usable(nc::team{{0, 1}, quiet()});
  sim::set_nccl_version(23004);
  CHECK_THAT(connect_both(), Catch::Matchers::ContainsSubstring("count as one before NCCL 2.30.7"));
}
