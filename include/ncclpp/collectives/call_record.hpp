#pragma once

#include <ncclpp/collectives/call_kind.hpp>
#include <ncclpp/collectives/reduction.hpp>
#include <ncclpp/detail/call/call_setting.hpp>

NCCLPP_BEGIN_NAMESPACE

/// How far a recorded call got.
enum class call_state : std::uint8_t {
  issuing,    ///< The host is inside the call.
  enqueued,   ///< It is on a stream, and was not yet seen to finish.
  completed,  ///< It was seen to finish.
  captured,   ///< It went into a graph.
  failed,     ///< It had not finished when the communicator failed.
};

/// The enumerator's name, such as "enqueued".
constexpr const char* name_of(call_state state) noexcept {
  // clang-format off
  switch (state) {
    case call_state::issuing:   return "issuing";
    case call_state::enqueued:  return "enqueued";
    case call_state::completed: return "completed";
    case call_state::captured:  return "captured";
    case call_state::failed:    return "failed";
  }
  // clang-format on
  return "unknown";
}

/// One entry of the flight recorder.
struct call_record {
  /// Counts from 1. Collectives, transfers (send, recv and the one-sided calls) and graph launches
  /// are each numbered on their own, so a collective has the same number on every rank. Other calls
  /// have 0.
  std::uint64_t number = 0;
  /// The count as NCCL takes it: in units of `type`, and one rank's share where there are shares.
  std::size_t count = 0;
  /// The caller's file and line.
  call_site where = {};
  /// When the call was made.
  std::chrono::steady_clock::time_point time = {};
  /// The root or the peer, or -1.
  int peer = -1;
  call_kind kind = call_kind::init;                 ///< What it did.
  datatype type = datatype::uint8;                  ///< The type on the wire.
  reduction_kind reduction = reduction_kind::none;  ///< `none` if it reduces nothing.
  call_state state = call_state::issuing;           ///< How far it got.
  /// With options::time_calls, how long the call or its group ran on the GPU once that had reached
  /// it, waiting for other ranks included. Zero if it is not known.
  std::chrono::nanoseconds gpu_time = {};
};

namespace detail {

/// "1024 x float32, sum, root 0", or nothing for a call that has neither data nor a peer.
NCCLPP_COLD inline std::string describe_arguments(const call_record& call) {
  if (call.kind == call_kind::setting) return call_setting::unpack(call.count).in_words();
  const char* const direction = is_outgoing(call.kind) ? "to rank " : "from rank ";
  if (!has_data(call.kind)) return is_transfer(call.kind) ? text(direction, call.peer) : "";
  std::string out = text(call.count, " x ", name_of(call.type));
  if (call.reduction != reduction_kind::none) out += text(", ", name_of(call.reduction));
  if (call.peer < 0) return out;
  return text(out, ", ", is_transfer(call.kind) ? direction : "root ", call.peer);
}

}  // namespace detail

/// "all_reduce #86645 (1 x float32, sum) at train.cpp:637"
inline std::string to_string(const call_record& call) {
  std::string out = name_of(call.kind);
  if (call.number != 0) out += detail::text(" #", call.number);
  const std::string arguments = detail::describe_arguments(call);
  if (!arguments.empty()) out += detail::text(" (", arguments, ")");
  if (call.where.line != 0) out += detail::text(" at ", call.where);
  return out;
}

NCCLPP_END_NAMESPACE
