#pragma once

#include <ncclpp/comm/call_builder.hpp>
#include <ncclpp/comm/point_to_point.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_FLAT NCCLPP_INLINE void send(const call_request& request, const memory_view& in, int peer) {
  call_builder call{request};
  call.with_rank(peer, "peer");
  call.reads(in);
  call.submit(in.data, nullptr, in.size, 0);
}

NCCLPP_FLAT NCCLPP_INLINE void recv(const call_request& request, const memory_view& out, int peer) {
  call_builder call{request};
  call.with_rank(peer, "peer");
  call.writes(out);
  call.submit(nullptr, out.data, out.size, out.size);
}

NCCLPP_INLINE void send_recv(const call_request& request, const memory_view& in, int to,
                             const memory_view& out, int from) {
  call_builder call{request};
  call.apart(in, out);
  call_request receiving = request;
  receiving.kind = call_kind::recv;
  call.in_group([&] {
    send(request, in, to);
    recv(receiving, out, from);
  });
}

}  // namespace detail
NCCLPP_END_NAMESPACE
