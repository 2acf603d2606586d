#pragma once

#include <ncclpp/collectives/history.hpp>
#include <ncclpp/detail/runtime/owned_comm.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The id of its world, or 0 if that was adopted: then each process has made up an even one.
inline std::uint64_t shared_world_id(const owned_comm& comm) noexcept {
  return (comm.member->world & 1U) != 0 ? comm.member->world : 0;
}

/// The world rank of each rank, or nothing if that is not known. It does not wait.
inline std::vector<int> known_members(const owned_comm& comm) {
  // The channel is attached only after the communicator has entered the registry.
  if (!comm.is_world() && comm.connected && comm.channel) return comm.channel->members({});
  std::vector<int> members;
  for (int rank = 0; comm.is_world() && rank < comm.size; ++rank) members.push_back(rank);
  return members;
}

/// Any thread may call it, at any stage of the communicator's life. It makes no CUDA call.
NCCLPP_COLD inline call_history history_of(const owned_comm& comm) {
  history_source source;
  source.rank = comm.rank;
  source.size = comm.size;
  source.device = comm.device;
  if (comm.failed()) {
    source.failure = comm.failure_state().cause.message;
    source.world_suspects = comm.failure_state().cause.world_suspects;
  }
  source.name = comm.name;
  source.world = shared_world_id(comm);
  source.id = source.world != 0 ? comm.family.id : 0;
  source.world_rank = comm.world_rank;
  source.members = known_members(comm);
  source.host = this_host_name();
  source.pid = ::getpid();
  source.waited = std::chrono::nanoseconds{comm.member->waited.load()};
  return access::construct<call_history>(comm.calls.history(), std::move(source));
}

}  // namespace detail
NCCLPP_END_NAMESPACE
