#pragma once

#include <ncclpp/watch/call_record.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_INLINE std::string describe_arguments(const call_record& call) {
  if (!has_data(call.kind)) return {};
  std::string out = text(call.count, " x ", name_of(call.type));
  if (call.reduction != reduction_kind::none) out += text(", ", name_of(call.reduction));
  if (call.peer < 0) return out;
  if (!is_transfer(call.kind)) return text(out, ", root ", call.peer);
  return text(out, call.kind == call_kind::send ? ", to rank " : ", from rank ", call.peer);
}

}  // namespace detail

NCCLPP_INLINE std::string to_string(const call_record& call) {
  std::string out = name_of(call.kind);
  if (call.number != 0) out += detail::text(" #", call.number);
  const std::string arguments = detail::describe_arguments(call);
  if (!arguments.empty()) out += detail::text(" (", arguments, ")");
  if (call.where.line != 0) out += detail::text(" at ", call.where);
  return out;
}

NCCLPP_END_NAMESPACE
