#pragma once

/// \file
/// A rank's side of the exchange with its referees.

#include <ncclpp/detail/diagnosis/call_log.hpp>
#include <ncclpp/watch/options.hpp>
#include <ncclpp/watch/peer_channel.hpp>

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// One rank of one communicator: what it has to say, and what it has been told. Thread-safe. It
/// never calls its member while it holds a lock.
class witness {
 public:
  /// What the referees have said so far.
  struct rulings {
    std::uint64_t confirmed = 0;
    outlook view;
    std::shared_ptr<const fault> verdict;
    bool unexplained = false;
    bool release = false;
    bool farewell = false;
    std::shared_ptr<const recovery_plan> plan;
    std::shared_ptr<const fault> refusal;
    std::string offer;
  };

  /// How far one referee has been kept informed. Belongs to whoever carries the messages.
  struct cursor {
    std::uint64_t version = 0;
    std::uint64_t stamp = 0;
    std::uint32_t roll = 0;
    bool prompted = false;
    bool has_tails = false;
    bool has_verdict = false;
    bool has_plan = false;
    std::vector<question> questions;
  };

  witness(int rank, int size, std::optional<call_check> check)
      : rank_{rank}, size_{size}, check_{check}, calls_{rank, size} {
    state_.checks = check != call_check::off;
    state_.strict = check == call_check::strict;
  }

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }
  [[nodiscard]] std::optional<call_check> check() const noexcept { return check_; }
  [[nodiscard]] ledger& calls() noexcept { return calls_; }

  void attach(std::weak_ptr<channel_member> member) {
    std::unique_lock lock{mutex_};
    member_ = std::move(member);
    const std::shared_ptr<const fault> verdict = sentence_;
    lock.unlock();
    if (verdict) fail_member(*verdict);
  }

  [[nodiscard]] std::shared_ptr<channel_member> member() const {
    const std::lock_guard lock{mutex_};
    return member_.lock();
  }

  /// Changes what this rank says: `change(stance&)`.
  template <class Change>
  void amend(Change change) {
    const std::lock_guard lock{mutex_};
    change(state_);
    ++version_;
    changed_.notify_all();
  }

  /// Waits until `test(const rulings&, const stance&)` holds, and returns whether it does.
  template <class Test>
  bool await(milliseconds limit, Test test) const {
    std::unique_lock lock{mutex_};
    return changed_.wait_until(lock, after(clock::now(), limit),
                               [&] { return test(told_, state_); });
  }

  [[nodiscard]] rulings told() const {
    const std::lock_guard lock{mutex_};
    return told_;
  }

  [[nodiscard]] stance state() const {
    const std::lock_guard lock{mutex_};
    return state_;
  }

  /// Whether a thread is waiting for a referee, and cannot wait long.
  [[nodiscard]] bool pressing() const {
    const std::lock_guard lock{mutex_};
    const bool aggrieved = state_.failure || (state_.complaint && !told_.unexplained);
    return (aggrieved && !told_.verdict) || (state_.left && !told_.farewell) ||
           state_.query > told_.view.query;
  }

  /// The call that this rank has been waiting for, if any.
  [[nodiscard]] std::string waiting_in() const {
    const std::shared_ptr<channel_member> own = member();
    const std::optional<call_record> call = own ? own->status().waiting : std::nullopt;
    return call && !own->failed() ? to_string(*call) : "";
  }

  /// What the referee of `at` has yet to hear. New calls alone are reported only if `routine`.
  std::optional<statement> testify(cursor& at, bool routine) {
    std::unique_lock lock{mutex_};
    if (at.version == version_ && !at.prompted && !(routine && calls_.changed_since(at.stamp))) {
      return std::nullopt;
    }
    statement said;
    said.first = at.version == 0;
    said.roll = at.roll;
    said.state = state_;
    if (told_.verdict && !std::exchange(at.has_verdict, true)) said.verdict = told_.verdict;
    if (told_.plan && !std::exchange(at.has_plan, true)) said.plan = told_.plan;
    at.version = version_;
    at.prompted = false;
    lock.unlock();

    // In this order, no part of the statement is about calls that the later parts do not cover.
    said.doing = doing();
    for (const question& asked : std::exchange(at.questions, {})) {
      said.answers.push_back(calls_.answer(asked));
    }
    said.tips = calls_.tips_since(at.stamp);
    if (said.state.left && !std::exchange(at.has_tails, true)) said.tails = calls_.tails();
    lock.lock();
    said.state.hidden = state_.hidden;
    return said;
  }

  void hear(directive order, cursor& at) {
    at.prompted = at.prompted || order.roll != 0 || !order.questions.empty();
    at.roll = (std::max)(at.roll, order.roll);
    for (question& asked : order.questions) at.questions.push_back(std::move(asked));
    at.has_verdict = at.has_verdict || order.verdict;
    at.has_plan = at.has_plan || order.plan;

    std::unique_lock lock{mutex_};
    if (order.verdict && !told_.verdict) {
      // A rank that has finished its work has no part in what befalls the others afterwards.
      if (!state_.left || (order.verdict->kind == fault_kind::mismatch && !told_.farewell)) {
        sentence_ = order.verdict;
        lock.unlock();
        fail_member(*order.verdict);
        lock.lock();
      }
      told_.verdict = std::move(order.verdict);
      ++version_;  // Any other referee must hear of it.
    }
    if (order.plan && !told_.plan) {
      told_.plan = std::move(order.plan);
      ++version_;
    }
    told_.confirmed = (std::max)(told_.confirmed, order.confirmed);
    if (order.view && order.view->query > told_.view.query) told_.view = std::move(*order.view);
    if (order.refusal) told_.refusal = std::move(order.refusal);
    if (!order.offer.empty()) told_.offer = std::move(order.offer);
    told_.unexplained = told_.unexplained || order.unexplained;
    told_.release = told_.release || order.release;
    told_.farewell = told_.farewell || order.farewell;
    changed_.notify_all();
  }

 private:
  void fail_member(const fault& verdict) const {
    const std::shared_ptr<channel_member> own = member();
    if (own && !own->failed()) own->fail(verdict);
  }

  activity doing() const {
    activity out;
    out.launches = calls_.launches();
    const std::shared_ptr<channel_member> own = member();
    if (!own) return out;
    const rank_status status = own->status();
    if (status.last) {
      out.last = call_note::of(*status.last);
      out.last_age = elapsed_since(status.last->time);
    }
    if (status.waiting) out.waiting = call_note::of(*status.waiting);
    if (status.waiting && !status.unsure) out.group_ends = calls_.tips_at(status.waiting->time);
    out.waited = status.waited;
    out.limit = status.limit;
    return out;
  }

  int rank_;
  int size_;
  std::optional<call_check> check_;
  ledger calls_;
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::weak_ptr<channel_member> member_;
  stance state_;
  rulings told_;
  std::shared_ptr<const fault> sentence_;  // The verdict, if it fails this rank.
  std::uint64_t version_ = 1;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
