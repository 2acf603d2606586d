#pragma once

/// \file
/// Where a test runs, and the scratch resources that it may use.

#include <chrono>
#include <functional>
#include <string>
#include <vector>

namespace support {

using clock = std::chrono::steady_clock;

/// Whether this program is linked with the simulator, not with real CUDA and NCCL.
bool on_simulator();

/// Whether this is an AddressSanitizer or ThreadSanitizer build, in which no latency is bounded.
bool under_sanitizer();

/// The path of the running program.
std::string this_executable();

/// A TCP port that is free on loopback, and that no other running test has been given.
int free_port();

/// Polls `condition` until it holds or `limit` has passed, and returns whether it held.
bool eventually(const std::function<bool()>& condition,
                std::chrono::milliseconds limit = std::chrono::seconds{30});

/// The contents of a file, or nothing if it cannot be read.
std::string read_file(const std::string& path);

/// The names of this process's threads.
std::vector<std::string> thread_names();

/// Writes a file so that readers see all of it or none. Throws if it cannot.
void write_file(const std::string& path, const std::string& contents);

/// A new, empty folder that is removed with its contents on destruction.
class scratch_folder {
 public:
  scratch_folder();
  scratch_folder(const scratch_folder&) = delete;
  scratch_folder& operator=(const scratch_folder&) = delete;
  ~scratch_folder();

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

}  // namespace support
