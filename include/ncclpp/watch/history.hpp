#pragma once

#include <ncclpp/watch/call_record.hpp>

#include <chrono>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The length of the well-formed UTF-8 sequence of two or more bytes that `raw` starts with, or 0.
inline std::size_t multibyte_length(std::string_view raw) noexcept {
  const auto byte = [&](std::size_t i) {
    return i < raw.size() ? static_cast<unsigned char>(raw[i]) : 0U;
  };
  const unsigned lead = byte(0);
  if (lead < 0xC2 || lead > 0xF4) return 0;
  const unsigned low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const unsigned high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  if (byte(1) < low || byte(1) > high) return 0;
  const std::size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  for (std::size_t i = 2; i < length; ++i) {
    if ((byte(i) & 0xC0U) != 0x80) return 0;
  }
  return length;
}

/// A JSON string, whatever the bytes.
inline std::string json_string(std::string_view raw) {
  std::string out = "\"";
  for (std::size_t step = 1; !raw.empty(); raw.remove_prefix(step)) {
    const auto byte = static_cast<unsigned char>(raw.front());
    step = 1;
    if (byte == '"' || byte == '\\') {
      out += {'\\', raw.front()};
    } else if (byte < 0x20 || byte == 0x7F) {
      out += text("\\u00", byte / 16, "0123456789abcdef"[byte % 16]);
    } else if (byte < 0x80) {
      out += raw.front();
    } else if (const std::size_t length = multibyte_length(raw)) {
      out += raw.substr(0, step = length);
    } else {
      out += "\\ufffd";
    }
  }
  return out + '"';
}

}  // namespace detail

/// A copy of a communicator's flight recorder: its latest 1,024 calls, oldest first.
class call_history {
 public:
  /// The version of both JSON forms. A later one only adds fields.
  static constexpr int format_version = 1;

  /// `failure` is the communicator's report, or empty.
  call_history(std::vector<call_record> calls, int rank, int ranks, int device, std::string failure)
      : calls_(std::move(calls)),
        failure_(std::move(failure)),
        rank_(rank),
        ranks_(ranks),
        device_(device) {}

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
  [[nodiscard]] std::string to_json() const {
    std::string out = '{' + header() + ",\n\"calls\":[";
    for (const call_record& call : calls_) {
      out += detail::text(&call == calls_.data() ? "\n{" : ",\n{", fields(call), '}');
    }
    return out + "\n]}\n";
  }

  /// The calls in Chrome's trace format, which Perfetto opens. Each is an instant, at the time that
  /// the host made it, on a track for the rank.
  [[nodiscard]] std::string to_trace() const {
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

 private:
  [[nodiscard]] std::int64_t unix_microseconds(const call_record& call) const noexcept {
    const auto time = wall_now_.time_since_epoch() - (steady_now_ - call.time);
    return std::chrono::duration_cast<std::chrono::microseconds>(time).count();
  }

  [[nodiscard]] std::string header() const {
    return detail::text(R"("format":"ncclpp-history","version":)", format_version, R"(,"rank":)",
                        rank_, R"(,"size":)", ranks_, R"(,"device":)", device_, R"(,"failure":)",
                        failure_.empty() ? "null" : detail::json_string(failure_));
  }

  [[nodiscard]] std::string fields(const call_record& call) const {
    using detail::json_string;
    const bool has_data = !detail::describe_arguments(call).empty();
    const bool reduces = has_data && call.reduction != reduction_kind::none;
    return detail::text(R"("number":)", call.number, R"(,"operation":")", name_of(call.kind),
                        R"(","count":)", has_data ? call.count : 0, R"(,"type":)",
                        has_data ? json_string(name_of(call.type)) : "null", R"(,"reduction":)",
                        reduces ? json_string(name_of(call.reduction)) : "null", R"(,"peer":)",
                        call.peer < 0 ? "null" : std::to_string(call.peer), R"(,"file":)",
                        json_string(call.where.file), R"(,"line":)", call.where.line,
                        R"(,"time_us":)", unix_microseconds(call), R"(,"state":")",
                        name_of(call.state), '"');
  }

  std::vector<call_record> calls_;
  std::string failure_;
  int rank_;
  int ranks_;
  int device_;
  std::chrono::steady_clock::time_point steady_now_ = std::chrono::steady_clock::now();
  std::chrono::system_clock::time_point wall_now_ = std::chrono::system_clock::now();
};

NCCLPP_END_NAMESPACE
