#include "differences.hpp"

#include <algorithm>
#include <tuple>

namespace doctor::dumps {
namespace {

using call_list = std::vector<const call*>;

/// Whether the recorder had dropped no call yet.
bool is_whole(const history& read) {
  std::set<ncclpp::detail::call_scope> seen;
  return std::all_of(read.calls.begin(), read.calls.end(), [&](const call& each) {
    return !seen.insert(each.scope).second || each.number <= 1;
  });
}

bool collectives_match(const call& a, const call& b) {
  return a.operation == b.operation && (a.uneven || a.count == b.count) && a.type == b.type &&
         a.reduction == b.reduction && a.peer == b.peer;
}

/// One rank's collectives, which are gone through in the order of their numbers.
struct collective_cursor {
  int world_rank;
  call_list calls;
  bool knows_its_last;  ///< False if all its collectives have left the recorder.
  std::size_t next = 0;

  [[nodiscard]] bool at_end() const { return next == calls.size(); }
};

/// Compares the collectives with that number, and steps over them.
std::vector<side> compare_collective(std::vector<collective_cursor>& ranks, std::uint64_t number) {
  std::vector<side> sides;
  rank_list absent;
  bool completed = false;
  for (collective_cursor& rank : ranks) {
    if (rank.at_end() && rank.knows_its_last) absent.push_back(rank.world_rank);
    if (rank.at_end() || rank.calls[rank.next]->number != number) continue;
    const call& made = *rank.calls[rank.next++];
    completed = completed || made.completed();
    auto same = std::find_if(sides.begin(), sides.end(),
                             [&](const side& each) { return collectives_match(*each.made, made); });
    if (same == sides.end()) same = sides.insert(same, {&made, {}});
    same->world_ranks.push_back(rank.world_rank);
  }
  std::stable_sort(sides.begin(), sides.end(), [](const side& a, const side& b) {
    return a.world_ranks.size() > b.world_ranks.size();
  });
  // A call that has completed waits for nobody: the other history may just be older.
  if (!absent.empty() && !completed) sides.push_back({nullptr, absent});
  return sides;
}

std::optional<difference> first_among_collectives(const communicator& comm) {
  std::vector<collective_cursor> ranks;
  for (const auto& [rank, read] : comm.ranks) {
    call_list calls;
    for (const call& each : read->calls) {
      if (each.is_collective()) calls.push_back(&each);
    }
    ranks.push_back({comm.world_rank(rank), calls, !calls.empty() || is_whole(*read)});
  }
  for (;;) {
    std::uint64_t number = UINT64_MAX;
    for (const collective_cursor& rank : ranks) {
      if (!rank.at_end()) number = std::min(number, rank.calls[rank.next]->number);
    }
    if (number == UINT64_MAX) return std::nullopt;
    std::vector<side> sides = compare_collective(ranks, number);
    if (sides.size() > 1) return difference{&comm, std::move(sides)};
  }
}

struct transfer_pair {
  call_list sends;
  call_list receives;
};

std::vector<side> compare_transfers(const transfer_pair& pair, int sender, int receiver) {
  for (std::size_t i = 0; i < std::max(pair.sends.size(), pair.receives.size()); ++i) {
    const call* const send = i < pair.sends.size() ? pair.sends[i] : nullptr;
    const call* const receive = i < pair.receives.size() ? pair.receives[i] : nullptr;
    const side sending{send, {sender}};
    const side receiving{receive, {receiver}};
    if (send == nullptr) {
      if (!receive->completed()) return {receiving, sending};
    } else if (receive == nullptr) {
      if (!send->completed() && !send->one_sided) return {sending, receiving};
    } else if (!send->one_sided && (send->count != receive->count || send->type != receive->type)) {
      return {sending, receiving};
    }
  }
  return {};
}

/// A transfer's number does not say which is its partner, so they can be paired only by counting
/// from the first. That takes the whole history of both ranks.
void add_among_transfers(const communicator& comm, std::vector<difference>& found) {
  std::set<int> whole;
  // By sender and receiver. Signals are paired apart from sends.
  std::map<std::tuple<int, int, bool>, transfer_pair> pairs;
  for (const auto& [rank, read] : comm.ranks) {
    if (!is_whole(*read)) continue;
    whole.insert(rank);
    for (const call& each : read->calls) {
      if (!each.is_transfer() || (each.one_sided && *each.state == "captured")) continue;
      if (each.outgoing) {
        pairs[{rank, each.peer, each.one_sided}].sends.push_back(&each);
      } else {
        pairs[{each.peer, rank, each.one_sided}].receives.push_back(&each);
      }
    }
  }
  for (const auto& [ends, pair] : pairs) {
    const auto [sender, receiver, one_sided] = ends;
    if (whole.count(sender) == 0 || whole.count(receiver) == 0) continue;
    std::vector<side> sides =
        compare_transfers(pair, comm.world_rank(sender), comm.world_rank(receiver));
    if (!sides.empty()) found.push_back({&comm, std::move(sides)});
  }
}

}  // namespace

std::vector<difference> find_differences(const world& of) {
  std::vector<difference> found;
  for (const communicator& comm : of.communicators) {
    if (auto first = first_among_collectives(comm)) found.push_back(std::move(*first));
    add_among_transfers(comm, found);
  }
  return found;
}

}  // namespace doctor::dumps
