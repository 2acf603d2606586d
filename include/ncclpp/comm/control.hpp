#pragma once

#include <ncclpp/comm/call_builder.hpp>
#include <ncclpp/watch/history.hpp>
#include <ncclpp/watch/watchdog.hpp>

#include <chrono>
#include <memory>
#include <optional>

NCCLPP_BEGIN_NAMESPACE

/// The member functions that communicators and references to them have in common, one family to a
/// class. Not for use by name.
///
/// Unless it says otherwise, each of them may be called from any thread (on a borrowed handle, from
/// one at a time), and throws usage_error on an empty or closed communicator. Only what describes
/// it (rank, size, device, stream, timeout, history) still answers after close().
namespace members {

/// Identity, waiting and failure.
class control {
 public:
  /// This rank, from 0.
  [[nodiscard]] int rank(call_site where = call_site::current()) const {
    return detail::checked(state_, "rank", where).rank;
  }

  /// The number of ranks.
  [[nodiscard]] int size(call_site where = call_site::current()) const {
    return detail::checked(state_, "size", where).size;
  }

  /// This rank's GPU.
  [[nodiscard]] ncclpp::device device(call_site where = call_site::current()) const {
    return ncclpp::device{detail::checked(state_, "device", where).device};
  }

  /// The stream of calls that name none. It does not order itself against the default stream, and
  /// lives until the communicator is destroyed. A borrowed handle has none: usage_error.
  [[nodiscard]] stream_ref stream(call_site where = call_site::current()) const {
    const detail::comm_state& comm = detail::checked(state_, "stream", where);
    return detail::access::construct<stream_ref>(
        detail::choose_stream(comm, {}, comm.link->context("stream", where)));
  }

  /// NCCL's handle, for raw calls. From now on a failure frees it only in close() or the
  /// destructor, and calls are no longer compared between ranks unless options::check_calls is set.
  [[nodiscard]] ncclComm_t native(call_site where = call_site::current()) const {
    const detail::comm_state& comm = detail::checked(state_, "native", where);
    if (!comm.watch) return comm.link->handle;
    // An abort looks at the flag after the failure, so one of the two sees the other.
    const bool first = !comm.watch->native_taken.exchange(true);
    comm.watch->throw_if_unusable(comm.link->context("native", where));
    if (first && comm.watch->channel()) comm.watch->channel()->note_native();
    return comm.link->handle;
  }

  /// Whether it refers to a communicator that has not been closed.
  explicit operator bool() const noexcept {
    return state_ && !(state_->watch && state_->watch->closing.is_open());
  }

  /// Blocks until all that it has enqueued is done, on whatever stream. Throws its failure, and
  /// usage_error in a group or capture, or on a borrowed handle.
  void wait(call_site where = call_site::current()) const { wait_for({}, {}, where); }

  /// The same, with `timeout` in place of the communicator's. Its passing fails the communicator.
  void wait(std::chrono::milliseconds timeout, call_site where = call_site::current()) const {
    wait_for({}, timeout, where);
  }

  /// Blocks until all that is on `stream` is done, under the deadline. This also covers raw NCCL
  /// calls and the program's own graphs. On a borrowed handle a timeout_error frees nothing.
  void wait(stream_ref stream, call_site where = call_site::current()) const {
    wait_for(stream, {}, where);
  }

  /// The same, with `timeout` in place of the communicator's.
  void wait(stream_ref stream, std::chrono::milliseconds timeout,
            call_site where = call_site::current()) const {
    wait_for(stream, timeout, where);
  }

  /// Throws its failure, if it has failed. Does not wait for the GPU.
  void check(call_site where = call_site::current()) const {
    const detail::comm_state& comm = detail::checked(state_, "check", where);
    const error_context context = comm.link->context("check", where);
    if (comm.watch) {
      comm.watch->throw_if_unusable(context);
      detail::look_for_async_error(*comm.watch);
      return comm.watch->throw_if_failed();
    }
    if (!failed()) return;
    detail::throw_fault(detail::asynchronous_fault(*comm.link, comm.link->state(), context));
  }

  /// Whether it has failed. Never throws.
  [[nodiscard]] bool failed() const noexcept {
    if (!state_) return false;
    if (state_->watch) return state_->watch->failed();
    const ncclResult_t state = state_->link->state();
    return state != ncclSuccess && state != ncclInProgress;
  }

  /// Fails it with aborted_error, which wakes blocked callers and frees its kernels, and tells the
  /// other ranks. Returns without waiting for that. Does nothing if it is empty, closed or has
  /// failed. A borrowed handle is not ours to abort: usage_error.
  void abort(call_site where = call_site::current()) const {
    if (!state_ || detail::in_forked_child()) return;
    owned("abort", where);
    detail::abort_together({state_->watch}, detail::text("was aborted at ", where),
                           /*cancelled=*/false, where);
  }

  /// How long outstanding work may make no progress.
  [[nodiscard]] std::chrono::milliseconds timeout(call_site where = call_site::current()) const {
    return detail::checked(state_, "timeout", where).timeout();
  }

  /// Changes that, for outstanding work too. Throws usage_error unless it is positive.
  void set_timeout(std::chrono::milliseconds timeout,
                   call_site where = call_site::current()) const {
    detail::check_timeout(timeout, {"set_timeout", where});
    detail::checked(state_, "set_timeout", where).timeout() = timeout;
  }

  /// Changes how long a split or shrink may take. Throws usage_error on a borrowed handle.
  void set_connect_timeout(std::chrono::milliseconds timeout,
                           call_site where = call_site::current()) const {
    detail::check_timeout(timeout, {"set_connect_timeout", where});
    owned("set_connect_timeout", where).limits.connect_timeout = timeout;
  }

  /// Its latest calls. Works after a failure and after close(). Throws usage_error on a borrowed
  /// handle, which records nothing.
  [[nodiscard]] call_history history(call_site where = call_site::current()) const {
    const detail::monitor& watch = owned("history", where);
    detail::shared_watchdog().catch_up(watch);
    const bool has_failed = watch.failed();
    return {watch.calls.history(), state_->rank, state_->size, state_->device,
            has_failed ? watch.cause().cause.message : ""};
  }

 protected:
  /// \cond
  friend detail::access;

  control() noexcept = default;
  explicit control(std::shared_ptr<detail::comm_state> state) noexcept : state_(std::move(state)) {}

  detail::monitor& owned(const char* operation, call_site where) const {
    const detail::comm_state& comm = detail::checked(state_, operation, where);
    const error_context context = comm.link->context(operation, where);
    if (!comm.watch) {
      detail::refuse(context, "this needs an owning communicator, and the handle is borrowed");
    }
    if (detail::in_forked_child()) comm.watch->throw_if_unusable(context);
    return *comm.watch;
  }

  void wait_for(const detail::stream_choice& chosen, std::optional<std::chrono::milliseconds> limit,
                call_site where) const {
    detail::comm_state& comm = detail::checked(state_, "wait", where);
    const error_context context = comm.link->context("wait", where);
    if (limit) detail::check_timeout(*limit, context);
    const detail::stream_info stream = detail::choose_stream(comm, chosen, context);
    if (comm.watch) return detail::wait(*comm.watch, chosen ? &stream : nullptr, limit, context);
    detail::wait_unwatched(*comm.link, stream, limit.value_or(comm.timeout()), context);
  }

  std::shared_ptr<detail::comm_state> state_;
  /// \endcond
};

}  // namespace members
NCCLPP_END_NAMESPACE
