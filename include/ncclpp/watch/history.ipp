#pragma once

#include <ncclpp/core/json_string.hpp>
#include <ncclpp/watch/history.hpp>

NCCLPP_BEGIN_NAMESPACE

NCCLPP_INLINE std::string call_history::to_json() const {
  std::string out = '{' + header() + ",\n\"calls\":[";
  for (const call_record& call : calls_) {
    out += detail::text(&call == calls_.data() ? "\n{" : ",\n{", fields(call), '}');
  }
  return out + "\n]}\n";
}

NCCLPP_INLINE std::string call_history::to_trace() const {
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

NCCLPP_INLINE std::int64_t call_history::unix_microseconds(const call_record& call) const noexcept {
  const auto time = wall_now_.time_since_epoch() - (steady_now_ - call.time);
  return std::chrono::duration_cast<std::chrono::microseconds>(time).count();
}

NCCLPP_INLINE std::string call_history::header() const {
  return detail::text(R"("format":"ncclpp-history","version":)", format_version, R"(,"rank":)",
                      rank_, R"(,"size":)", ranks_, R"(,"device":)", device_, R"(,"failure":)",
                      failure_.empty() ? "null" : detail::json_string(failure_));
}

NCCLPP_INLINE std::string call_history::fields(const call_record& call) const {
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
