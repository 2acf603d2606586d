#pragma once

/// \file
/// Wraps `ncclSend(in, count, type, peer, comm, stream)` and
/// `ncclRecv(out, count, type, peer, comm, stream)`.

#include <ncclpp/collectives/communicator_base.hpp>
#include <ncclpp/detail/call/plain_transfer.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_FLAT inline ncclResult_t launch_send(comm_state& comm, const pending_call& c) {
  return comm.api.ncclSend(c.in, c.count, c.nccl_type, c.peer, comm.handle, c.stream_handle);
}

NCCLPP_FLAT inline ncclResult_t launch_recv(comm_state& comm, const pending_call& c) {
  return comm.api.ncclRecv(c.out, c.count, c.nccl_type, c.peer, comm.handle, c.stream_handle);
}

inline constexpr call_descriptor send_call{call_kind::send, launch_send};
inline constexpr call_descriptor recv_call{call_kind::recv, launch_recv};

inline void transfer(call_builder& call, const memory_view& buffer, transfer_end end) {
  call.set_peer(end.peer, "peer");
  end.kind == call_kind::send ? call.reads(buffer) : call.writes(buffer);
  call.submit(buffer.data, buffer.data, buffer.size);
}

template <class B>
NCCLPP_FLAT void checked_transfer(const shared_state& comm, B& buffer, transfer_end end,
                                  const stream_info* given, call_site where) {
  const optional_stream stream = optional_stream::from(given);
  call_builder call{comm, end.kind == call_kind::send ? send_call : recv_call, stream, where};
  transfer(call, call.view(buffer), end);
}

template <class B>
NCCLPP_FLAT bool try_plain_transfer(const shared_state& comm, B& buffer, call_site where,
                                    const stream_info* stream, transfer_end end) {
  const launch_function launch = end.kind == call_kind::send ? launch_send : launch_recv;
  return store_plain_transfer(comm, unlocated_view(buffer), end, launch, stream, where);
}

/// What `send` and `recv` do.
template <class B>
void send_or_recv(const shared_state& comm, B& buffer, transfer_end end, const stream_info* stream,
                  call_site where) {
  if constexpr (knows_location<B>) {
    if (NCCLPP_LIKELY(try_plain_transfer(comm, buffer, where, stream, end))) return;
  }
  checked_transfer(comm, buffer, end, stream, where);
}

inline void add_send(const call_builder& call, const void* in, std::size_t count, int to) {
  call.add_part(send_call, in, nullptr, count, to);
}

inline void add_recv(const call_builder& call, void* out, std::size_t count, int from) {
  call.add_part(recv_call, nullptr, out, count, from);
}

}  // namespace detail

template <class In, detail::if_buffer<In>>
void communicator_base::send(In&& in, int peer, const detail::optional_stream& stream,
                             call_site where) const {
  detail::check_input<In>();
  detail::send_or_recv(state_, in, {peer, call_kind::send}, stream.get(), where);
}

template <class Out, detail::if_buffer<Out>>
void communicator_base::recv(Out&& out, int peer, const detail::optional_stream& stream,
                             call_site where) const {
  detail::check_output<Out>();
  detail::send_or_recv(state_, out, {peer, call_kind::recv}, stream.get(), where);
}

template <class In, class Out, detail::if_buffer<In>, detail::if_buffer<Out>>
void communicator_base::send_recv(In&& in, int to, Out&& out, int from,
                                  const detail::optional_stream& stream, call_site where) const {
  detail::check_input_and_output<In, Out>();
  detail::call_builder sending{state_, detail::send_call, stream, where, "send_recv"};
  detail::call_builder receiving{state_, detail::recv_call, stream, where, "send_recv"};
  const detail::memory_view source = sending.view(in);
  const detail::memory_view target = receiving.view(out);
  sending.check_no_overlap(source, target);
  sending.in_group([&] {
    detail::transfer(sending, source, {to, call_kind::send});
    detail::transfer(receiving, target, {from, call_kind::recv});
  });
}

NCCLPP_END_NAMESPACE
