#pragma once

#include <ncclpp/comm/communicator.hpp>
#include <ncclpp/job/job.hpp>

#include <optional>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

shared_state join_job(const api_table& api, const job_plan& plan, std::optional<device> chosen,
                      const options& settings, call_site where);

}  // namespace detail

/// Meets the other ranks of a job and returns this rank's communicator, whose failures name the
/// rank at fault. Its GPU is that of the local rank, or the only one that is visible.
///
/// All ranks make their calls of `connect` in the same order, one at a time. It blocks for
/// `connect_timeout` at most in the rendezvous, plus a few seconds to tell who is at fault, and
/// as long again in NCCL's init. Throws rendezvous_error if the ranks do not all arrive or do not
/// fit together, and otherwise what the constructor of a communicator throws.
template <class Api = linked_api>
[[nodiscard]] basic_communicator<Api> connect(const job& ranks, const options& settings = {},
                                              call_site where = call_site::current()) {
  return detail::access::construct<basic_communicator<Api>>(detail::join_job(
      detail::api_of<Api>, *detail::access::state(ranks), std::nullopt, settings, where));
}

/// The same, on a GPU of the caller's choice.
template <class Api = linked_api>
[[nodiscard]] basic_communicator<Api> connect(const job& ranks, device gpu,
                                              const options& settings = {},
                                              call_site where = call_site::current()) {
  return detail::access::construct<basic_communicator<Api>>(
      detail::join_job(detail::api_of<Api>, *detail::access::state(ranks), gpu, settings, where));
}

NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/job/connect.ipp>
#endif
