#pragma once

/// \file
/// A rank's side of the exchange with the `failure_analyzer` of its communicator.

#include <ncclpp/detail/diagnosis/call_log.hpp>
#include <ncclpp/detail/runtime/peer_channel.hpp>

#include <condition_variable>
#include <mutex>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Holds what one rank of one communicator has to report, and the decisions that it has received.
/// Thread-safe. It never calls its `channel_member` while it holds a lock.
class rank_reporter {
 public:
  /// How much one analyzer has been told. The transport keeps a cursor for each, because a job can
  /// briefly have two analyzers for one communicator.
  struct cursor {
    std::uint64_t state_version = 0;
    std::uint64_t log_version = 0;
    std::uint32_t survey = 0;
    bool report_requested = false;
    bool has_tails = false;
    bool has_verdict = false;
    bool has_plan = false;
    // These have not been answered yet.
    lean_vector<log_request> requests;
    std::optional<share_request> shares;
    std::shared_ptr<const share_limits> tail_after;
  };

  /// A test of the decisions so far. Its second argument is the rank's own state.
  using condition = bool (*)(const analyzer_decisions&, const reported_state&);

  NCCLPP_COLD rank_reporter(int rank, int size, std::optional<call_check> check,
                            rank_identity identity)
      : rank_{rank},
        size_{size},
        identity_{std::move(identity)},
        check_{check},
        calls_{rank, size} {
    state_.checks = !check || *check != call_check::off;
    state_.strict = check && *check == call_check::strict;
  }

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }
  [[nodiscard]] const rank_identity& identity() const noexcept { return identity_; }
  /// When an analyzer last asked for a survey, which shows that one is at work.
  [[nodiscard]] clock::time_point last_survey() const noexcept { return last_survey_; }
  [[nodiscard]] std::optional<call_check> check() const noexcept { return check_; }
  [[nodiscard]] call_log& calls() noexcept { return calls_; }

  /// Sets the communicator that a verdict fails. It is failed at once if one has already arrived.
  void attach(std::weak_ptr<channel_member> member) {
    std::unique_lock lock{mutex_};
    member_ = std::move(member);
    const std::shared_ptr<const fault> verdict = fatal_verdict_;
    lock.unlock();
    if (verdict) fail_member(*verdict);
  }

  [[nodiscard]] std::shared_ptr<channel_member> member() const {
    const std::lock_guard lock{mutex_};
    return member_.lock();
  }

  /// Calls `change(reported_state&)` under the lock. The next report carries the result.
  template <class Change>
  void update(Change change) {
    const std::lock_guard lock{mutex_};
    change(state_);
    ++version_;
    changed_.notify_all();
  }

  /// Blocks until `done` holds or `limit` has passed, and returns whether it holds.
  NCCLPP_COLD bool wait_for(milliseconds limit, condition done,
                            const stop_flag* stop = nullptr) const {
    std::unique_lock lock{mutex_};
    return wait_until_true(
        lock, limit, [&] { return done(decisions_, state_); }, stop);
  }

  /// Blocks in the same way until the query with this number is answered, or there is a verdict.
  NCCLPP_COLD query_result wait_for_query(milliseconds limit, std::uint64_t number) const {
    std::unique_lock lock{mutex_};
    const auto answered = [&] { return decisions_.result.query >= number; };
    wait_until_true(lock, limit, [&] { return answered() || decisions_.verdict; });
    return answered() ? decisions_.result : query_result{};
  }

  [[nodiscard]] NCCLPP_COLD analyzer_decisions decisions() const {
    const std::lock_guard lock{mutex_};
    return decisions_;
  }

  [[nodiscard]] NCCLPP_COLD reported_state state() const {
    const std::lock_guard lock{mutex_};
    return state_;
  }

  /// Whether a thread is waiting for an analyzer, with a short deadline.
  [[nodiscard]] bool urgent() const {
    const std::lock_guard lock{mutex_};
    const bool needs_verdict = state_.failure || (state_.observed && !decisions_.unexplained);
    return (needs_verdict && !decisions_.verdict) || state_.query > decisions_.result.query ||
           (state_.left && !decisions_.leave_acknowledged);
  }

  /// Whether a report is due. New calls alone are a reason only for a `periodic` report.
  [[nodiscard]] bool has_news(const cursor& at, bool periodic) const {
    if (const auto own = periodic ? member() : nullptr) own->flush_calls();
    const std::lock_guard lock{mutex_};
    return at.state_version != version_ || at.report_requested ||
           (periodic && calls_.changed_since(at.log_version));
  }

  /// Returns what the analyzer behind `at` has not been told, and advances the cursor.
  rank_report make_report(cursor& at) {
    rank_report report;
    std::unique_lock lock{mutex_};
    if (at.state_version == 0) report.identity = identity_;
    report.survey = at.survey;
    report.state = state_;
    const analyzer_decisions& known = decisions_;
    if (known.verdict && !std::exchange(at.has_verdict, true)) report.verdict = known.verdict;
    if (known.plan && !std::exchange(at.has_plan, true)) report.plan = known.plan;
    at.state_version = version_;
    at.report_requested = false;
    lock.unlock();

    // The rank may be making calls meanwhile. The heads are read after the activity and the
    // answers, so that they cover every call that those mention.
    describe_activity(report.activity);
    for (log_request& request : at.requests) report.answers.push_back(calls_.answer(request));
    at.requests.clear();
    report.heads = calls_.heads_since(at.log_version);
    // After the heads, or a call made between the two would have to wait for a later one.
    report.shares =
        calls_.shares(std::exchange(at.shares, {}), std::exchange(at.tail_after, {}).get());
    if (report.state.left && !std::exchange(at.has_tails, true)) report.tails = calls_.tails();
    report.state.logs_launches = calls_.launches() != 0;
    lock.lock();
    report.state.log_incomplete = state_.log_incomplete;
    report.state.unseen_launches = state_.unseen_launches;
    return report;
  }

  /// Takes a reply from the analyzer behind `at`. The first verdict fails the member.
  void receive(analyzer_reply&& reply, cursor& at) {
    at.report_requested = at.report_requested || reply.survey != 0 || !reply.requests.empty() ||
                          reply.shares || reply.tail_after;
    if (reply.shares) at.shares = std::move(reply.shares);
    if (reply.tail_after) at.tail_after = std::move(reply.tail_after);
    if (reply.survey != 0) last_survey_ = clock::now();
    at.survey = (std::max)(at.survey, reply.survey);
    for (log_request& request : reply.requests) at.requests.push_back(std::move(request));
    at.has_verdict = at.has_verdict || reply.verdict;
    at.has_plan = at.has_plan || reply.plan;

    std::unique_lock lock{mutex_};
    analyzer_decisions& known = decisions_;
    if (reply.verdict && !known.verdict) {
      // A rank that has left is failed only by a mismatch that is found while it is leaving.
      const bool mismatch = reply.verdict->kind == fault_kind::mismatch;
      if (!state_.left || (mismatch && !known.leave_acknowledged)) {
        fatal_verdict_ = reply.verdict;
        lock.unlock();
        fail_member(*reply.verdict);
        lock.lock();
      }
      known.verdict = reply.verdict;
      ++version_;  // Any other analyzer must be told.
    }
    if (reply.plan && !known.plan) {
      known.plan = reply.plan;
      ++version_;
    }
    if (reply.confirmed > known.confirmed) known.not_compared = reply.not_compared;
    known.confirmed = (std::max)(known.confirmed, reply.confirmed);
    if (reply.result.query > known.result.query) known.result = std::move(reply.result);
    if (reply.refusal) known.refusal = reply.refusal;
    if (!reply.nccl_id.empty()) known.nccl_id = reply.nccl_id;
    if (!reply.members.empty()) known.members = std::move(reply.members);
    if (reply.committed > known.committed) {
      known.committed = state_.committed = reply.committed;
      ++version_;
    }
    known.furthest = (std::max)(known.furthest, reply.furthest);
    known.deserted = known.deserted || reply.deserted;
    known.unexplained = known.unexplained || reply.unexplained;
    known.may_abort = known.may_abort || reply.may_abort;
    known.leave_acknowledged = known.leave_acknowledged || reply.leave_acknowledged;
    changed_.notify_all();
  }

 private:
  bool wait_until_true(std::unique_lock<std::mutex>& lock, milliseconds limit,
                       function_ref<bool()> holds, const stop_flag* stop = nullptr) const {
    const countdown deadline{limit, stop};
    while (!holds() && !deadline.expired()) changed_.wait_until(lock, deadline.next_check());
    return holds();
  }

  NCCLPP_COLD void fail_member(const fault& verdict) const {
    const std::shared_ptr<channel_member> own = member();
    if (own && !own->failed()) own->fail(copy_of(verdict));
  }

  NCCLPP_COLD void describe_activity(rank_activity& out) const {
    const std::shared_ptr<channel_member> own = member();
    // This is read first, because a failure sets the interruption before it sets the flag.
    out.failed = own && own->failed();
    const rank_status status = own ? own->status() : rank_status{};
    const auto reading = [](const call_record& call) {
      return static_cast<std::uint64_t>(call.time.time_since_epoch().count());
    };
    out.launches = calls_.launches();
    if (status.last) {
      out.last = call_summary::of(*status.last);
      out.last_age = elapsed_since(status.last->time);
      out.last_at = reading(*status.last);
    }
    if (status.waiting) out.waiting = call_summary::of(*status.waiting);
    if (status.waiting && !status.unsure) out.group_ends = calls_.heads_at(status.waiting->time);
    out.waited = status.waited;
    out.limit = status.limit;
    if (status.waiting) out.made_at = reading(*status.waiting);
    out.stream = status.stream;
    out.progress = status.progress;
    out.unsure = status.unsure;
    out.host_blocked = status.host_blocked;
    out.interruption = status.interruption;
    out.interruption_age = status.interruption_age;
  }

  int rank_;
  int size_;
  rank_identity identity_;
  std::atomic<clock::time_point> last_survey_{clock::time_point{}};
  std::optional<call_check> check_;
  call_log calls_;
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::weak_ptr<channel_member> member_;
  reported_state state_;
  analyzer_decisions decisions_;
  std::shared_ptr<const fault> fatal_verdict_;  // The verdict, if it fails this rank.
  std::uint64_t version_ = 1;                   // Incremented when there is something to report.
};

}  // namespace detail
NCCLPP_END_NAMESPACE
