#pragma once

/// \file
/// Rank 0's side of the rendezvous.

#include <ncclpp/detail/bootstrap/arrival_table.hpp>
#include <ncclpp/detail/bootstrap/wait_limit.hpp>
#include <ncclpp/detail/net/acceptor.hpp>

#include <functional>
#include <list>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Waits for the other ranks, and gives all of them one answer.
class reception {
 public:
  /// How long a failed rendezvous waits for latecomers, who would otherwise blame rank 0.
  static constexpr milliseconds linger{3000};

  reception(std::vector<listener> entrances, const digest& key, const arrival& self) {
    for (listener& each : entrances) {
      entrances_.emplace_back(std::move(each), key, static_cast<std::size_t>(self.size));
    }
    attendance_.add(self);
  }

  /// Throws a `rejection`, or what `make_id` throws. NCCL's id is made only once nothing else can
  /// go wrong, because an unused one leaks a thread and a socket.
  admission run(wait_limit& limit, const std::function<nccl_id_bytes()>& make_id) {
    while (!attendance_.full() && !attendance_.doomed() && !impatient_ && !limit.expired()) {
      serve(limit.remind(0, [&] { return ranks_in_words(attendance_.missing()); }));
    }
    if (attendance_.doomed()) {
      const auto until = after(clock::now(), limit.at_most(linger));
      while (!attendance_.full() && !impatient_ && clock::now() < until) serve(until);
    }
    if (!attendance_.doomed() && !attendance_.full()) reject(absence(limit));
    if (const auto objection = attendance_.objection()) reject(*objection);

    admission result{{}, random_digest(), members()};
    try {
      result.nccl_id = make_id();
    } catch (const std::exception& failure) {
      answer(rejection{text("rank 0 cannot take part: ", failure.what()), {0}});
      throw;
    }
    answer(make_packet(rendezvous_message::admit, result.encode()), limit.deadline());
    return result;
  }

 private:
  struct guest {
    link connection;
    int rank = -1;  // Until it has said.
  };

  void serve(clock::time_point until) {
    for (acceptor& each : entrances_) each.watch(events_);
    for (guest& each : guests_) events_.watch(each.connection);
    events_.wait(until);
    for (acceptor& each : entrances_) {
      for (link& proven : each.take()) guests_.push_back({std::move(proven)});
    }
    guests_.remove_if([&](guest& each) {
      if (hear(each) && !each.connection.ended()) return false;
      if (each.rank >= 0) attendance_.lose(each.rank);
      return true;
    });
  }

  // Returns whether the guest keeps to the protocol.
  bool hear(guest& from) {
    while (const auto message = from.connection.receive()) {
      const auto type = static_cast<rendezvous_message>(message->type);
      if (from.rank >= 0) {
        if (type != rendezvous_message::out_of_time) return false;
        impatient_ = true;
        continue;
      }
      const auto newcomer = arrival::decode(message->payload);
      if (type != rendezvous_message::arrive || !newcomer) return false;
      from.rank = newcomer->rank;
      attendance_.add(*newcomer);

      const endpoint remote = far_end(from.connection.socket());
      if (remote.is_tcp() && !remote.is_loopback()) {
        seen_at_[from.rank] = remote;
        own_address_ = near_end(from.connection.socket());
      }
    }
    return true;
  }

  rejection absence(const wait_limit& limit) const {
    rejection result{{}, attendance_.missing()};
    result.reason = text(ranks_in_words(result.suspects), " never arrived. Rank 0 (",
                         host_and_pid(attendance_.arrived().at(0)), ") waited ", limit.waited(),
                         " at ", entrances_.back().address().to_string());
    for (const acceptor& each : entrances_) {
      if (each.last_refusal().empty()) continue;
      result.reason += text(". It turned a connection away: ", each.last_refusal());
    }
    return result;
  }

  // A job that turns out to be on one host moves to Unix sockets. Otherwise a rank is reached at
  // the address that it came from, and one on this host at the address that the others came to.
  std::vector<member> members() {
    const auto& arrived = attendance_.arrived();
    const bool one_host = std::all_of(arrived.begin(), arrived.end(), [&](const auto& each) {
      return each.second.socket_domain == arrived.at(0).socket_domain;
    });
    const bool no_ports = entrances_.size() == 1 && !entrances_.front().address().is_tcp();
    std::vector<member> result;
    for (const auto& [rank, who] : arrived) {
      result.push_back(who.self);
      if (one_host || no_ports) continue;
      if (who.port == 0) {
        reject({text("rank ", rank, " (", host_and_pid(who),
                     ") was told that the job is on one host, and it is not. Give it rank 0's "
                     "real address and its true local size"),
                {rank}});
      }
      const auto remote = seen_at_.find(rank);
      result.back().address =
          (remote == seen_at_.end() ? own_address_ : remote->second).with_port(who.port);
    }
    return result;
  }

  [[noreturn]] void reject(const rejection& why) {
    answer(why);
    throw why;
  }

  void answer(const rejection& why) {
    answer(make_packet(rendezvous_message::reject, why.encode()), clock::now());
  }

  // The entrances close first, so a rank that goes straight on to its next `connect` can only
  // reach the next rendezvous. The answer gets at least `linger` to leave.
  void answer(const packet& message, clock::time_point deadline) {
    entrances_.clear();
    guests_.remove_if([](const guest& each) { return each.rank < 0; });
    for (guest& each : guests_) each.connection.send(message);
    deadline = (std::max)(deadline, after(clock::now(), linger));
    for (;;) {
      guests_.remove_if([](const guest& each) { return each.connection.flushed(); });
      if (guests_.empty() || clock::now() >= deadline) return;
      for (guest& each : guests_) events_.watch(each.connection);
      events_.wait(deadline);
    }
  }

  std::vector<acceptor> entrances_;
  std::list<guest> guests_;
  poller events_;
  attendance attendance_;
  std::map<int, endpoint> seen_at_;
  endpoint own_address_ = *endpoint::numeric("127.0.0.1");
  bool impatient_ = false;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
