#include "arguments.hpp"

#include <string_view>

namespace bench {

const char* const help_text =
    "usage: ncclpp-bench --overhead [--json FILE] [--effort X] [--only NAME] [-e BYTES]\n";

arguments parse_arguments(int argc, char** argv) {
  arguments chosen;
  chosen.max_bytes = std::size_t{1} << 30;
  for (int i = 1; i < argc; ++i) {
    const std::string_view flag = argv[i];
    const bool has_value = i + 1 < argc;
    if (flag == "--overhead")
      chosen.overhead = true;
    else if (flag == "--json" && has_value)
      chosen.json_path = argv[++i];
    else if (flag == "--only" && has_value)
      chosen.only = argv[++i];
    else if (flag == "--effort" && has_value)
      chosen.effort = std::stod(argv[++i]);
    else if (flag == "-e" && has_value)
      chosen.max_bytes = std::stoull(argv[++i]);
    else
      throw bad_usage{help_text};
  }
  if (!chosen.overhead) throw bad_usage{help_text};
  return chosen;
}

}  // namespace bench
