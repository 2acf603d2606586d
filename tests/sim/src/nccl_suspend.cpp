// Suspending and resuming, and the memory that a communicator holds.
#include "call.hpp"
#include "machine.hpp"
#include "stream.hpp"

namespace ncclpp::sim::detail {
namespace {

constexpr int since_suspend = 22907;
constexpr std::size_t persistent_bytes = std::size_t{4} << 20U;
constexpr std::size_t suspendable_bytes = std::size_t{32} << 20U;

#if NCCL_VERSION_CODE >= 22907
using memory_statistic = ncclCommMemStat_t;
#else
using memory_statistic = int;
#endif

/// A split or shrink passes on the memory together with the abort flag.
void require_own_memory(const comm_state& comm) {
  for (const auto& [id, other] : machine().comms) {
    if (id == comm.id || other->abort_flag != comm.abort_flag) continue;
    refuse(ncclInvalidUsage, "The communicator shares its memory with another");
  }
}

}  // namespace

std::size_t held_by_communicators(const device_state& device) {
  if (machine().nccl_version < since_suspend) return 0;
  std::size_t bytes = 0;
  for (const auto& [id, comm] : machine().comms) {
    const bool in_use = comm->initialized && !comm->finalized && !comm->releasing;
    if (!in_use || &device_at(comm->device) != &device) continue;
    bytes += persistent_bytes + (comm->suspended ? 0 : suspendable_bytes);
  }
  return bytes;
}

NCCLPP_SIM_API ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags) {
  const auto body = [&] {
    const comm_ptr state = ready_comm(comm);
    if ((flags & 1) == 0) return;  // NCCL_SUSPEND_MEM
    require_own_memory(*state);
    auto poll = [state, idle = poll_function{}, barrier = exchange{state}]() mutable {
      if (!idle) {
        if (state->suspended) refuse(ncclInvalidUsage, "The communicator is suspended already");
        idle = synchronize_device(state->device);
      }
      // An abort ends only the second of these waits.
      if (!idle() || !barrier.poll()) return false;
      return state->suspended = true;
    };
    add_job({state, std::move(poll)});
  };
  return grouped_call(__func__, body, since_suspend);
}

NCCLPP_SIM_API ncclResult_t ncclCommResume(ncclComm_t comm) {
  const auto body = [&] {
    const comm_ptr state = ready_comm(comm);
    require_own_memory(*state);
    auto poll = [state, mapped = false, barrier = exchange{state}]() mutable {
      if (!std::exchange(mapped, true)) {
        if (!state->suspended) refuse(ncclInvalidUsage, "The communicator is not suspended");
        if (free_bytes(device_at(state->device)) < suspendable_bytes) {
          refuse(ncclUnhandledCudaError, "Cuda failure 2 'out of memory'");
        }
        state->suspended = false;
      }
      return barrier.poll();
    };
    add_job({state, std::move(poll)});
  };
  return grouped_call(__func__, body, since_suspend);
}

NCCLPP_SIM_API ncclResult_t ncclCommMemStats(ncclComm_t comm, memory_statistic stat,
                                             std::uint64_t* value) {
  const auto body = [&] {
    const comm_ptr state = ready_comm(comm);
    check_pointer(value);
    // In the order of ncclCommMemStat_t. The sizes are the same while it is suspended.
    const std::uint64_t values[] = {suspendable_bytes, state->suspended ? 1U : 0U, persistent_bytes,
                                    persistent_bytes + suspendable_bytes};
    const auto index = static_cast<std::size_t>(stat);
    if (index >= std::size(values)) throw nccl_failure{ncclInvalidArgument};
    *value = values[index];
  };
  return nccl_call(__func__, body, since_suspend);
}

}  // namespace ncclpp::sim::detail
