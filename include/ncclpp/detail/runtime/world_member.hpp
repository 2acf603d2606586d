#pragma once

/// \file
/// A *world* is a communicator that was not split from another: that of `connect`, of a team or of
/// a unique id, or what a recovery or `grow` makes of one. Verdicts number processes by their rank
/// in it.

#include <ncclpp/detail/base/clock.hpp>

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

inline std::string this_host_name() {
  char name[65] = {};
  ::gethostname(name, sizeof name - 1);
  return name;
}

/// Makes `suspects` those of the world suspects that are in another communicator of the same world.
/// `members` has the world rank of each of its ranks.
NCCLPP_COLD inline void renumber(fault& cause, const std::vector<int>& members) {
  cause.suspects.clear();
  const std::vector<int>& blamed = cause.world_suspects;
  for (std::size_t rank = 0; rank < members.size(); ++rank) {
    if (std::binary_search(blamed.data(), blamed.data() + blamed.size(), members[rank])) {
      cause.suspects.push_back(static_cast<int>(rank));
    }
  }
}

/// One rank of a world. Its communicator and all that are split from that share it. Thread-safe.
class world_member {
 public:
  world_member(std::uint64_t world_id, int world_rank) noexcept
      : world(world_id), rank(world_rank) {}

  const std::uint64_t world;  ///< Equal for the ranks of one world.
  const int rank;

  /// How long its calls have run on the GPU, in nanoseconds. That is mostly waiting for other
  /// ranks, so the rank that has waited least is the straggler.
  std::atomic<std::int64_t> waited{0};

  /// The rank has made a call at that time, on a communicator that works.
  void note_call(clock::time_point time) noexcept { last_call_ = time; }

  /// A failure has interrupted the rank. Its own faults are no excuse, and are ignored.
  NCCLPP_COLD void note_interruption(const std::shared_ptr<const fault>& cause) noexcept {
    if (is_local(cause->kind)) return;
    const std::lock_guard lock{mutex_};
    interruption_ = cause;
    interrupted_at_ = clock::now();
  }

  /// The failure that has interrupted the rank, or null if it has made a call since. Until it does,
  /// that failure is to blame when the rank keeps others waiting, or leaves.
  [[nodiscard]] std::shared_ptr<const fault> interruption(milliseconds& age) const noexcept {
    const std::lock_guard lock{mutex_};
    age = elapsed_since(interrupted_at_);
    return last_call_.load() > interrupted_at_ ? nullptr : interruption_;
  }

  /// The rank gives its communicators up. A recent failure is still the reason, even if the handler
  /// has made some calls, such as to save a checkpoint.
  void note_giving_up() noexcept {
    const std::lock_guard lock{mutex_};
    if (elapsed_since(interrupted_at_) < milliseconds{30'000}) last_call_ = interrupted_at_;
  }

 private:
  std::atomic<clock::time_point> last_call_{clock::time_point{}};
  mutable std::mutex mutex_;
  std::shared_ptr<const fault> interruption_;
  clock::time_point interrupted_at_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
