#pragma once

#include <ncclpp/comm/child_state.hpp>
#include <ncclpp/comm/communicator.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_INLINE shared_state open_rank(const api_table& api, const unique_id& id, int rank, int size,
                                     device on, const options& settings, call_site where) {
  return open_state(api, {id, rank, size, on, settings, nullptr, {}, {"communicator", where}});
}

NCCLPP_INLINE shared_state adopt_state(const api_table& api, ncclComm_t handle,
                                       const options& settings, call_site where) {
  const error_context context{"communicator::adopt", where};
  opening open{context};
  check_options(settings, context);
  for (const auto& other : shared_watchdog().watched()) {
    if (other->owns(handle)) refuse(context, "a communicator owns this handle; release() it first");
  }
  const auto link = connect_to(api, handle, settings.connect_timeout, context);
  if (settings.blocking == false) link->nonblocking = true;
  shared_state state = open.add(link, settings, nullptr, {});
  open.finish();
  return state;
}

NCCLPP_INLINE void dispose(const shared_state& state, bool unwinding) noexcept {
  if (state && !in_forked_child() && !state->watch->teardown_begun)
    dispose_together({state->watch}, unwinding);
}

NCCLPP_INLINE void close_state(const comm_state& comm, call_site where) {
  close_together({comm.watch}, where);
}

NCCLPP_INLINE void let_go_of_handle(const comm_state& comm, call_site where) {
  const std::shared_ptr<monitor> watch = comm.watch;
  const error_context context = watch->link.context("release", where);
  refuse_inside_group(context);
  if (!begin_teardown(watch, where, /*keep_handle=*/true)) watch->throw_if_unusable(context);
  await_teardown({watch});
  // The wait above may have left the teardown's thread still using the handle.
  const bool done = watch->handle_gone.wait_for(std::chrono::seconds{1});
  watch->throw_if_failed();
  if (!done) refuse<timeout_error>(context, "NCCL or the driver has not returned");
}

NCCLPP_INLINE shared_state split_off(const shared_state& parent, int color, int key,
                                     const options* settings, call_site where) {
  const monitor& watch = owned(parent, "split", where);
  return split_state(*parent, color, key,
                     settings != nullptr ? *settings : watch.current_settings(), where);
}

NCCLPP_INLINE shared_state shrink_off(const shared_state& parent, std::vector<int> excluded,
                                      call_site where) {
  const options settings = owned(parent, "shrink", where).current_settings();
  return shrink_state(parent, std::move(excluded), settings, where);
}

NCCLPP_INLINE const std::vector<int>& previous_ranks_of(const shared_state& state,
                                                        call_site where) {
  return checked(state, "previous_ranks", where).previous_ranks;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
