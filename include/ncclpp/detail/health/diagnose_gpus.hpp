#pragma once

/// \file
/// GPUs that are lost, damaged, slow or missing.

#include <ncclpp/api.hpp>
#include <ncclpp/detail/health/inventory.hpp>
#include <ncclpp/detail/health/wording.hpp>

#include <fmt/format.h>

NCCLPP_BEGIN_NAMESPACE
namespace health::detail {

inline bool hangs(const gpu_info& gpu) {
  return gpu.nvml.result == outcome::hung || gpu.cuda.result == outcome::hung ||
         gpu.copy.result == outcome::hung;
}

// Whether the GPU is out of memory, or taken by another process in exclusive mode.
inline bool occupied(const gpu_info& gpu) {
  return gpu.copy.code == cudaErrorMemoryAllocation || gpu.copy.code == cudaErrorDevicesUnavailable;
}

inline std::string reset_advice(const gpu_info& gpu) {
  return fmt::format("Stop its processes and reset it (nvidia-smi --gpu-reset -i {}).", gpu.bus_id);
}

inline void diagnose_access(const gpu_info& gpu, int number, findings& all) {
  const std::string name = gpus_text({number});
  std::vector<std::string> evidence;
  if (off_bus(gpu)) evidence.push_back(fmt::format("PCI device {} reads revision ff", gpu.bus_id));
  for (const probe* state : {&gpu.nvml, &gpu.cuda, &gpu.copy}) {
    if (state->bad()) evidence.push_back(probe_text(*state));
  }
  if (evidence.empty()) return;
  const auto fail = [&](const char* code, const char* what, std::string advice) -> finding& {
    return add(all, severity::failure, code, name + what, evidence, std::move(advice), {number});
  };

  if (lost(gpu)) {
    fail("gpu_lost", " has fallen off the bus",
         "Save dmesg (Xid 79), then reboot: a GPU reset cannot reach it. If it stays away, "
         "power-cycle the node and check its power and seating.")
        .needs_reboot = true;
  } else if (hangs(gpu)) {
    fail("gpu_hung", " does not answer",
         "Unless a longer --timeout helps, save dmesg and reboot the node.")
        .needs_reboot = true;
  } else if (gpu.copy.result == outcome::corrupt) {
    fail("gpu_corrupt", " corrupts data",
         "Take it out of service and run the vendor's diagnostics.");
  } else if (occupied(gpu)) {
    add(all, severity::warning, "gpu_occupied", name + " has no room for another process", evidence,
        "Wait for its users or end them; check its compute mode with nvidia-smi -q -d COMPUTE.",
        {number});
  } else {
    fail("gpu_error", " answers with errors",
         (gpu.bus_id.empty() ? "Reset it." : reset_advice(gpu)) + " If that fails, reboot.");
  }
}

inline void diagnose_damage(const gpu_info& gpu, int number, findings& all) {
  const std::string name = gpus_text({number});
  if (gpu.remap_failed) {
    add(all, severity::failure, "remap_failed", name + " has bad memory that it cannot retire",
        {"a row remapping has failed"}, "Have the GPU replaced.", {number});
  }
  if (gpu.uncorrected_ecc.value_or(0) > 0) {
    add(all, severity::failure, "ecc_errors", name + " has uncorrected ECC errors",
        {fmt::format("{} since the driver was loaded", *gpu.uncorrected_ecc)},
        reset_advice(gpu) + " If they return, have it replaced.", {number});
  } else if (gpu.remap_pending) {
    add(all, severity::note, "remap_pending", name + " has memory waiting to be retired",
        {"a row remapping is pending; the pages are out of use until then"},
        "When it is idle: " + reset_advice(gpu), {number});
  }
  const figure& peak = gpu.limits.memory_bandwidth;
  if (gpu.copy_bandwidth.known() && peak.origin == source::derived &&
      gpu.copy_bandwidth.value < peak.value / 2) {
    add(all, severity::note, "gpu_slow", name + " copies at less than half its memory bandwidth",
        {fmt::format("{:.0f} GB/s measured, {:.0f} GB/s derived", gpu.copy_bandwidth.value / 1e9,
                     peak.value / 1e9)},
        "Unless it is shared, look for throttling: nvidia-smi -q -d PERFORMANCE.", {number});
  }
}

inline void diagnose_gpus(const report& node, findings& all) {
  for (std::size_t i = 0; i < node.gpus.size(); ++i) {
    diagnose_access(node.gpus[i], static_cast<int>(i), all);
    diagnose_damage(node.gpus[i], static_cast<int>(i), all);
  }
  if (node.software.cuda.result == outcome::skipped) return;

  const std::vector<int> hidden =
      gpus_where(node, [](const gpu_info& gpu) { return !gpu.cuda_device && !unreachable(gpu); });
  if (!hidden.empty() && !node.software.cuda.bad()) {
    std::vector<std::string> where;
    for (const int number : hidden) {
      const gpu_info& gpu = gpu_at(node, number);
      const bool other_driver = gpu.pci && gpu.pci->driver != "nvidia";
      where.push_back(other_driver ? fmt::format("{} (driver \"{}\")", gpu.bus_id, gpu.pci->driver)
                                   : gpu.bus_id);
    }
    add(all, severity::note, "gpu_hidden",
        gpus_text(hidden) + " went untested, being hidden from CUDA",
        {"present at " + list_text(where)},
        "This is normal for a job with part of a node. Otherwise look for RmInitAdapter in dmesg.",
        hidden);
  }

  const std::vector<int> working = gpus_where(node, [](const gpu_info& gpu) {
    return gpu.cuda.result == outcome::passed && !unreachable(gpu);
  });
  if (static_cast<int>(working.size()) < node.expected_gpus.value_or(0)) {
    add(all, severity::failure, "too_few_gpus",
        fmt::format("CUDA can use {}, not the {} expected", count_text(working.size(), "GPU"),
                    *node.expected_gpus),
        {fmt::format("{} found in all", node.gpus.size())},
        "Compare lspci -d 10de: with nvidia-smi -L, and look for NVRM in dmesg.");
  }
}

}  // namespace health::detail
NCCLPP_END_NAMESPACE
