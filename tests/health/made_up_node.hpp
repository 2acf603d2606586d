#pragma once

#include <ncclpp/health.hpp>

#include <cstdint>
#include <string>
#include <support/support.hpp>
#include <vector>

namespace health = ncclpp::health;

inline constexpr std::uint64_t gib = std::uint64_t{1} << 30;

/// A /proc and /sys tree, and an NVML, that describe a healthy node with the simulator's GPUs.
/// GPUs 0 and 1 share a PCIe switch, as do 2 and 3; GPUs 4 to 7 are on a second socket.
class made_up_node {
 public:
  explicit made_up_node(int gpus);

  const std::string& root() const { return folder_.path(); }
  static std::string bus_id(int gpu);
  /// The port of the switch directly above the GPU.
  static std::string bridge_of(int gpu);

  void write(const std::string& path, const std::string& contents) const;
  void link(const std::string& path, const std::string& target) const;
  void remove(const std::string& path) const;

  /// Adds a line to what the fake NVML says of a GPU, or with -1 of itself.
  void nvml(int gpu, const std::string& line) const;
  void add_process(int pid, const std::string& name, char state,
                   const std::vector<std::string>& files = {},
                   const std::string& wait_channel = "0") const;
  void set_memory(std::uint64_t available, std::uint64_t swap_free) const;
  void take_off_bus(int gpu) const;
  void enable_acs(int gpu) const;
  void enable_iommu(int gpu) const;

  /// Options that point a check in this process at the node, with an empty environment.
  health::check_options options() const;
  /// The variables that make a child process's simulator and NVML match the node.
  support::environment environment() const;

 private:
  void add_gpu(int gpu) const;

  support::scratch_folder folder_;
  int gpus_;
};

/// The codes of a report's findings, in order.
std::vector<std::string> codes_of(const health::report& node);
