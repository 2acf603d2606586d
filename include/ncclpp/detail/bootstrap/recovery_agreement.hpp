#pragma once

/// \file
/// The part of a recovery that needs no NCCL: who goes on, and under which id.

#include <ncclpp/detail/diagnosis/rank_channel.hpp>
#include <ncclpp/detail/diagnosis/recovery_quorum.hpp>

#include <algorithm>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// One rank's way from a failed communicator to its successor. Each attempt is a child of the one
/// before, on the same side channel, so a loss during it gets a verdict and a new plan.
class regrouping {
 public:
  /// Asks to recover, without waiting. Comes before the failed communicator is closed, which the
  /// others would otherwise take for an exit.
  regrouping(std::shared_ptr<refereed_channel> failed, milliseconds limit,
             const error_context& context)
      : channel_{std::move(failed)}, limit_{limit}, context_{context} {
    const witness* const own = channel_->own();
    rank_ = own != nullptr ? own->rank() : 0;
    previous_ranks_.resize(own != nullptr ? static_cast<std::size_t>(own->size()) : 1);
    std::iota(previous_ranks_.begin(), previous_ranks_.end(), 0);
    bid(0);
  }

  /// Blocks until the survivors of the present attempt have agreed, and moves on to the next.
  /// Throws `rendezvous_error` if this rank is not among them.
  void next_attempt() {
    const witness* const own = channel_->own();
    if (own == nullptr) return;
    own->await(limit_,
               [](const rulings& told, const stance&) { return told.plan || told.refusal; });
    const rulings told = own->told();
    if (!told.plan && !told.refusal) give_up(text("the ranks did not agree within ", limit_), {});
    if (!told.plan) give_up(told.refusal->message, told.refusal->suspects);

    const std::vector<int>& survivors = told.plan->survivors;
    const auto seat = std::find(survivors.begin(), survivors.end(), rank_);
    if (seat == survivors.end()) {
      give_up(text(ranks_in_words(in_first_terms(survivors)),
                   " went on without this rank, which did not ask to recover in time"),
              {rank_});
    }
    rank_ = static_cast<int>(seat - survivors.begin());
    previous_ranks_ = in_first_terms(survivors);
    auto next = channel_->descendant(tag_of(*told.plan), rank_, size(), own->check());
    next->succeed(std::move(channel_));
    channel_ = std::move(next);
    bid(told.plan->outsiders);
  }

  /// Gives every rank the bytes that `make` returns on rank 0, or nothing if the attempt has
  /// failed.
  std::optional<std::string> share(const std::function<std::string()>& make) {
    const witness* const own = channel_->own();
    if (own == nullptr) return make();
    if (rank_ == 0) {
      std::string bytes = make();
      channel_->say([&](stance& state) { state.offer = std::move(bytes); });
    }
    const auto settled = [](const rulings& told, const stance&) {
      return !told.offer.empty() || told.verdict;
    };
    if (!own->await(limit_, settled)) {
      channel_->announce({fault_kind::timeout, text("recover timed out after ", limit_), context_});
    }
    const rulings told = own->told();
    return told.verdict || told.offer.empty() ? std::nullopt : std::optional{told.offer};
  }

  /// Why the present attempt has failed, as far as is known.
  [[nodiscard]] std::string verdict() const {
    const auto known = channel_->own() != nullptr ? channel_->own()->told().verdict : nullptr;
    return known ? known->message : "";
  }

  /// The present attempt works. Its next failure is the program's to handle.
  void finish() {
    if (channel_->own() != nullptr) channel_->say([](stance& state) { state.bid.reset(); });
  }

  [[nodiscard]] const std::shared_ptr<refereed_channel>& channel() const noexcept {
    return channel_;
  }
  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return static_cast<int>(previous_ranks_.size()); }
  /// For each rank of the present attempt, its rank in the communicator that failed first.
  [[nodiscard]] const std::vector<int>& previous_ranks() const noexcept { return previous_ranks_; }

  [[noreturn]] void give_up(const std::string& why, const std::vector<int>& suspects) const {
    throw rendezvous_error{text(heading(context_), why), context_, in_first_terms(suspects)};
  }

 private:
  using rulings = witness::rulings;

  // Half of the time is for latecomers, so that the decision is made before anybody gives up.
  void bid(int outsiders) {
    if (channel_->own() == nullptr) return;
    channel_->say([&](stance& state) { state.bid = recovery_bid{limit_ / 2, outsiders}; });
  }

  std::vector<int> in_first_terms(std::vector<int> ranks) const {
    for (int& rank : ranks) rank = previous_ranks_[static_cast<std::size_t>(rank)];
    return ranks;
  }

  std::shared_ptr<refereed_channel> channel_;
  milliseconds limit_;
  error_context context_;
  int rank_ = 0;
  std::vector<int> previous_ranks_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
