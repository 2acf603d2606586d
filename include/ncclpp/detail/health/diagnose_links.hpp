#pragma once

/// \file
/// Transfers that failed, and the settings of the PCI bus that can explain them.

#include <ncclpp/detail/health/file_tree.hpp>
#include <ncclpp/detail/health/inventory.hpp>
#include <ncclpp/detail/health/nccl_tools.hpp>
#include <ncclpp/detail/health/wording.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <set>

NCCLPP_BEGIN_NAMESPACE
namespace health::detail {

inline bool iommu_translates(const gpu_info& gpu) {
  return gpu.pci && starts_with(gpu.pci->iommu, "DMA");
}

inline std::vector<int> ends_of(const std::vector<link_info>& links) {
  std::set<int> ends;
  for (const link_info& link : links) ends.insert({link.from, link.to});
  return {ends.begin(), ends.end()};
}

template <class Predicate>
std::vector<link_info> links_where(const report& node, Predicate wanted) {
  std::vector<link_info> links;
  std::copy_if(node.links.begin(), node.links.end(), std::back_inserter(links), wanted);
  return links;
}

inline std::string links_text(const std::vector<link_info>& links) {
  std::vector<std::string> names;
  names.reserve(links.size());
  for (const link_info& link : links) names.push_back(fmt::format("{}>{}", link.from, link.to));
  return list_text(names, 6);
}

// Describes the ACS and IOMMU settings that send direct PCIe traffic on `links` through the CPU.
inline std::vector<std::string> pcie_redirections(const report& node,
                                                  std::vector<link_info> links) {
  const auto unaffected = [](const link_info& link) {
    return link.kind == link_kind::nvlink || link.peer_access != true;
  };
  links.erase(std::remove_if(links.begin(), links.end(), unaffected), links.end());
  std::set<std::string> bridges;
  std::vector<int> translated;
  for (const int number : ends_of(links)) {
    const gpu_info& gpu = gpu_at(node, number);
    if (gpu.pci) bridges.insert(gpu.pci->acs_bridges.begin(), gpu.pci->acs_bridges.end());
    if (iommu_translates(gpu)) translated.push_back(number);
  }
  std::vector<std::string> redirections;
  if (!bridges.empty()) {
    redirections.push_back("ACS redirects peer traffic at " +
                           list_text({bridges.begin(), bridges.end()}));
  }
  if (!translated.empty())
    redirections.push_back("the IOMMU translates for " + gpus_text(translated));
  return redirections;
}

inline constexpr const char* bus_advice =
    "On bare metal, turn off ACS and boot with iommu=pt or without the IOMMU.";

inline void diagnose_copies(const report& node, outcome result, const char* code, const char* what,
                            findings& all) {
  const auto links =
      links_where(node, [&](const link_info& link) { return link.copy.result == result; });
  if (links.empty()) return;
  const link_info& first = links.front();
  std::vector<std::string> evidence{
      fmt::format("{}: {}", links_text({first}), probe_text(first.copy))};
  const std::vector<std::string> redirections = pcie_redirections(node, links);
  evidence.insert(evidence.end(), redirections.begin(), redirections.end());

  std::string advice =
      redirections.empty()
          ? "Look for Xid and AER errors in dmesg; as root, the doctor also checks ACS."
          : bus_advice;
  if (redirections.empty() && first.kind == link_kind::nvlink) {
    advice = "Read nvidia-smi nvlink -e and the fabric manager's log, then reset the GPUs.";
  }
  const bool direct = first.peer_access == true;
  if (direct) {
    advice += " Until then, NCCL_P2P_DISABLE=1 avoids the direct path.";
    advice += path_test_advice(node);
  }
  add(all, severity::failure, code,
      fmt::format("Peer copies {} ({}){}", what, links_text(links),
                  direct ? ", though CUDA reports peer access" : ""),
      evidence, advice, ends_of(links));
}

inline void diagnose_all_reduce(const report& node, findings& all) {
  const probe& state = node.all_reduce;
  if (!state.bad()) return;
  const bool explained = std::any_of(all.begin(), all.end(), [](const finding& each) {
    return each.level == severity::failure && each.code != "memory_orphaned";
  });
  std::vector<std::string> evidence{probe_text(state)};
  std::string advice = "Mend the other failures first.";
  if (!explained) {
    const std::vector<std::string> redirections = pcie_redirections(node, node.links);
    evidence.insert(evidence.end(), redirections.begin(), redirections.end());
    advice = "Run again with --verbose and NCCL_DEBUG=INFO for NCCL's log.";
    if (!redirections.empty()) advice = fmt::format("{} {}", advice, bus_advice);
    advice += path_test_advice(node);
  }
  const auto fail = [&](const char* code, const char* what) {
    add(all, severity::failure, code,
        fmt::format("An all-reduce on {} {}", gpus_text(node.all_reduce_gpus), what), evidence,
        advice, node.all_reduce_gpus);
  };
  if (state.result == outcome::hung) fail("all_reduce_hung", "hangs");
  if (state.result == outcome::corrupt) fail("all_reduce_corrupt", "gives wrong sums");
  if (state.result == outcome::failed) fail("all_reduce_failed", "fails");
}

inline void diagnose_links(const report& node, findings& all) {
  diagnose_copies(node, outcome::hung, "peer_copy_hung", "hang", all);
  diagnose_copies(node, outcome::corrupt, "peer_copy_corrupt", "arrive corrupt", all);
  diagnose_copies(node, outcome::failed, "peer_copy_failed", "fail", all);
  diagnose_all_reduce(node, all);

  const auto bad = [](const link_info& link) { return link.copy.bad(); };
  const std::vector<std::string> redirections = pcie_redirections(node, node.links);
  if (!redirections.empty() && std::none_of(node.links.begin(), node.links.end(), bad) &&
      !node.all_reduce.bad()) {
    add(all, severity::note, "peer_traffic_redirected",
        "Peer traffic over PCIe takes a detour through the CPU", redirections, bus_advice);
  }
  const auto indirect =
      links_where(node, [](const link_info& link) { return link.peer_access == false; });
  if (!indirect.empty()) {
    add(all, severity::note, "no_peer_access",
        "Some GPUs reach each other only through host memory",
        {"no peer access for " + links_text(indirect)},
        "NCCL copes, more slowly. Keep heavy traffic within the pairs that have access.",
        ends_of(indirect));
  }
}

}  // namespace health::detail
NCCLPP_END_NAMESPACE
