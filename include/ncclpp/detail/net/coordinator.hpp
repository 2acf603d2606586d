#pragma once

/// \file
/// The role that one process of a job has at a time. The coordinator connects to every node,
/// including its own, and runs the analyzers of all the job's communicators. In this folder a
/// *node* is one process of the job, not a machine.

#include <ncclpp/detail/diagnosis/job_analyzer.hpp>
#include <ncclpp/detail/diagnosis/rank_channel.hpp>
#include <ncclpp/detail/net/job_roster.hpp>
#include <ncclpp/detail/net/message_codec.hpp>
#include <ncclpp/detail/net/poller.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The side channel's intervals. They grow with the job, which bounds the coordinator's load. None
/// of them fails a rank: only a call's deadline does.
struct side_intervals {
  explicit side_intervals(int nodes) noexcept
      : report{std::chrono::microseconds{100'000 + 200 * nodes}},
        heartbeat{std::chrono::microseconds{200'000 + 2000 * nodes}},
        silence{heartbeat * 5 / 2},
        acknowledge{std::chrono::microseconds{40'000 + 500 * nodes}},
        takeover{std::chrono::microseconds{8000 + 250 * nodes}},
        catch_up{std::chrono::microseconds{400'000 + 500 * nodes}},
        batch{std::chrono::microseconds{nodes > 32 ? 10 * nodes : 0}} {}

  clock::duration report;       ///< Between a node's reports of new calls.
  clock::duration heartbeat;    ///< Between heartbeats.
  clock::duration silence;      ///< A peer that sends nothing for this long counts as silent.
  clock::duration acknowledge;  ///< A coordinator has this long to answer an urgent report.
  clock::duration takeover;     ///< One standby has this long to take over before the next tries.
  clock::duration catch_up;     ///< A new coordinator waits this long to hear from every node.
  clock::duration batch;        ///< The least time between two steps of the coordinator.
};

/// Any node can become the coordinator, and for a short time two can be: nodes report to every
/// coordinator that connects, and pass on the first verdict that they get. The only state that a
/// successor cannot ask for is the `rank_record`s. These are copied to a few *standbys*, the nodes
/// that are first in line to take over.
class coordinator {
 public:
  /// `to_self` leads to this process's own node. `job` must outlive the coordinator. Throws
  /// `std::system_error` if it cannot open a socket for every node, which it would take for silent.
  NCCLPP_COLD coordinator(const job_roster& job, connection to_self, clock::time_point now)
      : job_{job},
        intervals_{job.size()},
        nodes_(static_cast<std::size_t>(job.size())),
        heartbeat_{make_packet(side_frame::heartbeat, writer{}.i32(job.rank).take())},
        catch_up_deadline_{now + intervals_.catch_up} {
    for (int node = 0; node < job.size(); ++node) {
      const roster_entry entry = job[node];
      state_of(node).process = rank_process::of(entry.host, entry.pid, entry.gpu);
      set_last_heard(node, now);
      if (node != job.rank) connect(node, connection::dial(entry.address, job.key_of(node)), now);
    }
    connect(job.rank, std::move(to_self), now);
    for (const node_state& each : nodes_) {
      if (each.conn.lacked_resources()) throw std::system_error{EMFILE, std::generic_category()};
    }
  }

  /// Lets the silence of a node count from before this coordinator began.
  void set_last_heard(int node, clock::time_point at) { state_of(node).process.last_heard = at; }

  /// Takes over what an earlier coordinator announced last: an incident, or that there is none. It
  /// has no effect once this coordinator has caught up, or has an incident of its own.
  void recall(const incident& latest, clock::time_point now) {
    if (!catching_up_ || announced_ != recalled_) return;
    announced_ = recalled_ = now < latest.until ? latest.verdict : nullptr;
    const clock::time_point until = now + intervals_.catch_up + incident::aftermath;
    analyzers_.table().latest = recalled_ ? incident{recalled_, latest.world, until} : incident{};
  }

  /// Called after this process was paused, when the silence of the others says nothing about them.
  void reset_timers(clock::time_point now, clock::duration pause) noexcept {
    analyzers_.postpone(pause);
    for (int node = 0; node < job_.size(); ++node) set_last_heard(node, now);
    if (catching_up_) catch_up_deadline_ = now + intervals_.catch_up;
  }

  void watch(poller& events, clock::time_point now) {
    for (node_state& each : nodes_) events.watch(each.conn);
    events.wake_at(now + milliseconds{analyzers_.busy() ? 3 : redialing_ ? 20 : 100});
  }

  /// Reads what has arrived, and sends what follows from it. Returns false if a lower node turns
  /// out to be a coordinator too, in which case this one must stop.
  [[nodiscard]] bool step(clock::time_point now) {
    const bool heartbeat_due = now >= next_heartbeat_;
    if (heartbeat_due) next_heartbeat_ = now + intervals_.heartbeat;
    bool all_heard = true;
    bool any_silent = false;
    redialing_ = false;
    for (int node = 0; node < job_.size(); ++node) {
      const node_state& state = state_of(node);
      if (!state.process.exited) serve(node, heartbeat_due, now);
      all_heard = all_heard && (state.has_reported || state.process.exited);
      any_silent = any_silent || (state.process.silent && !state.process.exited);
    }
    if (superseded_) return false;
    if (any_silent && now < late_records_until_ && now < late_records_limit_) {
      late_records_until_ = now + intervals_.catch_up;  // A silent node may be holding them.
    }
    if (catching_up_ && (all_heard || now >= catch_up_deadline_)) {
      catching_up_ = false;
      standbys_stale_ = true;
    }

    analyzers_.step(now, [&](const rank_table& ranks) { return expects_record(ranks, now); });
    announce_incident();
    for (auto next = sessions_.begin(); next != sessions_.end();) {
      record_progress(next->first, next->second);
      next = is_over(next->second) ? forget(next) : std::next(next);
    }
    // A rank may exit as soon as its leaving is acknowledged, so the standbys are told first.
    // While catching up, no leaving is, and each node that reports could displace a standby.
    if (heartbeat_due || (standbys_stale_ && !catching_up_)) update_standbys();
    for (auto& [id, each] : sessions_) queue_replies(id, each);
    for (node_state& each : nodes_) {
      if (std::exchange(each.has_queued, false)) each.conn.flush();
    }
    return true;
  }

  /// Whether the kernel has everything that was sent to an authenticated node.
  [[nodiscard]] bool flushed() const noexcept {
    for (const node_state& each : nodes_) {
      if (each.conn.authenticated() && !each.conn.flushed()) return false;
    }
    return true;
  }

 private:
  /// Whether a rank's record may be on its way. As a lambda this would be constexpr, and nvcc's
  /// --expt-relaxed-constexpr would then want the member function on the GPU too.
  [[nodiscard]] bool expects_record(const rank_table& ranks, clock::time_point now) const noexcept {
    return catching_up_ ||
           (now < late_records_until_ && ranks.any(&rank_state::exited_while_silent));
  }

  struct node_state {
    // It goes out at the end of the step, with all others for the node.
    void queue(packet bytes) {
      conn.queue(std::move(bytes));
      has_queued = true;
    }

    connection conn;
    rank_process process;
    clock::time_point next_dial;
    int dials = 0;
    bool awaiting_ack = false;
    bool has_reported = false;
    bool has_queued = false;
    int standby_place = -1;
    index_map records_sent;  // From the id of a communicator to how many of its records it has.
  };

  // The state of one communicator.
  struct session {
    session(job_analyzer& job, int size)
        : analyzer{job, size},
          nodes(static_cast<std::size_t>(size), -1),
          left_recorded(nodes.size(), 0) {}
    int& node_of(int rank) noexcept { return nodes[static_cast<std::size_t>(rank)]; }
    bool has(const rank_address& address, int node) noexcept {
      return address.size == analyzer.ranks().size() && node_of(address.rank) == node;
    }

    listed_analyzer analyzer;
    std::vector<int> nodes;          // By rank, or -1 while unknown.
    std::vector<int> left_recorded;  // By rank, 1 if `records` has its final report.
    lean_vector<packet> records;
    bool successor_opened = false;  // The communicator of its recovery plan has a session.
  };
  using session_map = std::map<std::uint64_t, session>;

  node_state& state_of(int node) noexcept { return nodes_[static_cast<std::size_t>(node)]; }

  NCCLPP_COLD void connect(int node, connection conn, clock::time_point now) {
    node_state& to = state_of(node);
    to.conn = std::move(conn);
    to.conn.send(heartbeat_);
    to.awaiting_ack = true;
    to.next_dial = to.dials++ < 3 ? now : now + intervals_.heartbeat;
    to.standby_place = -1;
    to.records_sent.clear();
  }

  void serve(int node, bool heartbeat_due, clock::time_point now) {
    node_state& from = state_of(node);
    bool urgent = false;
    while (const std::optional<frame> next = from.conn.receive()) {
      from.process.last_heard = now;
      urgent = urgent || static_cast<side_frame>(next->type) == side_frame::urgent_report;
      handle(node, *next, now);
    }
    const bool silent = now - from.process.last_heard > intervals_.silence;
    if (std::exchange(from.process.silent, silent) != silent) standbys_stale_ = true;
    if (urgent || (heartbeat_due && !from.awaiting_ack)) {
      from.conn.send(heartbeat_);
      from.awaiting_ack = true;
    }
    // A paused node cannot answer the handshake, and the coordinator may exit before it resumes.
    if (now - from.conn.opened() > intervals_.acknowledge) from.conn.send_early();
    if (!from.conn.ended()) return;

    // A running node never closes its listener or an authenticated connection. Any other kind of
    // end comes from the network, and says nothing about the process.
    const end_reason end = from.conn.end();
    if ((end == end_reason::closed && from.conn.authenticated()) || end == end_reason::refused ||
        end == end_reason::wrong_key) {
      from.process.exited = standbys_stale_ = true;
      // A silent node may have left in good order behind a partition. Its record may then still be
      // on the way, from a node whose TCP connection is backing off.
      if (silent) {
        late_records_until_ = now + intervals_.catch_up;
        late_records_limit_ = now + milliseconds{5000};
      }
    } else if (now >= from.next_dial) {
      connect(node, connection::dial(job_[node].address, job_.key_of(node)), now);
      redialing_ = redialing_ || from.conn.ended();
    }
  }

  NCCLPP_COLD void handle(int node, const frame& message, clock::time_point now) {
    const auto type = static_cast<side_frame>(message.type);
    rank_address address;
    if (type == side_frame::heartbeat_ack) {
      state_of(node).awaiting_ack = false;
      if (node < job_.rank && reader{message.payload}.u8() != 0) superseded_ = true;
      if (!std::exchange(state_of(node).has_reported, true)) standbys_stale_ = true;
    } else if (type == side_frame::record) {
      rank_record record;
      if (!message_codec::decode(message.payload, job_.size(), address, record)) return;
      session* const into = open(address, record.node, record.identity);
      if (into == nullptr || !record.has_left) return;
      into->analyzer.restore(address.rank, std::move(record.final_report), now);
    } else if (type == side_frame::report || type == side_frame::urgent_report) {
      rank_report report;
      if (!message_codec::decode(message.payload, job_.size(), address, report)) return;
      // The last report of a rank that closed must not bring a forgotten communicator back.
      if (report.state.detached && !report.state.failure && !sessions_.count(address.id)) return;
      const auto found = sessions_.find(address.id);
      session* const into = report.identity ? open(address, node, *report.identity)
                            : found != sessions_.end() && found->second.has(address, node)
                                ? &found->second
                                : nullptr;
      if (into != nullptr) into->analyzer.receive(address.rank, std::move(report), now);
    }
  }

  // Notes that `node` has this rank, and returns its session, or null if that is a contradiction.
  NCCLPP_COLD session* open(const rank_address& address, int node, const rank_identity& identity) {
    if (address.id == 0 && address.size != job_.size()) return nullptr;
    const auto [found, is_new] = sessions_.try_emplace(address.id, analyzers_, address.size);
    session& into = found->second;
    if (into.analyzer.ranks().size() != address.size) return nullptr;
    for (int rank = 0; is_new && address.id == 0 && rank < address.size; ++rank) {
      into.node_of(rank) = rank;
      into.analyzer.set_process(rank, state_of(rank).process, {identity.name, 0, 0, rank});
    }
    if (into.node_of(address.rank) < 0) {
      into.node_of(address.rank) = node;
      into.analyzer.set_process(address.rank, state_of(node).process, identity);
      add_record(into, address, {node, identity});
    }
    return into.node_of(address.rank) == node ? &into : nullptr;
  }

  NCCLPP_COLD void add_record(session& into, const rank_address& address, rank_record&& record) {
    into.records.push_back(
        make_packet(side_frame::record, message_codec::encode(address, std::move(record))));
    standbys_stale_ = true;
  }

  // An empty frame says that there is none any more.
  void announce_incident() {
    incident latest = analyzers_.table().latest;
    if (std::exchange(announced_, latest.verdict) == latest.verdict) return;
    const packet news =
        make_packet(side_frame::incident,
                    latest.verdict ? message_codec::encode({0, job_.size(), 0}, latest) : "");
    for (node_state& each : nodes_) {
      each.queue(news);
      each.conn.send_early();  // The verdict may end this process at once.
    }
  }

  void record_progress(std::uint64_t id, session& in) {
    const rank_table& ranks = in.analyzer.ranks();
    for (int rank = 0; rank < ranks.size(); ++rank) {
      // A rank's final report is taken when its leaving is acknowledged, or it is gone.
      const rank_state& state = ranks[rank];
      if (!state.reported.left || (state.connected() && !state.reply.leave_acknowledged)) continue;
      if (std::exchange(in.left_recorded[static_cast<std::size_t>(rank)], 1) == 1) continue;
      add_record(
          in, {id, ranks.size(), rank},
          {in.node_of(rank), in.analyzer.identity_of(rank), true, in.analyzer.final_report(rank)});
    }
    if (!in.analyzer.plan() || std::exchange(in.successor_opened, true)) return;
    // Opening the new communicator now lets it notice a survivor that dies before it has joined.
    const recovery_plan& plan = *in.analyzer.plan();
    rank_address address{child_id(id, tag_of(plan)), static_cast<int>(plan.survivors.size())};
    for (; address.size > address.rank; ++address.rank) {
      const int rank = plan.survivors[static_cast<std::size_t>(address.rank)];
      if (in.node_of(rank) < 0) continue;
      open(address, in.node_of(rank),
           identity_of_child(in.analyzer.identity_of(rank), id, address.id, address.rank,
                             {{}, ranks.is_world}));
    }
  }

  void queue_replies(std::uint64_t id, session& in) {
    const rank_table& ranks = in.analyzer.ranks();
    for (int rank = 0; rank < ranks.size(); ++rank) {
      if (!ranks[rank].has_reply) continue;
      const std::string payload =
          message_codec::encode({id, ranks.size(), rank}, in.analyzer.take_reply(rank));
      // A reply can hold an NCCL id, so none goes out early. After a redial, all are made again.
      node_state& to = state_of(in.node_of(rank));
      if (to.conn.authenticated()) to.queue(make_packet(side_frame::reply, payload));
    }
  }

  bool is_over(const session& in) const noexcept {
    const rank_table& ranks = in.analyzer.ranks();
    return !catching_up_ && !ranks.any(&rank_state::active) && !ranks.any(&rank_state::connected);
  }

  NCCLPP_COLD session_map::iterator forget(session_map::iterator over) {
    for (node_state& each : nodes_) {
      if (each.records_sent.erase(over->first) == 0) continue;
      each.conn.send(side_frame::forget, writer{}.u64(over->first).take());
    }
    return sessions_.erase(over);
  }

  // The standbys are the two lowest nodes that still have a communicator, and the highest, which is
  // likely to be on another host. Nodes that do not answer fill any places left, since they may
  // resume. This node keeps the records too, in case it is superseded.
  NCCLPP_COLD void update_standbys() {
    standbys_stale_ = false;
    std::vector<int> in_use(nodes_.size(), 0);
    for (auto& [id, each] : sessions_) {
      const rank_table& ranks = each.analyzer.ranks();
      for (int rank = 0; rank < ranks.size(); ++rank) {
        if (!ranks[rank].responsive() || !ranks[rank].active()) continue;
        in_use[static_cast<std::size_t>(each.node_of(rank))] = 1;
      }
    }
    std::vector<int> standbys;
    for (int node = 0; node < job_.size(); ++node) {
      if (node == job_.rank || in_use[static_cast<std::size_t>(node)] == 0) continue;
      if (standbys.size() == 3) standbys.pop_back();
      standbys.push_back(node);
    }
    for (int node = 0; node < job_.size() && standbys.size() < 3; ++node) {
      const node_state& state = state_of(node);
      const bool unheard = state.process.silent || (!state.has_reported && !catching_up_);
      if (node == job_.rank || state.process.exited || in_use[static_cast<std::size_t>(node)] != 0)
        continue;
      if (unheard) standbys.push_back(node);
    }
    standbys.push_back(job_.rank);
    int place = 0;
    for (const int node : standbys) send_records(state_of(node), place++);
  }

  NCCLPP_COLD void send_records(node_state& standby, int place) {
    if (std::exchange(standby.standby_place, place) != place) {
      standby.conn.send(side_frame::make_standby, writer{}.i32(place).take());
    }
    for (auto& [id, each] : sessions_) {
      std::size_t& sent = standby.records_sent[id];
      for (; sent < each.records.size(); ++sent) standby.conn.queue(each.records[sent]);
    }
    standby.conn.flush();
  }

  const job_roster& job_;
  side_intervals intervals_;
  lean_vector<node_state> nodes_;  // Never resized, because the analyzers point into it.
  job_analyzer analyzers_;
  session_map sessions_;
  std::shared_ptr<const fault> announced_;  // The verdict of the incident that the nodes know of.
  std::shared_ptr<const fault> recalled_;   // The last one that came from `recall`.
  packet heartbeat_;
  clock::time_point next_heartbeat_;
  clock::time_point catch_up_deadline_;
  clock::time_point late_records_until_;  // No node that exited while silent is blamed before this.
  clock::time_point late_records_limit_;  // That time is not extended after this.
  bool catching_up_ = true;               // Some node has not reported to this coordinator yet.
  bool superseded_ = false;
  bool redialing_ = false;
  bool standbys_stale_ = false;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
