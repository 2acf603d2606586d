#pragma once

/// \file
/// Keeps a communicator's state alive while an open group has calls on it, even if another thread
/// destroys the communicator.
///
/// Copying the shared pointer would do, but its two atomic operations show in a small group's time.
/// So the thread that made an owned communicator only sets a flag. That needs no fence: it has a
/// share while it sets the flag, so the thread that drops the last share sees the flag.

#include <ncclpp/detail/call/comm_state.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// A pointer to a comm_state, for use by one thread.
class comm_hold {
 public:
  comm_hold() = default;
  comm_hold(const comm_hold&) = delete;
  comm_hold& operator=(const comm_hold&) = delete;
  ~comm_hold() { reset(); }

  /// Makes the pointer that the program's objects share, from one that keeps all that they need.
  /// Only copies of the result may be given to take(), whose flag nothing else looks at.
  template <class = void>  // Compiled only where it is used.
  static shared_state for_program(shared_state all) {
    comm_state* const comm = all.get();
    comm->home_thread = &current_thread;
    return {comm, [all = std::move(all)](comm_state*) mutable { hand_over(std::move(all)); }};
  }

  /// It must be null.
  void take(const shared_state& comm) noexcept {
    comm_ = comm.get();
    if (NCCLPP_UNLIKELY(comm_->home_thread != &current_thread) ||
        NCCLPP_UNLIKELY(comm_->hold.load(std::memory_order_relaxed) != hold_flag::none)) {
      return take_share(comm);
    }
    comm_->hold.store(hold_flag::held, std::memory_order_relaxed);
  }

  void reset() noexcept {
    if (!try_reset()) drop_share(*std::exchange(comm_, nullptr));
  }

  /// Does nothing and returns false if there is a share to drop, which may run destructors.
  [[nodiscard]] bool try_reset() noexcept {
    if (NCCLPP_UNLIKELY(comm_ == nullptr)) return true;
    if (NCCLPP_UNLIKELY(share_ != nullptr) ||
        NCCLPP_UNLIKELY(comm_->hold.load(std::memory_order_acquire) == hold_flag::last)) {
      return false;
    }
    std::exchange(comm_, nullptr)->hold.store(hold_flag::none, std::memory_order_release);
    return true;
  }

  [[nodiscard]] comm_state* get() const noexcept { return comm_; }
  comm_state& operator*() const noexcept { return *comm_; }
  comm_state* operator->() const noexcept { return comm_; }
  explicit operator bool() const noexcept { return comm_ != nullptr; }

 private:
  /// Drops `all`, or leaves that to the holder of the flag. If that is clearing the flag at this
  /// very moment, the state and its stream leak.
  NCCLPP_COLD static void hand_over(shared_state all) noexcept {
    comm_state& comm = *all;
    // It is stored first, because the holder may drop it as soon as the flag has changed.
    comm.last_share.swap(all);
    hold_flag expected = hold_flag::held;
    if (!comm.hold.compare_exchange_strong(expected, hold_flag::last)) comm.last_share.swap(all);
  }

  [[gnu::noinline]] void take_share(const shared_state& comm) noexcept { share_ = comm; }

  [[gnu::noinline]] void drop_share(comm_state& comm) noexcept {
    shared_state dropped;
    dropped.swap(share_ != nullptr ? share_ : comm.last_share);
  }

  comm_state* comm_ = nullptr;
  shared_state share_;  // Null if the flag serves.
};

}  // namespace detail
NCCLPP_END_NAMESPACE
