#pragma once

/// \file
/// Turns the statements of a communicator's ranks into one verdict for all of them.

#include <ncclpp/detail/diagnosis/recovery_quorum.hpp>
#include <ncclpp/detail/diagnosis/sequence_checks.hpp>
#include <ncclpp/detail/diagnosis/wait_graph.hpp>

#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The referee of one communicator. Pure logic: it has no thread, socket or clock. Its owner feeds
/// it statements, keeps the `whereabouts` current, and calls `step` after each batch of news and at
/// least every 100 ms, or every few while it is `busy`.
class referee {
 public:
  /// How long a roll call waits for all answers, and for one more while they still come in.
  static constexpr milliseconds roll_patience{150};
  static constexpr milliseconds roll_extension{60};

  explicit referee(int size) : seats_{size}, told_(static_cast<std::size_t>(size)), lanes_{size} {}

  [[nodiscard]] const seating& seats() const noexcept { return seats_; }
  [[nodiscard]] const std::shared_ptr<const fault>& verdict() const noexcept { return verdict_; }
  [[nodiscard]] const std::shared_ptr<const recovery_plan>& plan() const noexcept { return plan_; }
  [[nodiscard]] bool busy() const noexcept { return busy_; }

  /// `who` must outlive the referee.
  void place(int rank, const whereabouts& who) noexcept { seats_[rank].who = &who; }

  /// Takes a statement from a rank that has been placed.
  void hear(int rank, statement said, clock::time_point now) {
    seat& from = seats_[rank];
    if (said.first) {
      told_[static_cast<std::size_t>(rank)] = {};
      if (from.spoke) lanes_.open_all_of(rank, [](comparison& each) { each.restart(); });
    }
    if (hearing_ && said.roll >= hearing_->roll && from.roll < hearing_->roll) {
      hearing_->ends = (std::max)(hearing_->ends, now + roll_extension);
    }
    from.spoke = true;
    from.roll = said.roll;
    for (excerpt& answer : said.answers) {
      comparison& asker = lanes_.open(answer.which);
      asker.hear(rank, std::move(answer));
    }
    record(rank, std::move(said), now);
  }

  /// Takes the last statement of a rank that left under another referee, unless it can still speak
  /// for itself.
  void inherit(int rank, statement will, clock::time_point now) {
    const seat& its = seats_[rank];
    if (!its.state.left && (!its.attends() || its.silent())) record(rank, std::move(will), now);
  }

  /// What a later referee must know of a rank that has left.
  [[nodiscard]] statement will_of(int rank) const {
    const seat& its = seats_[rank];
    statement will;
    will.state.left = true;
    will.state.checks = its.state.checks;
    will.state.hidden = its.state.hidden;
    will.state.bid = its.state.bid;
    will.doing.last = its.doing.last;
    will.doing.last_age = its.doing.last_age;
    will.verdict = verdict_;
    for (const auto& [which, tail] : its.tails) {
      const comparison* const used = lanes_.find(which);
      if (used == nullptr) continue;
      will.tips.push_back({which, used->tip_of(rank)});
      will.tails.push_back({which, 0, used->leads(rank) ? tail : std::vector<sample>{}});
    }
    return will;
  }

  /// Returns what the ranks must be told. While `settling`, it rules only where a rank is waiting
  /// for that: there may be another referee, or news on its way of a rank that left under one.
  directives step(clock::time_point now, bool settling = false) {
    directives out;
    busy_ = false;
    now_ = now;
    if (!verdict_ && (!settling || hearing_)) compare(out, now);
    if (!verdict_) judge(out, now, settling);
    if (!verdict_ && !seats_.any(&seat::lost)) answer_queries(out, now);
    if (verdict_ && !plan_ && !settling) consider_recovery(out, now);
    inform(out, settling);
    return out;
  }

 private:
  // What a rank has been told.
  struct told {
    bool verdict = false;
    bool release = false;
    bool farewell = false;
    bool plan = false;
    bool refusal = false;
    bool offer = false;
    bool unexplained = false;
    std::uint32_t roll = 0;
    std::uint64_t confirmed = 0;
    std::uint64_t query = 0;
  };

  // A roll call, on behalf of a complaint, a loss or queries.
  struct hearing {
    std::uint32_t roll;
    clock::time_point ends;
    int plaintiff = -1;
  };

  told& told_to(int rank) { return told_[static_cast<std::size_t>(rank)]; }

  void record(int rank, statement said, clock::time_point now) {
    seat& from = seats_[rank];
    if (!verdict_) verdict_ = std::move(said.verdict);
    if (!plan_) plan_ = std::move(said.plan);
    // A rank that has given up no longer says what it was waiting for.
    if (!from.state.complaint || said.doing.waiting) {
      from.doing = std::move(said.doing);
      from.stated = now;
    }
    for (const lane_tip& tip : said.tips) {
      lanes_.open(tip.which).move(rank, tip.at);
      if (!tip.which.is_pair()) from.collectives = tip.at.number;
    }
    for (excerpt& tail : said.tails) from.tails[tail.which] = std::move(tail.samples);
    if (said.state.left && !from.state.left) {
      lanes_.open_all_of(rank, [](comparison& each) { each.touch(); });
    }
    // Neither is ever taken back, but a will and the rank's own statements can arrive in any order.
    said.state.left = said.state.left || from.state.left;
    if (!said.state.failure) said.state.failure = from.state.failure;
    from.state = std::move(said.state);
    if (from.state.failure && first_failure_ < 0) first_failure_ = rank;
  }

  void compare(directives& out, clock::time_point now) {
    const bool hurry = first_failure_ >= 0 || (hearing_ && hearing_->plaintiff >= 0 &&
                                               now + roll_extension >= hearing_->ends);
    weigh(lanes_.step({seats_, out, now, hurry}));
  }

  void weigh(const std::vector<finding>& findings) {
    if (findings.empty()) return;
    const bool enforced = seats_.any([](const seat& s) { return s.state.checks; }) && !any_hidden();
    for (const finding& each : findings) {
      if (verdict_ || (difference_ && !enforced && each.sides.size() > 1)) continue;
      auto found = std::make_shared<const fault>(verdict_on(seats_, each));
      if (enforced || found->kind == fault_kind::peer_lost) {
        verdict_ = std::move(found);
      } else if (!difference_) {
        difference_ = std::move(found);
      }
    }
  }

  bool any_hidden() const {
    return seats_.any([](const seat& s) { return s.state.hidden; });
  }

  void rule(fault made) { verdict_ = std::make_shared<const fault>(std::move(made)); }

  void judge(directives& out, clock::time_point now, bool settling) {
    if (first_failure_ >= 0 && !is_complaint(*seats_[first_failure_].state.failure)) {
      return rule(failure_verdict(seats_, first_failure_, settling));
    }
    if (!hearing_ || hearing_->plaintiff < 0) {
      for (int rank = 0; rank < seats_.size(); ++rank) {
        if (grievance_of(rank) == nullptr) continue;
        hearing_ = hearing{++rolls_, now + roll_patience, rank};
        break;
      }
    }
    // A loss gets a roll call too: it shows where the others stand, and who else has died.
    const auto lost = seats_.where(&seat::lost);
    if (!lost.empty() && !settling && !hearing_) hearing_ = hearing{++rolls_, now + roll_patience};
    if (!hearing_ || (hearing_->plaintiff < 0 && (lost.empty() || settling))) return;
    call_roll(out);
    const bool over = now >= hearing_->ends;
    if (!over && !unanswered().empty()) return;
    if (!lost.empty()) {
      if (over || !settling) rule(crash_verdict(seats_, lost));
      return;
    }
    if (over || !lanes_.working()) close_hearing(out, now);
  }

  // Whether another rank may be the cause.
  static bool is_complaint(const fault& cause) noexcept {
    return cause.kind == fault_kind::timeout || cause.kind == fault_kind::transport;
  }

  const fault* grievance_of(int rank) {
    const stance& its = seats_[rank].state;
    if (its.complaint && !told_to(rank).unexplained) return its.complaint.get();
    return its.failure.get();
  }

  void call_roll(directives& out) {
    busy_ = true;
    for (int rank = 0; rank < seats_.size(); ++rank) {
      if (!seats_[rank].attends() || told_to(rank).roll >= hearing_->roll) continue;
      out[rank].roll = told_to(rank).roll = hearing_->roll;
    }
  }

  std::set<int> unanswered() const {
    const auto ranks = seats_.where([&](const seat& s) {
      return s.who != nullptr && s.takes_part() && s.roll < hearing_->roll;
    });
    return {ranks.begin(), ranks.end()};
  }

  holdup::evidence evidence(clock::time_point now) const {
    return {seats_, lanes_.unmatched(seats_), unanswered(), now, lanes_.queued(seats_)};
  }

  void close_hearing(directives& out, clock::time_point now) {
    weigh(lanes_.conclude(seats_));
    const int plaintiff = hearing_->plaintiff;
    const fault* const seen = grievance_of(plaintiff);
    const holdup::evidence known = evidence(now);
    hearing_.reset();
    if (verdict_ || seen == nullptr) return;
    if (seen->kind == fault_kind::timeout) {
      rule(holdup{known, plaintiff}.verdict(*seen, difference_.get()));
    } else if (seen->kind == fault_kind::transport || !known.unanswered.empty()) {
      rule(transport_verdict(seats_, plaintiff, *seen,
                             {known.unanswered.begin(), known.unanswered.end()},
                             difference_.get()));
    } else {
      out[plaintiff].unexplained = told_to(plaintiff).unexplained = true;
    }
  }

  void answer_queries(directives& out, clock::time_point now) {
    if (hearing_ && hearing_->plaintiff >= 0) return;
    std::vector<int> asking;
    for (int rank = 0; rank < seats_.size(); ++rank) {
      const seat& its = seats_[rank];
      if (its.attends() && !its.state.left && its.state.query > told_to(rank).query)
        asking.push_back(rank);
    }
    if (asking.empty()) return hearing_.reset();
    if (!hearing_) hearing_ = hearing{++rolls_, now + roll_patience};
    call_roll(out);
    if (now < hearing_->ends && !unanswered().empty()) return;

    const holdup::evidence known = evidence(now);
    hearing_.reset();
    for (const int rank : asking) {
      told_to(rank).query = seats_[rank].state.query;
      out[rank].view = {told_to(rank).query, introduce(seats_, holdup{known, rank}.awaited())};
    }
  }

  // Tells a rank that has left whether another on its host is still at work.
  outlook company_of(int rank) {
    const seat& own = seats_[rank];
    told_to(rank).query = own.state.query;
    return {own.state.query, "", !verdict_ && seats_.any([&](const seat& s) {
              return s.attends() && s.takes_part() && !s.silent() && s.who->host == own.who->host;
            })};
  }

  void consider_recovery(directives& out, clock::time_point now) {
    std::vector<int> bidders =
        seats_.where([](const seat& s) { return s.attends() && s.state.bid; });
    if (bidders.empty()) return bidding_since_.reset();
    if (!bidding_since_) bidding_since_ = now;
    recovery_decision decision = decide_recovery(seats_, verdict_->suspects, *bidding_since_, now);
    if (decision.plan) plan_ = std::make_shared<const recovery_plan>(std::move(*decision.plan));
    if (!decision.refusal) return;
    const auto refusal = std::make_shared<const fault>(std::move(*decision.refusal));
    for (const int rank : bidders) {
      if (!std::exchange(told_to(rank).refusal, true)) out[rank].refusal = refusal;
    }
  }

  void inform(directives& out, bool settling) {
    const bool release = verdict_ && !seats_.any([](const seat& s) {
      return s.who != nullptr && s.takes_part() && !s.silent() && !s.state.ready;
    });
    const comparison& collectives = lanes_.collectives();
    const bool comparable = !any_hidden() && !collectives.found();
    std::uint64_t wanted = 0;  // The collective for which a strict rank is waiting.
    for (int rank = 0; rank < seats_.size(); ++rank) {
      const stance& its = seats_[rank].state;
      if (!seats_[rank].attends()) continue;
      told& knows = told_to(rank);
      const auto news = [](bool is_so, bool& known) {
        return is_so && !std::exchange(known, true);
      };
      if (news(verdict_ != nullptr, knows.verdict)) out[rank].verdict = verdict_;
      if (news(release, knows.release)) out[rank].release = true;
      if (news(plan_ != nullptr, knows.plan)) out[rank].plan = plan_;
      if (news(!seats_[0].state.offer.empty(), knows.offer))
        out[rank].offer = seats_[0].state.offer;
      if (its.left && !knows.farewell && !settling && (verdict_ || lanes_.cleared(rank, true))) {
        out[rank].farewell = knows.farewell = true;
      }
      if (knows.farewell && its.query > knows.query) out[rank].view = company_of(rank);
      if (verdict_ || its.confirm <= knows.confirmed) continue;
      if (comparable && collectives.agreed() < its.confirm_up_to) {
        wanted = (std::max)(wanted, its.confirm_up_to);
      } else if (lanes_.cleared(rank, its.left)) {
        out[rank].confirmed = knows.confirmed = its.confirm;
      }
    }
    if (wanted != 0) prod(out, wanted);
  }

  // Ranks that are not strict report ten times a second, which is too seldom for one that is.
  void prod(directives& out, std::uint64_t wanted) {
    const bool due = now_ >= next_prod_;
    for (int rank = 0; rank < seats_.size(); ++rank) {
      const seat& its = seats_[rank];
      if (its.state.strict || !its.attends() || its.silent()) continue;
      if (lanes_.collectives().tip_of(rank).position >= wanted) continue;
      busy_ = true;
      if (due) out[rank].questions.emplace_back();
    }
    if (due) next_prod_ = now_ + milliseconds{2};
  }

  seating seats_;
  std::vector<told> told_;
  docket lanes_;
  std::optional<hearing> hearing_;
  std::uint32_t rolls_ = 0;
  int first_failure_ = -1;
  bool busy_ = false;
  clock::time_point now_;
  clock::time_point next_prod_;
  std::optional<clock::time_point> bidding_since_;
  std::shared_ptr<const fault> difference_;  // A mismatch that is only evidence.
  std::shared_ptr<const fault> verdict_;
  std::shared_ptr<const recovery_plan> plan_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
