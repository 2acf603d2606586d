#pragma once

#include <ncclpp/comm/point_to_point.hpp>
#include <ncclpp/watch/call_apart.hpp>

#include <algorithm>
#include <exception>
#include <memory>
#include <utility>

NCCLPP_BEGIN_NAMESPACE

/// What a window is for.
enum class window_kind : int {
  plain = 0,
  symmetric = 1,  ///< Every rank passes the same offsets, which allows NCCL's fastest kernels.
};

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

inline registered_memory register_memory(call_builder& call, const memory_view& memory,
                                         std::optional<window_kind> window) {
  call.reads(memory);
  const std::shared_ptr<connection> link = call.comm.link;
  if (window) {
    require_nccl(since::windows, link->version, "a window", call.context);
    // NCCL would skip the barrier that the other ranks wait in.
    if (memory.size == 0) refuse<size_error>(call.context, "a window cannot be empty");
    if (window == window_kind::symmetric && memory.range().begin % 4096 != 0) {
      refuse<pointer_error>(call.context,
                            "a symmetric window must be aligned to 4096 bytes, as "
                            "memory_kind::nccl is");
    }
  }
  if (memory.size == 0) return {};

  // NCCL may write the handle from another thread, after the caller has given up.
  const auto made = std::make_shared<registered_memory>(registered_memory{nullptr, bool{window}});
  const auto refusal = std::make_shared<ncclResult_t>(ncclSuccess);
  if (window) {
    make_setup_call(call.comm, call_kind::register_window, "ncclCommWindowRegister", call.context,
                    [=](const call_record&) {
                      return link->api.ncclCommWindowRegister(link->handle, memory.data,
                                                              memory.bytes(), &made->handle,
                                                              static_cast<int>(*window));
                    });
  } else {
    // This one is local, so its failure leaves the communicator in step.
    make_setup_call(call.comm, call_kind::register_buffer, "ncclCommRegister", call.context,
                    [=](const call_record&) {
                      *refusal = link->api.ncclCommRegister(link->handle, memory.data,
                                                            memory.bytes(), &made->handle);
                      return ncclSuccess;
                    });
    check(link->api, *refusal, "ncclCommRegister", call.context);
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

/// Keeps memory registered with a communicator. Move-only. Destroy it before the memory is freed.
/// The destructor waits for the communicator's work under the deadline; on a borrowed handle the
/// program must have waited. It may outlive an owning communicator, and then does nothing.
class [[nodiscard]] registration {
 public:
  /// Holds nothing.
  registration() noexcept = default;

  /// \cond
  registration(registration&& other) noexcept
      : comm_(std::move(other.comm_)), memory_(std::exchange(other.memory_, {})) {}
  registration& operator=(registration&& other) noexcept {
    registration taken{std::move(other)};
    std::swap(comm_, taken.comm_);
    std::swap(memory_, taken.memory_);
    return *this;
  }
  ~registration() {
    if (memory_.handle != nullptr) {
      detail::release_when_unused(
          [comm = comm_, memory = memory_, unwinding = std::uncaught_exceptions() > 0] {
            detail::deregister_memory(*comm, memory, unwinding);
          });
    }
    detail::drop_when_unused(comm_);
  }
  /// \endcond

  /// NCCL's handle, or ncclWindow_t. Null where NCCL found nothing to do.
  [[nodiscard]] void* native() const noexcept { return memory_.handle; }

 private:
  friend detail::access;

  registration(std::shared_ptr<detail::comm_state> comm, detail::registered_memory memory) noexcept
      : comm_(std::move(comm)), memory_(memory) {}

  std::shared_ptr<detail::comm_state> comm_;
  detail::registered_memory memory_;
};

namespace members {

/// Registration, which lets NCCL use memory without staging copies. It works best with
/// memory_kind::nccl. Both calls block under the deadline, and cannot be in a group.
class registering : public point_to_point {
 public:
  /// Local, but if one rank passes registered memory to a collective, all must. Throws a
  /// usage_error, nccl_error, and the communicator's failure.
  template <class Data, detail::if_buffer<Data> = 0>
  registration register_buffer(Data&& data, call_site where = call_site::current()) const {
    detail::check_input<Data>();
    detail::call_builder call{state_, call_kind::register_buffer, stream_ref::null_stream(), where};
    return detail::access::construct<registration>(
        state_, detail::register_memory(call, call.view(data), std::nullopt));
  }

  /// A collective: every rank registers its window at the same point. Throws as above, and
  /// unsupported_error before NCCL 2.27.
  template <class Data, detail::if_buffer<Data> = 0>
  registration register_window(Data&& data, window_kind kind = window_kind::symmetric,
                               call_site where = call_site::current()) const {
    detail::check_output<Data>();
    detail::call_builder call{state_, call_kind::register_window, stream_ref::null_stream(), where};
    return detail::access::construct<registration>(
        state_, detail::register_memory(call, call.view(data), kind));
  }

 protected:
  using point_to_point::point_to_point;
};

}  // namespace members
NCCLPP_END_NAMESPACE
