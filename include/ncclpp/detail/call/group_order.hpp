#pragma once

/// \file
/// What the body of a group puts on streams runs at once, and so before the calls that the group
/// has stored. This keeps the result that of the order written:
///  - A copy or fill may go first unless it conflicts with a stored call's memory.
///  - A record or wait that should come behind a stored call is repeated after the calls. It also
///    runs at once, because later copies of the body may depend on it.

#include <ncclpp/detail/call/open_group.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The records and waits to repeat, in order.
struct group_repeats {
  struct entry {
    stream_dependency dependency;  ///< If it has an event, `event` is a copy of that.
    std::uint32_t after;           ///< How many calls the group had stored.
    event_state event = {};
  };
  lean_vector<entry> entries;
};

NCCLPP_COLD inline void check_against_stored_calls(memory_access access,
                                                   const error_context& context) {
  const pending_call* const found = open_group::current()->find(
      [&](const pending_call& call) { return call.memory.conflicts(access); });
  if (found == nullptr) return;
  refuse(context, "this would run before the call at ", found->where,
         ", which uses the same memory and starts only when the group ends. Move it behind the "
         "group, or give each call memory of its own");
}

template <class = void>  // Compiled only where it is used.
NCCLPP_COLD void repeat_if_behind_calls(const stream_dependency& made) {
  open_group& group = *open_group::current();
  // The legacy default stream orders itself against other streams.
  const auto leads_to_source = [&](cudaStream_t stream) {
    return stream != nullptr && made.source.handle != nullptr &&
           (stream == made.source.handle || stream == cudaStreamLegacy ||
            made.source.handle == cudaStreamLegacy);
  };
  bool behind = group.find([&](const pending_call& call) {
    return leads_to_source(call.stream_handle);
  }) != nullptr;
  for (std::size_t i = 0; !behind && group.has_repeats && i < group.repeats->entries.size(); ++i) {
    const group_repeats::entry& earlier = group.repeats->entries[i];
    behind = leads_to_source(earlier.dependency.waiter.handle) ||
             (made.event != nullptr && made.event->handle == earlier.event.handle);
  }
  if (!behind) return;

  if (!group.repeats) group.repeats.reset(new group_repeats);
  if (!std::exchange(group.has_repeats, true)) group.repeats->entries.clear();
  if (made.waiter.handle == nullptr && !made.event->shared_time) {
    made.event->shared_time.reset(new clock::time_point{made.event->time});
  }
  group.repeats->entries.push_back({made, group.size()});
  group_repeats::entry& added = group.repeats->entries.back();
  if (made.event != nullptr) added.event = *made.event;
  // A default stream is that of the GPU which is current now.
  if (made.waiter.handle != nullptr && made.waiter.device < 0 && made.source.device < 0) {
    NCCLPP_CALL(*made.cuda, made.context, cudaGetDevice, &added.dependency.waiter.device);
  }
}

NCCLPP_COLD inline void roll_back_repeats(std::uint32_t calls_kept) noexcept {
  for (group_repeats::entry& each : open_group::current()->repeats->entries) {
    if (each.after > calls_kept) each.after = calls_kept;
  }
}

/// The calls of a group run together, so a wait between two of them cannot be honoured.
NCCLPP_COLD inline void refuse_dependent_calls(open_group& group,
                                               const group_repeats::entry& wait) {
  group.find([&](const pending_call& later) {
    if (later.order <= wait.after || later.stream_handle != wait.dependency.waiter.handle) {
      return false;
    }
    const pending_call* const earlier = group.find([&](const pending_call& call) {
      return call.order <= wait.after && call.memory.conflicts(later.memory);
    });
    if (earlier == nullptr) return false;
    refuse(wait.dependency.context, "the call at ", later.where, " cannot wait for the one at ",
           earlier->where, ", because the calls of a group run together. Put them in two groups");
  });
}

NCCLPP_COLD inline void submit_and_repeat(call_site where) {
  open_group& group = *open_group::current();
  lean_vector<group_repeats::entry>& repeats = group.repeats->entries;
  for (const group_repeats::entry& each : repeats) refuse_dependent_calls(group, each);
  group.submit(where);
  for (group_repeats::entry& each : repeats) {
    if (each.dependency.event != nullptr) each.dependency.event = &each.event;
    each.dependency.enqueue();
  }
}

template <class Void = void>  // Compiled only where it is used.
inline constexpr group_order_ops group_order{
    check_against_stored_calls, repeat_if_behind_calls<Void>, roll_back_repeats, submit_and_repeat};

}  // namespace detail
NCCLPP_END_NAMESPACE
