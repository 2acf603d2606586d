#pragma once

#include <ncclpp/comm/point_to_point.hpp>
#include <ncclpp/watch/registered_memory.hpp>

#include <memory>
#include <optional>
#include <utility>

NCCLPP_BEGIN_NAMESPACE

/// What a window is for.
enum class window_kind : int {
  plain = 0,
  symmetric = 1,  ///< Every rank passes the same offsets, which allows NCCL's fastest kernels.
};

namespace detail {

registered_memory register_memory(const call_request& request, const memory_view& memory,
                                  std::optional<window_kind> window);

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
  ~registration();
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
    const detail::stream_choice unused{stream_ref::null_stream()};
    const detail::call_request call{state_, call_kind::register_buffer, unused, where};
    return detail::access::construct<registration>(
        state_, detail::register_memory(call, call.view(data), std::nullopt));
  }

  /// A collective: every rank registers its window at the same point. Throws as above, and
  /// unsupported_error before NCCL 2.27.
  template <class Data, detail::if_buffer<Data> = 0>
  registration register_window(Data&& data, window_kind kind = window_kind::symmetric,
                               call_site where = call_site::current()) const {
    detail::check_output<Data>();
    const detail::stream_choice unused{stream_ref::null_stream()};
    const detail::call_request call{state_, call_kind::register_window, unused, where};
    return detail::access::construct<registration>(
        state_, detail::register_memory(call, call.view(data), kind));
  }

 protected:
  /// \cond
  using point_to_point::point_to_point;
  ~registering() = default;
  /// \endcond
};

}  // namespace members
NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/comm/registration.ipp>
#endif
