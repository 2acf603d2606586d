#pragma once

#include <ncclpp/core/prefetch.hpp>
#include <ncclpp/watch/pending_call.hpp>
#include <ncclpp/watch/range_set.hpp>

#include <cstdint>
#include <optional>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Numbers a communicator's calls and keeps the latest. Not thread-safe.
class flight_recorder {
 public:
  static constexpr std::uint64_t capacity = 1024;

  struct entry {
    call_record call;
    byte_range output;
  };

  /// Fills in each call's number, time and state. Parts share their collective's entry.
  void add(call_range calls, clock::time_point now, call_state state) {
    for (pending_call& call : calls) {
      call.time = now;
      call.state = state;
      call.number = call.part ? collectives_ : next_number(call.kind);
      if (call.part) continue;
      entry& slot = ring_[end_ % capacity];
      if (end_ >= finished_ + capacity) evicted_outputs_.add(slot.output);
      slot = {static_cast<const call_record&>(call), {call.out, call.out_bytes}};
      if (state == call_state::captured) captured_outputs_.add(slot.output);
      ++end_;
    }
    prefetch(&ring_[end_ % capacity]);
  }

  /// Every call before this index has finished.
  void note_finished(std::uint64_t index) noexcept {
    finished_ = index;
    if (index >= begin()) evicted_outputs_.clear();
  }

  /// What calls write that may be unfinished, and are too old for the ring.
  [[nodiscard]] const range_set& evicted_outputs() const noexcept { return evicted_outputs_; }
  /// What a replay may write.
  [[nodiscard]] const range_set& captured_outputs() const noexcept { return captured_outputs_; }

  /// Entries are indexed by how many came before them.
  [[nodiscard]] std::uint64_t begin() const noexcept {
    return end_ > capacity ? end_ - capacity : 0;
  }
  [[nodiscard]] std::uint64_t end() const noexcept { return end_; }
  [[nodiscard]] const entry& operator[](std::uint64_t index) const noexcept {
    return ring_[index % capacity];
  }

  [[nodiscard]] std::optional<call_record> last() const noexcept {
    return end_ == 0 ? std::nullopt : std::optional{(*this)[end_ - 1].call};
  }

 private:
  std::uint64_t next_number(call_kind kind) noexcept {
    if (is_collective(kind)) return ++collectives_;
    if (is_transfer(kind)) return ++transfers_;
    return kind == call_kind::graph_launch ? ++launches_ : 0;
  }

  std::vector<entry> ring_ = std::vector<entry>(capacity);
  range_set evicted_outputs_;
  range_set captured_outputs_;
  std::uint64_t end_ = 0;
  std::uint64_t finished_ = 0;
  std::uint64_t collectives_ = 0;
  std::uint64_t transfers_ = 0;
  std::uint64_t launches_ = 0;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
