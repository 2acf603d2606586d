#pragma once

/// \file
/// Waiting for one call, by the CUDA event that is recorded behind every call.

#include <ncclpp/collectives/communicator_base.hpp>

NCCLPP_BEGIN_NAMESPACE

/// One call, group or graph launch that a communicator has enqueued: see
/// communicator_base::last_work. Cheap to copy, and usable from any thread. Dropping it neither
/// waits nor cancels anything, and it may outlive the communicator.
///
/// done() and the waits throw the communicator's failure if that came before the call was seen to
/// finish, or if the ranks' calls differ. Inside a group they throw usage_error.
class work {
 public:
  /// Stands for no call, and so is done.
  work() noexcept = default;

  /// Whether the call has finished. Does not block.
  [[nodiscard]] bool done(call_site where = call_site::current()) const {
    return await({}, "done", where);
  }

  /// Blocks until the call has finished, under the communicator's deadline.
  void wait(call_site where = call_site::current()) const {
    (void)await(no_timeout, "wait", where);
  }

  /// The same, but gives up after `limit` and returns false. That fails nothing.
  [[nodiscard]] bool wait_for(std::chrono::milliseconds limit,
                              call_site where = call_site::current()) const {
    return await(limit, "wait_for", where);
  }

  /// Holds `object` until the call has finished, even if this `work` is dropped. It is destroyed by
  /// the first keep(), done() or wait on the communicator that finds the call finished, or else by
  /// the communicator's teardown, on a thread of ncclpp's. The memory of a buffer, arena or window
  /// is freed once later calls have finished too, and nothing waits for that. The destructor of a
  /// `registration` does wait for them.
  template <class Object>
  void keep(Object object, call_site where = call_site::current()) const {
    if (!state_) return;
    detail::comm_state& comm = detail::owned(state_, "keep", where);
    comm.owner->keep(comm, markers_, std::make_shared<Object>(std::move(object)));
  }

 private:
  friend communicator_base;
  friend stream_ref;

  work(detail::shared_state comm, detail::marker_range markers) noexcept
      : state_(std::move(comm)), markers_(markers) {}

  bool await(std::chrono::milliseconds limit, const char* operation, call_site where) const {
    if (!state_) return true;
    detail::comm_state& comm = detail::owned(state_, operation, where);
    return comm.owner->await_work(comm, markers_, limit, comm.context(operation, where));
  }

  detail::shared_state state_;
  detail::marker_range markers_;
};

inline work communicator_base::last_work(call_site where) const {
  detail::comm_state& comm = detail::owned(state_, "last_work", where);
  return {state_, comm.owner->last_work(comm, comm.context("last_work", where))};
}

inline void stream_ref::wait_for(const work& call, call_site where) const {
  if (!call.state_) return;
  detail::comm_state& comm = detail::owned(call.state_, "wait_for", where);
  comm.owner->order_behind_work(comm, call.markers_, state_, comm.context("wait_for", where));
}

NCCLPP_END_NAMESPACE
