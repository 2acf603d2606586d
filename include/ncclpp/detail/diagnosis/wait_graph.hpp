#pragma once

/// \file
/// Follows who waits for whom through all the communicators of a job, from a call that does not
/// finish. suspect_search.hpp finds the processes at fault in the result.

#include <ncclpp/detail/diagnosis/job_table.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// A breadth-first search from the *origin*, the rank whose call is stuck. It has two kinds of
/// node. A *call* is unfinished on some rank, and leads to the *delays* that it waits for. A delay
/// is one rank that has not done its part, and leads to the calls that its process is stuck in.
/// Ranks that wait in the same collective share their delays through a third kind, a *junction*,
/// which keeps the graph linear in the size of the job.
class wait_graph {
 public:
  enum class node_kind : std::uint8_t {
    call,
    // Junctions, by what their delays have in common.
    ranks_behind,
    ranks_not_launched,
    ranks_frozen,
    ranks_in_call,
    // Delays.
    no_collective,  ///< The rank has not made a collective.
    no_transfer,    ///< It has not made the matching send, receive or signal.
    no_launch,      ///< It has not launched a graph.
    absent,         ///< It is unresponsive, has exited, or never joined.
    queued,         ///< It has made the call, behind another on the same communicator.
    not_reached,    ///< It has made the call, and its GPU has not come that far.
  };

  /// How sure it is that one node cannot go on before another has.
  enum class certainty : std::uint8_t {
    certain,
    likely,    ///< The process may be in a raw CUDA wait, or the streams may wait for each other.
    possible,  ///< The calls were grouped, so each is seen to finish only with the other.
  };

  struct edge {
    std::size_t to;
    certainty how;
  };

  struct node {
    node_kind kind;
    comm_rank at;          ///< For a junction, the rank that reached it first.
    std::uint64_t number;  ///< Of the call that a junction is about.
    std::size_t parent;    ///< The node from which the search first reached it.
    lean_vector<edge> edges = {};
    bool awaited = false;       ///< Some edge leads to it.
    bool unsure = false;        ///< It is not known that every GPU has reached its call.
    bool none_reached = false;  ///< No GPU has, and no other call is in their way.
    bool own_signal = false;    ///< The rank waits for a signal that it has not sent itself.

    [[nodiscard]] bool is_delay() const noexcept { return kind >= node_kind::no_collective; }
  };

  /// `job` and `processes` must outlive the graph. The origin's call is node 0. With `whole_mesh`,
  /// the search also starts from the other calls of its mesh that are about to time out.
  NCCLPP_COLD wait_graph(const job_table& job, const process_index& processes, comm_rank origin,
                         clock::time_point now, bool whole_mesh = false)
      : job_{job}, processes_{processes}, now_{now} {
    find_or_add(node_kind::call, origin, 0, 0);
    expand_from(0);
    bool is_mesh = false;
    for (const comm_table* comm : job.comms)
      is_mesh = is_mesh || (comm != origin.comm && comm->ranks.mesh == origin.comm->ranks.mesh);
    if (whole_mesh && is_mesh) {
      search_from([&](comm_rank one) {
        const rank_activity& activity = one.state().activity;
        return one.comm->ranks.mesh == origin.comm->ranks.mesh &&
               activity.waited >= activity.limit - activity.limit / 10;
      });
    }
    searched_ = nodes_.size();
    // A rank in a `wait` for its own kernels is at fault only if others need it meanwhile.
    if (!nodes_[0].edges.empty() || kind_of(origin) != call_kind::wait) return;
    search_from([&](comm_rank one) { return one.comm->ranks.world == origin.comm->ranks.world; });
  }

  /// The nodes that the origin waits for, directly or not, and itself.
  [[nodiscard]] array_view<const node> nodes() const noexcept { return {nodes_.data(), searched_}; }
  [[nodiscard]] const node& operator[](std::size_t index) const noexcept { return nodes_[index]; }
  [[nodiscard]] const process_index& processes() const noexcept { return processes_; }

  [[nodiscard]] bool unresponsive(comm_rank one) const noexcept {
    return one.state().missed(job_.survey.number());
  }

  /// The call that the rank is known to be stuck in now, or null.
  [[nodiscard]] const call_summary* waiting(comm_rank one) const noexcept {
    const rank_state& state = one.state();
    const bool stuck = state.activity.waiting && !state.activity.failed && state.active();
    const bool is_origin = one.comm == nodes_[0].at.comm && one.rank == nodes_[0].at.rank;
    return (is_origin ? state.activity.waiting.has_value() : stuck && !unresponsive(one))
               ? &*state.activity.waiting
               : nullptr;
  }

  [[nodiscard]] call_kind kind_of(comm_rank one) const noexcept {
    const call_summary* const call = waiting(one);
    return call != nullptr ? call->kind : call_kind::close;
  }

  [[nodiscard]] milliseconds since(clock::time_point then) const noexcept {
    return std::chrono::duration_cast<milliseconds>(now_ - then);
  }

 private:
  NCCLPP_COLD std::size_t find_or_add(node_kind kind, comm_rank at, std::uint64_t number,
                                      std::size_t parent) {
    node made{kind, at, number, parent};
    const bool by_rank = kind == node_kind::call || made.is_delay();
    const std::uint64_t key = mix(
        mix(mix(0, reinterpret_cast<std::uintptr_t>(at.comm)), static_cast<std::uint64_t>(kind)),
        by_rank ? static_cast<std::uint64_t>(at.rank) : number);
    const auto [found, is_new] = index_.emplace(key, nodes_.size());
    if (!is_new) return found->second;
    nodes_.push_back(std::move(made));
    const std::size_t index = nodes_.size() - 1;
    if (!by_rank) expand_junction(index);
    return index;
  }

  // Returns whether it has added the edge, which it does not for a junction without delays.
  NCCLPP_COLD bool link(std::size_t from, node_kind kind, comm_rank at, std::uint64_t number = 0,
                        certainty how = certainty::certain) {
    const std::size_t to = find_or_add(kind, at, number, from);
    if (kind != node_kind::call && !nodes_[to].is_delay() && nodes_[to].edges.empty()) {
      nodes_[from].unsure = nodes_[from].unsure || nodes_[to].unsure;
      nodes_[from].none_reached = nodes_[from].none_reached || nodes_[to].none_reached;
      return false;
    }
    nodes_[from].edges.push_back({to, how});
    nodes_[to].awaited = true;
    return true;
  }

  NCCLPP_COLD void search_from(function_ref<bool(comm_rank)> is_wanted) {
    const std::size_t first = nodes_.size();
    for (const comm_table* comm : job_.comms) {
      for (comm_rank one{comm, 0}; one.rank < comm->ranks.size(); ++one.rank) {
        if (waiting(one) != nullptr && is_wanted(one)) find_or_add(node_kind::call, one, 0, 0);
      }
    }
    expand_from(first);
  }

  void expand_from(std::size_t first) {
    for (std::size_t index = first; index < nodes_.size(); ++index) {
      if (nodes_[index].kind == node_kind::call) expand_call(index);
      if (nodes_[index].is_delay()) expand_delay(index);
    }
  }

  NCCLPP_COLD void expand_call(std::size_t index) {
    const comm_rank own = nodes_[index].at;
    const call_summary* const call = waiting(own);
    const call_kind kind = kind_of(own);
    // A frozen rank also stalls the calls that it has made.
    if (!is_transfer(kind)) link(index, node_kind::ranks_frozen, own);
    if (is_transfer(kind) && is_frozen({own.comm, call->peer})) {
      link(index, node_kind::absent, {own.comm, call->peer});
    }
    if (link_missing_calls(index, own, call) || call == nullptr) return;
    if (is_transfer(kind)) {
      // A put or a signal waits for nobody.
      link_transfer(index, own, is_one_sided(kind) && is_outgoing(kind) ? own.rank : call->peer);
      if (kind == call_kind::wait_signal && call->peer == own.rank) link_own_signal(index, own);
    } else if (is_collective(kind) || kind == call_kind::graph_launch) {
      link(index, node_kind::ranks_in_call, own, 2 * call->number + (is_collective(kind) ? 1 : 0));
    } else {
      nodes_[index].unsure = true;
      if (kind == call_kind::wait) link_earlier_calls(index, own, certainty::likely);
    }
  }

  // Links the ranks whose hosts have not made a call that `own` needs, and says if there is one.
  NCCLPP_COLD bool link_missing_calls(std::size_t index, comm_rank own, const call_summary* call) {
    const rank_state& state = own.state();
    const call_kind kind = kind_of(own);
    if (is_collective(kind) && link(index, node_kind::ranks_behind, own, call->number)) return true;

    const std::vector<int> peers = own.comm->checks.unmatched(own.comm->ranks, own.rank);
    for (const int peer : peers) {
      if (!is_transfer(kind) || peer != call->peer) continue;
      return link(index, node_kind::no_transfer, {own.comm, peer});
    }
    // A group finishes as a whole, so a later call of the group can stall its first one.
    if (!peers.empty() && (!is_collective(kind) || call->number == state.collectives_due())) {
      for (const int peer : peers) link(index, node_kind::no_transfer, {own.comm, peer});
      return true;
    }
    return link(index, node_kind::ranks_behind, own, state.collectives_due()) ||
           link(index, node_kind::ranks_not_launched, own,
                kind == call_kind::graph_launch ? state.activity.launches : 0);
  }

  // A rank's calls run in order, so a signal to itself comes before the wait for it or never. Such
  // signals are not counted, so one is taken to be missing only if nothing else holds up its group.
  NCCLPP_COLD void link_own_signal(std::size_t index, comm_rank own) {
    if (!nodes_[index].edges.empty()) return;
    link(index, node_kind::no_transfer, own);
    node& delay = nodes_[nodes_[index].edges[0].to];
    delay.own_signal = true;
    delay.edges.clear();  // The search may have come to it before, from another rank.
  }

  // Both ends have made the transfer. If they are ready, the rest of its group may not be.
  NCCLPP_COLD void link_transfer(std::size_t index, comm_rank own, int peer) {
    const sequence_checks& checks = own.comm->checks;
    const auto link_to = [&](const std::vector<int>& peers) {
      std::vector<int> running{own.rank};
      for (const int other : peers) {
        if (other == own.rank || waiting({own.comm, other}) == nullptr) continue;
        if (checks.is_queued(own.comm->ranks, own.rank, other)) {
          link(index, node_kind::queued, {own.comm, other});
        } else {
          running.push_back(other);
        }
      }
      if (nodes_[index].edges.empty()) link_unreached(index, own.comm, running, peers.size() + 1);
    };
    link_to({peer});
    if (nodes_[index].edges.empty() && !nodes_[index].none_reached)
      link_to(checks.partners(own.rank));
    if (nodes_[index].edges.empty()) link_earlier_calls(index, own, certainty::certain);
  }

  NCCLPP_COLD void expand_junction(std::size_t index) {
    const node_kind kind = nodes_[index].kind;
    const comm_table* const comm = nodes_[index].at.comm;
    const std::uint64_t number = nodes_[index].number;
    if (kind == node_kind::ranks_in_call)
      return expand_call_of_all(index, comm, number / 2, number % 2 != 0);
    for (comm_rank other{comm, 0}; other.rank < comm->ranks.size(); ++other.rank) {
      const rank_state& state = other.state();
      if (kind == node_kind::ranks_behind) {
        if (state.collectives < number) link(index, node_kind::no_collective, other);
      } else if (kind == node_kind::ranks_frozen) {
        if (is_frozen(other)) link(index, node_kind::absent, other);
      } else if (!state.has_reported && !state.reported.left) {
        link(index, node_kind::absent, other);
      } else if (waiting(other) == nullptr && state.activity.launches < number) {
        link(index, node_kind::no_launch, other);
      }
    }
  }

  // Every host has made the collective or graph launch of this number.
  NCCLPP_COLD void expand_call_of_all(std::size_t index, const comm_table* comm,
                                      std::uint64_t number, bool collective) {
    std::vector<int> running;
    for (comm_rank other{comm, 0}; other.rank < comm->ranks.size(); ++other.rank) {
      const call_summary* const call = waiting(other);
      if (call == nullptr) continue;
      const bool same_kind =
          collective ? is_collective(call->kind) : call->kind == call_kind::graph_launch;
      if (collective && other.state().collectives_due() < number) {
        link(index, node_kind::queued, other);
      } else if (same_kind && call->number <= number) {
        running.push_back(other.rank);
      }
    }
    link_unreached(index, comm, running, static_cast<std::size_t>(comm->ranks.size()));
    if (!nodes_[index].edges.empty()) return;
    // Kernels on different streams may still be unable to run at the same time.
    for (const int rank : running) link_earlier_calls(index, {comm, rank}, certainty::certain);
  }

  // Links those of the `running` ranks whose GPU has not reached the call, which `size` ranks make.
  NCCLPP_COLD void link_unreached(std::size_t index, const comm_table* comm,
                                  const std::vector<int>& running, std::size_t size) {
    std::size_t in_own_work = 0;
    for (const int rank : running) {
      const call_progress progress = comm->ranks[rank].activity.progress;
      nodes_[index].unsure = nodes_[index].unsure || progress != call_progress::reached;
      bool behind_call = false;
      for_each_earlier({comm, rank}, [&](comm_rank) { behind_call = true; });
      in_own_work += progress == call_progress::not_reached && !behind_call ? 1 : 0;
    }
    // That is also how calls look that are behind a stuck ncclGroupStart of the program's own.
    // But in a collective of only some processes, these are the ones that hold the others up.
    const bool of_all = nodes_[index].kind == node_kind::call || size >= processes_.count();
    nodes_[index].none_reached = in_own_work == size && size > 1 && of_all;
    for (const int rank : running) {
      if (nodes_[index].none_reached) break;
      if (comm->ranks[rank].activity.progress != call_progress::not_reached) continue;
      link(index, node_kind::not_reached, {comm, rank});
    }
  }

  NCCLPP_COLD void expand_delay(std::size_t index) {
    const comm_rank own = nodes_[index].at;
    const node_kind kind = nodes_[index].kind;
    if (kind == node_kind::absent || unresponsive(own) || nodes_[index].own_signal) return;
    if (kind == node_kind::not_reached) return link_earlier_calls(index, own, certainty::likely);
    if (kind == node_kind::queued) {
      link(index, node_kind::call, own);
      return;
    }
    bool blocked = false;
    processes_.for_each(own, [&](comm_rank each) {
      blocked = blocked || (waiting(each) != nullptr && each.state().activity.host_blocked);
    });
    processes_.for_each(own, [&](comm_rank each) {
      // A call that has no deadline may be meant to stay open, such as a receive for commands.
      const bool standing = !blocked && each.state().activity.limit > std::chrono::hours{24 * 365};
      if (waiting(each) == nullptr || standing) return;
      link(index, node_kind::call, each, 0, blocked ? certainty::certain : certainty::likely);
    });
  }

  // Visits the process's unfinished calls on other communicators that it made no later than this.
  void for_each_earlier(comm_rank own, function_ref<void(comm_rank)> visit) const {
    processes_.for_each(own, [&](comm_rank each) {
      if (each.comm == own.comm || waiting(each) == nullptr) return;
      if (each.state().activity.made_at <= own.state().activity.made_at) visit(each);
    });
  }

  NCCLPP_COLD void link_earlier_calls(std::size_t index, comm_rank own, certainty on_other_stream) {
    const rank_activity& ours = own.state().activity;
    for_each_earlier(own, [&](comm_rank each) {
      const rank_activity& theirs = each.state().activity;
      const bool grouped = theirs.made_at == ours.made_at;
      if (grouped && nodes_[index].kind == node_kind::not_reached) return;
      link(index, node_kind::call, each, 0,
           grouped                        ? certainty::possible
           : theirs.stream == ours.stream ? certainty::certain
                                          : on_other_stream);
    });
  }

  // A rank that was heard from during most of the wait is only slow to answer.
  bool is_frozen(comm_rank one) const noexcept {
    const rank_state& state = one.state();
    if (!unresponsive(one)) return state.lost();
    return state.silent() ||
           since(state.process->last_heard) > nodes_[0].at.state().activity.waited / 2;
  }

  const job_table& job_;
  const process_index& processes_;
  clock::time_point now_;
  lean_vector<node> nodes_;
  index_map index_;           // From a hash of what a node stands for to its place in nodes_.
  std::size_t searched_ = 0;  // How many nodes the search from the origin has reached.
};

}  // namespace detail
NCCLPP_END_NAMESPACE
