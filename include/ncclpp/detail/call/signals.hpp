#pragma once

/// \file
/// What NCCL needs before a communicator can make one-sided calls.

#include <ncclpp/detail/call/launch.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

namespace since {
/// NCCL has the calls from 2.29.2, but before this release a `window` is not symmetric.
inline constexpr int one_sided = 22907;
inline constexpr int captured_signals = 23003;
inline constexpr int signals_with_first_window = 23200;
}  // namespace since

inline bool has_one_sided_calls(const api_table& api) noexcept {
  return api.ncclPutSignal != nullptr && api.ncclSignal != nullptr && api.ncclWaitSignal != nullptr;
}

inline ncclResult_t send_signal(const comm_state& comm, int peer, cudaStream_t stream) {
  return comm.api.ncclSignal(peer, /*index=*/0, /*context=*/0, /*flags=*/0, comm.handle, stream);
}

inline ncclResult_t await_signal(const comm_state& comm, int peer, cudaStream_t stream) {
  struct {  // ncclWaitSignalDesc_t, which older headers lack.
    int count;
    int peer;
    int index;
    int context;
  } wanted{1, peer, 0, 0};
  return comm.api.ncclWaitSignal(1, &wanted, comm.handle, stream);
}

/// Follows the registration of a `window`. Before NCCL 2.32, a communicator's first one-sided call
/// waits until every rank has made one. So here, where all ranks meet, each signals itself.
///
/// It leaves out a non-blocking communicator, which NCCL would fail if it cannot signal.
template <class = void>  // Compiled only where it is used.
NCCLPP_COLD void set_up_signals(comm_state& comm, const error_context& context) {
  if (comm.version < since::one_sided || comm.version >= since::signals_with_first_window ||
      comm.nonblocking || comm.signals_set_up.exchange(true) || !has_one_sided_calls(comm.api)) {
    return;
  }
  const device_scope scope{comm.api, comm.device, context};
  const auto run = [&comm, stream = make_stream(comm.api, comm.device, 0, context)] {
    nccl_group group{comm.api, {}};
    ncclResult_t result = send_signal(comm, comm.rank, stream->handle);
    const bool refused = result == ncclInvalidArgument || result == ncclInvalidUsage;
    comm.signals = refused ? signal_support::unavailable : signal_support::ready;
    if (result == ncclSuccess) result = await_signal(comm, comm.rank, stream->handle);
    return refused ? ncclSuccess : result != ncclSuccess ? result : group.end();
  };
  comm.ops.run_setup(comm, {call_kind::wait, "ncclSignal", context.where, run});
}

/// Refuses a one-sided call that NCCL would, since an error from NCCL fails the communicator.
inline void require_signals(const comm_state& comm, const stream_info& stream,
                            const error_context& context) {
  if (comm.version < since::one_sided) {
    require_nccl(since::one_sided, comm.version, context.operation, context);
  }
  if (!has_one_sided_calls(comm.api)) {
    refuse<unsupported_error>(context, "the Api lacks ncclPutSignal, ncclSignal or ncclWaitSignal");
  }
  if (comm.signals == signal_support::unavailable) {
    refuse<unsupported_error>(context,
                              "NCCL has no one-sided calls between these ranks. Their GPUs must be "
                              "able to reach each other's memory, and num_rma_ctx must not be 0");
  }
  // The windows of a borrowed handle are not known.
  if (comm.signals == signal_support::no_window_yet && comm.owner != nullptr &&
      !nccl_switch("NCCL_RMA_EAGER_INIT").value_or(comm.eager_signals)) {
    refuse(context,
           "NCCL sets up signals with a communicator's first symmetric window, and this one has "
           "had none. Make one, or set options::rma_eager_init");
  }
  if (comm.version < since::captured_signals && is_capturing(comm.api, stream.handle, context)) {
    refuse(context, "a one-sided call cannot be captured before NCCL 2.30.3");
  }
}

}  // namespace detail
NCCLPP_END_NAMESPACE
