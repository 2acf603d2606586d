#pragma once

#include <ncclpp/core/api.hpp>
#include <ncclpp/core/errors.hpp>
#include <ncclpp/core/function_ref.hpp>

#include <utility>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

void run_group(const nccl_table& nccl, function_ref<> body, const error_context& context);

}  // namespace detail

/// Runs `body`, and then issues the calls that it made as one. A thread that drives several ranks
/// needs this, and so do transfers that depend on each other. Groups nest, and belong to a thread.
///
/// Each call is checked where it is made. If `body` throws, none of its calls is issued and the
/// communicators still work. An owner destroyed in `body` is released after the calls are issued.
/// Raw NCCL calls in `body` join the group, but go first and cannot be cancelled. Waiting in `body`
/// is a usage_error. Blocks and throws as its calls would.
template <class Api = linked_api, class Body>
void group(Body&& body, call_site where = call_site::current()) {
  detail::run_group(detail::api_of<Api>, [&] { std::forward<Body>(body)(); }, {"group", where});
}

NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/comm/group.ipp>
#endif
