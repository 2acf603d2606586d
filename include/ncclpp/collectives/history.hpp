#pragma once

#include <ncclpp/collectives/call_record.hpp>
#include <ncclpp/detail/base/json_string.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Which rank of which communicator a history is of, and how that was doing.
struct history_source {
  int rank = 0;
  int size = 0;
  int device = 0;
  std::string failure;  ///< Its report, or empty.
  std::vector<int> world_suspects;
  std::string name;
  std::uint64_t id = 0;     ///< Equal on its ranks, or 0 if they have none in common.
  std::uint64_t world = 0;  ///< The `id` of its world.
  int world_rank = 0;
  std::vector<int> members;  ///< The world rank of each rank. Empty if unknown.
  std::string host;
  int pid = 0;
  std::chrono::nanoseconds waited{};  ///< See world_member::waited.
};

/// Sixteen hexadecimal digits.
inline std::string hexadecimal(std::uint64_t value) {
  std::string digits;
  for (int shift = 60; shift >= 0; shift -= 4) digits += "0123456789abcdef"[(value >> shift) & 15U];
  return digits;
}

/// An id is a string, because many readers of JSON would round a number of 64 bits.
inline std::string json_id(std::uint64_t id) {
  return id == 0 ? "null" : json_string(hexadecimal(id));
}

inline std::string json_ranks(const std::vector<int>& ranks) {
  std::string out = "[";
  for (const int rank : ranks) out += text(out.size() > 1 ? "," : "", rank);
  return out + ']';
}

/// Places the calls of one rank and communicator on a track of a trace, oldest first.
///
/// Only the duration of a call is measured on the GPU, and slices on a track must not overlap. So a
/// slice begins when the host made the call or when the slice before it ends, whichever is later.
class trace_track {
 public:
  /// The fields of the call's event that say when it was. Zero `gpu_ns` makes it an instant.
  std::string place(std::int64_t made_us, std::int64_t gpu_ns) {
    if (gpu_ns <= 0) return text(R"("ph":"i","s":"t","ts":)", made_us);
    const bool same_group = made_us == made_us_ && gpu_ns == gpu_ns_;
    if (!same_group) start_us_ = made_us > end_us_ ? made_us : end_us_;
    made_us_ = made_us;
    gpu_ns_ = gpu_ns;
    end_us_ = start_us_ + (gpu_ns + 999) / 1000;
    return text(R"("ph":"X","ts":)", start_us_, R"(,"dur":)", gpu_ns / 1000, '.',
                std::to_string(1000 + gpu_ns % 1000).substr(1));
  }

 private:
  // Of the last slice.
  std::int64_t made_us_ = 0;
  std::int64_t gpu_ns_ = 0;
  std::int64_t start_us_ = 0;
  std::int64_t end_us_ = 0;
};

}  // namespace detail

/// A copy of a communicator's flight recorder: its latest calls, oldest first. There are at most
/// options::history_size.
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

  /// The calls as a JSON document, which also says whose they are.
  [[nodiscard]] std::string to_json() const;

  /// The same in Chrome's trace format, which Perfetto opens. A call with a call_record::gpu_time
  /// is a slice of that length. Any other is an instant, at the time that the host made it.
  [[nodiscard]] std::string to_trace() const;

 private:
  friend detail::access;

  call_history(std::vector<call_record> calls, detail::history_source source)
      : calls_(std::move(calls)), source_(std::move(source)) {}

  [[nodiscard]] std::int64_t unix_microseconds(const call_record& call) const noexcept;

  [[nodiscard]] std::string header() const;

  [[nodiscard]] std::string fields(const call_record& call) const;

  std::vector<call_record> calls_;
  detail::history_source source_;
  std::chrono::steady_clock::time_point steady_now_ = std::chrono::steady_clock::now();
  std::chrono::system_clock::time_point wall_now_ = std::chrono::system_clock::now();
};

inline std::string call_history::to_json() const {
  std::string out = '{' + header() + ",\n\"calls\":[";
  for (const call_record& call : calls_) {
    out += detail::text(&call == calls_.data() ? "\n{" : ",\n{", fields(call), '}');
  }
  out += "\n]}\n";
  return out;
}

inline std::string call_history::to_trace() const {
  const std::string where = detail::text(R"("pid":)", source_.rank, R"(,"tid":0)");
  std::string out = detail::text(R"({"otherData":{)", header(), "},\n\"traceEvents\":[\n",
                                 R"({"name":"process_name","ph":"M",)", where,
                                 R"(,"args":{"name":"rank )", source_.rank, "\"}}");
  detail::trace_track track;
  for (const call_record& call : calls_) {
    out += detail::text(",\n", R"({"name":")", name_of(call.kind), R"(","cat":"ncclpp",)",
                        track.place(unix_microseconds(call), call.gpu_time.count()), ',', where,
                        R"(,"args":{)", fields(call), "}}");
  }
  out += "\n]}\n";
  return out;
}

inline std::int64_t call_history::unix_microseconds(const call_record& call) const noexcept {
  const auto time = wall_now_.time_since_epoch() - (steady_now_ - call.time);
  return std::chrono::duration_cast<std::chrono::microseconds>(time).count();
}

NCCLPP_COLD inline std::string call_history::header() const {
  using detail::json_id, detail::json_ranks, detail::json_string;
  const detail::history_source& of = source_;
  // clang-format off
  return detail::text(
      R"("format":"ncclpp-history","version":)", format_version,
      R"(,"rank":)", of.rank,
      R"(,"size":)", of.size,
      R"(,"device":)", of.device,
      R"(,"failure":)", of.failure.empty() ? "null" : json_string(of.failure),
      R"(,"world_suspects":)", json_ranks(of.world_suspects),
      R"(,"name":)", json_string(of.name),
      R"(,"id":)", json_id(of.id),
      R"(,"world":)", json_id(of.world),
      R"(,"world_rank":)", of.world_rank,
      R"(,"members":)", of.members.empty() ? "null" : json_ranks(of.members),
      R"(,"host":)", json_string(of.host),
      R"(,"pid":)", of.pid,
      R"(,"waited_us":)", of.waited.count() / 1000);
  // clang-format on
}

NCCLPP_COLD inline std::string call_history::fields(const call_record& call) const {
  using detail::json_string;
  const bool has_data = detail::has_data(call.kind);
  const bool reduces = has_data && call.reduction != reduction_kind::none;
  return detail::text(
      R"("number":)", call.number, R"(,"operation":")", name_of(call.kind), R"(","count":)",
      has_data ? call.count : 0, R"(,"type":)", has_data ? json_string(name_of(call.type)) : "null",
      R"(,"reduction":)", reduces ? json_string(name_of(call.reduction)) : "null", R"(,"peer":)",
      call.peer < 0 ? "null" : std::to_string(call.peer), R"(,"file":)",
      json_string(call.where.file), R"(,"line":)", call.where.line, R"(,"time_us":)",
      unix_microseconds(call), R"(,"state":")", name_of(call.state), R"(","gpu_time_ns":)",
      call.gpu_time.count() == 0 ? "null" : std::to_string(call.gpu_time.count()));
}

NCCLPP_END_NAMESPACE
