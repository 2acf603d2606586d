#pragma once

/// \file
/// One rank's record of what it sends and receives in `all_to_all_v`, `gather_v` and `scatter_v`.
/// share_check.hpp explains how the ranks' records are compared.

#include <ncclpp/detail/diagnosis/messages.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Whether the parts of a collective are sends and receives whose counts differ from pair to pair.
/// Those of the other uneven collectives are collectives themselves.
constexpr bool has_shares(call_kind kind) noexcept {
  return kind == call_kind::all_to_all_v || kind == call_kind::gather_v ||
         kind == call_kind::scatter_v;
}

/// Keeps the balance with each peer since the first call, and the newest shares in full. Taking
/// those off again gives the balance at an earlier position. An empty share counts for nothing.
class share_log {
 public:
  /// The sizes of the rings. The shares of one call of the largest job fit.
  static constexpr std::size_t calls_kept = 16384;
  static constexpr std::size_t shares_kept = 131072;

  share_log(int rank, int size) noexcept : rank_{rank}, size_{size} {}

  /// Starts the next position, for a call that `has_shares`.
  void begin(const call_record& call) {
    if (length_ == 0) {
      calls_.reset(new kept_call[calls_kept]);
      shares_.reset(new share[shares_kept]);
      balances_.assign(static_cast<std::size_t>(size_), 0);
    }
    if (length_ - oldest_ == calls_kept) ++oldest_;
    call_at(++length_) = {added_, call.number, call.where.file, call.where.line, call.kind};
  }

  /// Adds a send or receive of the newest call. NCCL matches it in order with the program's own
  /// sends and receives, so both ends must have made the same number of those `transfers` before.
  void add(const call_record& part, std::uint64_t transfers) noexcept {
    while (added_ - call_at(oldest_ + 1).first == shares_kept && oldest_ + 1 < length_) ++oldest_;
    const share& kept = shares_[added_++ % shares_kept] = {
        part.count, static_cast<std::uint32_t>(transfers), static_cast<std::uint16_t>(part.peer),
        part.type, part.kind == call_kind::send};
    const std::uint32_t change = change_by(kept, length_);
    int& with_peer = balances_[kept.peer];
    with_peer = static_cast<int>(static_cast<std::uint32_t>(with_peer) + change);
    balance_ += change;
  }

  [[nodiscard]] std::uint64_t length() const noexcept { return length_; }
  /// With all peers.
  [[nodiscard]] std::uint32_t balance() const noexcept { return balance_; }

  [[nodiscard]] NCCLPP_COLD share_answer answer(const share_request& request) const {
    share_answer out{request.serial, oldest_};
    if (request.what == share_request::kind::shares) {
      read_shares(request, out.shares);
    } else {
      read_balances(request, out);
    }
    return out;
  }

  /// What an analyzer needs to answer for this rank, once the positions in `compared` have been.
  [[nodiscard]] NCCLPP_COLD share_tail tail(const share_limits& compared) const {
    share_tail out{oldest_, compared, balances_};
    while (!out.balances.empty() && out.balances.back() == 0) out.balances.pop_back();
    const auto is_open = [&](const share& each, std::uint64_t position) {
      return position > compared.between(rank_, each.peer);
    };
    std::size_t count = 0;
    for (std::uint64_t position = length_; position > out.oldest; --position) {
      for_each_share(position, [&](const share& each) { count += is_open(each, position); });
      if (count >= share_tail::enough_shares) out.oldest = position - 1;
    }
    for (std::uint64_t position = out.oldest + 1; position <= length_; ++position) {
      for_each_share(position, [&](const share& each) {
        if (is_open(each, position)) out.shares.push_back(sample_of(each, position, true));
      });
    }
    return out;
  }

 private:
  // These have no initialisers, so that the pages of a ring are not touched until they are used.
  struct kept_call {
    std::uint64_t first;  // How many shares came before it.
    std::uint64_t number;
    const char* file;
    int line;
    call_kind kind;
  };
  struct share {
    std::size_t count;
    std::uint32_t transfers;
    std::uint16_t peer;
    datatype type;
    bool sends;
  };

  kept_call& call_at(std::uint64_t position) const noexcept {
    return calls_[position % calls_kept];
  }

  void for_each_share(std::uint64_t position, function_ref<void(const share&)> visit) const {
    const std::uint64_t end = position == length_ ? added_ : call_at(position + 1).first;
    for (std::uint64_t i = call_at(position).first; i < end; ++i) visit(shares_[i % shares_kept]);
  }

  sequence pair_of(const share& one) const noexcept {
    return one.sends ? sequence{rank_, one.peer} : sequence{one.peer, rank_};
  }

  // The same at both ends.
  std::uint32_t hash_of(const share& one, std::uint64_t position) const noexcept {
    const std::uint64_t rest =
        std::uint64_t{one.transfers} << 8 | static_cast<std::uint8_t>(one.type);
    return static_cast<std::uint32_t>(
        mix(mix(mix(mix(0, pair_of(one).key()), position), one.count), rest));
  }

  std::uint32_t change_by(const share& one, std::uint64_t position) const noexcept {
    return one.sends ? hash_of(one, position) : 0U - hash_of(one, position);
  }

  NCCLPP_COLD sample sample_of(const share& one, std::uint64_t position, bool with_call) const {
    const kept_call& whole = call_at(position);
    sample out{pair_of(one), position, whole.number, hash_of(one, position)};
    if (!with_call) return out;
    const call_kind kind = one.sends ? call_kind::send : call_kind::recv;
    out.call = call_summary::of_part(
        {whole.number, one.count, {whole.file, whole.line}, {}, one.peer, kind, one.type},
        whole.kind);
    return out;
  }

  NCCLPP_COLD void read_balances(const share_request& request, share_answer& out) const {
    std::uint64_t lowest = length_;
    for (int peer = request.first_peer; peer < request.end_peer(size_); ++peer) {
      const std::uint64_t limit = request.limits->between(rank_, peer);
      if (limit == 0 || peer == rank_) continue;
      if (limit < oldest_ || limit > length_) return;
      lowest = (std::min)(lowest, limit);
      out.balances[request.group_of(peer)] +=
          static_cast<std::uint32_t>(balances_[static_cast<std::size_t>(peer)]);
    }
    for (std::uint64_t position = lowest + 1; position <= length_; ++position) {
      for_each_share(position, [&](const share& each) {
        if (!request.takes_off(rank_, each.peer, position)) return;
        out.balances[request.group_of(each.peer)] -= change_by(each, position);
      });
    }
    out.complete = true;
  }

  void read_shares(const share_request& request, lean_vector<sample>& out) const {
    const std::uint64_t last =
        (std::min)(length_, request.limits->between(rank_, request.first_peer));
    for (std::uint64_t before = (std::max)(oldest_, request.after); before < last; ++before) {
      for_each_share(before + 1, [&](const share& each) {
        if (each.peer != request.first_peer) return;
        out.push_back(sample_of(each, before + 1, out.size() < share_request::shares_described));
      });
    }
  }

  int rank_;
  int size_;
  std::unique_ptr<kept_call[]> calls_;  // Both are null until the first call.
  std::unique_ptr<share[]> shares_;
  std::vector<int> balances_;  // By peer.
  std::uint32_t balance_ = 0;
  std::uint64_t length_ = 0;
  std::uint64_t oldest_ = 0;  // The calls after this position are kept in full.
  std::uint64_t added_ = 0;   // How many shares there have been.
};

/// The answer that `rank` would have given, from the tail that it has left behind.
NCCLPP_COLD inline share_answer answer_from(const share_tail& tail, int rank, int size,
                                            const share_request& request) {
  const auto oldest_for = [&](int peer) {
    return (std::max)(tail.oldest, tail.compared.between(rank, peer));
  };
  const auto peer_of = [&](const sample& each) {
    return each.which.from == rank ? each.which.to : each.which.from;
  };
  share_answer out{request.serial, oldest_for(request.first_peer)};
  if (request.what == share_request::kind::shares) {
    for (const sample& each : tail.shares) {
      if (peer_of(each) == request.first_peer) out.shares.push_back(each);
    }
    return out;
  }
  for (int peer = request.first_peer; peer < request.end_peer(size); ++peer) {
    const std::uint64_t limit = request.limits->between(rank, peer);
    if (limit == 0 || peer == rank) continue;
    if (limit < oldest_for(peer)) return out;
    const auto index = static_cast<std::size_t>(peer);
    if (index >= tail.balances.size()) continue;
    out.balances[request.group_of(peer)] += static_cast<std::uint32_t>(tail.balances[index]);
  }
  for (const sample& each : tail.shares) {
    if (!request.takes_off(rank, peer_of(each), each.position)) continue;
    out.balances[request.group_of(peer_of(each))] -=
        each.which.from == rank ? each.hash : 0U - each.hash;
  }
  out.complete = true;
  return out;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
