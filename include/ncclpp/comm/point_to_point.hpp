#pragma once

#include <ncclpp/comm/uneven.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

void send(const call_request& request, const memory_view& in, int peer);

void recv(const call_request& request, const memory_view& out, int peer);

void send_recv(const call_request& request, const memory_view& in, int to, const memory_view& out,
               int from);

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
    const detail::call_request call{state_, call_kind::send, stream, where};
    detail::send(call, call.view(in), peer);
  }

  /// Receives `out` from `peer`.
  template <class Out, detail::if_buffer<Out> = 0>
  void recv(Out&& out, int peer, const detail::stream_choice& stream = {},
            call_site where = call_site::current()) const {
    detail::check_output<Out>();
    const detail::call_request call{state_, call_kind::recv, stream, where};
    detail::recv(call, call.view(out), peer);
  }

  /// Sends `in` to rank `to` while it receives `out` from rank `from`. The two must not overlap.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void send_recv(In&& in, int to, Out&& out, int from, const detail::stream_choice& stream = {},
                 call_site where = call_site::current()) const {
    detail::check_input_and_output<In, Out>();
    const detail::call_request call{state_, call_kind::send, stream, where, "send_recv"};
    detail::send_recv(call, call.view(in), to, call.view(out), from);
  }

 protected:
  /// \cond
  using uneven::uneven;
  ~point_to_point() = default;
  /// \endcond
};

}  // namespace members
NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/comm/point_to_point.ipp>
#endif
