#include <catch2/generators/catch_generators.hpp>

#include "raw.hpp"

namespace raw {
namespace {

void check_groups(ncclComm_t comm) {
  const stream s;
  const buffer<> x{floats{1, 2}};
  const buffer<> y{floats(2)};
  CHECK(ncclGroupEnd() == ncclInvalidUsage);
  CHECK(ncclAllReduce(x, y, 2, ncclFloat, ncclSum, nullptr, s) == ncclInvalidArgument);
  CHECK(ncclBroadcast(x, y, 2, ncclFloat, 1, comm, s) == ncclInvalidArgument);
  CHECK(std::string{ncclGetLastError(comm)}.find("invalid root") != std::string::npos);

  // With one rank a collective is a copy, which does not wait for the group's end.
  ok(ncclGroupStart());
  ok(ncclAllReduce(x, y, 2, ncclFloat, ncclSum, comm, s));
  CHECK(y.read(s) == floats{1, 2});
  ok(ncclGroupEnd());

  const buffer<> z{floats(2)};
  ok(send_to_self(x, z, comm, s));
  CHECK(z.read(s) == floats{1, 2});

  // One bad call drops the whole group, and the next starts clean.
  const buffer<> untouched{floats(2)};
  ok(ncclGroupStart());
  ok(send_to_self(x, untouched, comm, s));
  CHECK(ncclSend(x, 2, ncclFloat, 5, comm, s) == ncclInvalidArgument);
  CHECK(ncclGroupEnd() == ncclInvalidArgument);
  CHECK(untouched.read(s) == floats{0, 0});
  ok(send_to_self(x, untouched, comm, s));
  CHECK(untouched.read(s) == floats{1, 2});
}

void check_premultiplied(ncclComm_t comm) {
  const stream s;
  const buffer<> x{floats{1, 2}};
  float factor = 3;
  ncclRedOp_t op = ncclSum;
  ok(ncclRedOpCreatePreMulSum(&op, &factor, ncclFloat, ncclScalarHostImmediate, comm));
  factor = 0;
  CHECK(ncclAllReduce(x, x, 2, ncclInt32, op, comm, s) == ncclInvalidArgument);
  ok(ncclAllReduce(x, x, 2, ncclFloat, op, comm, s));
  ok(ncclRedOpDestroy(op, comm));
  CHECK(x.read(s) == floats{3, 6});
#if NCCL_VERSION_CODE >= 22400
  // An average is a pre-multiplied sum too, and one rank has no kernel for it in fp8.
  CHECK(ncclAllReduce(x, x, 8, ncclFloat8e4m3, ncclAvg, comm, s) == ncclInvalidArgument);
#endif
}

void check_serialized(ncclComm_t comm) {
  const stream first;
  const stream second;
  const buffer<> x{floats{1, 2}};
  const buffer<> y{floats(2)};
  gate closed{first};
  ok(send_to_self(x, y, comm, first));
  ok(send_to_self(x, y, comm, second));
  CHECK(stays_busy(second));
  closed.open();
  CHECK(y.read(second) == floats{1, 2});
}

/// Ends the communicator.
void check_graph_blocks_abort(ncclComm_t comm) {
  const stream s;
  const buffer<> x{floats{1, 2}};
  const buffer<> y{floats(2)};
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  ok(cudaStreamBeginCapture(s, cudaStreamCaptureModeGlobal));
  ok(send_to_self(x, y, comm, s));
  ok(cudaStreamEndCapture(s, &graph));
  ok(cudaGraphInstantiate(&executable, graph, 0));
  ok(cudaGraphDestroy(graph));
  ok(cudaGraphLaunch(executable, s));
  CHECK(y.read(s) == floats{1, 2});
  auto aborting = in_background([comm] { return ncclCommAbort(comm); });
  CHECK(still_blocked(aborting, support::on_simulator() ? 100ms : 800ms));
  ok(cudaGraphExecDestroy(executable));
  CHECK(aborting.get() == ncclSuccess);
}

void check_min_ctas_alone() {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclComm_t comm = nullptr;
  config.minCTAs = 2;
  if (nccl_version() <= 23007) {
    CHECK(ncclCommInitRankConfig(&comm, 1, new_id(), 0, &config) == ncclInvalidArgument);
  } else if (nccl_version() >= 23102) {
    ok(ncclCommInitRankConfig(&comm, 1, new_id(), 0, &config));
    ok(ncclCommDestroy(comm));
  }
}

void check_non_blocking() {
  const stream s;
  const buffer<> x{floats{1, 2}};
  const buffer<> y{floats(2)};
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclComm_t comm = nullptr;
  config.blocking = 0;
  CHECK(ncclCommInitRankConfig(&comm, 1, new_id(), 0, &config) == ncclInProgress);
  REQUIRE(comm != nullptr);
  ok(settled(comm));
  if (nccl_version() >= 22300) {
    CHECK(send_to_self(x, y, comm, s) == ncclInProgress);
    ok(settled(comm));
    CHECK(y.read(s) == floats{1, 2});
  }
  CHECK(ncclSend(x, 2, ncclFloat, 5, comm, s) == ncclInvalidArgument);
  if (nccl_version() <= 23203) {
    // The bad argument has killed it.
    CHECK(async_error(comm) == ncclInvalidArgument);
    CHECK(sum_in_place(x, comm, s) == ncclInvalidArgument);
  } else if (nccl_version() >= 23206) {
    CHECK(async_error(comm) == ncclSuccess);
    const buffer<> z{floats(2)};
    CHECK(send_to_self(x, z, comm, s) == ncclInProgress);
    ok(settled(comm));
    CHECK(z.read(s) == floats{1, 2});
  }
  ok(ncclCommAbort(comm));
}

/// Rank 1 never joins. Inside a group, init yields the handle before it blocks.
void check_aborted_init() {
  std::promise<ncclComm_t> handle;
  auto init = in_background([&] {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm = nullptr;
    ok(ncclGroupStart());
    ok(ncclCommInitRankConfig(&comm, 2, new_id(), 0, &config));
    handle.set_value(comm);
    return ncclGroupEnd();
  });
  ncclComm_t comm = handle.get_future().get();
  CHECK(still_blocked(init));
  ok(ncclGroupStart());
  ok(ncclCommAbort(comm));
  CHECK(init.get() == ncclInternalError);
  ok(ncclGroupEnd());
}

}  // namespace

NCCLPP_RANK_PROGRAM(alone) {
  ncclComm_t comm = nullptr;
  ok(cudaSetDevice(0));
  ok(ncclCommInitRank(&comm, 1, new_id(), 0));
  check_groups(comm);
  check_premultiplied(comm);
  check_serialized(comm);
  check_graph_blocks_abort(comm);
  check_min_ctas_alone();
  check_non_blocking();
  if (nccl_version() >= 22200) check_aborted_init();
}

#if NCCL_VERSION_CODE >= 22803
NCCLPP_RANK_PROGRAM(windows) {
  ok(cudaSetDevice(0));
  // A communicator for each, because NCCL does not promise one that has failed to work again.
  const auto result_for = [](void* memory, std::size_t bytes) {
    ncclComm_t comm = nullptr;
    ncclWindow_t window = nullptr;
    ok(ncclCommInitRank(&comm, 1, new_id(), 0));
    const ncclResult_t result = ncclCommWindowRegister(comm, memory, bytes, &window, 0);
    if (result == ncclSuccess && window != nullptr) ok(ncclCommWindowDeregister(comm, window));
    ok(ncclCommAbort(comm));
    return result;
  };
  const buffer<> plain{floats(1 << 20)};
  void* mapped = nullptr;
  ok(ncclMemAlloc(&mapped, 1 << 21));
  CHECK(result_for(static_cast<char*>(mapped) + 4096, 4096) == ncclSuccess);
  // Earlier, a lone rank's window is only a local registration.
  const bool checks = nccl_version() >= 22807;
  CHECK(result_for(static_cast<char*>(mapped) + 256, 4096) ==
        (checks ? ncclInvalidArgument : ncclSuccess));
  CHECK(result_for(plain, 4096) == (checks ? ncclUnhandledCudaError : ncclSuccess));
  CHECK(result_for(mapped, 0) == (nccl_version() >= 22902 ? ncclInvalidArgument : ncclSuccess));
  ok(ncclMemFree(mapped));
}

TEST_CASE("NCCL: the memory that a window takes", "[gpu]") {
  support::launch_options options;
  options.time_limit = 30s;
  support::require_ranks("windows", 1, options);
}

TEST_CASE("NCCL: the memory that a window takes, on each side of a change") {
  support::launch_options options;
  options.env["NCCLPP_SIM_NCCL_VERSION"] = GENERATE("22809", "22902");
  support::require_ranks("windows", 1, options);
}
#endif

TEST_CASE("NCCL: one rank", "[gpu]") {
  support::launch_options options;
  options.time_limit = 30s;
  support::require_ranks("alone", 1, options);
}

TEST_CASE("NCCL: one rank, on each side of every change of behaviour") {
  support::launch_options options;
  options.env["NCCLPP_SIM_NCCL_VERSION"] = GENERATE("23007", "23102", "23203", "23206");
  CAPTURE(*options.env["NCCLPP_SIM_NCCL_VERSION"]);
  support::require_ranks("alone", 1, options);
}

TEST_CASE("NCCL: an init checks the newer fields of its configuration", "[gpu]") {
#if NCCL_VERSION_CODE >= 23200
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  const std::pair<int ncclConfig_t::*, int> fields[] = {
      {&ncclConfig_t::graphUsageMode, 1},
      {&ncclConfig_t::numRmaCtx, 1},
      {&ncclConfig_t::maxP2pPeers, 1},
      {&ncclConfig_t::graphStreamOrdering, 0},
      {&ncclConfig_t::launchOrderImplicit, 1},
      {&ncclConfig_t::numRmaSig, 2},
      {&ncclConfig_t::rmaEagerInit, 0},
      {&ncclConfig_t::hostCftMode, ncclHostCftDisable},
      {&ncclConfig_t::nvlsHostMode, ncclNvlsHostModeDisable}};
  ncclComm_t comm = nullptr;
  const ncclUniqueId id = new_id();
  for (const auto& [field, valid] : fields) {
    config.*field = -1;
    REQUIRE(ncclCommInitRankConfig(&comm, 1, id, 0, &config) == ncclInvalidArgument);
    config.*field = valid;
  }
  ok(ncclCommInitRankConfig(&comm, 1, id, 0, &config));
  ok(ncclCommDestroy(comm));
#else
  SKIP("the fields need the header of NCCL 2.32");
#endif
}

}  // namespace raw
