#pragma once

/// \file
/// What close(), a destructor and exit() do: begin the teardown, and wait for it only for as long
/// as there is a reason to.

#include <ncclpp/detail/runtime/teardown.hpp>

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// How long NCCL and the driver get once no work is outstanding.
inline constexpr milliseconds teardown_grace{3000};

/// Whether all that is left is to free its resources.
inline bool is_freeing(const owned_comm& comm) noexcept {
  if (comm.failed()) return comm.flags_raised.is_open();
  return has_ended_in_order(comm);
}

/// Whether the freeing waits for the work of another communicator. The last rank in a process frees
/// for all its ranks, so that work may be on any GPU.
inline bool is_behind_other_work(const owned_comm& comm) {
  return is_freeing(comm) && registry().busy(comm.size > 1 ? -1 : comm.device);
}

/// Logs, once, that nobody waits for the teardown any more.
NCCLPP_COLD inline void abandon(owned_comm& comm, milliseconds waited) noexcept {
  if (comm.abandoned.exchange(true)) return;
  const char* why = "NCCL or the driver has not returned";
  if (comm.abort_meets_call) {
    why = "a call is still running on the GPU, which the abort could not stop";
  } else if (comm.captured_by_program && !comm.handle_gone.is_open()) {
    why = "NCCL waits until every graph that captured it is destroyed, and the program has one";
  } else if (is_behind_other_work(comm)) {
    why = "freeing memory waits for the GPU, where another communicator has unfinished work";
  } else if (comm.size > 1 && !comm.handle_gone.is_open()) {
    why = "NCCL has not returned, and may be waiting for the other ranks on this host to close";
  }
  if_memory_allows([&] {
    log_without_blocking(text("abandoned the communicator of rank ", comm.rank, " on GPU ",
                              comm.device, " after ", waited, ": ", why,
                              ". It is freed in the background if that changes"));
  });
}

/// Stops waiting for a teardown, and logs that only if it then takes too long.
inline void leave_to_background(const std::shared_ptr<owned_comm>& comm) noexcept {
  if_memory_allows([&] {
    (void)start_task([comm] {
      if (!comm->finished.wait_for(teardown_grace)) abandon(*comm, teardown_grace);
    });
  });
}

/// For a teardown that has outlasted its grace in good order. NCCL waits for the other ranks on
/// this host to close, which they may do much later, and that is worth no log line. If the last has
/// only just closed, NCCL gets `extra` time. After that, one of them must have aborted or died.
NCCLPP_COLD inline bool ends_with_neighbours(owned_comm& comm, milliseconds extra) noexcept {
  bool busy = false;
  if_memory_allows([&] { busy = comm.channel->peers_busy(); });
  if (busy || comm.finished.wait_for(extra)) return true;
  comm.neighbour_gone = true;
  return comm.finalizing && comm.finished.wait_for(milliseconds{500});
}

/// Whether options::stop is set, and the other ranks have been told all that they need. The rest of
/// the teardown may wait for a frozen rank, or for an init that is stuck inside NCCL.
inline bool may_leave_on_stop(const owned_comm& comm) noexcept {
  if (!is_set(comm.stop)) return false;
  return comm.failed() ? comm.failure_state().handled.is_open() : has_ended_in_order(comm);
}

/// When to leave a teardown to the background before its grace has passed.
enum class stop_waiting : std::uint8_t {
  never,  ///< For exit(), after which there is no background.
  /// When it waits for another communicator's work, which may need this thread to finish or abort.
  behind_other_work,
  also_after_failure,  ///< That, and soon after a failure, which the caller is waiting to throw.
};

/// Counts the rounds of await_teardown, so that exit() can tell a long wait from a blocked one.
NCCLPP_SHARED inline std::atomic<unsigned> teardown_rounds{0};

/// Waits for teardowns that have begun. The grace runs only while none of them has outstanding
/// work, because the watchdog bounds that.
NCCLPP_COLD inline void await_teardown(const comm_list& comms,
                                       stop_waiting when = stop_waiting::behind_other_work,
                                       milliseconds grace = teardown_grace) noexcept {
  clock::duration idle_since = running_time.now();
  const auto idle_time = [&] {
    return std::chrono::duration_cast<milliseconds>(running_time.now() - idle_since);
  };
  for (const auto& comm : comms) {
    while (!comm->finished.wait_for(milliseconds{10})) {
      ++teardown_rounds;
      if (when != stop_waiting::never && comm->abort_held && abort_must_wait(*comm)) break;
      bool all_freeing = true;
      for (const auto& each : comms) {
        const bool working = !each->failed() && !each->drained.is_open() && each->calls.busy();
        if (working) idle_since = running_time.now();
        all_freeing = all_freeing && is_freeing(*each);
      }
      const milliseconds waited = idle_time();
      const bool may_stop =
          when != stop_waiting::never && waited >= milliseconds{100} && all_freeing;
      const bool must_throw = comm->failed() && when == stop_waiting::also_after_failure;
      const bool stopped = when != stop_waiting::never && may_leave_on_stop(*comm);
      if (stopped || (may_stop && (must_throw || is_behind_other_work(*comm)))) {
        leave_to_background(comm);
        break;
      }
      // This thread may be the one to close that rank, and will then wait for this teardown too.
      // A version that is not known to have the barrier gets time to finish by itself.
      const bool in_barrier = comm->finalizing && (comm->version >= since::finalize_barrier ||
                                                   waited >= milliseconds{400});
      if (may_stop && in_barrier && registry().has_open_sibling(*comm)) break;
      if (waited < grace) continue;
      const milliseconds extra = (std::max)(grace + milliseconds{700} - waited, milliseconds{});
      const bool in_order = !comm->failed() && comm->left_channel && !comm->captured_by_program;
      if (!in_order || !ends_with_neighbours(*comm, extra)) abandon(*comm, idle_time());
      break;
    }
    if (comm->failed()) comm->failure_state().comm_gone = true;
    const std::lock_guard watchdog_is_not_reading{registry().mutex};
    comm->stop = nullptr;
  }
}

/// Those that were closed earlier and wait for `comms`: their siblings, which NCCL holds back, and
/// aborts that could reach them. Without memory, some may be left out.
inline comm_list waiting_for(const comm_list& comms) noexcept {
  comm_list found;
  for (std::size_t place = 0; const auto other = registry().next(place);) {
    bool waits = false;
    for (const auto& comm : comms) {
      waits = waits || (other->finalizing && comm->may_be_sibling_of(*other)) ||
              (other->abort_held && other->closed() && comm->may_share_abort_flags(*other));
    }
    if (waits && !other->abandoned) if_memory_allows([&] { found.push_back(other); });
  }
  return found;
}

/// Ends communicators together. Returns whether it began the teardown of any.
inline bool end_together(const comm_list& comms, stop_waiting when, call_site where) {
  const comm_list waiting = waiting_for(comms);
  comm_list begun;
  begun.reserve(comms.size());
  for (const auto& comm : comms) {
    if (begin_teardown(comm, where)) begun.push_back(comm);
  }
  if (begun.empty()) return false;
  await_teardown(begun, when);
  if (begun.back()->finished.is_open()) await_teardown(waiting, when);
  return true;
}

/// What close() does.
inline void close_together(const comm_list& comms, call_site where) {
  if (in_forked_child()) return;
  const error_context context{"close", where};
  refuse_inside_group(context);
  for (const auto& comm : comms) {
    if (comm->usable() && comm->calls.has_unmarked() && in_raw_group()) {
      refuse_inside_raw_group(context);
    }
  }
  if (current_thread.capture != nullptr) refuse(context, "this waits, and cannot be captured");
  stop_waiting when = stop_waiting::also_after_failure;
  for (const auto& comm : comms) {
    if (comm->failed()) when = stop_waiting::behind_other_work;
  }
  if (end_together(comms, when, where)) throw_first_cause(comms);
}

/// Whether exit() has begun on the main thread. It destroys that thread's thread-locals first.
NCCLPP_SHARED inline std::atomic<bool> main_thread_ended{false};

/// What a destructor does. During unwinding the ranks may be waiting for each other in calls that
/// will never be matched, so then it aborts instead of waiting.
inline void destroy_together(const comm_list& comms, bool unwinding) noexcept {
  release_when_unused([comms, unwinding] {
    comm_list unwound;
    for (const auto& comm : comms) {
      if (unwinding && !comm->closed()) unwound.push_back(comm);
      if (main_thread_ended) comm->limits.shorten_for_exit();
    }
    if (!unwound.empty()) {
      abort_together(unwound, unwinding_in_words(), /*cancelled=*/true, {});
    }
    end_together(comms, stop_waiting::behind_other_work, {});
  });
}

inline void close_all() noexcept {
  comm_list open;
  for (const auto& comm : registry().snapshot()) {
    comm->limits.shorten_for_exit();
    begin_teardown(comm, {});
    if (!comm->abandoned) open.push_back(comm);
  }
  await_teardown(open, stop_waiting::never, /*grace=*/milliseconds{2500});
}

/// Waits for a thread that is in await_teardown, until that has stood still for longer than any of
/// its rounds can take.
inline void await_while_polling(const latch& done) noexcept {
  unsigned rounds = teardown_rounds;
  for (int unchanged = 0; unchanged < 25 && !done.wait_for(milliseconds{100});) {
    const unsigned now = teardown_rounds;
    unchanged = now == rounds ? unchanged + 1 : 0;
    rounds = now;
  }
}

/// Closes what is still open when the process exits, while CUDA still works.
inline void close_at_exit() noexcept {
  if (in_forked_child()) return;
  if (current_thread.in_failure_handler) {
    // Its abort would release the stuck kernels if this took long, so it waits for no teardown.
    exit_gate.close();
    return await_dumps(handler_dump_limit);
  }
  exiting_thread = pthread_self();
  // If exit() comes from a signal handler, this thread may hold any of ncclpp's locks, for ever.
  std::shared_ptr<latch> closed;
  if_memory_allows([&] { closed = start_awaitable_task(&close_all); });
  closed ? await_while_polling(*closed) : close_all();
  exit_gate.close();
  await_dumps(exit_dump_limit);
  await_exit_gate(teardown_grace);
}

/// Call it after CUDA and NCCL have started, so that close_at_exit runs before their exit handlers.
NCCLPP_SHARED inline void register_close_at_exit() noexcept {
  [[maybe_unused]] static const int once = std::atexit(close_at_exit);
  // A later exit handler is making a communicator. close_at_exit runs again when that returns.
  if (!exit_gate.is_open() && exiting_thread == pthread_self() && std::atexit(close_at_exit) == 0) {
    exit_gate.reopen();
  }
  // A static that is made from now on is destroyed before close_at_exit runs, so its destructor
  // needs another way to tell that the process is exiting.
  if (syscall(SYS_gettid) != getpid()) return;
  thread_local const at_scope_exit sentinel{+[] { main_thread_ended = true; }};
}

}  // namespace detail
NCCLPP_END_NAMESPACE
