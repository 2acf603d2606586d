#pragma once

/// \file
/// Wraps `ncclCommRegister(comm, data, bytes, &handle)`, `ncclCommWindowRegister(comm, data, bytes,
/// &window, flags)` and the two calls that undo them.

#include <ncclpp/collectives/communicator_base.hpp>
#include <ncclpp/detail/call/window_rules.hpp>
#include <ncclpp/detail/cuda/allocation.hpp>
#include <ncclpp/log.hpp>

#include <memory>
#include <mutex>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

inline constexpr call_descriptor register_buffer_call{call_kind::register_buffer};
inline constexpr call_descriptor register_window_call{call_kind::register_window, nullptr, 22700};

/// NCCL may write these from another thread, after the caller has given up.
struct registration_result {
  void* handle = nullptr;
  ncclResult_t local_error = ncclSuccess;
};

template <class = void>  // Compiled only where it is used.
registered_memory register_memory(call_builder& call, const memory_view& memory,
                                  std::optional<window_kind> window) {
  call.reads(memory);
  comm_state& comm = call.comm();
  const error_context context = call.context();
  if (window) {
    require_nccl(register_window_call.since, comm.version, "a window", context);
    check_window_memory(comm, memory, context);
  }
  if (memory.size == 0) return {};
  refuse_inside_group(context);
  if (window == window_kind::symmetric) warn_if_abort_cannot_free(comm, context);

  const auto result = std::make_shared<registration_result>();
  const auto run = [&comm, memory, window, result] {
    if (window) {
      return comm.api.ncclCommWindowRegister(comm.handle, memory.data, memory.bytes(),
                                             &result->handle, static_cast<int>(*window));
    }
    // No other rank takes part, so an error does not have to fail the communicator.
    result->local_error =
        comm.api.ncclCommRegister(comm.handle, memory.data, memory.bytes(), &result->handle);
    return ncclSuccess;
  };
  const char* const function = window ? "ncclCommWindowRegister" : "ncclCommRegister";
  const call_kind kind = window ? call_kind::register_window : call_kind::register_buffer;
  comm.ops.run_setup(comm, {kind, function, context.where, run});
  check(comm.api, result->local_error, function, context);

  const registered_memory made{result->handle, window.has_value(), window == window_kind::symmetric,
                               memory.range()};
  if (window && made.handle == nullptr) comm.signals = signal_support::unavailable;
  if (made.symmetric && comm.signals != signal_support::unavailable) {
    comm.signals = signal_support::ready;
  }
  const std::lock_guard lock{comm.registered_mutex};
  if (made.handle != nullptr) comm.registered.push_back(made);
  return made;
}

/// Comes before NCCL unmaps memory, which does not wait for the kernels that use it.
inline void await_unseen_kernels(const comm_state& comm) noexcept {
  if (comm.unseen_kernels) wait_for_gpu(comm.api);
}

/// An owner's teardown deregisters whatever is still listed in comm_state::registered.
inline void deregister_memory(comm_state& comm, registered_memory memory, bool unwinding) noexcept {
  const auto run = [&comm, memory] {
    await_unseen_kernels(comm);
    std::unique_lock lock{comm.registered_mutex};
    for (auto each = comm.registered.begin(); each != comm.registered.end(); ++each) {
      if (each->handle != memory.handle) continue;
      comm.registered.erase(each);
      lock.unlock();
      return comm.deregister(memory);
    }
    return ncclSuccess;
  };
  try {
    const setup_call call{call_kind::deregister, "deregistering", {}, run};
    if (comm.owner != nullptr) return comm.owner->deregister(comm, call, unwinding);
    comm.ops.run_setup(comm, call);
  } catch (const std::exception& caught) {
    if (comm.owner == nullptr) log(caught.what());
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
    detail::drop_when_unused(std::move(comm_));
  }
  /// \endcond

  /// NCCL's handle, or ncclWindow_t. Null where NCCL found nothing to do.
  [[nodiscard]] void* native() const noexcept { return memory_.handle; }

 private:
  friend detail::access;

  registration(detail::shared_state comm, detail::registered_memory memory) noexcept
      : comm_(std::move(comm)), memory_(memory) {}

  detail::shared_state comm_;
  detail::registered_memory memory_;
};

template <class Data, detail::if_buffer<Data>>
registration communicator_base::register_buffer(Data&& data, call_site where) const {
  detail::check_input<Data>();
  const detail::optional_stream unused{stream_ref::null_stream()};
  detail::call_builder call{state_, detail::register_buffer_call, unused, where};
  return detail::access::construct<registration>(
      state_, detail::register_memory(call, call.view(data), std::nullopt));
}

template <class Data, detail::if_buffer<Data>>
registration communicator_base::register_window(Data&& data, window_kind kind,
                                                call_site where) const {
  detail::check_output<Data>();
  const detail::optional_stream unused{stream_ref::null_stream()};
  detail::call_builder call{state_, detail::register_window_call, unused, where};
  return detail::access::construct<registration>(
      state_, detail::register_memory(call, call.view(data), kind));
}

NCCLPP_END_NAMESPACE
