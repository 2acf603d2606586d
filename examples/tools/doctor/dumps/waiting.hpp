#pragma once

/// \file
/// Finds the slowest rank, which is the one that has waited least in its calls. Each rank has
/// measured that by itself, so no two clocks are compared.

#include "worlds.hpp"

namespace doctor::dumps {

struct waiting_rank {
  int world_rank;
  std::int64_t waited_us;
  std::int64_t late_us;  ///< How much longer the most punctual rank has waited.
};

struct waiting_times {
  /// Whether the times are those of the collectives that all their ranks have timed, rather than
  /// each rank's own total.
  bool by_collective = false;
  std::vector<waiting_rank> ranks;  ///< The slowest first. Empty unless two can be compared.
  bool slowest_stands_out = false;  ///< It is later than the measurement could be wrong.
};

waiting_times compare_waiting(const world& of);

}  // namespace doctor::dumps
