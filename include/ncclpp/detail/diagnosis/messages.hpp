#pragma once

/// \file
/// The messages between a rank and the `failure_analyzer` of its communicator. A rank reports its
/// present state and never events, so a new analyzer can rebuild its view by asking the ranks.

#include <ncclpp/detail/runtime/peer_channel.hpp>
#include <ncclpp/detail/runtime/world_member.hpp>

#include <algorithm>
#include <limits>
#include <map>
#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// An ordered map from a number to an index or a count. It is reused wherever it fits, because
/// every distinct container type adds about 0.1 s to the compile time of the user's file.
using index_map = std::map<std::uint64_t, std::size_t>;

/// The keys of a map that is used as a set of ranks.
NCCLPP_COLD inline std::vector<int> ranks_in(const index_map& set) {
  std::vector<int> ranks;
  for (const auto& [rank, count] : set) ranks.push_back(static_cast<int>(rank));
  return ranks;
}

/// Makes a fault that many messages can hold. Here and in net/ and bootstrap/, `new` is used in
/// place of `make_shared`, which emits twice the code for each type.
NCCLPP_COLD inline std::shared_ptr<const fault> share_fault(fault value) {
  return std::shared_ptr<const fault>{new const fault{std::move(value)}};
}

/// What goes from one rank to another. NCCL matches each kind in an order of its own.
enum class traffic : std::uint8_t { data = 0, signals = 1, signals_of_graphs = 2 };

/// Names a series of calls on which some ranks must agree: either the collectives of all ranks, or
/// a *pair*, which is the sends or signals of one rank and the matching calls of another.
struct sequence {
  int from = -1;  ///< The sender, or -1 for the collectives.
  int to = -1;    ///< The receiver, or -1 for the collectives.
  traffic carries = traffic::data;

  [[nodiscard]] bool is_pair() const noexcept { return from >= 0; }

  /// Whether the calls of `rank` must be matched. Nobody has to wait for a signal.
  [[nodiscard]] bool needs_match(int rank) const noexcept {
    return carries == traffic::data || rank == to;
  }

  /// A number that identifies the sequence, and sorts by traffic, sender and receiver.
  [[nodiscard]] std::uint64_t key() const noexcept {
    return static_cast<std::uint64_t>(carries) << 62 | static_cast<std::uint64_t>(from + 1) << 32 |
           static_cast<std::uint64_t>(to + 1);
  }
};

/// A `call_record` without pointers or clock readings, so that another process can use it.
struct call_summary {
  std::string text = {};  ///< The call as `to_string` gives it.
  std::uint64_t number = 0;
  std::uint64_t count = 0;
  int peer = -1;
  call_kind kind = call_kind::init;
  datatype type = datatype::uint8;
  reduction_kind reduction = reduction_kind::none;
  /// The tensor_list::description of a bucket. Only the last sample of an excerpt has one.
  std::string tensors = {};

  NCCLPP_COLD static call_summary of(const call_record& call) {
    return {to_string(call), call.number, call.count,    call.peer,
            call.kind,       call.type,   call.reduction};
  }

  /// For a call that a graph launch makes. It has no number of its own.
  NCCLPP_COLD static call_summary of_replayed(call_record call) {
    call.number = 0;
    call_summary out = of(call);
    out.text += " by launching a graph";
    return out;
  }

  /// For a part of a collective, which goes by the name of the `whole`.
  NCCLPP_COLD static call_summary of_part(const call_record& part, call_kind whole) {
    call_summary out = of(part);
    out.text = detail::text(name_of(whole), " #", part.number, " (", describe_arguments(part), ")");
    if (part.where.line != 0) out.text += detail::text(" at ", part.where);
    return out;
  }
};

/// One position of a sequence, as one rank logged it. The newest position is that rank's *head*.
struct sample {
  sequence which = {};
  std::uint64_t position = 0;  ///< Counts from 1. Position 0 is before the first call.
  std::uint64_t number = 0;    ///< The `call_record::number` of the call at this position.
  std::uint32_t hash = 0;      ///< Covers every call up to and including this one.
  std::optional<call_summary> call = {};
};

/// Asks a rank for the samples that it still has of some positions.
struct log_request {
  struct range {
    std::uint64_t first = 0;
    std::uint64_t last = 0;
  };

  sequence which = {};
  std::uint32_t serial = 0;
  lean_vector<range> ranges = {};  ///< Ascending and disjoint.
  bool with_calls = false;         ///< Whether to fill in `sample::call`.
};

/// A part of a rank's log. It answers the `log_request` that has the same serial number.
struct log_excerpt {
  sequence which = {};
  std::uint32_t serial = 0;
  lean_vector<sample> samples = {};  ///< Ascending by position.
};

/// For each rank, the last position whose shares count in a check. Here and in the messages below,
/// positions count the collectives that have shares: see share_check.hpp.
struct share_limits {
  index_map runs = {};  ///< From a rank to the limit of that rank and those that follow it.

  [[nodiscard]] NCCLPP_COLD std::uint64_t of(int rank) const noexcept {
    const auto next = runs.upper_bound(static_cast<std::uint64_t>(rank));
    return next == runs.begin() ? 0 : std::prev(next)->second;
  }
  [[nodiscard]] std::uint64_t between(int a, int b) const noexcept {
    return (std::min)(of(a), of(b));
  }
};

/// Asks a rank for its balances with some groups of peers, or for its shares with one peer.
struct share_request {
  enum class kind : std::uint8_t { balances = 0, shares = 1 };
  static constexpr int groups = 16;
  /// How many of the shares in an answer have a `sample::call`.
  static constexpr std::size_t shares_described = 8;

  std::uint32_t serial = 0;
  kind what = kind::balances;
  int first_peer = 0;
  int width = 1;            ///< Of a group, in ranks.
  std::uint64_t after = 0;  ///< The position after which shares are wanted.
  std::shared_ptr<const share_limits> limits = {};

  [[nodiscard]] int end_peer(int size) const noexcept {
    return (std::min)(size, first_peer + width * groups);
  }
  [[nodiscard]] int group_of(int peer) const noexcept { return (peer - first_peer) / width; }

  /// Whether `peer` is asked about, but a share with it at `position` is too new to count.
  [[nodiscard]] bool takes_off(int rank, int peer, std::uint64_t position) const noexcept {
    if (peer < first_peer || group_of(peer) >= groups) return false;
    const std::uint64_t limit = limits->between(rank, peer);
    return limit != 0 && position > limit;
  }
};

struct share_answer {
  std::uint32_t serial = 0;
  std::uint64_t oldest = 0;  ///< The rank has all shares after this position.
  bool complete = false;     ///< It could give the balances within the limits.
  std::uint32_t balances[share_request::groups] = {};
  lean_vector<sample> shares = {};  ///< Each has the hash of that share alone.
};

/// What a rank leaves behind if some peer has not been compared with all its shares.
struct share_tail {
  /// Older calls are left out once there are this many shares.
  static constexpr std::size_t enough_shares = 256;

  std::uint64_t oldest = 0;
  share_limits compared = {};
  std::vector<int> balances = {};   ///< By peer, without the zeros at the end.
  lean_vector<sample> shares = {};  ///< Those after both `oldest` and `compared`.
};

/// Part of every report, once a rank has made a call with shares or is asked about them.
struct share_report {
  std::uint64_t position = 0;
  std::uint32_t balance = 0;
  std::optional<share_answer> answer = {};
  std::shared_ptr<const share_tail> tail = {};
};

/// A `rank_status` in a form that another process can use.
struct rank_activity {
  std::optional<call_summary> last = {};
  std::optional<call_summary> waiting = {};
  milliseconds last_age{};
  milliseconds waited{};
  milliseconds limit{};
  std::uint64_t launches = 0;  ///< How many graphs the rank has launched.
  // These two are readings of the rank's own clock, to order the calls of one process.
  std::uint64_t last_at = 0;
  std::uint64_t made_at = 0;  ///< Of `waiting`.
  std::uint64_t stream = 0;
  call_progress progress = call_progress::unknown;
  bool unsure = false;
  bool host_blocked = false;
  bool failed = false;  ///< The rank knows that the communicator has failed.
  std::shared_ptr<const fault> interruption = {};
  milliseconds interruption_age{};
  /// The end of the group that `waiting` belongs to, in each sequence that has later calls, sorted
  /// by sequence. Those later calls are enqueued behind `waiting`, so they cannot be delaying it.
  lean_vector<sample> group_ends = {};
};

/// Where a rank and its communicator belong in the job.
struct rank_identity {
  std::string name = "world";
  std::uint64_t world = 0;  ///< The id of its world. Here and below, see `child_id`.
  std::uint64_t mesh = 0;   ///< The id of its parent if it is an axis of a mesh, or else its own.
  int world_rank = 0;
  bool is_world = true;
};

/// A rank's request to continue, after a verdict, without the ranks that are gone.
struct recovery_request {
  milliseconds max_wait{};  ///< How long to wait for live ranks that have not asked to recover.
  int excluded = 0;  ///< From the previous plan, if that recovery is unfinished. They still count.
};

/// The ranks that continue after a failure. A rank accepts only one plan for a communicator.
struct recovery_plan {
  std::vector<int> survivors = {};  ///< Ascending.
  int excluded = 0;                 ///< How many ranks were left out and may still be alive.
};

/// A rank's settings, progress and open requests. Every report carries all of it.
struct reported_state {
  bool checks = false;           ///< A mismatch should fail the communicator.
  bool strict = false;           ///< The rank has each call confirmed before it enqueues it.
  bool log_incomplete = false;   ///< The program may be making calls through the native handle.
  bool unseen_launches = false;  ///< The program may be launching graphs by itself.
  bool logs_launches = false;    ///< The rank's log has calls that a launch has made.
  bool ready_to_abort = false;   ///< The rank has marked its communicator as failed.
  bool left = false;             ///< The rank makes no more calls, so its heads are final.
  bool detached = false;         ///< The rank's channel is destroyed, so this is its last report.
  bool standing_by = false;      ///< The rank is in `peer_channel::await_next_collective`.
  bool provisional = false;      ///< A rank that falls silent should fail the communicator.
  std::uint64_t prepared = 0;    ///< See `rank_channel::prepare_commit`.
  std::uint64_t committed = 0;   ///< What an analyzer has decided on that. Another adopts it.
  std::uint64_t confirm = 0;     ///< Incremented to ask that the calls so far be compared.
  std::uint64_t confirm_up_to = 0;  ///< All ranks must reach this collective before that is done.
  std::uint64_t verify = 0;  ///< The last `confirm` for which they must reach all of the calls.
  std::uint64_t query = 0;   ///< Incremented to ask for a `query_result`.
  std::shared_ptr<const fault> observed = {};  ///< A timeout or NCCL error to be explained.
  std::shared_ptr<const fault> failure = {};   ///< Why the rank failed without having a verdict.
  std::optional<recovery_request> recovery = {};
  std::string nccl_id = {};  ///< Set by rank 0 of a recovered communicator, for the other ranks.
};

/// The message from a rank to an analyzer.
struct rank_report {
  /// Set in the first report to an analyzer, which may know nothing about this rank yet.
  std::optional<rank_identity> identity = {};
  std::uint32_t survey = 0;  ///< The newest `analyzer_reply::survey` that the rank has received.
  reported_state state = {};
  rank_activity activity = {};
  lean_vector<sample> heads = {};  ///< Only those that have moved since the previous report.
  lean_vector<log_excerpt> answers = {};
  lean_vector<log_excerpt> tails = {};  ///< The last calls of each sequence, sent once on leaving.
  std::optional<share_report> shares = {};
  /// What another analyzer has already decided. The receiving analyzer adopts it.
  std::shared_ptr<const fault> verdict = {};
  std::shared_ptr<const recovery_plan> plan = {};
};

/// Answers a rank's query about the other ranks. Asking does not fail the communicator.
struct query_result {
  std::uint64_t query = 0;       ///< The `reported_state::query` that is answered, or 0 for none.
  std::string waiting_for = {};  ///< See `peer_channel::waiting_for`.
  bool peers_busy = false;       ///< See `peer_channel::peers_busy`.
};

/// A list of ranks as runs with a constant step. An axis of a mesh is one run, however long.
struct rank_list {
  std::vector<int> runs = {};  ///< For each run its first rank, its step and its length.

  NCCLPP_COLD static rank_list of(const std::vector<int>& ranks) {
    rank_list list;
    for (std::size_t first = 0, end = 0; first < ranks.size(); first = end) {
      end = first + 1;
      const int step = end < ranks.size() ? ranks[end] - ranks[first] : 0;
      while (end < ranks.size() && ranks[end] - ranks[end - 1] == step) ++end;
      for (const int each : {ranks[first], step, static_cast<int>(end - first)}) {
        list.runs.push_back(each);
      }
    }
    return list;
  }

  [[nodiscard]] bool empty() const noexcept { return runs.empty(); }

  [[nodiscard]] NCCLPP_COLD std::vector<int> expanded() const {
    std::vector<int> ranks;
    for (std::size_t at = 0; at < runs.size(); at += 3) {
      for (int i = 0; i < runs[at + 2]; ++i) ranks.push_back(runs[at] + i * runs[at + 1]);
    }
    return ranks;
  }
};

/// What an analyzer has decided for one rank. A field that has its default value says nothing.
struct analyzer_decisions {
  std::uint64_t confirmed = 0;  ///< The newest `reported_state::confirm` that has been granted.
  bool not_compared = false;    ///< It was granted although the calls could not be compared.
  query_result result = {};
  std::shared_ptr<const fault> verdict = {};  ///< The one diagnosis that all ranks get.
  bool unexplained = false;                   ///< No other rank caused the `observed` fault.
  bool may_abort = false;                     ///< Every reachable rank is `ready_to_abort`.
  bool leave_acknowledged = false;            ///< The rank has `left`, and may now exit.
  std::shared_ptr<const recovery_plan> plan = {};
  std::shared_ptr<const fault> refusal = {};  ///< Why the rank may not recover.
  std::string nccl_id = {};
  rank_list members = {};       ///< The world rank of each rank. A world is not told.
  std::uint64_t committed = 0;  ///< The newest `reported_state::prepared` that all ranks had.
  std::uint64_t furthest = 0;   ///< For a rank `standing_by`: the newest collective of any rank.
  bool deserted = false;        ///< For the same: all others have left, or stand by too.
};

/// The message from an analyzer to a rank. A survey or a request makes the rank report at once.
struct analyzer_reply : analyzer_decisions {
  /// If not 0, the number of a `job_survey`.
  std::uint32_t survey = 0;
  lean_vector<log_request> requests = {};
  std::optional<share_request> shares = {};
  /// Asks a rank that has left for its `share_tail`, and says what has been compared.
  std::shared_ptr<const share_limits> tail_after = {};
};

}  // namespace detail
NCCLPP_END_NAMESPACE
