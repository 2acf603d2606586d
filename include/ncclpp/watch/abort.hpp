#pragma once

/// \file
/// What follows a failure, on a thread of its own.
///
/// NCCL's documented way to a timeout is a non-blocking communicator, which starts a thread for
/// every call. A blocking one can be freed too, in two phases: inside a group ncclCommAbort only
/// raises the abort flags, which makes every stuck call and kernel return, and ncclGroupEnd does
/// the freeing, once no thread is inside NCCL any more.

#include <ncclpp/watch/monitor.hpp>

#include <algorithm>
#include <memory>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Whether releasing the kernels of `failed` would hand `other` garbage.
inline bool is_downstream(const monitor& other, const monitor& failed) {
  if (other.kin.abort_flags == failed.kin.abort_flags) return true;
  const auto streams = other.calls.busy_streams();
  return std::any_of(streams.begin(), streams.end(), [&](const auto& busy) {
    return failures().spoils(failed.cause(), busy.stream, busy.since);
  });
}

inline void run_failure_handler(const monitor& m) noexcept {
  thread_scopes.in_failure_handler = true;
  try {
    try {
      throw_fault(m.cause().cause);
    } catch (const error& failure) {
      m.settings().on_failure(failure);
    }
  } catch (...) {
    log("the failure handler threw an exception, which is ignored");
  }
}

/// Runs the failure handler, unless a teammate has, and waits for it for a bounded time.
inline void sound_alarm(const std::shared_ptr<monitor>& m) {
  failure_alarm& alarm = *m->kin.alarm;
  if (!alarm.armed || !m->settings().on_failure) return;
  if (alarm.started.exchange(true)) return alarm.finished.wait();
  const auto handle = [m] {
    run_failure_handler(*m);
    m->kin.alarm->finished.open();
  };
  if (!start_thread("ncclpp-handler", handle)) handle();
  if (!alarm.finished.wait_for(handler_limit)) {
    log(text("the failure handler has not returned after ", handler_limit, "; aborting anyway"));
    alarm.finished.open();
  }
}

/// Tells the other ranks. The first news decides the verdict, so a teammate that knows the cause at
/// first hand speaks before one that does not.
inline void announce_failure(const monitor& m, const monitor_list& others) {
  if (!m.channel()) return;
  const failure& own = m.cause();
  if (!own.second_hand) return m.channel()->announce(own.cause);
  for (const auto& other : others) {
    const bool teammate = m.kin.clique != 0 && other->kin.clique == m.kin.clique;
    if (teammate && other->channel() && other->failed() && !other->cause().second_hand) {
      other->channel()->announce(other->cause().cause);
    }
  }
  m.channel()->announce({fault_kind::peer_lost, own.cause.message});
}

/// An aborted kernel signals its neighbours, which then finish with garbage. So all who can be
/// told are told before any flag goes up.
inline void warn_everybody(const std::shared_ptr<monitor>& m, const monitor_list& others) {
  monitor_list downstream;
  for (const auto& other : others) {
    if (other == m || !is_downstream(*other, *m)) continue;
    other->inherit(m->cause().cause, m->cause().cancelled);
    if (other->failed()) downstream.push_back(other);
  }
  announce_failure(*m, others);
  sound_alarm(m);
  m->cause().handled.open();
  // Once this rank is ready its peers abort, which releases its kernel too. So the ranks of the
  // communicators behind it come first. Not for long, because two can be behind each other.
  const auto warned = [](const auto& other) { return other->peers_warned.is_open(); };
  poll_until([&] { return std::all_of(downstream.begin(), downstream.end(), warned); },
             warning_patience);
  if (m->channel()) m->channel()->await_release();
  m->peers_warned.open();
  for (const auto& other : downstream) other->peers_warned.wait_for(handler_limit);
}

inline void abort_handle(monitor& m) {
  const api_table& api = m.link.api;
  const auto callers_gone = [&] { return m.callers_gone(); };
  const auto enter_gpu = [&] { succeeded(api, api.cudaSetDevice(m.link.device)); };
  m.nccl_gate.close();
  poll_until([&] { return m.handle_known.is_open() || callers_gone(); });
  if (m.link.handle == nullptr) return;

  const bool two_phases =
      m.link.version >= since::grouped_abort && api.ncclGroupStart() == ncclSuccess;
  // The callers of a non-blocking communicator only poll, and leave by themselves.
  if (m.link.nonblocking || !two_phases) poll_until(callers_gone, milliseconds{1000});
  if (!two_phases) {
    enter_gpu();
    m.retire_graphs();
  }
  // No CUDA call comes before this one in two phases: the driver may be blocked until it is made.
  ncclResult_t result = api.ncclCommAbort(m.link.handle);
  m.flags_raised.open();

  poll_until(callers_gone);
  if (two_phases) {
    enter_gpu();
    m.retire_graphs();
    // The program may be inside NCCL where the gate cannot see it: for as long as it likes with the
    // native handle, and otherwise only until a group of its own, now released, has ended.
    m.closing.wait_for(m.native_taken ? no_timeout : milliseconds{1000});
    const relaxed_capture relaxed{api};
    const ncclResult_t freed = api.ncclGroupEnd();
    if (result == ncclSuccess) result = freed;
  }
  if (result == ncclSuccess) return;
  log(nccl_fault(api, result, "ncclCommAbort", m.link.context("abort", {})).message);
}

/// `others` are all the communicators in the process.
inline void run_abort(const std::shared_ptr<monitor>& m, monitor_list others) noexcept {
  warn_everybody(m, others);
  others.clear();
  const bool ours = m->claim_handle();
  if (ours) abort_handle(*m);
  m->flags_raised.open();
  if (ours) m->handle_gone.open();
}

}  // namespace detail
NCCLPP_END_NAMESPACE
