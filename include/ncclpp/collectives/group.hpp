#pragma once

/// \file
/// Wraps `ncclGroupStart()` and `ncclGroupEnd()`.

#include <ncclpp/detail/call/group_scope.hpp>

NCCLPP_BEGIN_NAMESPACE

/// Runs `body`, and then enqueues the calls that it made as one. A thread that drives several ranks
/// needs this, and so do transfers that depend on each other. Groups nest, and belong to a thread.
///
/// Each call is checked where it is made. If `body` throws, none of its calls is enqueued and the
/// communicators still work. An owner destroyed in `body` is released after the calls are enqueued.
/// Raw NCCL calls in `body` join the group, but go first and cannot be cancelled. Waiting in `body`
/// is a usage_error, and so is a copy that would overtake a call on the same memory. Memory that
/// another library owns must outlive the group. Blocks and throws as its calls would.
template <class Api = linked_api, class Body>
inline void group(Body&& body, call_site where = call_site::current()) {
  detail::group_scope scope{detail::api_of<Api>, where};
  std::forward<Body>(body)();
  scope.finish(where);
}

NCCLPP_END_NAMESPACE
