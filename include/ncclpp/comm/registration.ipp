#pragma once

#include <ncclpp/comm/call_builder.hpp>
#include <ncclpp/comm/registration.hpp>
#include <ncclpp/watch/call_apart.hpp>
#include <ncclpp/watch/watchdog.hpp>

#include <algorithm>
#include <exception>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Makes a set-up call: under the deadline on an owner, and directly on a borrowed handle.
inline void make_setup_call(comm_state& comm, call_kind kind, const char* nccl_call,
                            const error_context& context, setup_work work) {
  refuse_inside_group(context);
  if (comm.watch) {
    return call_apart{comm.watch, kind, context.where, nccl_call, std::move(work)}.complete();
  }
  const device_scope scope{comm.link->api, comm.device, context};
  const clock::time_point deadline = after(clock::now(), comm.borrowed_timeout);
  ncclResult_t result = work({});
  if (result == ncclSuccess || result == ncclInProgress) {
    result = comm.link->settle([&] { return clock::now() >= deadline; });
  }
  if (result == ncclInProgress) refuse<timeout_error>(context, "timed out");
  check(comm.link->api, result, nccl_call, context);
}

NCCLPP_INLINE registered_memory register_memory(const call_request& request,
                                                const memory_view& memory,
                                                std::optional<window_kind> window) {
  call_builder call{request};
  call.reads(memory);
  const std::shared_ptr<connection> link = call.comm.link;
  if (window) {
    require_nccl(since::windows, link->version, "a window", call.context());
    // NCCL would skip the barrier that the other ranks wait in.
    if (memory.size == 0) refuse<size_error>(call.context(), "a window cannot be empty");
    if (window == window_kind::symmetric && memory.range().begin % 4096 != 0) {
      refuse<pointer_error>(call.context(),
                            "a symmetric window must be aligned to 4096 bytes, as "
                            "memory_kind::nccl is");
    }
  }
  if (memory.size == 0) return {};

  // NCCL may write the handle from another thread, after the caller has given up.
  const auto made = std::make_shared<registered_memory>(registered_memory{nullptr, bool{window}});
  const auto refusal = std::make_shared<ncclResult_t>(ncclSuccess);
  if (window) {
    make_setup_call(call.comm, call_kind::register_window, "ncclCommWindowRegister", call.context(),
                    [=](const call_record&) {
                      return link->api.ncclCommWindowRegister(link->handle, memory.data,
                                                              memory.bytes(), &made->handle,
                                                              static_cast<int>(*window));
                    });
  } else {
    // This one is local, so its failure leaves the communicator in step.
    make_setup_call(call.comm, call_kind::register_buffer, "ncclCommRegister", call.context(),
                    [=](const call_record&) {
                      *refusal = link->api.ncclCommRegister(link->handle, memory.data,
                                                            memory.bytes(), &made->handle);
                      return ncclSuccess;
                    });
    check(link->api, *refusal, "ncclCommRegister", call.context());
  }
  const std::lock_guard lock{link->registered_mutex};
  if (made->handle != nullptr) link->registered.push_back(*made);
  return *made;
}

/// Whatever this leaves undone, the communicator's teardown does.
inline void deregister_memory(comm_state& comm, registered_memory memory, bool unwinding) noexcept {
  const std::shared_ptr<connection> link = comm.link;
  const error_context context = link->context("deregister", {});
  const auto deregister = [link, memory](const call_record&) {
    std::unique_lock lock{link->registered_mutex};
    auto& all = link->registered;
    const auto found = std::find_if(all.begin(), all.end(), [&](registered_memory other) {
      return other.handle == memory.handle;
    });
    if (found == all.end()) return ncclSuccess;
    all.erase(found);
    lock.unlock();
    return link->deregister(memory);
  };
  try {
    if (!comm.watch) {
      return make_setup_call(comm, call_kind::deregister, "deregistering", context, deregister);
    }
    monitor& watch = *comm.watch;
    if (watch.failed() || watch.closing.is_open()) return;
    if (unwinding) shared_watchdog().catch_up(watch);
    if (unwinding && watch.calls.busy()) return;
    wait_in_progress{watch, nullptr, std::nullopt, context}.await();
    call_apart{comm.watch, call_kind::deregister, {}, "deregistering", deregister}.await();
  } catch (const std::exception& caught) {
    if (!comm.watch) log(caught.what());
  }
}

}  // namespace detail

NCCLPP_INLINE registration::~registration() {
  if (memory_.handle != nullptr) {
    detail::release_when_unused(
        [comm = comm_, memory = memory_, unwinding = std::uncaught_exceptions() > 0] {
          detail::deregister_memory(*comm, memory, unwinding);
        });
  }
  detail::drop_when_unused(std::move(comm_));
}

NCCLPP_END_NAMESPACE
