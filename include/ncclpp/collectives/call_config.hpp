#pragma once

/// \file
/// NCCL's settings for single collectives. with_config.hpp applies them.

#include <ncclpp/detail/base/config.hpp>

#include <cstdint>
#include <optional>
#include <string>

NCCLPP_BEGIN_NAMESPACE

/// The fields of ncclCollConfig_t: see with_config. Unset ones are left to the communicator. NCCL's
/// environment variables, such as NCCL_MAX_CTAS, override both. A *CTA* is a thread block.
struct call_config {
  std::optional<int> min_ctas = {};          ///< minCTAs: the fewest that the kernel uses.
  std::optional<int> max_ctas = {};          ///< maxCTAs: the most, up to the communicator's limit.
  std::optional<int> nvls_ctas = {};         ///< nvlsCTAs: the most for NVLink SHARP.
  std::optional<int> cga_cluster_size = {};  ///< cgaClusterSize, from 0 to 8. A group has only one.
  /// CTAPolicy. Under NCCL_CTA_POLICY_ZERO, an abort cannot free a call on a symmetric window.
  std::optional<int> cta_policy = {};
  /// algSelection: those that NCCL may choose from, such as "RING" or "RING_LL,TREE".
  std::string algorithms = {};
  /// forceAlgSelection: whether it is an error if none of them can be used.
  bool force_algorithms = true;
  /// userProfilerTag, for a profiler plugin. It alone may differ between the ranks.
  std::uint64_t profiler_tag = 0;
};

NCCLPP_END_NAMESPACE
