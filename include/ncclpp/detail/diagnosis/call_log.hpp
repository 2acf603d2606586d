#pragma once

/// \file
/// One rank's record of the calls on which it must agree with others.

#include <ncclpp/core/prefetch.hpp>
#include <ncclpp/detail/diagnosis/messages.hpp>
#include <ncclpp/watch/peer_channel.hpp>
#include <ncclpp/watch/spin_lock.hpp>

#include <algorithm>
#include <memory>
#include <mutex>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// One rank's side of a lane: its newest calls in full, and every 64th hash of many more.
class lane_history {
 public:
  static constexpr std::uint64_t mark_stride = 64;

  /// `capacity` is a power of two. The memory stays untouched until the first call.
  lane_history(lane which, std::size_t capacity)
      : which_{which},
        capacity_{capacity},
        entries_{new entry[capacity]},
        marks_{new mark[capacity / 2]} {}

  /// `whole` is the collective that `call` is a part of, or else its own kind.
  void add(const call_record& call, call_kind whole) noexcept {
    if (length_ == 0) touch();
    const bool has_count = call.kind < call_kind::barrier || is_transfer(call.kind);
    hash_ = (hash_ ^ (has_count ? call.count : 0)) * 0x9e3779b97f4a7c15;
    hash_ = (hash_ ^ (hash_ >> 32) ^ shape_of(call)) * 0xd6e8feb86659fd93;
    hash_ ^= hash_ >> 32;
    const auto hash = static_cast<std::uint32_t>(hash_);
    entries_[++length_ & (capacity_ - 1)] = {call.number,
                                             call.count,
                                             call.time.time_since_epoch().count(),
                                             call.where.file,
                                             call.where.line,
                                             call.peer,
                                             hash,
                                             call.kind,
                                             whole,
                                             call.type,
                                             call.reduction};
    if (length_ % mark_stride == 0) marks_[mark_slot(length_)] = {call.number, hash};
    prefetch(&entries_[(length_ + 1) & (capacity_ - 1)]);
  }

  [[nodiscard]] lane which() const noexcept { return which_; }
  [[nodiscard]] std::uint64_t length() const noexcept { return length_; }
  [[nodiscard]] lane_tip tip() const { return {which_, length_ == 0 ? sample{} : at(length_)}; }

  [[nodiscard]] bool grown_since(clock::time_point time) const noexcept {
    return length_ > 0 && is_after(length_, time);
  }

  /// The newest position that was made by `time`, or the oldest one remembered if that is later.
  [[nodiscard]] lane_tip tip_at(clock::time_point time) const {
    std::uint64_t low = length_ > capacity_ ? oldest(capacity_) : 0;
    for (std::uint64_t high = length_; low < high;) {
      const std::uint64_t middle = high - (high - low) / 2;
      if (is_after(middle, time)) {
        high = middle - 1;
      } else {
        low = middle;
      }
    }
    return {which_, low == 0 ? sample{} : at(low)};
  }

  /// Appends what is remembered of the positions in `wanted`.
  void read(question::range wanted, bool with_calls, std::vector<sample>& out) const {
    if (wanted.first > length_) return;
    const std::uint64_t last = (std::min)(wanted.last, length_);
    std::uint64_t position = (std::max)(wanted.first, oldest(capacity_ / 2 * mark_stride));
    while (position <= last) {
      if (position >= oldest(capacity_)) {
        out.push_back(at(position));
        if (with_calls) out.back().call = call_at(position);
      } else if (position % mark_stride == 0) {
        const mark& kept = marks_[mark_slot(position)];
        out.push_back({position, kept.number, kept.hash});
      }
      ++position;
    }
  }

  /// The first of the newest `count` positions.
  [[nodiscard]] std::uint64_t oldest(std::uint64_t count) const noexcept {
    return length_ > count ? length_ - count + 1 : 1;
  }

  std::uint64_t stamp = 0;  ///< The ledger's, when this lane last grew.

 private:
  // No initialisers, so that allocating a ring does not touch it.
  struct entry {
    std::uint64_t number;
    std::size_t count;
    clock::rep time;  // equal for the calls of a group
    const char* file;
    int line;
    int peer;
    std::uint32_t hash;
    call_kind kind;
    call_kind whole;
    datatype type;
    reduction_kind reduction;
  };
  struct mark {
    std::uint64_t number;
    std::uint32_t hash;
  };

  // Or every hundredth call would take a page fault, which in a virtual machine outlasts the call.
  NCCLPP_COLD void touch() noexcept {
    std::fill_n(entries_.get(), capacity_, entry{});
    std::fill_n(marks_.get(), capacity_ / 2, mark{});
  }

  // What must be equal on every side, the count apart.
  static std::uint64_t shape_of(const call_record& call) noexcept {
    const auto kind = static_cast<std::uint64_t>(call.kind) + 1;
    const auto type = static_cast<std::uint64_t>(call.type) + 1;
    if (is_transfer(call.kind)) return type << 8;
    if (call.kind >= call_kind::barrier && !is_uneven(call.kind)) return kind;
    return kind | type << 8 | static_cast<std::uint64_t>(call.reduction) << 16 |
           static_cast<std::uint64_t>(call.peer) << 32;
  }

  bool is_after(std::uint64_t position, clock::time_point time) const noexcept {
    return entries_[position & (capacity_ - 1)].time > time.time_since_epoch().count();
  }

  std::size_t mark_slot(std::uint64_t position) const noexcept {
    return position / mark_stride & (capacity_ / 2 - 1);
  }

  sample at(std::uint64_t position) const {
    const entry& kept = entries_[position & (capacity_ - 1)];
    return {position, kept.number, kept.hash};
  }

  call_note call_at(std::uint64_t position) const {
    const entry& kept = entries_[position & (capacity_ - 1)];
    call_record call{kept.number, kept.count, {kept.file, kept.line}, {}, kept.peer,
                     kept.kind,   kept.type,  kept.reduction};
    call_note note = call_note::of(call);
    if (kept.whole != kept.kind) {
      note.text = text(name_of(kept.whole), " #", call.number, " (", describe_arguments(call), ")");
      if (call.where.line != 0) note.text += text(" at ", call.where);
    }
    return note;
  }

  lane which_;
  std::size_t capacity_;
  std::unique_ptr<entry[]> entries_;
  std::unique_ptr<mark[]> marks_;
  std::uint64_t length_ = 0;
  std::uint64_t hash_ = 0;
};

/// Every lane of one rank. Thread-safe.
class ledger {
 public:
  /// How many collectives are remembered in full.
  static constexpr std::size_t ring_size = 16384;

  ledger(int rank, int size) : rank_{rank}, size_{size} {
    // All pairs together get a few megabytes at most.
    while (pair_ring_ > 64 && pair_ring_ * static_cast<std::size_t>(size) > 65536) pair_ring_ /= 2;
    lanes_.emplace_back(lane{}, ring_size);
  }

  /// See `peer_channel::note`. Allocates on the first transfer to or from each peer only.
  void note(const noted_call* first, std::size_t count, std::size_t stride) {
    const std::lock_guard lock{mutex_};
    ++stamp_;
    const auto* bytes = reinterpret_cast<const char*>(first);
    for (std::size_t i = 0; i < count; ++i) {
      add(*reinterpret_cast<const noted_call*>(bytes + i * stride));
    }
  }

  /// The lanes that have grown since `stamp`, which starts at 0 and is brought up to date.
  std::vector<lane_tip> tips_since(std::uint64_t& stamp) const {
    std::vector<lane_tip> tips;
    const std::lock_guard lock{mutex_};
    for (const lane_history& each : lanes_) {
      if (each.stamp > stamp) tips.push_back(each.tip());
    }
    stamp = stamp_;
    return tips;
  }

  /// Where the lanes stood at `time`, for those that have grown since. Sorted by lane.
  [[nodiscard]] std::vector<lane_tip> tips_at(clock::time_point time) const {
    std::vector<lane_tip> tips;
    std::unique_lock lock{mutex_};
    for (const lane_history& each : lanes_) {
      if (each.grown_since(time)) tips.push_back(each.tip_at(time));
    }
    lock.unlock();
    std::sort(tips.begin(), tips.end(),
              [](const lane_tip& a, const lane_tip& b) { return a.which < b.which; });
    return tips;
  }

  [[nodiscard]] bool changed_since(std::uint64_t stamp) const {
    const std::lock_guard lock{mutex_};
    return stamp_ != stamp;
  }

  [[nodiscard]] excerpt answer(const question& asked) const {
    excerpt out{asked.which, asked.serial};
    const std::lock_guard lock{mutex_};
    const std::size_t index = asked.which.is_pair() ? index_of(asked.which) : 0;
    if (asked.which.is_pair() && index == 0) return out;
    for (const question::range wanted : asked.ranges) {
      lanes_[index].read(wanted, asked.with_calls, out.samples);
    }
    return out;
  }

  /// The last calls of each lane, for questions that come after this rank has gone.
  [[nodiscard]] std::vector<excerpt> tails() const {
    std::vector<excerpt> out;
    const std::lock_guard lock{mutex_};
    for (const lane_history& each : lanes_) {
      out.push_back({each.which()});
      if (out.size() > 1024) continue;  // Keeps the message small.
      each.read({each.oldest(each.which().is_pair() ? 8 : 64), each.length()}, true,
                out.back().samples);
    }
    return out;
  }

  /// The position that all ranks must reach before a strict one goes on: the first collective of
  /// the newest uncaptured group. Not its last, which a rank that groups otherwise may never reach
  /// while it waits for the first.
  [[nodiscard]] std::uint64_t meeting_point() const {
    const std::lock_guard lock{mutex_};
    return meeting_point_;
  }

  [[nodiscard]] std::uint64_t launches() const {
    const std::lock_guard lock{mutex_};
    return launches_;
  }

 private:
  void add(const noted_call& call) {
    if (!call.part) {
      whole_ = call.kind;
    } else if (!is_uneven(whole_)) {
      return;  // Its own record says all that there is to compare.
    }
    if (is_collective(call.kind)) {
      lane_history& all = lanes_.front();
      if (all.stamp != stamp_ && call.state != call_state::captured)
        meeting_point_ = all.length() + 1;
      extend(all, call);
    } else if (is_transfer(call.kind) && call.peer != rank_) {
      const bool sends = call.kind == call_kind::send;
      extend(pair(sends ? lane{rank_, call.peer} : lane{call.peer, rank_}), call);
    } else if (call.kind == call_kind::graph_launch) {
      ++launches_;
    }
  }

  void extend(lane_history& history, const noted_call& call) const noexcept {
    history.add(call, whole_);
    history.stamp = stamp_;
  }

  std::size_t slot_of(lane which) const noexcept {
    return static_cast<std::size_t>(which.from == rank_ ? which.to : size_ + which.from);
  }

  std::size_t index_of(lane which) const noexcept {
    return slot_of(which) < pairs_.size() ? pairs_[slot_of(which)] : 0;
  }

  lane_history& pair(lane which) {
    if (index_of(which) == 0) {
      pairs_.resize(2 * static_cast<std::size_t>(size_));
      lanes_.emplace_back(which, pair_ring_);
      pairs_[slot_of(which)] = static_cast<std::uint32_t>(lanes_.size() - 1);
    }
    return lanes_[index_of(which)];
  }

  int rank_;
  int size_;
  std::size_t pair_ring_ = ring_size;
  mutable spin_lock mutex_;
  std::vector<lane_history> lanes_;   // The collectives come first.
  std::vector<std::uint32_t> pairs_;  // Indices into lanes_, by slot; 0 for an unused pair.
  std::uint64_t stamp_ = 0;
  std::uint64_t meeting_point_ = 0;
  std::uint64_t launches_ = 0;
  call_kind whole_ = call_kind::init;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
