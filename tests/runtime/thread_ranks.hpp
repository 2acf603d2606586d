// Starts a process whose ranks are threads. On hardware they share one GPU, and so can map each
// other's memory.
#pragma once

#include <catch2/matchers/catch_matchers_string.hpp>

#include "outcome.hpp"

namespace runtime_test {

/// The GPUs of two such ranks.
inline nc::device_list two_gpus() { return {0, support::on_simulator() ? 1 : 0}; }

/// Runs a rank program on that version of the simulated NCCL, and returns its output.
inline std::string run_threads(const std::string& program, int simulated_version,
                               const std::string& argument = {}) {
  if (!support::on_simulator() && nc::nccl_version() < 23003) {
    SKIP("ranks can share a GPU from NCCL 2.30.3; this is " << nc::nccl_version());
  }
  support::launch_options options;
  options.time_limit = 30s;
  options.argument = argument;
  options.env = {{"NCCL_MULTI_RANK_GPU_ENABLE", "1"},
                 {"NCCL_NVLS_ENABLE", "0"},
                 {"NCCL_MAX_CTAS", "16"},
                 {"CUDA_DEVICE_MAX_CONNECTIONS", "32"},
                 {"NCCLPP_SIM_NCCL_VERSION", std::to_string(simulated_version)}};
  return support::require_ranks(program, 1, options)[0].output;
}

/// The same for a program that must log nothing.
inline void require_threads(const std::string& program, int simulated_version,
                            const std::string& argument = {}) {
  using Catch::Matchers::ContainsSubstring;
  // It may skip, which Catch2 does not allow inside an assertion.
  const std::string output = run_threads(program, simulated_version, argument);
  CHECK_THAT(output, !ContainsSubstring("ncclpp: ") && !ContainsSubstring("misuse"));
}

}  // namespace runtime_test
