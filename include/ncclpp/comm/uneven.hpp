#pragma once

#include <ncclpp/comm/moving.hpp>

#include <cstddef>
#include <initializer_list>
#include <type_traits>

NCCLPP_BEGIN_NAMESPACE

/// An argument that gives a number of elements for each rank: a braced list, or a vector or array
/// of std::size_t. It refers to them, and is not for keeping.
class count_list {
 public:
  /// \cond
  count_list() noexcept = default;
  count_list(const std::size_t* counts, std::size_t size, int) noexcept
      : counts_(counts), size_(size) {}
  count_list(std::initializer_list<std::size_t> counts) noexcept
      : count_list(counts.begin(), counts.size(), 0) {}
  template <
      class Counts,
      std::enable_if_t<std::is_same_v<detail::element_of<const Counts>, std::size_t>, int> = 0>
  count_list(const Counts& counts) noexcept : count_list(counts.data(), counts.size(), 0) {}

  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  std::size_t operator()(int rank) const noexcept { return counts_[rank]; }
  /// \endcond

 private:
  const std::size_t* counts_ = nullptr;
  std::size_t size_ = 0;
};

namespace detail {

/// Where this rank's share lies among all the shares.
struct share_layout {
  std::size_t offset = 0;
  std::size_t count = 0;
  std::size_t total = 0;
};

inline share_layout lay_out(const call_builder& call, count_list counts) {
  if (counts.size() != call.ranks()) {
    refuse<size_error>(call.context, counts.size(), " counts for ", call.ranks(), " ranks");
  }
  share_layout own;
  for (int rank = 0; rank < call.comm.size; ++rank) {
    if (rank == call.comm.rank) own = {own.total, counts(rank), own.total};
    if (__builtin_add_overflow(own.total, counts(rank), &own.total)) {
      refuse<size_error>(call.context, "the sum of the counts overflows");
    }
  }
  return own;
}

/// The ranks compare their element types, so even one that moves nothing must have one.
inline void check_typed(const call_builder& call, const memory_view& one,
                        const memory_view& other = {}) {
  if (one.typed || other.typed) return;
  refuse<pointer_error>(call.context,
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

inline void all_gather_v(call_builder& call, const memory_view& in, const memory_view& out,
                         count_list counts) {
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

inline void reduce_scatter_v(call_builder& call, const memory_view& in, const memory_view& out,
                             count_list counts, const reduction& op) {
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

inline void gather_v(call_builder& call, const memory_view& in, const memory_view& out,
                     count_list counts, int root) {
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

inline void scatter_v(call_builder& call, const memory_view& in, const memory_view& out,
                      count_list counts, int root) {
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

inline void all_to_all_v(call_builder& call, const memory_view& in, count_list send_counts,
                         const memory_view& out, count_list recv_counts) {
  call.reads_and_writes(in, out);
  check_typed(call, in, out);
  const share_layout sent = lay_out(call, send_counts);
  const share_layout received = lay_out(call, recv_counts);
  call.holds(in, "input", sent.total);
  call.holds(out, "output", received.total);
  if (sent.count != received.count) {
    refuse<size_error>(call.context, "the rank sends itself ", sent.count,
                       " elements, and receives ", received.count);
  }
  call.apart(in, out);
  call.submit_in_parts(out.data, in.size, out.size,
                       [&] { add_all_to_all_parts(call, in, send_counts, out, recv_counts); });
}

}  // namespace detail

namespace members {

/// Collectives in which the ranks' shares differ in size, and may be empty. Rank r's has
/// `counts[r]` elements, and a buffer that holds all shares has them in rank order, without gaps.
/// Otherwise each behaves as the even form does.
class uneven : public moving {
 public:
  /// all_gather. Every rank passes the same counts.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void all_gather_v(In&& in, Out&& out, count_list counts, const detail::stream_choice& stream = {},
                    call_site where = call_site::current()) const {
    detail::check_input_and_output<In, Out>();
    detail::call_builder call{state_, call_kind::all_gather_v, stream, where};
    detail::all_gather_v(call, call.view(in), call.view(out), counts);
  }

  /// reduce_scatter. Every rank passes the same counts.
  template <class In, class Out, class Op, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0,
            detail::if_reduction<Op> = 0>
  void reduce_scatter_v(In&& in, Out&& out, count_list counts, const Op& op,
                        const detail::stream_choice& stream = {},
                        call_site where = call_site::current()) const {
    detail::check_reducing_call<In, Out, Op>();
    detail::call_builder call{state_, call_kind::reduce_scatter_v, stream, where};
    detail::reduce_scatter_v(call, call.view(in), call.view(out), counts, op);
  }

  /// gather. Off the root, `counts` may be empty.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void gather_v(In&& in, Out&& out, count_list counts, int root,
                const detail::stream_choice& stream = {},
                call_site where = call_site::current()) const {
    detail::check_input_and_output<In, Out>();
    detail::call_builder call{state_, call_kind::gather_v, stream, where};
    detail::gather_v(call, call.view(in), call.view(out), counts, root);
  }

  /// scatter. Off the root, `counts` may be empty.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void scatter_v(In&& in, Out&& out, count_list counts, int root,
                 const detail::stream_choice& stream = {},
                 call_site where = call_site::current()) const {
    detail::check_input_and_output<In, Out>();
    detail::call_builder call{state_, call_kind::scatter_v, stream, where};
    detail::scatter_v(call, call.view(in), call.view(out), counts, root);
  }

  /// all_to_all. Rank i's `send_counts[j]` must be rank j's `recv_counts[i]`.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void all_to_all_v(In&& in, count_list send_counts, Out&& out, count_list recv_counts,
                    const detail::stream_choice& stream = {},
                    call_site where = call_site::current()) const {
    detail::check_input_and_output<In, Out>();
    detail::call_builder call{state_, call_kind::all_to_all_v, stream, where};
    detail::all_to_all_v(call, call.view(in), send_counts, call.view(out), recv_counts);
  }

 protected:
  using moving::moving;
};

}  // namespace members
NCCLPP_END_NAMESPACE
