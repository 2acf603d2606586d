#pragma once

/// \file
/// Pointers to NCCL's own diagnostic tools. Each is empty unless the node's NCCL has that tool.

#include <ncclpp/detail/health/wording.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace health::detail {

inline constexpr int first_nccl_with_ras = 22400;
inline constexpr int first_nccl_with_diagnostics = 23100;

// A sentence to append to the advice on a transfer that failed.
inline const char* path_test_advice(const report& node) {
  return node.software.nccl_library >= first_nccl_with_diagnostics
             ? " With NCCL_RUN_DIAGNOSTICS=1 in a job, NCCL tests each path between its GPUs."
             : "";
}

// What RAS can see and the doctor cannot: a running job, on all its nodes.
inline std::string ras_advice(const report& node) {
  const std::string* const setting = variable(node, "NCCL_RAS_ENABLE");
  const bool off = setting != nullptr && *setting == "0";
  if (off || node.software.nccl_library < first_nccl_with_ras) return {};
  std::string advice = "For a job that is running, NCCL's ncclras shows the state of every rank";
  if (node.software.nccl_library >= first_nccl_with_diagnostics) {
    advice += ", and ncclras -D compares the GPUs, drivers and settings of its nodes";
  }
  return advice + ".";
}

}  // namespace health::detail
NCCLPP_END_NAMESPACE
