#pragma once

/// \file
/// Follows who waits for whom, from a rank whose call does not finish to the ranks that cause it.

#include <ncclpp/detail/diagnosis/verdict_text.hpp>

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The analysis of one stuck call. Views its arguments.
class holdup {
 public:
  struct evidence {
    const seating& seats;
    /// For each rank, the peers that have not matched the sends and receives that it waits for.
    std::map<int, std::vector<int>> unmatched;
    std::set<int> unanswered;  ///< Ranks that missed the roll call.
    clock::time_point now;
    /// For each rank, the peers that have matched them behind a call that has not finished.
    std::map<int, std::vector<int>> queued = {};
  };

  holdup(const evidence& known, int origin) : known_{known}, seats_{known.seats}, origin_{origin} {
    for (int rank = 0; rank < seats_.size(); ++rank) {
      fewest_ = (std::min)(fewest_, seats_[rank].collectives);
    }
    trace();
  }

  /// The ranks at fault, ascending. Empty if every rank has done its part.
  [[nodiscard]] const std::vector<int>& culprits() const noexcept { return culprits_; }

  /// Whom the origin is waiting for, which in a deadlock is known even if nobody is accused.
  [[nodiscard]] const std::vector<int>& awaited() const noexcept {
    return deadlock_ && culprits_.empty() ? links_ : culprits_;
  }

  /// The report of a timeout. `difference` is a mismatch that was not reason enough to fail.
  [[nodiscard]] fault verdict(const fault& seen, const fault* difference) const {
    const bool hidden = seats_.any([](const seat& s) { return s.state.hidden; });
    std::string out = headline(seen);
    if (deadlock_) {
      out += text(" The ranks are waiting for each other",
                  queued_ ? ", unless the program's own ncclGroupStart joins their calls." : ".");
    }
    std::vector<int> named = links_;
    named.resize((std::min)(named.size(), ranks_described));
    for (std::size_t i = 0; i < culprits_.size() && i < ranks_described; ++i) {
      out += text(" ", account_of(culprits_[i]));
    }
    if (culprits_.size() > ranks_described) {
      out += text(" Also at fault: ",
                  ranks_in_words({culprits_.begin() + ranks_described, culprits_.end()}), ".");
    }
    for (const int rank : named) out += text(" ", account_of(rank));

    std::vector<int> suspects = culprits_;
    if (difference != nullptr) {
      out += text(" This may be why: ", difference->message);
      if (suspects.empty() && !hidden) suspects = difference->suspects;
    } else if (culprits_.empty() && links_.empty()) {
      out += nobody_is_missing();
    }
    if (hidden) {
      out += text(" Calls made through the native handle, which ",
                  ranks_in_words(seats_.where([](const seat& s) { return s.state.hidden; })),
                  " took, are not on record.");
    }
    if (!seen.detail.empty()) out += text(" ", as_sentence(printable(seen.detail, 1024)));
    return verdict_on(fault_kind::timeout, std::move(out), std::move(suspects));
  }

 private:
  // Why one rank waits for another.
  enum class debt : std::uint8_t { collective, transfer, launch, presence, turn };
  struct claim {
    int creditor;
    debt what;
  };

  bool unresponsive(int rank) const { return known_.unanswered.count(rank) != 0; }

  const call_note* waiting(int rank) const {
    const seat& its = seats_[rank];
    return its.doing.waiting && its.takes_part() ? &*its.doing.waiting : nullptr;
  }

  void trace() {
    std::vector<int> queue{origin_};
    std::vector<int> roots;
    bool dead_end = false;  // A rank that has done its part, and waits for no other.
    for (std::size_t i = 0; i < queue.size(); ++i) {
      const int rank = queue[i];
      const bool follow = rank == origin_ || (!unresponsive(rank) && waiting(rank) != nullptr);
      if (follow && (blocked(rank, queue) || queued_up(rank, queue))) {
        if (rank != origin_) links_.push_back(rank);
      } else if (rank != origin_ && claims_.at(rank).what == debt::turn) {
        dead_end = true;
      } else if (rank != origin_) {
        roots.push_back(rank);
      }
    }
    // A frozen rank holds up calls that it has made, too. But one that was heard from for most of
    // the wait is merely slow to answer.
    for (const int rank : known_.unanswered) {
      const bool involved = needs_all_ || waiting(origin_)->peer == rank;
      const bool explains_it = seats_[rank].silent() ||
                               since(seats_[rank].who->heard) > seats_[origin_].doing.waited / 2;
      if (involved && explains_it && claims_.count(rank) == 0) {
        claims_.emplace(rank, claim{origin_, debt::presence});
        roots.push_back(rank);
      }
    }
    deadlock_ = roots.empty() && !dead_end && queue.size() > 1;
    // Calls in a group that ncclpp cannot see look queued too, so such a cycle accuses nobody.
    blame(deadlock_ && !queued_ ? odd_ones_out(queue) : roots);
  }

  // Whether `rank` waits for another, each of which joins the queue once.
  bool blocked(int rank, std::vector<int>& queue) {
    const auto owes = [&](int debtor, debt what) {
      if (claims_.emplace(debtor, claim{rank, what}).second && debtor != origin_) {
        queue.push_back(debtor);
      }
    };
    const auto behind_on = [&](std::uint64_t number) {
      for (int other = 0; number > traced_ && other < seats_.size(); ++other) {
        if (seats_[other].collectives < number) owes(other, debt::collective);
      }
      traced_ = (std::max)(traced_, number);
      return fewest_ < number;
    };

    const call_note* const call = waiting(rank);
    const call_kind kind = call != nullptr ? call->kind : call_kind::wait;
    needs_all_ = needs_all_ || !is_transfer(kind);
    if (is_collective(kind) && behind_on(call->number)) return true;
    if (const auto peers = known_.unmatched.find(rank); peers != known_.unmatched.end()) {
      const std::vector<int>& list = peers->second;
      if (is_transfer(kind) && std::count(list.begin(), list.end(), call->peer) != 0) {
        owes(call->peer, debt::transfer);
        return true;
      }
      // A group finishes as a whole, so a later call can hold up the oldest.
      if (!is_collective(kind) || is_uneven(kind) ||
          call->number == seats_[rank].collectives_due()) {
        for (const int peer : list) owes(peer, debt::transfer);
        return true;
      }
    }
    if (rank != origin_) return false;
    if (behind_on(seats_[rank].collectives_due())) return true;
    for (int other = 0; other < seats_.size(); ++other) {
      const seat& its = seats_[other];
      if (!its.spoke && !its.state.left) {
        owes(other, debt::presence);
      } else if (kind == call_kind::graph_launch && waiting(other) == nullptr &&
                 its.doing.launches < seats_[rank].doing.launches) {
        owes(other, debt::launch);
      }
    }
    return queue.size() > 1;
  }

  // Whether the call that `rank` waits for has been made by another only behind an unfinished one.
  bool queued_up(int rank, std::vector<int>& queue) {
    const call_note* const call = waiting(rank);
    if (call == nullptr) return false;
    bool found = false;
    const auto follow = [&](int other) {
      if (unresponsive(other) || waiting(other) == nullptr) return;
      found = queued_ = true;
      if (claims_.emplace(other, claim{rank, debt::turn}).second && other != origin_) {
        queue.push_back(other);
      }
    };
    for (int other = 0; is_collective(call->kind) && other < seats_.size(); ++other) {
      if (other != rank && seats_[other].collectives_due() < call->number) follow(other);
    }
    const auto peers = known_.queued.find(rank);
    if (is_transfer(call->kind) && peers != known_.queued.end() &&
        std::count(peers->second.begin(), peers->second.end(), call->peer) != 0) {
      follow(call->peer);
    }
    return found;
  }

  // In a deadlock: those that are not in the collective that most are in. All, if there is none.
  std::vector<int> odd_ones_out(const std::vector<int>& ranks) const {
    std::map<std::uint64_t, std::size_t> crowds;
    for (int rank = 0; rank < seats_.size(); ++rank) {
      const call_note* const call = waiting(rank);
      if (call != nullptr && is_collective(call->kind)) ++crowds[call->number];
    }
    for (const auto& crowd : crowds) {
      std::vector<int> others;
      for (const int rank : ranks) {
        const call_note* const call = waiting(rank);
        if (call == nullptr || !is_collective(call->kind) || call->number != crowd.first) {
          others.push_back(rank);
        }
      }
      if (!others.empty() && others.size() < crowd.second) return others;
    }
    return ranks;
  }

  // A rank with the native handle may have made the call unseen. It is accused only if it shows
  // no sign of waiting and there is nobody else.
  void blame(const std::vector<int>& ranks) {
    const auto doubtful = [&](int rank) {
      return seats_[rank].state.hidden && !unresponsive(rank);
    };
    const bool all_doubtful = std::all_of(ranks.begin(), ranks.end(), doubtful);
    std::set<int> mentioned{links_.begin(), links_.end()};
    for (const int rank : ranks) {
      if (doubtful(rank) && (!all_doubtful || waiting(rank) != nullptr)) {
        mentioned.insert(rank);
      } else {
        culprits_.push_back(rank);
        mentioned.erase(rank);
      }
    }
    std::sort(culprits_.begin(), culprits_.end());
    links_.assign(mentioned.begin(), mentioned.end());
  }

  std::string headline(const fault& seen) const {
    const call_note* const call = waiting(origin_);
    if (call == nullptr) return as_sentence(printable(seen.message, 1024));
    std::vector<int> with;
    for (int rank = 0; rank < seats_.size(); ++rank) {
      const call_note* const theirs = unresponsive(rank) ? nullptr : waiting(rank);
      if (rank == origin_ || (theirs != nullptr && !is_transfer(call->kind) &&
                              theirs->kind == call->kind && theirs->number == call->number)) {
        with.push_back(rank);
      }
    }
    return text(call->text, " timed out after ", seats_[origin_].doing.limit, " on ",
                ranks_in_words(with), ".");
  }

  milliseconds since(clock::time_point then) const {
    return std::chrono::duration_cast<milliseconds>(known_.now - then);
  }

  std::string account_of(int rank) const {
    const seat& its = seats_[rank];
    std::string out = capitalized(introduce(seats_, rank));
    if (unresponsive(rank)) {
      out += text(" is unresponsive: frozen, stopped in a debugger or cut off, and silent for ",
                  since(its.who->heard), ".");
      if (its.doing.last) out += text(" The last call it reported was ", its.doing.last->text, ".");
      return out;
    }
    if (!its.spoke && !its.state.left) return out + " never joined the communicator.";
    out += omission_of(rank);
    out += its.state.left ? " It has left; " : " It is alive; ";
    if (const call_note* const call = waiting(rank)) {
      return text(out, "it has been waiting in ", call->text, " for ", its.doing.waited, ".");
    }
    if (its.doing.last) {
      out += text("its last call was ", its.doing.last->text, ", ",
                  its.doing.last_age + since(its.stated), " ago.");
    } else {
      out += "it has made no call.";
    }
    if (its.doing.elsewhere.empty()) return out;
    return text(out, " On another communicator it is waiting in ", its.doing.elsewhere, ".");
  }

  std::string omission_of(int rank) const {
    const auto found = claims_.find(rank);
    if (found == claims_.end() || found->second.what == debt::turn) return " is held up.";
    const auto [creditor, what] = found->second;
    const call_note* const call = waiting(creditor);
    if (what == debt::launch) return " never launched it.";
    if (what == debt::transfer) {
      if (call == nullptr || !is_transfer(call->kind) || call->peer != rank) {
        return text(" never matched a send or recv of rank ", creditor, ".");
      }
      return text(" never called the matching ", call->kind == call_kind::send ? "recv" : "send",
                  creditor == origin_ ? "" : text(" for rank ", creditor), ".");
    }
    const call_note* const stuck = waiting(origin_);
    const std::uint64_t made = seats_[rank].collectives;
    if (stuck != nullptr && is_collective(stuck->kind) && made < stuck->number) {
      return " never called it.";
    }
    return text(" never called collective #", made + 1, ".");
  }

  std::string nobody_is_missing() const {
    const call_note* const call = waiting(origin_);
    const bool pair = call != nullptr && is_transfer(call->kind);
    std::string out =
        pair ? text(" ", capitalized(introduce(seats_, call->peer)), " made the matching call")
             : " Every rank made the call";
    return text(out,
                " and is alive, so suspect the transport or the hardware, or earlier work on "
                "a stream. NCCL_DEBUG=INFO and the kernel log (Xid) may say more. First seen by ",
                introduce(seats_, origin_), ".");
  }

  const evidence& known_;
  const seating& seats_;
  int origin_;
  std::uint64_t fewest_ = (std::numeric_limits<std::uint64_t>::max)();  // Collectives of any rank.
  std::uint64_t traced_ = 0;  // Every rank with fewer collectives is in claims_.
  bool needs_all_ = false;
  bool deadlock_ = false;
  bool queued_ = false;          // Some rank waits only for a call that looks queued.
  std::map<int, claim> claims_;  // By debtor.
  std::vector<int> culprits_;
  std::vector<int> links_;  // Ranks that hold others up because they are held up.
};

}  // namespace detail
NCCLPP_END_NAMESPACE
