#pragma once

/// \file
/// The call path: hands checked calls to NCCL, under the deadline where there is a watchdog.

#include <ncclpp/comm/comm_state.hpp>
#include <ncclpp/comm/nccl_calls.hpp>
#include <ncclpp/watch/watched_call.hpp>

#include <algorithm>
#include <functional>
#include <optional>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// One communicator's share of a group, or a single call.
struct batch {
  batch(comm_state& of, call_range made) noexcept
      : comm(&of),
        link(*of.link),
        watch(of.watch.get()),
        calls(made),
        context(link.context(name_of(made.first->kind), made.first->where)) {}

  comm_state* comm;
  connection& link;
  monitor* watch;  ///< Null for a borrowed handle.
  call_range calls;
  error_context context;
  bool entered = false;
  bool captured = false;
  bool bridged = false;
};

/// Issues batches together. With a `group`, which the caller has begun, it ends that. `Alone` says
/// that there is one batch, which spares the usual call a dozen loops.
template <bool Alone>
class issue {
 public:
  issue(batch* first, std::size_t count, nccl_group* group) noexcept
      : first_(first),
        last_(first + count),
        group_(group),
        gpu_(first->link.api),
        direct_(Alone && first->link.direct.applies()) {
    for_each_watched([this](batch&, monitor&) { watched_ = true; });
    if (direct_) gpu_.assume(first->comm->device);
  }
  issue(const issue&) = delete;
  issue& operator=(const issue&) = delete;

  ~issue() {
    if (!watched_) return;
    for_each_watched([](batch& b, monitor& m) {
      if (b.entered) leave(m);
    });
    if (!handed_over_) linger_all();
  }

  void run() {
    if (watched_) {
      hand_over_watched();
    } else {
      or_fail_all([this] { hand_over(); });
    }
    if (error_ || any_failed()) throw_failure();
  }

 private:
  void hand_over_watched() {
    // Until `begin`, a refusal leaves every communicator as it was.
    enter_all();
    for_each_watched([&](batch& b, monitor& m) {
      fail_on_device_fault(m, b.context, [&] {
        enter_gpu(b);
        b.captured = prepare(m, b.calls, stream_calls_of(b), b.context);
      });
    });
    or_fail_all([this] {
      for_each_watched([&](batch& b, monitor& m) {
        detail::begin(m, b.calls, b.captured);
        if (!is_lone_self_transfer()) tell_peers(m, b.calls);
        if (m.link.nonblocking) settle(m, ncclInProgress, "an earlier call", b.context);
      });
      for_each_watched([](batch&, monitor& m) { confirm_with_peers(m); });
      if (!any_failed()) hand_over();
      for_each_watched([&](batch& b, monitor& m) {
        enter_gpu(b);
        finish(m, stream_calls_of(b), b.context);
      });
    });
  }

  template <class Steps>
  void or_fail_all(Steps steps) {
    try {
      steps();
    } catch (const std::exception& caught) {
      fail_all(fault_of(caught, first_->context));
    }
  }

  NCCLPP_COLD void linger_all() noexcept {
    for_each_watched([](batch& b, monitor& m) {
      if (b.entered) linger(m);
    });
  }

  [[nodiscard]] batch* begin() const noexcept { return first_; }
  [[nodiscard]] batch* end() const noexcept { return Alone ? first_ + 1 : last_; }

  template <class Function>
  void for_each_watched(Function function) {
    for (batch& b : *this) {
      if (monitor* const m = b.watch) function(b, *m);
    }
  }

  void enter_gpu(const batch& b) {
    if (!gpu_.is_on(b.comm->device)) gpu_.enter(b.comm->device, b.context);
  }

  [[nodiscard]] stream_calls stream_calls_of(const batch& b) const noexcept {
    return direct_ ? b.link.direct.calls() : b.link.runtime_calls();
  }

  /// In address order, so that two threads cannot each hold what the other needs.
  void enter_all() {
    for (auto left = end() - begin(); left > 0; --left) {
      batch* next = nullptr;
      for_each_watched([&](batch& b, monitor& m) {
        if (!b.entered && (next == nullptr || std::less<>{}(&m, next->watch))) next = &b;
      });
      if (next == nullptr) return;
      enter(*next->watch, next->context);
      next->entered = true;
    }
  }

  bool any_failed() noexcept {
    bool found = false;
    for_each_watched([&](batch&, monitor& m) { found = found || m.failed(); });
    return found;
  }

  /// Right inside the program's own ncclGroupStart, and otherwise refused by NCCL.
  [[nodiscard]] bool is_lone_self_transfer() const noexcept {
    const pending_call& call = *first_->calls.first;
    return group_ == nullptr && is_transfer(call.kind) && call.peer == first_->comm->rank;
  }

  void hand_over() {
    const monitor* const traced = first_->watch;
    const call_tracer tracer = traced != nullptr ? traced->settings().tracer : call_tracer{};
    if (tracer.begin != nullptr) tracer.begin(*first_->calls.first, tracer.context);
    const at_scope_exit end_trace{[&] {
      if (tracer.end != nullptr) tracer.end(*first_->calls.first, tracer.context);
    }};

    ncclResult_t result = ncclSuccess;
    for (batch& b : *this) {
      enter_gpu(b);
      for (const pending_call& call : b.calls) {
        result = call_nccl(b.link, call, stream_for(b, call));
        // The communicators fail before the group ends, in case what NCCL has of it blocks.
        if (result != ncclSuccess && result != ncclInProgress) return nccl_failed(b, result);
      }
    }
    if (group_ != nullptr) result = group_->end();
    if (result != ncclSuccess && result != ncclInProgress) return group_failed(*first_, result);

    for (batch& b : *this) {
      if (result == ncclInProgress && !await_launch(b)) return;
      if (!b.bridged) continue;
      enter_gpu(b);
      b.link.leave_bridge(b.context);
    }
    handed_over_ = true;
  }

  static cudaStream_t stream_for(batch& b, const pending_call& call) {
    if (call.stream.handle != cudaStreamPerThread || !b.link.nonblocking) {
      return call.stream.handle;
    }
    b.bridged = true;
    return b.link.enter_bridge(b.context);
  }

  /// A non-blocking communicator has only begun the call. Returns whether it was launched.
  NCCLPP_COLD bool await_launch(batch& b) {
    b.link.nonblocking = true;
    const milliseconds limit = b.watch != nullptr ? no_timeout : b.comm->borrowed_timeout.load();
    const clock::time_point deadline = after(clock::now(), limit);
    const ncclResult_t result =
        b.link.settle([&] { return any_failed() || clock::now() >= deadline; });
    if (result == ncclSuccess) return true;
    if (result == ncclInProgress && !any_failed()) {
      fail_all({fault_kind::timeout,
                text(heading(b.context), "NCCL has not enqueued it after ", limit,
                     ". The communicator is borrowed: its owner must call ncclCommAbort"),
                b.context});
    } else {
      group_failed(b, result);
    }
    return false;
  }

  /// NCCL has one result for a whole group, and does not say whose it is. Only a lost GPU shows.
  NCCLPP_COLD void group_failed(batch& reporter, ncclResult_t result) {
    const auto elsewhere = [&](const batch& b) { return b.link.device != reporter.link.device; };
    if (std::none_of(begin(), end(), elsewhere)) return nccl_failed(reporter, result);
    gpu_.resync();
    for (batch& b : *this) {
      enter_gpu(b);
      const fault seen = communicator_fault(b.link, result, "the call", b.context);
      if (seen.kind == fault_kind::cuda) return nccl_failed(b, result);
    }
    nccl_failed(reporter, result, /*joint=*/true);
  }

  NCCLPP_COLD void nccl_failed(batch& b, ncclResult_t result, bool joint = false) {
    gpu_.resync();
    if (result == ncclInvalidUsage && is_lone_self_transfer() && !b.link.nonblocking) {
      error_ = fault{};
      unmatched_ = true;
      return;
    }
    // An abort makes a blocked call return an error, which is then no news.
    first_cause earlier{/*told=*/false};
    for_each_watched([&](batch&, monitor& m) { earlier.consider(m); });
    if (earlier.get() != nullptr) return fail_all(earlier.get()->cause);
    fault seen = communicator_fault(b.link, result, joint ? "its group" : "the call", b.context);
    seen.joint = joint;
    if (b.watch != nullptr) b.watch->report(seen);
    fail_all(b.watch != nullptr ? b.watch->cause().cause : seen);
  }

  /// NCCL drops a whole group for one error, so no communicator in it is in step any more.
  NCCLPP_COLD void fail_all(const fault& why) {
    if (!error_) error_ = why;
    for_each_watched([&](batch&, monitor& m) { m.inherit(why); });
  }

  [[noreturn]] NCCLPP_COLD void throw_failure() {
    first_cause first{/*told=*/true};
    for_each_watched([&](batch&, monitor& m) { first.consider(m); });
    if (first.get() != nullptr && !handed_over_) fail_all(first.get()->cause);
    if (group_ != nullptr) (void)group_->end();
    first.throw_if_any();
    if (!unmatched_) throw_fault(*error_);
    refuse(first_->context,
           "a rank's send to itself and the matching recv must be in one group; use send_recv");
  }

  batch* const first_;
  batch* const last_;
  nccl_group* const group_;
  device_scope gpu_;
  const bool direct_;  // The one GPU is current already.
  std::optional<fault> error_;
  bool watched_ = false;
  bool handed_over_ = false;
  bool unmatched_ = false;
};

inline void issue_batch(comm_state& comm, call_range calls, nccl_group* group) {
  batch alone{comm, calls};
  issue<true>{&alone, 1, group}.run();
}

NCCLPP_FLAT inline void issue_alone(comm_state& comm, pending_call& call) {
  issue_batch(comm, {&call, 1}, nullptr);
}

}  // namespace detail
NCCLPP_END_NAMESPACE
