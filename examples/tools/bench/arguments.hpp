#pragma once

#include "../flags.hpp"
#include "collectives.hpp"

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace bench {

using tools::bad_usage;

/// The command line. The defaults are those of nccl-tests, but for the number of GPUs.
struct arguments {
  bool help = false;
  std::optional<std::string> json_path;  ///< "-" is standard output.
  std::optional<int> gpus;

  std::vector<collective> collectives;
  std::vector<ncclpp::datatype> types{ncclpp::datatype::float32};
  std::vector<ncclpp::reduction_kind> ops{ncclpp::reduction_kind::sum};
  std::optional<int> root = 0;  ///< Nothing means each in turn.
  std::size_t min_bytes = std::size_t{32} << 20;
  std::size_t max_bytes = std::size_t{32} << 20;
  std::size_t step_bytes = std::size_t{1} << 20;
  int step_factor = 1;
  int iterations = 20;
  int warmups = 1;
  int checks = 1;
  int graph_launches = 0;
  bool compare = false;
  int rounds = 12;

  bool overhead = false;
  int threads = 1;
  double effort = 1;
  std::string only;

  /// The next size of the sweep, if there is one.
  [[nodiscard]] std::optional<std::size_t> size_after(std::size_t size) const;
};

/// Throws bad_usage.
arguments parse_arguments(std::vector<std::string> words);

extern const char* const help_text;

}  // namespace bench
