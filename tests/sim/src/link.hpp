// Messages between ranks, in this process or another.
//
// Each process listens on a Unix socket that has no name left in the file system. Others reach it
// through /proc/PID/fd, which works across network namespaces and leaves nothing behind a kill.
#pragma once

#include <cstdint>
#include <memory>

#include "bytes.hpp"

namespace ncclpp::sim::detail {

struct process_address {
  std::int32_t pid = 0;
  std::int32_t descriptor = -1;
  std::uint64_t token = 0;  ///< tells apart processes that had the same pid
};

enum class message_kind : std::int32_t {
  join,        ///< to the maker of a unique id
  roster,      ///< its answer
  exchange,    ///< a rank's share of a host-side all-gather
  connect,     ///< the first collective
  will_send,   ///< the first send to this peer
  will_recv,   ///< the first receive from this peer
  collective,  ///< a kernel's share of a collective
  data,        ///< a send
  received,    ///< the answer to a send
  put,         ///< a signal, with the data of its put if it has any
  ack,         ///< a graph has taken a graph's signal
  finalizing,  ///< the rank has come to the barrier of ncclCommFinalize
  closed,      ///< the rank was finalized or freed
  grow_id,     ///< from ncclCommGetUniqueId, to the first and the last rank
  grow_link,   ///< in ncclCommGrow, from each old rank to the one before it
};

struct message_header {
  std::uint64_t to = 0;  ///< a communicator or a unique id
  message_kind kind = message_kind::join;
  std::int32_t from = 0;  ///< a rank
  std::uint64_t sequence = 0;
  std::uint64_t bytes = 0;     ///< the size of the call, for comparing
  std::int32_t shape = 0;      ///< its operation and root, for comparing
  std::int32_t abandoned = 0;  ///< set by an aborted kernel
};

struct message {
  message_header header{};
  std::shared_ptr<const block> payload{};
};

/// This process. Others can reach it only if `listen` is, or ever was, true.
process_address own_address(bool listen);
bool is_own(const process_address& address);

/// Never blocks. Messages to one process arrive in order; those to a dead one are dropped.
void post(const process_address& to, message item);
/// Whether all that was posted there would still arrive if this process ended now.
bool flushed(const process_address& to);
/// Whether a process that was posted to has ended. All that it sent has then been delivered.
bool has_ended(const process_address& address);
/// In a forked child: closes the parent's sockets, so that they die with the parent.
void forget_link();

/// Takes a message in. Defined by the layer above.
void deliver(message item);

}  // namespace ncclpp::sim::detail
