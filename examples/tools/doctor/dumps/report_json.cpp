#include <ncclpp/detail/base/json_string.hpp>

#include <fmt/format.h>

#include "report.hpp"

namespace doctor::dumps {
namespace {

using ncclpp::detail::json_string;

std::string or_null(const std::string& text) { return text.empty() ? "null" : json_string(text); }
std::string or_null(word text) { return text == nullptr ? "null" : json_string(*text); }
std::string or_null(std::int64_t number, std::int64_t unknown) {
  return number == unknown ? "null" : std::to_string(number);
}

template <class Range, class Convert>
std::string array_of(const Range& range, const Convert& convert) {
  std::string out = "[";
  for (const auto& each : range) out.append(out.size() > 1 ? "," : "").append(convert(each));
  return out + ']';
}

std::string array_of(const rank_list& ranks) {
  return array_of(ranks, [](int rank) { return or_null(rank, -1); });
}

std::string json_of(const difference& found) {
  const auto side_json = [](const side& each) {
    return fmt::format(R"({{"world_ranks":{},"call":{}}})", array_of(each.world_ranks),
                       each.made != nullptr ? '{' + json_fields(*each.made) + '}' : "null");
  };
  return fmt::format(R"({{"communicator":{},"id":{},"sides":{}}})", or_null(found.comm->name),
                     or_null(found.comm->id), array_of(found.sides, side_json));
}

std::string json_of(const communicator& comm) {
  std::size_t calls = 0;
  rank_list failed;
  for (const auto& [rank, read] : comm.ranks) {
    calls += read->calls.size();
    if (!read->failure.empty()) failed.push_back(comm.world_rank(rank));
  }
  return fmt::format(R"({{"name":{},"id":{},"members":{},"failed_on":{},"calls":{}}})",
                     or_null(comm.name), or_null(comm.id), array_of(comm.members), array_of(failed),
                     calls);
}

std::string json_of(const verdict& held) {
  return fmt::format(R"({{"failure":{},"world_suspects":{},"held_by":{}}})",
                     json_string(held.first->failure), array_of(held.first->world_suspects),
                     array_of(held.held_by));
}

std::string json_of(const waiting_rank& rank) {
  return fmt::format(R"({{"world_rank":{},"waited_us":{},"late_us":{}}})", rank.world_rank,
                     rank.waited_us, rank.late_us);
}

std::string json_of(const skipped_file& file) {
  return fmt::format(R"({{"file":{},"reason":{}}})", json_string(file.name),
                     json_string(file.reason));
}

std::string json_of(const diagnosis& found) {
  const auto convert = [](const auto& each) { return json_of(each); };
  const auto process = [](const auto& rank) {
    const history& read = *rank.second.front();
    return fmt::format(R"({{"world_rank":{},"host":{},"pid":{}}})", rank.first, or_null(read.host),
                       or_null(read.pid, 0));
  };
  const world& of = *found.of;
  const waiting_times& waiting = found.waiting;
  std::string out = '{' + fmt::format(R"("id":{},"size":{})", or_null(of.id), of.size);
  const auto add = [&](const char* key, const std::string& value) {
    out += fmt::format(R"(,"{}":{})", key, value);
  };
  const auto basis = [](bool known, const char* name) {
    return known ? json_string(name) : "null";
  };
  add("culprits", array_of(found.culprits));
  add("culprits_by", basis(!found.culprits.empty(), found.by_verdict ? "verdict" : "calls"));
  add("verdicts", array_of(found.verdicts, convert));
  add("differences", array_of(found.differences, convert));
  add("missing_ranks", array_of(of.missing_ranks()));
  add("slowest_rank", or_null(waiting.slowest_stands_out ? waiting.ranks[0].world_rank : -1, -1));
  add("waiting", array_of(waiting.ranks, convert));
  add("waiting_by",
      basis(!waiting.ranks.empty(), waiting.by_collective ? "collectives" : "totals"));
  add("ranks", array_of(of.ranks, process));
  add("communicators", array_of(of.communicators, convert));
  add("files", array_of(of.files, json_string));
  add("note", or_null(of.note));
  return out + '}';
}

}  // namespace

std::string json_fields(const call& made) {
  return fmt::format(
      R"("number":{},"operation":{},"count":{},"type":{},"reduction":{},"peer":{},"file":{},)"
      R"("line":{},"time_us":{},"state":{},"gpu_time_ns":{})",
      made.number, or_null(made.operation), made.count, or_null(made.type), or_null(made.reduction),
      or_null(made.peer, -1), json_string(made.file != nullptr ? *made.file : ""), made.line,
      made.time_us, or_null(made.state), or_null(made.gpu_ns, 0));
}

std::string to_json(const evidence& found, const std::vector<diagnosis>& worlds) {
  const auto convert = [](const auto& each) { return json_of(each); };
  return fmt::format(R"({{"format":"ncclpp-dump-report","version":1,"worlds":{},"skipped":{}}})"
                     "\n",
                     array_of(worlds, convert), array_of(found.skipped, convert));
}

}  // namespace doctor::dumps
