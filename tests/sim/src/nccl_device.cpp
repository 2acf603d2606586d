// The host side of NCCL's device API. The simulator runs no device code, so it answers as NCCL does
// on GPUs that cannot map each other's memory.
#include "call.hpp"
#include "machine.hpp"

namespace ncclpp::sim::detail {
namespace {

constexpr int since_device_api = 22803;
constexpr int since_properties = 22902;
constexpr unsigned initializer_magic = 0xcafebeef;

/// The start of ncclCommProperties, which is the same in every version. Its header is missing from
/// some, and in others is not for host compilers. The program's initializer has zeroed the rest.
struct common_properties {
  std::size_t size;
  unsigned magic;
  unsigned version;
  int rank;
  int ranks;
  int device;
  int nvml_device;
  bool device_api;
  bool multimem;
};

}  // namespace

NCCLPP_SIM_API ncclResult_t ncclCommQueryProperties(ncclComm_t comm, common_properties* props) {
  const auto body = [&] {
    check_pointer(props);
    const comm_ptr state = ready_comm(comm);
    if (props->magic != initializer_magic) {
      refuse(ncclInvalidUsage, "The properties were not made with their initializer");
    }
    props->rank = state->rank;
    props->ranks = state->size;
    props->device = state->device;
    props->nvml_device = device_at(state->device).physical;
    props->device_api = props->multimem = false;
  };
  return nccl_call(__func__, body, since_properties);
}

NCCLPP_SIM_API ncclResult_t ncclDevCommCreate(ncclComm_t comm, const void* /*reqs*/,
                                              void* /*outDevComm*/) {
  const auto body = [&] {
    ready_comm(comm);
    refuse(ncclInvalidUsage, "The simulator has no device API, because it runs no device code");
  };
  return grouped_call(__func__, body, since_device_api);
}

NCCLPP_SIM_API ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const void* /*devComm*/) {
  const auto body = [&] {
    find_comm(comm);
    misuse("the device communicator never existed");
    refuse(ncclInvalidArgument, "No such device communicator");
  };
  return nccl_call(__func__, body, since_device_api);
}

}  // namespace ncclpp::sim::detail
