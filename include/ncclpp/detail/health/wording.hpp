#pragma once

/// \file
/// Text formatting and look-ups in a report, which the findings and both outputs share.

#include <ncclpp/detail/base/check.hpp>
#include <ncclpp/detail/base/json_string.hpp>
#include <ncclpp/health/report.hpp>

#include <fmt/format.h>

#include <algorithm>

NCCLPP_BEGIN_NAMESPACE
namespace health::detail {

using ncclpp::detail::cuda_version_text;
using ncclpp::detail::nccl_version_text;

inline constexpr std::uint64_t mebibyte = std::uint64_t{1} << 20;
inline constexpr std::uint64_t gibibyte = std::uint64_t{1} << 30;

struct character {
  std::optional<std::uint32_t> code;  // null for a byte that is not valid UTF-8
  std::size_t size = 1;
};

inline character first_character(std::string_view text) {
  const auto byte = [&](std::size_t i) -> std::uint32_t {
    return static_cast<unsigned char>(text[i]);
  };
  if (byte(0) < 0x80) return {byte(0)};
  const std::size_t size = ncclpp::detail::multibyte_length(text);
  if (size == 0) return {};
  std::uint32_t code = byte(0) & (0x7fU >> size);
  for (std::size_t i = 1; i < size; ++i) code = code << 6 | (byte(i) & 0x3f);
  return {code, size};
}

inline std::string size_text(std::uint64_t bytes) {
  if (bytes == host_info::unlimited) return "unlimited";
  if (bytes == 0) return "0";
  if (bytes < mebibyte) return fmt::format("{} KiB", bytes >> 10);
  if (bytes < gibibyte) return fmt::format("{} MiB", bytes >> 20);
  return fmt::format("{:.1f} GiB", static_cast<double>(bytes) / gibibyte);
}

// "a, b, c and 5 more"
inline std::string list_text(const std::vector<std::string>& items, std::size_t most = 4,
                             const char* separator = ", ") {
  std::string text;
  for (std::size_t i = 0; i < items.size() && i < most; ++i) {
    if (i > 0) text += separator;
    text += items[i];
  }
  return items.size() > most ? fmt::format("{} and {} more", text, items.size() - most) : text;
}

// "GPU 2", "GPUs 0, 2-5". The numbers ascend.
inline std::string gpus_text(const std::vector<int>& numbers) {
  std::vector<std::string> runs;
  for (std::size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    runs.push_back(first == last ? fmt::to_string(numbers[first])
                                 : fmt::format("{}-{}", numbers[first], numbers[last]));
  }
  return (numbers.size() == 1 ? "GPU " : "GPUs ") + list_text(runs, runs.size());
}

// "1 warning", "2 warnings"
inline std::string count_text(std::uint64_t count, const char* noun, const char* plural = "s") {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : plural);
}

inline std::string probe_text(const probe& state) {
  return state.result == outcome::hung ? state.detail + ": no answer before the deadline"
                                       : state.detail;
}

inline const process_info* find_process(const report& node, int pid) {
  const auto found = std::find_if(node.processes.begin(), node.processes.end(),
                                  [&](const process_info& process) { return process.pid == pid; });
  return found == node.processes.end() ? nullptr : &*found;
}

inline std::string process_text(const process_info& process) {
  return fmt::format("\"{}\" (pid {}{})", process.name, process.pid,
                     process.uid ? fmt::format(", uid {}", *process.uid) : "");
}

// The positions of the GPUs that satisfy the predicate.
template <class Predicate>
std::vector<int> gpus_where(const report& node, Predicate wanted) {
  std::vector<int> numbers;
  for (std::size_t i = 0; i < node.gpus.size(); ++i) {
    if (wanted(node.gpus[i])) numbers.push_back(static_cast<int>(i));
  }
  return numbers;
}

// The positions of the GPUs that CUDA shows to this process.
inline std::vector<int> visible_gpus(const report& node) {
  return gpus_where(node, [](const gpu_info& gpu) { return gpu.cuda_device.has_value(); });
}

inline const gpu_info& gpu_at(const report& node, int number) {
  return node.gpus.at(static_cast<std::size_t>(number));
}

inline const std::string* variable(const report& node, const char* name) {
  const auto found = node.host.variables.find(name);
  return found == node.host.variables.end() ? nullptr : &found->second;
}

using findings = std::vector<finding>;

inline finding& add(findings& all, severity level, const char* code, std::string summary,
                    std::vector<std::string> evidence, std::string advice,
                    std::vector<int> gpus = {}) {
  return all.emplace_back(finding{level, code, std::move(gpus), std::move(summary),
                                  std::move(evidence), std::move(advice)});
}

}  // namespace health::detail
NCCLPP_END_NAMESPACE
