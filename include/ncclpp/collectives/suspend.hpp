#pragma once

/// \file
/// Wraps `ncclCommSuspend(comm, flags)`, `ncclCommResume(comm)` and
/// `ncclCommMemStats(comm, statistic, &value)`.
///
/// NCCL lets a call on a suspended communicator run on memory that is gone. Here suspension is a
/// bit in comm_state::flags, which every call tests anyway.

#include <ncclpp/collectives/communicator_base.hpp>

NCCLPP_BEGIN_NAMESPACE

/// The GPU memory that NCCL holds for one rank of a communicator, in bytes. It grows as ranks
/// connect, and leaves out buffers, arenas and windows.
struct memory_usage {
  std::size_t total = 0;        ///< What it holds now, which is the sum of the next two.
  std::size_t persistent = 0;   ///< What it keeps while it is suspended.
  std::size_t suspendable = 0;  ///< What suspend() would give back.
  std::size_t released = 0;     ///< What suspend() has given back, and resume() will need.
};

namespace detail {

// NCCL_SUSPEND_MEM and the values of ncclCommMemStat_t, which older headers lack.
inline constexpr int suspend_memory = 1;
inline constexpr int stat_suspendable = 0;
inline constexpr int stat_is_suspended = 1;
inline constexpr int stat_persistent = 2;

inline bool has_memory_manager(const comm_state& comm) noexcept {
  return comm.version >= since::suspend && comm.api.ncclCommSuspend != nullptr &&
         comm.api.ncclCommResume != nullptr && comm.api.ncclCommMemStats != nullptr;
}

NCCLPP_COLD inline void require_memory_manager(const comm_state& comm,
                                               const error_context& context) {
  require_nccl(since::suspend, comm.version, context.operation, context);
  if (has_memory_manager(comm)) return;
  refuse<unsupported_error>(context, "the Api lacks NCCL's functions for suspending");
}

/// Asks NCCL, which also knows of raw calls. No other thread may be using the handle.
inline bool is_suspended_in_nccl(const comm_state& comm) noexcept {
  std::uint64_t suspended = 0;
  return has_memory_manager(comm) &&
         comm.api.ncclCommMemStats(comm.handle, stat_is_suspended, &suspended) == ncclSuccess &&
         suspended != 0;
}

/// A suspend or a resume of one communicator, in steps, so that those of several can be combined.
class suspension_change {
 public:
  /// Makes the checks that do not depend on whether the communicator is suspended.
  NCCLPP_COLD suspension_change(const shared_state& state, call_kind kind, call_site where)
      : comm_(owned(state, name_of(kind), where)),
        kind_(kind),
        context_(comm_.context(name_of(kind), where)) {
    comm_.owner->check(comm_, context_);
    require_memory_manager(comm_, context_);
    refuse_inside_group(context_);
    if (in_raw_group()) refuse(context_, "this waits, and cannot be inside an ncclGroupStart");
    if (current_thread.capture != nullptr) refuse(context_, "this waits, and cannot be captured");
  }

  [[nodiscard]] bool is_needed() const noexcept {
    return comm_.suspended() != (kind_ == call_kind::suspend);
  }

  /// For when it is not needed. `what` is "communicator", "team" or "mesh".
  [[noreturn]] void refuse_repeat(const char* what) const {
    refuse(context_, "the ", what,
           kind_ == call_kind::suspend ? " is suspended already" : " is not suspended");
  }

  /// The call to NCCL. The communicator's work must have finished.
  [[nodiscard]] setup_call call() const {
    const bool suspends = kind_ == call_kind::suspend;
    return {kind_, suspends ? "ncclCommSuspend" : "ncclCommResume", context_.where,
            [&comm = comm_, suspends] { return change(comm, suspends); }};
  }

  /// Follows the call, unless that has failed the communicator.
  void throw_if_refused() const {
    if (!is_needed()) return;
    refuse(context_,
           "NCCL refuses this for a communicator that shares its resources with another, through "
           "options::split_share or shrink_share. It says: ",
           comm_.api.ncclGetLastError(nullptr));
  }

  /// All the steps.
  NCCLPP_COLD void run() const {
    comm_.ops.wait(comm_, nullptr, std::nullopt, context_);
    comm_.ops.run_setup(comm_, call());
    throw_if_refused();
  }

 private:
  /// This runs under the call lock, so no call comes between NCCL's change and that of the flag.
  static ncclResult_t change(comm_state& comm, bool suspends) noexcept {
    ncclResult_t result = ncclSuccess;
    if (is_suspended_in_nccl(comm) != suspends) {
      result = suspends ? comm.api.ncclCommSuspend(comm.handle, suspend_memory)
                        : comm.api.ncclCommResume(comm.handle);
    }
    // NCCL gives this before it changes anything, so it does not have to fail the communicator.
    if (result == ncclInvalidUsage) return ncclSuccess;
    if (suspends) {
      comm.flags |= comm_state::suspended_flag;
    } else if (!is_error(result)) {
      comm.flags &= ~comm_state::suspended_flag;
    }
    return result;
  }

  comm_state& comm_;
  call_kind kind_;
  error_context context_;
};

inline void change_suspension(const shared_state& state, call_kind kind, call_site where) {
  const suspension_change change{state, kind, where};
  if (!change.is_needed()) change.refuse_repeat("communicator");
  change.run();
}

}  // namespace detail

inline void communicator_base::suspend(call_site where) const {
  detail::change_suspension(state_, call_kind::suspend, where);
}

inline void communicator_base::resume(call_site where) const {
  detail::change_suspension(state_, call_kind::resume, where);
}

inline memory_usage communicator_base::memory_use(call_site where) const {
  detail::comm_state& comm = detail::checked(state_, "memory_use", where);
  const error_context context = comm.context("memory_use", where);
  detail::require_memory_manager(comm, context);
  const auto bytes = [&](int statistic) {
    std::uint64_t value = 0;
    NCCLPP_CALL(comm.api, context, ncclCommMemStats, comm.handle, statistic, &value);
    return std::size_t{value};
  };
  memory_usage found;
  const auto ask = [&] {
    found.persistent = bytes(detail::stat_persistent);
    // NCCL goes on counting what it has given back.
    (detail::is_suspended_in_nccl(comm) ? found.released : found.suspendable) =
        bytes(detail::stat_suspendable);
    found.total = found.persistent + found.suspendable;
  };
  comm.owner != nullptr ? comm.owner->query(comm, ask, context) : ask();
  return found;
}

NCCLPP_END_NAMESPACE
