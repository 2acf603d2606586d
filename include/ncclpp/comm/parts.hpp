#pragma once

/// \file
/// Collectives built from sends and receives.

#include <ncclpp/comm/call_builder.hpp>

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

}  // namespace detail
NCCLPP_END_NAMESPACE
