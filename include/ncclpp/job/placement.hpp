#pragma once

#include <ncclpp/detail/base/config.hpp>

NCCLPP_BEGIN_NAMESPACE

/// A process's place in its job.
struct placement {
  int rank = 0;        ///< From 0.
  int size = 1;        ///< The number of ranks.
  int local_rank = 0;  ///< Its index among the ranks of its host, which picks its GPU.
  int local_size = 0;  ///< The ranks on its host, or 0 if unknown. If all, no TCP port is opened.
};

NCCLPP_END_NAMESPACE
