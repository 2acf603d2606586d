#pragma once

#include <ncclpp/detail/call/pending_call.hpp>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Starts to fetch memory that will soon be written. It is only a hint, and safe at any address.
inline void prefetch(const void* data, std::size_t bytes) noexcept {
  const auto* const first = static_cast<const char*>(data);
  for (std::size_t at = 0; at < bytes; at += 64) __builtin_prefetch(first + at, /*write=*/1);
}

/// What is kept of a pending_call.
struct queued_call : noted_call {
  std::uint32_t batch_size = 0;  ///< How many calls were made together with it.
  byte_range output;
  cudaEvent_t event = nullptr;  ///< If not null, it is recorded behind the batch, on `stream`.
  stream_id stream = unknown_stream;
};

/// Carries calls from the thread that makes them to the call_tracker, so that the bookkeeping stays
/// off the call path. The writer is whoever holds the communicator's call lock, and the reader is
/// whoever holds the tracker's mutex. Neither waits for the other.
class call_queue {
 public:
  using batch = array_view<const queued_call>;

  [[nodiscard]] bool has_room(std::size_t count) const noexcept {
    return count <= capacity_ - begun_.load(std::memory_order_relaxed);
  }

  /// For the writer: the host is about to make these calls.
  void begin(call_range calls) noexcept {
    const std::size_t first = begun_.load(std::memory_order_relaxed);
    queued_call* next = slots_.get() + first;
    for (const pending_call& call : calls) {
      static_cast<noted_call&>(*next) = call;
      next->batch_size = static_cast<std::uint32_t>(calls.size);
      next->output = {call.out, call.out_bytes};
      next->event = call.event;
      next->stream = call.stream.id;
      ++next;
    }
    // Sequentially consistent, because the writer looks for a failure next, and a thread that
    // records a failure reads the queue next. At least one of them must see the other.
    begun_.store(first + calls.size);
    prefetch(next, 2 * sizeof(queued_call));
  }

  /// For the writer: the host has made them, and recorded their events.
  void end() noexcept {
    ended_.store(begun_.load(std::memory_order_relaxed), std::memory_order_release);
  }

  /// For the reader: the oldest batch that has begun and has not been popped. Empty if none has.
  [[nodiscard]] batch front() const noexcept {
    if (popped_ == begun_.load()) return {};
    return {&slots_[popped_], slots_[popped_].batch_size};
  }

  [[nodiscard]] bool front_has_ended() const noexcept {
    return popped_ < ended_.load(std::memory_order_acquire);
  }

  void pop() noexcept { popped_ += slots_[popped_].batch_size; }

  /// For a thread that is both writer and reader, once the queue is empty: starts again at the
  /// first slot, with room for `count` calls.
  void rewind(std::size_t count) {
    if (count > capacity_) {
      slots_.reset(new queued_call[2 * count]);
      capacity_ = 2 * count;
    }
    popped_ = 0;
    begun_.store(0, std::memory_order_relaxed);
    ended_.store(0, std::memory_order_relaxed);
  }

 private:
  std::size_t capacity_ = 256;
  std::unique_ptr<queued_call[]> slots_{new queued_call[capacity_]};
  std::atomic<std::size_t> begun_{0};
  std::atomic<std::size_t> ended_{0};
  std::size_t popped_ = 0;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
