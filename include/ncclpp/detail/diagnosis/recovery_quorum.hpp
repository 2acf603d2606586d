#pragma once

/// \file
/// Decides which ranks continue after a failure. They must be a majority of the ranks that may be
/// alive, so that a network partition never leaves two jobs running.

#include <ncclpp/detail/diagnosis/verdict_text.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// How long a rank must have been silent before the others continue without it.
inline constexpr milliseconds silence_before_exclusion{1500};
/// How long a live suspect has to join a recovery that has a majority without it.
inline constexpr milliseconds suspect_grace{5000};

/// Both are null while there is a reason to wait for more ranks.
struct recovery_decision {
  std::shared_ptr<const recovery_plan> plan = {};
  std::shared_ptr<const fault> refusal = {};
};

/// `suspects` are those of the verdict, and `began` is when the first rank asked to recover.
NCCLPP_COLD inline recovery_decision decide_recovery(const rank_table& ranks,
                                                     const std::vector<int>& suspects,
                                                     clock::time_point began,
                                                     clock::time_point now) {
  std::vector<int> present;  // Ranks that ask to recover, and can be reached.
  std::vector<int> absent;   // All other ranks that may be alive.
  milliseconds max_wait = no_timeout;
  // The least value counts: a rank that reports 0 saw the previous recovery finish.
  int excluded = (std::numeric_limits<int>::max)();
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const rank_state& state = ranks[rank];
    const std::optional<recovery_request>& request = state.reported.recovery;
    if (request) {
      max_wait = (std::min)(max_wait, request->max_wait);
      excluded = (std::min)(excluded, request->excluded);
    }
    if (state.exited() || (state.reported.left && !request)) continue;
    (request && state.has_reported && !state.silent() ? present : absent).push_back(rank);
  }
  if (present.empty()) return {};

  const std::size_t others = absent.size() + static_cast<std::size_t>(excluded);
  const bool has_quorum = present.size() > others ||
                          (present.size() == others && excluded == 0 && present[0] < absent[0]);
  for (std::size_t i = 0; i < absent.size() && now < after(began, max_wait); ++i) {
    const rank_state& state = ranks[absent[i]];
    if (state.silent()) {
      if (now < state.process->last_heard + silence_before_exclusion) return {};
    } else if (!has_quorum || now < began + suspect_grace ||
               !std::binary_search(suspects.begin(), suspects.end(), absent[i])) {
      return {};
    }
  }
  if (has_quorum) {
    return {std::shared_ptr<const recovery_plan>{
        new const recovery_plan{std::move(present), static_cast<int>(others)}}};
  }

  std::string out = text("only ", ranks_in_words(present), " of the ", present.size() + others,
                         " ranks that may be alive asked to recover. That is no majority, and the "
                         "others may be going on as the job");
  if (!absent.empty()) out += text(". Missing: ", identify(ranks, absent));
  return {nullptr, share_fault(make_verdict(fault_kind::peer_lost, out, absent))};
}

/// The tag of the communicator that `plan` makes, as a child of the failed one.
inline std::uint64_t tag_of(const recovery_plan& plan) noexcept {
  std::uint64_t tag = 0x7265636f76657279;
  for (const int rank : plan.survivors) tag = mix(tag, static_cast<std::uint64_t>(rank));
  return tag;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
