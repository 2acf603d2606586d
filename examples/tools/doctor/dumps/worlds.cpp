#include "worlds.hpp"

#include <algorithm>
#include <numeric>
#include <tuple>

namespace doctor::dumps {
namespace {

struct filed_history {
  const document* file;
  const history* read;
};
using history_group = std::vector<filed_history>;

/// Orders two histories of one rank, whose times come from the same clock.
auto recency(const history& read) {
  std::uint64_t collective = 0;
  for (const call& each : read.calls) collective = each.is_collective() ? each.number : collective;
  return std::tuple{!read.failure.empty(), collective, read.waited_us,
                    read.calls.empty() ? 0 : read.calls.back().time_us};
}

/// Whether they are one history in two files, such as its JSON and its trace. Each copy converts
/// its times anew, so those differ a little.
bool is_copy(const history& a, const history& b) {
  const auto same = [](const call& x, const call& y) {
    return x.number == y.number && x.operation == y.operation && x.count == y.count &&
           x.line == y.line && std::abs(x.time_us - y.time_us) < 100'000;
  };
  return a.device == b.device && a.failure == b.failure && a.pid == b.pid &&
         std::equal(a.calls.begin(), a.calls.end(), b.calls.begin(), b.calls.end(), same);
}

void add_rank(communicator& comm, const history& read, bool has_id) {
  if (read.size > comm.size) {
    comm.size = read.size;
    comm.members.resize(static_cast<std::size_t>(read.size), -1);
  }
  if (comm.ranks.empty()) {
    comm.id = read.id;
    comm.name = read.name;
    if (read.id == read.world || !has_id) std::iota(comm.members.begin(), comm.members.end(), 0);
  }
  if (has_id) {
    std::copy(read.members.begin(), read.members.end(), comm.members.begin());
    comm.members[static_cast<std::size_t>(read.rank)] = read.world_rank;
  }
  const history*& kept = comm.ranks[read.rank];
  if (kept == nullptr || recency(*kept) < recency(read)) kept = &read;
}

/// A dump says which failure came first. Otherwise it is taken to be one that blames others, since
/// a rank blames itself for each communicator that it gives up after a failure.
void add_accounts(world& made, const history_group& group) {
  for (const auto& [file, read] : group) {
    const std::optional<account>& first = file->first_failure;
    if (made.id.empty() || !first || first->world != made.id || first->failure.empty()) continue;
    made.accounts.emplace(first->world_rank, *first);
  }
  for (const bool blames_itself : {false, true}) {
    for (const auto& [rank, histories] : made.ranks) {
      for (const history* read : histories) {
        if (read->failure.empty() || blames_itself != (read->world_suspects == rank_list{rank})) {
          continue;
        }
        account own = static_cast<const account&>(*read);
        if (own.world_rank != rank) own.world_suspects.clear();  // They are of another world.
        made.accounts.emplace(rank, std::move(own));
      }
    }
  }
}

world make_world(const history_group& group, std::string note = {}) {
  world made;
  made.note = std::move(note);
  const bool has_id = !group.front().read->id.empty();
  if (has_id) made.id = group.front().read->world;
  std::map<std::string, std::size_t> places;
  for (const auto& [file, read] : group) {
    made.files.insert(file->name);
    const auto [place, is_new] = places.emplace(read->id, made.communicators.size());
    if (is_new) made.communicators.emplace_back();
    add_rank(made.communicators[place->second], *read, has_id);
  }
  for (const communicator& comm : made.communicators) {
    made.size =
        std::max(made.size, 1 + *std::max_element(comm.members.begin(), comm.members.end()));
    for (const auto& [rank, read] : comm.ranks) made.ranks[comm.world_rank(rank)].push_back(read);
  }
  add_accounts(made, group);
  return made;
}

/// Histories without an id are joined only if nothing shows that they are of several communicators.
void add_unidentified(const history_group& group, std::vector<world>& worlds) {
  std::map<int, const history*> first_of_rank;
  bool repeats = false;
  for (const filed_history& each : group) {
    const history* const first = first_of_rank.emplace(each.read->rank, each.read).first->second;
    repeats = repeats || !is_copy(*first, *each.read);
  }
  if (!repeats) {
    worlds.push_back(make_world(group, first_of_rank.size() == 1
                                           ? ""
                                           : "These files have no id, so only their size and name "
                                             "say that they are of one communicator."));
    return;
  }
  for (const filed_history& each : group) {
    worlds.push_back(
        make_world({each},
                   "This file is joined with no other: it has no id, and a rank occurs "
                   "twice among those of its size. Give each communicator's files a "
                   "folder of their own."));
  }
}

std::int64_t latest_call(const world& of) {
  std::int64_t latest = 0;
  for (const auto& [rank, histories] : of.ranks) {
    for (const history* read : histories) {
      if (!read->calls.empty()) latest = std::max(latest, read->calls.back().time_us);
    }
  }
  return latest;
}

}  // namespace

rank_list world::missing_ranks() const {
  rank_list missing;
  for (int rank = 0; rank < size; ++rank) {
    if (ranks.count(rank) == 0) missing.push_back(rank);
  }
  return missing;
}

std::vector<world> join_worlds(const evidence& found) {
  std::map<std::string, history_group> identified;
  std::map<std::string, history_group> unidentified;
  for (const document& file : found.documents) {
    for (const history& read : file.histories) {
      history_group& group = read.id.empty()
                                 ? unidentified[std::to_string(read.size) + ' ' + read.name]
                                 : identified[read.world];
      group.push_back({&file, &read});
    }
  }
  std::vector<world> worlds;
  for (const auto& [id, group] : identified) worlds.push_back(make_world(group));
  for (const auto& [shape, group] : unidentified) add_unidentified(group, worlds);

  std::multimap<std::int64_t, world*> by_age;
  for (world& each : worlds) by_age.emplace(latest_call(each), &each);
  std::vector<world> sorted;
  for (const auto& [time, each] : by_age) sorted.push_back(std::move(*each));
  return sorted;
}

}  // namespace doctor::dumps
