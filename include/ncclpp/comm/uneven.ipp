#pragma once

#include <ncclpp/comm/parts.hpp>
#include <ncclpp/comm/uneven.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Where this rank's share lies among all the shares.
struct share_layout {
  std::size_t offset = 0;
  std::size_t count = 0;
  std::size_t total = 0;
};

inline share_layout lay_out(const call_builder& call, count_list counts) {
  if (counts.size() != call.ranks()) {
    refuse<size_error>(call.context(), counts.size(), " counts for ", call.ranks(), " ranks");
  }
  share_layout own;
  for (int rank = 0; rank < call.comm.size; ++rank) {
    if (rank == call.comm.rank) own = {own.total, counts(rank), own.total};
    if (__builtin_add_overflow(own.total, counts(rank), &own.total)) {
      refuse<size_error>(call.context(), "the sum of the counts overflows");
    }
  }
  return own;
}

/// The ranks compare their element types, so even one that moves nothing must have one.
inline void check_typed(const call_builder& call, const memory_view& one,
                        const memory_view& other = {}) {
  if (one.typed || other.typed) return;
  refuse<pointer_error>(call.context(),
                        "no_buffer does not say what the element type is; for a share of nothing, "
                        "pass an empty buffer");
}

/// Checks a call in which `part` is this rank's share and `whole` holds them all.
inline void check_shares(const call_builder& call, count_list counts, const memory_view& part,
                         const char* part_role, const memory_view& whole, const char* whole_role) {
  check_typed(call, part, whole);
  const share_layout own = lay_out(call, counts);
  call.holds(part, part_role, own.count);
  call.holds(whole, whole_role, own.total);
  call.apart_or_at(part, whole, own.offset);
}

NCCLPP_INLINE void all_gather_v(const call_request& request, const memory_view& in,
                                const memory_view& out, count_list counts) {
  call_builder call{request};
  call.reads_and_writes(in, out);
  check_shares(call, counts, in, "input", out, "output");
  call.submit_in_parts(out.data, in.size, out.size, [&] {
    for_each_share(call.comm.size, counts, [&](int root, std::size_t offset, std::size_t count) {
      void* const share = out.at(offset);
      call.add_part(call_kind::broadcast, root == call.comm.rank ? in.data : share, share, count,
                    root);
    });
  });
}

NCCLPP_INLINE void reduce_scatter_v(const call_request& request, const memory_view& in,
                                    const memory_view& out, count_list counts,
                                    const reduction& op) {
  call_builder call{request};
  call.reads_and_writes(in, out);
  check_shares(call, counts, out, "output", in, "input");
  call.reduces(op, in);
  call.submit_in_parts(out.data, out.size, out.size, [&] {
    for_each_share(call.comm.size, counts, [&](int root, std::size_t offset, std::size_t count) {
      call.add_part(call_kind::reduce, in.at(offset), root == call.comm.rank ? out.data : nullptr,
                    count, root);
    });
  });
}

NCCLPP_INLINE void gather_v(const call_request& request, const memory_view& in,
                            const memory_view& out, count_list counts, int root) {
  call_builder call{request};
  const bool is_root = call.with_rank(root, "root");
  if (is_root) {
    call.reads_and_writes(in, out);
    check_shares(call, counts, in, "input", out, "output");
  } else {
    call.reads(in);
    check_typed(call, in);
    if (counts.size() != 0) call.holds(in, "input", lay_out(call, counts).count);
  }
  call.submit_in_parts(out.data, in.size, is_root ? out.size : 0,
                       [&] { add_gather_parts(call, in, out, root, counts); });
}

NCCLPP_INLINE void scatter_v(const call_request& request, const memory_view& in,
                             const memory_view& out, count_list counts, int root) {
  call_builder call{request};
  if (call.with_rank(root, "root")) {
    call.reads_and_writes(in, out);
    check_shares(call, counts, out, "output", in, "input");
  } else {
    call.writes(out);
    check_typed(call, out);
    if (counts.size() != 0) call.holds(out, "output", lay_out(call, counts).count);
  }
  call.submit_in_parts(out.data, out.size, out.size,
                       [&] { add_scatter_parts(call, in, out, root, counts); });
}

NCCLPP_INLINE void all_to_all_v(const call_request& request, const memory_view& in,
                                count_list send_counts, const memory_view& out,
                                count_list recv_counts) {
  call_builder call{request};
  call.reads_and_writes(in, out);
  check_typed(call, in, out);
  const share_layout sent = lay_out(call, send_counts);
  const share_layout received = lay_out(call, recv_counts);
  call.holds(in, "input", sent.total);
  call.holds(out, "output", received.total);
  if (sent.count != received.count) {
    refuse<size_error>(call.context(), "the rank sends itself ", sent.count,
                       " elements, and receives ", received.count);
  }
  call.apart(in, out);
  call.submit_in_parts(out.data, in.size, out.size,
                       [&] { add_all_to_all_parts(call, in, send_counts, out, recv_counts); });
}

}  // namespace detail
NCCLPP_END_NAMESPACE
