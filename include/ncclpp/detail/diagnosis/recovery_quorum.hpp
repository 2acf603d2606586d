#pragma once

/// \file
/// Decides which ranks go on after a failure.

#include <ncclpp/detail/diagnosis/verdict_text.hpp>

#include <algorithm>
#include <limits>
#include <optional>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// How long a rank must have been silent before the others go on without it.
inline constexpr milliseconds silence_before_exclusion{1500};
/// How long a suspect that is alive has to join a recovery that could do without it.
inline constexpr milliseconds suspect_grace{5000};

/// Neither member is set while there is a reason to wait.
struct recovery_decision {
  std::optional<recovery_plan> plan = {};
  std::optional<fault> refusal = {};
};

/// Some rank has been bidding since `began`. `suspects` are those of the verdict.
inline recovery_decision decide_recovery(const seating& seats, const std::vector<int>& suspects,
                                         clock::time_point began, clock::time_point now) {
  std::vector<int> present;
  std::vector<int> absent;  // Not known to have exited.
  milliseconds patience = no_timeout;
  // One rank that saw this communicator work is proof that no earlier recovery is unfinished.
  int outsiders = (std::numeric_limits<int>::max)();
  for (int rank = 0; rank < seats.size(); ++rank) {
    const seat& its = seats[rank];
    if (its.state.bid) {
      patience = (std::min)(patience, its.state.bid->patience);
      outsiders = (std::min)(outsiders, its.state.bid->outsiders);
    }
    if (its.gone() || (its.state.left && !its.state.bid)) continue;
    (its.state.bid && its.spoke && !its.silent() ? present : absent).push_back(rank);
  }
  if (present.empty()) return {};

  const std::size_t others = absent.size() + static_cast<std::size_t>(outsiders);
  const bool has_quorum = present.size() > others || (present.size() == others && outsiders == 0 &&
                                                      present.front() < absent.front());
  const auto worth_waiting_for = [&](int rank) {
    if (seats[rank].silent()) return now - seats[rank].who->heard < silence_before_exclusion;
    const bool suspect = std::binary_search(suspects.begin(), suspects.end(), rank);
    return !suspect || !has_quorum || now - began < suspect_grace;
  };
  if (now < after(began, patience) &&
      std::any_of(absent.begin(), absent.end(), worth_waiting_for)) {
    return {};
  }
  if (has_quorum) return {recovery_plan{present, static_cast<int>(others)}};

  std::string out = text("only ", ranks_in_words(present), " of the ", present.size() + others,
                         " ranks that may be alive asked to recover. That is no majority, and the "
                         "others may be going on as the job");
  if (!absent.empty()) out += text(". Missing: ", introduce(seats, absent));
  return {std::nullopt, verdict_on(fault_kind::peer_lost, std::move(out), absent)};
}

/// Names the communicator that `plan` makes among the children of the failed one.
inline std::uint64_t tag_of(const recovery_plan& plan) noexcept {
  std::uint64_t tag = 0x7265636f76657279;
  for (const int rank : plan.survivors) {
    tag = (tag ^ (tag >> 29) ^ static_cast<std::uint64_t>(rank)) * 0x9e3779b97f4a7c15;
  }
  return tag;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
