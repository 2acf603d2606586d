#pragma once

/// \file
/// What a rank and the referee of its communicator tell each other. A rank states its present
/// state, never events, so a new referee needs nothing from the old one but who has left.

#include <ncclpp/core/fault.hpp>
#include <ncclpp/core/timeout.hpp>
#include <ncclpp/watch/call_record.hpp>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// A sequence of calls on which some ranks must agree: the collectives of all ranks, or the sends
/// of one rank and the matching receives of another. Its positions count from 1.
struct lane {
  int from = -1;  ///< Negative for the collectives.
  int to = -1;

  [[nodiscard]] bool is_pair() const noexcept { return from >= 0; }
  friend bool operator==(lane a, lane b) noexcept { return a.from == b.from && a.to == b.to; }
  friend bool operator<(lane a, lane b) noexcept {
    return std::tie(a.from, a.to) < std::tie(b.from, b.to);
  }
};

/// A call, in a form that means something in another process.
struct call_note {
  std::string text = {};  ///< As `to_string` gives it.
  std::uint64_t number = 0;
  std::uint64_t count = 0;
  int peer = -1;
  call_kind kind = call_kind::init;
  datatype type = datatype::uint8;
  reduction_kind reduction = reduction_kind::none;

  static call_note of(const call_record& call) {
    return {to_string(call), call.number, call.count,    call.peer,
            call.kind,       call.type,   call.reduction};
  }
};

/// One position of a lane, as one rank has it.
struct sample {
  std::uint64_t position = 0;
  std::uint64_t number = 0;  ///< Of the call there.
  std::uint32_t hash = 0;    ///< Of every call up to and including it.
  std::optional<call_note> call = {};
};

/// The newest position of a lane.
struct lane_tip {
  lane which;
  sample at;
};

/// Asks a rank for what it remembers of some positions.
struct question {
  struct range {
    std::uint64_t first = 0;
    std::uint64_t last = 0;
  };

  lane which;
  std::uint32_t serial = 0;
  std::vector<range> ranges = {};  ///< Ascending and disjoint.
  bool with_calls = false;
};

/// The answer to the question of the same serial number.
struct excerpt {
  lane which;
  std::uint32_t serial = 0;
  std::vector<sample> samples = {};  ///< Ascending.
};

/// `rank_status`, in a form that means something in another process.
struct activity {
  std::optional<call_note> last = {};
  std::optional<call_note> waiting = {};
  milliseconds last_age{};
  milliseconds waited{};
  milliseconds limit{};
  std::uint64_t launches = 0;  ///< Of graphs.
  std::string elsewhere = {};  ///< A call that the rank waits for on another communicator.
  /// Where the group of `waiting` ends, in each lane that has gone on, sorted by lane. What a rank
  /// has enqueued behind a call cannot be what holds it up.
  std::vector<lane_tip> group_ends = {};
};

/// A rank's wish to go on without the ranks that are gone, once there is a verdict.
struct recovery_bid {
  milliseconds patience{};  ///< How long to wait for ranks that are alive and have not asked.
  /// Ranks that an unfinished recovery left out, and that may be alive. They still have a vote.
  int outsiders = 0;
};

/// Who goes on. A rank accepts one plan for a communicator, and never a second.
struct recovery_plan {
  std::vector<int> survivors = {};  ///< Ascending.
  int outsiders = 0;                ///< Ranks left out that are not known to have exited.
};

/// The part of a statement that each new one replaces.
struct stance {
  bool checks = false;  ///< It wants a mismatch to fail the communicator.
  bool strict = false;
  bool hidden = false;        ///< Its ledger may lack calls, and the user has not vouched for it.
  bool ready = false;         ///< It has failed, and the abort flags may be raised.
  bool left = false;          ///< Its tips are final.
  bool dropped = false;       ///< It says nothing after this.
  std::uint64_t confirm = 0;  ///< Raised to ask that its calls so far be compared...
  std::uint64_t confirm_up_to = 0;              ///< ...once every rank has this many collectives.
  std::uint64_t query = 0;                      ///< Raised to ask for an `outlook`.
  std::shared_ptr<const fault> complaint = {};  ///< What it wants explained.
  std::shared_ptr<const fault> failure = {};    ///< Why it failed on its own.
  std::optional<recovery_bid> bid = {};
  std::string offer = {};  ///< From rank 0 of a recovered communicator: NCCL's id.
};

/// From a rank to a referee.
struct statement {
  bool first = false;      ///< This referee may know nothing of the rank.
  std::uint32_t roll = 0;  ///< The newest roll call that it has heard.
  stance state = {};
  activity doing = {};
  std::vector<lane_tip> tips = {};  ///< Those that have moved.
  std::vector<excerpt> answers = {};
  std::vector<excerpt> tails = {};  ///< On leaving: the last calls of each lane.
  /// Decisions of another referee, which this one adopts.
  std::shared_ptr<const fault> verdict = {};
  std::shared_ptr<const recovery_plan> plan = {};
};

/// What a rank may want to know while nothing has failed.
struct outlook {
  std::uint64_t query = 0;
  std::string waiting_for = {};
  bool peers_busy = false;
};

/// From a referee to a rank, which answers with a statement if there is a roll call or a question.
struct directive {
  std::uint32_t roll = 0;
  std::vector<question> questions = {};
  std::uint64_t confirmed = 0;
  std::optional<outlook> view = {};
  std::shared_ptr<const fault> verdict = {};
  bool unexplained = false;  ///< No other rank has a part in the complaint.
  bool release = false;      ///< Every reachable rank is `ready`.
  bool farewell = false;     ///< The rank's leaving is on record.
  std::shared_ptr<const recovery_plan> plan = {};
  std::shared_ptr<const fault> refusal = {};  ///< Why the rank may not recover.
  std::string offer = {};
};

}  // namespace detail
NCCLPP_END_NAMESPACE
