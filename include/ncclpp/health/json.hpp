#pragma once

/// \file
/// Writes a report as JSON. docs/reference.md has the schema.

#include <ncclpp/detail/health/wording.hpp>
#include <ncclpp/health/report.hpp>

#include <fmt/format.h>

#include <cmath>

NCCLPP_BEGIN_NAMESPACE
namespace health {

/// Rises when a field is removed or changes its meaning. New fields and codes leave it as it is.
inline constexpr int json_schema_version = 1;

namespace detail {

// A JSON string in plain ASCII: the library's usual one, with the other characters escaped too.
inline std::string json_string(std::string_view raw) {
  const std::string quoted = ncclpp::detail::json_string(raw);  // always valid UTF-8
  std::string out;
  for (std::string_view rest = quoted; !rest.empty();) {
    const character next = first_character(rest);
    const std::uint32_t code = *next.code;
    if (code >= 0x10000) out += fmt::format("\\u{:04x}", 0xd800 + ((code - 0x10000) >> 10));
    const std::uint32_t last = code < 0x10000 ? code : 0xdc00 + (code & 0x3ff);
    out += code < 0x80 ? std::string{rest.front()} : fmt::format("\\u{:04x}", last);
    rest.remove_prefix(next.size);
  }
  return out;
}

// A serialised JSON value. The constructors are implicit, so that an object is a braced list.
class json {
 public:
  using member = std::pair<std::string, json>;

  json() = default;
  json(bool value) : text_{value ? "true" : "false"} {}
  json(int value) : text_{fmt::to_string(value)} {}
  json(std::uint64_t value) : text_{fmt::to_string(value)} {}
  json(double value) : text_{std::isfinite(value) ? fmt::to_string(value) : "null"} {}
  json(const char* value) : text_{json_string(value)} {}
  json(const std::string& value) : text_{json_string(value)} {}
  template <class T>
  json(const std::optional<T>& value) : json(value ? json(*value) : json()) {}
  template <class T>
  json(const std::vector<T>& values)
      : json(array(values, [](const T& value) { return json(value); })) {}

  template <class Range, class Write>
  static json array(const Range& values, Write write) {
    std::string text;
    for (const auto& value : values) text += (text.empty() ? "" : ",") + write(value).text_;
    return from_text('[' + text + ']');
  }

  static json object(const std::vector<member>& members) {
    std::string text;
    for (const auto& [name, value] : members) {
      text += fmt::format("{}{}:{}", text.empty() ? "" : ",", json_string(name), value.text_);
    }
    return from_text('{' + text + '}');
  }

  const std::string& text() const noexcept { return text_; }

 private:
  static json from_text(std::string text) {
    json value;
    value.text_ = std::move(text);
    return value;
  }

  std::string text_ = "null";
};

inline json or_null(const std::string& text) { return text.empty() ? json() : json(text); }

inline json figure_json(const figure& rate) {
  return json::object(
      {{"value", rate.known() ? json(rate.value) : json()}, {"source", name_of(rate.origin)}});
}

inline json probe_json(const probe& state) {
  return json::object({{"result", name_of(state.result)}, {"detail", or_null(state.detail)}});
}

inline json finding_json(const finding& each) {
  return json::object({{"severity", name_of(each.level)},
                       {"code", each.code},
                       {"gpus", each.gpus},
                       {"summary", each.summary},
                       {"evidence", each.evidence},
                       {"advice", each.advice},
                       {"needs_reboot", each.needs_reboot}});
}

inline json software_json(const software_info& software) {
  const auto nccl = [](int code) { return code > 0 ? json(nccl_version_text(code)) : json(); };
  const auto cuda = [](int code) { return code > 0 ? json(cuda_version_text(code)) : json(); };
  return json::object({{"nccl_header", nccl(software.nccl_header)},
                       {"nccl_library", nccl(software.nccl_library)},
                       {"nccl_path", or_null(software.nccl_path)},
                       {"nccl_cuda", cuda(software.nccl_cuda)},
                       {"cuda_runtime", cuda(software.cuda_runtime)},
                       {"cuda_driver", cuda(software.cuda_driver)},
                       {"kernel_module", or_null(software.kernel_module)},
                       {"simulated", software.simulated},
                       {"nccl", probe_json(software.nccl)},
                       {"cuda", probe_json(software.cuda)},
                       {"nvml", probe_json(software.nvml)}});
}

inline json host_json(const host_info& host) {
  return json::object(
      {{"name", or_null(host.name)},
       {"container", host.container},
       {"processes_hidden", host.processes_hidden},
       {"memory_total", host.memory_total},
       {"memory_available", host.memory_available},
       {"swap_total", host.swap_total},
       {"swap_free", host.swap_free},
       {"shm_total", host.shm_total},
       {"shm_free", host.shm_free},
       {"memlock", host.memlock == host_info::unlimited ? json(-1) : json(host.memlock)},
       {"rdma_devices", host.rdma_devices},
       {"variables", json::object({host.variables.begin(), host.variables.end()})}});
}

inline json limits_json(const device_limits& limits) {
  std::vector<json::member> members{{"memory_bandwidth", figure_json(limits.memory_bandwidth)},
                                    {"link_bandwidth", figure_json(limits.link_bandwidth)}};
  for (const precision type : precisions)
    members.emplace_back(name_of(type), figure_json(limits.peak(type)));
  return json::object(members);
}

inline json pci_json(const pci_info& pci) {
  return json::object({{"off_bus", pci.off_bus},
                       {"driver", or_null(pci.driver)},
                       {"iommu", or_null(pci.iommu)},
                       {"acs_bridges", pci.acs_readable ? json(pci.acs_bridges) : json()},
                       {"numa_node", pci.numa_node >= 0 ? json(pci.numa_node) : json()}});
}

inline json gpu_json(const gpu_info& gpu) {
  const auto user = [](const std::pair<const int, std::optional<std::uint64_t>>& entry) {
    return json::object({{"pid", entry.first}, {"memory_used", entry.second}});
  };
  const device_attributes& attributes = gpu.attributes;
  return json::object(
      {{"bus_id", or_null(gpu.bus_id)},
       {"name", or_null(gpu.name)},
       {"uuid", or_null(gpu.uuid)},
       {"cuda_device", gpu.cuda_device},
       {"minor", gpu.minor},
       {"compute_capability", attributes.major > 0
                                  ? json(fmt::format("{}.{}", attributes.major, attributes.minor))
                                  : json()},
       {"memory_total", gpu.memory_total},
       {"memory_used", gpu.memory_used},
       {"users", gpu.memory_by_process ? json::array(*gpu.memory_by_process, user) : json()},
       {"uncorrected_ecc", gpu.uncorrected_ecc},
       {"pci", gpu.pci ? pci_json(*gpu.pci) : json()},
       {"limits", limits_json(gpu.limits)},
       {"copy_bandwidth", figure_json(gpu.copy_bandwidth)},
       {"nvml", probe_json(gpu.nvml)},
       {"cuda", probe_json(gpu.cuda)},
       {"copy", probe_json(gpu.copy)}});
}

inline json link_json(const link_info& link) {
  return json::object({{"from", link.from},
                       {"to", link.to},
                       {"kind", name_of(link.kind)},
                       {"nvlinks", link.nvlinks},
                       {"peer_access", link.peer_access},
                       {"copy", probe_json(link.copy)}});
}

inline json process_json(const process_info& process) {
  return json::object({{"pid", process.pid},
                       {"name", process.name},
                       {"state", std::string(1, process.state)},
                       {"uid", process.uid},
                       {"device_files", process.device_files},
                       {"stuck", process.stuck},
                       {"wait_channel", or_null(process.wait_channel)}});
}

}  // namespace detail

/// The report as one line of JSON, in ASCII, ending in a newline.
[[nodiscard]] inline std::string to_json(const report& node) {
  using detail::json;
  const json whole = json::object({
      {"schema_version", json_schema_version},
      {"status", name_of(node.status())},
      {"needs_reboot", node.needs_reboot()},
      {"seconds", std::round(node.seconds * 1e3) / 1e3},
      {"findings", json::array(node.findings, detail::finding_json)},
      {"software", detail::software_json(node.software)},
      {"host", detail::host_json(node.host)},
      {"gpus", json::array(node.gpus, detail::gpu_json)},
      {"links", json::array(node.links, detail::link_json)},
      {"processes", json::array(node.processes, detail::process_json)},
      {"all_reduce", detail::probe_json(node.all_reduce)},
      {"all_reduce_gpus", node.all_reduce_gpus},
  });
  return whole.text() + '\n';
}

}  // namespace health
NCCLPP_END_NAMESPACE
