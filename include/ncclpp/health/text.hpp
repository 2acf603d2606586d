#pragma once

/// \file
/// A report as one screen of text.

#include <ncclpp/detail/health/nccl_tools.hpp>
#include <ncclpp/detail/health/page.hpp>
#include <ncclpp/health/diagnose.hpp>
#include <ncclpp/health/report.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <map>

NCCLPP_BEGIN_NAMESPACE
namespace health {

/// How `to_text` lays a report out.
struct text_style {
  std::size_t width = 100;  ///< Where sentences wrap. Tables and long words may run over.
  bool color = false;       ///< Whether to use ANSI colours.
};

namespace detail {

inline void write_software(page& out, const software_info& software) {
  if (software.cuda.result == outcome::skipped) return;
  std::string nccl = software.nccl_library > 0 ? nccl_version_text(software.nccl_library) : "none";
  if (software.nccl_cuda > 0) nccl += " for CUDA " + cuda_version_text(software.nccl_cuda);
  nccl +=
      fmt::format(" (header {}) {}", nccl_version_text(software.nccl_header), software.nccl_path);
  out.paragraph({"NCCL", ansi::bold}, {nccl});

  const std::string driver = software.cuda_driver > 0
                                 ? fmt::format("driver {} for CUDA {}", software.kernel_module,
                                               cuda_version_text(software.cuda_driver))
                                 : "no driver";
  const char* fit = versions_fit(software) ? "; the versions fit" : "; the versions do not fit";
  if (software.cuda_driver == 0 || software.nccl_library == 0) fit = "";
  out.paragraph(
      {"CUDA", ansi::bold},
      {fmt::format("runtime {}, {}{}", cuda_version_text(software.cuda_runtime), driver, fit)});
}

inline void write_host(page& out, const report& node) {
  const host_info& host = node.host;
  const auto size = [](const std::optional<std::uint64_t>& bytes) {
    return bytes == 0U ? "none" : bytes ? size_text(*bytes) : "unknown";
  };
  const auto any = [&](bool (*wanted)(const pci_info&)) {
    return !gpus_where(node, [&](const gpu_info& gpu) {
              return gpu.pci && wanted(*gpu.pci);
            }).empty();
  };
  const char* iommu =
      any([](const pci_info& pci) { return !pci.iommu.empty(); }) ? "passthrough" : "not seen";
  if (!gpus_where(node, iommu_translates).empty()) iommu = "on";
  const char* acs =
      any([](const pci_info& pci) { return pci.acs_readable; }) ? "on no switch" : "not seen";
  if (any([](const pci_info& pci) { return !pci.acs_bridges.empty(); })) acs = "on";
  out.paragraph(
      {"Host", ansi::bold},
      {fmt::format("/dev/shm {}, memlock {}, swap {}, IOMMU {}, ACS {}", size(host.shm_total),
                   size(host.memlock), size(host.swap_total), iommu, acs)});
}

inline cell state_of(const gpu_info& gpu) {
  if (lost(gpu)) return {"LOST", ansi::red};
  if (hangs(gpu)) return {"HUNG", ansi::red};
  if (gpu.copy.result == outcome::corrupt) return {"CORRUPT", ansi::red};
  if (unreachable(gpu) || (gpu.copy.bad() && !occupied(gpu))) return {"ERROR", ansi::red};
  if (gpu.remap_failed || gpu.uncorrected_ecc.value_or(0) > 0) return {"ECC ERRORS", ansi::red};
  if (orphaned_memory(gpu) > 0) return {"memory held", ansi::yellow};
  if (in_use(gpu) || occupied(gpu)) return {"in use", ansi::cyan};
  return gpu.copy.result == outcome::passed ? cell{"ok", ansi::green} : cell{"untested"};
}

inline void write_gpus(page& out, const report& node) {
  const auto or_dash = [](const std::string& text) { return cell{text.empty() ? "-" : text}; };
  const auto gib = [](const std::optional<std::uint64_t>& bytes) {
    return bytes ? fmt::format("{:.1f}", static_cast<double>(*bytes) / gibibyte) : "?";
  };
  std::vector<std::vector<cell>> rows{
      {{"GPU"}, {"Bus"}, {"Name"}, {"GiB used"}, {"Copy GB/s"}, {"State"}}};
  for (const gpu_info& gpu : node.gpus) {
    const figure& copy = gpu.copy_bandwidth;
    rows.push_back(
        {{fmt::to_string(rows.size() - 1)},
         or_dash(gpu.bus_id),
         or_dash(gpu.name),
         or_dash(gpu.memory_total ? gib(gpu.memory_used) + " of " + gib(gpu.memory_total) : ""),
         or_dash(copy.known() ? fmt::format("{:.0f} measured", copy.value / 1e9) : ""),
         state_of(gpu)});
  }
  out.table(std::move(rows));
}

// "memory 3352 GB/s, link 450 GB/s (derived)". Neighbours with one origin name it once.
inline std::string figures_text(const std::vector<std::pair<std::string, figure>>& figures,
                                double unit, const char* suffix) {
  std::string text;
  source run = source::unknown;
  const auto end_run = [&] { text += fmt::format(" {} ({})", suffix, name_of(run)); };
  for (const auto& [name, rate] : figures) {
    if (!rate.known()) continue;
    if (!text.empty() && rate.origin != run) end_run();
    run = rate.origin;
    const double value = rate.value / unit;
    text += fmt::format("{}{} {:.{}f}", text.empty() ? "" : ", ", name, value, value < 10 ? 1 : 0);
  }
  if (text.empty()) return fmt::format("{} unknown", suffix);
  end_run();
  return text;
}

// GPUs with the same limits are listed together.
inline void write_limits(page& out, const report& node) {
  std::map<std::pair<std::string, std::string>, std::vector<int>> kinds;
  for (const int number :
       gpus_where(node, [](const gpu_info& gpu) { return gpu.attributes.major > 0; })) {
    const gpu_info& gpu = gpu_at(node, number);
    std::vector<std::pair<std::string, figure>> peaks;
    peaks.reserve(precisions.size());
    for (const precision type : precisions)
      peaks.emplace_back(name_of(type), gpu.limits.peak(type));
    const std::string bandwidth =
        figures_text({{"memory", gpu.limits.memory_bandwidth}, {"link", gpu.limits.link_bandwidth}},
                     1e9, "GB/s");
    kinds[{fmt::format("sm_{}{}, {}", gpu.attributes.major, gpu.attributes.minor, bandwidth),
           figures_text(peaks, 1e12, "Top/s")}]
        .push_back(number);
  }
  for (const auto& [lines, numbers] : kinds) {
    out.paragraph({"Limits", ansi::bold}, {fmt::format("{}: {}", gpus_text(numbers), lines.first)});
    out.paragraph({}, {lines.second});
  }
}

// The kind of path, in parentheses if no copy was tried, or else how the copy failed.
inline cell cell_of(const link_info& link) {
  if (link.copy.result == outcome::hung) return {"HUNG", ansi::red};
  if (link.copy.result == outcome::corrupt) return {"CORRUPT", ansi::red};
  if (link.copy.bad()) return {"FAILED", ansi::red};
  std::string text = link.peer_access == true ? "peer" : "?";
  if (link.kind == link_kind::nvlink) text = fmt::format("NV{}", link.nvlinks);
  if (link.kind == link_kind::pcie_switch) text = "switch";
  if (link.kind == link_kind::host_bridge) text = "CPU";
  if (link.kind == link_kind::cross_socket) text = "socket";
  if (link.peer_access == false) text = "host";
  return link.copy.result == outcome::passed ? cell{text, ansi::green} : cell{'(' + text + ')'};
}

inline void write_links(page& out, const report& node) {
  // Rows for the GPUs that CUDA hides would say nothing, and eight of them fill the screen.
  const std::vector<int> shown = visible_gpus(node);
  if (shown.size() < 2) return;
  std::map<std::pair<int, int>, cell> cells;
  for (const link_info& link : node.links) {
    const bool dead = unreachable(gpu_at(node, link.from)) || unreachable(gpu_at(node, link.to));
    cells[{link.from, link.to}] = dead ? cell{"-"} : cell_of(link);
  }
  std::vector<std::vector<cell>> rows{{{"Links"}}};
  for (const int from : shown) {
    rows.front().push_back({fmt::format("to {}", from)});
    rows.push_back({{fmt::format("from {}", from)}});
    for (const int to : shown) rows.back().push_back(from == to ? cell{"."} : cells[{from, to}]);
  }
  out.blank_line();
  out.table(std::move(rows));
}

inline void write_transfers(page& out, const report& node) {
  const auto count = [&](auto wanted) { return links_where(node, wanted).size(); };
  const std::size_t tried =
      count([](const link_info& link) { return link.copy.result != outcome::skipped; });
  const std::size_t good =
      count([](const link_info& link) { return link.copy.result == outcome::passed; });
  std::string text = tried > 0 ? fmt::format("{} of {} peer copies verified; ", good, tried) : "";
  const probe& sum = node.all_reduce;
  if (sum.result == outcome::skipped) {
    text += sum.detail.empty() ? "no data was moved" : "no all-reduce: " + sum.detail;
  } else {
    text += fmt::format("all-reduce on {} {}", gpus_text(node.all_reduce_gpus),
                        sum.bad() ? name_of(sum.result) : "verified");
  }
  out.paragraph({"Proof", ansi::bold}, {text});
}

inline void write_findings(page& out, const report& node) {
  for (const finding& each : node.findings) {
    cell label{"note", ansi::cyan};
    if (each.level == severity::warning) label = {"WARNING", ansi::yellow};
    if (each.level == severity::failure) label = {"FAILURE", ansi::red};
    out.paragraph(label, {each.summary, ansi::bold});
    for (const std::string& evidence : each.evidence) out.paragraph({}, {"- " + evidence}, 2);
    out.paragraph({}, {"> " + each.advice}, 2);
  }
}

// Whoever finds no failure on the node has to look at the job next.
inline void write_other_tools(page& out, const report& node) {
  const std::string advice = ras_advice(node);
  if (advice.empty() || node.status() == fitness::unfit) return;
  out.paragraph({"See also", ansi::bold}, {advice});
}

inline void write_status(page& out, const report& node) {
  cell label{"HEALTHY", ansi::green};
  if (node.status() == fitness::warnings) label = {"WARNINGS", ansi::yellow};
  if (node.status() == fitness::unfit) label = {"UNFIT", ansi::red};
  std::vector<std::string> counts;
  for (const severity level : {severity::failure, severity::warning, severity::note}) {
    const auto count = std::count_if(node.findings.begin(), node.findings.end(),
                                     [&](const finding& each) { return each.level == level; });
    if (count > 0) counts.push_back(count_text(static_cast<std::uint64_t>(count), name_of(level)));
  }
  out.paragraph(
      label,
      {fmt::format("{}{} in {:.1f} s.", node.needs_reboot() ? "Drain and reboot this node. " : "",
                   counts.empty() ? "Nothing found" : list_text(counts), node.seconds),
       ansi::bold});
}

}  // namespace detail

/// The report for people; its layout may change. Terminal control characters are escaped.
/// The last line gives the node's fitness.
[[nodiscard]] inline std::string to_text(const report& node, const text_style& style = {}) {
  detail::page out{style.width, style.color};
  out.paragraph({"Node", detail::ansi::bold},
                {(node.host.name.empty() ? "unnamed" : node.host.name) +
                 (node.host.container ? ", in a container" : "") +
                 (node.software.simulated ? ", with SIMULATED GPUs" : "")});
  detail::write_software(out, node.software);
  detail::write_host(out, node);
  if (!node.gpus.empty()) {
    out.blank_line();
    detail::write_gpus(out, node);
    detail::write_limits(out, node);
    detail::write_links(out, node);
    detail::write_transfers(out, node);
  }
  out.blank_line();
  detail::write_findings(out, node);
  detail::write_other_tools(out, node);
  out.blank_line();
  detail::write_status(out, node);
  return out.take();
}

}  // namespace health
NCCLPP_END_NAMESPACE
