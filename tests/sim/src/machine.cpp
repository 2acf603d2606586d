#include "machine.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "call.hpp"
#include "stream.hpp"

namespace ncclpp::sim::detail {
namespace {

constexpr int max_devices = 128;
machine_state* current_machine = nullptr;

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  for (std::size_t start = 0; start < text.size();) {
    const std::size_t end = std::min(text.find(separator, start), text.size());
    parts.push_back(text.substr(start, end - start));
    start = end + 1;
  }
  return parts;
}

std::optional<int> parse_int(const std::string& text) {
  int value = 0;
  const char* const end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, value);
  if (parsed.ec != std::errc{} || parsed.ptr != end || value < 0) return std::nullopt;
  return value;
}

/// An NCCLPP_SIM_ variable. A bad value ends the process: a test must not pass without its fault.
class setting {
 public:
  explicit setting(const char* name) : name_{name}, text_{environment(name)} {}

  [[nodiscard]] const std::string& text() const { return text_; }

  [[noreturn]] void reject() const {
    std::fprintf(stderr, "ncclpp simulator: cannot understand %s=%s\n", name_, text_.c_str());
    std::_Exit(2);
  }

  [[nodiscard]] int number(const std::string& part, int limit = INT_MAX) const {
    const std::optional<int> value = parse_int(part);
    if (!value || *value > limit) reject();
    return *value;
  }

  [[nodiscard]] int number_or(int fallback, int limit = INT_MAX) const {
    return text_.empty() ? fallback : number(text_, limit);
  }

  [[nodiscard]] int device(const std::string& part) const {
    return number(part, device_count() - 1);
  }

  /// The comma-separated items, each cut into `least` to `most` fields.
  [[nodiscard]] std::vector<std::vector<std::string>> items(char separator, std::size_t least,
                                                            std::size_t most) const {
    std::vector<std::vector<std::string>> result;
    for (const std::string& item : split(text_, ',')) {
      result.push_back(split(item, separator));
      if (result.back().size() < least || result.back().size() > most) reject();
    }
    return result;
  }

  void for_devices(const std::function<void(int)>& apply) const {
    if (text_ == "all") {
      for (int index = 0; index < device_count(); ++index) apply(index);
      return;
    }
    for (const auto& item : items(',', 1, 1)) apply(device(item[0]));
  }

  void add_pairs(std::set<int> device_state::*far_ends) const {
    if (text_ == "all") {
      for_devices(
          [&](int from) { for_devices([&](int to) { (device_at(from).*far_ends).insert(to); }); });
      return;
    }
    for (const auto& pair : items('-', 2, 2)) {
      (device_at(device(pair[0])).*far_ends).insert(device(pair[1]));
    }
  }

 private:
  const char* name_;
  std::string text_;
};

std::string uuid_text(int physical) {
  const cudaUUID_t id = uuid(physical);
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    const auto byte = static_cast<unsigned char>(id.bytes[i]);
    text += "0123456789abcdef"[byte / 16];
    text += "0123456789abcdef"[byte % 16];
  }
  return text;
}

/// As in CUDA, the list ends at its first invalid entry, and a repeated one hides every device.
std::vector<int> visible_devices(int count, const char* list) {
  std::vector<int> visible;
  if (list == nullptr) {
    for (int index = 0; index < count; ++index) visible.push_back(index);
    return visible;
  }
  for (std::string item : split(list, ',')) {
    item.erase(std::remove(item.begin(), item.end(), ' '), item.end());
    int index = parse_int(item).value_or(count);
    for (int candidate = 0; candidate < count && item.size() > 4; ++candidate) {
      if (uuid_text(candidate).rfind(item, 0) == 0) index = candidate;
    }
    if (index >= count) break;
    if (std::count(visible.begin(), visible.end(), index) != 0) return {};
    visible.push_back(index);
  }
  return visible;
}

/// The published attributes of an H100 SXM.
device_state make_device(int physical, const std::string& name) {
  device_state device;
  device.physical = physical;
  device.name = name.empty() ? "Simulated GPU" : name;
  device.attributes = {{cudaDevAttrComputeCapabilityMajor, 9},
                       {cudaDevAttrMultiProcessorCount, 132},
                       {cudaDevAttrClockRate, 1980000},
                       {cudaDevAttrMemoryClockRate, 2619000},
                       {cudaDevAttrGlobalMemoryBusWidth, 5120},
                       {cudaDevAttrL2CacheSize, 50 << 20},
                       {cudaDevAttrWarpSize, 32},
                       {cudaDevAttrMaxThreadsPerBlock, 1024},
                       {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
                       {cudaDevAttrMaxSharedMemoryPerBlock, 48 << 10},
                       {cudaDevAttrMaxRegistersPerBlock, 64 << 10},
                       {cudaDevAttrAsyncEngineCount, 3},
                       {cudaDevAttrPciBusId, 0x10 + physical}};
  for (const cudaDeviceAttr feature :
       {cudaDevAttrEccEnabled, cudaDevAttrUnifiedAddressing, cudaDevAttrManagedMemory,
        cudaDevAttrConcurrentManagedAccess, cudaDevAttrConcurrentKernels,
        cudaDevAttrCanMapHostMemory, cudaDevAttrHostRegisterSupported,
        cudaDevAttrMemoryPoolsSupported, cudaDevAttrStreamPrioritiesSupported}) {
    device.attributes[feature] = 1;
  }
  return device;
}

void read_software_settings(machine_state& m) {
  m.nccl_version = setting{"NCCLPP_SIM_NCCL_VERSION"}.number_or(m.nccl_version);
  m.driver_version = setting{"NCCLPP_SIM_DRIVER_VERSION"}.number_or(m.driver_version);
  const setting driver{"NCCLPP_SIM_DRIVER"};
  if (driver.text() == "missing") {
    m.driver_version = 0;
  } else if (driver.text() == "too_old") {
    m.driver_version = old_driver_version;
  } else if (driver.text() == "no_gpu") {
    m.no_gpu = true;
  } else if (!driver.text().empty() && driver.text() != "working") {
    driver.reject();
  }
  m.teardown_waits = environment_flag("NCCLPP_SIM_TEARDOWN_WAITS");
  m.abort_on_misuse = environment_flag("NCCLPP_SIM_ABORT_ON_MISUSE");

  const setting failures{"NCCLPP_SIM_FAIL"};
  for (const auto& item : failures.items(':', 2, 3)) {
    if (!is_simulated(item[0])) failures.reject();
    const int code = failures.number(item[1]);
    m.failures.push_back({item[0], 0, item.size() == 3 ? failures.number(item[2]) : 1, code, code});
  }
  const setting hangs{"NCCLPP_SIM_HANG"};
  for (const auto& item : hangs.items(':', 1, 2)) {
    if (item[0] != "*" && !is_simulated(item[0])) hangs.reject();
    m.hangs.push_back({item[0], item.size() == 2 ? hangs.device(item[1]) : -1});
  }
}

void read_hardware_settings(machine_state& m) {
  m.peer_limit = static_cast<std::size_t>(setting{"NCCLPP_SIM_PEER_LIMIT"}.number_or(INT_MAX));
  setting{"NCCLPP_SIM_NO_PEER"}.add_pairs(&device_state::incapable);
  setting{"NCCLPP_SIM_CORRUPT"}.add_pairs(&device_state::corrupts);
  setting{"NCCLPP_SIM_STALL_COPIES"}.add_pairs(&device_state::stalls_copies);
  setting{"NCCLPP_SIM_STALL"}.for_devices([](int index) { device_at(index).stalled = true; });
  setting{"NCCLPP_SIM_LOST"}.for_devices([](int index) { device_at(index).lost = true; });
  const std::chrono::milliseconds delay{setting{"NCCLPP_SIM_DELAY_MS"}.number_or(0)};
  for (device_state& device : m.devices) device.delay = delay;
  const setting held{"NCCLPP_SIM_HELD_MIB"};
  for (const auto& item : held.items(':', 2, 2)) {
    device_at(held.device(item[0])).held_by_others = static_cast<std::size_t>(held.number(item[1]))
                                                     << 20U;
  }
}

}  // namespace

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool environment_flag(const char* name) {
  const std::string value = environment(name);
  return !value.empty() && value != "0";
}

machine_state& machine() {
  if (current_machine == nullptr) rebuild_machine(std::nullopt);
  return *current_machine;
}

void rebuild_machine(std::optional<int> devices) {
  if (current_machine != nullptr) {
    cancel_waits();
    drop_all_work();
    delete current_machine;
  }
  current_machine = new machine_state;
  const char* const list = devices ? nullptr : std::getenv("CUDA_VISIBLE_DEVICES");
  const int count = devices ? *devices : setting{"NCCLPP_SIM_DEVICES"}.number_or(4, max_devices);
  for (const int physical : visible_devices(count, list)) {
    current_machine->devices.push_back(make_device(physical, environment("NCCLPP_SIM_NAME")));
  }
  read_software_settings(*current_machine);
  read_hardware_settings(*current_machine);
}

device_state& named_device(int index) {
  require(index >= 0 && index < device_count(), cudaErrorInvalidDevice);
  require(!device_at(index).lost, cudaErrorUnknown);
  return device_at(index);
}

device_state& context_of(int index) {
  device_state& device = named_device(index);
  require(device.fault == cudaSuccess, device.fault);
  device.has_context = true;
  return device;
}

int current_context() {
  thread_state& thread = this_thread();
  context_of(thread.device);
  thread.bound = true;
  return thread.device;
}

void fault_device(int index, cudaError_t code) {
  if (device_at(index).fault == cudaSuccess) device_at(index).fault = code;
  kick();
}

bool can_access(int from, int to) { return from != to && device_at(from).incapable.count(to) == 0; }

cudaError_t enable_peer(int from, int to) {
  std::set<int>& peers = device_at(from).peers;
  if (!can_access(from, to)) return cudaErrorPeerAccessUnsupported;
  if (peers.count(to) != 0) return cudaErrorPeerAccessAlreadyEnabled;
  if (peers.size() >= machine().peer_limit) return cudaErrorTooManyPeers;
  peers.insert(to);
  device_at(to).has_context = true;
  return cudaSuccess;
}

int attribute_of(const device_state& device, cudaDeviceAttr which) {
  const auto found = device.attributes.find(which);
  return found == device.attributes.end() ? 0 : found->second;
}

std::string bus_id(const device_state& device) {
  const auto attribute = [&](cudaDeviceAttr which) {
    return static_cast<unsigned>(attribute_of(device, which));
  };
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%04X:%02X:%02X.0", attribute(cudaDevAttrPciDomainId),
                attribute(cudaDevAttrPciBusId), attribute(cudaDevAttrPciDeviceId));
  return text.data();
}

cudaUUID_t uuid(int physical) {
  cudaUUID_t id{};
  std::memset(id.bytes, 0x51, sizeof id.bytes);
  id.bytes[0] = static_cast<char>(physical);
  return id;
}

}  // namespace ncclpp::sim::detail
