#pragma once

/// \file
/// Wraps `ncclSend(in, count, type, peer, comm, stream)` and
/// `ncclRecv(out, count, type, peer, comm, stream)`.

#include <ncclpp/collectives/communicator_base.hpp>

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

inline void send(call_builder& call, const memory_view& in, int peer) {
  call.set_peer(peer, "peer");
  call.reads(in);
  call.submit(in.data, nullptr, in.size);
}

inline void recv(call_builder& call, const memory_view& out, int peer) {
  call.set_peer(peer, "peer");
  call.writes(out);
  call.submit(nullptr, out.data, out.size);
}

inline void add_send(const call_builder& call, const void* in, std::size_t count, int to) {
  call.add_part(send_call, in, nullptr, count, to);
}

inline void add_recv(const call_builder& call, void* out, std::size_t count, int from) {
  call.add_part(recv_call, nullptr, out, count, from);
}

}  // namespace detail

template <class In, detail::if_buffer<In>>
NCCLPP_FLAT void communicator_base::send(In&& in, int peer, const detail::optional_stream& stream,
                                         call_site where) const {
  detail::check_input<In>();
  detail::call_builder call{state_, detail::send_call, stream, where};
  detail::send(call, call.view(in), peer);
}

template <class Out, detail::if_buffer<Out>>
NCCLPP_FLAT void communicator_base::recv(Out&& out, int peer, const detail::optional_stream& stream,
                                         call_site where) const {
  detail::check_output<Out>();
  detail::call_builder call{state_, detail::recv_call, stream, where};
  detail::recv(call, call.view(out), peer);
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
    detail::send(sending, source, to);
    detail::recv(receiving, target, from);
  });
}

NCCLPP_END_NAMESPACE
