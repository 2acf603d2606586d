// ncclpp/sim.hpp.

#include <future>
#include <string>

#include "cases.hpp"

namespace {

bool can_allocate(std::size_t bytes = 4) {
  return !throws<nc::cuda_error>([&] { const nc::device_buffer<char> x(gpu0, bytes); });
}

// Starts a barrier on both ranks.
nc::team busy_team() {
  nc::team team{{0, 1}, quiet()};
  nc::group([&] {
    for (auto& comm : team) comm.barrier();
  });
  return team;
}

}  // namespace

CASE(simulated_machine) {
  CHECK(ncclpp_simulator() == 1 && !sim::inside());
  NOTHROW(sim::inside());
  for (const auto state : {sim::driver::missing, sim::driver::no_gpu, sim::driver::too_old}) {
    sim::reset();
    sim::set_driver(state);
    CHECK(!can_allocate());
  }
  sim::reset(3);
  sim::set_driver(sim::driver::working);
  sim::set_driver_version(99000);
  sim::set_nccl_version(22105);
  sim::set_device_name(1, "Tesla T4");
  sim::set_device_attribute(sim::any_device, cudaDevAttrMultiProcessorCount, 40);
  int driver = 0;
  cudaDeviceProp properties{};
  CHECK(cudaDriverGetVersion(&driver) == cudaSuccess && driver == 99000 &&
        nc::nccl_version() == 22105);
  CHECK(cudaGetDeviceProperties(&properties, 1) == cudaSuccess &&
        same(properties.name, "Tesla T4"));
  CHECK(gpu1.attribute(cudaDevAttrMultiProcessorCount) == 40 && !sim::has_context(1));
  sim::set_device_memory(0, 1U << 20);
  CHECK(can_allocate(1U << 19) && sim::has_context(0));
  sim::set_device_memory(0, 1U << 20, 1U << 20);
  CHECK(!can_allocate(1U << 19));
  sim::set_peer_limit(1);
  CHECK_THROWS(nc::cuda_error, nc::enable_peer_access({0, 1, 2}));

  sim::reuse_stream_handles();
  cudaStream_t destroyed = nc::stream{gpu0}.native();
  const nc::stream reused{gpu0};
  CHECK(reused.native() == destroyed);
  sim::reuse_stream_handles(false);
  destroyed = nc::stream{gpu0}.native();
  CHECK(nc::stream{gpu0}.native() != destroyed);
}

CASE(simulated_hosts) {
  sim::reset(2);
  sim::set_host_id(1, "other");
  sim::teardown_waits_for_peers();
  sim::teardown_waits_for_peers(false);
  busy_team().wait();
  CHECK(!sim::peer_access_enabled(0, 1));  // NCCL enables it only within a host
}

CASE(simulated_failures) {
  sim::reset(2);
  sim::fail("cudaMalloc", cudaErrorMemoryAllocation);
  CHECK(!can_allocate() && sim::failed_function() == "cudaMalloc");
  sim::fail("cudaMalloc", cudaErrorMemoryAllocation, 2);
  CHECK(can_allocate() && !can_allocate());
  int count = 0;
  sim::fail_any(1);
  CHECK(cudaGetDeviceCount(&count) == cudaErrorUnknown);
  sim::fail_any(1, cudaErrorNoDevice, ncclInternalError);
  CHECK(ncclGetVersion(&count) == ncclInternalError);
  sim::fail_any_on_this_thread(1);
  CHECK(ncclGetVersion(&count) == ncclSystemError);
  sim::fail_any_on_this_thread(1, cudaErrorNoDevice, ncclInternalError);
  sim::cancel_failures();
  CHECK(can_allocate());

  sim::corrupt_peer_copies(0, 1);
  {
    const nc::stream on{gpu0};
    const nc::device_buffer<int> from(gpu0, ints(64));
    nc::device_buffer<int> to(gpu1, 64);
    sim::stall_peer_copies(0, 1);
    nc::copy(from, to, on);
    CHECK(!on.done());
    sim::release();
    CHECK(to.to_host(on) != ints(64));
  }
  sim::inject_device_fault(0);
  CHECK_THROWS(nc::device_fault_error, nc::device_buffer<int>(gpu0, 1));
  sim::inject_device_fault(1, cudaErrorAssert);
  CHECK_THROWS(nc::device_fault_error, nc::device_buffer<int>(gpu1, 1));
  sim::reset(1);
  sim::lose_device(0);
  CHECK(!can_allocate());
}

CASE(simulated_hangs) {
  sim::reset(2);
  sim::hang("cudaFree", 1);
  sim::hang("cudaMalloc");
  std::future<bool> allocating = std::async(std::launch::async, can_allocate, 4);
  CHECK(sim::wait_until_blocked("cudaMalloc") && !sim::wait_until_blocked("cudaFree", 1ms));
  sim::release("cudaMalloc");
  CHECK(allocating.get());
  sim::release();

  const auto start = std::chrono::steady_clock::now();
  sim::delay_collectives(50ms, 1);
  busy_team().wait();
  CHECK(std::chrono::steady_clock::now() - start >= 50ms);
  sim::delay_collectives(0ms);
  sim::stall_collectives(1);
  CHECK_THROWS(nc::timeout_error, busy_team().wait(50ms));
}

CASE(simulated_network_errors) {
  sim::stall_collectives();
  for (int form = 0; form < 4; ++form) {
    const nc::team team = busy_team();
    if (form == 0) sim::inject_async_error(team[0].native());
    if (form == 1) sim::inject_async_error(team[0].native(), ncclSystemError);
    if (form == 2) sim::inject_async_error_on(0);
    if (form == 3) sim::inject_async_error_on(0, ncclSystemError);
    CHECK_THROWS(nc::transport_error, team.wait());
  }
}

CASE(simulated_counts) {
  sim::reset(1);
  const nc::device_buffer<int> x(gpu0, 1);
  const nc::stream on{gpu0};
  const nc::event done{gpu0};
  const sim::resources live = sim::live();
  CHECK(live.allocations == 1 && live.streams == 1 && live.events == 1 && live.total() == 3);
  CHECK(live.graphs + live.communicators + live.registrations + live.ops == 0);
  CHECK(sim::calls("cudaMalloc") == 1 && sim::calls_on_this_thread("cudaMalloc") == 1);
  CHECK(sim::calls() > 1 && sim::calls_on_this_thread() > 1 && sim::misuses() == 0);
  CHECK(ncclGroupStart() == ncclSuccess && sim::group_depth() == 1 &&
        ncclGroupEnd() == ncclSuccess);
}
