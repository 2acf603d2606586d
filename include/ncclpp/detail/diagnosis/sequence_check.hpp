#pragma once

/// \file
/// Finds out whether the ranks agree on one sequence of calls, and where they first differ.

#include <ncclpp/detail/diagnosis/rank_state.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// A `sample` without its sequence and call, at a quarter of the size.
struct log_point {
  std::uint64_t position = 0;
  std::uint64_t number = 0;
  std::uint32_t hash = 0;
};

/// The first position at which the ranks of a sequence differ, and what each of them has there.
struct divergence {
  /// Ranks that made the same calls up to and including that position.
  struct side {
    std::vector<int> ranks = {};
    sample at = {};
  };

  sequence which = {};
  lean_vector<side> sides = {};  ///< The largest comes first.
  std::vector<int> closed = {};  ///< Ranks that left the communicator before that position.
  /// False if only checkpoints remain. The first difference then lies after `last_agreed`, and no
  /// later than the position of the sides.
  bool exact = true;
  log_point last_agreed = {};
  /// It is in a share, and each side is one end. An end whose share is empty has position 0. If
  /// not even the pair is known, the first side has the ranks that could not be asked.
  bool of_shares = false;
};

/// Compares the ranks of one sequence, in up to three rounds of requests:
///  - check: each rank's head is compared with the log of the *reference*, the rank furthest ahead;
///  - search: two ranks that differ send their hashes, which shows the first call that differs;
///  - vote: every rank says what it called at that position.
/// Ranks that agree cost one request however many they are, and none if their heads are level.
class sequence_check {
 public:
  /// How long a vote waits for ranks that have not reached the call yet, and could break a tie.
  static constexpr milliseconds vote_grace{400};

  NCCLPP_COLD sequence_check(sequence which, int size)
      : which_{which}, participants_(static_cast<std::size_t>(which.is_pair() ? 2 : size)) {
    found_.which = which;
    for (int rank = 0; !which.is_pair() && rank < size; ++rank) of(rank).rank = rank;
    if (which.is_pair()) participants_[0].rank = which.from;
    if (which.is_pair()) participants_[1].rank = which.to;
  }
  sequence_check(sequence_check&&) = default;  // A copy would point into the original.

  void move_head(int rank, const sample& head) {
    if (head.position < head_of(rank)) return;
    of(rank).head = head;
    stale_ = true;
  }

  void receive(int rank, log_excerpt& answer) {
    participant& from = of(rank);
    if (from.pending == 0 || from.pending != answer.serial) return;
    from.pending = 0;
    from.answer = std::move(answer.samples);
  }

  /// Keeps the last calls of a rank that is leaving. They serve as its answer once it is gone.
  void keep_tail(int rank, log_excerpt& tail) {
    of(rank).tail = std::move(tail.samples);
    of(rank).has_tail = true;
  }

  /// Adds what another analyzer would need to know about a rank that has left.
  NCCLPP_COLD void add_to_final_report(int rank, rank_report& report) const {
    const participant& one = of(rank);
    if (!one.has_tail) return;
    report.heads.push_back({which_, one.head.position, one.head.number, one.head.hash});
    report.tails.push_back({which_});
    if (one.head.position > agreed()) report.tails.back().samples = one.tail;
  }

  /// Abandons the round under way, because its requests may have been lost.
  void restart() {
    stale_ = true;
    if (phase_ == phase::found) return;
    phase_ = phase::idle;
    for (participant& each : participants_) each.pending = 0;
  }

  /// Asks for one more check, which begins after the round under way has ended.
  void recheck() noexcept { stale_ = recheck_wanted_ = true; }

  /// Goes as far as the answers so far allow, and adds its requests to the replies in `ranks`. An
  /// `urgent` step does without `vote_grace`.
  void step(rank_table& ranks, clock::time_point now, bool urgent) {
    for (bool moved = true; moved;) {
      const phase before = phase_;
      if (phase_ == phase::idle && (stale_ || (skipped_ && now >= retry_))) begin_check(ranks, now);
      if (phase_ == phase::check && all_answered(ranks)) end_check(ranks, now);
      if (phase_ == phase::search && all_answered(ranks)) end_search();
      if (phase_ == phase::vote) continue_vote(ranks, now, urgent);
      moved = phase_ != before || (phase_ == phase::idle && stale_);
    }
  }

  /// Ends a search or a vote with the answers that have arrived so far.
  void conclude(const rank_table& ranks) {
    if (phase_ == phase::search) end_search();
    if (phase_ == phase::vote) end_vote(ranks);
  }

  [[nodiscard]] sequence which() const noexcept { return which_; }
  /// Null until the ranks are known to differ.
  [[nodiscard]] const divergence* found() const noexcept {
    return phase_ == phase::found ? &found_ : nullptr;
  }
  /// Whether a round is under way or due.
  [[nodiscard]] bool working() const noexcept {
    return phase_ != phase::found && (phase_ != phase::idle || stale_);
  }
  /// Whether the ranks are known to differ, though perhaps not yet where.
  [[nodiscard]] bool disputed() const noexcept { return phase_ >= phase::search; }
  /// Whether the last check must be repeated, because a silent rank kept it from being complete.
  [[nodiscard]] bool incomplete() const noexcept { return phase_ != phase::found && skipped_; }
  /// The position up to which all ranks are known to agree.
  [[nodiscard]] std::uint64_t agreed() const noexcept { return agreed_.position; }
  [[nodiscard]] std::uint64_t head_of(int rank) const noexcept { return of(rank).head.position; }

  /// Whether all of a rank's calls have been compared with what is known of the other ranks. For a
  /// rank that has `left`, the check that `recheck` asked for must have ended too.
  [[nodiscard]] bool compared(int rank, bool left) const noexcept {
    // A dispute over a later call must not hold it up: its own next call may break the tie.
    if (phase_ == phase::found || (!left && agreed() >= head_of(rank))) return true;
    if (phase_ == phase::search || phase_ == phase::vote) return false;
    if (left && (recheck_wanted_ || rechecking_)) return false;
    return of(rank).compared == head_of(rank);
  }

  /// Whether every rank has been compared as far as this one has come.
  [[nodiscard]] bool matched(int rank) const noexcept {
    return phase_ == phase::found || compared_by_all_ >= head_of(rank) || !which_.needs_match(rank);
  }

 private:
  enum class phase : std::uint8_t { idle, check, search, vote, found };

  struct participant {
    int rank = 0;
    std::uint32_t pending = 0;  // The serial number of its unanswered request, or 0.
    sample head;
    log_point checked;           // Its head when the check began.
    std::uint64_t compared = 0;  // Its position in the last complete check.
    std::optional<sample> vote;  // What it has at the disputed position.
    lean_vector<sample> answer;
    lean_vector<sample> tail;
    bool has_tail = false;
    bool asked_to_vote = false;

    const sample* find(std::uint64_t position) const noexcept {
      const sample* const last = answer.data() + answer.size();
      const sample* const at = std::partition_point(
          answer.data(), last, [&](const sample& each) { return each.position < position; });
      return at != last && at->position == position ? at : nullptr;
    }
  };

  std::size_t index_of(int rank) const noexcept {
    return static_cast<std::size_t>(which_.is_pair() ? int{rank == which_.to} : rank);
  }
  participant& of(int rank) noexcept { return participants_[index_of(rank)]; }
  const participant& of(int rank) const noexcept { return participants_[index_of(rank)]; }

  NCCLPP_COLD void ask(rank_table& ranks, participant& whom, lean_vector<log_request::range> ranges,
                       bool with_calls) {
    whom.answer.clear();
    whom.pending = serial_ = serial_ % 0xffffffff + 1;
    if (!ranks[whom.rank].connected()) return;
    analyzer_reply& reply = ranks[whom.rank].next_reply();
    reply.requests.push_back({which_, serial_, std::move(ranges), with_calls});
  }

  // Whether no more answers can be expected. A rank that cannot answer is answered for by its tail.
  bool all_answered(const rank_table& ranks) {
    bool all = true;
    for (participant& each : participants_) {
      if (each.pending != 0 && !ranks[each.rank].responsive()) {
        each.pending = 0;
        each.answer = each.tail;
      }
      all = all && each.pending == 0;
    }
    return all;
  }

  void begin_check(rank_table& ranks, clock::time_point now) {
    stale_ = false;
    rechecking_ = std::exchange(recheck_wanted_, false);
    phase_ = phase::check;
    reference_ = nullptr;
    index_map first_at;  // From a position to the first participant whose head is there.
    for (participant& each : participants_) {
      each.checked = {each.head.position, each.head.number, each.head.hash};
      const auto first = first_at.emplace(each.head.position, index_of(each.rank)).first;
      participant& level = participants_[first->second];
      if (level.head.hash != each.head.hash) {
        return begin_search(ranks, now, level, level.head, each, each.head);
      }
      if (reference_ == nullptr || is_better_reference(ranks, each)) reference_ = &each;
    }
    lean_vector<log_request::range> behind;
    for (const auto& [position, index] : first_at) {
      if (position == 0 || position >= reference_->head.position) continue;
      behind.push_back({position, position});
    }
    if (!behind.empty()) ask(ranks, *reference_, std::move(behind), false);
  }

  // The log of a silent rank cannot be read, unless the rank has left and so has sent its tail.
  static bool is_readable(const rank_state& one) noexcept {
    return one.reported.left || !one.silent();
  }

  bool is_better_reference(const rank_table& ranks, const participant& one) const noexcept {
    const rank_state& candidate = ranks[one.rank];
    const rank_state& best = ranks[reference_->rank];
    if (is_readable(candidate) != is_readable(best)) return is_readable(candidate);
    const std::uint64_t to_beat = reference_->head.position;
    if (one.head.position != to_beat) return one.head.position > to_beat;
    return candidate.responsive() && !best.responsive();
  }

  void end_check(rank_table& ranks, clock::time_point now) {
    const log_point& top = reference_->checked;
    const log_point* lowest = &top;
    bool complete = true;
    skipped_ = !is_readable(ranks[reference_->rank]);
    for (participant& each : participants_) {
      const log_point& own = each.checked;
      if (own.position < lowest->position) lowest = &own;
      skipped_ = skipped_ || own.position > top.position;
      if (own.position == 0 || own.position >= top.position) continue;
      const sample* const theirs = reference_->find(own.position);
      if (theirs == nullptr) {
        complete = false;  // This rank is compared once it comes within the reference's ring.
      } else if (theirs->hash != own.hash) {
        const sample ours{which_, own.position, own.number, own.hash};
        return begin_search(ranks, now, *reference_, *theirs, each, ours);
      }
    }
    phase_ = phase::idle;
    rechecking_ = false;
    retry_ = now + milliseconds{100};
    if (!skipped_) {
      for (participant& each : participants_) each.compared = each.checked.position;
      compared_by_all_ = lowest->position;
      if (complete) agreed_ = *lowest;
    }
    check_closed_ranks(ranks, now);
  }

  // Starts a vote if any rank has made a call beyond the last one of a rank that has closed.
  void check_closed_ranks(const rank_table& ranks, clock::time_point now) {
    std::uint64_t end = (std::numeric_limits<std::uint64_t>::max)();
    std::uint64_t furthest = 0;
    for (participant& each : participants_) {
      if (has_closed(ranks[each.rank])) end = (std::min)(end, each.head.position);
      if (which_.needs_match(each.rank)) furthest = (std::max)(furthest, each.checked.position);
    }
    if (furthest <= end) return;
    for (participant& each : participants_) each.vote.reset();
    found_.exact = true;
    vote_deadline_ = now;
    begin_vote(end + 1);
  }

  static bool has_closed(const rank_state& one) noexcept {
    return one.reported.left && !one.log_incomplete();
  }

  // The two samples are at the same position, and have different hashes.
  NCCLPP_COLD void begin_search(rank_table& ranks, clock::time_point now, participant& a,
                                const sample& of_a, participant& b, const sample& of_b) {
    if (phase_ != phase::vote) vote_deadline_ = now + vote_grace;
    phase_ = phase::search;
    disputed_ = of_a.position;
    for (participant& each : participants_) {
      each.vote.reset();
      each.pending = 0;
    }
    a.vote = of_a;
    b.vote = of_b;
    differing_[0] = &a;
    differing_[1] = &b;
    for (participant* each : differing_) ask(ranks, *each, {{agreed() + 1, disputed_}}, false);
  }

  NCCLPP_COLD void end_search() {
    log_point same = agreed_;
    for (const sample& ours : differing_[0]->answer) {
      const sample* const theirs = differing_[1]->find(ours.position);
      if (theirs == nullptr || ours.position <= same.position) continue;
      if (ours.position >= disputed_) break;
      if (theirs->hash == ours.hash) {
        same = {ours.position, ours.number, ours.hash};
      } else {
        disputed_ = ours.position;
        differing_[0]->vote = ours;
        differing_[1]->vote = *theirs;
      }
    }
    found_.exact = same.position + 1 >= disputed_;
    found_.last_agreed = same;
    begin_vote(disputed_);
  }

  NCCLPP_COLD void begin_vote(std::uint64_t position) {
    phase_ = phase::vote;
    disputed_ = position;
    for (participant& each : participants_) {
      each.asked_to_vote = false;
      each.answer.clear();
    }
  }

  NCCLPP_COLD void continue_vote(rank_table& ranks, clock::time_point now, bool urgent) {
    bool more_may_come = false;
    for (participant& each : participants_) {
      if (each.head.position < disputed_) {
        more_may_come = more_may_come || (ranks[each.rank].active() && !ranks[each.rank].silent());
      } else if (!std::exchange(each.asked_to_vote, true)) {
        ask(ranks, each, {{disputed_ - 1, disputed_}}, true);
      }
    }
    if (!all_answered(ranks)) return;
    // A third rank may have diverged even earlier, which shows at the position before.
    participant* first = nullptr;
    for (participant& each : participants_) {
      const sample* const before = found_.exact ? each.find(disputed_ - 1) : nullptr;
      if (before == nullptr) continue;
      if (first == nullptr) first = &each;
      const sample& other = *first->find(disputed_ - 1);
      if (other.hash != before->hash) return begin_search(ranks, now, *first, other, each, *before);
    }
    if (!more_may_come || urgent || now >= vote_deadline_) end_vote(ranks);
  }

  NCCLPP_COLD void end_vote(const rank_table& ranks) {
    lean_vector<divergence::side> sides;
    std::vector<int> closed;
    index_map side_of;  // From a hash to its place in `sides`.
    for (participant& each : participants_) {
      if (const sample* const answer = each.find(disputed_)) each.vote = *answer;
      if (!each.vote && each.head.position == disputed_) each.vote = each.head;
      if (each.vote) {
        const auto [place, is_new] = side_of.emplace(each.vote->hash, sides.size());
        if (is_new) sides.push_back({});
        divergence::side& side = sides[place->second];
        side.ranks.push_back(each.rank);
        if (!side.at.call) side.at = *each.vote;
      } else if (each.head.position < disputed_ && has_closed(ranks[each.rank])) {
        closed.push_back(each.rank);
      }
    }
    if (sides.empty()) {  // No rank still has the call that a closed rank did not make.
      sides.push_back({{}, {which_, disputed_}});
      for (participant& each : participants_) {
        if (each.head.position >= disputed_) sides[0].ranks.push_back(each.rank);
      }
    }
    if (sides.size() == 1 && closed.empty()) {  // The answers contradict the heads.
      phase_ = phase::idle;
      rechecking_ = false;
      return;
    }
    index_map order;  // Sorts the sides by descending size, and otherwise keeps their order.
    for (std::size_t i = 0; i < sides.size(); ++i) {
      order[(participants_.size() - sides[i].ranks.size()) * sides.size() + i] = i;
    }
    for (const auto& [key, index] : order) found_.sides.push_back(std::move(sides[index]));
    found_.closed = std::move(closed);
    phase_ = phase::found;
  }

  sequence which_;
  lean_vector<participant> participants_;
  phase phase_ = phase::idle;
  bool stale_ = false;  // There is news that no check has seen.
  bool recheck_wanted_ = false;
  bool rechecking_ = false;
  bool skipped_ = false;  // The last check could not read the log of the rank furthest ahead.
  clock::time_point retry_;
  std::uint32_t serial_ = 0;
  log_point agreed_;
  std::uint64_t compared_by_all_ = 0;  // The lowest `participant::compared`.
  participant* reference_ = nullptr;
  participant* differing_[2] = {};  // The two ranks of a search.
  std::uint64_t disputed_ = 0;      // The earliest position at which ranks are known to differ.
  clock::time_point vote_deadline_;
  divergence found_;  // Complete only in phase::found.
};

}  // namespace detail
NCCLPP_END_NAMESPACE
