#include <nlohmann/json.hpp>

#include "report.hpp"

namespace doctor::dumps {
namespace {

using json = nlohmann::ordered_json;

/// Only ASCII comes out, so no control character from a file reaches a terminal.
std::string one_line(const json& value) {
  return value.dump(-1, ' ', true, json::error_handler_t::replace);
}

json or_null(const std::string& text) { return text.empty() ? json() : json(text); }
json or_null(word text) { return text == nullptr ? json() : json(*text); }
json or_null(std::int64_t number, std::int64_t unknown) {
  return number == unknown ? json() : json(number);
}

template <class Range, class Convert>
json array_of(const Range& range, const Convert& convert) {
  json all = json::array();
  for (const auto& each : range) all.push_back(convert(each));
  return all;
}

json array_of(const rank_list& ranks) {
  return array_of(ranks, [](int rank) { return or_null(rank, -1); });
}

json json_of(const call& made) {
  return {{"number", made.number},
          {"operation", or_null(made.operation)},
          {"count", made.count},
          {"type", or_null(made.type)},
          {"reduction", or_null(made.reduction)},
          {"peer", or_null(made.peer, -1)},
          {"file", made.file != nullptr ? *made.file : ""},
          {"line", made.line},
          {"time_us", made.time_us},
          {"state", or_null(made.state)},
          {"gpu_time_ns", or_null(made.gpu_ns, 0)}};
}

json json_of(const difference& found) {
  const auto side_json = [](const side& each) -> json {
    return {{"world_ranks", array_of(each.world_ranks)},
            {"call", each.made != nullptr ? json_of(*each.made) : json()}};
  };
  return {{"communicator", or_null(found.comm->name)},
          {"id", or_null(found.comm->id)},
          {"sides", array_of(found.sides, side_json)}};
}

json json_of(const communicator& comm) {
  std::size_t calls = 0;
  rank_list failed;
  for (const auto& [rank, read] : comm.ranks) {
    calls += read->calls.size();
    if (!read->failure.empty()) failed.push_back(comm.world_rank(rank));
  }
  return {{"name", or_null(comm.name)},
          {"id", or_null(comm.id)},
          {"members", array_of(comm.members)},
          {"failed_on", array_of(failed)},
          {"calls", calls}};
}

json json_of(const verdict& held) {
  return {{"failure", held.first->failure},
          {"world_suspects", array_of(held.first->world_suspects)},
          {"held_by", array_of(held.held_by)}};
}

json json_of(const waiting_rank& rank) {
  return {
      {"world_rank", rank.world_rank}, {"waited_us", rank.waited_us}, {"late_us", rank.late_us}};
}

json json_of(const skipped_file& file) { return {{"file", file.name}, {"reason", file.reason}}; }

json json_of(const diagnosis& found) {
  const auto convert = [](const auto& each) { return json_of(each); };
  const auto process = [](const auto& rank) -> json {
    const history& read = *rank.second.front();
    return {
        {"world_rank", rank.first}, {"host", or_null(read.host)}, {"pid", or_null(read.pid, 0)}};
  };
  const world& of = *found.of;
  const waiting_times& waiting = found.waiting;
  const json culprits_by = found.by_verdict ? "verdict" : "calls";
  const json waiting_by = waiting.by_collective ? "collectives" : "totals";
  return {
      {"id", or_null(of.id)},
      {"size", of.size},
      {"culprits", array_of(found.culprits)},
      {"culprits_by", found.culprits.empty() ? json() : culprits_by},
      {"verdicts", array_of(found.verdicts, convert)},
      {"differences", array_of(found.differences, convert)},
      {"missing_ranks", array_of(of.missing_ranks())},
      {"slowest_rank", or_null(waiting.slowest_stands_out ? waiting.ranks[0].world_rank : -1, -1)},
      {"waiting", array_of(waiting.ranks, convert)},
      {"waiting_by", waiting.ranks.empty() ? json() : waiting_by},
      {"ranks", array_of(of.ranks, process)},
      {"communicators", array_of(of.communicators, convert)},
      {"files", of.files},
      {"note", or_null(of.note)}};
}

}  // namespace

std::string to_json(const call& made) { return one_line(json_of(made)); }

std::string to_json(const evidence& found, const std::vector<diagnosis>& worlds) {
  const auto convert = [](const auto& each) { return json_of(each); };
  const json report = {{"format", "ncclpp-dump-report"},
                       {"version", 1},
                       {"worlds", array_of(worlds, convert)},
                       {"skipped", array_of(found.skipped, convert)}};
  return one_line(report) + '\n';
}

}  // namespace doctor::dumps
