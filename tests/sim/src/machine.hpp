// The simulated node: its devices, the faults set on it, and every live resource.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core.hpp"
#include "link.hpp"

namespace ncclpp::sim::detail {

struct allocation;
struct capture_state;
struct comm_state;
struct event_state;
struct graph_node;
struct stream_state;

struct device_state {
  int physical = 0;  ///< its index before CUDA_VISIBLE_DEVICES
  std::string name;
  std::string host_id;
  std::map<cudaDeviceAttr, int> attributes;
  std::size_t total_memory = std::size_t{80} << 30U;
  std::size_t held_by_others = 0;
  std::size_t used_memory = 0;

  bool has_context = false;
  int context_retains = 0;
  unsigned resets = 0;  ///< each one gives the primary context a new id
  unsigned flags = 0;
  bool lost = false;
  cudaError_t fault = cudaSuccess;
  bool stalled = false;
  std::chrono::milliseconds delay{0};

  // Each of these holds the devices at the far end.
  std::set<int> incapable;
  std::set<int> peers;
  std::set<int> corrupts;
  std::set<int> stalls_copies;

  std::set<int> pool_grants;  ///< devices that may access this one's pool
  std::uint64_t pool_release_threshold = 0;
  std::shared_ptr<stream_state> legacy_stream;
};

/// What cuMemCreate makes. Its handle, each retain and its mapping hold a reference.
struct physical_allocation {
  int device = 0;
  std::size_t size = 0;
  int references = 1;
  bool was_mapped = false;
};

struct failure_rule {
  std::string function;       ///< empty for any
  std::uintptr_t thread = 0;  ///< zero for any
  int countdown = 1;
  int cuda_code = 0;
  int nccl_code = 0;
};

struct hang_rule {
  std::string function;
  int device = -1;
};

template <class State>
using handle_map = std::unordered_map<std::uintptr_t, std::shared_ptr<State>>;

struct machine_state {
  std::uintptr_t id = next_id();
  std::vector<device_state> devices;
  bool no_gpu = false;
  int driver_version = CUDART_VERSION;
  int nccl_version = NCCL_VERSION_CODE;
  std::size_t peer_limit = SIZE_MAX;
  bool teardown_waits = false;
  bool abort_on_misuse = false;
  bool reuse_stream_handles = false;
  std::uintptr_t spare_stream_handle = 0;

  std::vector<failure_rule> failures;
  std::string failed_function;
  std::vector<hang_rule> hangs;
  std::map<std::uintptr_t, std::uintptr_t> holds;  ///< from a hold to its stream's id
  std::vector<std::uint64_t> calls;
  std::size_t misuses = 0;

  std::map<std::uintptr_t, std::shared_ptr<allocation>> allocations;      ///< by address
  std::map<std::uintptr_t, std::shared_ptr<allocation>> reserved_ranges;  ///< by address
  std::map<std::uintptr_t, physical_allocation> physical_memory;          ///< by handle
  handle_map<stream_state> streams;
  handle_map<event_state> events;
  handle_map<const std::vector<graph_node>> graphs;
  handle_map<const std::vector<graph_node>> executables;
  handle_map<comm_state> comms;
  std::vector<std::shared_ptr<stream_state>> busy_streams;
  std::vector<std::shared_ptr<capture_state>> captures;
  std::map<std::uint64_t, std::vector<message>> open_ids;  ///< who has joined each unique id
};

inline constexpr int old_driver_version = 11040;

machine_state& machine();
/// Replaces the machine with one built from the environment, or with that many visible devices.
void rebuild_machine(std::optional<int> devices);

std::string environment(const char* name);
bool environment_flag(const char* name);
/// Whether the simulator has a function of this name.
bool is_simulated(std::string_view function);
/// A driver function by name, or null.
void* driver_symbol(std::string_view name);
/// The same among those that load and launch kernels.
void* module_symbol(std::string_view name);

inline int device_count() { return static_cast<int>(machine().devices.size()); }
/// A device that is known to exist.
inline device_state& device_at(int index) {
  return machine().devices[static_cast<std::size_t>(index)];
}
/// A device that the program named. Throws if there is none, or it is lost.
device_state& named_device(int index);
/// Makes the device's context. Throws its sticky fault.
device_state& context_of(int index);
/// Makes and binds the context of the thread's current device, and returns its index.
int current_context();
/// Gives the device a sticky fault. Its streams drop their work.
void fault_device(int index, cudaError_t code);

std::size_t free_bytes(const device_state& device);
/// Zero on an NCCL that keeps no count of it.
std::size_t held_by_communicators(const device_state& device);

bool can_access(int from, int to);
cudaError_t enable_peer(int from, int to);
std::string bus_id(const device_state& device);
cudaUUID_t uuid(int physical);
/// Zero for an attribute that the device was not given.
int attribute_of(const device_state& device, cudaDeviceAttr which);

struct error_description {
  const char* name;
  const char* text;
};
error_description describe(cudaError_t code);

}  // namespace ncclpp::sim::detail
