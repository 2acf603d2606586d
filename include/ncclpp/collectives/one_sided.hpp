#pragma once

/// \file
/// Wraps `ncclPutSignal(in, count, type, peer, window, offset, 0, 0, 0, comm, stream)`,
/// `ncclSignal(peer, 0, 0, 0, comm, stream)` and `ncclWaitSignal(1, &signal, comm, stream)`.

#include <ncclpp/collectives/window.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The window that holds all of `memory`. Its handle is null if there is none.
inline registered_memory find_window(comm_state& comm, byte_range memory) {
  const std::lock_guard lock{comm.registered_mutex};
  for (const registered_memory& each : comm.registered) {
    const bool holds = each.range.begin <= memory.begin && memory.end <= each.range.end;
    if (each.window && holds) return each;
  }
  return {};
}

inline ncclResult_t launch_signal(comm_state& comm, const pending_call& c) {
  return send_signal(comm, c.peer, c.stream_handle);
}

inline ncclResult_t launch_wait_signal(comm_state& comm, const pending_call& c) {
  return await_signal(comm, c.peer, c.stream_handle);
}

/// `c.out` is where the data would go in this rank's own window.
inline ncclResult_t launch_put(comm_state& comm, const pending_call& c) {
  if (c.count == 0) return launch_signal(comm, c);  // NCCL would ask for a source all the same.
  const byte_range place{c.out, 1};
  const registered_memory target = find_window(comm, place);
  return comm.api.ncclPutSignal(c.in, c.count, c.nccl_type, c.peer, target.handle,
                                place.begin - target.range.begin, /*index=*/0, /*context=*/0,
                                /*flags=*/0, comm.handle, c.stream_handle);
}

inline constexpr call_descriptor put_call{call_kind::put, launch_put};
inline constexpr call_descriptor signal_call{call_kind::signal, launch_signal};
inline constexpr call_descriptor wait_signal_call{call_kind::wait_signal, launch_wait_signal};

[[noreturn]] NCCLPP_COLD inline void refuse_put_source(const comm_state& comm,
                                                       const error_context& context) {
  const char* const why = why_abort_cannot_free(comm, context);
  if (why == nullptr) {
    refuse<pointer_error>(context,
                          "the input must lie in a window or an arena of this communicator, or in "
                          "memory given to register_window");
  }
  refuse<pointer_error>(context,
                        "the input must lie in memory given to register_window. Windows and arenas "
                        "are not symmetric here, since an abort could not free their collectives: ",
                        why);
}

/// `target` is this rank's part of a window of the call's communicator.
inline void put(call_builder& call, const memory_view& in, int peer, memory_view target,
                std::size_t offset) {
  comm_state& comm = call.comm();
  const error_context context = call.context();
  require_signals(comm, call.stream(), context);
  const bool to_itself = call.set_peer(peer, "peer");
  call.reads_and_writes(in, target);
  check_subrange(offset, in.size, target.size, context);
  target.data = target.at(offset);
  target.size = in.size;
  if (in.size != 0 && comm.owner != nullptr && !find_window(comm, in.range()).symmetric) {
    refuse_put_source(comm, context);
  }
  if (to_itself) {
    call.check_no_overlap(in, target);
    call.writes(target);
  } else {
    call.writes_nothing();
  }
  call.submit(in.data, target.data, in.size);
}

}  // namespace detail

template <class In, class T, class Api, detail::if_buffer<In>>
void communicator_base::put(In&& in, int peer, const window<T, Api>& target, std::size_t offset,
                            const detail::optional_stream& stream, call_site where) const {
  detail::check_input_and_output<In, window<T, Api>&>();
  const detail::comm_state& given = detail::checked(state_, "put", where);
  const auto& memory = detail::access::state(target);
  if (!memory || !detail::is_same_communicator(memory->comm(), given)) {
    detail::refuse(given.context("put", where), memory
                                                    ? "the window was made for another communicator"
                                                    : "the window is empty, or was moved from");
  }
  detail::call_builder call{memory->shared_comm(), detail::put_call, stream, where};
  detail::put(call, call.view(in), peer, call.view(target), offset);
}

inline void communicator_base::signal(int peer, const detail::optional_stream& stream,
                                      call_site where) const {
  detail::call_builder call{state_, detail::signal_call, stream, where};
  detail::require_signals(call.comm(), call.stream(), call.context());
  call.set_peer(peer, "peer");
  call.submit(nullptr, nullptr, 0);
}

inline void communicator_base::wait_signal(int peer, const detail::optional_stream& stream,
                                           call_site where) const {
  detail::call_builder call{state_, detail::wait_signal_call, stream, where};
  detail::require_signals(call.comm(), call.stream(), call.context());
  call.set_peer(peer, "peer");
  // The put may be to any window, so the call counts as writing them all. A copy from one then
  // comes behind it, and throws if the signal never came.
  call.in_group([&] {
    call.submit(nullptr, nullptr, 0);
    detail::region_list& regions = call.comm().regions;
    const std::lock_guard lock{regions.mutex};
    for (const detail::memory_region* each = regions.first; each != nullptr; each = each->next) {
      if (each->takes_puts)
        detail::store_memory_use(state_, {{}, each->range}, call.stream(), where);
    }
  });
}

NCCLPP_END_NAMESPACE
