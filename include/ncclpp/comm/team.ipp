#pragma once

#include <ncclpp/comm/child_state.hpp>
#include <ncclpp/comm/team.hpp>
#include <ncclpp/detail/diagnosis/local_transport.hpp>

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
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

/// Of the members that have not been moved out.
inline monitor_list monitors_of(const team_states& team) {
  monitor_list all;
  all.reserve(team.size());
  for (const shared_state& member : team) {
    if (member) all.push_back(member->watch);
  }
  return all;
}

NCCLPP_INLINE team_states open_team(const api_table& api, const device_list& devices,
                                    const options& settings, call_site where) {
  const error_context context{"team", where};
  opening open{context};
  check_options(settings, context);
  check_team_devices(api, devices, context);
  std::vector<std::string> bus_ids;
  for (const device on : devices) bus_ids.push_back(bus_id_of(api, on.index(), context));
  const unique_id id = generate_id(api, context);
  const auto channels = make_team_channels(bus_ids, settings);
  const auto alarm = std::make_shared<failure_alarm>();

  team_states team;
  const auto size = static_cast<int>(devices.size());
  for (std::size_t i = 0; i < devices.size(); ++i) {
    kinship kin;
    kin.alarm = alarm;
    const comm_spec spec{id,       static_cast<int>(i), size, devices[i],
                         settings, channels[i],         {},   context};
    team.push_back(open.add(api, spec, kin));
  }
  open.finish();
  return team;
}

NCCLPP_INLINE void require_whole(const team_states& team, const error_context& context) {
  const auto is_open = [](const shared_state& member) {
    return member && !member->watch->closing.is_open();
  };
  if (!team.empty() && std::all_of(team.begin(), team.end(), is_open)) return;
  refuse(context, "the team, or a member, was moved from or closed");
}

NCCLPP_INLINE void wait_team(const team_states& team, std::optional<milliseconds> limit,
                             call_site where) {
  require_whole(team, {"wait", where});
  if (limit) check_timeout(*limit, {"wait", where});
  const monitor_list members = monitors_of(team);
  // Every member's wait starts before any blocks, so that all are under their deadline.
  std::deque<wait_in_progress> waits;
  try {
    for (const auto& m : members) {
      waits.emplace_back(*m, nullptr, limit, m->link.context("wait", where));
    }
  } catch (const error&) {
    throw_first_cause(members);
    throw;
  }
  for (wait_in_progress& wait : waits) wait.await();
  throw_first_cause(members);
}

NCCLPP_INLINE void check_team(const team_states& team, call_site where) {
  require_whole(team, {"check", where});
  throw_first_cause(monitors_of(team));
}

NCCLPP_INLINE void abort_team(const team_states& team, call_site where) {
  if (in_forked_child()) return;
  abort_together(monitors_of(team), text("was aborted at ", where), /*cancelled=*/false, where);
}

NCCLPP_INLINE void close_team(const team_states& team, call_site where) {
  close_together(monitors_of(team), where);
}

NCCLPP_INLINE void dispose_team(const team_states& team, bool unwinding) noexcept {
  if (!in_forked_child()) dispose_together(monitors_of(team), unwinding);
}

NCCLPP_INLINE void run_team(const team_states& team, function_ref<std::size_t> body,
                            call_site where) {
  require_whole(team, {"run", where});
  refuse_inside_group({"run", where});
  std::mutex mutex;
  std::exception_ptr first;
  const auto note_exception = [&](std::size_t rank) {
    const std::lock_guard lock{mutex};
    if (first) return;
    first = std::current_exception();
    abort_together({team[rank]->watch}, "was unwound by an exception", /*cancelled=*/true, where);
  };
  const auto run = [&](std::size_t rank) {
    try {
      const connection& link = *team[rank]->link;
      device_scope scope{link.api, link.device, link.context("run", where)};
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
          children[rank] = split_off(team[rank], colors[rank], 0, nullptr, where);
        },
        where);
  } catch (...) {
    dispose_team(children, /*unwinding=*/true);
    throw;
  }
  std::map<int, team_states> by_color;
  for (std::size_t rank = 0; rank < colors.size(); ++rank) {
    if (colors[rank] != no_color) by_color[colors[rank]].push_back(std::move(children[rank]));
  }
  std::vector<team_states> teams;
  teams.reserve(by_color.size());
  for (auto& colored : by_color) teams.push_back(std::move(colored.second));
  return teams;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
