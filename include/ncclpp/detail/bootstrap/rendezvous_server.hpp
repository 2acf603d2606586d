#pragma once

/// \file
/// Rank 0's side of the rendezvous: it waits for the other ranks, and gives them all one answer.

#include <ncclpp/detail/base/threads.hpp>
#include <ncclpp/detail/bootstrap/arrival_table.hpp>
#include <ncclpp/detail/net/acceptor.hpp>

#include <functional>
#include <list>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

class rendezvous_server {
 public:
  /// How long a failed rendezvous waits for more ranks, which would otherwise blame rank 0.
  static constexpr milliseconds late_arrival_wait{3000};

  /// `tcp` is empty if the job is known to be on one host. `note` ends what is said of missing
  /// ranks.
  rendezvous_server(listener local, listener tcp, const digest& key, const arrival& self,
                    std::string note)
      : local_{std::move(local), key, static_cast<std::size_t>(self.size)},
        tcp_{std::move(tcp), key, static_cast<std::size_t>(self.size)},
        note_{std::move(note)} {
    arrivals_.add(self);
  }

  /// Throws a `rejection`, or what `make_id` throws. NCCL's id is made only once nothing else can
  /// go wrong, because an unused one leaks a thread and a socket.
  NCCLPP_COLD admission run(wait_limit& limit, const std::function<nccl_id_bytes()>& make_id) {
    stop_ = limit.stop();
    while (!arrivals_.full() && !arrivals_.must_fail() && !client_expired_ && !limit.expired()) {
      if (limit.warning_due()) limit.warn(0, ranks_in_words(arrivals_.missing()) + note_);
      serve(limit.next_check());
    }
    if (limit.stopped()) arrivals_.leave(0);
    if (arrivals_.must_fail()) {
      const countdown grace{limit.at_most(late_arrival_wait), limit.stop()};
      while (!arrivals_.full() && !client_expired_ && !grace.expired()) serve(grace.next_check());
    }
    if (!arrivals_.must_fail() && !arrivals_.full()) reject(missing_ranks(limit));
    if (const auto problem = arrivals_.problem()) reject(*problem);
    if (const rejection odd = arrivals_.differing_settings(agreement::advised);
        !odd.reason.empty()) {
      log_without_blocking(
          printable(text(odd.reason, ". If NCCL fails or hangs, give all ranks the same")));
    }

    admission result{{}, random_digest(), roster_table{make_entries()}};
    for (const auto& [rank, who] : arrivals_.by_rank()) result.extra_ids += who.extra_id;
    try {
      result.nccl_id = make_id();
    } catch (const std::exception& failure) {
      const rejection why{text("rank 0 cannot take part: ", failure.what()), {0}};
      send_to_all(make_packet(rendezvous_message::reject, why.encode()), {});
      throw;
    }
    send_to_all(make_packet(rendezvous_message::admit, result.encode()), limit.deadline().left());
    return result;
  }

 private:
  struct client {
    connection conn;
    int rank = -1;  // Unknown until its arrival has been read.
  };

  NCCLPP_COLD void serve(clock::time_point until) {
    local_.watch(events_);
    tcp_.watch(events_);
    for (client& each : clients_) events_.watch(each.conn);
    events_.wait(until);
    for (connection& accepted : local_.take()) clients_.push_back({std::move(accepted)});
    for (connection& accepted : tcp_.take()) clients_.push_back({std::move(accepted)});
    clients_.remove_if([&](client& each) {
      const bool lost = !receive(each) || each.conn.ended();
      if (lost && each.rank >= 0) arrivals_.lose(each.rank);
      return lost;
    });
  }

  // Returns false if the client breaks the protocol.
  bool receive(client& from) {
    while (const auto message = from.conn.receive()) {
      const auto type = static_cast<rendezvous_message>(message->type);
      if (from.rank >= 0) {
        if (type == rendezvous_message::leave) arrivals_.leave(from.rank);
        if (type != rendezvous_message::out_of_time) return false;
        client_expired_ = true;
        continue;
      }
      auto newcomer = arrival::decode(message->payload);
      if (type != rendezvous_message::arrive || !newcomer) return false;
      const endpoint remote = address_of(from.conn.socket(), socket_end::peer);
      if (remote.is_tcp() && !remote.is_loopback()) {
        newcomer->seen_from = remote;
        own_address_ = address_of(from.conn.socket(), socket_end::own);
      }
      from.rank = newcomer->rank;
      arrivals_.add(*newcomer);
    }
    return true;
  }

  rejection missing_ranks(const wait_limit& limit) const {
    const acceptor& outermost = tcp_.address().is_tcp() ? tcp_ : local_;
    rejection result{{}, arrivals_.missing()};
    result.reason =
        text(ranks_in_words(result.suspects), " never arrived. Rank 0 (", arrivals_.process_of(0),
             ") waited ", limit.waited(), " at ", outermost.address().to_string());
    for (const acceptor* each : {&local_, &tcp_}) {
      if (each->last_refusal().empty()) continue;
      result.reason += text(". It turned a connection away: ", each->last_refusal());
    }
    result.reason += note_;
    return result;
  }

  // A job that turns out to be on one host uses Unix sockets. Otherwise a rank is reached at the
  // address that it connected from, and one on this host at the address that others connected to.
  std::vector<roster_entry> make_entries() {
    const std::map<int, arrival>& arrived = arrivals_.by_rank();
    bool one_host = true;
    for (const auto& [rank, who] : arrived) {
      one_host = one_host && who.socket_domain == arrived.at(0).socket_domain;
    }
    std::vector<roster_entry> entries(arrived.size());
    for (const auto& [rank, who] : arrived) {
      roster_entry& entry = entries[static_cast<std::size_t>(rank)] = who.self;
      if (one_host || !tcp_.address().is_tcp()) continue;
      if (who.port == 0) {
        reject({text(arrivals_.identify(rank),
                     " was told that the job is on one host, and it is not. Give it rank 0's "
                     "real address and its true local size"),
                {rank}});
      }
      entry.address = (who.seen_from.is_tcp() ? who.seen_from : own_address_).with_port(who.port);
    }
    return entries;
  }

  [[noreturn]] NCCLPP_COLD void reject(const rejection& why) {
    send_to_all(make_packet(rendezvous_message::reject, why.encode()), {});
    throw why;
  }

  // The listeners close first, so that a rank which goes straight on to its next `connect` can only
  // reach the next rendezvous. The answer gets at least `late_arrival_wait` to be written.
  NCCLPP_COLD void send_to_all(const packet& answer, milliseconds limit) {
    local_ = {};
    tcp_ = {};
    for (client& each : clients_) {
      if (each.rank >= 0) each.conn.send(answer);
    }
    const countdown deadline{(std::max)(limit, late_arrival_wait), stop_};
    for (;;) {
      clients_.remove_if([](const client& each) { return each.conn.flushed(); });
      if (clients_.empty() || deadline.expired()) return;
      for (client& each : clients_) events_.watch(each.conn);
      events_.wait(deadline.next_check());
    }
  }

  acceptor local_;
  acceptor tcp_;
  std::string note_;
  std::list<client> clients_;
  poller events_;
  arrival_table arrivals_;
  endpoint own_address_ = *endpoint::numeric("127.0.0.1");
  const stop_flag* stop_ = nullptr;
  bool client_expired_ = false;  // Some client's deadline has passed.
};

}  // namespace detail
NCCLPP_END_NAMESPACE
