#pragma once

#include <ncclpp/comm/uneven.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

inline void send(call_builder& call, const memory_view& in, int peer) {
  call.with_rank(peer, "peer");
  call.reads(in);
  call.submit(in.data, nullptr, in.size, 0);
}

inline void recv(call_builder& call, const memory_view& out, int peer) {
  call.with_rank(peer, "peer");
  call.writes(out);
  call.submit(nullptr, out.data, out.size, out.size);
}

}  // namespace detail

namespace members {

/// Transfers between two ranks, of any trivially copyable type. They behave as collectives do.
/// Sends and receives of a pair match in order, and must have the same size. Each may wait for its
/// partner, so transfers that must run at once go in one group.
class point_to_point : public uneven {
 public:
  /// Sends `in` to `peer`.
  template <class In, detail::if_buffer<In> = 0>
  void send(In&& in, int peer, const detail::stream_choice& stream = {},
            call_site where = call_site::current()) const {
    detail::check_input<In>();
    detail::call_builder call{state_, call_kind::send, stream, where};
    detail::send(call, call.view(in), peer);
  }

  /// Receives `out` from `peer`.
  template <class Out, detail::if_buffer<Out> = 0>
  void recv(Out&& out, int peer, const detail::stream_choice& stream = {},
            call_site where = call_site::current()) const {
    detail::check_output<Out>();
    detail::call_builder call{state_, call_kind::recv, stream, where};
    detail::recv(call, call.view(out), peer);
  }

  /// Sends `in` to rank `to` while it receives `out` from rank `from`. The two must not overlap.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void send_recv(In&& in, int to, Out&& out, int from, const detail::stream_choice& stream = {},
                 call_site where = call_site::current()) const {
    detail::check_input_and_output<In, Out>();
    detail::call_builder sending{state_, call_kind::send, stream, where, "send_recv"};
    detail::call_builder receiving{state_, call_kind::recv, stream, where, "send_recv"};
    const detail::memory_view sent = sending.view(in);
    const detail::memory_view received = sending.view(out);
    sending.apart(sent, received);
    sending.in_group([&] {
      detail::send(sending, sent, to);
      detail::recv(receiving, received, from);
    });
  }

 protected:
  using uneven::uneven;
};

}  // namespace members
NCCLPP_END_NAMESPACE
