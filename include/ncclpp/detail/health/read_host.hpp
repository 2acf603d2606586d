#pragma once

/// \file
/// The host's memory, limits and network devices, and the variables that configure NCCL and CUDA.

#include <ncclpp/detail/health/file_tree.hpp>
#include <ncclpp/health/report.hpp>

#include <sys/statvfs.h>

#include <algorithm>
#include <map>

NCCLPP_BEGIN_NAMESPACE
namespace health::detail {

inline std::optional<std::uint64_t> kibibytes(std::string_view text) {
  const std::optional<std::uint64_t> count = number(text);
  return count ? std::optional{*count * 1024} : std::nullopt;
}

// The value of an option of the topmost mount at that place.
inline std::optional<std::string> mount_option(const std::string& mounts, std::string_view place,
                                               std::string_view option) {
  std::optional<std::string> value;
  for (const std::string& line : split(mounts, "\n")) {
    const std::vector<std::string> fields = split(line, " ");
    if (fields.size() < 4 || fields[1] != place) continue;
    value.reset();
    for (const std::string& each : split(fields[3], ",")) {
      if (starts_with(each, option)) value = each.substr(option.size());
    }
  }
  return value;
}

inline void read_shared_memory(const file_tree& tree, const std::string& mounts, host_info& host) {
  struct statvfs status {};
  // A tmpfs without a limit has no blocks.
  if (::statvfs(tree.locate("/dev/shm").c_str(), &status) != 0 || status.f_blocks == 0) return;
  // Prefer the mount table: with check_options::root, statvfs may describe another file system.
  host.shm_total = kibibytes(mount_option(mounts, "/dev/shm", "size=").value_or(""));
  if (host.shm_total.value_or(0) == 0) host.shm_total = status.f_blocks * status.f_frsize;
  host.shm_free = std::min<std::uint64_t>(status.f_bavail * status.f_frsize, *host.shm_total);
}

// As in NCCL, the environment wins over the user's file, and that over the system's.
inline std::map<std::string, std::string> read_variables(
    const file_tree& tree, const std::vector<std::string>& environment) {
  std::map<std::string, std::string> variables;
  std::string user_file;
  const auto add = [&](const std::vector<std::string>& assignments) {
    for (const std::string& each : assignments) {
      const std::size_t equals = each.find('=');
      if (equals != std::string::npos &&
          (starts_with(each, "NCCL_") || starts_with(each, "CUDA_"))) {
        variables.emplace(each.substr(0, equals), each.substr(equals + 1));
      }
    }
  };
  add(environment);
  for (const std::string& each : environment) {
    if (starts_with(each, "HOME=")) user_file = each.substr(5) + "/.nccl.conf";
  }
  const auto chosen = variables.find("NCCL_CONF_FILE");
  if (chosen != variables.end() && !chosen->second.empty()) user_file = chosen->second;
  add(split(tree.read(user_file), "\n"));
  add(split(tree.read("/etc/nccl.conf"), "\n"));
  return variables;
}

inline host_info read_host(const file_tree& tree, const std::vector<std::string>& environment) {
  host_info host;
  host.name = tree.line("/proc/sys/kernel/hostname");

  const std::string memory = tree.read("/proc/meminfo");
  host.memory_total = kibibytes(field(memory, "MemTotal:"));
  host.memory_available = kibibytes(field(memory, "MemAvailable:"));
  host.swap_total = kibibytes(field(memory, "SwapTotal:"));
  host.swap_free = kibibytes(field(memory, "SwapFree:"));

  const std::string mounts = tree.read("/proc/self/mounts");
  read_shared_memory(tree, mounts, host);

  const std::string memlock = field(tree.read("/proc/self/limits"), "Max locked memory");
  host.memlock = starts_with(memlock, "unlimited") ? host_info::unlimited : number(memlock);
  constexpr std::uint64_t cap_ipc_lock = 1U << 14;
  constexpr std::uint64_t cap_sys_ptrace = 1U << 19;
  const std::uint64_t capabilities =
      number(field(tree.read("/proc/self/status"), "CapEff:"), 16).value_or(0);
  host.memlock_exempt = (capabilities & cap_ipc_lock) != 0;

  // The kernel gives its first PID namespace a fixed number, PROC_PID_INIT_INO.
  const std::optional<std::string> pid_namespace = tree.link("/proc/self/ns/pid");
  host.container = pid_namespace && *pid_namespace != "pid:[4026531836]";
  host.processes_hidden =
      mount_option(mounts, "/proc", "hidepid=") && (capabilities & cap_sys_ptrace) == 0;

  host.interfaces = tree.list("/sys/class/net");
  host.rdma_devices = tree.list("/sys/class/infiniband");
  host.variables = read_variables(tree, environment);
  for (const char* name : {"NCCL_CONF_FILE", "NCCL_GRAPH_FILE", "NCCL_TOPO_FILE"}) {
    const auto path = host.variables.find(name);
    if (path != host.variables.end() && !path->second.empty() && !tree.exists(path->second)) {
      host.missing_files.emplace_back(name);
    }
  }
  return host;
}

// NCCL has no call that tells which CUDA it was built with, but the file holds a banner,
// "NCCL version 2.28.9+cuda13.0", ahead of the hundreds of megabytes of device code.
inline int read_nccl_cuda_version(const std::string& library) {
  constexpr std::string_view banner = "NCCL version 2.";
  constexpr std::string_view cuda = "+cuda";
  const std::string image = file_tree{}.read(library, std::size_t{32} << 20);
  for (std::size_t at = image.find(banner); at != std::string::npos;
       at = image.find(banner, at + 1)) {
    const std::string_view text{image.c_str() + at};
    const std::size_t plus = text.find(cuda);
    if (plus == std::string_view::npos) continue;
    const std::vector<std::string> parts = split(text.substr(plus + cuda.size()), ".");
    if (parts.size() != 2) continue;
    return number<std::uint8_t>(parts[0]).value_or(0) * 1000 +
           number<std::uint8_t>(parts[1]).value_or(0) * 10;
  }
  return 0;
}

}  // namespace health::detail
NCCLPP_END_NAMESPACE
