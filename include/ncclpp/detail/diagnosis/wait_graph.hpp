#pragma once

/// \file
/// Follows who waits for whom, from a rank whose call does not finish to the ranks that cause it.

#include <ncclpp/detail/diagnosis/sequence_checks.hpp>
#include <ncclpp/detail/diagnosis/verdict_text.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// A breadth-first search from the *origin*, the rank whose call is stuck. The suspects are the
/// ranks it reaches that wait for no other, or ranks on a cycle if there are none. The ranks in
/// between are *intermediates*: they delay others only because they are delayed themselves.
class wait_graph {
 public:
  /// `ranks` and `checks` must outlive the graph. A rank that missed `survey` is unresponsive.
  NCCLPP_COLD wait_graph(const rank_table& ranks, const sequence_checks& checks, int origin,
                         std::uint32_t survey, clock::time_point now)
      : ranks_{ranks},
        checks_{checks},
        origin_{origin},
        survey_{survey},
        now_{now},
        nodes_(static_cast<std::size_t>(ranks.size())) {
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      fewest_collectives_ = (std::min)(fewest_collectives_, ranks_[rank].collectives);
    }
    search();
  }

  /// The ranks that the origin waits for. In a deadlock they are known even if none is a suspect.
  [[nodiscard]] const std::vector<int>& awaited() const noexcept {
    return deadlock_ && suspects_.empty() ? intermediates_ : suspects_;
  }

  /// The verdict on the timeout that the origin has `seen`. `mismatch` is null, or a difference
  /// between the ranks that was not reason enough to fail.
  [[nodiscard]] NCCLPP_COLD fault verdict(const fault& seen, const fault* mismatch) const {
    std::string out = summary(seen);
    if (deadlock_) {
      out += " The ranks are waiting for each other";
      out += any_queued_ ? ", unless the program's own ncclGroupStart joins their calls." : ".";
    }
    describe_first(suspects_, out);
    if (suspects_.size() > ranks_described) {
      out += text(" Also at fault: ", ranks_in_words(suspects_, ranks_described), ".");
    }
    describe_first(intermediates_, out);

    const std::vector<int> unlogged = ranks_.where(&rank_state::log_incomplete);
    if (mismatch != nullptr) {
      out += text(" This may be why: ", mismatch->message);
    } else if (suspects_.empty() && intermediates_.empty()) {
      out += nobody_is_missing();
    }
    if (!unlogged.empty()) {
      out += text(" Calls made through the native handle, which ", ranks_in_words(unlogged),
                  " took, are not on record.");
    }
    if (!seen.detail.empty()) out += text(" ", quotable(seen.detail, 1024));
    const bool blame_mismatch = mismatch != nullptr && suspects_.empty() && unlogged.empty();
    return make_verdict(fault_kind::timeout, out, blame_mismatch ? mismatch->suspects : suspects_);
  }

 private:
  // Why one rank waits for another.
  enum class cause : std::uint8_t {
    none,
    collective,  // The other has not made a collective.
    transfer,    // The other has not made the matching send or receive.
    launch,      // The other has not launched a graph.
    absent,      // The other is unresponsive, or never joined.
    queued,      // The other has made the call, but behind one that has not finished.
  };

  // A rank, with the first edge by which the search reached it.
  struct node {
    int waiter = -1;
    cause why = cause::none;
    bool intermediate = false;
    bool suspect = false;
  };

  node& node_of(int rank) noexcept { return nodes_[static_cast<std::size_t>(rank)]; }
  bool unresponsive(int rank) const noexcept { return ranks_[rank].missed(survey_); }

  const call_summary* waiting(int rank) const noexcept {
    const rank_state& state = ranks_[rank];
    return state.activity.waiting && state.active() ? &*state.activity.waiting : nullptr;
  }

  // The number of the collective that `rank` waits in, or null if it waits in none.
  const std::uint64_t* waiting_collective(int rank) const noexcept {
    const call_summary* const call = waiting(rank);
    return call != nullptr && is_collective(call->kind) ? &call->number : nullptr;
  }

  milliseconds since(clock::time_point then) const noexcept {
    return std::chrono::duration_cast<milliseconds>(now_ - then);
  }

  NCCLPP_COLD void search() {
    std::vector<int> sinks;
    bool dead_end = false;  // Some rank has made its calls, and waits for no other rank.
    queue_.push_back(origin_);
    for (std::size_t i = 0; i < queue_.size(); ++i) {
      const int rank = queue_[i];
      const bool follow = rank == origin_ || (!unresponsive(rank) && waiting(rank) != nullptr);
      const bool waits = follow && (add_missing_calls(rank) || add_queued_calls(rank));
      if (rank == origin_) continue;
      if (waits) {
        node_of(rank).intermediate = true;
      } else if (node_of(rank).why == cause::queued) {
        dead_end = true;
      } else {
        sinks.push_back(rank);
      }
    }
    // A frozen rank also stalls the calls that it has made. But a rank that was heard from during
    // most of the wait is only slow to answer.
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      if (!unresponsive(rank) || node_of(rank).why != cause::none) continue;
      const rank_process& process = *ranks_[rank].process;
      const bool involved = needs_all_ranks_ || waiting(origin_)->peer == rank;
      const milliseconds waited = ranks_[origin_].activity.waited;
      if (involved && (process.silent || since(process.last_heard) > waited / 2)) {
        node_of(rank) = {origin_, cause::absent};
        sinks.push_back(rank);
      }
    }
    deadlock_ = sinks.empty() && !dead_end && queue_.size() > 1;
    // Calls inside the program's own ncclGroupStart look queued too, so that cycle has no suspect.
    blame(deadlock_ && !any_queued_ ? deadlock_minority() : sinks);
  }

  NCCLPP_COLD void add_edge(int waiter, int awaited, cause why) {
    if (node_of(awaited).why != cause::none) return;
    node_of(awaited).waiter = waiter;
    node_of(awaited).why = why;
    if (awaited != origin_) queue_.push_back(awaited);
  }

  // Adds an edge to each rank that has not made the collective `number`, and says if there is one.
  bool add_ranks_behind(int waiter, std::uint64_t number) {
    for (int other = 0; number > searched_up_to_ && other < ranks_.size(); ++other) {
      if (ranks_[other].collectives < number) add_edge(waiter, other, cause::collective);
    }
    searched_up_to_ = (std::max)(searched_up_to_, number);
    return fewest_collectives_ < number;
  }

  // Adds an edge to each rank that has not made a call that `rank` needs, and says if there is one.
  NCCLPP_COLD bool add_missing_calls(int rank) {
    const rank_state& state = ranks_[rank];
    const call_summary* const call = waiting(rank);
    const call_kind kind = call != nullptr ? call->kind : call_kind::wait;
    needs_all_ranks_ = needs_all_ranks_ || !is_transfer(kind);
    if (is_collective(kind) && add_ranks_behind(rank, call->number)) return true;

    const std::vector<int> peers = checks_.unmatched(ranks_, rank);
    for (const int peer : peers) {
      if (!is_transfer(kind) || peer != call->peer) continue;
      add_edge(rank, peer, cause::transfer);
      return true;
    }
    // A group finishes as a whole, so a later call of the group can stall its first one.
    if (!peers.empty() &&
        (!is_collective(kind) || is_uneven(kind) || call->number == state.collectives_due())) {
      for (const int peer : peers) add_edge(rank, peer, cause::transfer);
      return true;
    }

    if (rank != origin_) return false;
    if (add_ranks_behind(rank, state.collectives_due())) return true;
    for (int other = 0; other < ranks_.size(); ++other) {
      if (!ranks_[other].has_reported && !ranks_[other].reported.left) {
        add_edge(rank, other, cause::absent);
      } else if (kind == call_kind::graph_launch && waiting(other) == nullptr &&
                 ranks_[other].activity.launches < state.activity.launches) {
        add_edge(rank, other, cause::launch);
      }
    }
    return queue_.size() > 1;
  }

  // Does the same for the ranks that have made the call, but behind one that has not finished.
  NCCLPP_COLD bool add_queued_calls(int rank) {
    const call_summary* const call = waiting(rank);
    if (call == nullptr) return false;
    bool found = false;
    const auto add = [&](int other) {
      if (unresponsive(other) || waiting(other) == nullptr) return;
      found = any_queued_ = true;
      add_edge(rank, other, cause::queued);
    };
    for (int other = 0; is_collective(call->kind) && other < ranks_.size(); ++other) {
      if (other != rank && ranks_[other].collectives_due() < call->number) add(other);
    }
    if (is_transfer(call->kind) && checks_.is_queued(ranks_, rank, call->peer)) add(call->peer);
    return found;
  }

  // The ranks of a deadlock that are outside the collective that most ranks are in, or else all.
  NCCLPP_COLD std::vector<int> deadlock_minority() const {
    index_map ranks_in;  // From the number of a collective to how many ranks wait in it.
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      if (const std::uint64_t* const number = waiting_collective(rank)) ++ranks_in[*number];
    }
    for (const auto& [number, count] : ranks_in) {
      std::vector<int> others;
      for (const int rank : queue_) {
        const std::uint64_t* const own = waiting_collective(rank);
        if (own == nullptr || *own != number) others.push_back(rank);
      }
      if (!others.empty() && others.size() < count) return others;
    }
    return queue_;
  }

  // A rank that has the native handle may have made the call without logging it. It is a suspect
  // only if it shows no sign of waiting and there is no better candidate.
  NCCLPP_COLD void blame(const std::vector<int>& candidates) {
    const auto uncertain = [&](int rank) {
      return ranks_[rank].log_incomplete() && !unresponsive(rank);
    };
    bool all_uncertain = true;
    for (const int rank : candidates) all_uncertain = all_uncertain && uncertain(rank);
    for (const int rank : candidates) {
      node_of(rank).intermediate = uncertain(rank) && (!all_uncertain || waiting(rank) != nullptr);
      node_of(rank).suspect = !node_of(rank).intermediate;
    }
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      if (node_of(rank).suspect) suspects_.push_back(rank);
      if (node_of(rank).intermediate) intermediates_.push_back(rank);
    }
  }

  // Says which call timed out, and on which ranks.
  NCCLPP_COLD std::string summary(const fault& seen) const {
    const call_summary* const call = waiting(origin_);
    if (call == nullptr) return quotable(seen.message, 1024);
    std::vector<int> in_call;
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      const call_summary* const theirs = unresponsive(rank) ? nullptr : waiting(rank);
      if (rank == origin_ || (theirs != nullptr && !is_transfer(call->kind) &&
                              theirs->kind == call->kind && theirs->number == call->number)) {
        in_call.push_back(rank);
      }
    }
    return text(call->text, " timed out after ", ranks_[origin_].activity.limit, " on ",
                ranks_in_words(in_call), ".");
  }

  NCCLPP_COLD void describe_first(const std::vector<int>& list, std::string& out) const {
    for (std::size_t i = 0; i < list.size() && i < ranks_described; ++i) {
      out += text(" ", capitalized(identify(ranks_, list[i])), condition_of(list[i]));
    }
  }

  // Continues after "Rank 3 (...)" with what the rank has not done, and what it is doing instead.
  NCCLPP_COLD std::string condition_of(int rank) const {
    const rank_state& state = ranks_[rank];
    const std::optional<call_summary>& last = state.activity.last;
    if (unresponsive(rank)) {
      return text(" is unresponsive: frozen, stopped in a debugger or cut off, and silent for ",
                  since(state.process->last_heard), ".",
                  last ? text(" The last call it reported was ", last->text, ".") : "");
    }
    if (!state.has_reported && !state.reported.left) return " never joined the communicator.";
    std::string out = omission_of(rank);
    out += state.reported.left ? " It has left; " : " It is alive; ";
    if (const call_summary* const call = waiting(rank)) {
      return text(out, "it has been waiting in ", call->text, " for ", state.activity.waited, ".");
    }
    const milliseconds age = state.activity.last_age + since(state.activity_time);
    out +=
        last ? text("its last call was ", last->text, ", ", age, " ago.") : "it has made no call.";
    if (state.activity.elsewhere.empty()) return out;
    return text(out, " On another communicator it is waiting in ", state.activity.elsewhere, ".");
  }

  NCCLPP_COLD std::string omission_of(int rank) const {
    const node& edge = nodes_[static_cast<std::size_t>(rank)];
    if (edge.why == cause::none || edge.why == cause::queued) return " is held up.";
    if (edge.why == cause::launch) return " never launched it.";
    if (edge.why == cause::transfer) {
      const call_summary* const call = waiting(edge.waiter);
      if (call == nullptr || !is_transfer(call->kind) || call->peer != rank) {
        return text(" never matched a send or recv of rank ", edge.waiter, ".");
      }
      return text(" never called the matching ", call->kind == call_kind::send ? "recv" : "send",
                  edge.waiter == origin_ ? "" : text(" for rank ", edge.waiter), ".");
    }
    const std::uint64_t* const stuck = waiting_collective(origin_);
    const std::uint64_t made = ranks_[rank].collectives;
    if (stuck != nullptr && made < *stuck) return " never called it.";
    return text(" never called collective #", made + 1, ".");
  }

  NCCLPP_COLD std::string nobody_is_missing() const {
    const call_summary* const call = waiting(origin_);
    const bool pair = call != nullptr && is_transfer(call->kind);
    return text(" ", pair ? capitalized(identify(ranks_, call->peer)) : "Every rank",
                pair ? " made the matching call" : " made the call",
                " and is alive, so suspect the transport or the hardware, or earlier work on "
                "a stream. NCCL_DEBUG=INFO and the kernel log (Xid) may say more. First seen by ",
                identify(ranks_, origin_), ".");
  }

  const rank_table& ranks_;
  const sequence_checks& checks_;
  int origin_;
  std::uint32_t survey_;
  clock::time_point now_;
  std::vector<node> nodes_;  // By rank.
  std::vector<int> queue_;   // The origin, and then each rank in the order that it was reached.
  std::uint64_t fewest_collectives_ = (std::numeric_limits<std::uint64_t>::max)();
  std::uint64_t searched_up_to_ = 0;  // Every rank with fewer collectives has been reached.
  bool needs_all_ranks_ = false;      // Some rank waits in a call that is not a send or receive.
  bool deadlock_ = false;
  bool any_queued_ = false;
  std::vector<int> suspects_;
  std::vector<int> intermediates_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
