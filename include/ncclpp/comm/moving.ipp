#pragma once

#include <ncclpp/comm/moving.hpp>
#include <ncclpp/comm/parts.hpp>

#include <cstddef>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

inline bool has_all_to_all(const call_builder& call) noexcept {
  return call.comm.link->version >= since::all_to_all;
}

NCCLPP_FLAT NCCLPP_INLINE void broadcast(const call_request& request, const memory_view& in,
                                         const memory_view& out, int root) {
  call_builder call{request};
  const bool is_root = call.with_rank(root, "root");
  if (is_root) {
    call.reads_and_writes(in, out);
    call.holds(out, "output", in.size);
    call.apart_or_at(in, out, 0);
  } else {
    call.writes(out);
  }
  call.submit(is_root ? in.data : out.data, out.data, out.size, out.size);
}

NCCLPP_FLAT NCCLPP_INLINE void all_gather(const call_request& request, const memory_view& in,
                                          const memory_view& out) {
  call_builder call{request};
  call.reads_and_writes(in, out);
  call.holds(out, "output", in.size, call.ranks());
  call.apart_or_at(in, out, in.size * static_cast<std::size_t>(call.comm.rank));
  call.submit(in.data, out.data, in.size, out.size);
}

NCCLPP_INLINE void all_to_all(const call_request& request, const memory_view& in,
                              const memory_view& out) {
  call_builder call{request};
  call.reads_and_writes(in, out);
  if (in.size % call.ranks() != 0) {
    refuse<size_error>(call.context(), "input has ", in.size, " elements, which ", call.ranks(),
                       " ranks cannot share equally");
  }
  call.holds(out, "output", in.size);
  call.apart(in, out);
  const std::size_t share = in.size / call.ranks();
  if (has_all_to_all(call)) return call.submit(in.data, out.data, share, out.size);
  const auto each = [=](int) { return share; };
  call.submit_in_parts(out.data, share, out.size,
                       [&] { add_all_to_all_parts(call, in, each, out, each); });
}

// With NCCL_CHECK_POINTERS, NCCL's gather and scatter demand the buffer that they ignore off the
// root. The other one stands in.

NCCLPP_INLINE void gather(const call_request& request, const memory_view& in,
                          const memory_view& out, int root) {
  call_builder call{request};
  const bool is_root = call.with_rank(root, "root");
  if (is_root) {
    call.reads_and_writes(in, out);
    call.holds(out, "output", in.size, call.ranks());
    call.apart_or_at(in, out, in.size * static_cast<std::size_t>(root));
  } else {
    call.reads(in);
  }
  void* const target = is_root ? out.data : in.data;
  const std::size_t written = is_root ? out.size : 0;
  if (has_all_to_all(call)) return call.submit(in.data, target, in.size, written);
  call.submit_in_parts(target, in.size, written, [&] {
    add_gather_parts(call, in, out, root, [&](int) { return in.size; });
  });
}

NCCLPP_INLINE void scatter(const call_request& request, const memory_view& in,
                           const memory_view& out, int root) {
  call_builder call{request};
  const bool is_root = call.with_rank(root, "root");
  if (is_root) {
    call.reads_and_writes(in, out);
    call.holds(in, "input", out.size, call.ranks());
    call.apart_or_at(out, in, out.size * static_cast<std::size_t>(root));
  } else {
    call.writes(out);
  }
  if (has_all_to_all(call)) {
    return call.submit(is_root ? in.data : out.data, out.data, out.size, out.size);
  }
  call.submit_in_parts(out.data, out.size, out.size, [&] {
    add_scatter_parts(call, in, out, root, [&](int) { return out.size; });
  });
}

}  // namespace detail
NCCLPP_END_NAMESPACE
