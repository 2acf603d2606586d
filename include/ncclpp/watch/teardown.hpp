#pragma once

/// \file
/// Ending a communicator. Every step of it can block for ever, so it runs on a thread of its own,
/// and the owner waits only for as long as there is a reason to.

#include <ncclpp/watch/watchdog.hpp>

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <mutex>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// How long NCCL and the driver get once nothing is outstanding.
inline constexpr milliseconds teardown_grace{3000};

/// Waits, under the deadline, for all that NCCL has launched for the communicator.
inline void drain(monitor& m, const error_context& context) {
  ticket newest = 0;
  if (try_enter(m, /*teardown=*/true)) {
    const entered inside{m};
    // A fence, where `wait` would mark streams: they may hold later work that is not ours.
    const bool unwaited = !m.calls.take_unwaited(m.wait_streams) || !m.wait_streams.empty();
    m.wait_streams.clear();
    m.call_streams.clear();
    newest = mark_ends(m, unwaited || m.native_taken || m.captured_by_program, context);
  }
  await_marks(m, newest);
}

inline void deregister_all(monitor& m, const error_context& context) {
  std::unique_lock lock{m.link.registered_mutex};
  const std::vector<registered_memory> all = std::move(m.link.registered);
  lock.unlock();
  for (const registered_memory memory : all) {
    if (!m.failed()) settle(m, m.link.deregister(memory), "deregistering", context);
  }
}

inline void destroy_handle(monitor& m, const error_context& context) {
  const api_table& api = m.link.api;
  const ncclResult_t result = api.ncclCommDestroy(m.link.handle);
  if (result == ncclSuccess) return;
  m.fail(nccl_fault(api, result, "ncclCommDestroy", context));
  // It returned early: nothing is freed, and the group that it opened is still open.
  (void)api.ncclCommAbort(m.link.handle);
  (void)api.ncclGroupEnd();
}

inline void leave_channel(monitor& m) {
  if (!m.channel() || m.left) return;
  m.channel()->leave();
  m.left = true;
}

inline void end_in_good_order(monitor& m, bool keep_handle, const error_context& context) {
  if (!m.failed()) drain(m, context);
  m.drained.open();
  // The others must hear of a failure before they hear that this rank has left.
  if (m.failed()) return;
  leave_channel(m);
  m.retire_graphs();
  if (try_enter(m, /*teardown=*/true)) {
    const entered inside{m};
    deregister_all(m, context);
    if (!keep_handle && !m.failed()) {
      settle(m, m.link.api.ncclCommFinalize(m.link.handle), "ncclCommFinalize", context);
    }
  }
  if (m.failed() || !m.claim_handle()) return;
  m.nccl_gate.close();
  poll_until([&] { return m.callers_gone(); });
  if (!keep_handle) destroy_handle(m, context);
  m.handle_gone.open();
}

inline void run_teardown(monitor& m, bool keep_handle, call_site where) noexcept {
  const api_table& api = m.link.api;
  const error_context context = m.link.context("close", where);
  device_scope scope{api};
  try {
    scope.enter(m.link.device, context);
    const relaxed_capture relaxed{api};
    end_in_good_order(m, keep_handle, context);
  } catch (const std::exception& caught) {
    m.fail(fault_of(caught, context));
  }
  m.drained.open();
  if (m.failed()) {
    m.peers_warned.wait();
    leave_channel(m);
  }
  m.handle_gone.wait();
  m.events.destroy();
  m.scratch_gate.close();
  poll_until([&] { return m.scratch_gate.empty(); });
  m.link.free_helpers();
  m.keeps_stream.reset();
  outstanding_work().release_parked(m.link.device);
}

/// Returns false if it has begun already. With `keep_handle`, NCCL's communicator is left alive.
inline bool begin_teardown(const std::shared_ptr<monitor>& m, call_site where,
                           bool keep_handle = false) noexcept {
  if (m->teardown_begun.exchange(true)) return false;
  m->closing.open();
  const auto run = [m, keep_handle, where] {
    run_teardown(*m, keep_handle, where);
    m->finished.open();
    watchdog_bell().ring();
  };
  if (!start_thread("ncclpp-close", run)) run();
  return true;
}

inline bool is_freeing(const monitor& m) noexcept {
  return m.failed() ? m.flags_raised.is_open() : m.drained.is_open() && (m.left || !m.channel());
}

/// Whether freeing is waiting for another communicator's work. The last rank of a process frees
/// for all of them, so that work may be on any GPU.
inline bool is_crowded(const monitor& m) {
  return is_freeing(m) && outstanding_work().busy(m.link.size > 1 ? -1 : m.link.device);
}

NCCLPP_COLD inline void abandon(monitor& m, milliseconds waited) {
  if (m.abandoned.exchange(true)) return;
  const char* why = "NCCL or the driver has not returned";
  if (m.captured_by_program && !m.handle_gone.is_open()) {
    why = "NCCL waits until every graph that captured it is destroyed, and the program has one";
  } else if (is_crowded(m)) {
    why = "freeing memory waits for the GPU, where another communicator has unfinished work";
  } else if (m.link.size > 1 && !m.handle_gone.is_open()) {
    why = "NCCL has not returned, and may be waiting for the other ranks on this host to close";
  }
  log(text("abandoned the communicator of rank ", m.link.rank, " on GPU ", m.link.device, " after ",
           waited, ": ", why, ". It is freed in the background if that changes"));
}

/// Stops waiting for a teardown, and says so only if it then takes too long.
inline void leave_to_background(const std::shared_ptr<monitor>& m) noexcept {
  (void)start_thread("ncclpp-close", [m] {
    if (!m->finished.wait_for(teardown_grace)) abandon(*m, teardown_grace);
  });
}

/// Whether it has outstanding work, which the watchdog bounds.
inline bool is_working(const monitor& m) noexcept {
  return !m.failed() && !m.drained.is_open() && m.calls.busy();
}

/// When to leave a teardown to the background instead of waiting for it.
enum class patience {
  full,    ///< Never: the process is ending.
  normal,  ///< Behind another communicator's work, which may need this thread to go on or abort it.
  brief,   ///< Also soon after a failure, which the caller is waiting to throw.
};

/// Waits for teardowns that have begun. The grace runs only while none is working.
inline void await_teardown(const monitor_list& members, patience mood = patience::normal,
                           milliseconds grace = teardown_grace) noexcept {
  clock::time_point idle_since = clock::now();
  const auto any = [&](auto holds) { return std::any_of(members.begin(), members.end(), holds); };
  for (const auto& m : members) {
    while (!m->finished.wait_for(milliseconds{10})) {
      if (any([&](const auto& each) { return is_working(*each); })) {
        idle_since = clock::now();
      }
      const milliseconds waited = elapsed_since(idle_since);
      const bool may_go = mood != patience::full && waited >= milliseconds{100} &&
                          !any([](const auto& each) { return !is_freeing(*each); });
      if (may_go && (is_crowded(*m) || (mood == patience::brief && m->failed()))) {
        leave_to_background(m);
        break;
      }
      if (waited >= grace) {
        // NCCL waits for the other ranks on this host to close, and they may do so in any order.
        const milliseconds extra = (std::max)(grace + milliseconds{700} - waited, milliseconds{});
        if (m->failed() || !m->left || m->captured_by_program) {
          abandon(*m, waited);
        } else if (!m->channel()->peers_busy() && !m->finished.wait_for(extra)) {
          abandon(*m, elapsed_since(idle_since));  // the last of them did not leave just now
        }
        break;
      }
    }
    if (m->failed()) m->cause().orphaned = true;
  }
}

/// Whether exit() has begun on the main thread, whose thread-locals it destroys before any static.
NCCLPP_SHARED inline std::atomic<bool> main_thread_ended{false};

/// Closes what is still open when the process exits, while CUDA is still there.
inline void close_at_exit() noexcept {
  // A handler that exits wants the kernels to stay stuck.
  if (in_forked_child() || thread_scopes.in_failure_handler) return;
  exiting_thread = std::this_thread::get_id();
  monitor_list open;
  for (const auto& m : shared_watchdog().watched()) {
    m->limits.hurry();
    begin_teardown(m, {});
    if (!m->abandoned) open.push_back(m);
  }
  await_teardown(open, patience::full, milliseconds{2500});
}

/// Call it after CUDA and NCCL have started, so that it runs before their exit handlers.
NCCLPP_SHARED inline void close_at_exit_from_now_on() noexcept {
  [[maybe_unused]] static const int once = std::atexit(close_at_exit);
  // Statics made from now on are destroyed before that handler runs.
  if (syscall(SYS_gettid) != getpid()) return;
  thread_local const at_scope_exit sentinel{+[] { main_thread_ended = true; }};
}

}  // namespace detail
NCCLPP_END_NAMESPACE
