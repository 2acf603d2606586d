#pragma once

#include <ncclpp/detail/diagnosis/sequence_check.hpp>

#include <algorithm>
#include <iterator>
#include <map>
#include <set>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The comparisons of all the lanes of a communicator. A step costs only for those with news.
class docket {
 public:
  explicit docket(int size) : size_{size} { lanes_.try_emplace(lane{}, lane{}, size); }

  [[nodiscard]] const comparison& collectives() const { return lanes_.at({}); }

  /// Null if no rank has used the lane.
  [[nodiscard]] const comparison* find(lane which) const {
    const auto found = lanes_.find(which);
    return found != lanes_.end() ? &found->second : nullptr;
  }

  /// A lane that is about to get news.
  comparison& open(lane which) {
    active_.insert(which);
    const auto [found, is_new] = lanes_.try_emplace(which, which, size_);
    if (is_new) {
      pairs_of_[which.from].push_back(which);
      pairs_of_[which.to].push_back(which);
    }
    return found->second;
  }

  /// Calls `action(comparison&)` for each lane that `rank` is a party to.
  template <class Action>
  void open_all_of(int rank, Action action) {
    action(open({}));
    for (const lane which : pairs_of_[rank]) action(open(which));
  }

  /// Advances every comparison that has work to do, and returns what they found.
  std::vector<finding> step(const comparison::context& at) {
    return advance([&](comparison& each) { each.step(at); });
  }

  /// The same, without waiting for any more answers.
  std::vector<finding> conclude(const seating& seats) {
    return advance([&](comparison& each) { each.conclude(seats); });
  }

  [[nodiscard]] bool working() const {
    return std::any_of(active_.begin(), active_.end(),
                       [&](lane which) { return lanes_.at(which).working(); });
  }

  /// Whether a rank's calls have all been compared. One that has `left` also waits for what its
  /// leaving shows.
  [[nodiscard]] bool cleared(int rank, bool left) const {
    const auto clear = [&](lane which) {
      const comparison& each = lanes_.at(which);
      return each.cleared(rank) && (!left || each.looked_since_touch());
    };
    const auto pairs = pairs_of_.find(rank);
    return clear({}) && (pairs == pairs_of_.end() ||
                         std::all_of(pairs->second.begin(), pairs->second.end(), clear));
  }

  /// For each rank, the peers that have not matched its sends and receives, up to the group that it
  /// is waiting for.
  [[nodiscard]] std::map<int, std::vector<int>> unmatched(const seating& seats) const {
    std::map<int, std::vector<int>> peers;
    for (const auto& [which, each] : lanes_) {
      if (!which.is_pair()) continue;
      const bool sender_leads = each.tip_of(which.from).position > each.tip_of(which.to).position;
      const int ahead = sender_leads ? which.from : which.to;
      const int behind = sender_leads ? which.to : which.from;
      const sample* const end = seats[ahead].group_end(which);
      const sample& due = end != nullptr ? *end : each.tip_of(ahead);
      if (due.position > each.tip_of(behind).position) peers[ahead].push_back(behind);
    }
    return peers;
  }

  /// For each rank, the peers whose matching sends and receives are behind the call they wait for.
  [[nodiscard]] std::map<int, std::vector<int>> queued(const seating& seats) const {
    std::map<int, std::vector<int>> peers;
    for (const auto& [which, each] : lanes_) {
      if (!which.is_pair()) continue;
      for (const int rank : {which.from, which.to}) {
        const int peer = rank == which.from ? which.to : which.from;
        const sample* const own = seats[rank].group_end(which);
        const sample* const theirs = seats[peer].group_end(which);
        const sample& due = own != nullptr ? *own : each.tip_of(rank);
        if (theirs != nullptr && theirs->position < due.position) peers[rank].push_back(peer);
      }
    }
    return peers;
  }

 private:
  template <class Action>
  std::vector<finding> advance(Action action) {
    std::vector<finding> findings;
    for (auto next = active_.begin(); next != active_.end();) {
      comparison& each = lanes_.at(*next);
      action(each);
      if (each.found()) findings.push_back(*each.found());
      next = each.working() || each.incomplete() ? std::next(next) : active_.erase(next);
    }
    return findings;
  }

  int size_;
  std::map<lane, comparison> lanes_;
  std::map<int, std::vector<lane>> pairs_of_;
  std::set<lane> active_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
