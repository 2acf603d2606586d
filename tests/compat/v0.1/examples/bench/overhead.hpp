#pragma once

#include "arguments.hpp"
#include "world.hpp"

namespace bench {

/// Measures what ncclpp adds to raw NCCL, prints the table and returns its rows. One rank gives the
/// rows of a send to itself, and several give those of an all-reduce.
json measure_overhead(const world& ranks, const arguments& chosen);

}  // namespace bench
