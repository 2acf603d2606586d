#pragma once

#include <ncclpp/detail/runtime/tracked_call.hpp>

#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Makes a setup_call (such as an init, a split or a registration) under the deadline. It runs as a
/// task, so that the caller can give up on it, and so that it is outside any ncclGroupStart that
/// the program has open.
class async_setup_call {
 public:
  /// Starts the call.
  async_setup_call(owned_comm& comm, const setup_call& call)
      : comm_(comm), context_(comm.context(name_of(call.kind), call.where)), kind_(call.kind) {
    done_ = start_awaitable_task(
        [kept = comm.shared_from_this(), call, context = context_] { run(*kept, call, context); });
    if (!done_) refuse<error>(context_, "the system has no thread to give");
  }

  /// Returns when the call has, or when the communicator has failed.
  void await() const {
    while (!done_->wait_for(milliseconds{10}) && !comm_.failed()) {
    }
  }

  /// The same, but throws unless the call succeeded.
  void complete() const {
    await();
    comm_.require_usable(context_, ignored_flags(kind_));
  }

 private:
  static unsigned ignored_flags(call_kind kind) noexcept {
    // That of an init is for a handle which is adopted while it is suspended.
    const bool allowed =
        changes_suspension(kind) || kind == call_kind::deregister || kind == call_kind::init;
    return allowed ? comm_state::suspended_flag : 0;
  }

  static void run(owned_comm& comm, const setup_call& call, const error_context& context) noexcept {
    call_lock lock = comm.try_lock(ignored_flags(call.kind));
    if (!lock) return;  // The caller finds it unusable.
    try {
      device_scope gpu{comm.api};
      pending_call record = call_without_data(call.kind, call.where);
      tracked_call tracked{comm, lock, {&record, 1}, gpu};
      tracked.run([&] {
        NCCLPP_CALL(comm.api, context, cudaSetDevice, comm.device);
        const relaxed_capture relaxed{comm.api};
        const ncclResult_t result = call.run();
        // On a non-blocking communicator, some of these return success before they have finished.
        const bool unsure = result == ncclSuccess && comm.handle != nullptr;
        comm.complete(unsure ? ncclInProgress : result, call.nccl_function, context);
      });
    } catch (const std::exception& caught) {
      comm.fail(fault_of(caught, context));
    }
  }

  owned_comm& comm_;
  error_context context_;
  call_kind kind_;
  std::shared_ptr<latch> done_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
