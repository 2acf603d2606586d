#pragma once

#include <ncclpp/errors.hpp>

NCCLPP_BEGIN_NAMESPACE

/// Who one rank of a communicator is. Only ranks with a side channel know each other. Without one,
/// the other ranks have no host and no process id, and in a child no world rank either.
struct peer {
  int world_rank = -1;    ///< See communicator_base::world_rank. -1 if unknown.
  std::string host = {};  ///< The name of its machine. Empty if unknown.
  int pid = 0;            ///< Its process id on that machine. 0 if unknown.
};

/// One entry of communicator_base::stragglers.
struct straggler {
  int world_rank = 0;  ///< See communicator_base::world_rank.
  /// How much longer, in all, the most punctual rank has waited in its calls than this one.
  std::chrono::microseconds late = {};
};

NCCLPP_END_NAMESPACE
