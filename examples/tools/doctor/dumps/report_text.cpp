#include <ncclpp/detail/base/json_string.hpp>

#include <fmt/format.h>

#include <algorithm>

#include "report.hpp"

namespace doctor::dumps {
namespace {

/// How many entries of a list are shown. The JSON has them all.
constexpr std::size_t most_shown = 8;

/// Text from a file, which the parser has found to be UTF-8, made safe for a terminal.
std::string shown(std::string_view raw) { return ncclpp::detail::printable(raw, raw.size()); }

/// A file's name may be any bytes.
std::string in_quotes(std::string_view raw) { return ncclpp::detail::json_string(raw); }

std::string counted(std::size_t count, std::string_view thing) {
  return fmt::format("{} {}{}", count, thing, count == 1 ? "" : "s");
}

/// "rank 3", or "ranks 0-2, 5".
std::string ranks_in_words(rank_list ranks) {
  std::sort(ranks.begin(), ranks.end());
  std::string out = ranks.size() == 1 ? "rank " : "ranks ";
  std::size_t first = 0;
  for (std::size_t runs = 0; first < ranks.size() && runs < 2 * most_shown; ++runs) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    out += fmt::format("{}{}", first == 0 ? "" : ", ", ranks[first]);
    if (last != first) out += fmt::format("-{}", ranks[last]);
    first = last + 1;
  }
  return first == ranks.size() ? out : fmt::format("{} and {} more", out, ranks.size() - first);
}

/// The same, and for a single rank its process.
std::string processes_in_words(const world& of, const rank_list& ranks) {
  const auto own = of.ranks.find(ranks.front());
  if (ranks.size() != 1 || own == of.ranks.end() || own->second.front()->pid == 0) {
    return ranks_in_words(ranks);
  }
  const history& read = *own->second.front();
  return fmt::format("{} ({}, pid {})", ranks_in_words(ranks), shown(read.host), read.pid);
}

/// As ncclpp::to_string puts a call_record.
std::string call_in_words(const call& made) {
  std::string out = fmt::format("{} #{}", *made.operation, made.number);
  const char* const role = !made.is_transfer() ? "root" : made.outgoing ? "to rank" : "from rank";
  if (made.type != nullptr) {
    out += fmt::format(" ({} x {}", made.count, *made.type);
    if (made.reduction != nullptr) out += ", " + *made.reduction;
    out += made.peer < 0 ? ")" : fmt::format(", {} {})", role, made.peer);
  } else if (made.is_transfer() && made.peer >= 0) {
    out += fmt::format(" ({} {})", role, made.peer);
  }
  if (made.file != nullptr && made.line != 0) {
    out += fmt::format(" at {}:{}", made.file->substr(made.file->rfind('/') + 1), made.line);
  }
  return shown(out);
}

std::string row(std::string_view label, std::string_view text) {
  return fmt::format("{:<9}{}\n", label, text);
}

std::string failure_rows(const diagnosis& found) {
  if (found.verdicts.empty()) return row("Failure", "none");
  std::string out = row("Failure", shown(found.verdicts.front().first->failure));
  for (std::size_t i = 1; i < std::min(found.verdicts.size(), most_shown); ++i) {
    const verdict& other = found.verdicts[i];
    out += row(
        "", fmt::format("- on {}: {}", ranks_in_words(other.held_by), shown(other.first->failure)));
  }
  return out;
}

std::string culprit_in_words(const diagnosis& found) {
  if (found.culprits.empty()) return found.verdicts.empty() ? "none" : "unknown";
  const std::string who = processes_in_words(*found.of, found.culprits);
  if (!found.by_verdict) return who + ", judging by the calls";
  return fmt::format("{}, by the verdict on {}", who, ranks_in_words(found.verdicts[0].held_by));
}

std::string difference_rows(const diagnosis& found) {
  if (found.differences.empty()) return row("Calls", "no difference among those that were kept");
  const difference& first = found.differences.front();
  std::string heading = "first differ";
  if (!first.comm->name.empty()) heading += " in " + in_quotes(first.comm->name);
  if (const std::size_t more = found.differences.size() - 1; more != 0) {
    heading += fmt::format(" (and at {}, which --json lists)", counted(more, "other place"));
  }
  std::string out = row("Calls", heading);
  for (std::size_t i = 0; i < std::min(first.sides.size(), most_shown); ++i) {
    const side& each = first.sides[i];
    out += row("", fmt::format("- {}: {}", ranks_in_words(each.world_ranks),
                               each.made != nullptr ? call_in_words(*each.made) : "not made"));
  }
  return out;
}

std::string slowest_in_words(const diagnosis& found) {
  const waiting_times& waiting = found.waiting;
  if (waiting.ranks.empty()) return "unknown: fewer than two ranks say how long they have waited";
  if (!waiting.slowest_stands_out) return "no rank stands out";
  const waiting_rank& slowest = waiting.ranks.front();
  return ncclpp::detail::text(processes_in_words(*found.of, {slowest.world_rank}),
                              ", which has waited ",
                              std::chrono::milliseconds{slowest.late_us / 1000}, " less than rank ",
                              waiting.ranks.back().world_rank,
                              waiting.by_collective ? " in the timed collectives" : " in all");
}

std::string world_rows(const diagnosis& found) {
  const world& of = *found.of;
  const rank_list missing = of.missing_ranks();
  const std::string files =
      of.files.size() == 1 ? in_quotes(*of.files.begin()) : counted(of.files.size(), "file");
  std::string out = row(
      "World", fmt::format("{}: {} and {}, from {}", of.id.empty() ? "without an id" : shown(of.id),
                           counted(static_cast<std::size_t>(of.size), "rank"),
                           counted(of.communicators.size(), "communicator"), files));
  if (!of.note.empty()) out += row("Note", of.note);
  return out + failure_rows(found) + row("Culprit", culprit_in_words(found)) +
         difference_rows(found) +
         row("Missing", missing.empty() ? "none" : "no file from " + ranks_in_words(missing)) +
         row("Slowest", slowest_in_words(found));
}

}  // namespace

std::string to_text(const evidence& found, const std::vector<diagnosis>& worlds) {
  std::string out;
  for (const diagnosis& each : worlds) out += (out.empty() ? "" : "\n") + world_rows(each);
  if (worlds.empty()) out = "The folder has no dump or history that can be read.\n";
  if (!found.skipped.empty()) out += '\n';
  for (const skipped_file& each : found.skipped) {
    out += row("Skipped", fmt::format("{}: {}", in_quotes(each.name), each.reason));
  }
  return out;
}

}  // namespace doctor::dumps
