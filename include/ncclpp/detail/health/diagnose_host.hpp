#pragma once

/// \file
/// The host's limits and variables. Each is a warning only on a node where it breaks jobs.

#include <ncclpp/detail/health/file_tree.hpp>
#include <ncclpp/detail/health/wording.hpp>

#include <fmt/format.h>

#include <algorithm>

NCCLPP_BEGIN_NAMESPACE
namespace health::detail {

inline bool enabled(const report& node, const char* name) {
  const std::string* const value = variable(node, name);
  return value != nullptr && number(*value).value_or(0) != 0;
}

inline void diagnose_limits(const report& node, findings& all) {
  const host_info& host = node.host;
  // NCCL passes data between the ranks of a host through files here, tens of megabytes a rank.
  if (const std::size_t gpus = visible_gpus(node).size();
      gpus > 1 && host.shm_free && *host.shm_free < gibibyte) {
    const bool tight = *host.shm_free <= gpus * 32 * mebibyte;
    add(all, tight ? severity::warning : severity::note, "shm_small",
        fmt::format("/dev/shm is small for {} GPUs", gpus),
        {fmt::format("{} free of {}", size_text(*host.shm_free),
                     size_text(host.shm_total.value_or(0)))},
        "Clear it or give it 1 GiB: docker run --shm-size=1g, or an emptyDir with medium: Memory.");
  }
  if (host.memlock && *host.memlock < gibibyte && !host.memlock_exempt &&
      !host.rdma_devices.empty() && !enabled(node, "NCCL_IB_DISABLE")) {
    add(all, severity::warning, "memlock_low", "The locked-memory limit is too low for RDMA",
        {fmt::format("it is {}, and NCCL pins buffers for {}", size_text(*host.memlock),
                     list_text(host.rdma_devices))},
        "Lift it: ulimit -l unlimited, docker run --ulimit memlock=-1, or LimitMEMLOCK=infinity.");
  }
  const std::uint64_t swap = host.swap_total.value_or(0);
  if (swap > 0 && host.swap_free.value_or(swap) < swap / 10) {
    // Old pages stay in swap long after the shortage that put them there.
    const bool short_now = host.memory_available < host.memory_total.value_or(0) / 10;
    add(all, short_now ? severity::warning : severity::note, "swap_full",
        short_now ? "Swap is full and memory is short" : "Swap is full, though memory is available",
        {fmt::format("{} of {} swap free; {} of {} memory available", size_text(*host.swap_free),
                     size_text(swap), size_text(host.memory_available.value_or(0)),
                     size_text(host.memory_total.value_or(0)))},
        "Look for what a job left behind: ps -eo pid,stat,rss,comm --sort=-rss, and /dev/shm.");
  }
  if (host.files.bad()) {
    add(all, severity::failure, "kernel_hung", "The kernel does not answer",
        {probe_text(host.files)}, "Look for hung tasks in dmesg, and reboot if this lasts.");
  }
}

// NCCL's filters: "a,b" are prefixes, "=a,b" exact names, and "^" in front inverts either.
// An RDMA device may carry a port, "mlx5_0:1".
inline std::vector<std::string> select_devices(std::string_view filter,
                                               const std::vector<std::string>& names) {
  const bool inverted = starts_with(filter, "^");
  if (inverted) filter.remove_prefix(1);
  const bool exact = starts_with(filter, "=");
  if (exact) filter.remove_prefix(1);
  const std::vector<std::string> entries = split(filter, ",");
  std::vector<std::string> selected;
  for (const std::string& name : names) {
    const bool listed =
        entries.empty() ||
        std::any_of(entries.begin(), entries.end(), [&](const std::string& entry) {
          const std::size_t port = entry.find(':');
          if (inverted && port != std::string::npos) return false;  // its other ports remain
          return exact ? name == entry.substr(0, port) : starts_with(name, entry.substr(0, port));
        });
    if (listed != inverted) selected.push_back(name);
  }
  return selected;
}

inline void diagnose_variables(const report& node, findings& all) {
  const host_info& host = node.host;
  const auto flag = [&](severity level, const std::string& name, const std::string& effect) {
    add(all, level, "variable", fmt::format("{} {}", name, effect),
        {fmt::format("{}={}", name, host.variables.at(name))},
        "Correct or unset it, unless that is meant.");
  };
  const bool rdma = !host.rdma_devices.empty();
  const bool rdma_off = enabled(node, "NCCL_IB_DISABLE");
  const std::size_t gpus = visible_gpus(node).size();

  if (const auto* filter = variable(node, "NCCL_SOCKET_IFNAME");
      filter && !host.interfaces.empty()) {
    const std::vector<std::string> selected = select_devices(*filter, host.interfaces);
    if (selected.empty()) {
      flag(severity::warning, "NCCL_SOCKET_IFNAME",
           "matches none of " + list_text(host.interfaces, 6));
    } else if (selected == std::vector<std::string>{"lo"}) {
      flag(severity::note, "NCCL_SOCKET_IFNAME",
           "selects only loopback, which reaches no other node");
    }
  }
  if (const auto* filter = variable(node, "NCCL_IB_HCA");
      filter && rdma && !rdma_off && select_devices(*filter, host.rdma_devices).empty()) {
    flag(severity::warning, "NCCL_IB_HCA", "matches none of " + list_text(host.rdma_devices, 6));
  }
  if (const auto* net = variable(node, "NCCL_NET"); net && *net == "IB" && (!rdma || rdma_off)) {
    flag(severity::warning, "NCCL_NET", "demands InfiniBand, which is absent or disabled");
  }
  if (const auto* list = variable(node, "CUDA_VISIBLE_DEVICES"); list && gpus > 0) {
    const std::vector<std::string> entries = split(*list, ",");
    if (entries.size() > gpus && !starts_with(*list, "MIG-")) {
      flag(severity::warning, "CUDA_VISIBLE_DEVICES",
           fmt::format("names {} GPUs, but CUDA finds {}", entries.size(), gpus));
    }
  }
  if (enabled(node, "CUDA_LAUNCH_BLOCKING")) {
    flag(gpus > 1 ? severity::warning : severity::note, "CUDA_LAUNCH_BLOCKING",
         "makes each launch wait, which can deadlock collectives");
  }
  for (const std::string& name : host.missing_files)
    flag(severity::note, name, "names a missing file");
  if (rdma && rdma_off) flag(severity::note, "NCCL_IB_DISABLE", "leaves the RDMA devices unused");
  for (const char* name : {"NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"}) {
    if (gpus > 1 && enabled(node, name))
      flag(severity::note, name, "turns off a fast path between GPUs");
  }
  for (const char* name : {"NCCL_ALGO", "NCCL_PROTO"}) {
    if (variable(node, name))
      flag(severity::note, name, "overrides NCCL's choice; some calls may have none left");
  }
  if (variable(node, "NCCL_COMM_ID"))
    flag(severity::note, "NCCL_COMM_ID",
         "gives all communicators one address, so they can collide");
}

inline void diagnose_host(const report& node, findings& all) {
  diagnose_limits(node, all);
  diagnose_variables(node, all);
}

}  // namespace health::detail
NCCLPP_END_NAMESPACE
