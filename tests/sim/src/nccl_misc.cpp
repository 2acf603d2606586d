// Queries, registration and NCCL's allocator.
#include "call.hpp"
#include "machine.hpp"
#include "stream.hpp"

namespace ncclpp::sim::detail {
namespace {

#if NCCL_VERSION_CODE >= 22700
using window_handle = ncclWindow_t;
#else
using window_handle = void*;
#endif
constexpr int since_windows = 22703;
constexpr int since_aligned_windows = 22803;
constexpr int since_lone_windows = 22807;
constexpr int since_null_windows = 22902;

bool uses_virtual_memory() { return environment("NCCL_CUMEM_ENABLE") != "0"; }

void check_window_memory(const void* start) {
  const location where = look_up(start);
  if (!where.owner || !where.owner->virtual_memory) {
    refuse(ncclUnhandledCudaError, "Cuda failure 1 'invalid argument'");
  }
  const bool aligned = (to_id(start) - to_id(where.owner->address)) % 4096 == 0;
  if (!aligned && machine().nccl_version >= since_aligned_windows) {
    refuse(ncclInvalidArgument, "Window address must be suitably aligned.");
  }
}

ncclResult_t query_comm(const char* name, ncclComm_t comm, int* out, int comm_state::*field) {
  return nccl_call(name, [&] {
    check_pointer(out);
    *out = (*ready_comm(comm)).*field;
  });
}

template <class Handles>
void deregister(Handles& handles, const void* handle) {
  if (handle == nullptr || handles.erase(to_id(handle)) != 0) return;
  misuse("the registration is released, or is another communicator's");
  refuse(ncclInvalidUsage, "Deregister: Could not find handle");
}

}  // namespace

bool supports_windows(const comm_state& comm) {
  for (int other = 0; other < comm.size; ++other) {
    if (!comm.same_host(other)) return false;
  }
  return uses_virtual_memory();
}

NCCLPP_SIM_API ncclResult_t ncclGetVersion(int* version) {
  return nccl_call(__func__, [&] {
    check_pointer(version);
    *version = machine().nccl_version;
  });
}

NCCLPP_SIM_API const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSuccess: return "no error";
    case ncclUnhandledCudaError: return "unhandled cuda error";
    case ncclSystemError: return "unhandled system error";
    case ncclInternalError: return "internal error";
    case ncclInvalidArgument: return "invalid argument";
    case ncclInvalidUsage: return "invalid usage";
    case ncclRemoteError: return "remote process exited or there was a network error";
    case ncclInProgress: return "NCCL operation in progress";
    default: return "unknown result code";
  }
}

NCCLPP_SIM_API const char* ncclGetLastError(ncclComm_t /*comm*/) {
  const char* text = nullptr;
  plain_call(__func__, [&] { text = last_warning(); });
  return text;
}

NCCLPP_SIM_API ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  return nccl_call(__func__, [&] {
    check_pointer(asyncError);
    const comm_ptr state = find_comm(comm);
    *asyncError = state->in_progress ? ncclInProgress : state->async_error;
  });
}

NCCLPP_SIM_API ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  return query_comm(__func__, comm, count, &comm_state::size);
}

NCCLPP_SIM_API ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return query_comm(__func__, comm, device, &comm_state::device);
}

NCCLPP_SIM_API ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return query_comm(__func__, comm, rank, &comm_state::rank);
}

NCCLPP_SIM_API ncclResult_t ncclCommRegister(ncclComm_t comm, void* /*buff*/, size_t /*size*/,
                                             void** handle) {
  return nccl_call(__func__, [&] {
    check_pointer(handle);
    *handle = to_handle<void*>(*find_comm(comm)->registrations.insert(next_id()).first);
  });
}

NCCLPP_SIM_API ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
  return nccl_call(__func__, [&] { deregister(find_comm(comm)->registrations, handle); });
}

NCCLPP_SIM_API ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buff, size_t size,
                                                   window_handle* win, int winFlags) {
  const auto body = [&] {
    const bool recent = machine().nccl_version >= since_null_windows;
    if (buff == nullptr || size == 0) {
      if (recent) refuse(ncclInvalidArgument, "invalid pointer or size of a window");
      return;  // NCCL skips the barrier too
    }
    check_pointer(win);
    const comm_ptr state = ready_comm(comm);
    *win = nullptr;
    const bool supported = supports_windows(*state) &&
                           (state->size > 1 || machine().nccl_version >= since_lone_windows);
    if (!supported && recent) return;
    const window_state made{++state->windows_made, locate(buff), size, (winFlags & 1) != 0};
    auto poll = [state, buff, win, supported, made, id = next_id(),
                 barrier = exchange{state}]() mutable {
      if (supported) check_window_memory(buff);  // The other ranks then wait for this one.
      state->windows[id] = made;  // A rank that passes the barrier first may put at once.
      if (supported && !barrier.poll()) return false;
      *win = to_handle<window_handle>(id);
      if (made.symmetric && machine().nccl_version >= since_signals_with_windows) {
        state->signals_set_up = true;
      }
      return true;
    };
    add_job({state, std::move(poll), job_kind::unreported});
  };
  return grouped_call(__func__, body, since_windows);
}

NCCLPP_SIM_API ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, window_handle win) {
  const auto body = [&] { deregister(find_comm(comm)->windows, win); };
  return nccl_call(__func__, body, since_windows);
}

NCCLPP_SIM_API ncclResult_t ncclMemAlloc(void** ptr, size_t size) {
  return nccl_call(__func__, [&] {
    check_pointer(ptr);
    require_driver();
    *ptr = allocate(memory_kind::nccl, current_context(), size);
    if (*ptr != nullptr) look_up(*ptr).owner->virtual_memory = uses_virtual_memory();
  });
}

NCCLPP_SIM_API ncclResult_t ncclMemFree(void* ptr) {
  return nccl_call(__func__, [&] {
    require_driver();
    if (const auto owner = look_up(ptr).owner; owner && owner->retains != 0) {
      misuse("the allocation's handle is still retained, so its memory leaks");
    }
    free_memory(ptr, {memory_kind::nccl});
  });
}

}  // namespace ncclpp::sim::detail
