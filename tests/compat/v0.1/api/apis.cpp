// The Api parameter: linked_api, loaded_api, a program's own, and explicit instantiation.

#include <atomic>
#include <string>
#include <utility>

#include "cases.hpp"

struct counting_api : nc::linked_api {
  static inline std::atomic<int> allocations{0};
  static inline std::atomic<int> all_reduces{0};
  static inline std::atomic<int> groups{0};

  static cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
    ++allocations;
    return linked_api::cudaMalloc(memory, bytes);
  }
  static ncclResult_t ncclAllReduce(const void* in, void* out, std::size_t count,
                                    ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                    cudaStream_t stream) {
    ++all_reduces;
    return linked_api::ncclAllReduce(in, out, count, type, op, comm, stream);
  }
  static ncclResult_t ncclGroupEnd() {
    ++groups;
    return linked_api::ncclGroupEnd();
  }
};

struct absent_api : nc::loaded_api {
  static const char* load_error() { return "no NCCL today"; }
};

extern template class nc::device_buffer<short>;
template class nc::device_buffer<short>;
template class nc::device_buffer<float, counting_api>;
template class nc::pinned_buffer<float, counting_api>;
template class nc::device_span<short>;
template class nc::device_span<const short>;
template class nc::premul_sum<float>;
template class nc::basic_device_guard<counting_api>;
template class nc::basic_stream<counting_api>;
template class nc::basic_event<counting_api>;
template class nc::basic_graph<counting_api>;
template class nc::basic_peer_access<counting_api>;
template class nc::basic_communicator<counting_api>;
template class nc::basic_communicator_ref<counting_api>;
template class nc::basic_team<counting_api>;
template class nc::result<nc::basic_team<counting_api>>;

namespace {

template <template <class> class Basic, class Alias>
constexpr bool is_alias = std::is_same_v<Basic<nc::linked_api>, Alias>;
static_assert(is_alias<nc::basic_device_guard, nc::device_guard> &&
              is_alias<nc::basic_stream, nc::stream> && is_alias<nc::basic_event, nc::event> &&
              is_alias<nc::basic_graph, nc::graph> &&
              is_alias<nc::basic_peer_access, nc::peer_access> &&
              is_alias<nc::basic_communicator, nc::communicator> &&
              is_alias<nc::basic_communicator_ref, nc::communicator_ref> &&
              is_alias<nc::basic_team, nc::team>);
static_assert(std::is_same_v<nc::basic_team<>, nc::team> &&
              std::is_same_v<nc::basic_communicator<>, nc::communicator> &&
              std::is_same_v<nc::basic_communicator_ref<>, nc::communicator_ref> &&
              std::is_same_v<nc::basic_stream<>, nc::stream> &&
              std::is_same_v<nc::basic_event<>, nc::event> &&
              std::is_same_v<nc::basic_graph<>, nc::graph> &&
              std::is_same_v<nc::basic_device_guard<>, nc::device_guard> &&
              std::is_same_v<nc::basic_peer_access<>, nc::peer_access>);
static_assert(std::is_same_v<nc::device_buffer<int, nc::linked_api>, nc::device_buffer<int>>);
static_assert(std::is_same_v<nc::pinned_buffer<int, nc::linked_api>, nc::pinned_buffer<int>>);

// Every member that a derived Api may hide and forward to.
template <class Api>
struct all_members : Api {
  using Api::cudaGetLastError, Api::cudaDriverGetVersion, Api::cudaRuntimeGetVersion,
      Api::cudaGetDeviceCount, Api::cudaGetDevice, Api::cudaSetDevice, Api::cudaDeviceSynchronize,
      Api::cudaDeviceGetAttribute, Api::cudaDeviceGetPCIBusId,
      Api::cudaDeviceGetStreamPriorityRange, Api::cudaDeviceCanAccessPeer,
      Api::cudaDeviceEnablePeerAccess, Api::cudaDeviceDisablePeerAccess, Api::cudaDeviceGetMemPool,
      Api::cudaMemPoolSetAccess, Api::cudaMemPoolGetAccess, Api::cudaMalloc, Api::cudaFree,
      Api::cudaMallocAsync, Api::cudaFreeAsync, Api::cudaHostAlloc, Api::cudaFreeHost,
      Api::cudaPointerGetAttributes, Api::cudaMemcpyAsync, Api::cudaMemcpyPeerAsync,
      Api::cudaMemsetAsync, Api::cudaStreamCreateWithPriority, Api::cudaStreamDestroy,
      Api::cudaStreamGetId, Api::cudaStreamGetPriority, Api::cudaStreamQuery,
      Api::cudaStreamSynchronize, Api::cudaStreamWaitEvent, Api::cudaStreamIsCapturing,
      Api::cudaStreamBeginCapture, Api::cudaStreamEndCapture,
      Api::cudaThreadExchangeStreamCaptureMode, Api::cudaEventCreateWithFlags,
      Api::cudaEventDestroy, Api::cudaEventRecord, Api::cudaEventQuery, Api::cudaEventSynchronize,
      Api::cudaEventElapsedTime, Api::cudaGraphInstantiate, Api::cudaGraphLaunch,
      Api::cudaGraphDestroy, Api::cudaGraphExecDestroy, Api::ncclGetVersion, Api::ncclGetUniqueId,
      Api::ncclCommInitRankConfig, Api::ncclCommSplit, Api::ncclCommFinalize, Api::ncclCommDestroy,
      Api::ncclCommAbort, Api::ncclCommGetAsyncError, Api::ncclCommCount, Api::ncclCommUserRank,
      Api::ncclCommCuDevice, Api::ncclCommRegister, Api::ncclCommDeregister, Api::ncclMemAlloc,
      Api::ncclMemFree, Api::ncclRedOpCreatePreMulSum, Api::ncclRedOpDestroy, Api::ncclGroupStart,
      Api::ncclGroupEnd, Api::ncclAllReduce, Api::ncclReduce, Api::ncclBroadcast,
      Api::ncclAllGather, Api::ncclReduceScatter, Api::ncclSend, Api::ncclRecv, Api::ncclCommShrink,
      Api::ncclCommWindowRegister, Api::ncclCommWindowDeregister, Api::ncclAlltoAll,
      Api::ncclGather, Api::ncclScatter, Api::ncclGetErrorString, Api::ncclGetLastError,
      Api::load_error;
};
static_assert(sizeof(all_members<nc::linked_api>) + sizeof(all_members<nc::loaded_api>) > 0);

template <class Api>
void check_api() {
  sim::reset(2);
  CHECK(Api::load_error() == nullptr && nc::nccl_version<Api>() == NCCL_VERSION_CODE);
  const nc::basic_device_guard<Api> guard{gpu1};
  CHECK(nc::device::count<Api>() == 2 && nc::device::current<Api>() == gpu1);
  CHECK(gpu1.attribute<Api>(cudaDevAttrWarpSize) == 32 && gpu1.bus_id<Api>() == gpu1.bus_id());
  CHECK(nc::can_access_peer<Api>(gpu0, gpu1) && nc::basic_peer_access<Api>{gpu0, gpu1});
  CHECK(nc::enable_peer_access<Api>(gpu1, gpu0) == nc::peer_state::enabled);
  CHECK(nc::enable_peer_access<Api>(nc::device_list::all<Api>()).size() == 2);
  CHECK(nc::grant_pool_access<Api>(gpu0, gpu1) == nc::peer_state::enabled);

  nc::basic_team<Api> team{quiet()};
  nc::pinned_buffer<int, Api> x(gpu0, {1});
  nc::device_buffer<int, Api> y(gpu1, {2});
  const nc::basic_communicator_ref<Api> first = team[0];
  const nc::basic_stream<Api> on{gpu1};
  nc::group<Api>([&] {
    first.all_reduce(x, nc::sum);
    team[1].all_reduce(y, nc::sum, on);
  });
  nc::basic_event<Api> done{gpu1};
  done.record(on);
  team[1].stream().wait_for(done);
  CHECK(y.to_host(team[1].stream()) == ints{3});
  const nc::basic_graph<Api> clear = nc::capture<Api>(on, [&] { nc::fill_zero(y, on); });
  clear.launch(on);
  CHECK(y.to_host(on) == ints{0});
  team.wait();

  nc::basic_communicator<Api> comm{nc::unique_id::generate<Api>(), 0, 1, gpu0};
  CHECK_THROWS(nc::usage_error, nc::recover(std::move(comm)));  // it has no side channel
  comm = nc::connect<Api>(nc::job::from_environment());
  comm = nc::connect<Api>(nc::job::from_environment(), gpu1);
  CHECK(comm.device() == gpu1);
}

}  // namespace

CASE(a_derived_api) {
  check_api<counting_api>();
  CHECK(counting_api::allocations > 0 && counting_api::all_reduces >= 2 &&
        counting_api::groups > 0);
  CHECK_THROWS(nc::unsupported_error, nc::basic_team<absent_api>{});
  NOTHROW(nc::linked_api::load_error());
}

CASE(the_loaded_api) {
  check_api<nc::loaded_api>();
  const std::string& path = nc::loaded_api::path();
  CHECK(contains(path, "ncclpp_sim"));
}
