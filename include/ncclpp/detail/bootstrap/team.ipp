#pragma once

#include <ncclpp/detail/diagnosis/local_transport.hpp>
#include <ncclpp/detail/runtime/join.hpp>
#include <ncclpp/team.hpp>

#include <algorithm>
#include <memory>
#include <mutex>
#include <thread>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

inline void check_team_devices(const cuda_table& cuda, const device_list& devices,
                               const error_context& context) {
  if (devices.empty()) refuse(context, "a team needs at least one GPU");
  const bool may_share = nccl_switch("NCCL_MULTI_RANK_GPU_ENABLE").value_or(false);
  for (auto one = devices.begin(); one != devices.end(); ++one) {
    check_device(cuda, one->index(), context);
    if (may_share || std::find(devices.begin(), one, *one) == one) continue;
    refuse(context, "duplicate GPU: GPU ", one->index(),
           " is in the list twice. Give each rank its "
           "own, or from NCCL 2.30.3 on set NCCL_MULTI_RANK_GPU_ENABLE=1");
  }
}

/// The members that have not been moved out.
inline comm_list members_of(const team_states& team) {
  comm_list all;
  for (const shared_state& member : team) {
    if (member) all.push_back(as_owned(*member).shared_from_this());
  }
  return all;
}

NCCLPP_INLINE team_states open_team(const api_table& api, const device_list& devices,
                                    const options& settings, call_site where) {
  const error_context context{"team", where};
  comm_builder builder{context};
  check_options(settings, context);
  check_team_devices(api, devices, context);
  std::vector<std::string> bus_ids;
  for (const device on : devices) bus_ids.push_back(bus_id_of(api, on.index(), context));
  const unique_id id = generate_id(api, context);
  const auto channels = make_team_channels(bus_ids, settings);

  const auto handler = std::make_shared<handler_run>();
  team_states team;
  const auto size = static_cast<int>(devices.size());
  for (std::size_t i = 0; i < devices.size(); ++i) {
    const rank_spec spec{id, static_cast<int>(i), size, devices[i], settings, channels[i], handler};
    team.push_back(add_rank(builder, api, spec));
  }
  builder.finish(id);
  return team;
}

NCCLPP_INLINE void require_whole(const team_states& team, const error_context& context) {
  bool whole = !team.empty();
  for (const shared_state& member : team) whole = whole && member && !member->closed();
  if (!whole) refuse(context, "the team, or a member, was moved from or closed");
}

/// Starts the wait of every member from `index` on before any blocks, so that all are under their
/// deadlines.
inline void wait_members(const comm_list& members, std::size_t index,
                         std::optional<milliseconds> limit, call_site where) {
  if (index == members.size()) return;
  pending_wait wait{*members[index], nullptr, limit, members[index]->context("wait", where)};
  wait_members(members, index + 1, limit, where);
  wait.await();
}

NCCLPP_INLINE void wait_team(const team_states& team, std::optional<milliseconds> limit,
                             call_site where) {
  require_whole(team, {"wait", where});
  if (limit) check_timeout(*limit, {"wait", where});
  const comm_list members = members_of(team);
  try {
    wait_members(members, 0, limit, where);
  } catch (const error&) {
    throw_first_cause(members);
    throw;
  }
  throw_first_cause(members);
}

NCCLPP_INLINE void verify_team(const team_states& team, call_site where) {
  require_whole(team, {"verify", where});
  wait_team(team, std::nullopt, where);
  for (const auto& member : members_of(team))
    verify_owned(*member, member->context("verify", where));
}

NCCLPP_INLINE void check_team(const team_states& team, call_site where) {
  require_whole(team, {"check", where});
  throw_first_cause(members_of(team));
}

NCCLPP_INLINE void abort_team(const team_states& team, std::string_view reason, call_site where) {
  if (in_forked_child()) return;
  abort_together(members_of(team), aborted_in_words(reason, where), /*cancelled=*/false, where);
}

NCCLPP_INLINE void change_team_suspension(const team_states& team, call_kind kind,
                                          call_site where) {
  require_whole(team, {name_of(kind), where});
  const comm_list members = members_of(team);
  throw_first_cause(members);
  const suspension_change first{team.front(), kind, where};
  if (!first.is_needed()) first.refuse_repeat("team");
  wait_team(team, std::nullopt, where);
  // Each call blocks until every member has made its own.
  std::forward_list<async_setup_call> calls;
  for (const shared_state& member : team) {
    calls.emplace_front(as_owned(*member), suspension_change{member, kind, where}.call());
  }
  for (const async_setup_call& each : calls) each.await();
  throw_first_cause(members);
  first.throw_if_refused();
}

NCCLPP_INLINE void close_team(const team_states& team, call_site where) {
  close_together(members_of(team), where);
}

NCCLPP_INLINE void destroy_team(std::size_t size,
                                function_ref<const shared_state&(std::size_t)> member,
                                bool unwinding) noexcept {
  if (in_forked_child()) return;
  comm_list members;
  for (std::size_t i = 0; i < size; ++i) {
    if (member(i)) members.push_back(as_owned(*member(i)).shared_from_this());
  }
  destroy_together(members, unwinding);
}

NCCLPP_INLINE void run_team(const team_states& team, function_ref<void(std::size_t)> body,
                            call_site where) {
  require_whole(team, {"run", where});
  refuse_inside_group({"run", where});
  std::mutex mutex;
  std::exception_ptr first;
  const auto note_exception = [&](std::size_t rank) {
    const std::lock_guard lock{mutex};
    if (first) return;
    first = std::current_exception();
    abort_together(members_of({team[rank]}), unwinding_in_words(), /*cancelled=*/true, where);
  };
  const auto run = [&](std::size_t rank) {
    try {
      const comm_state& comm = *team[rank];
      device_scope scope{comm.api, comm.device, comm.context("run", where)};
      const at_scope_exit resync{[&] { scope.resync(); }};
      body(rank);
    } catch (...) {
      note_exception(rank);
    }
  };
  std::vector<std::thread> threads;
  try {
    while (threads.size() < team.size()) threads.emplace_back(run, threads.size());
  } catch (...) {
    note_exception(threads.size());
  }
  for (std::thread& thread : threads) thread.join();
  if (first) std::rethrow_exception(first);
}

NCCLPP_INLINE std::vector<team_states> split_team(const team_states& team,
                                                  const std::vector<int>& colors, call_site where) {
  for (std::size_t rank = 0; rank < colors.size(); ++rank) {
    check_color(colors[rank], {"split", where, static_cast<int>(rank)});
  }
  team_states children(team.size());
  try {
    run_team(
        team,
        [&](std::size_t rank) {
          children[rank] = split(team[rank], colors[rank], 0, nullptr, where);
        },
        where);
  } catch (...) {
    destroy_together(members_of(children), /*unwinding=*/true);
    throw;
  }

  std::vector<team_states> teams;
  for (int color = no_color;;) {
    int next = spare_color;
    for (const int each : colors) next = each > color && each < next ? each : next;
    if (next == spare_color) return teams;
    color = next;
    team_states& members = teams.emplace_back();
    for (std::size_t rank = 0; rank < colors.size(); ++rank) {
      if (colors[rank] == color) members.push_back(children[rank]);
    }
  }
}

}  // namespace detail
NCCLPP_END_NAMESPACE
