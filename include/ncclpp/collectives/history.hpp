#pragma once

#include <ncclpp/collectives/call_record.hpp>
#include <ncclpp/detail/base/json_string.hpp>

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

inline std::string call_history::to_json() const {
  std::string out = '{' + header() + ",\n\"calls\":[";
  for (const call_record& call : calls_) {
    out += detail::text(&call == calls_.data() ? "\n{" : ",\n{", fields(call), '}');
  }
  return out + "\n]}\n";
}

inline std::string call_history::to_trace() const {
  const std::string track = detail::text(R"("pid":)", rank_, R"(,"tid":0)");
  std::string out = detail::text(R"({"otherData":{)", header(), "},\n\"traceEvents\":[\n",
                                 R"({"name":"process_name","ph":"M",)", track,
                                 R"(,"args":{"name":"rank )", rank_, "\"}}");
  for (const call_record& call : calls_) {
    out += detail::text(",\n", R"({"name":")", name_of(call.kind),
                        R"(","cat":"ncclpp","ph":"i","s":"t",)", track, R"(,"ts":)",
                        unix_microseconds(call), R"(,"args":{)", fields(call), "}}");
  }
  return out + "\n]}\n";
}

inline std::int64_t call_history::unix_microseconds(const call_record& call) const noexcept {
  const auto time = wall_now_.time_since_epoch() - (steady_now_ - call.time);
  return std::chrono::duration_cast<std::chrono::microseconds>(time).count();
}

inline std::string call_history::header() const {
  return detail::text(R"("format":"ncclpp-history","version":)", format_version, R"(,"rank":)",
                      rank_, R"(,"size":)", ranks_, R"(,"device":)", device_, R"(,"failure":)",
                      failure_.empty() ? "null" : detail::json_string(failure_));
}

inline std::string call_history::fields(const call_record& call) const {
  using detail::json_string;
  const bool has_data = detail::has_data(call.kind);
  const bool reduces = has_data && call.reduction != reduction_kind::none;
  return detail::text(
      R"("number":)", call.number, R"(,"operation":")", name_of(call.kind), R"(","count":)",
      has_data ? call.count : 0, R"(,"type":)", has_data ? json_string(name_of(call.type)) : "null",
      R"(,"reduction":)", reduces ? json_string(name_of(call.reduction)) : "null", R"(,"peer":)",
      call.peer < 0 ? "null" : std::to_string(call.peer), R"(,"file":)",
      json_string(call.where.file), R"(,"line":)", call.where.line, R"(,"time_us":)",
      unix_microseconds(call), R"(,"state":")", name_of(call.state), '"');
}

NCCLPP_END_NAMESPACE
