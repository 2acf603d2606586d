#pragma once

/// \file
/// Holds the `sequence_check` of every sequence of a communicator and its `share_check`, and runs
/// those that have work.

#include <ncclpp/detail/diagnosis/share_check.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The collectives always have a check. A pair gets one when either end first reports it.
class sequence_checks {
 public:
  NCCLPP_COLD explicit sequence_checks(int size)
      : size_{size}, by_rank_(static_cast<std::size_t>(size)), shares_{size} {
    checks_.push_back({sequence{}, size});
    for (int rank = 0; rank < size; ++rank) of(rank)[sequence{}.key()] = 0;
  }

  [[nodiscard]] const sequence_check& collectives() const noexcept { return checks_[0]; }

  /// Returns the check of a sequence that there is news for, and schedules it for the next step.
  /// The reference is valid until the next call.
  sequence_check& open(sequence which) {
    const std::uint64_t key = which.key();
    if (which.is_pair() && of(which.from).count(key) == 0) {
      checks_.push_back({which, size_});
      of(which.from)[key] = of(which.to)[key] = checks_.size() - 1;
    }
    const std::size_t index = which.is_pair() ? of(which.from)[key] : 0;
    scheduled_[key] = index;
    return checks_[index];
  }

  /// Takes what a report says about shares, which may be nothing.
  void receive_shares(int rank, rank_report& report) { shares_.receive(rank, report); }

  /// Calls `action` on the check of each sequence that `rank` takes part in, and schedules them.
  void for_each_of(int rank, void (sequence_check::*action)()) {
    for (const auto& [key, index] : of(rank)) (open(checks_[index].which()).*action)();
  }

  NCCLPP_COLD void add_to_final_report(int rank, rank_report& report) const {
    for (const auto& [key, index] : of(rank)) checks_[index].add_to_final_report(rank, report);
    shares_.add_to_final_report(rank, report);
  }

  /// Steps every scheduled check, and returns the indices of those that have found a divergence.
  std::vector<int> step(rank_table& ranks, clock::time_point now, bool urgent) {
    for (const auto& [key, index] : scheduled_) checks_[index].step(ranks, now, urgent);
    if (compares_shares()) shares_.step(ranks, now, urgent, collectives().agreed());
    return collect();
  }

  /// Like `step`, but waits for no more answers.
  std::vector<int> conclude(const rank_table& ranks) {
    for (const auto& [key, index] : scheduled_) checks_[index].conclude(ranks);
    shares_.conclude();
    return collect();
  }

  /// `index` comes from `step` or `conclude`.
  [[nodiscard]] const divergence& found(int index) const noexcept {
    return index == index_of_shares ? *shares_.found()
                                    : *checks_[static_cast<std::size_t>(index)].found();
  }

  [[nodiscard]] bool working() const {
    for (const auto& [key, index] : scheduled_) {
      if (checks_[index].working()) return true;
    }
    return compares_shares() && shares_.working();
  }

  /// Whether `sequence_check::compared` holds in every sequence that `rank` takes part in, and for
  /// its shares.
  [[nodiscard]] bool compared(int rank, bool left) const {
    for (const auto& [key, index] : of(rank)) {
      if (!checks_[index].compared(rank, left)) return false;
    }
    return !compares_shares() || shares_.compared(rank, left);
  }

  /// Whether `sequence_check::matched` holds in every sequence that `rank` takes part in. If not,
  /// it calls `lags` with each peer that has yet to report a matching send or receive.
  [[nodiscard]] bool matched(int rank, function_ref<void(int)> lags) const {
    bool all = true;
    for (const auto& [key, index] : of(rank)) {
      const sequence_check& check = checks_[index];
      if (check.matched(rank)) continue;
      all = false;
      if (!check.which().is_pair()) continue;
      const int peer = check.which().from == rank ? check.which().to : check.which().from;
      if (check.head_of(peer) < check.head_of(rank)) lags(peer);
    }
    return all;
  }

  /// Whether all ranks are known to agree on all the calls of `rank`. That can be false although
  /// they are `matched`, if the log of a rank that is far ahead no longer has them.
  [[nodiscard]] bool agreed_with(int rank) const {
    for (const auto& [key, index] : of(rank)) {
      const sequence_check& check = checks_[index];
      if (check.which().needs_match(rank) && check.agreed() < check.head_of(rank)) return false;
    }
    return true;
  }

  /// The peers that have not matched the transfers of `rank`, counting those up to the end of the
  /// group that it waits for. A peer appears once for each sequence.
  [[nodiscard]] NCCLPP_COLD std::vector<int> unmatched(const rank_table& ranks, int rank) const {
    std::vector<int> peers;
    for (const auto& [key, index] : of(rank)) {
      const sequence_check& check = checks_[index];
      if (!check.which().is_pair() || !check.which().needs_match(rank)) continue;
      const int peer = check.which().from == rank ? check.which().to : check.which().from;
      const std::uint64_t matched = check.head_of(peer);
      if (check.head_of(rank) > matched && due(ranks, check, rank) > matched) peers.push_back(peer);
    }
    return peers;
  }

  /// Whether `rank` has waited for more signals from `peer` than that has sent.
  [[nodiscard]] NCCLPP_COLD bool lacks_signal(int rank, int peer) const {
    for (const auto& [key, index] : of(rank)) {
      const sequence_check& check = checks_[index];
      if (check.which().carries == traffic::data || check.which().from != peer) continue;
      if (check.head_of(rank) > check.head_of(peer)) return true;
    }
    return false;
  }

  /// The peers whose transfers `rank` has ever needed, once for each sequence.
  [[nodiscard]] NCCLPP_COLD std::vector<int> partners(int rank) const {
    std::vector<int> peers;
    for (const auto& [key, index] : of(rank)) {
      const sequence which = checks_[index].which();
      if (!which.is_pair() || !which.needs_match(rank)) continue;
      peers.push_back(which.from == rank ? which.to : which.from);
    }
    return peers;
  }

  /// Whether `peer` has enqueued a transfer that `rank` needs behind an unfinished call.
  [[nodiscard]] NCCLPP_COLD bool is_queued(const rank_table& ranks, int rank, int peer) const {
    const sequence directions[] = {{rank, peer}, {peer, rank}, {peer, rank, traffic::signals}};
    for (const sequence which : directions) {
      const auto found = of(rank).find(which.key());
      const sample* const theirs = ranks[peer].group_end(which);
      if (found == of(rank).end() || theirs == nullptr) continue;
      if (theirs->position < due(ranks, checks_[found->second], rank)) return true;
    }
    return false;
  }

 private:
  static constexpr int index_of_shares = -1;

  // If ranks differ in the collectives themselves, their shares differ too, and that says less.
  bool compares_shares() const noexcept { return !collectives().disputed(); }

  index_map& of(int rank) noexcept { return by_rank_[static_cast<std::size_t>(rank)]; }
  const index_map& of(int rank) const noexcept { return by_rank_[static_cast<std::size_t>(rank)]; }

  // Lists the divergences, and takes the checks that have nothing left to do off the schedule.
  std::vector<int> collect() {
    std::vector<int> diverged;
    for (auto next = scheduled_.begin(); next != scheduled_.end();) {
      const sequence_check& check = checks_[next->second];
      if (check.found() != nullptr) diverged.push_back(static_cast<int>(next->second));
      next = check.working() || check.incomplete() ? std::next(next) : scheduled_.erase(next);
    }
    if (compares_shares() && shares_.found() != nullptr) diverged.push_back(index_of_shares);
    return diverged;
  }

  // The last position of a sequence that can be delaying the call that `rank` waits for.
  static std::uint64_t due(const rank_table& ranks, const sequence_check& check, int rank) {
    const sample* const end = ranks[rank].group_end(check.which());
    return end != nullptr ? end->position : check.head_of(rank);
  }

  int size_;
  lean_vector<sequence_check> checks_;  // The collectives come first.
  // These map the key of a sequence to its place in checks_.
  lean_vector<index_map> by_rank_;
  index_map scheduled_;
  share_check shares_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
