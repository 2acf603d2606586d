#pragma once

#include <ncclpp/comm/reducing.hpp>

#include <cstddef>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Calls `visit(rank, offset, count)` for each rank's share of a buffer that holds them in order.
template <class CountOf, class Visit>
void for_each_share(int ranks, CountOf count_of, Visit visit) {
  std::size_t offset = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const std::size_t count = count_of(rank);
    visit(rank, offset, count);
    offset += count;
  }
}

/// A gather as sends and receives. A root that works in place keeps its share where it is.
template <class CountOf>
void add_gather_parts(const call_builder& call, const memory_view& in, const memory_view& out,
                      int root, CountOf count_of) {
  if (root != call.comm.rank) return call.send_part(in.data, in.size, root);
  for_each_share(call.comm.size, count_of, [&](int rank, std::size_t offset, std::size_t count) {
    if (rank == root && in.data == out.at(offset)) return;
    if (rank == root) call.send_part(in.data, count, root);
    call.recv_part(out.at(offset), count, rank);
  });
}

template <class CountOf>
void add_scatter_parts(const call_builder& call, const memory_view& in, const memory_view& out,
                       int root, CountOf count_of) {
  if (root != call.comm.rank) return call.recv_part(out.data, out.size, root);
  for_each_share(call.comm.size, count_of, [&](int rank, std::size_t offset, std::size_t count) {
    if (rank == root && out.data == in.at(offset)) return;
    if (rank == root) call.recv_part(out.data, count, root);
    call.send_part(in.at(offset), count, rank);
  });
}

template <class SendCount, class RecvCount>
void add_all_to_all_parts(const call_builder& call, const memory_view& in, SendCount send_count,
                          const memory_view& out, RecvCount recv_count) {
  for_each_share(call.comm.size, send_count, [&](int rank, std::size_t offset, std::size_t count) {
    call.send_part(in.at(offset), count, rank);
  });
  for_each_share(call.comm.size, recv_count, [&](int rank, std::size_t offset, std::size_t count) {
    call.recv_part(out.at(offset), count, rank);
  });
}

inline bool has_all_to_all(const call_builder& call) noexcept {
  return call.comm.link->version >= since::all_to_all;
}

inline void broadcast(call_builder& call, const memory_view& in, const memory_view& out, int root) {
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

inline void all_gather(call_builder& call, const memory_view& in, const memory_view& out) {
  call.reads_and_writes(in, out);
  call.holds(out, "output", in.size, call.ranks());
  call.apart_or_at(in, out, in.size * static_cast<std::size_t>(call.comm.rank));
  call.submit(in.data, out.data, in.size, out.size);
}

inline void all_to_all(call_builder& call, const memory_view& in, const memory_view& out) {
  call.reads_and_writes(in, out);
  if (in.size % call.ranks() != 0) {
    refuse<size_error>(call.context, "input has ", in.size, " elements, which ", call.ranks(),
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

inline void gather(call_builder& call, const memory_view& in, const memory_view& out, int root) {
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

inline void scatter(call_builder& call, const memory_view& in, const memory_view& out, int root) {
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

namespace members {

/// Collectives that only move elements, of any trivially copyable type. They behave as those of
/// `reducing` do. A buffer that a rank does not use may be no_buffer, empty or real.
class moving : public reducing {
 public:
  /// Copies the root's `in` to every rank's `out`.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void broadcast(In&& in, Out&& out, int root, const detail::stream_choice& stream = {},
                 call_site where = call_site::current()) const {
    detail::check_input_and_output<In, Out>();
    detail::call_builder call{state_, call_kind::broadcast, stream, where};
    detail::broadcast(call, call.view(in), call.view(out), root);
  }

  /// The same, in place.
  template <class Data, detail::if_buffer<Data> = 0>
  void broadcast(Data&& data, int root, const detail::stream_choice& stream = {},
                 call_site where = call_site::current()) const {
    detail::check_output<Data>();
    detail::call_builder call{state_, call_kind::broadcast, stream, where};
    const detail::memory_view both = call.view(data);
    detail::broadcast(call, both, both, root);
  }

  /// Copies rank r's `in` to part r of every rank's `out`, which is size() times as large. In
  /// place, `in` is this rank's part of `out`.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void all_gather(In&& in, Out&& out, const detail::stream_choice& stream = {},
                  call_site where = call_site::current()) const {
    detail::check_input_and_output<In, Out>();
    detail::call_builder call{state_, call_kind::all_gather, stream, where};
    detail::all_gather(call, call.view(in), call.view(out));
  }

  /// Copies part j of rank i's `in` to part i of rank j's `out`. NCCL has no in-place form.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void all_to_all(In&& in, Out&& out, const detail::stream_choice& stream = {},
                  call_site where = call_site::current()) const {
    detail::check_input_and_output<In, Out>();
    detail::call_builder call{state_, call_kind::all_to_all, stream, where};
    detail::all_to_all(call, call.view(in), call.view(out));
  }

  /// Copies rank r's `in` to part r of the root's `out`. In place, the root's `in` is its part.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void gather(In&& in, Out&& out, int root, const detail::stream_choice& stream = {},
              call_site where = call_site::current()) const {
    detail::check_input_and_output<In, Out>();
    detail::call_builder call{state_, call_kind::gather, stream, where};
    detail::gather(call, call.view(in), call.view(out), root);
  }

  /// Copies part r of the root's `in` to rank r's `out`. In place, the root's `out` is its part.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void scatter(In&& in, Out&& out, int root, const detail::stream_choice& stream = {},
               call_site where = call_site::current()) const {
    detail::check_input_and_output<In, Out>();
    detail::call_builder call{state_, call_kind::scatter, stream, where};
    detail::scatter(call, call.view(in), call.view(out), root);
  }

 protected:
  using reducing::reducing;
};

}  // namespace members
NCCLPP_END_NAMESPACE
