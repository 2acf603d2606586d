#pragma once

#include "scorecard.hpp"

namespace bench {

/// Adds the rows that say where a small all-reduce spends its host time outside NCCL. Needs two
/// ranks or more, one to a process.
void profile_all_reduce(const world& ranks, double effort, scorecard& card);

}  // namespace bench
