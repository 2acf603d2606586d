#pragma once

#include "worlds.hpp"

namespace doctor::dumps {

/// The ranks that did the same at some point.
struct side {
  const call* made;  ///< The call of the first of them, or null if they have not made one.
  rank_list world_ranks;
};

/// A point at which the ranks of a communicator made different calls, or some made none.
struct difference {
  const communicator* comm;
  std::vector<side> sides;  ///< The largest first, and those who made no call last.

  /// Whether calls that were made do not match.
  [[nodiscard]] bool is_mismatch() const { return sides.size() > 1 && sides[1].made != nullptr; }
  /// The ranks that have not made the call.
  [[nodiscard]] rank_list absent() const {
    return sides.back().made == nullptr ? sides.back().world_ranks : rank_list{};
  }
};

/// The first difference among the collectives of each communicator, and between its senders and
/// receivers. Ranks that left no file, and calls that have left a recorder, differ from nothing.
std::vector<difference> find_differences(const world& of);

}  // namespace doctor::dumps
