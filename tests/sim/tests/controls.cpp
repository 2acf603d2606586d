#include <catch2/generators/catch_generators.hpp>

#include "rig.hpp"

extern "C" cudaError_t cudaStreamGetId_ptsz(cudaStream_t, unsigned long long*);

namespace raw {

TEST_CASE("sim: injected failures hit the chosen call, once") {
  sim::reset(1);
  CHECK_THROWS_AS(sim::fail("cudaMaloc", 1), std::invalid_argument);
  CHECK_THROWS_AS(sim::has_context(1), std::invalid_argument);
  void* memory = nullptr;
  sim::fail("cudaMalloc", cudaErrorMemoryAllocation, 2);
  ok(cudaMalloc(&memory, 8));
  CHECK(sim::failed_function().empty());
  CHECK(cudaMalloc(&memory, 8) == cudaErrorMemoryAllocation);
  CHECK(sim::live().allocations == 1);

  int version = 0;
  sim::fail_any(2);
  ok(cudaSetDevice(0));
  CHECK(ncclGetVersion(&version) == ncclSystemError);
  CHECK(sim::failed_function() == "ncclGetVersion");

  sim::fail_any_on_this_thread(1);
  CHECK(in_background([] { return cudaSetDevice(0); }).get() == cudaSuccess);
  CHECK(cudaFree(memory) == cudaErrorUnknown);
  CHECK(sim::live().total() == 0);
  CHECK(sim::calls("cudaSetDevice") == 3);
  CHECK(sim::calls_on_this_thread("cudaSetDevice") == 1);
  CHECK_FALSE(sim::inside());
}

TEST_CASE("sim: a hang blocks one device's calls until released") {
  sim::reset(2);
  sim::hang("cudaMemGetInfo", 1);
  const auto ask = [] { return cudaMemGetInfo(nullptr, nullptr); };
  auto stuck = in_background(ask, 1);
  CHECK(sim::wait_until_blocked("cudaMemGetInfo"));
  CHECK(ask() == cudaSuccess);
  CHECK(still_blocked(stuck, 20ms));
  sim::release("cudaMemGetInfo");
  CHECK(stuck.get() == cudaSuccess);
}

TEST_CASE("sim: reset fails the calls that are still blocked") {
  sim::reset(1);
  sim::hold(nullptr);
  auto stuck = in_background(cudaDeviceSynchronize);
  REQUIRE(sim::wait_until_blocked("cudaDeviceSynchronize"));
  sim::reset(1);
  CHECK(stuck.get() == cudaErrorContextIsDestroyed);
}

TEST_CASE("sim: holds, stalls and delays keep work back") {
  rig team{2};
  team.connect();
  const auto sum = [&] { team.all([](auto& r) { return r.sum(); }); };
  sim::hold(team[0].s);
  sum();
  CHECK(stays_busy(team[1].s, 20ms));
  sim::release(team[0].s);
  CHECK(team[1].x.read(team[1].s) == floats(1024, 3));

  sim::stall_collectives(1);
  sum();
  CHECK(stays_busy(team[0].s, 20ms));
  sim::release();
  CHECK(team[0].x.read(team[0].s) == floats(1024, 6));

  sim::delay_collectives(30ms);
  const auto start = support::clock::now();
  sum();
  CHECK(team[0].x.read(team[0].s) == floats(1024, 12));
  CHECK(support::clock::now() - start >= 30ms);
}

TEST_CASE("sim: dead handles are errors, and are counted") {
  sim::reset(1);
  cudaStream_t dead_stream = stream{}.handle;
  cudaEvent_t dead_event = event{}.handle;
  float* const dead_memory = buffer<>{floats(1)}.data;
  ncclComm_t comm = nullptr;
  ok(ncclCommInitAll(&comm, 1, nullptr));
  ok(ncclCommDestroy(comm));
  CHECK(sim::misuses() == 0);
  CHECK(cudaStreamQuery(dead_stream) == cudaErrorInvalidResourceHandle);
  CHECK(cudaEventQuery(dead_event) == cudaErrorInvalidResourceHandle);
  CHECK(cudaFree(dead_memory) == cudaErrorInvalidValue);
  CHECK(ncclCommAbort(comm) == ncclInvalidArgument);
  CHECK(sim::misuses() == 4);
  CHECK(sim::live().total() == 0);
}

TEST_CASE("sim: stream ids tell reused handles and default streams apart") {
  sim::reset(1);
  sim::reuse_stream_handles();
  const auto identity = [](cudaStream_t s) {
    unsigned long long id = 0;
    ok(cudaStreamGetId(s, &id));
    return std::pair{s, id};
  };
  const auto first = identity(stream{});
  const auto second = identity(stream{});
  CHECK(first.first == second.first);
  CHECK(first.second != second.second);
  unsigned long long per_thread = 0;
  ok(cudaStreamGetId_ptsz(nullptr, &per_thread));
  CHECK(per_thread == identity(cudaStreamPerThread).second);
}

TEST_CASE("sim: only the devices in use get a context") {
  sim::reset(3);
  int device = -1;
  ok(cudaGetDevice(&device));
  ok(cudaInitDevice(2, 0, 0));
  in_background([] { return cudaFree(nullptr); }, 1).get();
  CHECK_FALSE(sim::has_context(0));
  CHECK(sim::has_context(1));
  CHECK(sim::has_context(2));
  ok(cudaFree(nullptr));
  CHECK(sim::has_context(0));
}

TEST_CASE("sim: peer access has NCCL, limits and bad links") {
  rig team{4, recent_nccl};
  sim::set_peer_capable(3, 1, false);
  CHECK_FALSE(sim::peer_access_enabled(3, 0));
  sim::set_peer_limit(1);
  ok(cudaDeviceEnablePeerAccess(2, 0));
  CHECK(cudaDeviceEnablePeerAccess(0, 0) == cudaErrorTooManyPeers);
  CHECK(cudaDeviceEnablePeerAccess(1, 0) == cudaErrorPeerAccessUnsupported);
  sim::set_peer_limit(8);
  team.connect();
  CHECK(cudaDeviceEnablePeerAccess(0, 0) == cudaErrorPeerAccessAlreadyEnabled);

  sim::corrupt_peer_copies(0, 1);
  for (const std::size_t to : {1U, 2U}) {
    ok(cudaMemcpyPeerAsync(team[to].x, team[to].rank, team[0].x, 0, 4096, team[to].s));
    CHECK((team[to].x.read(team[to].s) == floats(1024, 1)) == (to == 2));
  }
  sim::stall_peer_copies(0, 2);
  ok(cudaMemcpyPeerAsync(team[2].x, 2, team[0].x, 0, 4096, team[2].s));
  CHECK(stays_busy(team[2].s, 20ms));
  sim::release();
}

TEST_CASE("sim: drivers and devices can be missing or broken") {
  sim::reset(2);
  int count = 0;
  sim::set_driver(sim::driver::missing);
  CHECK(cudaGetDeviceCount(&count) == cudaErrorInsufficientDriver);
  ok(cudaDriverGetVersion(&count));
  CHECK(count == 0);
  sim::set_driver(sim::driver::no_gpu);
  CHECK(cudaGetDeviceCount(&count) == cudaErrorNoDevice);
  sim::set_driver(sim::driver::working);
  sim::lose_device(1);
  CHECK(cudaSetDevice(1) == cudaErrorUnknown);
  sim::set_device_memory(0, 100, 60);
  void* memory = nullptr;
  CHECK(cudaMalloc(&memory, 41) == cudaErrorMemoryAllocation);

  const stream s;
  sim::hold(s);
  auto waiting = in_background([&] { return cudaStreamSynchronize(s); });
  sim::inject_device_fault(0, cudaErrorAssert);
  CHECK(waiting.get() == cudaErrorAssert);
  CHECK(cudaMalloc(&memory, 1) == cudaErrorAssert);
}

TEST_CASE("sim: an old NCCL lacks newer calls, and frees inside a group") {
  rig team{1, [] { sim::set_nccl_version(21904); }};
  const auto fp8 = static_cast<ncclDataType_t>(10);
  CHECK(ncclBcast(team[0].x, 1, fp8, 0, team[0].comm, team[0].s) == ncclInvalidArgument);
#if NCCL_VERSION_CODE >= 22803
  CHECK(ncclGather(team[0].x, team[0].x, 1, ncclFloat, 0, team[0].comm, team[0].s) ==
        ncclInvalidUsage);
#endif
  ok(ncclGroupStart());
  team.abort(0);
  CHECK(sim::live().communicators == 0);
  ok(ncclGroupEnd());
}

TEST_CASE("sim: a newer NCCL leaves the handle of a failed ncclCommInitRank to be aborted") {
  const auto [version, leaves_handle, warning] = GENERATE(table<int, bool, std::string>({
      {22907, false, "Duplicate GPU detected"},
      {23003, false, "Multiple ranks detected using the same GPU on this node."},
      {23007, false, "Multiple Ranks are using the same GPU/Partition."},
      {23102, true, "Multiple Ranks are using the same GPU/Partition."},
  }));
  sim::reset(1);
  sim::set_nccl_version(version);
  const ncclUniqueId id = new_id();
  ncclComm_t comms[2] = {};
  auto other = in_background([&] { return ncclCommInitRank(&comms[1], 2, id, 1); });
  CHECK(ncclCommInitRank(&comms[0], 2, id, 0) == ncclInvalidUsage);
  CHECK(other.get() == ncclInvalidUsage);
  CHECK(std::string{ncclGetLastError(nullptr)}.find(warning) != std::string::npos);
  for (ncclComm_t comm : comms) {
    CHECK((comm != nullptr) == leaves_handle);
    ok(ncclCommAbort(comm));
  }
  CHECK(sim::live().communicators == 0);
  CHECK(sim::misuses() == 0);
}

}  // namespace raw
