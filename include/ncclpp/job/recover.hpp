#pragma once

#include <ncclpp/comm/communicator.hpp>
#include <ncclpp/core/function_ref.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// `let_go` empties the owner of `state`.
shared_state recover_state(const api_table& api, const shared_state& state, function_ref<> let_go,
                           call_site where);

}  // namespace detail

/// Ends `comm`, agrees with the other survivors on who is gone, and returns a new communicator of
/// the survivors in their old order, on the same GPU and with the same options. Its
/// `previous_ranks()` maps new ranks to those of `comm`. If `comm` has not failed, this fails it.
///
/// It needs a majority of the ranks that are not known to have exited; an exact half needs the
/// lowest of them. Each attempt blocks for `connect_timeout` at most to agree and as long to
/// connect, and a loss meanwhile starts another.
///
/// Throws rendezvous_error if there is no majority or the others have gone on without this rank,
/// and cuda_error or nccl_error if this rank cannot connect. Throws usage_error, and leaves `comm`
/// as it is, if that is closed, has no side channel or belongs to a team.
template <class Api>
[[nodiscard]] basic_communicator<Api> recover(basic_communicator<Api>&& comm,
                                              call_site where = call_site::current()) {
  return detail::access::construct<basic_communicator<Api>>(detail::recover_state(
      detail::api_of<Api>, detail::access::state(comm), [&] { comm = {}; }, where));
}

NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/job/recover.ipp>
#endif
