#include "rig.hpp"

namespace {

/// Keeps the configuration that NCCL was last given.
struct configured_api : nc::linked_api {
  static inline ncclConfig_t given = {};

  static ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                             ncclConfig_t* config) {
    given = *config;
    return ::ncclCommInitRankConfig(comm, size, id, rank, config);
  }
  static ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* child,
                                    ncclConfig_t* config) {
    given = *config;
    return ::ncclCommSplit(comm, color, key, child, config);
  }
};

using configured_team = nc::basic_team<configured_api>;
const ncclConfig_t& given = configured_api::given;

}  // namespace

TEST_CASE_METHOD(machine, "options that are not set are left to NCCL") {
  const configured_team team{{0}};
  const ncclConfig_t untouched = NCCL_CONFIG_INITIALIZER;
  CHECK(given.magic == untouched.magic);
  CHECK(given.minCTAs == untouched.minCTAs);
  CHECK(given.maxCTAs == untouched.maxCTAs);
  CHECK(given.cgaClusterSize == untouched.cgaClusterSize);
  CHECK(given.splitShare == untouched.splitShare);
  CHECK(given.netName == nullptr);
  CHECK(given.blocking == (nc::nccl_version() >= 22200));
}

TEST_CASE_METHOD(machine, "each option reaches its field of NCCL's configuration") {
  nc::options settings;
  settings.blocking = false;
  settings.cga_cluster_size = 2;
  settings.min_ctas = 3;
  settings.max_ctas = 5;
  settings.net_name = "Socket";
  settings.split_share = true;
#if NCCL_VERSION_CODE >= 22800
  settings.traffic_class = 6;
  settings.comm_name = "gradients";
  settings.collnet_enable = false;
  settings.cta_policy = 1;
  settings.shrink_share = true;
  settings.nvls_ctas = 7;
  settings.channels_per_net_peer = 8;
  settings.nvlink_centric_sched = true;
#endif
  // NCCL keeps pointers to the strings, which must outlive the program's options.
  const configured_team team{{0}, std::exchange(settings, {})};
  CHECK(given.blocking == 0);
  CHECK(given.cgaClusterSize == 2);
  CHECK(given.minCTAs == 3);
  CHECK(given.maxCTAs == 5);
  CHECK(given.netName == std::string{"Socket"});
  CHECK(given.splitShare == 1);
#if NCCL_VERSION_CODE >= 22800
  CHECK(given.trafficClass == 6);
  CHECK(given.commName == std::string{"gradients"});
  CHECK(given.collnetEnable == 0);
  CHECK(given.CTAPolicy == 1);
  CHECK(given.shrinkShare == 1);
  CHECK(given.nvlsCTAs == 7);
  CHECK(given.nChannelsPerNetPeer == 8);
  CHECK(given.nvlinkCentricSched == 1);
#endif
  check_usable(team);
}

TEST_CASE_METHOD(machine, "each newer option reaches its field, or needs a newer NCCL") {
  const auto check = [](auto option, auto value, const std::string& name, int since) {
    CAPTURE(name);
    nc::options settings = quiet();
    settings.*option = value;
    sim::set_nccl_version(since - 1);
    CHECK_ERROR(nc::unsupported_error, "options::" + name + " needs", nc::team({0}, settings));
    sim::set_nccl_version(since);
    if (since <= NCCL_VERSION_CODE) return check_usable(configured_team{{0}, settings});
    CHECK_ERROR(nc::unsupported_error, "building with options::" + name, nc::team({0}, settings));
  };
#if NCCL_VERSION_CODE >= 23200
#define CHECK_OPTION(option, field, value, since)     \
  check(&nc::options::option, value, #option, since); \
  CHECK(given.field == (value))
#else
#define CHECK_OPTION(option, field, value, since) check(&nc::options::option, value, #option, since)
#endif
  CHECK_OPTION(graph_usage_mode, graphUsageMode, 1, 22902);
  CHECK_OPTION(num_rma_ctx, numRmaCtx, 3, 22902);
  CHECK_OPTION(max_p2p_peers, maxP2pPeers, 4, 23003);
  CHECK_OPTION(graph_stream_ordering, graphStreamOrdering, false, 23007);
  CHECK_OPTION(launch_order_implicit, launchOrderImplicit, true, 23100);
  CHECK_OPTION(num_rma_sig, numRmaSig, 5, 23100);
  CHECK_OPTION(rma_eager_init, rmaEagerInit, true, 23100);
  CHECK_OPTION(host_cft_mode, hostCftMode, 2, 23100);
  CHECK_OPTION(nvls_host_mode, nvlsHostMode, 3, 23200);
#undef CHECK_OPTION
}

TEST_CASE_METHOD(machine, "graph_usage_mode limits what ncclpp does with graphs") {
  if (NCCL_VERSION_CODE < 22902) SKIP("the field needs the header of NCCL 2.29.2");
  nc::options settings = quiet();
  floats x(nc::device{0}, 4);
  const auto capture = [&](const nc::communicator& comm) {
    return nc::capture(comm.stream(), [&] { comm.all_reduce(x, nc::sum); });
  };
  settings.graph_usage_mode = 0;
  CHECK_THROWS_AS(capture(nc::team{{0}, settings}[0]), nc::usage_error);

  // After native(), a teardown sends to itself to find raw calls, which may be beside a graph.
  for (const int mode : {1, 2}) {
    settings.graph_usage_mode = mode;
    nc::team team{{0}, settings};
    const nc::graph graph = capture(team[0]);
    (void)team[0].native();
    team.close();
    CHECK((sim::calls("ncclSend") != 0) == (mode == 2));
  }
}

TEST_CASE_METHOD(machine, "rma_eager_init allows a signal before the first window") {
  if (NCCL_VERSION_CODE < 23200) SKIP("the field needs the header of NCCL 2.32");
  CHECK_ERROR(nc::usage_error, "rma_eager_init", nc::team({0, 1}, quiet())[0].signal(1));
  nc::options settings = quiet();
  settings.rma_eager_init = true;
  const nc::team team{{0, 1}, settings};
  team[0].signal(1);
  team[1].wait_signal(0);
  CHECK_NOTHROW(team.wait());
}

TEST_CASE_METHOD(machine, "a child has its parent's options unless it is given others") {
  nc::options settings;
  settings.timeout = std::chrono::seconds{41};
  settings.min_ctas = 4;
  settings.configure = [](ncclConfig_t& config) { config.cgaClusterSize = 1; };
  const configured_team team{{0}, settings};
  // NCCL refuses a minimum without a maximum.
  CHECK(given.maxCTAs >= 4);

  configured_api::given = {};
  CHECK(team[0].split(0).timeout() == settings.timeout);
  CHECK(given.minCTAs == 4);
  CHECK(given.cgaClusterSize == 1);
  CHECK(team[0].split(0, 0, quiet()).timeout() == quiet().timeout);
  CHECK(given.minCTAs == NCCL_CONFIG_UNDEF_INT);
}

TEST_CASE_METHOD(machine, "timeouts come from the environment, and nonsense is refused") {
  CHECK(nc::options{}.timeout == std::chrono::minutes{10});
  nc::options settings;
  settings.timeout = {};
  CHECK_ERROR(nc::usage_error, "options.timeout must be positive", nc::team({0}, settings));
  settings = {};
  settings.warn_after = {};
  CHECK_ERROR(nc::usage_error, "options.warn_after must be positive", nc::team({0}, settings));

  const expect::variable timeout{"NCCLPP_TIMEOUT", "1.5min"};
  CHECK(nc::team{{0}}[0].timeout() == std::chrono::seconds{90});
  const expect::variable connect_timeout{"NCCLPP_CONNECT_TIMEOUT", "soon"};
  CHECK_ERROR(nc::usage_error, "NCCLPP_CONNECT_TIMEOUT is \"soon\"", nc::team({0}));
}

#if NCCL_VERSION_CODE >= 22703
TEST_CASE_METHOD(machine, "the name that NCCL points to outlives release()") {
  ncclComm_t raw = nullptr;
  {
    nc::options settings = quiet();
    std::string name(100, 'n');
    SECTION("from the option") { settings.comm_name = name; }
    SECTION("from configure") {
      settings.configure = [&](ncclConfig_t& config) { config.commName = name.c_str(); };
    }
    raw = nc::communicator{nc::unique_id::generate(), 0, 1, nc::device{0}, settings}.release();
    name.assign(100, 'x');
  }
  REQUIRE(support::eventually([] { return sim::live().streams == 0; }));
  int size = 0;
  CHECK(ncclCommCount(raw, &size) == ncclSuccess);  // The simulator reads the name here.
  CHECK(ncclCommDestroy(raw) == ncclSuccess);
}
#endif
