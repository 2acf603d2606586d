#pragma once

#include <ncclpp/core/timeout.hpp>

#include <chrono>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The side channel's intervals. They stretch with the job, which bounds the coordinator's load.
/// None of them fails a rank: only a deadline does.
struct side_pace {
  using microseconds = std::chrono::microseconds;

  explicit side_pace(int nodes) noexcept
      : report{100'000 + 200 * nodes},
        beat{200'000 + 2000 * nodes},
        silence{beat * 5 / 2},
        acknowledge{40'000 + 500 * nodes},
        succession{8000 + 250 * nodes},
        settle{400'000 + 500 * nodes},
        batch{nodes > 32 ? 10 * nodes : 0} {}

  microseconds report;       ///< Between a node's reports of new calls.
  microseconds beat;         ///< Between heartbeats.
  microseconds silence;      ///< Without a word, after which a node counts as silent.
  microseconds acknowledge;  ///< For the coordinator to answer a plea, before it is replaced.
  microseconds succession;   ///< For one heir to take over, before the next one tries.
  microseconds settle;       ///< For a new coordinator to hear from every node.
  microseconds batch;        ///< The least time between two rounds of the coordinator.
};

}  // namespace detail
NCCLPP_END_NAMESPACE
