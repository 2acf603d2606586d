#pragma once

/// \file
/// Keeps copies, events and waits in the order in which the program wrote them, although a call in
/// a group reaches its stream only when the group ends.
///
/// The call layer knows those calls. It is reached through function pointers, so that a file which
/// only copies does not compile it.

#include <ncclpp/detail/cuda/stream_info.hpp>

#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// An event, and where and when it was last recorded.
struct event_state {
  cudaEvent_t handle = nullptr;
  int device = -1;
  bool captured = false;
  bool overtook = false;  ///< It went in front of deferred calls: see call/raw_group.hpp.
  cudaStream_t recorded_on = nullptr;  ///< Only for comparing. It may have been destroyed.
  stream_id stream = unknown_stream;
  clock::time_point time = {};
  /// Takes the place of `time` once a group has recorded the event again. The event may move
  /// meanwhile.
  std::shared_ptr<clock::time_point> shared_time = {};

  [[nodiscard]] clock::time_point recorded_at() const noexcept {
    return shared_time ? *shared_time : time;
  }
};

inline void refuse_if_overtook(const event_state& event, const error_context& context) {
  if (!event.overtook) return;
  refuse(context,
         "the event was recorded inside the program's own ncclGroupStart, and so before the calls "
         "that it follows there. Record it after ncclGroupEnd");
}

/// Has two of three things: `source` and `event` for a record, or `waiter` and one of the others
/// for a wait.
struct stream_dependency {
  const cuda_table* cuda;
  stream_info source;
  event_state* event;
  stream_info waiter;
  error_context context;

  void enqueue() const {
    const int device = waiter.handle == nullptr ? event->device
                       : source.device >= 0     ? source.device
                                                : waiter.device;
    const device_scope scope{*cuda, device, context};
    if (waiter.handle == nullptr) {
      NCCLPP_CALL(*cuda, context, cudaEventRecord, event->handle, source.handle);
      event->captured = is_capturing(*cuda, source.handle, context);
      event->recorded_on = source.handle;
      event->overtook = is_deferred(source.handle, {});
      event->stream = event->captured ? unknown_stream : source.identify();
      (event->shared_time ? *event->shared_time : event->time) = clock::now();
    } else if (event != nullptr) {
      // Inside that group, the wait may be for a copy that packs.
      if (!is_deferred(event->recorded_on, {})) refuse_if_overtook(*event, context);
      NCCLPP_CALL(*cuda, context, cudaStreamWaitEvent, waiter.handle, event->handle, 0U);
      note_dependency(waiter, event->stream, event->recorded_at());
    } else {
      chain_streams(*cuda, source.handle, waiter.handle, context);
      if (is_capturing(*cuda, source.handle, context)) return;
      note_dependency(waiter, source.identify(), clock::now());
    }
  }
};

/// See call/group_order.hpp.
struct group_order_ops {
  void (*check_access)(memory_access, const error_context&);
  void (*repeat_if_behind_calls)(const stream_dependency&);
  void (*roll_back)(std::uint32_t calls_kept) noexcept;
  void (*submit_and_repeat)(call_site);
};

/// The base of open_group.
struct group_state : release_list {
  const group_order_ops* order = nullptr;  ///< Null until the group has stored a call.
};

inline const group_order_ops* open_group_order() noexcept {
  const auto* const group = static_cast<const group_state*>(current_thread.group);
  return group != nullptr ? group->order : nullptr;
}

inline void add_dependency(const stream_dependency& dependency) {
  dependency.enqueue();
  if (const group_order_ops* const order = open_group_order()) {
    order->repeat_if_behind_calls(dependency);
  }
}

/// Comes before `stream` gets a copy, fill or free. It makes the stream wait for the unfinished
/// calls that conflict with the access, and refuses one that would overtake a call of the open
/// group. The stream's GPU must be current.
inline void order_behind_calls(const stream_info& stream, memory_access access,
                               const error_context& context) {
  if (const group_order_ops* const order = open_group_order()) order->check_access(access, context);
  if (const runtime_hooks* const runtime = hooks()) {
    runtime->order_behind_calls(stream, access, context);
  }
}

}  // namespace detail
NCCLPP_END_NAMESPACE
