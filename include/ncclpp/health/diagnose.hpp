#pragma once

/// \file
/// Derives findings from the facts in a report.

#include <ncclpp/detail/health/diagnose_gpus.hpp>
#include <ncclpp/detail/health/diagnose_host.hpp>
#include <ncclpp/detail/health/diagnose_links.hpp>
#include <ncclpp/detail/health/diagnose_processes.hpp>
#include <ncclpp/detail/health/diagnose_software.hpp>
#include <ncclpp/health/report.hpp>

#include <algorithm>

NCCLPP_BEGIN_NAMESPACE
namespace health {

/// The findings that follow from a report's facts, the most severe first. It reads nothing else,
/// and `check_node` has called it already.
[[nodiscard]] inline std::vector<finding> diagnose(const report& node) {
  // The order matters: the advice of a later finding depends on what the earlier steps found.
  std::vector<finding> all;
  detail::diagnose_gpus(node, all);
  detail::diagnose_software(node, all);
  detail::diagnose_links(node, all);
  detail::diagnose_processes(node, all);
  detail::diagnose_host(node, all);
  std::stable_sort(all.begin(), all.end(),
                   [](const finding& a, const finding& b) { return a.level > b.level; });
  return all;
}

}  // namespace health
NCCLPP_END_NAMESPACE
