#pragma once

/// \file
/// CUDA and NCCL unload while the process exits, and a call to them then can crash. The background
/// may still be freeing a communicator that nobody waits for, so it does that behind a gate, which
/// close_at_exit closes.

#include <ncclpp/detail/base/gate.hpp>
#include <ncclpp/detail/base/utility.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_SHARED inline gate exit_gate;

/// When unless_exiting last began a step.
NCCLPP_SHARED inline std::atomic<clock::time_point> last_freeing_began{clock::time_point{}};

/// Runs a step that frees behind the gate, or not at all if that is closed.
NCCLPP_COLD inline void unless_exiting(function_ref<void()> step) {
  const gate::guard entered{exit_gate};
  if (!entered) return;
  last_freeing_began = clock::now();
  step();
}

/// Waits for what is behind the closed gate, until the newest step has run for `limit`. One that
/// has been stuck for longer may just have got free, and gets a third as much.
inline void await_exit_gate(milliseconds limit) noexcept {
  const milliseconds left = limit - elapsed_since(last_freeing_began.load());
  poll_until([] { return exit_gate.empty(); }, left > limit / 3 ? left : limit / 3);
}

}  // namespace detail
NCCLPP_END_NAMESPACE
