#pragma once

/// \file
/// Finds out whether the ranks agree on a lane, and where they first do not.

#include <ncclpp/detail/diagnosis/rank_state.hpp>

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Where the ranks of a lane part ways.
struct finding {
  /// Ranks that made the same calls so far.
  struct side {
    std::vector<int> ranks;
    sample at;
  };

  lane which;
  std::vector<side> sides = {};  ///< The largest first.
  std::vector<int> closed = {};  ///< Ranks that left before they came this far.
  /// Set if the first difference has left the rings: it lies after this and no later than `sides`.
  std::optional<sample> after = {};
};

/// Works in up to three rounds of questions:
///  - check: every rank's tip is held against the history of the rank that is furthest ahead;
///  - search: two ranks that differ give their hashes, which shows the first call that differs;
///  - vote: every rank says what it called there.
/// Agreeing ranks cost one question however many they are, and none if they are level.
class comparison {
 public:
  /// How long a vote waits for ranks that have not reached the call, and could break a tie.
  static constexpr milliseconds grace{400};

  /// What a step works with.
  struct context {
    const seating& seats;
    directives& out;
    clock::time_point now;
    bool hurry = false;  ///< Do without the grace.
  };

  comparison(lane which, int size) : which_{which} {
    for (int rank = 0; !which.is_pair() && rank < size; ++rank) parties_.push_back({rank});
    if (which.is_pair()) parties_ = {{which.from}, {which.to}};
  }

  void move(int rank, const sample& tip) {
    if (tip.position < party_of(rank).tip.position) return;
    party_of(rank).tip = tip;
    stale_ = true;
  }

  void hear(int rank, excerpt answer) {
    party& from = party_of(rank);
    if (from.asked == 0 || from.asked != answer.serial) return;
    from.asked = 0;
    from.samples = std::move(answer.samples);
  }

  /// Starts over, because questions may have been lost.
  void restart() {
    stale_ = true;
    if (phase_ == phase::found) return;
    phase_ = phase::idle;
    for (party& each : parties_) each.asked = 0;
  }

  /// Looks at the lane again, as soon as the round under way has ended.
  void touch() noexcept { stale_ = touched_ = true; }

  /// Goes as far as the answers so far allow.
  void step(const context& at) {
    for (bool moved = true; moved;) {
      const phase before = phase_;
      if (phase_ == phase::idle && (stale_ || (skipped_ && at.now >= retry_))) begin_check(at);
      if (phase_ == phase::check && gathered(at)) end_check(at);
      if (phase_ == phase::search && gathered(at)) end_search();
      if (phase_ == phase::vote) continue_vote(at);
      moved = phase_ != before || (phase_ == phase::idle && stale_);
    }
  }

  /// Makes do with what is known of a difference.
  void conclude(const seating& seats) {
    if (phase_ == phase::search) end_search();
    if (phase_ == phase::vote) end_vote(seats);
  }

  [[nodiscard]] const std::optional<finding>& found() const noexcept { return found_; }
  /// Whether a round is under way or due.
  [[nodiscard]] bool working() const noexcept {
    return phase_ != phase::found && (phase_ != phase::idle || stale_);
  }
  /// Whether a whole check has run since the last `touch`.
  [[nodiscard]] bool looked_since_touch() const noexcept {
    return phase_ == phase::found || (!touched_ && !checking_touch_);
  }
  /// Whether a silent rank kept the last check from being complete.
  [[nodiscard]] bool incomplete() const noexcept { return phase_ != phase::found && skipped_; }
  /// How far all ranks are known to agree.
  [[nodiscard]] std::uint64_t agreed() const noexcept { return agreed_.position; }
  [[nodiscard]] const sample& tip_of(int rank) const { return parties_[index_of(rank)].tip; }

  /// Whether the rank's calls have been held against all that was known of the others'.
  [[nodiscard]] bool cleared(int rank) const {
    const party& one = parties_[index_of(rank)];
    return phase_ == phase::found || (phase_ <= phase::check && one.cleared == one.tip.position);
  }

  /// Whether another rank has yet to come as far as this one.
  [[nodiscard]] bool leads(int rank) const { return tip_of(rank).position > agreed_.position; }

 private:
  enum class phase : std::uint8_t { idle, check, search, vote, found };

  struct party {
    int rank = 0;
    sample tip = {};
    sample checking = {};  // The tip when the check began.
    std::uint64_t cleared = 0;
    std::uint32_t asked = 0;  // The serial number of a question that it has not answered.
    bool polled = false;
    std::vector<sample> samples = {};
    std::optional<sample> vote = {};

    [[nodiscard]] const sample* find(std::uint64_t position) const {
      const auto at = std::partition_point(samples.begin(), samples.end(),
                                           [&](const sample& s) { return s.position < position; });
      return at != samples.end() && at->position == position ? &*at : nullptr;
    }
  };

  std::size_t index_of(int rank) const noexcept {
    return static_cast<std::size_t>(which_.is_pair() ? int{rank == which_.to} : rank);
  }
  party& party_of(int rank) noexcept { return parties_[index_of(rank)]; }

  void ask(const context& at, party& whom, std::vector<question::range> ranges, bool with_calls) {
    whom.samples.clear();
    whom.asked = serial_ = serial_ % 0xffffffff + 1;
    if (!at.seats[whom.rank].attends()) return;
    at.out[whom.rank].questions.push_back({which_, serial_, std::move(ranges), with_calls});
  }

  // Whether no answer is worth waiting for. What a rank left behind answers for it.
  bool gathered(const context& at) {
    bool all = true;
    for (party& each : parties_) {
      if (each.asked == 0) continue;
      const seat& from = at.seats[each.rank];
      if (from.attends() && !from.silent()) {
        all = false;
        continue;
      }
      each.asked = 0;
      if (const auto tail = from.tails.find(which_); tail != from.tails.end()) {
        each.samples = tail->second;
      }
    }
    return all;
  }

  void begin_check(const context& at) {
    stale_ = false;
    checking_touch_ = std::exchange(touched_, false);
    phase_ = phase::check;
    leader_ = nullptr;
    std::map<std::uint64_t, party*> levels;
    for (party& each : parties_) {
      each.checking = each.tip;
      party& level = *levels.emplace(each.tip.position, &each).first->second;
      if (level.tip.hash != each.tip.hash)
        return begin_search(at, level, level.tip, each, each.tip);
      if (leader_ == nullptr || fitness(at, each) > fitness(at, *leader_)) leader_ = &each;
    }
    std::vector<question::range> behind;
    for (const auto& level : levels) {
      const std::uint64_t position = level.first;
      if (position > 0 && position < leader_->tip.position) behind.push_back({position, position});
    }
    if (!behind.empty()) ask(at, *leader_, std::move(behind), false);
  }

  static std::tuple<bool, std::uint64_t, bool> fitness(const context& at, const party& one) {
    const seat& its = at.seats[one.rank];
    return {its.state.left || !its.silent(), one.tip.position, its.attends() && !its.silent()};
  }

  void end_check(const context& at) {
    const sample top = leader_->checking;
    const seat& leading = at.seats[leader_->rank];
    const bool unanswered = leading.silent() && !leading.state.left;
    const sample* lowest = &top;
    bool complete = true;
    skipped_ = unanswered;
    for (party& each : parties_) {
      const sample& own = each.checking;
      if (own.position < lowest->position) lowest = &own;
      skipped_ = skipped_ || own.position > top.position;
      if (own.position == 0 || own.position >= top.position) continue;
      const sample* theirs = leader_->find(own.position);
      if (theirs == nullptr) {
        complete = false;  // Too far behind. It is compared once it is within the leader's ring.
      } else if (theirs->hash != own.hash) {
        return begin_search(at, *leader_, *theirs, each, own);
      }
    }
    phase_ = phase::idle;
    checking_touch_ = false;
    retry_ = at.now + milliseconds{100};
    if (!skipped_) {
      for (party& each : parties_) each.cleared = each.checking.position;
      if (complete) agreed_ = *lowest;
    }
    look_beyond_leavers(at);
  }

  void look_beyond_leavers(const context& at) {
    std::uint64_t end = (std::numeric_limits<std::uint64_t>::max)();
    std::uint64_t furthest = 0;
    for (const party& each : parties_) {
      if (has_closed(at.seats[each.rank])) end = (std::min)(end, each.tip.position);
      furthest = (std::max)(furthest, each.checking.position);
    }
    if (furthest <= end) return;
    for (party& each : parties_) each.vote.reset();
    after_.reset();
    vote_ends_ = at.now;
    begin_vote(end + 1);
  }

  static bool has_closed(const seat& one) noexcept { return one.state.left && !one.state.hidden; }

  // The two ranks differ at the position of the two samples.
  void begin_search(const context& at, party& a, sample of_a, party& b, sample of_b) {
    if (phase_ != phase::vote) vote_ends_ = at.now + grace;
    phase_ = phase::search;
    disputed_ = of_a.position;
    for (party& each : parties_) {
      each.vote.reset();
      each.asked = 0;
    }
    a.vote = std::move(of_a);
    b.vote = std::move(of_b);
    rivals_[0] = &a;
    rivals_[1] = &b;
    for (party* each : rivals_) ask(at, *each, {{agreed_.position + 1, disputed_}}, false);
  }

  void end_search() {
    sample same = agreed_;
    for (const sample& ours : rivals_[0]->samples) {
      const sample* theirs = rivals_[1]->find(ours.position);
      if (theirs == nullptr || ours.position <= same.position) continue;
      if (ours.position >= disputed_) break;
      if (theirs->hash == ours.hash) {
        same = ours;
      } else {
        disputed_ = ours.position;
        rivals_[0]->vote = ours;
        rivals_[1]->vote = *theirs;
      }
    }
    after_ = same.position + 1 < disputed_ ? std::optional{same} : std::nullopt;
    begin_vote(disputed_);
  }

  void begin_vote(std::uint64_t position) {
    phase_ = phase::vote;
    disputed_ = position;
    for (party& each : parties_) {
      each.polled = false;
      each.samples.clear();
    }
  }

  void continue_vote(const context& at) {
    bool awaited = false;
    for (party& each : parties_) {
      if (each.tip.position < disputed_) {
        awaited = awaited || (at.seats[each.rank].takes_part() && !at.seats[each.rank].silent());
      } else if (!std::exchange(each.polled, true)) {
        ask(at, each, {{disputed_ - 1, disputed_}}, true);
      }
    }
    if (!gathered(at)) return;
    // A third rank may have gone its own way earlier still.
    party* first = nullptr;
    for (party& each : parties_) {
      const sample* before = after_ ? nullptr : each.find(disputed_ - 1);
      if (before == nullptr) continue;
      if (first == nullptr) first = &each;
      const sample& other = *first->find(disputed_ - 1);
      if (other.hash != before->hash) return begin_search(at, *first, other, each, *before);
    }
    if (!awaited || at.hurry || at.now >= vote_ends_) end_vote(at.seats);
  }

  void end_vote(const seating& seats) {
    finding result{which_};
    result.after = after_;
    std::map<std::uint32_t, std::size_t> side_of;
    for (party& each : parties_) {
      if (const sample* said = each.find(disputed_)) each.vote = *said;
      if (!each.vote && each.tip.position == disputed_) each.vote = each.tip;
      if (each.vote) {
        const auto [slot, is_new] = side_of.emplace(each.vote->hash, result.sides.size());
        if (is_new) result.sides.emplace_back();
        finding::side& side = result.sides[slot->second];
        side.ranks.push_back(each.rank);
        if (!side.at.call) side.at = *each.vote;
      } else if (each.tip.position < disputed_ && has_closed(seats[each.rank])) {
        result.closed.push_back(each.rank);
      }
    }
    if (result.sides.empty()) {  // Nobody remembers the call that a leaver did not make.
      result.sides.push_back({{}, {disputed_}});
      for (const party& each : parties_) {
        if (each.tip.position >= disputed_) result.sides.front().ranks.push_back(each.rank);
      }
    }
    if (result.sides.size() == 1 && result.closed.empty()) {  // The answers contradict the tips.
      phase_ = phase::idle;
      checking_touch_ = false;
      return;
    }
    std::stable_sort(result.sides.begin(), result.sides.end(),
                     [](const auto& a, const auto& b) { return a.ranks.size() > b.ranks.size(); });
    found_ = std::move(result);
    phase_ = phase::found;
  }

  lane which_;
  std::vector<party> parties_;
  phase phase_ = phase::idle;
  bool stale_ = false;
  bool touched_ = false;
  bool checking_touch_ = false;
  bool skipped_ = false;
  clock::time_point retry_;
  std::uint32_t serial_ = 0;
  sample agreed_;
  party* leader_ = nullptr;
  party* rivals_[2] = {};
  std::uint64_t disputed_ = 0;
  std::optional<sample> after_;
  clock::time_point vote_ends_;
  std::optional<finding> found_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
