#pragma once

/// \file
/// Keeps a communicator's state alive while an open group has calls on it, even if another thread
/// destroys the communicator.
///
/// Copying the shared pointer would do, but its two atomic operations show in a small group's time.
/// So the thread that made an owned communicator only sets a flag. That needs no fence: the call is
/// made through a share, so whoever drops the last one does so afterwards.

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

  /// It must be null.
  void take(const shared_state& comm) noexcept {
    comm_ = comm.get();
    if (NCCLPP_UNLIKELY(comm_->maker != &current_thread) ||
        NCCLPP_UNLIKELY(comm_->hold.load(std::memory_order_relaxed) != maker_hold::none)) {
      return take_share(comm);
    }
    comm_->hold.store(maker_hold::held, std::memory_order_relaxed);
  }

  void reset() noexcept {
    comm_state* const comm = std::exchange(comm_, nullptr);
    if (NCCLPP_UNLIKELY(comm == nullptr)) return;
    if (NCCLPP_UNLIKELY(share_ != nullptr) ||
        NCCLPP_UNLIKELY(comm->hold.load(std::memory_order_acquire) == maker_hold::last)) {
      return drop_share(*comm);
    }
    comm->hold.store(maker_hold::none, std::memory_order_release);
  }

  /// For when the program's last share goes. If the flag is set, its holder drops `comm` later.
  /// Should that thread be clearing the flag at this very moment, the state leaks.
  NCCLPP_COLD static void hand_over(shared_state comm) noexcept {
    comm_state& state = *comm;
    state.last_share.swap(comm);
    maker_hold expected = maker_hold::held;
    if (!state.hold.compare_exchange_strong(expected, maker_hold::last))
      state.last_share.swap(comm);
  }

  [[nodiscard]] comm_state* get() const noexcept { return comm_; }
  comm_state& operator*() const noexcept { return *comm_; }
  comm_state* operator->() const noexcept { return comm_; }
  explicit operator bool() const noexcept { return comm_ != nullptr; }

 private:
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
