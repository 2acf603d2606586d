#pragma once

/// \file
/// From ncclpp's options to NCCL's configuration.

#include <ncclpp/options.hpp>

#include <algorithm>
#include <atomic>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

inline void check_options(const options& chosen, const error_context& context) {
  check_timeout_variables(context);
  check_timeout(chosen.timeout, context, "options.timeout");
  check_timeout(chosen.connect_timeout, context, "options.connect_timeout");
  check_timeout(chosen.warn_after, context, "options.warn_after");
  if (chosen.history_size == 0 || chosen.history_size > 1U << 20) {
    refuse(context, "options.history_size is ", chosen.history_size,
           ", and must be from 1 to 1048576");
  }
  if (chosen.ranks_per_id.value_or(1) < 1) {
    refuse(context, "options.ranks_per_id is ", *chosen.ranks_per_id, ", and must be positive");
  }
  if (chosen.dump_directory.find('\0') != std::string::npos) {
    refuse(context, "options.dump_directory has a null character, which no path can have");
  }
}

/// A copy of `name` that lasts as long as the process. NCCL keeps only a pointer to a
/// communicator's name, and hands it on to raw children, so it can be read long after a
/// `release()`.
NCCLPP_COLD inline const char* lasting_name(const char* name) {
  struct entry {
    std::string name;
    const entry* next;
  };
  static std::atomic<const entry*> newest{nullptr};
  for (const entry* each = newest; each != nullptr; each = each->next) {
    if (each->name == name) return each->name.c_str();
  }
  auto* const added = new entry{name, newest};
  while (!newest.compare_exchange_weak(added->next, added)) {
  }
  return added->name.c_str();
}

/// Whether the options let a call run beside a graph that has captured the communicator.
inline bool allows_graph_mixing(const options& chosen) noexcept {
  return chosen.graph_usage_mode.value_or(2) == 2;
}

/// NCCL silently ignores a field that it does not know, so setting one is refused here.
NCCLPP_COLD inline void check_config_fields(const options& chosen, int version,
                                            const error_context& context) {
  const struct {
    int since;
    bool is_set;
    const char* name;
  } fields[] = {
      {22600, chosen.traffic_class.has_value(), "traffic_class"},
      {22700, chosen.comm_name.has_value(), "comm_name"},
      {22700, chosen.collnet_enable.has_value(), "collnet_enable"},
      {22700, chosen.cta_policy.has_value(), "cta_policy"},
      {22700, chosen.shrink_share.has_value(), "shrink_share"},
      {22700, chosen.nvls_ctas.has_value(), "nvls_ctas"},
      {22800, chosen.channels_per_net_peer.has_value(), "channels_per_net_peer"},
      {22800, chosen.nvlink_centric_sched.has_value(), "nvlink_centric_sched"},
      {22902, chosen.graph_usage_mode.has_value(), "graph_usage_mode"},
      {22902, chosen.num_rma_ctx.has_value(), "num_rma_ctx"},
      {23003, chosen.max_p2p_peers.has_value(), "max_p2p_peers"},
      {23007, chosen.graph_stream_ordering.has_value(), "graph_stream_ordering"},
      {23100, chosen.launch_order_implicit.has_value(), "launch_order_implicit"},
      {23100, chosen.num_rma_sig.has_value(), "num_rma_sig"},
      {23100, chosen.rma_eager_init.has_value(), "rma_eager_init"},
      {23100, chosen.host_cft_mode.has_value(), "host_cft_mode"},
      {23200, chosen.nvls_host_mode.has_value(), "nvls_host_mode"},
  };
  for (const auto& [since, is_set, name] : fields) {
    if (!is_set) continue;
    require_nccl(since, version, text("options::", name), context);
    require_nccl(since, NCCL_VERSION_CODE, text("building with options::", name), context);
  }
}

/// The configuration points into `chosen`.
NCCLPP_COLD inline ncclConfig_t make_config(const options& chosen, int version,
                                            const error_context& context) {
  check_config_fields(chosen, version, context);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = chosen.blocking.value_or(version >= since::grouped_abort);

  const auto set = [](auto& field, const auto& value) {
    if (value) field = *value;
  };
  set(config.cgaClusterSize, chosen.cga_cluster_size);
  set(config.minCTAs, chosen.min_ctas);
  // NCCL compares the two before it fills in defaults, and caps this at its own limit.
  if (chosen.min_ctas) config.maxCTAs = (std::max)(*chosen.min_ctas, 64);
  set(config.maxCTAs, chosen.max_ctas);
  set(config.splitShare, chosen.split_share);
  if (chosen.net_name) config.netName = chosen.net_name->c_str();

#if NCCL_VERSION_CODE >= 22600
  set(config.trafficClass, chosen.traffic_class);
#endif
#if NCCL_VERSION_CODE >= 22700
  if (chosen.comm_name) config.commName = chosen.comm_name->c_str();
  set(config.collnetEnable, chosen.collnet_enable);
  set(config.CTAPolicy, chosen.cta_policy);
  set(config.shrinkShare, chosen.shrink_share);
  set(config.nvlsCTAs, chosen.nvls_ctas);
#endif
#if NCCL_VERSION_CODE >= 22800
  set(config.nChannelsPerNetPeer, chosen.channels_per_net_peer);
  set(config.nvlinkCentricSched, chosen.nvlink_centric_sched);
#endif
#if NCCL_VERSION_CODE >= 22902
  set(config.graphUsageMode, chosen.graph_usage_mode);
  set(config.numRmaCtx, chosen.num_rma_ctx);
#endif
#if NCCL_VERSION_CODE >= 23003
  set(config.maxP2pPeers, chosen.max_p2p_peers);
#endif
#if NCCL_VERSION_CODE >= 23007
  set(config.graphStreamOrdering, chosen.graph_stream_ordering);
#endif
#if NCCL_VERSION_CODE >= 23100
  set(config.launchOrderImplicit, chosen.launch_order_implicit);
  set(config.numRmaSig, chosen.num_rma_sig);
  set(config.rmaEagerInit, chosen.rma_eager_init);
  set(config.hostCftMode, chosen.host_cft_mode);
#endif
#if NCCL_VERSION_CODE >= 23200
  set(config.nvlsHostMode, chosen.nvls_host_mode);
#endif

  if (chosen.configure) chosen.configure(config);
#if NCCL_VERSION_CODE >= 22700
  if (config.commName != nullptr) config.commName = lasting_name(config.commName);
#endif
  return config;
}

/// What the options of `adopt` say of the configuration that the handle was made with.
inline ncclConfig_t declared_config(const options& chosen) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  if (chosen.split_share) config.splitShare = *chosen.split_share;
#if NCCL_VERSION_CODE >= 22700
  if (chosen.shrink_share) config.shrinkShare = *chosen.shrink_share;
  if (chosen.cta_policy) config.CTAPolicy = *chosen.cta_policy;
#endif
#if NCCL_VERSION_CODE >= 23100
  if (chosen.rma_eager_init) config.rmaEagerInit = *chosen.rma_eager_init;
#endif
  if (chosen.configure) chosen.configure(config);
  return config;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
