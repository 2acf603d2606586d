#pragma once

#include <ncclpp/core/prefetch.hpp>
#include <ncclpp/watch/gate.hpp>
#include <ncclpp/watch/progress.hpp>

#include <algorithm>
#include <atomic>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The events that mark a communicator's calls, and the only place that asks CUDA about them.
/// Every function needs the communicator's GPU to be current.
class event_pool {
 public:
  event_pool(const cuda_table& cuda, progress& marks) noexcept : cuda_(cuda), progress_(marks) {}

  /// Makes sure that `count` events can be taken. It never waits for one: the pool grows with the
  /// queue. One thread at a time, as for take().
  void reserve(std::size_t count, const error_context& context) {
    if (stock_.size() < count) restock(count, context);
    if (count > 0) prefetch(stock_.back(), event_size);
  }

  /// Makes the events that are free again the next to be taken, while they are still in the caches.
  void recycle() { progress_.collect_events(stock_, all_.size()); }

  cudaEvent_t take() noexcept {
    cudaEvent_t event = stock_.back();
    stock_.pop_back();
    return event;
  }

  /// Retires the marks up to `newest` that have been reached. Unless `thorough`, it asks only about
  /// the last of each stream. Any thread may, in relaxed capture mode. Returns CUDA's first error.
  [[nodiscard]] cudaError_t poll(bool thorough, ticket newest = any_ticket) {
    const gate::pass inside{gate_};
    if (!inside) return cudaSuccess;
    for (std::size_t lane = 0, lanes = progress_.lane_count(); lane < lanes; ++lane) {
      // The newest first, then by halves. An event may be reused between picking and asking, but
      // only after its mark has retired.
      auto point = progress_.pick(lane, {0, newest}, /*newest=*/true);
      progress::interval unknown{0, point ? point->number : 0};
      while (point) {
        const cudaError_t code = cuda_.cudaEventQuery(point->event);
        if (code == cudaSuccess) {
          unknown.low = point->number;
        } else if (code == cudaErrorNotReady) {
          unknown.high = point->number - 1;
        } else {
          return code;
        }
        if (!thorough || unknown.low >= unknown.high) break;
        point = progress_.pick(lane, unknown, /*newest=*/false);
      }
      if (unknown.low != 0) progress_.retire(lane, unknown.low);
    }
    return cudaSuccess;
  }

  /// The GPU's sticky error, if it has one. Any thread may ask, in relaxed capture mode.
  [[nodiscard]] cudaError_t sticky_error() {
    const gate::pass inside{gate_};
    cudaEvent_t event = any_event_;
    const cudaError_t code = inside && event != nullptr ? cuda_.cudaEventQuery(event) : cudaSuccess;
    return is_sticky(code) ? code : cudaSuccess;
  }

  /// Once no call can be made any more.
  void destroy() noexcept {
    gate_.close();
    poll_until([this] { return gate_.empty(); });
    for (cudaEvent_t event : all_) succeeded(cuda_, cuda_.cudaEventDestroy(event));
    all_.clear();
  }

 private:
  // Large enough that a caller who has to poll does so rarely.
  static constexpr std::size_t first_size = 256;
  // A handle points at about this much of the driver's memory. Each queued call has an event of its
  // own, and recording one that has left the caches takes more than twice as long.
  static constexpr std::size_t event_size = 512;

  NCCLPP_COLD void restock(std::size_t count, const error_context& context) {
    progress_.collect_events(stock_, all_.size());
    const auto enough = [&] { return stock_.size() >= (std::max)(count, all_.size() / 4); };
    if (enough()) return;
    const relaxed_capture relaxed{cuda_};
    check(cuda_, poll(/*thorough=*/true), "cudaEventQuery", context);
    progress_.collect_events(stock_, all_.size());
    if (enough()) return;

    const std::size_t size = (std::max)({first_size, all_.size() * 3 / 2, all_.size() + count});
    all_.reserve(size);
    stock_.reserve(size);
    progress_.collect_events(stock_, size);
    while (all_.size() < size) {
      cudaEvent_t event = nullptr;
      NCCLPP_CALL(cuda_, context, cudaEventCreateWithFlags, &event, cudaEventDisableTiming);
      all_.push_back(event);
      stock_.push_back(event);
    }
    any_event_ = all_.front();
  }

  const cuda_table& cuda_;
  progress& progress_;
  gate gate_;
  std::atomic<cudaEvent_t> any_event_{nullptr};
  std::vector<cudaEvent_t> all_;
  std::vector<cudaEvent_t> stock_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
