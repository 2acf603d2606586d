#pragma once

#include <ncclpp/core/datatype.hpp>
#include <ncclpp/core/reduction_kind.hpp>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace bench {

/// A mistake on the command line.
struct bad_usage : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The command line. The defaults are those of nccl-tests, but for the number of GPUs.
struct arguments {
  bool help = false;
  bool overhead = false;
  std::optional<std::string> json_path;  ///< "-" is standard output.
  std::optional<int> gpus;
  std::size_t max_bytes = std::size_t{32} << 20;

  // For --overhead only.
  double effort = 1;
  std::string only;
};

/// Throws bad_usage.
arguments parse_arguments(int argc, char** argv);

extern const char* const help_text;

}  // namespace bench
