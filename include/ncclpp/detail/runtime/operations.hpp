#pragma once

/// \file
/// Fills in the tables through which the light headers reach the runtime: see call/comm_state.hpp
/// and cuda/runtime_hooks.hpp.

#include <ncclpp/detail/call/group_order.hpp>
#include <ncclpp/detail/runtime/child.hpp>
#include <ncclpp/detail/runtime/comm_history.hpp>
#include <ncclpp/detail/runtime/exchange.hpp>
#include <ncclpp/detail/runtime/graph_launch.hpp>
#include <ncclpp/detail/runtime/single_call.hpp>
#include <ncclpp/detail/runtime/submit.hpp>

#include <functional>
#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {
namespace operation {

inline comm_list just(comm_state& comm) { return {as_owned(comm).shared_from_this()}; }

inline void throw_if_unusable(const comm_state& comm, const error_context& context) {
  static_cast<const owned_comm&>(comm).require_usable(context);
}

inline void diagnose_and_fail(comm_state& comm, const fault& seen) {
  as_owned(comm).diagnose_and_fail(seen);
}

inline void check(comm_state& comm, const error_context& context) {
  as_owned(comm).require_usable(context, comm_state::suspended_flag);
  if (!as_owned(comm).fail_if_reset()) poll_async_error(as_owned(comm));
  as_owned(comm).throw_if_failed();
}

inline void defer(comm_state& comm, call_range calls) { as_owned(comm).calls.defer(calls); }

inline void take_native(comm_state& state, const error_context& context) {
  owned_comm& comm = as_owned(state);
  // The flag is set before the check, and an abort reads it after the failure. So either this
  // throws, or the abort leaves the handle alive.
  comm.family.relatives->exposed = true;
  const bool first = !comm.native_taken.exchange(true);
  comm.require_usable(context, comm_state::suspended_flag);
  if (first && comm.channel) comm.channel->note_native();
}

inline void abort(comm_state& comm, std::string_view reason, call_site where) {
  abort_together(just(comm), aborted_in_words(reason, where), /*cancelled=*/false, where);
}

inline call_history history(comm_state& state) {
  owned_comm& comm = as_owned(state);
  the_watchdog().refresh(comm);
  return history_of(comm);
}

inline void find_peers(comm_state& state, std::vector<peer>& peers) {
  const owned_comm& comm = as_owned(state);
  const std::vector<int> members =
      comm.channel ? comm.channel->members(milliseconds{1000}) : std::vector<int>{};
  for (std::size_t rank = 0; rank < peers.size(); ++rank) {
    if (comm.is_world()) peers[rank].world_rank = static_cast<int>(rank);
    if (!members.empty()) peers[rank] = comm.channel->process_of(members[rank]);
  }
  peers[static_cast<std::size_t>(comm.rank)] = {comm.world_rank, this_host_name(), ::getpid()};
}

inline void deregister(comm_state& state, const setup_call& call, bool unwinding) {
  owned_comm& comm = as_owned(state);
  // It goes on if suspended, because the program is about to free the memory.
  if (in_forked_child() || comm.closed() || comm.failing()) return;
  if (unwinding) the_watchdog().refresh(comm);
  if (unwinding && comm.calls.busy()) return;
  pending_wait{comm, nullptr, std::nullopt, comm.context("deregister", {})}.await();
  async_setup_call{comm, call}.await();
}

inline void close(comm_state& comm, call_site where) {
  const at_scope_exit withdraw{[&] { comm.withdraw_invitations(); }};
  close_together(just(comm), where);
}

inline void release(comm_state& state, call_site where) {
  const comm_list only = just(state);
  const error_context context = state.context("release", where);
  refuse_inside_group(context);
  only.front()->family.relatives->exposed = true;
  if (!begin_teardown(only.front(), where, /*keep_handle=*/true)) throw_if_unusable(state, context);
  state.withdraw_invitations();
  await_teardown(only);
  // That may have stopped waiting while the teardown still uses the handle.
  const bool done = only.front()->handle_gone.wait_for(milliseconds{1000});
  only.front()->throw_if_failed();
  if (!done) refuse<timeout_error>(context, "NCCL or the driver has not returned");
}

inline void destroy(comm_state& comm, bool unwinding) noexcept {
  if (!in_forked_child() && !comm.closed()) destroy_together(just(comm), unwinding);
  comm.withdraw_invitations();
}

inline void note(comm_state& state, pending_call& call) {
  owned_comm& comm = as_owned(state);
  const call_lock lock = comm.lock(name_of(call.kind), call.where);
  comm.calls.begin({&call, 1}, comm.time.now());
  comm.calls.end();
}

inline void flush(comm_state& comm) noexcept { as_owned(comm).calls.update(); }

inline void query(comm_state& state, function_ref<void()> ask, const error_context& context) {
  const call_lock lock =
      as_owned(state).lock(context.operation, context.where, comm_state::suspended_flag);
  ask();
}

}  // namespace operation

inline void run_setup_owned(comm_state& comm, const setup_call& call) {
  async_setup_call{as_owned(comm), call}.complete();
}

inline void use_scratch_owned(comm_state& comm, const stream_info& /*stream*/,
                              function_ref<void(char*)> use, const error_context& context) {
  use(comm.scratch(0, context));
}

inline constexpr call_ops owned_call_ops{
    submit_owned,      submit_several_owned, run_setup_owned,  wait_owned,
    use_scratch_owned, launch_with_helpers,  require_captured, &group_order<>};

inline constexpr owner_ops owned_comm_ops{operation::throw_if_unusable,
                                          operation::diagnose_and_fail,
                                          operation::check,
                                          verify_owned,
                                          operation::defer,
                                          operation::take_native,
                                          operation::abort,
                                          operation::history,
                                          operation::find_peers,
                                          first_rank_on_host,
                                          find_stragglers,
                                          make_child,
                                          operation::deregister,
                                          operation::close,
                                          operation::release,
                                          operation::destroy,
                                          operation::note,
                                          operation::flush,
                                          find_last_work,
                                          await_work,
                                          order_behind_work,
                                          keep_until_finished,
                                          operation::query};

inline constexpr runtime_hooks hooks_into_runtime{
    [](stream_id stream, clock::time_point as_of) {
      if (const auto found = taints().find(stream, as_of)) found->raise();
    },
    [](byte_range memory) {
      if (const auto found = taints().find(memory)) found->raise();
    },
    [](stream_id stream) noexcept { taints().forget(stream); },
    [](byte_range memory) noexcept { taints().forget(memory); },
    [](stream_id waiter, stream_id source, clock::time_point as_of) {
      taints().note_dependency(waiter, source, as_of);
    },
    [](int device) noexcept {
      if (!in_forked_child()) retire_finished_on(device);
    },
    [](int device) { taints().begin_wait(device); },
    [](int device) noexcept { taints().end_wait(device); },
    [](const error_context& context) {
      if (!in_forked_child()) mark_deferred_calls({nullptr}, {}, context);
    },
    order_behind_owned_calls,
    await_writers,
    poll_while_calls_run,
    await_calls,
    defer_free,
    [](graph_state& graph) noexcept { graph.work->end_capture(); },
    [](graph_state& graph) noexcept {
      for (const auto& comm : graph.comms) {
        if (comm->channel && !in_forked_child()) comm->channel->note_unseen_launches();
      }
    },
    launch_graph};

/// A communicator that has no rank or handle yet. The first in a process installs the hooks.
NCCLPP_COLD inline std::shared_ptr<owned_comm> new_owned_comm(const api_table& api,
                                                              const options& settings) {
  const runtime_hooks* none = nullptr;
  this_process.hooks.compare_exchange_strong(none, &hooks_into_runtime);
  return std::make_shared<owned_comm>(api, owned_call_ops, owned_comm_ops, settings);
}

}  // namespace detail
NCCLPP_END_NAMESPACE
