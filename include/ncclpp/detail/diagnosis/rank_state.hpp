#pragma once

/// \file
/// What a referee knows of each rank.

#include <ncclpp/detail/diagnosis/messages.hpp>

#include <algorithm>
#include <functional>
#include <map>
#include <string>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Where a rank runs, and whether it can be reached. Kept current by whoever carries the messages.
struct whereabouts {
  std::string host = {};
  std::string label = {};  ///< "node7, pid 4711, GPU 0000:1c:00.0"
  clock::time_point heard = {};
  bool silent = false;  ///< It has missed its heartbeats.
  bool gone = false;    ///< Its process has ended.

  static whereabouts of(const std::string& host, int pid, const std::string& gpu) {
    return {host, text(host, ", pid ", pid, ", GPU ", gpu)};
  }
};

struct seat {
  const whereabouts* who = nullptr;  ///< Null while it is not known which process has this rank.
  bool spoke = false;                ///< To this referee.
  stance state;
  activity doing;
  clock::time_point stated;  ///< When `doing` arrived.
  std::uint32_t roll = 0;
  std::uint64_t collectives = 0;  ///< The number of its newest.
  std::map<lane, std::vector<sample>> tails;

  [[nodiscard]] bool gone() const noexcept { return who != nullptr && who->gone; }
  [[nodiscard]] bool silent() const noexcept { return who != nullptr && who->silent; }
  /// Whether it has died without leaving.
  [[nodiscard]] bool lost() const noexcept { return gone() && !state.left; }
  /// Whether a directive would reach it, if only after it thaws.
  [[nodiscard]] bool attends() const noexcept { return spoke && !gone() && !state.dropped; }
  /// Whether it has neither left nor died.
  [[nodiscard]] bool takes_part() const noexcept { return !state.left && !gone(); }

  /// The last call of a lane that the one it waits for can depend on. Null if that is its newest.
  [[nodiscard]] const sample* group_end(lane which) const noexcept {
    const auto& ends = doing.group_ends;
    const auto found = std::partition_point(ends.begin(), ends.end(),
                                            [&](const lane_tip& end) { return end.which < which; });
    return found != ends.end() && found->which == which ? &found->at : nullptr;
  }

  /// The number of the last collective that the call it waits for can depend on.
  [[nodiscard]] std::uint64_t collectives_due() const noexcept {
    const sample* const end = group_end({});
    return end != nullptr ? end->number : collectives;
  }
};

/// The seats of a communicator, by rank.
class seating {
 public:
  explicit seating(int size) : seats_(static_cast<std::size_t>(size)) {}

  [[nodiscard]] int size() const noexcept { return static_cast<int>(seats_.size()); }
  seat& operator[](int rank) noexcept { return seats_[static_cast<std::size_t>(rank)]; }
  const seat& operator[](int rank) const noexcept { return seats_[static_cast<std::size_t>(rank)]; }

  /// The ranks whose seats pass `test`, ascending.
  template <class Test>
  [[nodiscard]] std::vector<int> where(Test test) const {
    std::vector<int> ranks;
    for (int rank = 0; rank < size(); ++rank) {
      if (std::invoke(test, (*this)[rank])) ranks.push_back(rank);
    }
    return ranks;
  }

  template <class Test>
  [[nodiscard]] bool any(Test test) const {
    for (const seat& each : seats_) {
      if (std::invoke(test, each)) return true;
    }
    return false;
  }

 private:
  std::vector<seat> seats_;
};

/// Directives that wait to be delivered, by rank.
using directives = std::map<int, directive>;

}  // namespace detail
NCCLPP_END_NAMESPACE
