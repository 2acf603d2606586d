#pragma once

/// \file
/// Sorts the histories by *world*: one job, from its start or a recovery until the next recovery.
/// Everything here points into the `evidence`.

#include <map>
#include <set>

#include "records.hpp"

namespace doctor::dumps {

struct communicator {
  std::string id;  ///< Empty if unknown, as is the name.
  std::string name;
  int size = 0;
  rank_list members;                    ///< The world rank of each rank, or -1.
  std::map<int, const history*> ranks;  ///< The newest history of each rank that left one.

  [[nodiscard]] int world_rank(int rank) const { return members[static_cast<std::size_t>(rank)]; }
};

struct world {
  std::string id;  ///< Empty if its files have none. It is then one communicator.
  int size = 0;
  std::set<std::string> files;
  std::vector<communicator> communicators;
  /// The histories of each world rank that left any.
  std::map<int, std::vector<const history*>> ranks;
  /// The first failure of each world rank that had one.
  std::map<int, account> accounts;
  std::string note;  ///< What the reader must know of how it was put together.

  /// The world ranks that left no history.
  [[nodiscard]] rank_list missing_ranks() const;
};

/// The worlds, oldest first as far as their clocks can tell.
std::vector<world> join_worlds(const evidence& found);

}  // namespace doctor::dumps
