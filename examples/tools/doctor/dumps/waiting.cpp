#include "waiting.hpp"

#include <algorithm>

namespace doctor::dumps {
namespace {

/// Microseconds for each world rank.
using time_by_rank = std::map<int, double>;

/// The least lateness that means something. Untimed calls are only sampled, every 20 ms.
constexpr std::int64_t least_timed_us = 1'000;
constexpr std::int64_t least_sampled_us = 100'000;

/// The ranks that do the job's work. A spare makes hardly any calls, and so hardly waits.
std::set<int> working_ranks(const world& of) {
  std::map<int, std::size_t> calls;
  std::vector<std::size_t> counts;
  for (const auto& [rank, histories] : of.ranks) {
    for (const history* read : histories) calls[rank] += read->calls.size();
    counts.push_back(calls[rank]);
  }
  std::sort(counts.begin(), counts.end());
  std::set<int> working;
  for (const auto& [rank, count] : calls) {
    if (count >= counts[counts.size() / 2] / 8) working.insert(rank);
  }
  return working;
}

/// Whether any call of that scope has a GPU time.
bool is_timed(const world& of, ncclpp::detail::call_scope scope) {
  for (const auto& [rank, histories] : of.ranks) {
    for (const history* read : histories) {
      for (const call& each : read->calls) {
        if (each.scope == scope && each.gpu_ns != 0) return true;
      }
    }
  }
  return false;
}

void add_timed_collectives(const communicator& comm, time_by_rank& waited) {
  std::map<std::uint64_t, std::size_t> timed_on;  // How many ranks have timed each collective.
  for (const auto& [rank, read] : comm.ranks) {
    for (const call& each : read->calls) {
      if (each.is_collective() && each.gpu_ns != 0) ++timed_on[each.number];
    }
  }
  for (const auto& [rank, read] : comm.ranks) {
    const call* last = nullptr;
    for (const call& each : read->calls) {
      if (!each.is_collective() || timed_on[each.number] != comm.ranks.size()) continue;
      // Each call of a group has the time of the whole group.
      const bool grouped = last && last->time_us == each.time_us && last->gpu_ns == each.gpu_ns;
      if (!grouped) waited[comm.world_rank(rank)] += static_cast<double>(each.gpu_ns) / 1000;
      last = &each;
    }
  }
}

time_by_rank own_totals(const world& of) {
  time_by_rank waited;
  for (const auto& [rank, histories] : of.ranks) {
    for (const history* read : histories) {
      if (read->waited_us) {
        waited[rank] = std::max(waited[rank], static_cast<double>(*read->waited_us));
      }
    }
  }
  return waited;
}

}  // namespace

waiting_times compare_waiting(const world& of) {
  const std::set<int> working = working_ranks(of);
  time_by_rank waited;
  // A rank that waits in a transfer would look slow in the collectives, but not in its total.
  const bool timed_transfers = is_timed(of, ncclpp::detail::call_scope::transfer);
  if (!timed_transfers) {
    for (const communicator& comm : of.communicators) add_timed_collectives(comm, waited);
  }
  waiting_times found;
  found.by_collective = std::all_of(working.begin(), working.end(),
                                    [&](int rank) { return waited.count(rank) != 0; });
  if (!found.by_collective) waited = own_totals(of);

  std::multimap<std::int64_t, int> order;
  for (const auto& [rank, time] : waited) {
    if (working.count(rank) != 0)
      order.emplace(static_cast<std::int64_t>(std::min(time, 1e18)), rank);
  }
  if (order.size() < 2) return {};
  const std::int64_t most = order.rbegin()->first;
  for (const auto& [time, rank] : order) found.ranks.push_back({rank, time, most - time});
  const bool timed = found.by_collective || timed_transfers;
  found.slowest_stands_out =
      found.ranks.front().late_us >= std::max(most / 10, timed ? least_timed_us : least_sampled_us);
  return found;
}

}  // namespace doctor::dumps
