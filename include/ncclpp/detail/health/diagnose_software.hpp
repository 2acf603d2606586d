#pragma once

/// \file
/// Whether driver, runtime and NCCL are there and fit together.

#include <ncclpp/detail/base/versions.hpp>
#include <ncclpp/detail/health/inventory.hpp>
#include <ncclpp/detail/health/nvml.hpp>
#include <ncclpp/detail/health/wording.hpp>

#include <fmt/format.h>

#include <algorithm>

NCCLPP_BEGIN_NAMESPACE
namespace health::detail {

// A driver runs any CUDA of its own major version, and all earlier ones.
inline bool driver_runs(const software_info& software, int cuda) {
  return cuda / 1000 <= software.cuda_driver / 1000;
}

inline bool module_mismatch(const software_info& software) {
  return software.cuda.code == cudaErrorSystemDriverMismatch ||
         software.nvml.code == nvml::version_mismatch;
}

inline bool versions_fit(const software_info& software) {
  return software.cuda_driver > 0 && software.nccl_library >= ncclpp::detail::since::supported &&
         driver_runs(software, software.cuda_runtime) &&
         driver_runs(software, software.nccl_cuda) &&
         software.cuda.code != cudaErrorInsufficientDriver && !module_mismatch(software);
}

inline std::vector<std::string> start_errors(const software_info& software) {
  std::vector<std::string> errors;
  for (const probe* start : {&software.cuda, &software.nvml}) {
    if (start->bad()) errors.push_back(probe_text(*start));
  }
  return errors;
}

inline void diagnose_missing_driver(const report& node, findings& all) {
  const software_info& software = node.software;
  if (!software.kernel_module.empty()) {
    add(all, severity::failure, "no_driver", "The driver's library, libcuda.so.1, cannot be loaded",
        {fmt::format("kernel module {} is loaded", software.kernel_module), software.cuda.detail},
        "Start the container with its GPUs (docker run --gpus all), or put the driver's libraries, "
        "not the toolkit's stubs, on LD_LIBRARY_PATH.");
    return;
  }
  add(all, severity::failure, "no_driver", "There is no NVIDIA driver",
      {fmt::format("no libcuda.so.1, no /proc/driver/nvidia, and {} on the PCI bus",
                   count_text(node.gpus.size(), "NVIDIA GPU"))},
      node.gpus.empty() ? "Run on a node with GPUs; in a container, start it with them."
                        : "Install the driver, or load it with modprobe nvidia and read dmesg.");
}

inline void diagnose_missing_gpus(const report& node, findings& all) {
  std::vector<std::string> evidence = start_errors(node.software);
  evidence.push_back(count_text(node.gpus.size(), "NVIDIA GPU") + " found by other means");
  const std::string* const visible = variable(node, "CUDA_VISIBLE_DEVICES");
  if (visible != nullptr) evidence.push_back(fmt::format("CUDA_VISIBLE_DEVICES=\"{}\"", *visible));
  add(all, severity::failure, "no_gpu", "CUDA finds no GPU", evidence,
      visible != nullptr
          ? "Correct or unset CUDA_VISIBLE_DEVICES."
          : "Ask the scheduler or container runtime for GPUs; else look for NVRM in dmesg.");
}

inline void diagnose_driver(const report& node, findings& all) {
  const software_info& software = node.software;
  const probe& cuda = software.cuda;
  std::vector<std::string> evidence = start_errors(software);

  if (cuda.result == outcome::hung || software.nvml.result == outcome::hung) {
    add(all, severity::failure, "driver_hung", "The driver does not answer", evidence,
        "Unless a longer --timeout helps, save dmesg and reboot the node.")
        .needs_reboot = true;
  } else if (module_mismatch(software)) {
    if (!software.kernel_module.empty())
      evidence.push_back("the loaded module is " + software.kernel_module);
    add(all, severity::failure, "driver_mismatch",
        "The driver's kernel module and libraries are of different releases", evidence,
        node.host.container
            ? "Remove the driver libraries from the image; if it has none, reboot the node."
            : "Reboot, or reload the nvidia modules, to finish the driver update.")
        .needs_reboot = !node.host.container;
  } else if (!cuda.bad()) {
    if (software.nvml.bad()) {
      add(all, severity::warning, "nvml_failed", "NVML does not start, and NCCL needs it", evidence,
          "See whether nvidia-smi works here; reinstall the driver if not.");
    }
  } else if (software.cuda_driver == 0 || cuda.code == cudaErrorStubLibrary) {
    diagnose_missing_driver(node, all);
  } else if (cuda.code == cudaErrorInsufficientDriver ||
             !driver_runs(software, software.cuda_runtime)) {
    add(all, severity::failure, "driver_too_old",
        fmt::format("The driver supports CUDA {}, too old for the CUDA {} runtime",
                    cuda_version_text(software.cuda_driver),
                    cuda_version_text(software.cuda_runtime)),
        evidence,
        fmt::format("Update the driver, or use programs built with CUDA {}.x.",
                    software.cuda_driver / 1000));
  } else if (cuda.code == cudaErrorNoDevice) {
    diagnose_missing_gpus(node, all);
  } else {
    const char* advice =
        "Look for NVRM and Xid in dmesg. Reload nvidia_uvm; if that fails, reboot.";
    if (cuda.code == cudaErrorSystemNotReady) {
      advice = "Start nvidia-fabricmanager, in the same release as the driver.";
    } else if (cuda.code == cudaErrorCompatNotSupportedOnDevice) {
      advice = "Take the cuda-compat folder off LD_LIBRARY_PATH: this GPU cannot use it.";
    } else if (std::any_of(node.gpus.begin(), node.gpus.end(), unreachable)) {
      advice =
          "One broken GPU can cause this. To test the others, name them in CUDA_VISIBLE_DEVICES.";
    }
    add(all, severity::failure, "cuda_failed", "CUDA does not start", evidence, advice);
  }
}

inline void diagnose_nccl(const report& node, findings& all) {
  const software_info& software = node.software;
  const std::string library = "NCCL " + nccl_version_text(software.nccl_library);
  if (software.nccl_library == 0) {
    if (!software.nccl.bad()) return;
    add(all, severity::warning, "no_nccl",
        "There is no NCCL, so only jobs that bring their own will start",
        {probe_text(software.nccl)}, "Point --nccl at the library that your jobs use, to test it.");
    return;
  }
  if (software.cuda_driver > 0 && !driver_runs(software, software.nccl_cuda)) {
    add(all, severity::failure, "nccl_needs_newer_driver",
        fmt::format("{} was built with CUDA {}, but the driver supports only CUDA {}", library,
                    cuda_version_text(software.nccl_cuda), cuda_version_text(software.cuda_driver)),
        {"NCCL has its own CUDA runtime inside, so its init fails with \"unhandled cuda error\""},
        fmt::format("Install an NCCL built for CUDA {}, or update the driver.",
                    software.cuda_driver / 1000));
  }
  if (software.nccl.bad() || software.nccl_library < ncclpp::detail::since::supported) {
    add(all, severity::warning, "nccl_too_old", library + " is too old for ncclpp",
        {"loaded from " + software.nccl_path}, "Install NCCL 2.19 or later.");
  } else if (software.nccl_library / 100 < software.nccl_header / 100) {
    add(all, severity::note, "nccl_older_than_header",
        fmt::format("{} is older than the header, {}", library,
                    nccl_version_text(software.nccl_header)),
        {"loaded from " + software.nccl_path},
        "If that is not the library you meant, check LD_LIBRARY_PATH. Newer features will be "
        "missing.");
  }
}

inline void diagnose_software(const report& node, findings& all) {
  diagnose_driver(node, all);
  diagnose_nccl(node, all);
  const software_info& software = node.software;
  if (software.nvml.result == outcome::skipped && software.cuda.result == outcome::passed) {
    add(all, severity::note, "no_nvml",
        "Without NVML, ECC errors, NVLinks and memory owners went unchecked",
        {software.nvml.detail}, "In a container, add \"utility\" to NVIDIA_DRIVER_CAPABILITIES.");
  }
}

}  // namespace health::detail
NCCLPP_END_NAMESPACE
