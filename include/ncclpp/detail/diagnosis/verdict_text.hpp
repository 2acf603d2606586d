#pragma once

/// \file
/// Writes the verdicts on crashes, failures and mismatches; timeout_text.hpp has those on timeouts.
/// A verdict's message is one line, whose length does not grow with the job.

#include <ncclpp/detail/diagnosis/bucket_log.hpp>
#include <ncclpp/detail/diagnosis/sequence_check.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// How many ranks a message describes one by one.
inline constexpr std::size_t ranks_described = 4;

NCCLPP_COLD inline std::string capitalized(std::string words) {
  if (!words.empty() && words[0] >= 'a' && words[0] <= 'z') words[0] -= 'a' - 'A';
  return words;
}

/// Prepares another rank's message for quoting: printable, bounded, and ending in a full stop.
NCCLPP_COLD inline std::string quotable(const std::string& message, std::size_t limit) {
  const std::string safe = printable(message, limit);
  const std::string_view words = trimmed(safe);
  return text(words, words.empty() || words.back() == '.' ? "" : ".");
}

/// Gives "rank 2" or "ranks 0-3, 7" for an ascending list, starting at its element `first`.
NCCLPP_COLD inline std::string ranks_in_words(const std::vector<int>& list, std::size_t first = 0) {
  std::string out = list.size() - first == 1 ? "rank " : "ranks ";
  for (std::size_t runs = 0; first < list.size(); ++runs) {
    if (runs == 8) return text(out, " and ", list.size() - first, " more");
    std::size_t last = first;
    while (last + 1 < list.size() && list[last + 1] == list[last] + 1) ++last;
    out += text(runs == 0 ? "" : ", ", list[first]);
    if (last > first) out += text('-', list[last]);
    first = last + 1;
  }
  return out;
}

/// Gives "rank 0 (node7, pid 4711, GPU 0000:1c:00.0)", and in a child the world rank too.
NCCLPP_COLD inline std::string identify(const rank_table& ranks, int rank) {
  const rank_process* const process = ranks[rank].process;
  if (process == nullptr) return text("rank ", rank);
  return text("rank ", rank, " (",
              ranks.is_world ? "" : text("world rank ", ranks[rank].world_rank, ", "),
              process->label, ")");
}

/// Identifies the first few ranks of an ascending list, and gives only the numbers of the rest.
NCCLPP_COLD inline std::string identify(const rank_table& ranks, const std::vector<int>& list) {
  std::string out;
  for (std::size_t i = 0; i < list.size(); ++i) {
    if (i == ranks_described) return text(out, " and ", ranks_in_words(list, i));
    if (i > 0) out += i + 1 == list.size() ? " and " : ", ";
    out += identify(ranks, list[i]);
  }
  return out;
}

/// The *suspects* are the ranks at fault, ascending.
NCCLPP_COLD inline fault make_verdict(fault_kind kind, const std::string& message,
                                      const std::vector<int>& suspects) {
  return {kind, message, {}, suspects};
}

/// The processes of the `lost` ranks have ended without leaving the communicator.
NCCLPP_COLD inline fault crash_verdict(const rank_table& ranks, const std::vector<int>& lost) {
  std::string out = capitalized(identify(ranks, lost));
  out += lost.size() == 1 ? " is gone: its process" : " are gone: their processes";
  out += " crashed, got killed or exited without closing the communicator.";
  if (const auto& last = ranks[lost[0]].activity.last) {
    out += text(" The last call that rank ", lost[0], " reported was ", last->text, ".");
  }
  for (int rank = 0; rank < ranks.size(); ++rank) {
    if (!ranks[rank].active() || !ranks[rank].activity.waiting) continue;
    out += text(" Rank ", rank, " was in ", ranks[rank].activity.waiting->text, ".");
    break;
  }
  return make_verdict(fault_kind::peer_lost, out, lost);
}

/// The `silent` ranks have stopped answering while the communicator was being set up.
NCCLPP_COLD inline fault silence_verdict(const rank_table& ranks, const std::vector<int>& silent) {
  return make_verdict(fault_kind::peer_lost,
                      text(capitalized(identify(ranks, silent)), " stopped answering."), silent);
}

/// `rank` has failed, on its own or through another communicator. No exited rank is blamed while
/// the analyzer is `catching_up`, because it may yet learn that the rank had left properly.
NCCLPP_COLD inline fault failure_verdict(const rank_table& ranks, int rank, bool catching_up) {
  const fault& cause = *ranks[rank].reported.failure;
  // Ranks that exchange host values find a mismatch by themselves, and know who is at fault.
  if (cause.kind == fault_kind::mismatch) {
    return make_verdict(cause.kind, quotable(cause.message, 2048), cause.suspects);
  }
  const bool inherited = cause.kind == fault_kind::peer_lost;
  if (inherited && !catching_up && ranks.any(&rank_state::lost)) {
    return crash_verdict(ranks, ranks.where(&rank_state::lost));
  }
  std::string out = capitalized(identify(ranks, rank));
  const bool stopped = cause.kind == fault_kind::aborted && cause.code == left_on_purpose;
  out += inherited ? " failed along with another communicator: "
         : stopped ? " left on purpose: "
                   : " failed: ";
  out += quotable(cause.message, 2048);
  if (inherited) {
    fault verdict = make_verdict(fault_kind::peer_lost, out, {});
    verdict.world_suspects = cause.world_suspects;
    return verdict;
  }
  if (const auto& last = ranks[rank].activity.last) {
    out += text(" Its last call was ", last->text, ".");
  }
  return make_verdict(fault_kind::peer_lost, out, {rank});
}

/// NCCL reported the error `seen` on `rank`. Ranks that left the survey `unanswered` count as lost,
/// because a dying process can lose its NCCL connections well before its side channel closes.
/// `mismatch` is null, or a difference between the ranks that was not reason enough to fail.
NCCLPP_COLD inline fault transport_verdict(const rank_table& ranks, int rank, const fault& seen,
                                           const std::vector<int>& unanswered,
                                           const fault* mismatch) {
  std::string out =
      text("NCCL failed on ", identify(ranks, rank), ": ", quotable(seen.message, 2048));
  if (!unanswered.empty()) {
    out = text(capitalized(identify(ranks, unanswered)), unanswered.size() == 1 ? " is" : " are",
               " unresponsive: dying, frozen or cut off. ", out);
    return make_verdict(fault_kind::peer_lost, out, unanswered);
  }
  out += mismatch != nullptr ? text(" This may be why: ", mismatch->message)
                             : " Every rank is alive, so suspect the transport or the hardware.";
  return {fault_kind::transport, out, {}, {}, seen.code, seen.detail};
}

/// Gives "collective #12" or "transfer 3 from rank 0 to rank 1".
NCCLPP_COLD inline std::string position_in_words(sequence which, const sample& at) {
  if (which.is_pair()) {
    return text(which.carries == traffic::data ? "transfer " : "signal ", at.position,
                " from rank ", which.from, " to rank ", which.to);
  }
  if (at.call && at.call->number == 0 && at.number != 0) {
    return text("a graph's collective, after collective #", at.number);
  }
  return text("collective #", at.number != 0 ? at.number : at.position);
}

/// Says how the two largest sides differ, as in "the count and type of ". Empty if that is unknown.
NCCLPP_COLD inline std::string difference_in_words(const divergence& found) {
  if (!found.sides[0].at.call || !found.sides[1].at.call) return {};
  const call_summary& a = *found.sides[0].at.call;
  const call_summary& b = *found.sides[1].at.call;
  const bool pair = found.which.is_pair();
  if (a.kind == call_kind::setting || b.kind == call_kind::setting) {
    // Settings come in the order of their fields, so the other side lacks the earlier one.
    const bool first = a.kind == b.kind ? a.count < b.count : a.kind == call_kind::setting;
    return text(call_setting::unpack(first ? a.count : b.count).name(),
                " in the configuration of ");
  }
  if (!pair && a.kind != b.kind) return "the operation, or the order of calls, at ";
  if (a.tensors.empty() != b.tensors.empty()) return "the bucket of ";
  std::string out;
  const auto add = [&](const char* what) { out.append(out.empty() ? "the " : " and ") += what; };
  if (a.count != b.count && !is_uneven(a.kind)) add("count");
  if (a.type != b.type) add("type");
  if (!pair && a.reduction != b.reduction) add("reduction");
  if (!pair && a.peer != b.peer) add("root");
  // Nothing else goes into a collective's hash.
  if (!pair && out.empty()) add("offsets in an arena or window");
  if (!out.empty()) out += " of ";
  return out;
}

/// The two ends of a share of an uneven collective differ. Both are suspects.
NCCLPP_COLD inline fault share_verdict(const rank_table& ranks, const divergence& found) {
  const std::vector<int>& first = found.sides[0].ranks;
  std::string out = "Ranks disagree on ";
  if (found.sides[1].ranks.empty()) {
    out += "a share of an all_to_all_v, gather_v or scatter_v.";
    if (!first.empty()) out += text(" The shares of ", identify(ranks, first), " cannot be read.");
    return make_verdict(fault_kind::mismatch, out, first.size() == 1 ? first : std::vector<int>{});
  }
  const std::vector<int> pair{first[0], found.sides[1].ranks[0]};
  if (!found.exact) {
    out += text("a share of an all_to_all_v, gather_v or scatter_v between ", identify(ranks, pair),
                ". The calls themselves are no longer on record.");
    return make_verdict(fault_kind::mismatch, out, pair);
  }
  const sample& a = found.sides[0].at;
  const sample& b = found.sides[1].at;
  const bool one_is_empty = a.position == 0 || b.position == 0;
  const std::string difference = one_is_empty ? "the count of " : difference_in_words(found);
  out += difference.empty() && a.call && b.call ? "the order of their sends and receives, and "
                                                : difference;
  out += text("the share from rank ", found.which.from, " to rank ", found.which.to,
              " in collective #", (std::max)(a.number, b.number), ".");
  for (const divergence::side& side : found.sides) {
    out += text(" ", capitalized(identify(ranks, side.ranks)),
                side.at.call            ? text(" called ", side.at.call->text, ".")
                : side.at.position == 0 ? " gave it a count of 0."
                                        : " made a call that is no longer on record.");
  }
  return make_verdict(fault_kind::mismatch, out, pair);
}

/// The ranks made different calls. The suspects are all but the largest side, or all in a tie.
NCCLPP_COLD inline fault mismatch_verdict(const rank_table& ranks, const divergence& found) {
  if (found.of_shares) return share_verdict(ranks, found);
  const lean_vector<divergence::side>& sides = found.sides;
  const sample& at = sides[0].at;
  std::string out = "Ranks disagree on ";
  tensor_difference tensor;
  for (const divergence::side& side : sides) {
    const tensor_difference next = tensor_difference::of(at, side.at);
    if (next.start != 0 && (tensor.start == 0 || next.start < tensor.start)) tensor = next;
  }
  if (found.exact && tensor.start != 0) {
    out += text("tensor ", tensor.index, ", counting from 0, of the bucket of ",
                position_in_words(found.which, at), ".");
  } else if (found.exact) {
    out += text(difference_in_words(found), position_in_words(found.which, at), ".");
  } else if (found.which.is_pair()) {
    out += text("one of transfers ", found.last_agreed.position + 1, " to ", at.position,
                " from rank ", found.which.from, " to rank ", found.which.to, ".");
  } else {
    out += text("one of collectives #", (std::min)(found.last_agreed.number + 1, at.number),
                " to #", at.number, ".");
  }

  const bool tie = sides[0].ranks.size() == sides[1].ranks.size();
  const auto describe = [&](std::size_t i) {
    const std::vector<int>& who = sides[i].ranks;
    out += text(" ", capitalized(i > 0 || tie ? identify(ranks, who) : ranks_in_words(who)));
    if (!found.exact) {
      out += i == 0 ? " made other calls." : " went one way.";
    } else if (sides[i].at.call) {
      out += text(" called ", sides[i].at.call->text, tensor.in_words(*sides[i].at.call), ".");
    } else {
      out += " made a call that is no longer on record.";
    }
  };
  for (std::size_t i = 1; i < sides.size() && i <= ranks_described; ++i) describe(i);
  describe(0);
  if (sides.size() > ranks_described + 1) out += text(" There are ", sides.size(), " versions.");
  if (!found.exact) out += " The calls themselves are no longer on record.";

  index_map sorted;
  for (std::size_t i = tie ? 0 : 1; i < sides.size(); ++i) {
    for (const int rank : sides[i].ranks) ++sorted[static_cast<std::uint64_t>(rank)];
  }
  return make_verdict(fault_kind::mismatch, out, ranks_in(sorted));
}

/// Some ranks left without making a call that others made. That is a lost peer if one of the
/// callers is still running, and a mismatch if they have all left too.
NCCLPP_COLD inline fault departure_verdict(const rank_table& ranks, const divergence& found) {
  const divergence::side& callers = found.sides[0];
  std::string out =
      text(capitalized(identify(ranks, found.closed)), " left the communicator without ",
           found.which.is_pair() ? "matching " : "calling ",
           callers.at.call ? callers.at.call->text : position_in_words(found.which, callers.at),
           ", which ", ranks_in_words(callers.ranks), " called.");
  if (const auto& last = ranks[found.closed[0]].activity.last) {
    out += text(" The last call of rank ", found.closed[0], " was ", last->text, ".");
  }
  bool all_left = true;
  for (const int rank : callers.ranks) all_left = all_left && ranks[rank].reported.left;
  return make_verdict(all_left ? fault_kind::mismatch : fault_kind::peer_lost, out, found.closed);
}

}  // namespace detail
NCCLPP_END_NAMESPACE
