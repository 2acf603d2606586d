#pragma once

/// \file
/// Finds in /proc the processes that have a GPU's device file open, or are stuck.
///
/// Reading a process's "cmdline" or "maps" takes its memory lock, which a stuck process may hold
/// for ever. So this reads only "stat", "status", "wchan" and the links under "fd".

#include <ncclpp/detail/health/file_tree.hpp>
#include <ncclpp/health/report.hpp>

#include <algorithm>
#include <cerrno>
#include <set>
#include <thread>

NCCLPP_BEGIN_NAMESPACE
namespace health::detail {

struct task_stat {
  std::string name;
  char state = '?';
  bool kernel_thread = false;
};

// "4711 (name) S 1 ...". The name may hold any byte, so it ends at the last parenthesis.
inline std::optional<task_stat> parse_stat(const std::string& text) {
  constexpr std::size_t flags = 6;  // field 9, counted from the state, field 3
  constexpr std::uint64_t pf_kthread = 0x00200000;
  const std::size_t open = text.find('(');
  const std::size_t close = text.rfind(')');
  if (close == std::string::npos || open > close) return std::nullopt;
  const std::vector<std::string> fields = split(text.substr(close + 1), " \n");
  if (fields.size() <= flags) return std::nullopt;
  return task_stat{text.substr(open + 1, close - open - 1), fields[0][0],
                   (number(fields[flags]).value_or(0) & pf_kthread) != 0};
}

inline std::optional<process_info> read_process(const file_tree& tree, int pid) {
  const std::string directory = "/proc/" + std::to_string(pid);
  const std::optional<task_stat> stat = parse_stat(tree.read(directory + "/stat"));
  if (!stat || stat->kernel_thread) return std::nullopt;
  process_info process;
  process.pid = pid;
  process.name = stat->name;
  process.state = stat->state;
  process.uid = number(field(tree.read(directory + "/status"), "Uid:"));
  return process;
}

inline void add_device_files(const file_tree& tree, const std::string& task,
                             std::set<std::string>& files, bool& denied) {
  const std::string directory = task + "/fd/";
  for (const std::string& descriptor : tree.list(directory, &denied)) {
    const std::optional<std::string> target = tree.link(directory + descriptor);
    if (!target && (errno == EACCES || errno == EPERM)) {
      denied = true;
      return;
    }
    if (target && starts_with(*target, "/dev/nvidia")) files.insert(split(*target, " ").front());
  }
}

// How often a thread in uninterruptible sleep has gone to sleep; null in any other state.
// Ordinary disk traffic passes through that state too, but then the count keeps rising.
inline std::optional<std::string> sleep_count(const file_tree& tree, const std::string& task) {
  const std::string status = tree.read(task + "/status");
  if (!starts_with(field(status, "State:"), "D")) return std::nullopt;
  return field(status, "voluntary_ctxt_switches:");
}

struct process_scan {
  std::vector<process_info> processes;
  bool denied = false;
};

// A thread is stuck if it stays in one uninterruptible sleep for `interval`, which this waits out.
inline process_scan scan_processes(const file_tree& tree, std::chrono::milliseconds interval) {
  struct sleeping_thread {
    std::size_t process;
    std::string task, count;
  };
  process_scan scan;
  std::vector<sleeping_thread> sleeping;
  const std::optional<int> self = number<int>(tree.link("/proc/self").value_or(""));

  for (const std::string& entry : tree.list("/proc")) {
    const std::optional<int> pid = number<int>(entry);
    std::optional<process_info> process =
        pid && pid != self ? read_process(tree, *pid) : std::nullopt;
    if (!process) continue;

    const std::string directory = "/proc/" + entry;
    std::set<std::string> files;
    add_device_files(tree, directory, files, scan.denied);
    std::vector<std::string> tasks{directory};
    // A zombie has no files, but its other threads may live on and keep them open.
    const bool zombie = process->state == 'Z';
    if (zombie || !files.empty()) {
      const std::string threads = directory + "/task/";
      for (const std::string& thread : tree.list(threads)) tasks.push_back(threads + thread);
    }
    for (const std::string& task : tasks) {
      if (zombie && files.empty()) add_device_files(tree, task, files, scan.denied);
      if (auto count = sleep_count(tree, task))
        sleeping.push_back({scan.processes.size(), task, *count});
    }
    process->device_files.assign(files.begin(), files.end());
    scan.processes.push_back(std::move(*process));
  }

  if (!sleeping.empty()) std::this_thread::sleep_for(interval);
  for (const sleeping_thread& each : sleeping) {
    if (sleep_count(tree, each.task) != each.count) continue;
    process_info& process = scan.processes[each.process];
    process.stuck = true;
    const std::string channel = tree.line(each.task + "/wchan");
    if (channel != "0") process.wait_channel = channel;
  }

  auto& all = scan.processes;
  const auto irrelevant = [](const process_info& p) { return !p.stuck && p.device_files.empty(); };
  all.erase(std::remove_if(all.begin(), all.end(), irrelevant), all.end());
  std::sort(all.begin(), all.end(), [](const auto& a, const auto& b) { return a.pid < b.pid; });
  return scan;
}

}  // namespace health::detail
NCCLPP_END_NAMESPACE
