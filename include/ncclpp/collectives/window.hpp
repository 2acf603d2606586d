#pragma once

/// \file
/// Wraps `ncclMemAlloc` and `ncclCommWindowRegister`.

#include <ncclpp/detail/call/symmetric_memory.hpp>

NCCLPP_BEGIN_NAMESPACE

template <class T>
class window_view;

/// An array that every rank has. The other ranks write to it with communicator_base::put, and their
/// kernels can read and write it. It is a buffer, so it can be passed to any call or copy.
/// Move-only; a moved-from window is refused with usage_error.
///
/// The destructor waits for the communicator's work under the deadline, and then for the GPU, as
/// cudaFree does. It may outlive an owning communicator.
template <class T, class Api>
class window {
  static_assert(detail::is_element<T> && !std::is_const_v<T>,
                "ncclpp: the element type must be trivially copyable and not const");

 public:
  /// `T`.
  using value_type = T;

  /// An empty window, to assign to.
  window() noexcept = default;

  /// A collective: every rank gets `count` elements, whose bytes are zero. It blocks under the
  /// deadline, so it cannot be in a group, and each rank of a team needs a thread. Throws
  /// unsupported_error before NCCL 2.27, out_of_memory_error, size_error for no elements, and the
  /// communicator's failure.
  window(const communicator_base& comm, std::size_t count, call_site where = call_site::current())
      : state_(
            new state{comm, call_kind::window, detail::view_of_elements<T>(nullptr, count), where}),
        size_(count),
        location_(state_->comm().device) {}

  /// \cond
  window(window&& other) noexcept
      : state_(std::move(other.state_)),
        size_(std::exchange(other.size_, 0)),
        location_(std::exchange(other.location_, detail::moved_from)) {}
  window& operator=(window&& other) noexcept {
    window taken{std::move(other)};
    state_.swap(taken.state_);
    std::swap(size_, taken.size_);
    std::swap(location_, taken.location_);
    return *this;
  }
  ~window() { detail::drop_behind_calls(std::move(state_)); }
  /// \endcond

  /// @{
  /// This rank's elements, which the host cannot read.
  [[nodiscard]] T* data() noexcept { return elements(); }
  [[nodiscard]] const T* data() const noexcept { return elements(); }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] std::size_t size_bytes() const noexcept { return size_ * sizeof(T); }
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }
  /// @}

  /// @{
  /// As for device_span.
  /// A view of a temporary window does not compile.
  [[nodiscard]] device_span<T> subspan(std::size_t offset, std::size_t count,
                                       call_site where = call_site::current()) & {
    return device_span<T>{*this, where}.subspan(offset, count, where);
  }
  [[nodiscard]] device_span<const T> subspan(std::size_t offset, std::size_t count,
                                             call_site where = call_site::current()) const& {
    return device_span<const T>{*this, where}.subspan(offset, count, where);
  }
  void subspan(std::size_t, std::size_t) const&& = delete;
  [[nodiscard]] std::vector<T> to_host(stream_ref stream,
                                       call_site where = call_site::current()) const {
    return device_span<const T>{*this, where}.to_host(stream, where);
  }
  /// @}

  /// NCCL's ncclWindow_t. From NCCL 2.29 on, it is null if the ranks cannot map each other's
  /// memory.
  [[nodiscard]] void* native() const noexcept { return state_ ? state_->window() : nullptr; }

  /// For a kernel that the program launches itself: see device_communicator::view, in device.cuh,
  /// which defines this too. Throws as that does, and unsupported_error if native() is null.
  [[nodiscard]] window_view<T> view(call_site where = call_site::current()) const;

 private:
  friend detail::access;

  using state = detail::symmetric_memory<Api>;

  [[nodiscard]] T* elements() const noexcept {
    return state_ ? reinterpret_cast<T*>(state_->data()) : nullptr;
  }

  std::shared_ptr<state> state_;
  std::size_t size_ = 0;
  int location_ = detail::anywhere;
};

NCCLPP_END_NAMESPACE
