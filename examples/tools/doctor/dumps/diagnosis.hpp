#pragma once

#include "differences.hpp"
#include "waiting.hpp"

namespace doctor::dumps {

/// The ranks whose first failure blames the same suspects.
struct verdict {
  const account* first;
  rank_list held_by;
};

/// All that the doctor says of one world.
struct diagnosis {
  const world* of = nullptr;
  /// Those that name suspects first, and among them the most widely held.
  std::vector<verdict> verdicts;
  rank_list culprits;                   ///< Empty if unknown.
  bool by_verdict = false;              ///< Otherwise the culprits follow from the differences.
  std::vector<difference> differences;  ///< The one that is most likely the cause first.
  waiting_times waiting;
};

diagnosis diagnose(const world& of);

}  // namespace doctor::dumps
