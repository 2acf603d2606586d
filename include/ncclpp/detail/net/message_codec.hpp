#pragma once

/// \file
/// The side channel's messages as bytes. Decoding checks every rank, enumerator and ordering that
/// the analyzer relies on, and makes all text printable.

#include <ncclpp/detail/diagnosis/job_table.hpp>
#include <ncclpp/detail/diagnosis/verdict_text.hpp>
#include <ncclpp/detail/net/wire.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The types of frame. A *node* is a process, numbered by its rank in the job's root communicator.
enum class side_frame : std::uint8_t {
  heartbeat = 0,      ///< From a coordinator, with its node number. It is also its first frame.
  heartbeat_ack = 1,  ///< From a node, after its reports. Says whether it is a coordinator too.
  report = 2,         ///< A `rank_address` and a `rank_report`.
  urgent_report = 3,  ///< The same, but the coordinator must answer at once with a heartbeat.
  reply = 4,          ///< A `rank_address` and an `analyzer_reply`.
  record = 5,         ///< A `rank_record`, from a coordinator to a standby or the other way.
  make_standby = 6,   ///< Gives a node its place in the order in which standbys take over.
  forget = 7,         ///< The id of a communicator whose records are no longer needed.
  incident = 8,       ///< An `incident`, to every node, in case it becomes the next coordinator.
};

/// Names one rank of one communicator.
struct rank_address {
  std::uint64_t id = 0;  ///< See `child_id`.
  int size = 0;
  int rank = 0;
};

/// What a new coordinator cannot learn by asking a process that has exited: which node had the
/// rank, and whether the rank left in good order.
struct rank_record {
  int node = 0;
  rank_identity identity = {};
  bool has_left = false;
  rank_report final_report = {};  ///< Valid if `has_left`.
};

/// Each `io` states a layout once, and either writes its argument or reads into it.
class message_codec {
 public:
  /// `Message` is a `rank_report`, an `analyzer_reply`, a `rank_record` or an `incident`.
  template <class Message>
  static std::string encode(rank_address address, Message message) {
    message_codec codec{false, {}, max_ranks};
    codec.fields(address, message);
    return codec.out_.take();
  }

  /// Returns whether `payload` is well formed for a job of `nodes`. `message` must be empty.
  template <class Message>
  [[nodiscard]] static bool decode(std::string_view payload, int nodes, rank_address& address,
                                   Message& message) {
    message_codec codec{true, payload, nodes};
    codec.fields(address, message);
    return codec.in_.complete();
  }

 private:
  message_codec(bool reading, std::string_view payload, int nodes) noexcept
      : reading_{reading}, in_{payload}, nodes_{nodes} {}

  void require(bool condition) noexcept { in_.require(condition || !reading_); }

  // Writes `value` and returns it, or returns what is read in its place.
  NCCLPP_COLD std::uint64_t integer(std::uint64_t value, std::size_t width) {
    if (reading_) return in_.integer(width);
    out_.integer(value, width);
    return value;
  }

  void io(std::uint64_t& value) { value = integer(value, 8); }
  void io(std::uint32_t& value) { value = static_cast<std::uint32_t>(integer(value, 4)); }
  void io(int& value) { value = static_cast<int>(integer(static_cast<std::uint32_t>(value), 4)); }
  bool is_present(bool present) { return integer(present ? 1 : 0, 1) != 0; }

  void io(bool& value) {
    const std::uint64_t byte = integer(value ? 1 : 0, 1);
    require(byte <= 1);
    value = byte == 1;
  }

  void io(milliseconds& value) {
    constexpr std::int64_t century = std::int64_t{100} * 365 * 86'400'000;
    const auto count = integer(static_cast<std::uint64_t>(value.count()), 8);
    value = milliseconds{std::clamp<std::int64_t>(static_cast<std::int64_t>(count), 0, century)};
  }

  NCCLPP_COLD void bytes(std::string& value, std::size_t limit) {
    if (reading_) value = in_.text(limit);
    if (!reading_) out_.text(value);
  }

  NCCLPP_COLD void words(std::string& value, std::size_t limit) {
    if (reading_) value = printable(in_.text(limit), limit);
    if (!reading_) out_.text(printable(value, limit));
  }

  template <class Enum>
  void enumerator(Enum& value) {
    value = static_cast<Enum>(integer(static_cast<std::uint8_t>(value), 1));
  }

  static bool is_valid(reduction_kind kind) noexcept {
    using r = reduction_kind;
    return kind == r::sum || kind == r::prod || kind == r::max || kind == r::min ||
           kind == r::avg || kind == r::premul_sum || kind == r::none;
  }

  static bool is_valid(fault_kind kind) noexcept {
    using f = fault_kind;
    return kind == f::timeout || kind == f::peer_lost || kind == f::mismatch ||
           kind == f::aborted || kind == f::transport || kind == f::nccl || kind == f::cuda;
  }

  // The length of a list, whose items take at least 4 bytes each.
  std::size_t length(std::size_t size) { return reading_ ? in_.count(4) : integer(size, 4); }

  template <class List, class = decltype(std::declval<List&>().front())>
  void io(List& items) {
    for (std::size_t i = 0, size = length(items.size()); i < size && in_.ok(); ++i) {
      if (reading_) items.push_back({});
      io(items[i]);
    }
  }

  template <class T>
  void io(std::optional<T>& item) {
    if (!is_present(item.has_value())) return;
    if (reading_) item = T{};
    io(*item);
  }

  template <class T>
  NCCLPP_COLD void io(std::shared_ptr<const T>& item) {
    if (!is_present(static_cast<bool>(item))) return;
    T value = reading_ ? T{} : *item;
    io(value);
    if (reading_) item = std::shared_ptr<const T>{new const T{std::move(value)}};
  }

  NCCLPP_COLD void ascending_ranks(std::vector<int>& ranks, int size) {
    io(ranks);
    int previous = -1;
    for (const int rank : ranks) require(std::exchange(previous, rank) < rank);
    require(previous < size);
  }

  void io(rank_address& address) {
    fields(address.id, address.size, address.rank);
    require(address.size <= nodes_ && address.rank >= 0 && address.size > address.rank);
    address_ = address;
  }

  // Accepts only a sequence that the addressed rank takes part in.
  void io(sequence& which) {
    fields(which.from, which.to);
    if (which.is_pair()) enumerator(which.carries);
    require(which.carries <= traffic::signals_of_graphs);
    const int own = address_.rank;
    const int peer = which.from == own ? which.to : which.from;
    const bool is_own_pair = (which.from == own || which.to == own) && peer != own;
    require((which.from == -1 && which.to == -1) ||
            (is_own_pair && peer >= 0 && peer < address_.size));
  }

  void io(call_summary& call) {
    words(call.text, 256);
    fields(call.number, call.count, call.peer);
    enumerator(call.kind);
    enumerator(call.type);
    enumerator(call.reduction);
    require(is_known(call.kind) && size_of(call.type) != 0 && is_valid(call.reduction));
    require(call.peer >= (is_transfer(call.kind) ? 0 : -1) && call.peer < address_.size);
  }

  void io(sample& at) { fields(at.which, at.position, at.number, at.hash, at.call); }
  void io(log_request::range& range) { fields(range.first, range.last); }

  void io(log_request& request) {
    fields(request.which, request.serial, request.with_calls, request.ranges);
    std::uint64_t next = 0;
    for (const log_request::range& range : request.ranges) {
      require(range.first >= std::exchange(next, (std::max)(range.first, range.last)));
    }
  }

  void io(log_excerpt& excerpt) {
    fields(excerpt.which, excerpt.serial);
    lean_vector<sample>& samples = excerpt.samples;
    for (std::size_t i = 0, size = length(samples.size()); i < size && in_.ok(); ++i) {
      if (reading_) samples.push_back({excerpt.which});
      sample& at = samples[i];
      fields(at.position, at.number, at.hash, at.call);
      if (at.call && i + 1 == size) words(at.call->tensors, std::size_t{1} << 20U);
      require(at.position > (i == 0 ? 0 : samples[i - 1].position));
    }
  }

  NCCLPP_COLD void io(share_limits& limits) {
    auto next = limits.runs.begin();
    int previous = -1;
    for (std::size_t left = length(limits.runs.size()); left > 0 && in_.ok(); --left) {
      int rank = reading_ ? 0 : static_cast<int>(next->first);
      std::uint64_t limit = reading_ ? 0 : next++->second;
      fields(rank, limit);
      require(std::exchange(previous, rank) < rank && rank < address_.size);
      if (reading_) limits.runs[static_cast<std::uint64_t>(rank)] = limit;
    }
  }

  void io(share_request& request) {
    enumerator(request.what);
    fields(request.serial, request.first_peer, request.width, request.after, request.limits);
    require(request.what <= share_request::kind::shares && request.limits != nullptr);
    require(request.first_peer >= 0 && request.first_peer < address_.size);
    require(request.width >= 1 && request.width <= address_.size);
  }

  NCCLPP_COLD void shares(lean_vector<sample>& list) {
    io(list);
    for (const sample& each : list) require(each.which.is_pair() && each.position != 0);
  }

  void io(share_answer& answer) {
    fields(answer.serial, answer.oldest, answer.complete);
    for (std::uint32_t& balance : answer.balances) io(balance);
    shares(answer.shares);
  }

  void io(share_tail& tail) {
    fields(tail.oldest, tail.compared, tail.balances);
    shares(tail.shares);
  }

  void io(share_report& report) {
    fields(report.position, report.balance, report.answer, report.tail);
  }

  void io(fault& cause) {
    enumerator(cause.kind);
    require(is_valid(cause.kind));
    words(cause.message, 8192);
    ascending_ranks(cause.suspects, address_.size);
    ascending_ranks(cause.world_suspects, nodes_);
    io(cause.code);
    words(cause.detail, 1024);
  }

  void io(recovery_plan& plan) {
    ascending_ranks(plan.survivors, address_.size);
    io(plan.excluded);
    require(!plan.survivors.empty() && plan.excluded >= 0 && plan.excluded <= max_ranks);
  }

  void io(recovery_request& request) {
    fields(request.max_wait, request.excluded);
    require(request.excluded >= 0 && request.excluded <= max_ranks);
  }

  void io(reported_state& state) {
    fields(state.checks, state.strict, state.log_incomplete, state.unseen_launches,
           state.logs_launches, state.ready_to_abort, state.left, state.detached, state.standing_by,
           state.provisional, state.prepared, state.committed, state.confirm, state.confirm_up_to,
           state.verify, state.query, state.observed, state.failure, state.recovery);
    bytes(state.nccl_id, 128);
  }

  void io(rank_activity& activity) {
    fields(activity.last, activity.waiting, activity.last_age, activity.waited, activity.limit,
           activity.launches);
    fields(activity.last_at, activity.unsure, activity.host_blocked, activity.failed,
           activity.interruption, activity.group_ends);
    if (activity.interruption) io(activity.interruption_age);
    if (!activity.waiting) return;
    fields(activity.made_at, activity.stream);
    enumerator(activity.progress);
    require(activity.progress == call_progress::unknown ||
            activity.progress == call_progress::not_reached ||
            activity.progress == call_progress::reached);
  }

  void io(rank_identity& identity) {
    words(identity.name, 128);
    fields(identity.world, identity.mesh, identity.world_rank, identity.is_world);
    require(identity.world_rank >= 0 && identity.world_rank < nodes_);
  }

  void io(incident& latest) {
    fields(latest.verdict, latest.world);
    require(latest.verdict != nullptr);
  }

  NCCLPP_COLD void io(rank_report& report) {
    fields(report.identity, report.survey, report.state, report.activity, report.heads,
           report.answers, report.tails, report.shares, report.verdict, report.plan);
  }

  NCCLPP_COLD void io(analyzer_reply& reply) {
    fields(reply.survey, reply.requests, reply.shares, reply.tail_after, reply.confirmed);
    if (reply.confirmed != 0) io(reply.not_compared);
    if (is_present(reply.result.query != 0)) {
      io(reply.result.query);
      words(reply.result.waiting_for, 2048);
      io(reply.result.peers_busy);
    }
    fields(reply.verdict, reply.unexplained, reply.may_abort, reply.leave_acknowledged, reply.plan,
           reply.refusal);
    bytes(reply.nccl_id, 128);
    if (!is_present(!reply.members.empty() || reply.committed != 0 || reply.furthest != 0 ||
                    reply.deserted))
      return;
    fields(reply.members, reply.committed, reply.furthest, reply.deserted);
  }

  // Accepts only an empty list, or a rank of the job for each rank of the communicator.
  NCCLPP_COLD void io(rank_list& list) {
    io(list.runs);
    std::int64_t size = 0;
    for (std::size_t at = 0; at + 2 < list.runs.size(); at += 3) {
      const std::int64_t first = list.runs[at];
      const std::int64_t count = list.runs[at + 2];
      const std::int64_t last = first + list.runs[at + 1] * (count - 1);
      require(count > 0 && (std::min)(first, last) >= 0 && (std::max)(first, last) < nodes_);
      size += count;
    }
    require(list.runs.size() % 3 == 0 && (list.empty() || size == address_.size));
  }

  void io(rank_record& record) {
    record.has_left = is_present(record.has_left);
    if (record.has_left) io(record.final_report);
    fields(record.node, record.identity);
    require(record.node >= 0 && record.node < nodes_);
  }

  template <class... Fields>
  void fields(Fields&... each) {
    (io(each), ...);
  }

  bool reading_;
  reader in_;
  writer out_;
  int nodes_;
  rank_address address_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
