#include <ncclpp/collectives/history.hpp>

#include <fmt/format.h>

#include "parse.hpp"
#include "report.hpp"

namespace doctor::dumps {
namespace {

/// Rows and tracks are the processes and threads of Chrome's format. They count from 1, because
/// Perfetto takes 0 for the kernel's idle task, and no two tracks share a number.
class trace_writer {
 public:
  explicit trace_writer(std::FILE* to) : to_(to) {
    put(fmt::format(R"({{"otherData":{{"format":"{}","version":1}},"traceEvents":[)",
                    joined_trace_format));
  }

  void begin_row(const std::string& name) {
    ++row_;
    describe("process_name", 0, "\"name\":" + ncclpp::detail::json_string(name));
    describe("process_sort_index", 0, fmt::format(R"("sort_index":{})", row_));
  }

  void add_track(const history& read) {
    ++track_;
    describe("thread_name", track_,
             "\"name\":" + ncclpp::detail::json_string(read.name.empty() ? "calls" : read.name));
    ncclpp::detail::trace_track places;
    for (const call& each : read.calls) {
      add_event(fmt::format(R"("name":{},"cat":"ncclpp",{},"pid":{},"tid":{},"args":{})",
                            ncclpp::detail::json_string(*each.operation),
                            places.place(each.time_us, each.gpu_ns), row_, track_, to_json(each)));
    }
  }

  void finish() { put("\n]}\n"); }

 private:
  void put(const std::string& text) { (void)std::fwrite(text.data(), 1, text.size(), to_); }

  void add_event(const std::string& fields) {
    put(std::exchange(separator_, ",\n{") + fields + '}');
  }

  void describe(const char* what, int track, const std::string& arguments) {
    add_event(fmt::format(R"("name":"{}","ph":"M","pid":{},"tid":{},"args":{{{}}})", what, row_,
                          track, arguments));
  }

  std::FILE* to_;
  const char* separator_ = "\n{";
  int row_ = 0;
  int track_ = 0;
};

}  // namespace

void write_trace(const std::vector<diagnosis>& worlds, std::FILE* to) {
  trace_writer trace{to};
  for (const diagnosis& each : worlds) {
    const world& of = *each.of;
    for (const auto& [rank, histories] : of.ranks) {
      const history& first = *histories.front();
      std::string name = fmt::format("rank {}", rank);
      if (first.pid != 0) name += fmt::format(" ({}, pid {})", first.host, first.pid);
      if (worlds.size() > 1) name += " of " + (of.id.empty() ? *of.files.begin() : of.id);
      trace.begin_row(name);
      for (const history* read : histories) trace.add_track(*read);
    }
  }
  trace.finish();
}

}  // namespace doctor::dumps
