#pragma once

/// \file
/// Writes the verdict on a timeout: the call, the chain of waits, and what each suspect is doing.

#include <ncclpp/detail/diagnosis/suspect_search.hpp>
#include <ncclpp/detail/diagnosis/verdict_text.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

class timeout_text {
 public:
  /// Both must outlive it.
  timeout_text(const wait_graph& graph, const suspect_search& found) noexcept
      : graph_{graph}, found_{found}, origin_{graph[0].at} {}

  /// The verdict on the timeout that the origin has `seen`. `mismatch` is null, or a difference
  /// between the ranks that was not reason enough to fail.
  [[nodiscard]] NCCLPP_COLD std::string verdict(const fault& seen, const fault* mismatch) const {
    std::string out = summary(seen);
    const bool explained = !found_.suspects.empty() || found_.is_cycle;
    const std::size_t end =
        !found_.suspects.empty() ? static_cast<std::size_t>(found_.suspects[0]) : stalled_call();
    const std::string path = found_.is_cycle ? "" : chain(end);
    out += path;
    if (found_.is_cycle) {
      out += " The ranks are waiting for each other";
      out += found_.cycle_is_doubtful
                 ? ", unless the program's own ncclGroupStart joins their calls."
                 : ".";
    }
    describe_first(found_.suspects, out);
    if (found_.suspects.size() > ranks_described) {
      out += text(" Also at fault: ", rest_in_words(found_.suspects), ".");
    }
    if (path.empty()) describe_first(found_.intermediates, out);

    const std::vector<int> unlogged = origin_.comm->ranks.where(&rank_state::log_incomplete);
    if (mismatch != nullptr) {
      out += text(" This may be why: ", mismatch->message);
    } else if (!explained && graph_[end].kind == kind::call) {
      out += nobody_is_missing(end);
    }
    if (!unlogged.empty()) {
      out += text(" Calls made through the native handle, which ", ranks_in_words(unlogged),
                  " took, are not on record.");
    }
    if (!seen.detail.empty()) out += text(" ", quotable(seen.detail, 1024));
    return out;
  }

  /// The processes that the origin waits for. In a cycle they are known even if none is a suspect.
  [[nodiscard]] NCCLPP_COLD std::string awaited() const {
    const bool in_doubt = found_.is_cycle && found_.suspects.empty();
    std::vector<int> nodes;
    for (const int each : in_doubt ? found_.intermediates : found_.suspects) {
      if (!in_doubt || !same_process(found_[each].at, origin_)) nodes.push_back(each);
    }
    return names(nodes);
  }

  /// Identifies the ranks of the first few nodes, and gives only the numbers of the rest.
  [[nodiscard]] NCCLPP_COLD std::string names(const std::vector<int>& nodes) const {
    std::string out;
    for (std::size_t i = 0; i < nodes.size(); ++i) {
      if (i == ranks_described) return text(out, " and ", rest_in_words(nodes));
      if (i > 0) out += i + 1 == nodes.size() ? " and " : ", ";
      out += name(found_[nodes[i]].at);
    }
    return out;
  }

 private:
  using kind = wait_graph::node_kind;

  // How many steps of a chain are spelled out.
  static constexpr std::size_t steps_described = 8;

  static bool same_process(comm_rank a, comm_rank b) {
    return a.state().process == b.state().process;
  }

  // Ranks of the communicator that timed out have its numbers, and others those of the world.
  NCCLPP_COLD std::string name(comm_rank one) const {
    if (one.comm == origin_.comm || one.state().process == nullptr)
      return identify(one.comm->ranks, one.rank);
    return world_name(one);
  }

  NCCLPP_COLD static std::string world_name(comm_rank one) {
    const rank_process* const process = one.state().process;
    if (process == nullptr) return text("rank ", one.rank);
    return text("world rank ", one.state().world_rank, " (", process->label, ")");
  }

  NCCLPP_COLD std::string rest_in_words(const std::vector<int>& nodes) const {
    std::vector<int> ranks;
    for (const int each : nodes) ranks.push_back(found_[each].at.state().world_rank);
    return text(origin_.comm->ranks.is_world ? "" : "world ",
                ranks_in_words(ranks, ranks_described));
  }

  // ` in "tp"`, unless the text is about one communicator only.
  NCCLPP_COLD std::string in(comm_rank one, comm_rank context) const {
    const bool obvious = one.comm == origin_.comm && context.comm == origin_.comm;
    return obvious ? std::string{} : text(" in \"", one.comm->ranks.name, "\"");
  }

  // Says which call timed out, and on which ranks.
  NCCLPP_COLD std::string summary(const fault& seen) const {
    const call_summary* const call = graph_.waiting(origin_);
    if (call == nullptr) return quotable(seen.message, 1024);
    std::vector<int> in_call;
    for (comm_rank other{origin_.comm, 0}; other.rank < other.comm->ranks.size(); ++other.rank) {
      const call_summary* const theirs = graph_.waiting(other);
      if (other.rank == origin_.rank ||
          (theirs != nullptr && !is_transfer(call->kind) && theirs->kind == call->kind &&
           theirs->number == call->number)) {
        in_call.push_back(other.rank);
      }
    }
    return text(call->text, " timed out after ", origin_.state().activity.limit, " on ",
                ranks_in_words(in_call), ".");
  }

  // The nearest call that surely waits for no rank, or else the last node.
  std::size_t stalled_call() const {
    std::size_t index = 0;
    for (; index + 1 < graph_.nodes().size(); ++index) {
      bool waits = graph_[index].kind != kind::call;
      for (const wait_graph::edge& each : graph_[index].edges) waits = waits || is_sure(each);
      if (!waits) break;
    }
    return index;
  }

  bool is_sure(const wait_graph::edge& edge) const {
    const wait_graph::node& to = graph_[edge.to];
    bool sure = edge.how != wait_graph::certainty::possible;
    if (!sure || to.kind != kind::ranks_in_call) return sure;
    sure = false;
    for (const wait_graph::edge& each : to.edges)
      sure = sure || each.how != wait_graph::certainty::possible;
    return sure;
  }

  // The way from the origin to a node. Empty if that stays within one communicator.
  NCCLPP_COLD std::string chain(std::size_t end) const {
    std::vector<int> steps;  // From the end backwards.
    bool crosses = false;
    for (std::size_t at = end; at != 0; at = graph_[at].parent) {
      if (graph_[at].kind == kind::call || graph_[at].is_delay())
        steps.push_back(static_cast<int>(at));
      crosses = crosses || graph_[at].at.comm != origin_.comm;
    }
    if (!crosses) return {};
    std::string out = text(" World rank ", origin_.state().world_rank, " waits");
    comm_rank previous = origin_;
    for (std::size_t left = steps.size(); left > 0; --left) {
      const wait_graph::node& step = found_[steps[left - 1]];
      if (steps.size() - left == steps_described && left > steps_described) {
        out += ", and so on, up to one that waits";
        left = steps_described / 2 + (step.kind == kind::call ? 1 : 0);
        continue;
      }
      const bool moves_on = !same_process(step.at, previous);
      if (moves_on) out += text(" for ", world_name(step.at));
      if (step.kind == kind::call) {
        const bool first = left == steps.size() || same_process(step.at, origin_);
        out += text(first && !moves_on ? "" : ", which waits", first ? " behind " : " in ",
                    graph_.waiting(step.at)->text, " in \"", step.at.comm->ranks.name, "\"");
      }
      previous = step.at;
    }
    return out += '.';
  }

  NCCLPP_COLD void describe_first(const std::vector<int>& nodes, std::string& out) const {
    for (std::size_t i = 0; i < nodes.size() && i < ranks_described; ++i) {
      out += text(" ", capitalized(name(found_[nodes[i]].at)), condition_of(found_[nodes[i]]));
    }
  }

  // Continues after "Rank 3 (...)" with what the rank has not done, and what it is doing instead.
  NCCLPP_COLD std::string condition_of(const wait_graph::node& delay) const {
    const comm_rank own = delay.at;
    const rank_state& state = own.state();
    comm_rank latest = own;  // Where the process made its last call.
    comm_rank stuck = own;   // Where it has its oldest unfinished one.
    graph_.processes().for_each(own, [&](comm_rank each) {
      const rank_activity& theirs = each.state().activity;
      if (theirs.last &&
          (!latest.state().activity.last || theirs.last_at > latest.state().activity.last_at)) {
        latest = each;
      }
      if (graph_.waiting(each) != nullptr &&
          (graph_.waiting(stuck) == nullptr || theirs.made_at < stuck.state().activity.made_at)) {
        stuck = each;
      }
    });
    const std::optional<call_summary>& last = latest.state().activity.last;
    if (graph_.unresponsive(own) || state.lost()) {
      return text(
          state.lost()
              ? " is gone"
              : text(" is unresponsive: frozen, stopped in a debugger or cut off, and silent for ",
                     graph_.since(state.process->last_heard)),
          ".",
          last ? text(" The last call it reported was ", last->text, in(latest, own), ".") : "");
    }
    if (!state.has_reported && !state.reported.left) return " never joined the communicator.";
    std::string out = omission_of(delay);
    if (delay.kind == kind::not_reached && delay.edges.empty()) {
      return out += " Its GPU is still in earlier work, such as a kernel that does not end.";
    }
    if (const call_summary* const call = graph_.waiting(stuck)) {
      return text(out, " It is alive; it has been waiting in ", call->text, in(stuck, own), " for ",
                  stuck.state().activity.waited, ".");
    }
    out += state.reported.left ? " It has left; " : " It is alive, and in no call; ";
    if (!last) return out += "it has made none.";
    const milliseconds age =
        latest.state().activity.last_age + graph_.since(latest.state().activity_time);
    return text(out, "its last call was ", last->text, in(latest, own), ", ", age, " ago.");
  }

  NCCLPP_COLD std::string omission_of(const wait_graph::node& delay) const {
    const comm_rank own = delay.at;
    const comm_rank waiter = delay.own_signal ? own : graph_[delay.parent].at;
    const call_summary* const call = graph_.waiting(waiter);
    const std::string where = in(own, own);
    if (delay.kind == kind::not_reached) {
      return text(" has enqueued ", graph_.waiting(own)->text, where,
                  ", but its GPU has not reached it.");
    }
    if (delay.kind == kind::no_launch)
      return text(" never launched ", where.empty() ? "it" : "the graph", where, ".");
    if (delay.kind == kind::no_transfer) {
      const bool is_partner = call != nullptr && is_transfer(call->kind) &&
                              !is_one_sided(call->kind) && call->peer == own.rank;
      if (!is_partner &&
          (delay.own_signal || own.comm->checks.lacks_signal(waiter.rank, own.rank))) {
        return text(" never sent the signal that rank ", waiter.rank, " waits for", where, ".");
      }
      if (!is_partner) {
        return text(" never matched a send or recv of rank ", waiter.rank, where, ".");
      }
      const bool for_origin = waiter.comm == origin_.comm && waiter.rank == origin_.rank;
      return text(" never called the matching ", call->kind == call_kind::send ? "recv" : "send",
                  for_origin ? "" : text(" for rank ", waiter.rank), where, ".");
    }
    if (delay.kind != kind::no_collective) return " is held up.";
    const std::uint64_t made = own.state().collectives;
    if (call == nullptr || !is_collective(call->kind) || made >= call->number) {
      return text(" never called collective #", made + 1, where, ".");
    }
    const bool timed_out = where.empty() && is_collective(graph_.kind_of(origin_)) &&
                           graph_.waiting(origin_)->number == call->number;
    return timed_out ? " never called it." : text(" never called ", call->text, where, ".");
  }

  // For a call that every rank has made.
  NCCLPP_COLD std::string nobody_is_missing(std::size_t index) const {
    const wait_graph::node& stalled = graph_[index];
    const call_summary* const call = graph_.waiting(stalled.at);
    const bool pair = call != nullptr && is_transfer(call->kind);
    std::string out = pair ? text(" ", capitalized(name({stalled.at.comm, call->peer})),
                                  " made the matching call and is alive")
                           : " Every rank made the call and is alive";
    bool unsure = stalled.unsure;
    for (const wait_graph::edge& each : stalled.edges) unsure = unsure || graph_[each.to].unsure;
    if (stalled.none_reached) {
      out += ", but no GPU has reached it, so suspect the earlier work on their streams.";
    } else if (unsure) {
      out +=
          ", but it is not known whether every GPU has reached it. Earlier work on a stream may "
          "not have finished, or NCCL cannot connect.";
    } else {
      out +=
          ", and every GPU has reached it, so suspect the network: the transport or the hardware.";
    }
    return text(out, " NCCL_DEBUG=INFO and the kernel log (Xid) may say more. First seen by ",
                name(origin_), ".");
  }

  const wait_graph& graph_;
  const suspect_search& found_;
  comm_rank origin_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
