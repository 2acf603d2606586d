#pragma once

#include <ncclpp/comm/call_request.hpp>
#include <ncclpp/comm/comm_state.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_INLINE error_context call_request::context() const {
  return checked(state, operation, where).link->context(operation, where);
}

}  // namespace detail
NCCLPP_END_NAMESPACE
