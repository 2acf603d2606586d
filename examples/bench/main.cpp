// ncclpp-bench: the bandwidth of NCCL's collectives through ncclpp, and what ncclpp adds to them.

#include "arguments.hpp"
#include "overhead.hpp"
#include "world.hpp"

#include <fstream>

int main(int argc, char** argv) try {
  using bench::json;
  const bench::arguments chosen = bench::parse_arguments(argc, argv);
  bench::world ranks{nc::job::from_environment(), 1, stdout};
  ranks.introduce();
  const json rows = bench::measure_overhead(ranks, chosen);
  ranks.warn();
  if (chosen.json_path && ranks.job().rank() == 0) {
    const json document = json::object({{"format", "ncclpp-bench"},
                                        {"version", 1},
                                        {"mode", "overhead"},
                                        {"machine", ranks.describe()},
                                        {"rows", rows}});
    std::ofstream{*chosen.json_path} << document.text() << "\n";
  }
  ranks.close();
  return 0;
} catch (const std::exception& problem) {
  (void)std::fprintf(stderr, "ncclpp-bench: %s\n", problem.what());
  return 1;
}
