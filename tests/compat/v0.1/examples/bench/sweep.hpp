#pragma once

#include "arguments.hpp"
#include "world.hpp"

namespace bench {

struct sweep_result {
  json rows;
  std::size_t wrong;  ///< Elements that failed verification, on any rank.
};

/// Runs each chosen collective, type, reduction and root over the sizes, and prints a table for
/// each collective in the format of nccl-tests.
sweep_result sweep_sizes(world& ranks, const arguments& chosen);

}  // namespace bench
