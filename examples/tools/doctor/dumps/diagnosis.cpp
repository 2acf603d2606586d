#include "diagnosis.hpp"

#include <algorithm>
#include <climits>
#include <tuple>

namespace doctor::dumps {
namespace {

std::vector<verdict> collect_verdicts(const world& of) {
  std::vector<verdict> verdicts;
  std::map<rank_list, std::size_t> places;
  for (const auto& [rank, own] : of.accounts) {
    const auto [place, is_new] = places.emplace(own.world_suspects, verdicts.size());
    if (is_new) verdicts.push_back({&own, {}});
    verdicts[place->second].held_by.push_back(rank);
  }
  const auto weight = [](const verdict& each) {
    const rank_list& suspects = each.first->world_suspects;
    return std::tuple{!suspects.empty(), each.held_by.size(), suspects != each.held_by};
  };
  std::stable_sort(verdicts.begin(), verdicts.end(),
                   [&](const verdict& a, const verdict& b) { return weight(a) > weight(b); });
  return verdicts;
}

bool is_in_a_call(const world& of, int rank) {
  for (const history* read : of.ranks.at(rank)) {
    for (const call& each : read->calls) {
      if (each.unfinished()) return true;
    }
  }
  return false;
}

/// For files without a verdict: the ranks that differ from most others or, after a failure, those
/// that keep others waiting and are themselves in no call.
rank_list culprits_by_calls(const world& of, const std::vector<difference>& differences) {
  std::set<int> outvoted;
  std::set<int> idle;
  bool mismatched = false;
  for (const difference& each : differences) {
    mismatched = mismatched || each.is_mismatch();
    const std::vector<side>& sides = each.sides;
    if (each.is_mismatch() && sides[0].world_ranks.size() > sides[1].world_ranks.size()) {
      for (std::size_t i = 1; i < sides.size() && sides[i].made != nullptr; ++i) {
        outvoted.insert(sides[i].world_ranks.begin(), sides[i].world_ranks.end());
      }
    }
    for (const int rank : each.absent()) {
      if (!of.accounts.empty() && !is_in_a_call(of, rank)) idle.insert(rank);
    }
  }
  const std::set<int>& found = mismatched ? outvoted : idle;
  return {found.begin(), found.end()};
}

/// Communicators have no common order of calls. So a mismatch comes first, and then a call that a
/// culprit has not made. Of several such, a loop would next have made the one in the communicator
/// that the culprit has not used for longest.
std::tuple<bool, int, std::int64_t> precedence(const difference& each, const rank_list& culprits) {
  const rank_list absent = each.absent();
  const auto culprit =
      std::find_first_of(absent.begin(), absent.end(), culprits.begin(), culprits.end());
  if (each.is_mismatch() || culprit == absent.end()) return {!each.is_mismatch(), INT_MAX, 0};
  std::int64_t last_used = 0;
  for (const auto& [rank, read] : each.comm->ranks) {
    if (each.comm->world_rank(rank) != *culprit || read->calls.empty()) continue;
    last_used = read->calls.back().time_us;
  }
  return {true, *culprit, last_used};
}

}  // namespace

diagnosis diagnose(const world& of) {
  diagnosis found;
  found.of = &of;
  found.verdicts = collect_verdicts(of);
  std::vector<difference> differences = find_differences(of);
  if (!found.verdicts.empty()) found.culprits = found.verdicts.front().first->world_suspects;
  found.by_verdict = !found.culprits.empty();
  if (!found.by_verdict) found.culprits = culprits_by_calls(of, differences);

  std::multimap<std::tuple<bool, int, std::int64_t>, difference*> order;
  for (difference& each : differences) order.emplace(precedence(each, found.culprits), &each);
  for (const auto& [key, each] : order) found.differences.push_back(std::move(*each));
  found.waiting = compare_waiting(of);
  return found;
}

}  // namespace doctor::dumps
