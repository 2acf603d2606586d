#pragma once

/// \file
/// Uneven collectives, as a communicator records them.

#include "analyzer_fixture.hpp"

namespace verdict_tests {

/// The count of the share from one rank to another.
using share_counts = std::function<std::size_t(int from, int to)>;

inline std::size_t usual_count(int from, int to) {
  return static_cast<std::size_t>(1 + (3 * from + to) % 7);
}

/// The usual counts, but for one.
inline share_counts counts_with(int sender, int receiver, std::size_t count) {
  return [=](int from, int to) {
    return from == sender && to == receiver ? count : usual_count(from, to);
  };
}

inline detail::noted_call as_part(detail::noted_call call) {
  call.part = true;
  return call;
}

inline void all_to_all_v(analyzer_fixture& job, int rank, const share_counts& count = usual_count) {
  job[rank].calls(call_of(nc::call_kind::all_to_all_v));
  for (int peer = 0; peer < job[rank].reporter.size(); ++peer) {
    job[rank].calls(as_part(send_to(peer, count(rank, peer))));
    job[rank].calls(as_part(recv_from(peer, count(peer, rank))));
  }
}

}  // namespace verdict_tests
