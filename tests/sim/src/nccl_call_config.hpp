// The configuration of a single collective, from NCCL 2.32 on.
#pragma once

#include "comm.hpp"
#include "group.hpp"

namespace ncclpp::sim::detail {

inline constexpr int since_call_config = 23200;

#if NCCL_VERSION_CODE >= 23100
using call_config = ncclCollConfig_t;
#else
struct call_config {
  std::size_t size;
  unsigned magic;
  unsigned version;
  void* ext;
  int minCTAs;
  int maxCTAs;
  int nvlsCTAs;
  int cgaClusterSize;
  const char* algSelection;
  int forceAlgSelection;
  int CTAPolicy;
};
#endif

/// Refuses what NCCL refuses. No setting changes a result, so the simulator then ignores them.
/// `what` is empty for a collective that NCCL builds from sends and receives.
void check_call_config(const call_config& config, std::optional<operation> what);

}  // namespace ncclpp::sim::detail
