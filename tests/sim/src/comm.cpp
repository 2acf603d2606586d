#include "comm.hpp"

#include <algorithm>
#include <cstring>

#include "call.hpp"
#include "machine.hpp"

namespace ncclpp::sim::detail {
namespace {

/// The part that the maker of a unique id plays: collects the ranks, and tells each about all.
void admit_rank(message item) {
  const member joiner = unpack(*item.payload).at(0);
  const auto answer = [](const member& to, std::shared_ptr<const block> roster) {
    post(to.address, {{to.comm, message_kind::roster}, std::move(roster)});
  };
  const auto found = machine().open_ids.find(item.header.to);
  if (found == machine().open_ids.end()) return answer(joiner, pack({}));
  std::vector<message>& joined = found->second;
  for (const message& earlier : joined) {
    const member other = unpack(*earlier.payload)[0];
    if (earlier.header.from == item.header.from || other.size != joiner.size ||
        other.key != joiner.key) {
      warn("Bootstrap Root : ranks repeat or disagree on their number");
      machine().open_ids.erase(found);  // those who joined are left waiting, as in NCCL
      return;
    }
  }
  joined.push_back(std::move(item));
  if (joined.size() < static_cast<std::size_t>(joiner.size)) return;
  std::vector<member> members(joined.size());
  for (const message& one : joined) {
    members[static_cast<std::size_t>(one.header.from)] = unpack(*one.payload)[0];
  }
  machine().open_ids.erase(found);
  const std::shared_ptr<const block> roster = pack(members);
  for (const member& one : members) answer(one, roster);
}

/// Polls one direction of a connection, and enables peer access as NCCL's P2P transport does.
bool answered(comm_state& comm, int other, message_kind expected) {
  if (comm.peers[other].heard.count(expected) == 0) {
    stop_if_aborted(comm);
    if (comm.lost(other)) refuse(ncclRemoteError, "socketPollConnect: Connection refused");
    return false;
  }
  if (is_own(comm.at(other).address) && comm.same_host(other)) {
    enable_peer(comm.device, comm.at(other).device);
  }
  return true;
}

}  // namespace

void deliver(message item) {
  kick();
  const message_header header = item.header;
  if (header.kind == message_kind::join) return admit_rank(std::move(item));
  const auto found = machine().comms.find(header.to);
  if (found == machine().comms.end()) return;
  comm_state& comm = *found->second;
  peer_state& peer = comm.peers[header.from];
  switch (header.kind) {
    case message_kind::roster: comm.roster = std::move(item); break;
    case message_kind::grow_id: comm.grow_ids.push_back(std::move(item)); break;
    case message_kind::grow_link: comm.grow_links.push_back(std::move(item)); break;
    case message_kind::exchange: peer.exchanges.push_back(std::move(item)); break;
    case message_kind::collective:
      if (header.sequence >= comm.collectives) peer.shares[header.sequence] = std::move(item);
      break;
    case message_kind::data: peer.data[header.sequence] = std::move(item); break;
    case message_kind::received: peer.receipts.insert(header.sequence); break;
    case message_kind::put: receive_put(comm, item); break;
    case message_kind::ack: peer.awaits_ack = false; break;
    default: peer.heard.insert(header.kind);
  }
}

bool comm_state::gone(int other) {
  return peers[other].heard.count(message_kind::closed) != 0 || has_ended(at(other).address);
}

bool comm_state::drained() const {
  return finished == launched || device_at(device).fault != cudaSuccess;
}

void comm_state::tell(int other, message_header header,
                      std::shared_ptr<const block> payload) const {
  header.to = at(other).comm;
  header.from = rank;
  post(at(other).address, {header, std::move(payload)});
}

void comm_state::tell_once(int other, message_kind kind) {
  if (peers[other].told.insert(kind).second) tell(other, {0, kind});
}

void comm_state::fail(ncclResult_t code, const std::string& why) {
  if (async_error != ncclSuccess) return;
  async_error = code;
  warn(why);
}

comm_ptr find_comm(ncclComm_t handle) {
  if (handle == nullptr) refuse(ncclInvalidArgument, "comm argument is NULL");
  const auto found = machine().comms.find(to_id(handle));
  if (found != machine().comms.end() && !found->second->released) return found->second;
  misuse("the communicator is freed, or never existed");
  refuse(ncclInvalidArgument, "Error: corrupted comm object detected");
}

comm_ptr ready_comm(ncclComm_t handle) {
  comm_ptr comm = find_comm(handle);
  if (comm->name != nullptr && comm->name_as_given != comm->name) {
    misuse("the string that commName points to has been changed or freed");
  }
  if (!comm->aborted()) {
    if (comm->in_progress) {
      refuse(ncclInvalidArgument,
             "Attempt to use communicator before the previous operation ended");
    }
    if (comm->async_error != ncclSuccess) throw nccl_failure{comm->async_error};
  }
  if (!comm->initialized) refuse(ncclInvalidArgument, "The communicator is not initialized");
  return comm;
}

exchange::exchange(comm_ptr comm, const member& own, std::vector<int> ranks)
    : comm_{std::move(comm)}, own_{own}, ranks_{std::move(ranks)} {
  if (!ranks_.empty()) return;
  for (int rank = 0; rank < comm_->size; ++rank) ranks_.push_back(rank);
}

bool exchange::poll() {
  stop_if_aborted(*comm_);
  if (!std::exchange(sent_, true)) {
    const std::shared_ptr<const block> share = pack({own_});
    for (const int rank : ranks_) comm_->tell(rank, {0, message_kind::exchange}, share);
  }
  while (shares_.size() < ranks_.size()) {
    const int rank = ranks_[shares_.size()];
    std::deque<message>& queue = comm_->peers[rank].exchanges;
    if (queue.empty()) {
      if (comm_->lost(rank)) refuse(ncclRemoteError, "socketProgress: Connection closed by peer");
      return false;
    }
    shares_.push_back(unpack(*queue.front().payload).at(0));
    queue.pop_front();
  }
  return std::all_of(ranks_.begin(), ranks_.end(),
                     [&](int rank) { return flushed(comm_->at(rank).address); });
}

std::shared_ptr<block> pack(const std::vector<member>& members) {
  auto bytes = std::make_shared<block>(members.size() * sizeof(member));
  copy_bytes(bytes->data(), reinterpret_cast<const std::byte*>(members.data()), bytes->size());
  return bytes;
}

std::vector<member> unpack(const block& bytes) {
  std::vector<member> members(bytes.size() / sizeof(member));
  copy_bytes(reinterpret_cast<std::byte*>(members.data()), bytes.data(), bytes.size());
  return members;
}

void stop_if_aborted(const comm_state& comm) {
  if (comm.aborted()) throw nccl_failure{ncclInternalError};
}

bool connect_collectives(comm_state& comm) {
  bool connected = true;
  for (int other = 0; other < comm.size; ++other) comm.tell_once(other, message_kind::connect);
  for (int other = 0; other < comm.size; ++other) {
    connected = answered(comm, other, message_kind::connect) && connected;
  }
  return connected;
}

bool connect_peer(comm_state& comm, int other, bool sending) {
  if (other == comm.rank) return true;
  comm.tell_once(other, sending ? message_kind::will_send : message_kind::will_recv);
  return answered(comm, other, sending ? message_kind::will_recv : message_kind::will_send);
}

}  // namespace ncclpp::sim::detail
