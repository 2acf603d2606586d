#pragma once

#include <ncclpp/watch/pending_call.hpp>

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
  void add(call_range calls, clock::time_point now, call_state state) noexcept {
    for (pending_call& call : calls) {
      call.time = now;
      call.state = state;
      call.number = call.part ? collectives_ : next_number(call.kind);
      if (!call.part) ring_[end_++ % capacity] = {call, {call.out, call.out_bytes}};
    }
  }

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
  std::uint64_t end_ = 0;
  std::uint64_t collectives_ = 0;
  std::uint64_t transfers_ = 0;
  std::uint64_t launches_ = 0;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
