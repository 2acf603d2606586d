#pragma once

/// \file
/// Wraps `ncclCommSplit(comm, color, key, &child, config)` and
/// `ncclCommShrink(comm, excluded, count, &child, config, flags)`, for basic_communicator.

#include <ncclpp/detail/call/comm_state.hpp>

#include <climits>

NCCLPP_BEGIN_NAMESPACE

/// The colour of a rank that takes part in a split and joins no child.
inline constexpr int no_color = NCCL_SPLIT_NOCOLOR;

namespace detail {

inline constexpr call_descriptor shrink_call{call_kind::shrink, nullptr, 22700};

// NCCL writes through a null pointer when a split without a colour fails. So such ranks join a
// spare child instead, and close it.
inline constexpr int spare_color = INT_MAX;

inline void check_color(int color, const error_context& context) {
  if (color >= no_color && color != spare_color) return;
  refuse(context, "the color is ", color, ", and must be no_color or from 0 to ", spare_color - 1);
}

/// Returns null for no_color. Null `settings` stand for the parent's.
template <class = void>  // Compiled only where it is used.
shared_state split(const shared_state& state, int color, int key, const options* settings,
                   call_site where, std::string_view axis = {}) {
  comm_state& comm = owned(state, "split", where);
  check_color(color, comm.context("split", where));
  const int joined = color == no_color ? spare_color : color;
  const auto run = [joined, key](const comm_state& parent, ncclComm_t* child,
                                 ncclConfig_t* config) {
    return parent.api.ncclCommSplit(parent.handle, joined, key, child, config);
  };
  const auto id = static_cast<std::uint64_t>(joined);
  return comm.owner->make_child(
      comm, {call_kind::split, "ncclCommSplit", where, id, color != no_color, run, axis}, settings);
}

template <class = void>  // Compiled only where it is used.
shared_state shrink(const shared_state& state, const std::vector<int>& unwanted, call_site where) {
  comm_state& comm = owned(state, "shrink", where);
  const error_context context = comm.context("shrink", where);
  require_nccl(shrink_call.since, comm.version, "shrink", context);
  if (unwanted.empty()) refuse(context, "no rank is excluded");
  std::vector<int> is_excluded(static_cast<std::size_t>(comm.size));
  for (const int rank : unwanted) {
    if (rank < 0 || rank >= comm.size) {
      refuse<rank_error>(context, "there is no rank ", rank, " among ", comm.size);
    }
    if (rank == comm.rank) refuse<rank_error>(context, "an excluded rank does not call shrink");
    is_excluded[static_cast<std::size_t>(rank)] = 1;
  }
  std::vector<int> excluded;
  std::vector<int> kept;
  std::uint64_t id = 2;
  for (int rank = 0; rank < comm.size; ++rank) {
    const bool goes = is_excluded[static_cast<std::size_t>(rank)] != 0;
    (goes ? excluded : kept).push_back(rank);
    if (goes) id = mix(id, static_cast<std::uint64_t>(rank));
  }

  comm.ops.wait(comm, nullptr, std::nullopt, context);  // NCCL requires an idle communicator.
  const auto run = [excluded](const comm_state& parent, ncclComm_t* child,
                              ncclConfig_t* config) mutable {
    return parent.api.ncclCommShrink(parent.handle, excluded.data(),
                                     static_cast<int>(excluded.size()), child, config, 0);
  };
  shared_state child = comm.owner->make_child(
      comm, {call_kind::shrink, "ncclCommShrink", where, id, /*wanted=*/true, run}, nullptr);
  child->previous_ranks = std::move(kept);
  return child;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
