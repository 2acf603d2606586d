#pragma once

/// \file
/// Child processes, started by exec, that cannot outlast their time limit or their owner.

#include <sys/types.h>

#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <support/environment.hpp>
#include <thread>
#include <vector>

namespace support {

/// Changes to the inherited environment. `std::nullopt` removes a variable.
using environment = std::map<std::string, std::optional<std::string>>;

/// How a process ended.
struct outcome {
  int exit_code = -1;      ///< -1 if a signal ended it
  int signal = 0;          ///< the signal that ended it, or 0
  bool timed_out = false;  ///< it was killed at its time limit
  clock::time_point started;
  clock::time_point ended;  ///< comparable between processes of one machine
  std::string output;       ///< standard output and error together

  bool ok() const { return exit_code == 0; }
  bool printed(const std::string& text) const { return output.find(text) != std::string::npos; }
  /// The status in words, then the output.
  std::string report() const;
};

/// A running command. What is left of its process group is killed when it exits, when `wait`
/// reaches the time limit, and on destruction.
class process {
 public:
  /// Looks `command[0]` up in PATH. Throws `std::system_error` if it cannot be started.
  explicit process(std::vector<std::string> command, const environment& changes = {},
                   std::chrono::milliseconds time_limit = std::chrono::seconds{60});
  process(const process&) = delete;
  process& operator=(const process&) = delete;
  ~process();

  pid_t pid() const { return pid_; }
  bool running() const;
  /// Sends a signal, unless the process has ended.
  void signal(int number);
  /// What it has printed so far.
  std::string output() const;
  /// Blocks until it prints `text`, ends or reaches its limit. Returns whether it printed it.
  bool wait_for_output(const std::string& text) const;
  /// Blocks until it ends or reaches its limit. May be called again.
  outcome wait();

 private:
  void reap();

  scratch_folder folder_;
  pid_t pid_ = -1;
  clock::time_point deadline_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  bool ended_ = false;
  outcome outcome_;
  std::thread reaper_;
};

/// Runs a command to its end.
outcome run(std::vector<std::string> command, const environment& changes = {},
            std::chrono::milliseconds time_limit = std::chrono::seconds{60});

/// Whether PATH holds a program of this name.
bool has_program(const std::string& name);

}  // namespace support
