#pragma once

/// \file
/// Finds the processes at fault in a wait graph: those that wait for nobody or, failing that, those
/// on a cycle.

#include <ncclpp/detail/diagnosis/wait_graph.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Each list holds one node of the graph for each process, in the order of their world ranks.
class suspect_search {
 public:
  using node_list = std::vector<int>;

  /// `graph` must outlive it.
  NCCLPP_COLD explicit suspect_search(const wait_graph& graph)
      : graph_{graph}, size_{graph.nodes().size()} {
    node_list blamed = find_sinks();
    node_list others;
    if (blamed.empty()) others = find_cycle();
    is_cycle = !others.empty();
    if (is_cycle) blamed = blame_in_cycle(others);
    if (!is_cycle && blamed.empty()) blamed = find_busy();
    for (std::size_t i = 0; !is_cycle && i < size_; ++i) {
      if (graph[i].is_delay()) others.push_back(static_cast<int>(i));
    }
    index_map listed;
    suspects = by_process(without_doubtful(blamed), listed);
    if (!is_cycle) ++listed[process_index::key_of(graph[0].at)];
    intermediates = by_process(others, listed);
  }

  node_list suspects;
  node_list intermediates;  ///< They delay others only because they are delayed themselves.
  bool is_cycle = false;
  /// The cycle may only seem to be one, if the program's own ncclGroupStart joins the calls in it.
  bool cycle_is_doubtful = false;

  [[nodiscard]] const wait_graph::node& operator[](int index) const noexcept {
    return graph_[static_cast<std::size_t>(index)];
  }

 private:
  using kind = wait_graph::node_kind;
  using certainty = wait_graph::certainty;

  NCCLPP_COLD node_list find_sinks() const {
    node_list sinks;
    for (std::size_t i = 0; i < size_; ++i) {
      const wait_graph::node& each = graph_[i];
      if (!each.edges.empty()) continue;
      if (each.is_delay()) {
        sinks.push_back(static_cast<int>(i));
      } else if (each.kind == kind::call && each.awaited) {
        // Its GPU is in work of the program's own, or its call may well have finished.
        const bool is_idle =
            graph_.kind_of(each.at) == call_kind::wait || each.at.state().activity.unsure;
        const wait_graph::node& parent = graph_[each.parent];
        if (!is_idle || parent.kind == kind::queued) continue;
        const bool same_process = parent.at.state().process == each.at.state().process;
        sinks.push_back(static_cast<int>(parent.is_delay() && same_process ? each.parent : i));
      }
    }
    return sinks;
  }

  // The delays whose process is not stuck, but keeps making and finishing other calls.
  NCCLPP_COLD node_list find_busy() const {
    node_list busy;
    const milliseconds recent = graph_[0].at.state().activity.waited / 4;
    for (std::size_t i = 0; i < size_; ++i) {
      const wait_graph::node& each = graph_[i];
      bool is_busy = each.kind == kind::no_collective || each.kind == kind::no_transfer ||
                     each.kind == kind::no_launch;
      for (const wait_graph::edge& next : each.edges)
        is_busy = is_busy && graph_[next.to].at.state().activity.waited < recent;
      if (is_busy) busy.push_back(static_cast<int>(i));
    }
    return busy;
  }

  // Marks the nodes that `from` leads to, and returns them in the order of a breadth-first search.
  node_list reach(const lean_vector<node_list>& edges, int from, node_list& marks) const {
    marks.assign(size_, 0);
    node_list found{from};
    for (std::size_t i = 0; i < found.size(); ++i) {
      for (const int to : edges[static_cast<std::size_t>(found[i])]) {
        if (std::exchange(marks[static_cast<std::size_t>(to)], 1) == 0) found.push_back(to);
      }
    }
    return found;
  }

  // The nodes of a strongly connected component that leads to no other with a cycle. Empty if the
  // graph has no cycle.
  NCCLPP_COLD node_list find_cycle() const {
    lean_vector<node_list> forward(size_);
    lean_vector<node_list> backward(size_);
    for (std::size_t from = 0; from < size_; ++from) {
      for (const wait_graph::edge& each : graph_[from].edges) {
        if (each.how == certainty::possible) continue;
        forward[from].push_back(static_cast<int>(each.to));
        backward[each.to].push_back(static_cast<int>(from));
      }
    }
    // Take away the nodes that have no edge left, until all that remain lead to a cycle.
    node_list edges_left(size_, 0);
    node_list removed;
    for (std::size_t i = 0; i < size_; ++i) {
      edges_left[i] = static_cast<int>(forward[i].size());
      if (edges_left[i] == 0) removed.push_back(static_cast<int>(i));
    }
    for (std::size_t i = 0; i < removed.size(); ++i) {
      for (const int from : backward[static_cast<std::size_t>(removed[i])]) {
        if (--edges_left[static_cast<std::size_t>(from)] == 0) removed.push_back(from);
      }
    }
    int start = -1;
    for (std::size_t i = 0; i < size_; ++i) start = edges_left[i] > 0 ? static_cast<int>(i) : start;

    node_list component;
    node_list marks;
    while (start >= 0) {
      const node_list ahead = reach(forward, start, marks);
      reach(backward, std::exchange(start, -1), marks);
      component.clear();
      for (const int each : ahead) {
        const bool leads_back = marks[static_cast<std::size_t>(each)] != 0;
        if (leads_back) component.push_back(each);
        if (!leads_back && edges_left[static_cast<std::size_t>(each)] > 0) start = each;
      }
    }
    // Delays say more than calls, so they come first.
    node_list ordered;
    for (const bool delays : {true, false}) {
      for (const int each : component) {
        if (delays ? (*this)[each].is_delay() : (*this)[each].kind == kind::call)
          ordered.push_back(each);
      }
    }
    return ordered;
  }

  // The delays of a cycle whose ranks have not sent a signal that a call of the cycle waits for.
  NCCLPP_COLD node_list missing_senders(const node_list& cycle) const {
    node_list on_cycle(size_, 0);
    for (const int each : cycle) on_cycle[static_cast<std::size_t>(each)] = 1;
    node_list senders;
    for (const int each : cycle) {
      const comm_rank waiter = (*this)[each].at;
      for (const wait_graph::edge& next : (*this)[each].edges) {
        if (on_cycle[next.to] == 0 || graph_[next.to].kind != kind::no_transfer) continue;
        if (waiter.comm->checks.lacks_signal(waiter.rank, graph_[next.to].at.rank))
          senders.push_back(static_cast<int>(next.to));
      }
    }
    return senders;
  }

  NCCLPP_COLD node_list blame_in_cycle(const node_list& cycle) {
    // A rank that leaves out a signal goes on, and soon needs the one that it has left waiting.
    if (node_list senders = missing_senders(cycle); !senders.empty()) return senders;
    bool one_comm = true;
    bool any_queued = false;
    index_map in_doubt;  // The processes that may not really be stuck in a call.
    index_map all;
    for (const int each : cycle) {
      const wait_graph::node& one = (*this)[each];
      one_comm = one_comm && one.at.comm == (*this)[cycle[0]].at.comm;
      any_queued = any_queued || one.kind == kind::queued;
      ++all[process_index::key_of(one.at)];
      bool certain = !one.is_delay();
      for (const wait_graph::edge& next : one.edges)
        certain = certain || next.how == certainty::certain;
      if (!certain) ++in_doubt[process_index::key_of(one.at)];
    }
    cycle_is_doubtful = one_comm && any_queued;
    if (cycle_is_doubtful) return {};
    // If the others are surely stuck, these could have ended the wait and have not.
    if (in_doubt.empty() || in_doubt.size() == all.size()) return minority(cycle, all);
    return of_processes(cycle, in_doubt);
  }

  // The processes of a cycle that are outside the collective that most are in, or else all.
  NCCLPP_COLD node_list minority(const node_list& cycle, const index_map& all) const {
    index_map tried;
    for (const int each : cycle) {
      const comm_rank one = (*this)[each].at;
      if ((*this)[each].kind != kind::call || !is_collective(graph_.kind_of(one))) continue;
      const std::uint64_t number = graph_.waiting(one)->number;
      if (tried[mix(reinterpret_cast<std::uintptr_t>(one.comm), number)]++ != 0) continue;
      index_map outside = all;
      std::size_t inside = 0;
      for (comm_rank other{one.comm, 0}; other.rank < one.comm->ranks.size(); ++other.rank) {
        if (!is_collective(graph_.kind_of(other)) || graph_.waiting(other)->number != number)
          continue;
        if (!is_first_call(other)) continue;
        ++inside;
        outside.erase(process_index::key_of(other));
      }
      if (!outside.empty() && outside.size() < inside) return of_processes(cycle, outside);
    }
    return cycle;
  }

  // Whether its process has no older unfinished call.
  bool is_first_call(comm_rank one) const {
    bool first = true;
    graph_.processes().for_each(one, [&](comm_rank each) {
      first = first && (graph_.waiting(each) == nullptr ||
                        each.state().activity.made_at >= one.state().activity.made_at);
    });
    return first;
  }

  node_list of_processes(const node_list& nodes, const index_map& processes) const {
    node_list chosen;
    for (const int each : nodes) {
      if (processes.count(process_index::key_of((*this)[each].at)) != 0) chosen.push_back(each);
    }
    return chosen;
  }

  // A rank that has the native handle may have made the call without logging it. It is a suspect
  // only if it shows no sign of waiting and there is no better candidate.
  NCCLPP_COLD node_list without_doubtful(const node_list& candidates) const {
    node_list sure;
    node_list idle;
    for (const int each : candidates) {
      const comm_rank one = (*this)[each].at;
      if (!one.state().log_incomplete() || graph_.unresponsive(one)) sure.push_back(each);
      if (graph_.waiting(one) == nullptr) idle.push_back(each);
    }
    return sure.empty() ? idle : sure;
  }

  // The first node of each process that is not `listed` yet, which it then is.
  NCCLPP_COLD node_list by_process(const node_list& nodes, index_map& listed) const {
    index_map sorted;
    for (const int each : nodes) {
      const comm_rank one = (*this)[each].at;
      // A rank that never joined has no process, and no world rank.
      if (one.state().process != nullptr && listed[process_index::key_of(one)]++ != 0) continue;
      const auto place = static_cast<std::uint32_t>(one.state().world_rank);
      sorted[std::uint64_t{place} << 32 | static_cast<std::uint32_t>(each)] =
          static_cast<std::size_t>(each);
    }
    node_list result;
    for (const auto& [key, index] : sorted) result.push_back(static_cast<int>(index));
    return result;
  }

  const wait_graph& graph_;
  std::size_t size_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
