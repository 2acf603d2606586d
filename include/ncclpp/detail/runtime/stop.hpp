#pragma once

/// \file
/// options::stop. The watchdog fails a communicator whose flag is set, which ends its waits. The
/// waits that come before there is a communicator have a `countdown` that the flag ends.

#include <ncclpp/detail/runtime/owned_comm.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_COLD inline fault stop_fault(const error_context& context) noexcept {
  fault made{fault_kind::aborted, no_memory_for_message, context, {}, left_on_purpose};
  if_memory_allows([&] { made.message = heading(context) + "options.stop was set"; });
  return made;
}

/// For a handler of an error that may only be the result of a countdown that the flag has ended.
NCCLPP_COLD inline void throw_if_stopped(const stop_flag* stop, const error_context& context) {
  if (is_set(stop)) throw_fault(stop_fault(context));
}

/// Whether options::stop is why this failed communicator has failed.
inline bool was_stopped(const owned_comm& comm) noexcept {
  const fault& cause = comm.failure_state().cause;
  return cause.kind == fault_kind::aborted && cause.code == left_on_purpose;
}

/// Whether a teardown has seen its work end, and has compared its calls with the other ranks'.
inline bool has_ended_in_order(const owned_comm& comm) noexcept {
  return comm.drained.is_open() && (comm.left_channel || !comm.channel);
}

NCCLPP_COLD inline void fail_if_stopped(owned_comm& comm) noexcept {
  if (!is_set(comm.stop) || has_ended_in_order(comm)) return;
  fault made = stop_fault(comm.current_context());
  if_memory_allows([&] { made.world_suspects.push_back(comm.world_rank); });
  comm.fail(std::move(made));
}

}  // namespace detail
NCCLPP_END_NAMESPACE
