#pragma once

#include <ncclpp/detail/base/clock.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Gives calls their time. Between two NCCL calls, reading steady_clock costs a third as much as
/// the marker does, so for a millisecond after each reading this counts processor cycles
/// instead. The result stays within a microsecond of steady_clock. Not thread-safe.
class call_clock {
 public:
  [[nodiscard]] clock::time_point now() noexcept {
    note_begin();
    return began();
  }

  /// A call begins.
  void note_begin() noexcept { began_ = cycles(); }

  /// The time of the last note_begin(), or a moment later.
  [[nodiscard]] clock::time_point began() noexcept {
    const std::uint64_t elapsed = began_ - read_cycles_;
    if (NCCLPP_UNLIKELY(elapsed >= window_)) return read();
    return read_time_ + std::chrono::nanoseconds{elapsed * ns_per_cycle_ >> fraction_bits};
  }

  /// A call has ended.
  void note_end() noexcept { ended_ = cycles(); }

  /// Whether note_begin() came so soon after note_end() that no kernel can have been launched in
  /// between. That takes two microseconds or more, and this allows 0.8. False if it is not known.
  [[nodiscard]] bool is_back_to_back() const noexcept { return began_ - ended_ < shortest_launch_; }

 private:
  static constexpr int fraction_bits = 32;  // Of ns_per_cycle_.
  static constexpr std::uint64_t window_ns = 1'000'000;
  static constexpr std::uint64_t longest_reading = 512;  // In cycles.

  /// Where there is no cycle counter, no rate is ever found and every call reads steady_clock.
  static std::uint64_t cycles() noexcept {
#ifdef __x86_64__
    return __builtin_ia32_rdtsc();
#else
    return 0;
#endif
  }

  NCCLPP_FLAT clock::time_point read() noexcept {
    const std::uint64_t before = cycles();
    read_time_ = clock::now();
    read_cycles_ = cycles();
    window_ = 0;
    // If the thread was held up in between, the two readings are not of the same moment.
    if (read_cycles_ - before > longest_reading) return read_time_;

    // The rate is measured again and again, over at least a millisecond and at most a second.
    const auto span = static_cast<std::uint64_t>((read_time_ - rate_time_).count());
    if (span >= 1'000'000) {
      if (span <= 1'000'000'000 && read_cycles_ > rate_cycles_) {
        ns_per_cycle_ = (span << fraction_bits) / (read_cycles_ - rate_cycles_);
      }
      rate_time_ = read_time_;
      rate_cycles_ = read_cycles_;
    }
    if (ns_per_cycle_ != 0) window_ = (window_ns << fraction_bits) / ns_per_cycle_;
    shortest_launch_ = window_ / 1280;
    return read_time_;
  }

  std::uint64_t began_ = 0;
  std::uint64_t ended_ = 0;
  // In cycles. Unlike window_, it outlasts a reading that was held up.
  std::uint64_t shortest_launch_ = 0;
  std::uint64_t read_cycles_ = 0;
  std::uint64_t window_ = 0;  // For how many cycles the last reading may be used.
  std::uint64_t ns_per_cycle_ = 0;
  clock::time_point read_time_;
  clock::time_point rate_time_;
  std::uint64_t rate_cycles_ = 0;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
