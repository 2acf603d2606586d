#include <base/expect.hpp>
#include <ncclpp/cuda/peer_access.hpp>

using eight_gpus = expect::clean_machine<8>;
using nc::device;
using nc::peer_state;

TEST_CASE_METHOD(eight_gpus, "peer access is enabled once, in one direction") {
  const nc::device_guard guard{device{3}};
  CHECK(nc::enable_peer_access(device{7}, device{0}) == peer_state::enabled);
  CHECK(nc::enable_peer_access(device{7}, device{0}) == peer_state::already_enabled);
  CHECK(sim::peer_access_enabled(7, 0));
  CHECK_FALSE(sim::peer_access_enabled(0, 7));
  CHECK(cudaGetLastError() == cudaSuccess);
  CHECK(device::current() == device{3});
}

TEST_CASE_METHOD(eight_gpus, "peer access follows what the program does behind its back") {
  const nc::device_guard guard{device{7}};
  REQUIRE(cudaDeviceEnablePeerAccess(0, 0) == cudaSuccess);
  CHECK(nc::enable_peer_access(device{7}, device{0}) == peer_state::already_enabled);
  REQUIRE(cudaDeviceDisablePeerAccess(0) == cudaSuccess);
  CHECK(nc::enable_peer_access(device{7}, device{0}) == peer_state::enabled);
}

TEST_CASE_METHOD(eight_gpus, "an incapable pair is a value, and is not remembered") {
  sim::set_peer_capable(1, 2, false);
  const nc::peer_access access{device{1}, device{2}, nc::on_exit::restore};
  CHECK(access.state() == peer_state::unsupported);
  CHECK_FALSE(access);
  CHECK_FALSE(nc::can_access_peer(device{1}, device{2}));
  CHECK(nc::grant_pool_access(device{1}, device{2}) == peer_state::unsupported);
  CHECK_FALSE(sim::has_context(1));

  sim::set_peer_capable(1, 2, true);
  sim::fail("cudaDeviceEnablePeerAccess", cudaErrorPeerAccessUnsupported);
  CHECK(nc::enable_peer_access(device{1}, device{2}) == peer_state::unsupported);
  CHECK(nc::enable_peer_access(device{1}, device{2}) == peer_state::enabled);
  CHECK(cudaGetLastError() == cudaSuccess);
}

TEST_CASE_METHOD(eight_gpus, "all pairs of a list are enabled in one call") {
  sim::set_peer_capable(5, 1, false);
  (void)nc::enable_peer_access(device{1}, device{3});
  std::string found;
  for (const auto [from, to, state] : nc::enable_peer_access({1, 3, 5})) {
    found += std::to_string(from.index()) + std::to_string(to.index()) + name_of(state) + ' ';
    CHECK(sim::peer_access_enabled(from.index(), to.index()) == (state != peer_state::unsupported));
  }
  CHECK(found == "13already_enabled 15enabled 31enabled 35enabled 51unsupported 53enabled ");
  CHECK_FALSE(sim::has_context(0));
}

TEST_CASE_METHOD(eight_gpus, "a scope restores only what it enabled, and only if asked") {
  (void)nc::peer_access{device{0}, device{1}};
  CHECK(sim::peer_access_enabled(0, 1));
  (void)nc::peer_access{device{0}, device{1}, nc::on_exit::restore};
  CHECK(sim::peer_access_enabled(0, 1));
  {
    nc::peer_access outer{device{2}, device{3}, nc::on_exit::restore};
    (void)nc::peer_access{device{2}, device{3}, nc::on_exit::restore};
    outer = take(outer);
    CHECK(outer.state() == peer_state::enabled);
    CHECK(sim::peer_access_enabled(2, 3));
    outer = nc::peer_access{device{4}, device{5}, nc::on_exit::restore};
    CHECK_FALSE(sim::peer_access_enabled(2, 3));

    const nc::device_guard guard{device{4}};
    REQUIRE(cudaDeviceDisablePeerAccess(5) == cudaSuccess);
  }
  CHECK(cudaGetLastError() == cudaSuccess);
}

TEST_CASE_METHOD(eight_gpus, "a pool needs a grant of its own") {
  const auto access_from = [](int index) {
    cudaMemPool_t pool = nullptr;
    cudaMemAccessFlags flags{};
    cudaMemLocation location{};
    location.type = cudaMemLocationTypeDevice;
    location.id = index;
    REQUIRE(cudaDeviceGetMemPool(&pool, 2) == cudaSuccess);
    REQUIRE(cudaMemPoolGetAccess(&flags, pool, &location) == cudaSuccess);
    return flags;
  };
  (void)nc::enable_peer_access(device{1}, device{2});
  CHECK(access_from(1) == cudaMemAccessFlagsProtNone);
  CHECK(nc::grant_pool_access(device{1}, device{2}) == peer_state::enabled);
  CHECK(nc::grant_pool_access(device{1}, device{2}) == peer_state::already_enabled);
  CHECK(nc::grant_pool_access(device{2}, device{2}) == peer_state::same_device);
  CHECK(access_from(1) == cudaMemAccessFlagsProtReadWrite);
  CHECK(access_from(3) == cudaMemAccessFlagsProtNone);
}

TEST_CASE_METHOD(eight_gpus, "the limit on peers is a clear error") {
  sim::set_peer_limit(2);
  for (const int to : {1, 2}) (void)nc::enable_peer_access(device{0}, device{to});
  CHECK_ERROR(nc::cuda_error, "to GPU 3 failed on GPU 0", nc::peer_access(device{0}, device{3}));
  CHECK_ERROR(nc::cuda_error, "limit on peers", nc::enable_peer_access(device{0}, device{3}));
  CHECK(cudaGetLastError() == cudaSuccess);
  CHECK(nc::enable_peer_access(device{0}, device{2}) == peer_state::already_enabled);
}
