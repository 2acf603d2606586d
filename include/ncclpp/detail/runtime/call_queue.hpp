#pragma once

#include <ncclpp/detail/call/pending_call.hpp>

#include <algorithm>
#include <atomic>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// If a function that only prefetches is not inlined early, g++ drops the call.
template <std::size_t Bytes>
[[gnu::always_inline]] inline void prefetch_for_writing(const void* start) noexcept {
  __builtin_prefetch(start, /*write=*/1);
  if constexpr (Bytes > 64) {
    const std::uintptr_t next = reinterpret_cast<std::uintptr_t>(start) + 64;
    prefetch_for_writing<Bytes - 64>(reinterpret_cast<const void*>(next));
  }
}

/// Carries calls from the thread that makes them to the call_tracker, so that the bookkeeping stays
/// off the call path. The writer is whoever holds the communicator's call lock, and the reader is
/// whoever holds the tracker's mutex. Neither waits for the other.
class call_queue {
 public:
  /// The queue's copy of a batch. The calls are the reader's until it pops them.
  using batch = array_view<queued_call>;

  /// For the writer: starts to fetch the slots that begin() will fill with a call or two.
  [[gnu::always_inline]] void prefetch() const noexcept {
    prefetch_for_writing<2 * sizeof(queued_call) + 64>(begun_.load(std::memory_order_relaxed));
  }

  /// For the writer: publishes calls that the host is about to make. Returns false, and publishes
  /// nothing, if they do not fit.
  [[nodiscard]] bool begin(call_range calls) noexcept {
    queued_call* next = begun_.load(std::memory_order_relaxed);
    const pending_call* call = calls.begin();
    do {
      if (NCCLPP_UNLIKELY(next == limit_)) return false;
      *next++ = static_cast<const queued_call&>(*call);
    } while (++call != calls.end());
    // Sequentially consistent, because the writer looks for a failure next, and a thread that
    // records a failure reads the queue next. At least one of them must see the other.
    begun_.store(next);
    return true;
  }

  /// For the writer: the host has made them, and recorded their events.
  void end() noexcept {
    ended_.store(begun_.load(std::memory_order_relaxed), std::memory_order_release);
  }

  /// For the reader: the oldest batch that has begun and has not been popped. Empty if none has.
  [[nodiscard]] batch front() const noexcept {
    queued_call* const begun = begun_.load();
    queued_call* last = popped_;
    while (last != begun && (last == popped_ || !last->starts_batch)) ++last;
    return {popped_, last};
  }

  [[nodiscard]] bool has_ended(batch calls) const noexcept {
    return calls.end() <= ended_.load(std::memory_order_acquire);
  }

  void pop(batch calls) noexcept { popped_ = calls.end(); }

  /// For a thread that is both writer and reader, once the queue is empty: starts again at the
  /// first slot, with room for `count` calls.
  void rewind(std::size_t count) {
    if (count > slots_.size()) slots_ = lean_vector<queued_call>((std::max)(2 * count, least_size));
    popped_ = slots_.data();
    limit_ = popped_ + slots_.size();
    begun_.store(popped_, std::memory_order_relaxed);
    ended_.store(popped_, std::memory_order_relaxed);
  }

 private:
  static constexpr std::size_t least_size = 256;

  std::atomic<queued_call*> begun_{nullptr};
  std::atomic<queued_call*> ended_{nullptr};
  queued_call* limit_ = nullptr;
  queued_call* popped_ = nullptr;
  lean_vector<queued_call> slots_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
