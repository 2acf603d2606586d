#pragma once

/// \file
/// A short way into a group for the usual send or receive.
///
/// One function serves both directions, so that a group runs through half as much code as with a
/// call_builder for each. NCCL's launch leaves little of it in the instruction cache.

#include <ncclpp/detail/call/call_builder.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The rank at the other end, and whether this one sends or receives.
struct transfer_end {
  int peer;
  call_kind kind;
};

/// Stores the transfer in the open group, as a call_builder would. It stores nothing and returns
/// false if a check might refuse the transfer, or if it needs anything but the next slot.
inline bool store_plain_transfer(const shared_state& state, const memory_view& buffer,
                                 transfer_end end, launch_function launch,
                                 const stream_info* stream, call_site where) noexcept {
  open_group* const group = open_group::current();
  if (NCCLPP_UNLIKELY(group == nullptr) || NCCLPP_UNLIKELY(state == nullptr)) return false;
  const comm_state& comm = *state;
  const stream_info& on = stream != nullptr ? *stream : comm.stream;
  const bool sends = end.kind == call_kind::send;
  if (NCCLPP_UNLIKELY(!comm.usable()) || NCCLPP_UNLIKELY(current_thread.capture != nullptr) ||
      NCCLPP_UNLIKELY(on.device != comm.device) ||
      NCCLPP_UNLIKELY(on.handle == cudaStreamPerThread) ||
      NCCLPP_UNLIKELY(buffer.location != comm.device) ||
      NCCLPP_UNLIKELY(!buffer.writable && !sends) ||
      NCCLPP_UNLIKELY(static_cast<unsigned>(end.peer) >= static_cast<unsigned>(comm.size)) ||
      NCCLPP_UNLIKELY(!group->is_first(state, on.handle))) {
    return false;
  }
  pending_call* const call = group->first().try_append(on.handle);
  if (NCCLPP_UNLIKELY(call == nullptr)) return false;

  call->reset(end.kind, buffer.size * buffer.lanes, buffer.type, end.peer, where);
  call->launch = launch;
  call->in = call->out = buffer.data;
  // One range is left empty. With a branch, g++ would repeat the code below for each direction.
  const std::size_t read = buffer.bytes() * sends;
  call->memory = {{buffer.data, read}, {buffer.data, buffer.bytes() - read}};
  call->set_stream(on);
  call->order = group->next_order();
  if (end.peer == comm.rank) group->first().note_self_transfer(sends, buffer.bytes());
  return true;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
