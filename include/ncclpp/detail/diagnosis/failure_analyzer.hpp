#pragma once

/// \file
/// Turns the reports of a communicator's ranks into one verdict for all of them.

#include <ncclpp/detail/diagnosis/recovery_quorum.hpp>
#include <ncclpp/detail/diagnosis/root_cause.hpp>
#include <ncclpp/detail/diagnosis/timeout_text.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The analyzer of one communicator. A `job_analyzer` runs it.
class failure_analyzer {
 public:
  /// How long a suspect that has not answered a survey has, unless it is known to be silent.
  static constexpr milliseconds suspect_timeout{550};
  /// How long a rank that leaves waits for the others to report the calls that it has finished. A
  /// root's broadcast or a small send can finish before they make theirs.
  static constexpr milliseconds leave_timeout{600};

  /// `job` must outlive the analyzer.
  NCCLPP_COLD failure_analyzer(job_table& job, int size) : job_{job}, table_{size} {}
  failure_analyzer(const failure_analyzer&) = delete;
  failure_analyzer& operator=(const failure_analyzer&) = delete;

  [[nodiscard]] const comm_table& table() const noexcept { return table_; }
  [[nodiscard]] const rank_table& ranks() const noexcept { return ranks_; }
  [[nodiscard]] const std::shared_ptr<const fault>& verdict() const noexcept { return verdict_; }
  [[nodiscard]] const std::shared_ptr<const recovery_plan>& plan() const noexcept { return plan_; }
  [[nodiscard]] bool recovering() const noexcept { return recovering_; }
  [[nodiscard]] bool busy() const noexcept { return busy_; }

  /// `process` must outlive the analyzer.
  NCCLPP_COLD void set_process(int rank, const rank_process& process,
                               const rank_identity& identity) {
    ranks_[rank].process = &process;
    ranks_[rank].world_rank = identity.world_rank;
    ranks_.name = printable(identity.name, 128);
    ranks_.world = identity.world;
    ranks_.mesh = identity.mesh;
    ranks_.is_world = identity.is_world;
  }

  [[nodiscard]] rank_identity identity_of(int rank) const {
    return {ranks_.name, ranks_.world, ranks_.mesh, ranks_[rank].world_rank, ranks_.is_world};
  }

  /// Takes a report from a rank whose process has been set.
  void receive(int rank, rank_report&& report, clock::time_point now) {
    rank_state& from = ranks_[rank];
    if (report.identity) {
      ranks_.name = printable(report.identity->name, 128);
      from.sent = {};
      if (from.has_reported) checks_.for_each_of(rank, &sequence_check::restart);
    }
    if (report.survey >= survey_.number() && from.survey < survey_.number())
      survey_.note_answer(now);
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
    report.state.unseen_launches = state.reported.unseen_launches;
    report.state.logs_launches = state.reported.logs_launches;
    report.state.recovery = state.reported.recovery;
    report.state.committed = committed_;
    report.activity.last = state.activity.last;
    report.activity.last_age = state.activity.last_age;
    report.activity.interruption = state.activity.interruption;
    report.verdict = verdict_;
    checks_.add_to_final_report(rank, report);
    return report;
  }

  /// Takes another analyzer's `final_report`, unless the rank can still report for itself.
  void restore(int rank, rank_report&& report, clock::time_point now) {
    if (!ranks_[rank].reported.left && !ranks_[rank].responsive()) record(rank, report, now);
  }

  /// The first half of `job_analyzer::step`, which looks for a verdict.
  void analyze(clock::time_point now, bool catching_up) {
    if (!verdict_) consider_commit();
    if (!verdict_ && (!catching_up || survey_.is_open())) {
      const bool survey_is_ending =
          requester_ >= 0 && now + job_survey::extension >= survey_.deadline();
      evaluate(checks_.step(ranks_, now, first_failure_ >= 0 || survey_is_ending), now);
    }
    if (!verdict_) diagnose(now, catching_up);
    if (!verdict_ && !ranks_.any(&rank_state::lost)) answer_queries(now);
  }

  /// Takes the verdict of another communicator of its mesh, unless it has one.
  NCCLPP_COLD void adopt(const fault& verdict) {
    if (verdict_) return;
    fault own = verdict;
    renumber(own, ranks_.world_ranks());
    verdict_ = share_fault(std::move(own));
  }

  /// The second half, which prepares the replies.
  void reply(clock::time_point now, bool catching_up) {
    busy_ = false;
    if (verdict_ && !plan_ && !catching_up) consider_recovery(now);
    send_decisions(now, catching_up);
    send_to_idle_ranks();
  }

  void postpone(clock::duration pause) noexcept {
    recovery_began_ += pause;
    for (int rank = 0; rank < ranks_.size(); ++rank) ranks_[rank].left_at += pause;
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
    committed_ = (std::max)(committed_, report.state.committed);
    // A rank that has timed out stops reporting the call that it waited for, so keep that call.
    // A detached one has no communicator left to describe.
    if (!report.state.detached && (!from.reported.observed || report.activity.waiting)) {
      from.activity = std::move(report.activity);
      from.activity_time = now;
    }
    for (const sample& head : report.heads) {
      checks_.open(head.which).move_head(rank, head);
      if (!head.which.is_pair()) from.collectives = head.number;
    }
    for (log_excerpt& tail : report.tails) checks_.open(tail.which).keep_tail(rank, tail);
    checks_.receive_shares(rank, report);
    const bool has_just_left = report.state.left && !from.reported.left;
    if (has_just_left) from.left_at = now;
    if (has_just_left) checks_.for_each_of(rank, &sequence_check::recheck);
    // Leaving and failing are permanent, but a final report can overtake the rank's own reports.
    report.state.left = report.state.left || from.reported.left;
    if (!report.state.failure) report.state.failure = from.reported.failure;
    from.reported = std::move(report.state);
    // Launches that one rank logs and another does not would look like a mismatch.
    const bool was_logged =
        std::exchange(launches_logged_, launches_logged_ || from.reported.logs_launches);
    if (launches_logged_ && from.reported.unseen_launches) from.reported.log_incomplete = true;
    for (int other = 0; launches_logged_ && !was_logged && other < ranks_.size(); ++other) {
      if (ranks_[other].reported.unseen_launches) ranks_[other].reported.log_incomplete = true;
    }
    if (from.reported.failure && first_failure_ < 0) first_failure_ = rank;
  }

  bool is_enforced() const noexcept {
    return ranks_.any(&rank_state::checks) && !ranks_.any(&rank_state::log_incomplete);
  }

  // A divergence is the verdict if checks are on or a peer is lost. Otherwise it is only evidence.
  void evaluate(const std::vector<int>& diverged, clock::time_point now) {
    if (diverged.empty()) return;
    const bool enforced = is_enforced();
    for (const int index : diverged) {
      const divergence& found = checks_.found(index);
      const bool calls_differ = found.sides.size() > 1;
      if (verdict_ || (mismatch_ && !enforced && calls_differ)) continue;
      fault made =
          calls_differ ? mismatch_verdict(ranks_, found) : departure_verdict(ranks_, found);
      if (enforced || made.kind == fault_kind::peer_lost) {
        decide(std::move(made), now, /*excusable=*/!calls_differ);
      } else if (!mismatch_) {
        mismatch_ = share_fault(std::move(made));
      }
    }
  }

  // Completes a verdict that names ranks of this communicator.
  NCCLPP_COLD void decide(fault verdict, clock::time_point now, bool excusable = true) {
    const process_index processes{job_, ranks_.world};
    root_cause cause{job_, processes, now};
    if (!verdict.world_suspects.empty()) cause.take_over(verdict.world_suspects);
    bool any_lost = false;
    for (const int rank : verdict.suspects) {
      excusable ? cause.blame({&table_, rank}) : cause.blame_in_any_case({&table_, rank});
      any_lost = any_lost || ranks_[rank].lost();
    }
    // Processes that end together are one cause, whichever communicator notices first.
    for (const comm_table* other : job_.comms) {
      if (!any_lost || other->verdict || other->ranks.world != ranks_.world) continue;
      for (const int rank : other->ranks.where(&rank_state::lost)) cause.blame({other, rank});
    }
    publish(std::move(verdict), cause, now);
  }

  NCCLPP_COLD void publish(fault verdict, const root_cause& cause, clock::time_point now) {
    cause.complete(verdict, ranks_);
    verdict_ = share_fault(std::move(verdict));
    if (cause.is_first()) job_.latest = {verdict_, ranks_.world, now + incident::aftermath};
  }

  // Looks for a verdict on a rank's own failure, a lost process, a timeout or an NCCL error.
  NCCLPP_COLD void diagnose(clock::time_point now, bool catching_up) {
    if (first_failure_ >= 0) {
      const fault_kind kind = ranks_[first_failure_].reported.failure->kind;
      const bool peer_may_be_cause = kind == fault_kind::timeout || kind == fault_kind::transport;
      if (!peer_may_be_cause)
        return decide(failure_verdict(ranks_, first_failure_, catching_up), now);
    }
    if (ranks_.any(&rank_state::provisional) && ranks_.any(&rank_state::silent)) {
      return decide(silence_verdict(ranks_, ranks_.where(&rank_state::silent)), now);
    }
    for (int rank = 0; requester_ < 0 && rank < ranks_.size(); ++rank) {
      if (fault_to_explain(rank) != nullptr) requester_ = rank;
    }
    // A lost process gets a survey too, which shows what the others wait in and who else has died.
    const bool any_lost = ranks_.any(&rank_state::lost);
    if (requester_ < 0 && (!any_lost || catching_up)) return;
    if (!survey_.request(now)) return;
    const bool expired = now >= survey_.deadline();
    if (any_lost) {
      if (expired || !catching_up)
        decide(crash_verdict(ranks_, ranks_.where(&rank_state::lost)), now);
    } else if (expired || !checks_.working()) {
      explain_to_requester(now);
    }
  }

  const fault* fault_to_explain(int rank) const noexcept {
    const rank_state& state = ranks_[rank];
    if (state.reported.observed && !state.sent.unexplained) return state.reported.observed.get();
    return state.reported.failure.get();
  }

  // The survey has ended that was held to explain a rank's fault.
  NCCLPP_COLD void explain_to_requester(clock::time_point now) {
    evaluate(checks_.conclude(ranks_), now);
    const int rank = std::exchange(requester_, -1);
    const fault* const seen = fault_to_explain(rank);
    if (verdict_ || seen == nullptr) return;
    if (seen->kind == fault_kind::timeout) return explain_timeout(rank, *seen, now);
    std::vector<int> unanswered;
    for (int other = 0; other < ranks_.size(); ++other) {
      if (ranks_[other].missed(survey_.number())) unanswered.push_back(other);
    }
    if (seen->kind == fault_kind::transport || !unanswered.empty()) {
      return decide(transport_verdict(ranks_, rank, *seen, unanswered, mismatch_.get()), now);
    }
    ranks_[rank].next_reply().unexplained = ranks_[rank].sent.unexplained = true;
  }

  NCCLPP_COLD void explain_timeout(int rank, const fault& seen, clock::time_point now) {
    const process_index processes{job_, ranks_.world};
    const wait_graph graph{job_, processes, {&table_, rank}, now};
    const suspect_search found{graph};
    root_cause cause{job_, processes, now};
    for (const int each : found.suspects) {
      const comm_rank suspect = found[each].at;
      // On a busy host it may be about to answer that it waits for another.
      const bool may_answer = graph.unresponsive(suspect) && suspect.state().responsive();
      if (may_answer && now < survey_.began() + suspect_timeout) return;
      cause.blame(suspect);
    }
    if (mismatch_ && found.suspects.empty() && !ranks_.any(&rank_state::log_incomplete)) {
      for (const int other : mismatch_->suspects) cause.blame_in_any_case({&table_, other});
    }
    std::string message = timeout_text{graph, found}.verdict(seen, mismatch_.get());
    message += blame_other_overdue_calls(processes, {&table_, rank}, cause, now);
    publish({fault_kind::timeout, std::move(message)}, cause, now);
  }

  // A mesh gets only one verdict, so that must also cover the calls that are about to time out.
  NCCLPP_COLD std::string blame_other_overdue_calls(const process_index& processes,
                                                    comm_rank origin, root_cause& cause,
                                                    clock::time_point now) {
    const wait_graph graph{job_, processes, origin, now, /*whole_mesh=*/true};
    const suspect_search found{graph};
    std::vector<int> more;
    for (const int each : found.suspects) {
      const comm_rank suspect = found[each].at;
      const bool may_answer = graph.unresponsive(suspect) && suspect.state().responsive();
      if (found.is_cycle || may_answer || cause.blames(suspect)) continue;
      cause.blame(suspect);
      if (cause.blames(suspect)) more.push_back(each);
    }
    return more.empty() ? ""
                        : text(" Other calls of the mesh wait for ",
                               timeout_text{graph, found}.names(more), ".");
  }

  // Tells the ranks that have asked whom they are waiting for.
  NCCLPP_COLD void answer_queries(clock::time_point now) {
    const auto is_asking = [](const rank_state& state) {
      return state.connected() && !state.reported.left && state.reported.query > state.sent.query;
    };
    int rank = 0;
    while (rank < ranks_.size() && !is_asking(ranks_[rank])) ++rank;
    if (requester_ >= 0 || rank == ranks_.size() || !survey_.request(now)) return;
    const process_index processes{job_, ranks_.world};
    std::string answer;
    for (std::uint64_t answered = 0; rank < ranks_.size(); ++rank) {
      if (!is_asking(ranks_[rank])) continue;
      // All ranks that wait in one collective wait for the same ranks.
      const std::optional<call_summary>& call = ranks_[rank].activity.waiting;
      const std::uint64_t number = call && is_collective(call->kind) ? call->number : 0;
      if (std::exchange(answered, number) != number || number == 0) {
        const wait_graph graph{job_, processes, {&table_, rank}, now};
        const suspect_search found{graph};
        answer = timeout_text{graph, found}.awaited();
      }
      answer_query(ranks_[rank]).waiting_for = answer;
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
    if (plan_) job_.latest = {};  // What happens to the survivors is a new matter.
    for (const int rank : asking) {
      rank_state& state = ranks_[rank];
      if (made.refusal && first_time(state.sent.refusal)) state.next_reply().refusal = made.refusal;
    }
  }

  void consider_commit() noexcept {
    const std::uint64_t prepared = ranks_[0].reported.prepared;
    int rank = 0;
    while (prepared > committed_ && rank < ranks_.size() &&
           ranks_[rank].reported.prepared == prepared)
      ++rank;
    if (rank == ranks_.size()) committed_ = prepared;
  }

  static bool first_time(bool& sent) noexcept { return !std::exchange(sent, true); }

  NCCLPP_COLD void send_decisions(clock::time_point now, bool catching_up) {
    bool may_abort = static_cast<bool>(verdict_);
    for (int rank = 0; may_abort && rank < ranks_.size(); ++rank) {
      const rank_state& state = ranks_[rank];
      const bool reachable = state.process != nullptr && state.active() && !state.silent();
      may_abort = !reachable || state.reported.ready_to_abort;
    }
    const sequence_check& collectives = checks_.collectives();
    const bool comparable = !ranks_.any(&rank_state::log_incomplete) && !collectives.found();
    const std::string& nccl_id = ranks_[0].reported.nccl_id;
    const bool members_known = !ranks_.is_world && !ranks_.any(&rank_state::unknown);
    rank_list members;
    const bool enforced = is_enforced();
    const bool requests_due = now >= next_request_;
    std::uint64_t awaited = 0;  // The furthest collective that some rank is waiting for.
    // Whether the others have reported all the calls of a rank. If not, they are asked to.
    const auto matched = [&](int rank) {
      if (!enforced ||
          checks_.matched(rank, [&](int peer) { request_report(peer, requests_due); })) {
        return true;
      }
      awaited = (std::max)(awaited, collectives.head_of(rank));
      busy_ = true;
      return false;
    };
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      rank_state& state = ranks_[rank];
      if (!state.connected()) continue;
      const reported_state& reported = state.reported;
      rank_state::sent_so_far& sent = state.sent;
      if (survey_.is_open() && sent.survey < survey_.number()) {
        state.next_reply().survey = sent.survey = survey_.number();
      }
      if (members_known && first_time(sent.members)) {
        if (members.empty()) members = rank_list::of(ranks_.world_ranks());
        state.next_reply().members = members;
      }
      if (committed_ > sent.committed) state.next_reply().committed = sent.committed = committed_;
      if (verdict_ && first_time(sent.verdict)) state.next_reply().verdict = verdict_;
      if (may_abort && first_time(sent.may_abort)) state.next_reply().may_abort = true;
      if (plan_ && first_time(sent.plan)) state.next_reply().plan = plan_;
      if (!nccl_id.empty() && first_time(sent.nccl_id)) state.next_reply().nccl_id = nccl_id;
      if (reported.left && !sent.leave_acknowledged && !catching_up &&
          (verdict_ || ((now >= state.left_at + leave_timeout || matched(rank)) &&
                        checks_.compared(rank, true)))) {
        state.next_reply().leave_acknowledged = sent.leave_acknowledged = true;
      }
      if (sent.leave_acknowledged && reported.query > sent.query) {
        answer_query(state).peers_busy = !verdict_ && any_busy_on(state.process->host);
      }
      if (verdict_ || reported.confirm <= sent.confirmed) continue;
      if (comparable && collectives.agreed() < reported.confirm_up_to) {
        awaited = (std::max)(awaited, reported.confirm_up_to);
      } else if ((reported.verify != reported.confirm || matched(rank)) &&
                 checks_.compared(rank, reported.left)) {
        state.next_reply().confirmed = sent.confirmed = reported.confirm;
        state.next_reply().not_compared = !enforced || !checks_.agreed_with(rank);
      }
    }
    for (int rank = 0; awaited != 0 && rank < ranks_.size(); ++rank) {
      if (collectives.head_of(rank) < awaited) request_report(rank, requests_due);
    }
    if (busy_ && requests_due) next_request_ = now + milliseconds{2};
  }

  // Answers the ranks that are in `peer_channel::await_next_collective`.
  void send_to_idle_ranks() {
    if (!ranks_.any(&rank_state::standing_by)) return;
    std::uint64_t furthest = 0;
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      furthest = (std::max)(furthest, ranks_[rank].collectives);
    }
    const bool deserted = !ranks_.any(&rank_state::working) && !ranks_.any(&rank_state::lost);
    for (const int rank : ranks_.where(&rank_state::standing_by)) {
      rank_state& state = ranks_[rank];
      if (!state.connected()) continue;
      if (furthest > state.sent.furthest)
        state.next_reply().furthest = state.sent.furthest = furthest;
      if (deserted && furthest == state.collectives && first_time(state.sent.deserted))
        state.next_reply().deserted = true;
    }
  }

  // Ranks report only ten times a second, which would stall a strict rank in every call. So one
  // that is being waited for gets an empty request every 2 ms, which it must answer.
  void request_report(int rank, bool due) {
    rank_state& state = ranks_[rank];
    if (state.reported.strict || state.reported.left || !state.responsive()) return;
    busy_ = true;
    if (due && state.reply.requests.empty()) state.next_reply().requests.push_back({});
  }

  job_table& job_;
  comm_table table_;
  job_survey& survey_ = job_.survey;
  rank_table& ranks_ = table_.ranks;
  sequence_checks& checks_ = table_.checks;
  std::shared_ptr<const fault>& verdict_ = table_.verdict;
  int requester_ = -1;      // The rank whose fault the survey under way is to explain, or -1.
  int first_failure_ = -1;  // The first rank that reported a failure, or -1.
  std::uint64_t committed_ = 0;
  bool launches_logged_ = false;  // By any rank.
  bool busy_ = false;
  bool recovering_ = false;
  clock::time_point recovery_began_;
  clock::time_point next_request_;
  std::shared_ptr<const fault> mismatch_;  // Did not fail the ranks, but may explain a later fault.
  std::shared_ptr<const recovery_plan> plan_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
