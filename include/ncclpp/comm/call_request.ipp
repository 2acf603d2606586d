#pragma once

#include <ncclpp/comm/call_request.hpp>
#include <ncclpp/comm/comm_state.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_INLINE error_context call_request::context() const {
  const comm_state& comm = checked(state, operation, where);
  const error_context made = comm.link->context(operation, where);
  if (comm.watch) comm.watch->throw_if_unusable(made);
  return made;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
