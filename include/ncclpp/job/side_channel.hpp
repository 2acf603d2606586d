// This path is kept for programs of release 0.1, with the names that its side_channel_bench uses.
#pragma once

#include <ncclpp/detail/net/socket_transport.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

using member = roster_entry;
using refereed_channel = rank_channel;
using side_venue = socket_transport;

// An alias cannot rename a data member, so these two are types of their own.
struct roster {
  int rank;
  nccl_id_bytes nccl_id;
  digest key;
  std::shared_ptr<const std::vector<member>> members;
  listener door;

  operator job_roster() && { return {rank, nccl_id, key, roster_table{*members}, std::move(door)}; }
};

struct side_pace {
  explicit side_pace(int nodes) noexcept : beat{side_intervals{nodes}.heartbeat} {}
  clock::duration beat;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
