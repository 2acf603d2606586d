#pragma once

#include <ncclpp/detail/runtime/call_tracker.hpp>

#include <algorithm>
#include <atomic>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The events that serve as a communicator's markers, and the only place that asks CUDA about them.
/// Every function needs the communicator's GPU to be current.
class event_pool {
 public:
  /// With `timed`, the time from each start marker to its marker goes to the tracker.
  event_pool(const cuda_table& cuda, call_tracker& calls, bool timed) noexcept
      : cuda_(cuda), calls_(calls), timed_(timed) {}

  /// How many events can be taken. This and the next four functions need the call lock.
  [[nodiscard]] std::size_t available() const noexcept { return stock_.size(); }

  void prefetch() const noexcept { __builtin_prefetch(stock_.data() + stock_.size()); }

  /// Makes at least `count` available. It never waits for one: the pool grows instead.
  NCCLPP_COLD void restock(std::size_t count, const error_context& context) {
    const auto enough = [&] { return stock_.size() >= (std::max)(count, all_.size() / 4); };
    recycle();
    if (enough()) return;

    const relaxed_capture relaxed{cuda_};
    check(cuda_, poll(/*thorough=*/true), "cudaEventQuery", context);
    recycle();
    if (enough()) return;

    const std::size_t size =
        (std::max)(first_size, all_.size() + (std::max)(all_.size() / 2, count));
    all_.reserve(size);
    stock_.reserve(size);
    calls_.collect_events(stock_, size);
    while (all_.size() < size) {
      cudaEvent_t event = nullptr;
      NCCLPP_CALL(cuda_, context, cudaEventCreateWithFlags, &event,
                  timed_ ? cudaEventDefault : cudaEventDisableTiming);
      all_.push_back(event);
      stock_.push_back(event);
    }
    any_event_ = all_.front();
  }

  /// Makes the events that are free again the next to be taken, while they are still in the caches.
  void recycle() { calls_.collect_events(stock_, all_.size()); }

  cudaEvent_t take() noexcept {
    cudaEvent_t event = stock_.back();
    stock_.pop_back();
    return event;
  }

  /// Starts to fetch an event that is about to be recorded.
  [[gnu::always_inline]] static void prefetch(cudaEvent_t event) noexcept {
    prefetch_for_writing<event_size>(event);
  }

  /// Retires the markers up to `newest` that have been reached. Unless `thorough`, it asks only
  /// about the last of each stream. Any thread may call it, in relaxed capture mode. Returns CUDA's
  /// first error.
  [[nodiscard]] cudaError_t poll(bool thorough, marker_id newest = any_marker) {
    const gate::guard events_exist{gate_};
    if (!events_exist) return cudaSuccess;
    for (std::size_t stream = 0, count = calls_.stream_count(); stream < count; ++stream) {
      // A binary search that starts at the newest. An event can be reused between pick() and the
      // query, but only once its marker has been retired, so the answer then does not matter.
      call_tracker::candidate asked = calls_.pick(stream, 0, newest, /*newest=*/true);
      marker_id reached = 0;
      for (marker_id possible = asked.id; asked.event != nullptr;) {
        const cudaError_t code = cuda_.cudaEventQuery(asked.event);
        if (code == cudaSuccess) {
          reached = asked.id;
        } else if (code == cudaErrorNotReady) {
          possible = asked.id - 1;
        } else {
          return code;
        }
        if (!thorough || reached >= possible) break;
        asked = calls_.pick(stream, reached, possible, /*newest=*/false);
      }
      if (timed_) measure(stream, reached);
      if (reached != 0) calls_.retire(stream, reached);
    }
    return cudaSuccess;
  }

  /// Finds out whether the GPU has reached the oldest call on each stream. Any thread may call it,
  /// in relaxed capture mode. Returns CUDA's first error.
  [[nodiscard]] cudaError_t poll_starts() {
    const gate::guard events_exist{gate_};
    for (std::size_t stream = 0; events_exist && stream < calls_.stream_count(); ++stream) {
      const call_tracker::candidate oldest = calls_.first_between(stream, 0, any_marker);
      if (oldest.start == nullptr) continue;
      const cudaError_t code = cuda_.cudaEventQuery(oldest.start);
      if (code != cudaSuccess && code != cudaErrorNotReady) return code;
      calls_.note_progress(
          stream, oldest.id,
          code == cudaSuccess ? call_progress::reached : call_progress::not_reached);
    }
    return cudaSuccess;
  }

  /// Whether a marker on that stream, or on any, has yet to be reached. This also holds after a
  /// failure. Any thread may ask, in relaxed capture mode.
  [[nodiscard]] bool any_unreached(stream_id only) noexcept {
    const gate::guard events_exist{gate_};
    for (std::size_t stream = 0; events_exist && stream < calls_.stream_count(); ++stream) {
      const call_tracker::candidate last = calls_.newest_on(stream);
      if (last.event == nullptr || (only != unknown_stream && only != last.stream)) continue;
      const cudaError_t code = NCCLPP_TRY(cuda_, cuda_.cudaEventQuery(last.event));
      // At exit, nothing that waits for this should go on to free.
      if (code == cudaErrorNotReady || code == cudaErrorCudartUnloading) return true;
    }
    return false;
  }

  /// Makes `stream`, on any GPU, wait for a marker's event. If that has been reused meanwhile, the
  /// stream only waits for a later call.
  [[nodiscard]] cudaError_t make_wait(cudaStream_t stream, cudaEvent_t event) noexcept {
    const gate::guard events_exist{gate_};
    return events_exist ? cuda_.cudaStreamWaitEvent(stream, event, 0U) : cudaSuccess;
  }

  /// The GPU's sticky error, if it has one. Any thread may ask, in relaxed capture mode.
  [[nodiscard]] cudaError_t sticky_error() {
    const gate::guard events_exist{gate_};
    cudaEvent_t event = any_event_;
    if (!events_exist || event == nullptr) return cudaSuccess;
    const cudaError_t code = cuda_.cudaEventQuery(event);
    return is_sticky(code) ? code : cudaSuccess;
  }

  /// Only once no call can be made any more. After a reset of the GPU, the events are `dead`.
  void destroy(bool dead) noexcept {
    gate_.close_and_wait();
    if (dead) all_.clear();
    for (cudaEvent_t event : all_) succeeded(cuda_, cuda_.cudaEventDestroy(event));
    all_.clear();
  }

 private:
  NCCLPP_COLD void measure(std::size_t stream, marker_id reached) {
    for (auto each = calls_.first_between(stream, 0, reached); each.event != nullptr;
         each = calls_.first_between(stream, each.id, reached)) {
      float ms = 0;
      if (each.start == nullptr ||
          NCCLPP_TRY(cuda_, cuda_.cudaEventElapsedTime(&ms, each.start, each.event)) !=
              cudaSuccess) {
        continue;
      }
      // At least 1, because zero stands for unknown.
      const auto ns = static_cast<std::int64_t>(static_cast<double>(ms) * 1e6);
      calls_.note_gpu_time(stream, each.id, std::chrono::nanoseconds{ns > 0 ? ns : 1});
    }
  }

  // Large enough that a caller seldom runs out, and has to poll.
  static constexpr std::size_t first_size = 256;
  // A handle points at about this much of the driver's memory. Recording an event takes more than
  // twice as long if that memory has left the caches, so it is fetched while NCCL works.
  static constexpr std::size_t event_size = 768;

  lean_vector<cudaEvent_t> stock_;
  lean_vector<cudaEvent_t> all_;
  const cuda_table& cuda_;
  call_tracker& calls_;
  const bool timed_;
  alignas(64) gate gate_;  // The probe writes it, so it is kept out of the call path's cache line.
  std::atomic<cudaEvent_t> any_event_{nullptr};
};

}  // namespace detail
NCCLPP_END_NAMESPACE
