#pragma once

/// \file
/// Names the root cause of a verdict in world ranks. A process that stops, leaves or ends because
/// an earlier failure has reached it is not to blame: whoever caused that failure is.

#include <ncclpp/detail/diagnosis/job_table.hpp>
#include <ncclpp/detail/diagnosis/verdict_text.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Collects the world suspects of one verdict.
class root_cause {
 public:
  /// `job` and `processes` must outlive it.
  root_cause(const job_table& job, const process_index& processes, clock::time_point now) noexcept
      : job_{job}, processes_{processes}, now_{now} {}

  /// Blames the rank, or else the failure that excuses it.
  NCCLPP_COLD void blame(comm_rank one) {
    const fault* excuse = processes_.interruption(one);
    const incident& latest = job_.latest;
    if (excuse == nullptr && one.state().exited() && now_ < latest.until &&
        latest.world == one.comm->ranks.world) {
      excuse = latest.verdict.get();
    }
    if (excuse == nullptr) return blame_in_any_case(one);
    for (const int rank : excuse->world_suspects) add(rank);
    earlier_ = excuse;
    is_first_ = false;
  }

  void blame_in_any_case(comm_rank one) { add(one.state().world_rank); }

  /// For a cause that another communicator has found.
  void take_over(const std::vector<int>& world_suspects) {
    for (const int rank : world_suspects) add(rank);
    is_first_ = false;
  }

  /// Whether no earlier failure has a part in it.
  [[nodiscard]] bool is_first() const noexcept { return is_first_; }

  /// Sets both lists of suspects, for the communicator of `ranks`, and completes the message.
  NCCLPP_COLD void complete(fault& verdict, const rank_table& ranks) const {
    const std::vector<int> named = std::move(verdict.suspects);
    verdict.world_suspects = ranks_in(blamed_);
    renumber(verdict, ranks.world_ranks());
    // A process that has ended is lost to this communicator, whatever made it end.
    index_map suspects;
    for (const int rank : verdict.suspects) ++suspects[static_cast<std::uint64_t>(rank)];
    for (const int rank : named) {
      if (ranks[rank].lost()) ++suspects[static_cast<std::uint64_t>(rank)];
    }
    verdict.suspects = ranks_in(suspects);
    if (!ranks.is_world) verdict.message.insert(0, text("In \"", ranks.name, "\": "));
    if (earlier_ == nullptr) return;
    verdict.message +=
        text(" That follows from an earlier failure: ", quotable(earlier_->message, 3072));
  }

 private:
  void add(int world_rank) {
    if (world_rank >= 0) ++blamed_[static_cast<std::uint64_t>(world_rank)];
  }

  const job_table& job_;
  const process_index& processes_;
  clock::time_point now_;
  index_map blamed_;
  const fault* earlier_ = nullptr;
  bool is_first_ = true;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
