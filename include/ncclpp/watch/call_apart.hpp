#pragma once

/// \file
/// Calls that set things up: init, split, shrink and registration. Each runs on a thread of its
/// own, which the caller can leave behind, and which is outside any group that the program has
/// open.

#include <ncclpp/watch/watched_call.hpp>

#include <functional>
#include <memory>
#include <utility>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Makes the NCCL call. It may outlive the caller, so it shares what it touches.
using setup_work = std::function<ncclResult_t(const call_record&)>;

inline void run_apart(monitor& m, pending_call call, const char* nccl_call,
                      const setup_work& work) noexcept {
  if (!try_enter(m)) return;
  const entered inside{m};
  const api_table& api = m.link.api;
  const error_context context = m.link.context(name_of(call.kind), call.where);
  try {
    m.call_streams.clear();
    begin(m, {&call, 1}, /*captured=*/false);
    if (call.kind != call_kind::init) tell_peers(m, {&call, 1});
    if (is_collective(call.kind)) confirm_with_peers(m);
    NCCLPP_CALL(api, context, cudaSetDevice, m.link.device);
    const relaxed_capture relaxed{api};
    ncclResult_t result = m.failed() ? ncclSuccess : work(call);
    // Some of these return success from a non-blocking communicator before they have finished.
    if (result == ncclSuccess && m.link.handle != nullptr) result = ncclInProgress;
    settle(m, result, nccl_call, context);
    finish(m, m.link.runtime_calls(), context);
  } catch (const std::exception& caught) {
    m.fail(fault_of(caught, context));
  }
}

class call_apart {
 public:
  call_apart(std::shared_ptr<monitor> m, call_kind kind, call_site where, const char* nccl_call,
             setup_work work)
      : monitor_(std::move(m)), context_(monitor_->link.context(name_of(kind), where)) {
    const auto run = [m = monitor_, done = done_, kind, where, nccl_call, work = std::move(work)] {
      run_apart(*m, call_without_data(kind, where), nccl_call, work);
      done->open();
    };
    if (start_thread("ncclpp-setup", run)) return;
    throw error(heading(context_) + "the system has no thread to give", context_);
  }

  /// Returns when the call has, or the communicator has failed.
  void await() const {
    while (!done_->wait_for(milliseconds{10}) && !monitor_->failed()) {
    }
  }

  /// The same, but throws unless the call succeeded.
  void complete() const {
    await();
    monitor_->throw_if_unusable(context_);
  }

 private:
  std::shared_ptr<monitor> monitor_;
  error_context context_;
  std::shared_ptr<latch> done_ = std::make_shared<latch>();
};

}  // namespace detail
NCCLPP_END_NAMESPACE
