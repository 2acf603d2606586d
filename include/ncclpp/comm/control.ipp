#pragma once

#include <ncclpp/comm/call_builder.hpp>
#include <ncclpp/comm/control.hpp>
#include <ncclpp/watch/watchdog.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace members {

NCCLPP_INLINE int control::rank(call_site where) const {
  return detail::checked(state_, "rank", where).rank;
}

NCCLPP_INLINE int control::size(call_site where) const {
  return detail::checked(state_, "size", where).size;
}

NCCLPP_INLINE ncclpp::device control::device(call_site where) const {
  return ncclpp::device{detail::checked(state_, "device", where).device};
}

NCCLPP_INLINE stream_ref control::stream(call_site where) const {
  const detail::comm_state& comm = detail::checked(state_, "stream", where);
  return detail::access::construct<stream_ref>(
      detail::choose_stream(comm, {}, comm.link->context("stream", where)));
}

NCCLPP_INLINE ncclComm_t control::native(call_site where) const {
  const detail::comm_state& comm = detail::checked(state_, "native", where);
  if (!comm.watch) return comm.link->handle;
  // An abort looks at the flag after the failure, so one of the two sees the other.
  const bool first = !comm.watch->native_taken.exchange(true);
  comm.watch->throw_if_unusable(comm.link->context("native", where));
  if (first && comm.watch->channel()) comm.watch->channel()->note_native();
  return comm.link->handle;
}

NCCLPP_INLINE control::operator bool() const noexcept {
  return state_ && !(state_->watch && state_->watch->closing.is_open());
}

NCCLPP_INLINE void control::check(call_site where) const {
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

NCCLPP_INLINE bool control::failed() const noexcept {
  if (!state_) return false;
  if (state_->watch) return state_->watch->failed();
  const ncclResult_t state = state_->link->state();
  return state != ncclSuccess && state != ncclInProgress;
}

NCCLPP_INLINE void control::abort(call_site where) const {
  if (!state_ || detail::in_forked_child()) return;
  detail::owned(state_, "abort", where);
  detail::abort_together({state_->watch}, detail::text("was aborted at ", where),
                         /*cancelled=*/false, where);
}

NCCLPP_INLINE std::chrono::milliseconds control::timeout(call_site where) const {
  return detail::checked(state_, "timeout", where).timeout();
}

NCCLPP_INLINE void control::set_timeout(std::chrono::milliseconds timeout, call_site where) const {
  detail::check_timeout(timeout, {"set_timeout", where});
  detail::comm_state& comm = detail::checked(state_, "set_timeout", where);
  if (comm.watch) comm.watch->throw_if_closed(comm.link->context("set_timeout", where));
  comm.timeout() = timeout;
}

NCCLPP_INLINE void control::set_connect_timeout(std::chrono::milliseconds timeout,
                                                call_site where) const {
  detail::check_timeout(timeout, {"set_connect_timeout", where});
  detail::monitor& m = detail::owned(state_, "set_connect_timeout", where);
  m.throw_if_closed(m.link.context("set_connect_timeout", where));
  m.limits.connect_timeout = timeout;
}

NCCLPP_INLINE call_history control::history(call_site where) const {
  const detail::monitor& watch = detail::owned(state_, "history", where);
  detail::shared_watchdog().catch_up(watch);
  const bool has_failed = watch.failed();
  return detail::access::construct<call_history>(watch.calls.history(), state_->rank, state_->size,
                                                 state_->device,
                                                 has_failed ? watch.cause().cause.message : "");
}

NCCLPP_INLINE void control::wait_for(const detail::stream_choice& chosen,
                                     std::optional<std::chrono::milliseconds> limit,
                                     call_site where) const {
  detail::comm_state& comm = detail::checked(state_, "wait", where);
  const error_context context = comm.link->context("wait", where);
  if (limit) detail::check_timeout(*limit, context);
  const detail::stream_info stream = detail::choose_stream(comm, chosen, context);
  comm.wait(chosen ? &stream : nullptr, limit, context);
}

}  // namespace members
NCCLPP_END_NAMESPACE
