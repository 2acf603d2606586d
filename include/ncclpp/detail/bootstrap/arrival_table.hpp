#pragma once

/// \file
/// Rank 0's record of who has arrived, and whether they can form a communicator.

#include <ncclpp/core/check.hpp>
#include <ncclpp/detail/bootstrap/rendezvous_protocol.hpp>
#include <ncclpp/detail/diagnosis/verdict_text.hpp>

#include <algorithm>
#include <map>
#include <utility>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// "node7, pid 4711"
inline std::string host_and_pid(const arrival& who) {
  return text(who.self.host, ", pid ", who.self.pid);
}

/// Does no I/O. The first arrival must be rank 0's own.
class attendance {
 public:
  /// Records an arrival, unless its rank is taken.
  void add(const arrival& newcomer) {
    ++seen_;
    sizes_differ_ = sizes_differ_ || (!arrived_.empty() && newcomer.size != size());
    largest_size_ = (std::max)(largest_size_, newcomer.size);
    const auto [holder, added] = arrived_.try_emplace(newcomer.rank, newcomer);
    if (early_fault_) return;
    if (!added) {
      early_fault_ = {
          text("rank ", newcomer.rank, " is claimed twice: by (", host_and_pid(holder->second),
               ") and by (", host_and_pid(newcomer),
               "). If these are two jobs, give each its own port, file or NCCLPP_JOB_ID"),
          {newcomer.rank}};
    } else if (!newcomer.problem.empty()) {
      early_fault_ = {text("rank ", newcomer.rank, " (", host_and_pid(newcomer),
                           ") cannot take part: ", newcomer.problem),
                      {newcomer.rank}};
    }
  }

  /// Records that a rank which had arrived has gone.
  void lose(int rank) {
    if (early_fault_) return;
    early_fault_ = {text("rank ", rank, " (", host_and_pid(arrived_.at(rank)),
                         ") arrived, and then left before the others had"),
                    {rank}};
  }

  /// Whether the rendezvous must fail, whoever else comes.
  bool doomed() const noexcept { return early_fault_ || sizes_differ_; }

  /// Whether as many have come as anyone expects.
  bool full() const noexcept { return seen_ >= largest_size_; }

  std::vector<int> missing() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < size(); ++rank) {
      if (arrived_.count(rank) == 0) ranks.push_back(rank);
    }
    return ranks;
  }

  /// Why those who have arrived cannot form a communicator, if they cannot.
  std::optional<rejection> objection() const {
    if (early_fault_) return early_fault_;
    if (auto found = dissent("the job's size", &arrival::size, [](int n) { return text(n); })) {
      return found;
    }
    if (auto found = dissent("NCCL's version", &arrival::nccl_version, nccl_version_text)) {
      return found;
    }
    return shared_gpu();
  }

  /// By rank.
  const std::map<int, arrival>& arrived() const noexcept { return arrived_; }

 private:
  int size() const { return arrived_.at(0).size; }

  // The suspects are those outside the largest camp, or everyone if no camp is the largest.
  std::optional<rejection> dissent(std::string_view subject, int arrival::*field,
                                   std::string (*spell)(int)) const {
    std::map<int, std::vector<int>> camps;
    for (const auto& [rank, who] : arrived_) camps[who.*field].push_back(rank);
    if (camps.size() == 1) return std::nullopt;

    rejection result{text("the ranks disagree on ", subject)};
    std::size_t largest = 0;
    const char* separator = ": ";
    for (const auto& [value, ranks] : camps) {
      largest = (std::max)(largest, ranks.size());
      result.reason += text(std::exchange(separator, "; "), spell(value), " on ",
                            ranks_in_words(ranks), " (", ranks.size() > 1 ? "the first at " : "",
                            host_and_pid(arrived_.at(ranks.front())), ')');
    }
    const bool tie = std::count_if(camps.begin(), camps.end(), [&](const auto& camp) {
                       return camp.second.size() == largest;
                     }) > 1;
    for (const auto& [rank, who] : arrived_) {
      if (tie || camps[who.*field].size() < largest) result.suspects.push_back(rank);
    }
    return result;
  }

  // NCCL's own test, which it would report as a bare "invalid usage".
  std::optional<rejection> shared_gpu() const {
    std::map<std::pair<digest, std::string>, std::vector<int>> users;
    for (const auto& [rank, who] : arrived_) users[{who.nccl_host, who.self.gpu}].push_back(rank);

    rejection result;
    for (const auto& [gpu, ranks] : users) {
      const bool meant = std::all_of(ranks.begin(), ranks.end(),
                                     [&](int rank) { return arrived_.at(rank).may_share_gpu; });
      if (ranks.size() == 1 || meant) continue;
      result.suspects.insert(result.suspects.end(), ranks.begin(), ranks.end());
      if (!result.reason.empty()) continue;
      result.reason = text(ranks_in_words(ranks), " use the same GPU (", gpu.second, " on ",
                           arrived_.at(ranks.front()).self.host,
                           "). Start one rank per GPU or, to share one on purpose, give each rank "
                           "its own NCCL_HOSTID");
    }
    if (result.suspects.empty()) return std::nullopt;
    std::sort(result.suspects.begin(), result.suspects.end());
    return result;
  }

  std::map<int, arrival> arrived_;
  std::optional<rejection> early_fault_;
  int seen_ = 0;
  int largest_size_ = 0;
  bool sizes_differ_ = false;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
