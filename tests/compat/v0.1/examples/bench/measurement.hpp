#pragma once

#include "arguments.hpp"
#include "call.hpp"

#include <optional>
#include <vector>

namespace bench {

/// A trial's result, out of place or in place. Times are per call, averaged over the processes.
struct measurement {
  double time_us = 0;
  std::optional<std::size_t> wrong;   ///< Elements, over all ranks. Nothing if unchecked.
  std::optional<double> raw_time_us;  ///< With --compare.
  std::optional<spread> ratio;        ///< With --compare: ncclpp's time over raw NCCL's.
};

/// `calls` holds one call for each rank of this process.
measurement measure(world& ranks, const arguments& chosen, const std::vector<call>& calls);

}  // namespace bench
