#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>

namespace doctor {

/// What to print, and the status to exit with.
struct answer {
  int status = 0;
  std::string output;
};

/// A worker's answer, or what became of it instead.
struct worker_result {
  std::optional<answer> reply;
  std::string trouble;
};

/// Runs `work` in a child process, and returns within `limit` and a moment.
///
/// A process cannot end while one of its threads is stuck in the driver, and until it ends, whoever
/// waits for it or reads its output waits too. So the doctor itself never calls the driver, and
/// its worker holds none of its files, except standard error if `verbose`.
worker_result run_worker(const std::function<answer()>& work, std::chrono::milliseconds limit,
                         bool verbose);

}  // namespace doctor
