#pragma once

/// \file
/// Turns the reports of a communicator's ranks into one verdict for all of them.

#include <ncclpp/detail/diagnosis/recovery_quorum.hpp>
#include <ncclpp/detail/diagnosis/wait_graph.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The analyzer of one communicator. It has no thread, socket or clock. Its owner passes it the
/// reports, keeps each `rank_process` up to date, calls `step`, and delivers the replies. A step is
/// due after each batch of reports and at least every 100 ms, or every few ms while it is `busy`.
class failure_analyzer {
 public:
  /// How long a survey waits for all answers, and how much longer after each one that arrives.
  static constexpr milliseconds survey_timeout{150};
  static constexpr milliseconds survey_extension{60};

  NCCLPP_COLD explicit failure_analyzer(int size) : ranks_{size}, checks_{size} {}

  [[nodiscard]] const rank_table& ranks() const noexcept { return ranks_; }
  [[nodiscard]] const std::shared_ptr<const fault>& verdict() const noexcept { return verdict_; }
  [[nodiscard]] const std::shared_ptr<const recovery_plan>& plan() const noexcept { return plan_; }
  [[nodiscard]] bool busy() const noexcept { return busy_; }

  /// `process` must outlive the analyzer.
  void set_process(int rank, const rank_process& process) { ranks_[rank].process = &process; }

  /// Takes a report from a rank whose process has been set.
  void receive(int rank, rank_report&& report, clock::time_point now) {
    rank_state& from = ranks_[rank];
    if (report.first) {
      from.sent = {};
      if (from.has_reported) checks_.for_each_of(rank, &sequence_check::restart);
    }
    if (surveying_ && report.survey >= survey_ && from.survey < survey_) {
      survey_deadline_ = (std::max)(survey_deadline_, now + survey_extension);
    }
    from.has_reported = true;
    from.survey = report.survey;
    for (log_excerpt& answer : report.answers) checks_.open(answer.which).receive(rank, answer);
    record(rank, report, now);
  }

  /// What a later analyzer must know about a rank that has left, and that it can no longer ask.
  [[nodiscard]] NCCLPP_COLD rank_report final_report(int rank) const {
    const rank_state& state = ranks_[rank];
    rank_report report;
    report.state.left = true;
    report.state.checks = state.reported.checks;
    report.state.log_incomplete = state.reported.log_incomplete;
    report.state.recovery = state.reported.recovery;
    report.activity.last = state.activity.last;
    report.activity.last_age = state.activity.last_age;
    report.verdict = verdict_;
    checks_.add_to_final_report(rank, report);
    return report;
  }

  /// Takes another analyzer's `final_report`, unless the rank can still report for itself.
  void restore(int rank, rank_report&& report, clock::time_point now) {
    if (!ranks_[rank].reported.left && !ranks_[rank].responsive()) record(rank, report, now);
  }

  /// Decides what it can, and prepares the replies. An analyzer is `catching_up` while another may
  /// be running, or a final report may be on its way. It then decides only what a rank waits for.
  void step(clock::time_point now, bool catching_up = false) {
    busy_ = false;
    if (!verdict_ && (!catching_up || surveying_)) {
      const bool survey_is_ending = requester_ >= 0 && now + survey_extension >= survey_deadline_;
      evaluate(checks_.step(ranks_, now, first_failure_ >= 0 || survey_is_ending));
    }
    if (!verdict_) diagnose(now, catching_up);
    if (!verdict_ && !ranks_.any(&rank_state::lost)) answer_queries(now);
    if (verdict_ && !plan_ && !catching_up) consider_recovery(now);
    send_decisions(now, catching_up);
  }

  /// Removes and returns the reply for a rank whose `rank_state::has_reply` is set.
  analyzer_reply take_reply(int rank) noexcept {
    ranks_[rank].has_reply = false;
    return std::exchange(ranks_[rank].reply, {});
  }

 private:
  void record(int rank, rank_report& report, clock::time_point now) {
    rank_state& from = ranks_[rank];
    if (!verdict_) verdict_ = report.verdict;
    if (!plan_) plan_ = report.plan;
    // A rank that has timed out stops reporting the call that it waited for, so keep that call.
    if (!from.reported.observed || report.activity.waiting) {
      from.activity = std::move(report.activity);
      from.activity_time = now;
    }
    for (const sample& head : report.heads) {
      checks_.open(head.which).move_head(rank, head);
      if (!head.which.is_pair()) from.collectives = head.number;
    }
    for (log_excerpt& tail : report.tails) checks_.open(tail.which).keep_tail(rank, tail);
    const bool has_just_left = report.state.left && !from.reported.left;
    if (has_just_left) checks_.for_each_of(rank, &sequence_check::recheck);
    // Leaving and failing are permanent, but a final report can overtake the rank's own reports.
    report.state.left = report.state.left || from.reported.left;
    if (!report.state.failure) report.state.failure = from.reported.failure;
    from.reported = std::move(report.state);
    if (from.reported.failure && first_failure_ < 0) first_failure_ = rank;
  }

  // A divergence is the verdict if checks are on or a peer is lost. Otherwise it is only evidence.
  void evaluate(const std::vector<int>& diverged) {
    if (diverged.empty()) return;
    const bool enforced =
        ranks_.any(&rank_state::checks) && !ranks_.any(&rank_state::log_incomplete);
    for (const int index : diverged) {
      const divergence& found = checks_.found(index);
      const bool calls_differ = found.sides.size() > 1;
      if (verdict_ || (mismatch_ && !enforced && calls_differ)) continue;
      const std::shared_ptr<const fault> made = share_fault(
          calls_differ ? mismatch_verdict(ranks_, found) : departure_verdict(ranks_, found));
      if (enforced || made->kind == fault_kind::peer_lost) {
        verdict_ = made;
      } else if (!mismatch_) {
        mismatch_ = made;
      }
    }
  }

  NCCLPP_COLD void decide(fault verdict) { verdict_ = share_fault(std::move(verdict)); }

  // Looks for a verdict on a rank's own failure, a lost process, a timeout or an NCCL error.
  void diagnose(clock::time_point now, bool catching_up) {
    if (first_failure_ >= 0) {
      const fault_kind kind = ranks_[first_failure_].reported.failure->kind;
      const bool peer_may_be_cause = kind == fault_kind::timeout || kind == fault_kind::transport;
      if (!peer_may_be_cause) return decide(failure_verdict(ranks_, first_failure_, catching_up));
    }
    for (int rank = 0; requester_ < 0 && rank < ranks_.size(); ++rank) {
      if (fault_to_explain(rank) != nullptr) begin_survey(now, rank);
    }
    // A lost process gets a survey too, which shows what the others wait in and who else has died.
    const bool any_lost = ranks_.any(&rank_state::lost);
    if (requester_ < 0 && (!any_lost || catching_up)) return;
    if (!surveying_) begin_survey(now, -1);
    if (!continue_survey(now)) return;
    const bool expired = now >= survey_deadline_;
    if (any_lost) {
      if (expired || !catching_up) decide(crash_verdict(ranks_, ranks_.where(&rank_state::lost)));
    } else if (expired || !checks_.working()) {
      finish_survey(now);
    }
  }

  const fault* fault_to_explain(int rank) const noexcept {
    const rank_state& state = ranks_[rank];
    if (state.reported.observed && !state.sent.unexplained) return state.reported.observed.get();
    return state.reported.failure.get();
  }

  void begin_survey(clock::time_point now, int requester) {
    surveying_ = true;
    ++survey_;
    survey_deadline_ = now + survey_timeout;
    requester_ = requester;
  }

  // Asks the ranks that have not been asked. Returns whether all have answered or the time is up.
  NCCLPP_COLD bool continue_survey(clock::time_point now) {
    busy_ = true;
    bool complete = true;
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      rank_state& state = ranks_[rank];
      complete = complete && !state.missed(survey_);
      if (!state.connected() || state.sent.survey >= survey_) continue;
      state.next_reply().survey = state.sent.survey = survey_;
    }
    return complete || now >= survey_deadline_;
  }

  // Ends the survey that was held to explain a rank's fault.
  NCCLPP_COLD void finish_survey(clock::time_point now) {
    evaluate(checks_.conclude(ranks_));
    const int rank = requester_;
    surveying_ = false;
    requester_ = -1;
    const fault* const seen = fault_to_explain(rank);
    if (verdict_ || seen == nullptr) return;
    if (seen->kind == fault_kind::timeout) {
      const wait_graph graph{ranks_, checks_, rank, survey_, now};
      return decide(graph.verdict(*seen, mismatch_.get()));
    }
    std::vector<int> unanswered;
    for (int other = 0; other < ranks_.size(); ++other) {
      if (ranks_[other].missed(survey_)) unanswered.push_back(other);
    }
    if (seen->kind == fault_kind::transport || !unanswered.empty()) {
      return decide(transport_verdict(ranks_, rank, *seen, unanswered, mismatch_.get()));
    }
    ranks_[rank].next_reply().unexplained = ranks_[rank].sent.unexplained = true;
  }

  // Tells the ranks that have asked whom they are waiting for.
  void answer_queries(clock::time_point now) {
    if (requester_ >= 0) return;
    const auto is_asking = [](const rank_state& state) {
      return state.connected() && !state.reported.left && state.reported.query > state.sent.query;
    };
    int rank = 0;
    while (rank < ranks_.size() && !is_asking(ranks_[rank])) ++rank;
    if (rank < ranks_.size()) {
      if (!surveying_) begin_survey(now, -1);
      if (!continue_survey(now)) return;
    }
    surveying_ = false;
    for (; rank < ranks_.size(); ++rank) {
      if (!is_asking(ranks_[rank])) continue;
      const wait_graph graph{ranks_, checks_, rank, survey_, now};
      answer_query(ranks_[rank]).waiting_for = identify(ranks_, graph.awaited());
    }
  }

  static query_result& answer_query(rank_state& state) noexcept {
    query_result& result = state.next_reply().result;
    result.query = state.sent.query = state.reported.query;
    return result;
  }

  bool any_busy_on(const std::string& host) const {
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      const rank_state& state = ranks_[rank];
      if (state.responsive() && state.active() && state.process->host == host) return true;
    }
    return false;
  }

  NCCLPP_COLD void consider_recovery(clock::time_point now) {
    std::vector<int> asking;
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      if (ranks_[rank].connected() && ranks_[rank].reported.recovery) asking.push_back(rank);
    }
    if (!recovering_) recovery_began_ = now;
    recovering_ = !asking.empty();
    if (!recovering_) return;
    const recovery_decision made =
        decide_recovery(ranks_, verdict_->suspects, recovery_began_, now);
    plan_ = made.plan;
    for (const int rank : asking) {
      rank_state& state = ranks_[rank];
      if (made.refusal && first_time(state.sent.refusal)) state.next_reply().refusal = made.refusal;
    }
  }

  static bool first_time(bool& sent) noexcept { return !std::exchange(sent, true); }

  void send_decisions(clock::time_point now, bool catching_up) {
    bool may_abort = static_cast<bool>(verdict_);
    for (int rank = 0; may_abort && rank < ranks_.size(); ++rank) {
      const rank_state& state = ranks_[rank];
      const bool reachable = state.process != nullptr && state.active() && !state.silent();
      may_abort = !reachable || state.reported.ready_to_abort;
    }
    const sequence_check& collectives = checks_.collectives();
    const bool comparable = !ranks_.any(&rank_state::log_incomplete) && !collectives.found();
    const std::string& nccl_id = ranks_[0].reported.nccl_id;
    std::uint64_t awaited = 0;  // The furthest collective that a strict rank is waiting for.
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      rank_state& state = ranks_[rank];
      if (!state.connected()) continue;
      const reported_state& reported = state.reported;
      rank_state::sent_so_far& sent = state.sent;
      if (verdict_ && first_time(sent.verdict)) state.next_reply().verdict = verdict_;
      if (may_abort && first_time(sent.may_abort)) state.next_reply().may_abort = true;
      if (plan_ && first_time(sent.plan)) state.next_reply().plan = plan_;
      if (!nccl_id.empty() && first_time(sent.nccl_id)) state.next_reply().nccl_id = nccl_id;
      if (reported.left && !sent.leave_acknowledged && !catching_up &&
          (verdict_ || checks_.compared(rank, true))) {
        state.next_reply().leave_acknowledged = sent.leave_acknowledged = true;
      }
      if (sent.leave_acknowledged && reported.query > sent.query) {
        answer_query(state).peers_busy = !verdict_ && any_busy_on(state.process->host);
      }
      if (verdict_ || reported.confirm <= sent.confirmed) continue;
      if (comparable && collectives.agreed() < reported.confirm_up_to) {
        awaited = (std::max)(awaited, reported.confirm_up_to);
      } else if (checks_.compared(rank, reported.left)) {
        state.next_reply().confirmed = sent.confirmed = reported.confirm;
      }
    }
    if (awaited != 0) request_reports(now, awaited);
  }

  // Other ranks report only ten times a second, which would stall a strict rank in every call. So
  // those that have not reached `position` get an empty request every 2 ms, which they must answer.
  void request_reports(clock::time_point now, std::uint64_t position) {
    const bool due = now >= next_request_;
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      rank_state& state = ranks_[rank];
      if (state.reported.strict || !state.responsive()) continue;
      if (checks_.collectives().head_of(rank) >= position) continue;
      busy_ = true;
      if (due) state.next_reply().requests.push_back({});
    }
    if (due) next_request_ = now + milliseconds{2};
  }

  rank_table ranks_;
  sequence_checks checks_;
  bool surveying_ = false;
  std::uint32_t survey_ = 0;  // The number of the newest survey.
  clock::time_point survey_deadline_;
  int requester_ = -1;      // The rank whose fault the survey under way is to explain, or -1.
  int first_failure_ = -1;  // The first rank that reported a failure, or -1.
  bool busy_ = false;
  bool recovering_ = false;
  clock::time_point recovery_began_;
  clock::time_point next_request_;
  std::shared_ptr<const fault> mismatch_;  // Did not fail the ranks, but may explain a later fault.
  std::shared_ptr<const fault> verdict_;
  std::shared_ptr<const recovery_plan> plan_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
