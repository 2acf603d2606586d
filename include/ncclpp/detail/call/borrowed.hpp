#pragma once

/// \file
/// The call_ops of a borrowed handle. Nothing tracks its calls, so they go straight to NCCL.

#include <ncclpp/detail/call/launch.hpp>

#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_FLAT inline void submit_borrowed(comm_state& comm, call_range calls, nccl_group* group) {
  const batch only{&comm, calls};
  device_scope gpu{comm.api};
  if (comm.driver.applies()) gpu.assume(comm.device);
  launch_calls({&only, 1}, group, gpu);
}

inline void submit_several_borrowed(batch_range batches, nccl_group& group) {
  device_scope gpu{batches.first->comm->api};
  launch_calls(batches, &group, gpu);
}

inline void run_setup_borrowed(comm_state& comm, const setup_call& call) {
  const error_context context = comm.context(name_of(call.kind), call.where);
  const device_scope scope{comm.api, comm.device, context};
  ncclResult_t result = call.run();
  if (!is_error(result)) result = comm.await_nccl(comm.timeout);
  if (result == ncclInProgress) refuse<timeout_error>(context, "timed out");
  check(comm.api, result, call.nccl_function, context);
}

/// Throws at the deadline. The kernels then keep running, because only the owner may abort.
inline void wait_borrowed(comm_state& comm, const stream_info* stream,
                          std::optional<milliseconds> given, const error_context& context) {
  const milliseconds limit = given.value_or(comm.timeout);
  const device_scope scope{comm.api, comm.device, context};
  check_waitable(*stream, context);
  const relaxed_capture relaxed{comm.api};
  cudaError_t code = cudaErrorNotReady;
  const auto done = [&] {
    const ncclResult_t state = comm.async_state();
    if (state == ncclInProgress) return false;
    if (state != ncclSuccess) throw_fault(asynchronous_fault(comm, state, context));
    code = comm.api.cudaStreamQuery(stream->handle);
    return code != cudaErrorNotReady;
  };
  if (poll_until(done, limit)) return finish_wait(*stream, code, "cudaStreamQuery", context);
  refuse<timeout_error>(context, "timed out after ", limit,
                        ". The communicator is borrowed, so its work is still on the GPU: its "
                        "owner must call ncclCommAbort");
}

inline shared_state borrow(const api_table& api, ncclComm_t handle, call_site where) {
  const error_context context{"communicator_ref", where};
  check_timeout_variables(context);
  auto comm = std::make_shared<comm_state>(
      api, call_ops{submit_borrowed, submit_several_borrowed, run_setup_borrowed, wait_borrowed});
  comm->attach(handle, default_timeout("NCCLPP_CONNECT_TIMEOUT"), context);
  comm->driver.enable(api, comm->device);
  comm->timeout = default_timeout("NCCLPP_TIMEOUT");
  return comm;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
