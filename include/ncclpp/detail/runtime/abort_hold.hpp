#pragma once

/// \file
/// When an abort may go ahead, if nobody can tell whether other communicators have the same abort
/// flags. Each step is safe both if they do and if they do not.

#include <ncclpp/detail/runtime/comm_registry.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Whether the abort of `comm`, once held back, has still to wait: for its own work, or for a
/// communicator that may have its flags and is in use.
inline bool abort_must_wait(const owned_comm& comm) noexcept {
  if (comm.awaits_own_work) return true;
  for (std::size_t place = 0; const auto other = registry().next(place);) {
    const bool in_use = !other->flags_raised.is_open() && !other->handle_gone.is_open();
    if (!in_use || other.get() == &comm) continue;
    if (other->may_share_abort_flags(comm)) return true;
    // One that is known to share has failed too, but its work is being left to finish.
    if (comm.failure_state().guessed && other->shares_abort_flags(comm)) return true;
  }
  return false;
}

/// Whether it may have work on the GPU that has no marker behind it.
inline bool may_have_unmarked_work(const owned_comm& comm) noexcept {
  return comm.native_taken || comm.captured_by_program || comm.unseen_kernels ||
         comm.calls.has_unmarked();
}

/// Whether a failed communicator may have work that only its abort flags can end. One that failed
/// by a guess is probably healthy, and an abort would give its peers garbage. So this first waits
/// until its work has finished or passed its deadline.
inline bool needs_abort_flags(owned_comm& comm) noexcept {
  if (!comm.failure_state().guessed) return may_have_unmarked_work(comm) || comm.calls.busy();
  if (!comm.calls.busy()) return false;
  comm.awaits_own_work = true;
  comm.abort_held = true;
  poll_until([&] {
    const std::optional<timed_call> urgent = comm.limits.most_urgent(comm.calls.look());
    return !comm.awaits_own_work || !urgent || clock::now() >= urgent->deadline();
  });
  return comm.awaits_own_work.exchange(false);
}

/// Fails those whose work an abort of `comm` may spoil, and waits for their failure handlers. Most
/// adopted handles have nothing in common, so one that is no known relative is spared if idle.
inline void fail_possible_sharers(const owned_comm& comm) noexcept {
  const failure& own = comm.failure_state();
  for (std::size_t place = 0; const auto other = registry().next(place);) {
    if (!other->may_share_abort_flags(comm)) continue;
    if (other->family.relatives != comm.family.relatives && !other->calls.busy()) continue;
    other->inherit(own.cause, own.cancelled, /*guessed=*/true);
  }
  for (std::size_t place = 0; const auto other = registry().next(place);) {
    if (!other->failed() || !other->may_share_abort_flags(comm)) continue;
    other->peers_notified.wait_for(handler_limit);
  }
}

/// Returns once ncclCommAbort may be called on a failed communicator.
inline void hold_back_abort(owned_comm& comm) noexcept {
  if (needs_abort_flags(comm)) {
    fail_possible_sharers(comm);
  } else if (abort_must_wait(comm)) {
    comm.abort_held = true;
    comm.flags_raised.open();  // It has nothing left that they would end.
    while (abort_must_wait(comm)) latch{}.wait_for(milliseconds{20});
  }
  comm.abort_held = false;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
