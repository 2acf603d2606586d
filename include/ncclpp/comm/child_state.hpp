#pragma once

/// \file
/// Communicators made from another: split and shrink.

#include <ncclpp/comm/color.hpp>
#include <ncclpp/comm/connect_state.hpp>

#include <algorithm>
#include <climits>
#include <cstdint>
#include <memory>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

constexpr std::uint64_t mix(std::uint64_t seed, std::uint64_t value) noexcept {
  const std::uint64_t product = (seed ^ (seed >> 29U) ^ value) * 0x9E3779B97F4A7C15ULL;
  return (product ^ (product >> 32U)) + 1;
}

/// Where NCCL puts a child. It may do so from another thread, after the caller has given up, and
/// even when the call fails; a child that nobody takes is aborted.
struct child_slot {
  explicit child_slot(std::shared_ptr<monitor> of) noexcept : parent(std::move(of)) {}
  child_slot(const child_slot&) = delete;
  child_slot& operator=(const child_slot&) = delete;
  ~child_slot() {
    if (handle == nullptr) return;
    // Its abort will release the parent's kernels too.
    if (shares_flags) {
      parent->fail({fault_kind::aborted, "a child with the same abort flags could not be set up"});
    }
    const auto done = std::make_shared<latch>();
    const auto abort = [of = parent, orphan = handle, done] {
      // After a failed split the parent still points to the child's flags, which its abort raises.
      if (of->failed()) of->flags_raised.wait();
      const api_table& api = of->link.api;
      succeeded(api, api.cudaSetDevice(of->link.device));
      (void)api.ncclCommAbort(orphan);
      done->open();
    };
    if (start_thread("ncclpp-abort", abort)) done->wait_for(milliseconds{100});
  }

  const std::shared_ptr<monitor> parent;
  ncclComm_t handle = nullptr;
  ncclConfig_t config = {};
  std::uint64_t tag = 0;  ///< The same on exactly the child's members.
  bool shares_flags = false;
  bool has_peers = true;
};

/// An abort fails the communicators that share its flags, but only those that were watched when it
/// began. Call this once `child` is watched.
inline void inherit_earlier_failure(monitor& child, const std::shared_ptr<monitor>& parent) {
  monitor_list others = shared_watchdog().watched();
  others.push_back(parent);
  for (const auto& other : others) {
    if (other->kin.abort_flags == child.kin.abort_flags && other->failed()) {
      child.inherit(other->cause().cause, other->cause().cancelled);
    }
  }
}

/// `derive` makes NCCL's call, and fills in the slot's handle and tag.
template <class Derive>
shared_state derive_state(comm_state& parent, call_kind kind, const char* nccl_call,
                          const options& chosen, const error_context& context, Derive derive) {
  const monitor& watch = *parent.watch;
  opening open{context};
  watch.throw_if_unusable(context);
  check_options(chosen, context);
  // The configuration points into the options, and NCCL may read it after the caller has left.
  const auto kept = std::make_shared<options>(chosen);
  const auto slot = std::make_shared<child_slot>(parent.watch);
  slot->config = make_config(*kept, parent.link->version, context);
  slot->config.blocking = !parent.link->nonblocking;
  call_apart{parent.watch, kind, context.where, nccl_call,
             [kept, slot, derive, link = parent.link](const call_record& call) {
               return derive(*link, call, *slot);
             }}
      .complete();

  const auto link = connect_to(parent.link->api, slot->handle, chosen.connect_timeout, context);
  link->nonblocking = parent.link->nonblocking.load();
  link->keeps_config = kept;
  kinship kin;
  if (watch.kin.clique != 0) kin.clique = 1 | mix(watch.kin.clique, slot->tag);
  if (slot->shares_flags) kin.abort_flags = watch.kin.abort_flags;
  kin.alarm = watch.kin.alarm->child(slot->tag);
  const bool has_channel = watch.channel() && slot->has_peers;
  auto child = open.add(
      link, chosen,
      has_channel ? watch.channel()->child(slot->tag, link->rank, link->size, chosen.check_calls)
                  : nullptr,
      std::move(kin));
  slot->handle = nullptr;
  inherit_earlier_failure(*child->watch, parent.watch);
  open.finish();
  return child;
}

// NCCL writes through a null pointer when a split without a colour fails. So such ranks join a
// spare child, and close it.
inline constexpr int spare_color = INT_MAX;

inline void check_color(int color, const error_context& context) {
  if (color >= no_color && color != spare_color) return;
  refuse(context, "the color is ", color, ", and must be no_color or from 0 to ", spare_color - 1);
}

/// Null for no_color.
inline shared_state split_state(comm_state& parent, int color, int key, const options& chosen,
                                call_site where) {
  const error_context context = parent.link->context("split", where);
  check_color(color, context);
  const int joined = color == no_color ? spare_color : color;
  const bool shares = nccl_switch("NCCL_COMM_SPLIT_SHARE_RESOURCES")
                          .value_or(parent.watch->settings().split_share.value_or(false));
  auto child = derive_state(
      parent, call_kind::split, "ncclCommSplit", chosen, context,
      [=](const connection& link, const call_record& call, child_slot& slot) {
        slot.tag = mix(mix(1, call.number), static_cast<std::uint64_t>(joined));
        slot.shares_flags = shares;
        slot.has_peers = color != no_color;
        return link.api.ncclCommSplit(link.handle, joined, key, &slot.handle, &slot.config);
      });
  if (color != no_color) return child;
  begin_teardown(child->watch, where);
  leave_to_background(child->watch);
  return nullptr;
}

inline shared_state shrink_state(const shared_state& state, std::vector<int> excluded,
                                 const options& chosen, call_site where) {
  comm_state& parent = *state;
  const error_context context = parent.link->context("shrink", where);
  require_nccl(since::shrink, parent.link->version, "shrink", context);
  std::sort(excluded.begin(), excluded.end());
  excluded.erase(std::unique(excluded.begin(), excluded.end()), excluded.end());
  if (excluded.empty()) refuse(context, "no rank is excluded");
  std::uint64_t set = 2;
  for (const int rank : excluded) {
    if (rank < 0 || rank >= parent.size) {
      refuse<rank_error>(context, "there is no rank ", rank, " among ", parent.size);
    }
    if (rank == parent.rank) refuse<rank_error>(context, "an excluded rank does not call shrink");
    set = mix(set, static_cast<std::uint64_t>(rank));
  }
  // NCCL requires that nothing is outstanding.
  wait(*parent.watch, nullptr, std::nullopt, context);

  const bool shares = nccl_switch("NCCL_COMM_SHRINK_SHARE_RESOURCES")
                          .value_or(parent.watch->settings().shrink_share.value_or(false));
  auto child = derive_state(parent, call_kind::shrink, "ncclCommShrink", chosen, context,
                            [=](const connection& link, const call_record&, child_slot& slot) {
                              slot.tag = mix(set, ++state->shrinks[set]);
                              slot.shares_flags = shares;
                              std::vector<int> ranks = excluded;  // NCCL sorts it, and keeps a copy
                              return link.api.ncclCommShrink(link.handle, ranks.data(),
                                                             static_cast<int>(ranks.size()),
                                                             &slot.handle, &slot.config, 0);
                            });
  for (int rank = 0; rank < parent.size; ++rank) {
    if (std::binary_search(excluded.begin(), excluded.end(), rank)) continue;
    child->previous_ranks.push_back(rank);
  }
  return child;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
