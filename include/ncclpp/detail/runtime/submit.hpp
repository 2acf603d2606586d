#pragma once

/// \file
/// How an owned communicator's collectives, transfers and groups reach NCCL.

#include <ncclpp/detail/call/open_group.hpp>
#include <ncclpp/detail/runtime/tracked_call.hpp>

#include <functional>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

[[noreturn]] NCCLPP_COLD inline void throw_failure(batch_range batches, nccl_group* group) {
  // The group may still refer to the handles, so it ends while the call locks are held.
  if (group != nullptr) (void)group->end();
  first_cause first{/*to_throw=*/true};
  for (const batch& b : batches) {
    if (b.comm->owner != nullptr) first.consider(as_owned(*b.comm));
  }
  first.get()->raise();
}

/// launch_calls, between the two functions of the first communicator's options::tracer.
NCCLPP_COLD inline void launch_traced(batch_range batches, nccl_group* group, device_scope& gpu) {
  owned_comm& comm = as_owned(*batches.first->comm);
  const call_tracer& tracer = comm.settings.tracer;
  const call_record call = comm.calls.current();
  if (tracer.begin != nullptr) tracer.begin(call, tracer.context);
  const at_scope_exit end_trace{[&] {
    if (tracer.end != nullptr) tracer.end(call, tracer.context);
  }};
  launch_calls(batches, group, gpu);
}

/// Launches the batches under `call`, which tracks all of them that are owned.
inline void enqueue(tracked_call& call, batch_range batches, bool traced, nccl_group* group,
                    device_scope& gpu, open_group* stored = nullptr) {
  call.run([&] {
    NCCLPP_UNLIKELY(traced) ? launch_traced(batches, group, gpu)
                            : launch_calls(batches, group, gpu);
    if (stored != nullptr) stored->finish_steps(batches, gpu);
  });
  if (any_failed(batches)) throw_failure(batches, group);
}

/// The same as submit_owned, for calls that are not plain.
[[gnu::noinline]] inline void submit_any(owned_comm& comm, call_range calls, nccl_group* group) {
  call_lock lock = comm.lock(name_of(calls.first->kind), calls.first->where);
  const batch only{&comm, calls};
  device_scope gpu{comm.api};
  tracked_call call{comm, lock, calls, gpu};
  enqueue(call, {&only, 1}, comm.traced, group, gpu);
}

/// Takes the call lock, starts to track the calls, and hands them to NCCL.
NCCLPP_FLAT inline void submit_owned(comm_state& state, call_range calls, nccl_group* group) {
  owned_comm& comm = as_owned(state);
  if (NCCLPP_UNLIKELY(!comm.try_lock_for_plain_calls())) return submit_any(comm, calls, group);
  call_lock lock{comm.call_mutex, std::adopt_lock};
  if (NCCLPP_UNLIKELY(!tracked_call::are_plain(comm, *calls.first))) {
    lock.unlock();
    return submit_any(comm, calls, group);
  }
  tracked_call call{tracked_call::plain{}, comm, lock, calls};
  call.run_inline([&] { launch_plain(comm, calls, group); });
  if (NCCLPP_UNLIKELY(comm.has_failed())) {
    const batch only{&comm, calls};
    throw_failure({&only, 1}, group);
  }
}

/// The owned batch whose communicator has the lowest address above `after`, or else the end.
inline const batch* next_owned(batch_range batches, const comm_state* after = nullptr) noexcept {
  const std::less<const comm_state*> before;
  const batch* next = batches.end();
  for (const batch& b : batches) {
    if (b.comm->owner == nullptr || (after != nullptr && !before(after, b.comm))) continue;
    if (next == batches.end() || before(b.comm, next->comm)) next = &b;
  }
  return next;
}

/// Tracks `own`, then the owned batches that follow it in address order, and then enqueues.
inline void track_and_enqueue(const batch& own, batch_range batches, nccl_group& group,
                              device_scope& gpu, tracked_call* previous) {
  owned_comm& comm = as_owned(*own.comm);
  call_lock lock = comm.lock(name_of(own.calls.first->kind), own.calls.first->where);
  tracked_call call{comm, lock, own.calls, gpu, previous};
  const batch* const next = next_owned(batches, own.comm);
  if (next != batches.end()) return track_and_enqueue(*next, batches, group, gpu, &call);
  comm_state& first = *batches.first->comm;
  enqueue(call, batches, first.owner != nullptr && as_owned(first).traced, &group, gpu,
          open_group::current());
}

/// At least one of the batches is owned.
inline void submit_several_owned(batch_range batches, nccl_group& group) {
  device_scope gpu{batches.first->comm->api};
  track_and_enqueue(*next_owned(batches), batches, group, gpu, nullptr);
}

}  // namespace detail
NCCLPP_END_NAMESPACE
