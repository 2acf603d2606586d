#pragma once

/// \file
/// The words of a verdict. Each is one line, of a length that does not grow with the job.

#include <ncclpp/detail/diagnosis/sequence_check.hpp>

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// How many ranks a report describes one by one.
inline constexpr std::size_t ranks_described = 4;

/// At most `limit` bytes of `raw`, with nothing that a terminal or a log would act on.
inline std::string printable(std::string_view raw, std::size_t limit) {
  std::string out{raw.substr(0, limit)};
  for (std::size_t i = 0; i < out.size(); ++i) {
    const auto byte = static_cast<unsigned char>(out[i]);
    const auto next = static_cast<unsigned char>(out[i + 1]);
    if (byte < 0x20 || byte == 0x7f) out[i] = ' ';
    if (byte == 0xc2 && next >= 0x80 && next < 0xa0) out[i] = out[i + 1] = ' ';  // C1 controls
  }
  if (raw.size() > limit) out.replace(limit - 3, 3, "...");
  return out;
}

inline std::string capitalized(std::string words) {
  if (!words.empty() && words[0] >= 'a' && words[0] <= 'z') words[0] -= 'a' - 'A';
  return words;
}

/// `words`, ending in one full stop.
inline std::string as_sentence(std::string_view words) {
  words = trimmed(words);
  return text(words, words.empty() || words.back() == '.' ? "" : ".");
}

/// "rank 2", "ranks 0-3, 7", from an ascending list.
inline std::string ranks_in_words(const std::vector<int>& ranks) {
  std::string out = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0, runs = 0; first < ranks.size(); ++runs) {
    if (runs == 8) return text(out, " and ", ranks.size() - first, " more");
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    out += text(runs == 0 ? "" : ", ", ranks[first]);
    if (last > first) out += text('-', ranks[last]);
    first = last + 1;
  }
  return out;
}

/// "rank 0 (node7, pid 4711, GPU 0000:1c:00.0)"
inline std::string introduce(const seating& seats, int rank) {
  const whereabouts* const who = seats[rank].who;
  return who == nullptr ? text("rank ", rank) : text("rank ", rank, " (", who->label, ")");
}

/// Introduces the first few ranks, and lists the rest.
inline std::string introduce(const seating& seats, const std::vector<int>& ranks) {
  const std::size_t named = (std::min)(ranks.size(), ranks_described);
  std::string out;
  for (std::size_t i = 0; i < named; ++i) {
    out += text(i == 0 ? "" : i + 1 == ranks.size() ? " and " : ", ", introduce(seats, ranks[i]));
  }
  if (named == ranks.size()) return out;
  return text(out, " and ", ranks_in_words({ranks.begin() + ranks_described, ranks.end()}));
}

inline fault verdict_on(fault_kind kind, std::string message, std::vector<int> suspects) {
  std::sort(suspects.begin(), suspects.end());
  return {kind, std::move(message), {}, std::move(suspects)};
}

/// `ranks` have died without leaving.
inline fault crash_verdict(const seating& seats, const std::vector<int>& ranks) {
  const bool one = ranks.size() == 1;
  std::string out = text(capitalized(introduce(seats, ranks)), one ? " is" : " are",
                         " gone: ", one ? "its process" : "their processes",
                         " crashed, got killed or exited without closing the communicator.");
  if (const auto& last = seats[ranks.front()].doing.last) {
    out += text(" The last call that rank ", ranks.front(), " reported was ", last->text, ".");
  }
  const std::vector<int> waiting =
      seats.where([](const seat& s) { return s.takes_part() && s.doing.waiting; });
  if (!waiting.empty()) {
    out += text(" Rank ", waiting.front(), " was in ", seats[waiting.front()].doing.waiting->text,
                ".");
  }
  return verdict_on(fault_kind::peer_lost, std::move(out), ranks);
}

/// `rank` has failed on its own, or as the victim of a loss elsewhere. While `settling`, a rank
/// that is gone may yet turn out to have left in good order.
inline fault failure_verdict(const seating& seats, int rank, bool settling) {
  const fault& cause = *seats[rank].state.failure;
  const std::string who = capitalized(introduce(seats, rank));
  const std::string why = as_sentence(printable(cause.message, 2048));
  if (cause.kind == fault_kind::peer_lost) {
    const std::vector<int> lost = seats.where(&seat::lost);
    if (!lost.empty() && !settling) return crash_verdict(seats, lost);
    return verdict_on(fault_kind::peer_lost,
                      text(who, " failed along with another communicator: ", why), {});
  }
  std::string out = text(who, " failed: ", why);
  if (const auto& last = seats[rank].doing.last)
    out += text(" Its last call was ", last->text, ".");
  return verdict_on(fault_kind::peer_lost, std::move(out), {rank});
}

/// NCCL reported an error on `rank`. A process that is dying answers nobody, and its connections
/// can close well before its last descriptor does, so `unanswered` ranks count as lost.
inline fault transport_verdict(const seating& seats, int rank, const fault& seen,
                               const std::vector<int>& unanswered, const fault* difference) {
  const std::string report = text("NCCL failed on ", introduce(seats, rank), ": ",
                                  as_sentence(printable(seen.message, 2048)));
  if (!unanswered.empty()) {
    return verdict_on(
        fault_kind::peer_lost,
        text(capitalized(introduce(seats, unanswered)), unanswered.size() == 1 ? " is" : " are",
             " unresponsive: dying, frozen or cut off. ", report),
        unanswered);
  }
  const std::string reason =
      difference != nullptr ? text(" This may be why: ", difference->message)
                            : " Every rank is alive, so suspect the transport or the hardware.";
  return {fault_kind::transport, report + reason, {}, {}, seen.code, seen.detail};
}

/// "collective #12", "transfer 3 from rank 0 to rank 1"
inline std::string place_in_words(lane which, const sample& at) {
  if (which.is_pair()) {
    return text("transfer ", at.position, " from rank ", which.from, " to rank ", which.to);
  }
  return text("collective #", at.number != 0 ? at.number : at.position);
}

/// "the count and type of "
inline std::string difference_in_words(const finding& found) {
  const auto& a = found.sides[0].at.call;
  const auto& b = found.sides[1].at.call;
  if (!a || !b) return {};
  const bool pair = found.which.is_pair();
  if (!pair && a->kind != b->kind) return "the operation, or the order of calls, at ";
  std::string out;
  const auto add = [&](bool differs, const char* what) {
    if (differs) out += text(out.empty() ? "the " : " and ", what);
  };
  add(a->count != b->count && !is_uneven(a->kind), "count");
  add(a->type != b->type, "type");
  add(!pair && a->reduction != b->reduction, "reduction");
  add(!pair && a->peer != b->peer, "root");
  return out.empty() ? out : out + " of ";
}

/// The ranks made different calls. The suspects are all but the largest side, or in a tie all.
inline fault mismatch_verdict(const seating& seats, const finding& found) {
  const std::vector<finding::side>& sides = found.sides;
  const bool tie = sides[0].ranks.size() == sides[1].ranks.size();
  std::string out = "Ranks disagree on ";
  if (!found.after) {
    out += text(difference_in_words(found), place_in_words(found.which, sides[0].at), ".");
  } else if (found.which.is_pair()) {
    out += text("one of transfers ", found.after->position + 1, " to ", sides[0].at.position,
                " from rank ", found.which.from, " to rank ", found.which.to, ".");
  } else {
    out += text("one of collectives #", (std::min)(found.after->number + 1, sides[0].at.number),
                " to #", sides[0].at.number, ".");
  }

  const auto describe = [&](const finding::side& side, const std::string& who) {
    out += text(" ", capitalized(who));
    if (found.after) {
      out += &side == &sides[0] ? " made other calls." : " went one way.";
    } else if (side.at.call) {
      out += text(" called ", side.at.call->text, ".");
    } else {
      out += " made a call that is no longer on record.";
    }
  };
  std::vector<int> suspects = tie ? sides[0].ranks : std::vector<int>{};
  for (std::size_t i = 1; i < sides.size(); ++i) {
    suspects.insert(suspects.end(), sides[i].ranks.begin(), sides[i].ranks.end());
    if (i <= ranks_described) describe(sides[i], introduce(seats, sides[i].ranks));
  }
  describe(sides[0], tie ? introduce(seats, sides[0].ranks) : ranks_in_words(sides[0].ranks));
  if (sides.size() > ranks_described + 1) out += text(" There are ", sides.size(), " versions.");
  if (found.after) out += " The calls themselves are no longer on record.";
  return verdict_on(fault_kind::mismatch, std::move(out), std::move(suspects));
}

/// Some ranks left without making a call that others made. That is a loss if one of those still
/// runs, and a mismatch if they all got by without it.
inline fault departure_verdict(const seating& seats, const finding& found) {
  const finding::side& callers = found.sides.front();
  const bool needed = std::any_of(callers.ranks.begin(), callers.ranks.end(),
                                  [&](int rank) { return !seats[rank].state.left; });
  const int first = found.closed.front();
  std::string out =
      text(capitalized(introduce(seats, found.closed)), " left the communicator without ",
           found.which.is_pair() ? "matching " : "calling ",
           callers.at.call ? callers.at.call->text : place_in_words(found.which, callers.at),
           ", which ", ranks_in_words(callers.ranks), " called.");
  if (const auto& last = seats[first].doing.last) {
    out += text(" The last call of rank ", first, " was ", last->text, ".");
  }
  return verdict_on(needed ? fault_kind::peer_lost : fault_kind::mismatch, std::move(out),
                    found.closed);
}

inline fault verdict_on(const seating& seats, const finding& found) {
  return found.sides.size() > 1 ? mismatch_verdict(seats, found) : departure_verdict(seats, found);
}

}  // namespace detail
NCCLPP_END_NAMESPACE
