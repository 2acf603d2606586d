#pragma once

/// \file
/// Lets basic_communicator's constructor and adopt() compile. team.hpp and job.hpp include it.

#include <ncclpp/communicator.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

shared_state join_by_id(const api_table& api, const unique_id& id, int rank, int size, device on,
                        const options& settings, call_site where);
shared_state join_by_ids(const api_table& api, array_view<const unique_id> ids, int rank, int size,
                         device on, const options& settings, call_site where);
shared_state adopt_handle(const api_table& api, ncclComm_t handle, const options& settings,
                          call_site where);

template <class Api>
struct comm_factory<Api> {
  static shared_state join(const unique_id& id, int rank, int size, device on,
                           const options& settings, call_site where) {
    return join_by_id(api_of<Api>, id, rank, size, on, settings, where);
  }
  static shared_state join(array_view<const unique_id> ids, int rank, int size, device on,
                           const options& settings, call_site where) {
    return join_by_ids(api_of<Api>, ids, rank, size, on, settings, where);
  }
  static shared_state adopt(ncclComm_t handle, const options& settings, call_site where) {
    return adopt_handle(api_of<Api>, handle, settings, where);
  }
};

}  // namespace detail
NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/detail/runtime/comm_factory.ipp>
#endif
