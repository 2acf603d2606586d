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

/// Runs a step that frees behind the gate. If that is closed, it returns false instead.
NCCLPP_COLD inline bool unless_exiting(function_ref<void()> step) {
  const gate::guard entered{exit_gate};
  if (!entered) return false;
  last_freeing_began = clock::now();
  step();
  return true;
}

/// Waits for what is behind the closed gate, until the newest step has run for `limit`. One that
/// has been stuck for longer may just have got free, and gets a third as much.
inline void await_exit_gate(milliseconds limit) noexcept {
  const auto empty = [] { return exit_gate.empty(); };
  if (!poll_until(empty, limit / 3)) poll_until(empty, limit - elapsed_since(last_freeing_began));
}

}  // namespace detail
NCCLPP_END_NAMESPACE
