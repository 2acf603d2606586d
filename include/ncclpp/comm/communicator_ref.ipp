#pragma once

#include <ncclpp/comm/communicator_ref.hpp>
#include <ncclpp/comm/connect_state.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_INLINE shared_state borrow_state(const api_table& api, ncclComm_t handle, call_site where) {
  const error_context context{"communicator_ref", where};
  check_timeout_variables(context);
  auto state = std::make_shared<comm_state>(
      connect_to(api, handle, default_timeout("NCCLPP_CONNECT_TIMEOUT"), context));
  state->link->direct.learn(api, state->device);
  state->borrowed_timeout = default_timeout("NCCLPP_TIMEOUT");
  return state;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
