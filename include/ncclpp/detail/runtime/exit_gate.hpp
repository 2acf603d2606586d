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

/// Runs `step` behind the gate, or not at all if that is closed.
NCCLPP_COLD inline void unless_exiting(function_ref<void()> step) {
  const gate::guard entered{exit_gate};
  if (entered) step();
}

}  // namespace detail
NCCLPP_END_NAMESPACE
