#pragma once

/// \file
/// Which time limit applies to which call, and what a rank says when one passes.

#include <ncclpp/detail/runtime/call_tracker.hpp>

#include <algorithm>
#include <atomic>
#include <mutex>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// An unfinished call, and how long it may take.
struct timed_call : unfinished_call {
  milliseconds limit;
  bool exiting = false;  ///< The limit is that of a process that exits, and not the program's.

  [[nodiscard]] clock::time_point deadline() const noexcept { return after(since, limit); }
};

/// Whether the connect timeout applies to it, in place of the ordinary one.
constexpr bool connects(call_kind kind) noexcept {
  return kind == call_kind::init || kind == call_kind::split || kind == call_kind::shrink;
}

constexpr bool changes_suspension(call_kind kind) noexcept {
  return kind == call_kind::suspend || kind == call_kind::resume;
}

/// Chooses the time limit of each unfinished call. Thread-safe.
class deadlines {
 public:
  explicit deadlines(const comm_state& comm) noexcept : comm_(comm) {}

  /// The process is exiting, and nobody will read a result any more. From now on, work that makes
  /// no progress gets two seconds at most.
  void shorten_for_exit() noexcept { exit_began_ = clock::now(); }

  /// The process has just been stopped for that long, which counts against no call in `seen`. Only
  /// one thread may call this.
  void note_pause(const call_tracker::snapshot& seen, clock::duration pause) noexcept {
    const auto postponed = [&](const std::optional<unfinished_call>& call) {
      const clock::time_point since = call ? limited(*call).since : clock::time_point{};
      return (std::min)((std::max)(since, exit_began_.load()) + pause, clock::now());
    };
    const clock::time_point for_host = postponed(seen.on_host);
    earliest_start_ = postponed(seen.on_gpu);
    if (!seen.on_host) return;
    paused_host_call_ = seen.on_host->since;
    earliest_host_start_ = for_host;
  }

  /// Replaces the communicator's timeout while a thread waits with a limit of its own.
  class override_scope {
   public:
    override_scope(deadlines& owner, std::optional<milliseconds> limit)
        : owner_(owner), limit_(limit.value_or(no_timeout)), listed_(limit.has_value()) {
      if (!listed_) return;
      start_ = clock::now();
      const std::lock_guard lock{owner_.mutex_};
      next_ = std::exchange(owner_.overrides_, this);
    }
    override_scope(const override_scope&) = delete;
    override_scope& operator=(const override_scope&) = delete;
    ~override_scope() {
      if (!listed_) return;
      const std::lock_guard lock{owner_.mutex_};
      override_scope** place = &owner_.overrides_;
      while (*place != this) place = &(*place)->next_;
      *place = next_;
    }

   private:
    friend deadlines;
    deadlines& owner_;
    milliseconds limit_;
    bool listed_;
    clock::time_point start_;
    override_scope* next_ = nullptr;
  };

  /// The unfinished call whose deadline comes first: the oldest on the GPU, or the one on the host.
  [[nodiscard]] std::optional<timed_call> most_urgent(
      const call_tracker::snapshot& seen) const noexcept {
    std::optional<timed_call> found;
    if (seen.on_gpu) found = limited(*seen.on_gpu);
    if (seen.on_host) {
      const timed_call host = limited(*seen.on_host);
      if (!found || host.deadline() < found->deadline()) found = host;
    }
    const clock::time_point exit_began = exit_began_;
    if (found && exit_began != clock::time_point{}) {
      timed_call soon{static_cast<const unfinished_call&>(*found), milliseconds{2000},
                      /*exiting=*/true};
      soon.since = (std::max)(found->since, exit_began);
      if (soon.deadline() < found->deadline()) found = soon;
    }
    return found;
  }

 private:
  [[nodiscard]] timed_call limited(unfinished_call call) const noexcept {
    if (call.since >= paused_host_call_.load()) {
      call.since = (std::max)(call.since, earliest_host_start_.load());
    }
    call.since = (std::max)(call.since, earliest_start_.load());
    if (connects(call.call.kind)) return {call, comm_.connect_timeout};
    timed_call tightest{call, comm_.timeout};
    const std::lock_guard lock{mutex_};
    for (const override_scope* o = overrides_; o != nullptr; o = o->next_) {
      timed_call own{call, o->limit_};
      own.since = (std::max)(call.since, o->start_);
      if (o == overrides_ || own.deadline() < tightest.deadline()) tightest = own;
    }
    return tightest;
  }

  const comm_state& comm_;
  mutable std::mutex mutex_;
  override_scope* overrides_ = nullptr;
  std::atomic<clock::time_point> exit_began_{clock::time_point{}};
  // No limit runs from before this.
  std::atomic<clock::time_point> earliest_start_{clock::time_point{}};
  // The same for the call that a pause met on the host and for later ones, but not for older ones.
  std::atomic<clock::time_point> earliest_host_start_{clock::time_point{}};
  std::atomic<clock::time_point> paused_host_call_{clock::time_point{}};
};

/// What a rank can say of a timeout without hearing from the others. Its advice is also put in
/// fault::detail, for a verdict to repeat. `has_other_local_ranks` says that this process holds
/// other ranks of the communicator.
NCCLPP_COLD inline fault timeout_fault(const timed_call& stuck,
                                       const std::optional<call_record>& last,
                                       const error_context& context, int size,
                                       bool has_other_local_ranks) {
  const noted_call& call = stuck.call;
  const bool on_host = call.state == call_state::issuing;
  fault made{fault_kind::timeout, to_string(call), context};
  if (call.grouped) made.message += ", the first of its group,";
  made.message += text(" timed out after ", stuck.limit, " on rank ", context.rank, " of ", size);
  if (call.kind == call_kind::init) {
    made.message += ". Some rank did not join, cannot be reached, or gave another id or size.";
    made.detail = "To create several ranks from one thread, use ncclpp::team.";
  } else if (changes_suspension(call.kind)) {
    made.message += ". Another rank has not made the same call, or a GPU has unfinished work.";
  } else if (on_host) {
    made.message += ", inside NCCL. It connects on first use, and waits there for the other ranks.";
  } else {
    made.message +=
        ". Another rank has not made the same call, or earlier work on the stream has not "
        "finished.";
  }
  if (call.kind == call_kind::wait && last) {
    made.message += text(" The last call was ", to_string(*last), '.');
  }

  if (call.kind == call_kind::wait_signal) {
    made.detail =
        "A wait_signal holds back the communicator's later calls, in a group too, and takes no "
        "signal that a graph sends. ";
  } else if (is_transfer(call.kind) && !is_one_sided(call.kind) && !call.grouped) {
    made.detail =
        "If both ranks send before they receive, or both receive first, neither can go on: use "
        "send_recv, or put the calls in one ncclpp::group. ";
  }
  if (on_host && is_one_sided(call.kind)) {
    made.detail +=
        "Before NCCL 2.32, the first one-sided call waits until every rank has made one, unless a "
        "blocking communicator has made an ncclpp::window. ";
  }
  const bool cannot_group = connects(call.kind) || call.kind == call_kind::register_window ||
                            changes_suspension(call.kind);
  if (has_other_local_ranks && cannot_group && call.kind != call_kind::init) {
    made.detail +=
        "Each rank of a team needs a thread for this call: see team::run and team::split.";
  } else if (has_other_local_ranks && on_host && !call.grouped && !cannot_group) {
    made.detail +=
        "A thread that drives several ranks must make their calls in one ncclpp::group, or the "
        "first waits for the others for ever.";
  }
  if (on_host && (is_collective(call.kind) || is_transfer(call.kind)) && !connects(call.kind)) {
    made.detail = text(trimmed(made.detail),
                       " If a rank is only late, call set_timeout before this call: it blocked on "
                       "the host, where the limit of a later wait() does not reach.");
  }
  made.detail = std::string{trimmed(made.detail)};
  if (!made.detail.empty()) made.message += ' ' + made.detail;
  return made;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
