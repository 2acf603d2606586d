#pragma once

/// \file
/// The side channel's messages as bytes. Decoding checks every rank, enumerator and order that the
/// referee relies on, and makes all text printable.

#include <ncclpp/detail/diagnosis/messages.hpp>
#include <ncclpp/detail/diagnosis/verdict_text.hpp>
#include <ncclpp/detail/net/wire.hpp>

#include <memory>
#include <optional>
#include <string>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The types of frame. A *node* is a process, named by its rank in the job's first communicator.
enum class side_frame : std::uint8_t {
  beat,       ///< From a coordinator, with its node: first, and then as a heartbeat.
  pulse,      ///< Follows the node's news after a beat, and says whether it coordinates too.
  statement,  ///< A `seat_address` and a `statement`.
  plea,       ///< The same, to be acknowledged at once with a beat.
  directive,  ///< A `seat_address` and a `directive`.
  record,     ///< A `seat_record`, to an heir or from one.
  appoint,    ///< Makes a node an heir, and gives its place in the succession.
  forget,     ///< The id of a communicator whose records are no longer needed.
};

struct seat_address {
  std::uint64_t id = 0;  ///< Of the communicator.
  int size = 0;
  int rank = 0;
};

/// What the next coordinator could not learn by asking: where a rank ran, and that it has left.
struct seat_record {
  seat_address seat;
  int node = 0;
  std::optional<statement> will = {};
};

/// Each `io` below serves both directions, with one of these two as its `Wire`.
class encoding {
 public:
  template <class T>
  using ref = const T&;

  template <class Integer>
  void number(Integer value) {
    if constexpr (sizeof value > 4) {
      out_.u64(static_cast<std::uint64_t>(value));
    } else {
      out_.u32(static_cast<std::uint32_t>(value));
    }
  }
  template <class Enum>
  void small(Enum value, Enum /*last*/) {
    out_.u8(static_cast<std::uint8_t>(value));
  }
  void span(milliseconds value) { out_.i64(value.count()); }
  void words(std::string_view value, std::size_t limit) { out_.text(printable(value, limit)); }
  void bytes(std::string_view value, std::size_t /*limit*/) { out_.text(value); }
  void require(bool /*condition*/) noexcept {}

  template <class T, class Each>
  void list(const std::vector<T>& items, Each each) {
    out_.count(items.size());
    for (const T& item : items) each(item);
  }
  template <class Optional, class Each>
  void maybe(const Optional& item, Each each) {
    out_.u8(item ? 1 : 0);
    if (item) each(*item);
  }

  std::string take() noexcept { return out_.take(); }

 private:
  writer out_;
};

class decoding {
 public:
  template <class T>
  using ref = T&;

  explicit decoding(std::string_view payload) noexcept : in_{payload} {}

  template <class Integer>
  void number(Integer& value) noexcept {
    value = static_cast<Integer>(sizeof value > 4 ? in_.u64() : in_.u32());
  }
  template <class Enum>
  void small(Enum& value, Enum last) noexcept {
    const std::uint8_t byte = in_.u8();
    if (in_.require(byte <= static_cast<std::uint8_t>(last))) value = static_cast<Enum>(byte);
  }
  void span(milliseconds& value) noexcept {
    constexpr std::int64_t century = std::int64_t{100} * 365 * 86'400'000;
    value = milliseconds{std::clamp<std::int64_t>(in_.i64(), 0, century)};
  }
  void words(std::string& value, std::size_t limit) { value = printable(in_.text(limit), limit); }
  void bytes(std::string& value, std::size_t limit) { value = in_.text(limit); }
  void require(bool condition) noexcept { in_.require(condition); }

  template <class T, class Each>
  void list(std::vector<T>& items, Each each) {
    for (std::size_t left = in_.count(4); left > 0 && in_.ok(); --left) each(items.emplace_back());
  }
  template <class T, class Each>
  void maybe(std::optional<T>& item, Each each) {
    if (in_.u8() != 0) each(item.emplace());
  }
  template <class T, class Each>
  void maybe(std::shared_ptr<const T>& item, Each each) {
    if (in_.u8() == 0) return;
    auto made = std::make_shared<T>();
    each(*made);
    item = std::move(made);
  }

  [[nodiscard]] bool complete() const noexcept { return in_.complete(); }

 private:
  reader in_;
};

/// The layout of the messages that concern one seat.
template <class Wire>
class side_layout {
 public:
  template <class T>
  using ref = typename Wire::template ref<T>;

  /// `nodes` is the size of the job.
  side_layout(Wire& wire, ref<seat_address> seat, int nodes) : wire_{wire} {
    wire_.number(seat.id);
    wire_.number(seat.size);
    wire_.number(seat.rank);
    wire_.require(seat.size <= nodes && seat.rank >= 0 && seat.size > seat.rank);
    seat_ = seat;
  }

  void io(ref<statement> said) {
    flag(said.first);
    wire_.number(said.roll);
    io(said.state);
    io(said.doing);
    list(said.tips);
    list(said.answers);
    list(said.tails);
    maybe(said.verdict);
    maybe(said.plan);
  }

  void io(ref<directive> order) {
    wire_.number(order.roll);
    list(order.questions);
    wire_.number(order.confirmed);
    wire_.maybe(order.view, [&](auto& view) {
      wire_.number(view.query);
      wire_.words(view.waiting_for, 2048);
      flag(view.peers_busy);
    });
    maybe(order.verdict);
    flag(order.unexplained);
    flag(order.release);
    flag(order.farewell);
    maybe(order.plan);
    maybe(order.refusal);
    wire_.bytes(order.offer, 128);
  }

  template <class Optional>
  void maybe(Optional& item) {
    wire_.maybe(item, [&](auto& value) { this->io(value); });
  }

 private:
  void flag(ref<bool> value) { wire_.small(value, true); }

  template <class List>
  void list(List& items) {
    wire_.list(items, [&](auto& item) { this->io(item); });
  }

  void ranks(ref<std::vector<int>> ascending) {
    int previous = -1;
    wire_.list(ascending, [&](auto& rank) {
      wire_.number(rank);
      wire_.require(std::exchange(previous, rank) < rank && rank < seat_.size);
    });
  }

  // Only a lane that this seat is a party to.
  void io(ref<lane> which) {
    wire_.number(which.from);
    wire_.number(which.to);
    const int other = which.from == seat_.rank ? which.to : which.from;
    wire_.require((which.from == -1 && which.to == -1) ||
                  ((which.from == seat_.rank || which.to == seat_.rank) && other != seat_.rank &&
                   other >= 0 && other < seat_.size));
  }

  void io(ref<call_note> call) {
    wire_.words(call.text, 256);
    wire_.number(call.number);
    wire_.number(call.count);
    wire_.number(call.peer);
    wire_.small(call.kind, call_kind::close);
    wire_.small(call.type, datatype::float8_e5m2);
    wire_.small(call.reduction, reduction_kind::none);
    wire_.require(call.peer >= (is_transfer(call.kind) ? 0 : -1) && call.peer < seat_.size);
  }

  void io(ref<sample> at) {
    wire_.number(at.position);
    wire_.number(at.number);
    wire_.number(at.hash);
    maybe(at.call);
  }

  void io(ref<lane_tip> tip) {
    io(tip.which);
    io(tip.at);
  }

  void io(ref<question> asked) {
    io(asked.which);
    wire_.number(asked.serial);
    flag(asked.with_calls);
    std::uint64_t next = 0;
    wire_.list(asked.ranges, [&](auto& range) {
      wire_.number(range.first);
      wire_.number(range.last);
      wire_.require(range.first >= next);
      next = (std::max)(range.first, range.last);
    });
  }

  void io(ref<excerpt> answer) {
    io(answer.which);
    wire_.number(answer.serial);
    std::uint64_t previous = 0;
    wire_.list(answer.samples, [&](auto& at) {
      this->io(at);
      wire_.require(std::exchange(previous, at.position) < at.position);
    });
  }

  void io(ref<activity> doing) {
    maybe(doing.last);
    maybe(doing.waiting);
    wire_.span(doing.last_age);
    wire_.span(doing.waited);
    wire_.span(doing.limit);
    wire_.number(doing.launches);
    wire_.words(doing.elsewhere, 256);
    list(doing.group_ends);
  }

  void io(ref<fault> cause) {
    wire_.small(cause.kind, fault_kind::cuda);
    wire_.words(cause.message, 8192);
    ranks(cause.suspects);
    wire_.number(cause.code);
    wire_.words(cause.detail, 1024);
  }

  void io(ref<recovery_plan> plan) {
    ranks(plan.survivors);
    wire_.number(plan.outsiders);
    wire_.require(!plan.survivors.empty() && plan.outsiders >= 0 && plan.outsiders <= max_ranks);
  }

  void io(ref<recovery_bid> bid) {
    wire_.span(bid.patience);
    wire_.number(bid.outsiders);
    wire_.require(bid.outsiders >= 0 && bid.outsiders <= max_ranks);
  }

  void io(ref<stance> state) {
    flag(state.checks);
    flag(state.strict);
    flag(state.hidden);
    flag(state.ready);
    flag(state.left);
    flag(state.dropped);
    wire_.number(state.confirm);
    wire_.number(state.confirm_up_to);
    wire_.number(state.query);
    maybe(state.complaint);
    maybe(state.failure);
    maybe(state.bid);
    wire_.bytes(state.offer, 128);
  }

  Wire& wire_;
  seat_address seat_;
};

/// `Message` is `statement` or `directive`.
template <class Message>
std::string encode_for(const seat_address& seat, const Message& message) {
  encoding wire;
  side_layout<encoding>{wire, seat, max_ranks}.io(message);
  return wire.take();
}

/// Returns whether `payload` is well formed, for a job of `nodes`.
template <class Message>
[[nodiscard]] bool decode_for(std::string_view payload, int nodes, seat_address& seat,
                              Message& message) {
  decoding wire{payload};
  side_layout<decoding>{wire, seat, nodes}.io(message);
  return wire.complete();
}

inline std::string encode_record(const seat_record& record) {
  encoding wire;
  side_layout<encoding>{wire, record.seat, max_ranks}.maybe(record.will);
  wire.number(record.node);
  return wire.take();
}

inline std::optional<seat_record> decode_record(std::string_view payload, int nodes) {
  seat_record record;
  decoding wire{payload};
  side_layout<decoding>{wire, record.seat, nodes}.maybe(record.will);
  wire.number(record.node);
  wire.require(record.node >= 0 && record.node < nodes);
  return wire.complete() ? std::optional{std::move(record)} : std::nullopt;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
