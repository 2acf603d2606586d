#pragma once

#include <ncclpp/core/access.hpp>
#include <ncclpp/watch/call_record.hpp>

#include <chrono>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

NCCLPP_BEGIN_NAMESPACE

/// A copy of a communicator's flight recorder: its latest 1,024 calls, oldest first.
class call_history {
 public:
  /// The version of both JSON forms. A later one only adds fields.
  static constexpr int format_version = 1;

  /// @{
  /// As for a vector.
  [[nodiscard]] std::size_t size() const noexcept { return calls_.size(); }
  [[nodiscard]] bool empty() const noexcept { return calls_.empty(); }
  [[nodiscard]] const call_record& operator[](std::size_t i) const noexcept { return calls_[i]; }
  [[nodiscard]] const call_record& front() const noexcept { return calls_.front(); }
  [[nodiscard]] const call_record& back() const noexcept { return calls_.back(); }
  [[nodiscard]] auto begin() const noexcept { return calls_.begin(); }
  [[nodiscard]] auto end() const noexcept { return calls_.end(); }
  /// @}

  /// The calls as a JSON document.
  [[nodiscard]] std::string to_json() const;

  /// The calls in Chrome's trace format, which Perfetto opens. Each is an instant, at the time that
  /// the host made it, on a track for the rank.
  [[nodiscard]] std::string to_trace() const;

 private:
  friend detail::access;

  /// `failure` is the communicator's report, or empty.
  call_history(std::vector<call_record> calls, int rank, int ranks, int device, std::string failure)
      : calls_(std::move(calls)),
        failure_(std::move(failure)),
        rank_(rank),
        ranks_(ranks),
        device_(device) {}

  [[nodiscard]] std::int64_t unix_microseconds(const call_record& call) const noexcept;

  [[nodiscard]] std::string header() const;

  [[nodiscard]] std::string fields(const call_record& call) const;

  std::vector<call_record> calls_;
  std::string failure_;
  int rank_;
  int ranks_;
  int device_;
  std::chrono::steady_clock::time_point steady_now_ = std::chrono::steady_clock::now();
  std::chrono::system_clock::time_point wall_now_ = std::chrono::system_clock::now();
};

NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/watch/history.ipp>
#endif
