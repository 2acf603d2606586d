#pragma once

#include <ncclpp/comm/call_request.hpp>
#include <ncclpp/watch/history.hpp>

#include <chrono>
#include <memory>
#include <optional>

NCCLPP_BEGIN_NAMESPACE

/// The member functions that communicators and references to them have in common, one family to a
/// class. Not for use by name.
///
/// Unless it says otherwise, each of them may be called from any thread (on a borrowed handle, from
/// one at a time), and throws usage_error on an empty or closed communicator. Only what describes
/// it (rank, size, device, stream, timeout, history, previous_ranks) still answers after close().
namespace members {

/// Identity, waiting and failure.
class control {
 public:
  /// This rank, from 0.
  [[nodiscard]] int rank(call_site where = call_site::current()) const;

  /// The number of ranks.
  [[nodiscard]] int size(call_site where = call_site::current()) const;

  /// This rank's GPU.
  [[nodiscard]] ncclpp::device device(call_site where = call_site::current()) const;

  /// The stream of calls that name none. It does not order itself against the default stream, and
  /// lives until the communicator is destroyed. A borrowed handle has none: usage_error.
  [[nodiscard]] stream_ref stream(call_site where = call_site::current()) const;

  /// NCCL's handle, for raw calls. From now on a failure frees it only in close() or the
  /// destructor, and calls are no longer compared between ranks unless options::check_calls is set.
  [[nodiscard]] ncclComm_t native(call_site where = call_site::current()) const;

  /// Whether it refers to a communicator that has not been closed.
  explicit operator bool() const noexcept;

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
  void check(call_site where = call_site::current()) const;

  /// Whether it has failed. Never throws.
  [[nodiscard]] bool failed() const noexcept;

  /// Fails it with aborted_error, which wakes blocked callers and frees its kernels, and tells the
  /// other ranks. Returns without waiting for that. Does nothing if it is empty, closed or has
  /// failed. A borrowed handle is not ours to abort: usage_error.
  void abort(call_site where = call_site::current()) const;

  /// How long outstanding work may make no progress.
  [[nodiscard]] std::chrono::milliseconds timeout(call_site where = call_site::current()) const;

  /// Changes that, for outstanding work too. Throws usage_error unless it is positive.
  void set_timeout(std::chrono::milliseconds timeout, call_site where = call_site::current()) const;

  /// Changes how long a split or shrink may take. Throws usage_error on a borrowed handle.
  void set_connect_timeout(std::chrono::milliseconds timeout,
                           call_site where = call_site::current()) const;

  /// Its latest calls. Works after a failure and after close(). Throws usage_error on a borrowed
  /// handle, which records nothing.
  [[nodiscard]] call_history history(call_site where = call_site::current()) const;

 protected:
  /// \cond
  friend detail::access;

  control() noexcept = default;
  explicit control(detail::shared_state state) noexcept : state_(std::move(state)) {}
  ~control() = default;  // Protected in each of these classes, so that an owner cannot be sliced.

  void wait_for(const detail::stream_choice& chosen, std::optional<std::chrono::milliseconds> limit,
                call_site where) const;

  detail::shared_state state_;
  /// \endcond
};

}  // namespace members
NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/comm/control.ipp>
#endif
