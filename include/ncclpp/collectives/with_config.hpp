#pragma once

/// \file
/// Wraps `ncclAllReduceConfig(in, out, count, type, op, comm, stream, &config)`, and the same form
/// of each other collective.

#include <ncclpp/detail/call/configured_calls.hpp>

NCCLPP_BEGIN_NAMESPACE

/// Runs `body` as a `group`, and gives `config` to each collective that it makes, on whatever
/// communicator. That includes buckets, barrier, all_gather_v and reduce_scatter_v.
///
///     nc::call_config few_blocks;
///     few_blocks.max_ctas = 4;
///     nc::with_config(few_blocks, [&] { comm.all_reduce(gradients, nc::sum); });
///
/// Every rank gives a collective the same configuration, or else they get a call_mismatch_error
/// that names the field. Throws unsupported_error before NCCL 2.32, and usage_error for a value out
/// of range, for one with_config inside another, and for a call that is made of transfers, which
/// take no configuration. Nothing is enqueued then. Otherwise it throws as `group` does.
template <class Api = linked_api, class Body>
void with_config(const call_config& config, Body&& body, call_site where = call_site::current()) {
  detail::check_config(config, {"with_config", where});
  const auto run = [&] {
    detail::open_group& group = *detail::open_group::current();
    const std::uint32_t before = group.size();
    std::forward<Body>(body)();
    detail::configure_calls(group, before, config);
  };
  detail::run_group(detail::api_of<Api>, run, where);
}

NCCLPP_END_NAMESPACE
