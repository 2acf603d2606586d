#pragma once

/// \file
/// The kinds of call, and what the flight recorder and the other ranks need to know of each.

#include <ncclpp/detail/base/config.hpp>

#include <cstdint>

NCCLPP_BEGIN_NAMESPACE

/// What a recorded call did. Ranks send each other the value, so a value is never reused.
enum class call_kind : std::uint8_t {
  all_reduce = 0,
  reduce = 1,
  broadcast = 2,
  all_gather = 3,
  reduce_scatter = 4,
  all_to_all = 5,
  gather = 6,
  scatter = 7,
  barrier = 8,
  all_gather_v = 9,
  all_to_all_v = 10,
  gather_v = 11,
  scatter_v = 12,
  reduce_scatter_v = 13,
  split = 14,
  register_window = 15,
  send = 16,
  recv = 17,
  graph_launch = 18,
  register_buffer = 19,
  deregister = 20,
  shrink = 21,
  init = 22,
  wait = 23,
  close = 24,
  arena = 25,
  allocate = 26,
  window = 27,
  broadcast_value = 28,
  all_gather_value = 29,
  all_to_all_value = 30,
  device_communicator = 31,
  kernel = 32,
  suspend = 33,
  resume = 34,
  put = 40,
  signal = 41,
  wait_signal = 42,
  setting = 43,  ///< One field of a call_config. The flight recorder has none.
};

namespace detail {

/// Who makes a call. Each scope but `local` numbers its calls separately.
enum class call_scope : std::uint8_t {
  collective,    ///< Every rank, in the same order.
  transfer,      ///< A sender and a receiver, in the same order.
  graph_launch,  ///< Every rank that captured the graph.
  local,         ///< Nothing that ranks compare.
};

/// The data that a call moves, which decides what ranks must agree on besides its kind.
enum class call_data : std::uint8_t {
  none,
  even,    ///< They agree on the count, the type, the reduction and the root.
  uneven,  ///< The same, but the counts may differ. They are compared part by part.
};

struct call_traits {
  const char* name;  ///< Null for a value that is no call_kind.
  call_scope scope;
  call_data data;
};

constexpr call_traits traits_of(call_kind kind) noexcept {
  using scope = call_scope;
  using data = call_data;
  // clang-format off
  switch (kind) {
    case call_kind::all_reduce:       return {"all_reduce",       scope::collective,   data::even};
    case call_kind::reduce:           return {"reduce",           scope::collective,   data::even};
    case call_kind::broadcast:        return {"broadcast",        scope::collective,   data::even};
    case call_kind::all_gather:       return {"all_gather",       scope::collective,   data::even};
    case call_kind::reduce_scatter:   return {"reduce_scatter",   scope::collective,   data::even};
    case call_kind::all_to_all:       return {"all_to_all",       scope::collective,   data::even};
    case call_kind::gather:           return {"gather",           scope::collective,   data::even};
    case call_kind::scatter:          return {"scatter",          scope::collective,   data::even};
    case call_kind::barrier:          return {"barrier",          scope::collective,   data::none};
    case call_kind::all_gather_v:     return {"all_gather_v",     scope::collective,   data::uneven};
    case call_kind::all_to_all_v:     return {"all_to_all_v",     scope::collective,   data::uneven};
    case call_kind::gather_v:         return {"gather_v",         scope::collective,   data::uneven};
    case call_kind::scatter_v:        return {"scatter_v",        scope::collective,   data::uneven};
    case call_kind::reduce_scatter_v: return {"reduce_scatter_v", scope::collective,   data::uneven};
    case call_kind::split:            return {"split",            scope::collective,   data::none};
    case call_kind::register_window:  return {"register_window",  scope::collective,   data::none};
    case call_kind::broadcast_value:  return {"broadcast_value",  scope::collective,   data::none};
    case call_kind::all_gather_value: return {"all_gather_value", scope::collective,   data::none};
    case call_kind::all_to_all_value: return {"all_to_all_value", scope::collective,   data::none};
    case call_kind::send:             return {"send",             scope::transfer,     data::even};
    case call_kind::recv:             return {"recv",             scope::transfer,     data::even};
    case call_kind::put:              return {"put",              scope::transfer,     data::even};
    case call_kind::signal:           return {"signal",           scope::transfer,     data::none};
    case call_kind::wait_signal:      return {"wait_signal",      scope::transfer,     data::none};
    case call_kind::setting:          return {"setting",          scope::collective,   data::even};
    case call_kind::graph_launch:     return {"graph_launch",     scope::graph_launch, data::none};
    case call_kind::register_buffer:  return {"register_buffer",  scope::local,        data::none};
    case call_kind::deregister:       return {"deregister",       scope::local,        data::none};
    case call_kind::shrink:           return {"shrink",           scope::local,        data::none};
    case call_kind::init:             return {"init",             scope::local,        data::none};
    case call_kind::wait:             return {"wait",             scope::local,        data::none};
    case call_kind::close:            return {"close",            scope::local,        data::none};
    case call_kind::arena:            return {"arena",            scope::collective,   data::even};
    case call_kind::allocate:         return {"allocate",         scope::collective,   data::even};
    case call_kind::window:           return {"window",           scope::collective,   data::even};
    case call_kind::kernel:           return {"kernel",           scope::collective,   data::none};
    case call_kind::suspend:          return {"suspend",          scope::collective,   data::none};
    case call_kind::resume:           return {"resume",           scope::collective,   data::none};
    case call_kind::device_communicator:
      return {"device_communicator", scope::collective, data::even};
  }
  // clang-format on
  return {nullptr, scope::local, data::none};
}

/// Whether a value that came from another rank is a call_kind.
constexpr bool is_known(call_kind kind) noexcept { return traits_of(kind).name != nullptr; }

// Flattening reduces each of these to the one column that it reads, before it is copied into every
// NCCLPP_FLAT call. Otherwise the compiler copies the whole switch there, many times over.
[[gnu::flatten]] constexpr bool is_collective(call_kind kind) noexcept {
  return traits_of(kind).scope == call_scope::collective;
}

[[gnu::flatten]] constexpr bool is_transfer(call_kind kind) noexcept {
  return traits_of(kind).scope == call_scope::transfer;
}

/// Whether it is a transfer that sends a signal or waits for one.
constexpr bool is_one_sided(call_kind kind) noexcept {
  return kind == call_kind::put || kind == call_kind::signal || kind == call_kind::wait_signal;
}

/// Whether a transfer is made by its sender.
constexpr bool is_outgoing(call_kind kind) noexcept {
  return kind != call_kind::recv && kind != call_kind::wait_signal;
}

[[gnu::flatten]] constexpr bool has_data(call_kind kind) noexcept {
  return traits_of(kind).data != call_data::none;
}

[[gnu::flatten]] constexpr bool is_uneven(call_kind kind) noexcept {
  return traits_of(kind).data == call_data::uneven;
}

}  // namespace detail

/// The enumerator's name, such as "all_reduce".
[[gnu::flatten]] constexpr const char* name_of(call_kind kind) noexcept {
  const char* const name = detail::traits_of(kind).name;
  return name != nullptr ? name : "unknown";
}

NCCLPP_END_NAMESPACE
