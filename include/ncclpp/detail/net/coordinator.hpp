#pragma once

/// \file
/// The role that one process of a job has at a time: it dials every node, its own too, and runs
/// the referees of all the job's communicators.

#include <ncclpp/detail/diagnosis/failure_analyzer.hpp>
#include <ncclpp/detail/diagnosis/rank_channel.hpp>
#include <ncclpp/detail/net/job_roster.hpp>
#include <ncclpp/detail/net/message_codec.hpp>
#include <ncclpp/detail/net/poller.hpp>
#include <ncclpp/detail/net/side_pace.hpp>

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Any node can become the coordinator, and two can be for a while: ranks answer whoever dials
/// them, and pass on the first verdict that they get. Its only lasting state is the `seat_record`s,
/// which it copies to a few *heirs* before it lets a rank go.
class coordinator {
 public:
  /// `to_self` leads to this process's own node. `job` must outlive the coordinator.
  coordinator(const roster& job, detail::link to_self, clock::time_point now)
      : job_{job},
        pace_{job.size()},
        peers_(static_cast<std::size_t>(job.size())),
        beat_{make_packet(side_frame::beat, writer{}.i32(job.rank).take())},
        settles_{now + pace_.settle} {
    for (int node = 0; node < job.size(); ++node) {
      const member& known = job[node];
      peer(node).who =
          whereabouts::of(printable(known.host, 128), known.pid, printable(known.gpu, 32));
      peer(node).who.heard = now;
      if (node != job.rank) connect(node, detail::link::dial(known.address, job.key), now);
    }
    connect(job.rank, std::move(to_self), now);
  }

  /// The node had fallen silent before this coordinator began.
  void last_heard(int node, clock::time_point then) noexcept { peer(node).who.heard = then; }

  /// This process did not run for a while, so the others' silence says nothing about them.
  void forgive(clock::time_point now) noexcept {
    for (node_link& each : peers_) each.who.heard = now;
    if (settling_) settles_ = now + pace_.settle;
  }

  void watch(poller& events, clock::time_point now) {
    for (node_link& each : peers_) events.watch(each.wire);
    if (busy_) events.wake_at(now + milliseconds{3});
    events.wake_at(now + milliseconds{redialing_ ? 20 : 100});
  }

  /// Reads what has arrived, and sends what follows from it. Returns false, and sends no more, if
  /// a lower node turns out to be a coordinator too.
  [[nodiscard]] bool step(clock::time_point now) {
    const bool beating = now >= next_beat_;
    if (beating) next_beat_ = now + pace_.beat;
    bool all_heard = true;
    bool any_silent = false;
    redialing_ = false;
    for (int node = 0; node < job_.size(); ++node) {
      serve(node, beating, now);
      all_heard = all_heard && (peer(node).reported || peer(node).who.gone);
      any_silent = any_silent || (peer(node).who.silent && !peer(node).who.gone);
    }
    if (outranked_) return false;
    if (any_silent && now < doubts_until_ && now < doubts_limit_)
      doubts_until_ = now + pace_.settle;
    settling_ = settling_ && !all_heard && now < settles_;

    busy_ = false;
    std::vector<std::pair<int, packet>> mail;
    for (auto next = sessions_.begin(); next != sessions_.end();) {
      rule_on(next->first, next->second, mail, now);
      next = is_over(next->second) ? forget(next) : std::next(next);
    }
    // A rank may exit as soon as it has its farewell, so the heirs hear first.
    if (std::exchange(estate_changed_, false) || beating) bequeath();
    for (auto& [node, letter] : mail) peer(node).wire.send(std::move(letter));
    return true;
  }

  [[nodiscard]] bool flushed() const noexcept {
    return std::all_of(peers_.begin(), peers_.end(), [](const node_link& each) {
      return each.wire.flushed() || !each.wire.proven();
    });
  }

 private:
  struct node_link {
    detail::link wire;
    whereabouts who;
    clock::time_point redial;
    int attempts = 0;
    bool owes_pulse = false;
    bool reported = false;
    int place = -1;                                  // As an heir.
    std::map<std::uint64_t, std::size_t> inherited;  // How many records of each session it has.
  };

  struct session {
    explicit session(int size)
        : judge{size}, nodes(static_cast<std::size_t>(size), -1), willed(nodes.size()) {}
    int& node_of(int rank) noexcept { return nodes[static_cast<std::size_t>(rank)]; }

    referee judge;
    std::vector<int> nodes;
    std::vector<bool> willed;
    std::vector<packet> records;
    bool plan_seated = false;
  };
  using session_map = std::map<std::uint64_t, session>;

  node_link& peer(int node) noexcept { return peers_[static_cast<std::size_t>(node)]; }

  void connect(int node, detail::link wire, clock::time_point now) {
    node_link& to = peer(node);
    to.wire = std::move(wire);
    to.wire.send(beat_);
    to.owes_pulse = true;
    to.redial = to.attempts++ < 3 ? now : now + pace_.beat;
    to.place = -1;
    to.inherited.clear();
  }

  void serve(int node, bool beating, clock::time_point now) {
    node_link& from = peer(node);
    if (from.who.gone) return;
    bool pleaded = false;
    while (const std::optional<frame> next = from.wire.receive()) {
      from.who.heard = now;
      pleaded = pleaded || static_cast<side_frame>(next->type) == side_frame::plea;
      take(node, *next, now);
    }
    const bool silent = now - from.who.heard > pace_.silence;
    if (std::exchange(from.who.silent, silent) != silent) estate_changed_ = true;
    if (pleaded || (beating && !from.owes_pulse)) {
      from.wire.send(beat_);
      from.owes_pulse = true;
    }
    if (!from.wire.ended()) return;

    // A node never closes a proven link, nor its door, while it runs. Any other end is the
    // network's doing, and says nothing about the process.
    const link_end end = from.wire.end();
    if ((end == link_end::closed && from.wire.proven()) || end == link_end::refused ||
        end == link_end::wrong_key) {
      from.who.gone = estate_changed_ = true;
      // It may have left in good order behind a partition, and the news be on its way from a node
      // whose TCP is still backing off.
      if (silent) {
        doubts_until_ = now + pace_.settle;
        doubts_limit_ = now + std::chrono::seconds{5};
      }
    } else if (now >= from.redial) {
      connect(node, detail::link::dial(job_[node].address, job_.key), now);
      redialing_ = redialing_ || from.wire.ended();
    }
  }

  void take(int node, const frame& message, clock::time_point now) {
    const auto type = static_cast<side_frame>(message.type);
    if (type == side_frame::pulse) {
      peer(node).owes_pulse = false;
      if (node < job_.rank && reader{message.payload}.u8() != 0) outranked_ = true;
      if (!std::exchange(peer(node).reported, true)) estate_changed_ = true;
    } else if (type == side_frame::record) {
      std::optional<seat_record> record = decode_record(message.payload, job_.size());
      session* const into = record ? seat_in(record->seat, record->node) : nullptr;
      if (into != nullptr && record->will) {
        into->judge.inherit(record->seat.rank, std::move(*record->will), now);
      }
    } else if (type == side_frame::statement || type == side_frame::plea) {
      seat_address seat;
      statement said;
      if (!decode_for(message.payload, job_.size(), seat, said)) return;
      if (said.state.dropped && !said.state.failure && sessions_.count(seat.id) == 0) return;
      if (session* into = seat_in(seat, node)) into->judge.hear(seat.rank, std::move(said), now);
    }
  }

  // The session in which `node` has this seat, or null if that contradicts what is known.
  session* seat_in(const seat_address& seat, int node) {
    if (seat.id == 0 && seat.size != job_.size()) return nullptr;
    const auto [found, is_new] = sessions_.try_emplace(seat.id, seat.size);
    session& into = found->second;
    if (into.judge.seats().size() != seat.size) return nullptr;
    for (int rank = 0; is_new && seat.id == 0 && rank < seat.size; ++rank) {
      into.judge.place(rank, peer(into.node_of(rank) = rank).who);
    }
    if (into.node_of(seat.rank) < 0) {
      into.judge.place(seat.rank, peer(into.node_of(seat.rank) = node).who);
      put_on_record(into, {seat, node});
    }
    return into.node_of(seat.rank) == node ? &into : nullptr;
  }

  void put_on_record(session& into, const seat_record& record) {
    into.records.push_back(make_packet(side_frame::record, encode_record(record)));
    estate_changed_ = true;
  }

  void rule_on(std::uint64_t id, session& in, std::vector<std::pair<int, packet>>& mail,
               clock::time_point now) {
    const seating& seats = in.judge.seats();
    const bool in_doubt =
        now < doubts_until_ && seats.any([](const seat& s) { return s.gone() && s.silent(); });
    const directives orders = in.judge.step(now, settling_ || in_doubt);
    busy_ = busy_ || in.judge.busy();
    for (const auto& [rank, order] : orders) {
      mail.emplace_back(in.node_of(rank), make_packet(side_frame::directive,
                                                      encode_for({id, seats.size(), rank}, order)));
    }
    for (int rank = 0; rank < seats.size(); ++rank) {
      if (!seats[rank].state.left || in.willed[static_cast<std::size_t>(rank)]) continue;
      const auto order = orders.find(rank);
      if (seats[rank].attends() && (order == orders.end() || !order->second.farewell)) continue;
      in.willed[static_cast<std::size_t>(rank)] = true;
      put_on_record(in, {{id, seats.size(), rank}, in.node_of(rank), in.judge.will_of(rank)});
    }
    if (!in.judge.plan() || std::exchange(in.plan_seated, true)) return;
    // So that a survivor is missed even if it dies before it has joined the new communicator.
    const std::vector<int>& survivors = in.judge.plan()->survivors;
    seat_address seat{child_id(id, tag_of(*in.judge.plan())), static_cast<int>(survivors.size())};
    for (; seat.size > 1 && seat.size > seat.rank; ++seat.rank) {
      const int node = in.node_of(survivors[static_cast<std::size_t>(seat.rank)]);
      if (node >= 0) seat_in(seat, node);
    }
  }

  bool is_over(const session& in) const {
    return !settling_ &&
           !in.judge.seats().any([](const seat& s) { return s.takes_part() || s.attends(); });
  }

  session_map::iterator forget(session_map::iterator over) {
    for (node_link& each : peers_) {
      if (each.inherited.erase(over->first) == 0) continue;
      each.wire.send(side_frame::forget, writer{}.u64(over->first).take());
    }
    return sessions_.erase(over);
  }

  // The heirs are the two lowest nodes that still have a communicator, and the highest, which is
  // likely to be on another host. Silent nodes fill the places left, for when they thaw. This node
  // keeps the records too, in case it stands down.
  void bequeath() {
    std::vector<bool> staying(peers_.size());
    for (auto& entry : sessions_) {
      session& each = entry.second;
      for (const int rank : each.judge.seats().where(
               [](const seat& s) { return s.attends() && s.takes_part() && !s.silent(); })) {
        staying[static_cast<std::size_t>(each.node_of(rank))] = true;
      }
    }
    std::vector<int> heirs;
    for (int node = 0; node < job_.size(); ++node) {
      if (node == job_.rank || !staying[static_cast<std::size_t>(node)]) continue;
      if (heirs.size() == 3) heirs.pop_back();
      heirs.push_back(node);
    }
    for (int node = 0; node < job_.size() && heirs.size() < 3; ++node) {
      const whereabouts& who = peer(node).who;
      if (node != job_.rank && who.silent && !who.gone) heirs.push_back(node);
    }
    heirs.push_back(job_.rank);
    for (std::size_t place = 0; place < heirs.size(); ++place) {
      node_link& heir = peer(heirs[place]);
      if (std::exchange(heir.place, static_cast<int>(place)) != static_cast<int>(place)) {
        heir.wire.send(side_frame::appoint, writer{}.i32(heir.place).take());
      }
      for (const auto& [id, each] : sessions_) {
        for (std::size_t& sent = heir.inherited[id]; sent < each.records.size(); ++sent) {
          heir.wire.send(each.records[sent]);
        }
      }
    }
  }

  const roster& job_;
  side_pace pace_;
  std::vector<node_link> peers_;  // Never resized: the referees point into it.
  session_map sessions_;
  packet beat_;
  clock::time_point next_beat_;
  clock::time_point settles_;
  clock::time_point doubts_until_;
  clock::time_point doubts_limit_;
  bool settling_ = true;
  bool outranked_ = false;
  bool busy_ = false;
  bool redialing_ = false;
  bool estate_changed_ = false;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
