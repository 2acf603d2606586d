#include "sweep.hpp"

#include "measurement.hpp"

#include <numeric>

namespace bench {
namespace {

constexpr const char* trial_columns = "{:>12}  {:>12}  {:>8}  {:>6}  {:>6}";
constexpr const char* result_columns = "  {:>7}  {:>6}  {:>6}  {:>6}";
constexpr const char* comparison_columns = "  {:>7}  {:>6}  {:>6}";

/// As many decimals as fit, up to two.
std::string fitted(double value, std::size_t width) {
  for (const int decimals : {2, 1}) {
    std::string text = fmt::format("{:.{}f}", value, decimals);
    if (text.size() <= width) return text;
  }
  return fmt::format("{:.0f}", value);
}

/// In GB/s, where G is 10^9.
double algorithm_bandwidth(const trial& run, const measurement& m) {
  return static_cast<double>(run.bytes()) / m.time_us / 1e3;
}

double bus_bandwidth(const trial& run, const measurement& m) {
  return algorithm_bandwidth(run, m) * run.bus_factor();
}

std::string result_cells(const trial& run, const std::optional<measurement>& m) {
  if (!m) return fmt::format(result_columns, "N/A", "N/A", "N/A", "N/A");
  return fmt::format(result_columns, fitted(m->time_us, 7), fitted(algorithm_bandwidth(run, *m), 6),
                     fitted(bus_bandwidth(run, *m), 6),
                     m->wrong ? std::to_string(*m->wrong) : "N/A");
}

std::string comparison_cells(const std::optional<measurement>& m) {
  if (!m || !m->ratio || !m->raw_time_us)
    return fmt::format(comparison_columns, "N/A", "N/A", "N/A");
  return fmt::format(comparison_columns, fitted(*m->raw_time_us, 7),
                     fmt::format("{:.3f}", m->ratio->median),
                     fmt::format("{:.3f}", m->ratio->high - m->ratio->low));
}

json result_json(const trial& run, const std::optional<measurement>& m) {
  if (!m) return {};
  return json::object({{"time_us", m->time_us},
                       {"algbw", algorithm_bandwidth(run, *m)},
                       {"busbw", bus_bandwidth(run, *m)},
                       {"wrong", m->wrong},
                       {"raw_time_us", m->raw_time_us},
                       {"ratio", m->ratio}});
}

class sweep {
 public:
  sweep(world& ranks, const arguments& chosen) : world_(ranks), chosen_(chosen) {
    if (chosen.root >= ranks.size()) {
      throw bad_usage{fmt::format("-r {}: the ranks are 0 to {}", *chosen.root, ranks.size() - 1)};
    }
    for (const local_rank& each : ranks.local()) {
      for (auto* buffers : {&inputs_, &outputs_}) {
        nc::fill_zero(buffers->emplace_back(each.comm->device(), chosen.max_bytes),
                      each.comm->stream());
      }
    }
  }

  sweep_result run() {
    if (world_.size() == 1) world_.say("# With one rank no data leaves the GPU.\n#");
    const std::vector<nc::datatype> types = usable_types();
    std::size_t all_wrong = 0;
    for (const collective& what : chosen_.collectives) {
      print_heading(what);
      wrong_ = 0;
      bus_bandwidths_.clear();
      for (const nc::datatype type : types) {
        for (const nc::reduction_kind op : ops_of(what)) {
          for (const int root : roots_of(what)) run_sizes({what, type, op, root, world_.size(), 0});
        }
      }
      print_summary();
      all_wrong += wrong_;
    }
    return {rows_, all_wrong};
  }

 private:
  /// A type that was asked for by name is tried in any case, so that the error says why not.
  [[nodiscard]] std::vector<nc::datatype> usable_types() const {
    std::vector<nc::datatype> types = chosen_.types;
    if (types.size() == 1) return types;
    int generation = 0;
    check(cudaDeviceGetAttribute(&generation, cudaDevAttrComputeCapabilityMajor,
                                 world_.local().front().comm->device().index()));
    if (world_.across_processes(generation, nc::min) < 9 || nc::nccl_version() < 22400) {
      world_.say("# Skipping f8e4m3 and f8e5m2, which need NCCL 2.24 and compute capability 9.\n#");
      types.erase(std::find(types.begin(), types.end(), nc::datatype::float8_e4m3), types.end());
    }
    return types;
  }

  [[nodiscard]] std::vector<nc::reduction_kind> ops_of(const collective& what) const {
    return what.is(collective::reduces) ? chosen_.ops : std::vector{nc::reduction_kind::none};
  }

  [[nodiscard]] std::vector<int> roots_of(const collective& what) const {
    if (!what.is(collective::rooted)) return {-1};
    if (chosen_.root) return {*chosen_.root};
    std::vector<int> all(static_cast<std::size_t>(world_.size()));
    std::iota(all.begin(), all.end(), 0);
    return all;
  }

  void run_sizes(trial run) {
    for (std::optional size = chosen_.min_bytes; size; size = chosen_.size_after(*size)) {
      run.requested_bytes = *size;
      const std::optional<measurement> apart = measure_placed(run, false);
      const std::optional<measurement> in_place = measure_placed(run, true);

      std::string line = fmt::format(trial_columns, run.bytes(), run.count(), run.type_name(),
                                     nc::name_of(run.op), run.root);
      line += result_cells(run, apart) + result_cells(run, in_place);
      if (chosen_.compare) line += comparison_cells(apart) + comparison_cells(in_place);
      world_.say(line);
      rows_.push_back(json::object({{"collective", std::string{run.what.name}},
                                    {"bytes", run.bytes()},
                                    {"count", run.count()},
                                    {"type", std::string{run.type_name()}},
                                    {"op", std::string{nc::name_of(run.op)}},
                                    {"root", run.root},
                                    {"out_of_place", result_json(run, apart)},
                                    {"in_place", result_json(run, in_place)}}));
    }
  }

  std::optional<measurement> measure_placed(const trial& run, bool in_place) {
    if (in_place && run.what.is(collective::never_in_place)) return std::nullopt;
    const std::size_t elements = chosen_.max_bytes / run.element_bytes();
    std::vector<call> calls;
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      calls.emplace_back(run, world_.local()[i],
                         nc::any_span{inputs_[i].data(), elements, run.type},
                         nc::any_span{outputs_[i].data(), elements, run.type}, in_place);
    }
    const measurement result = measure(world_, chosen_, calls);
    wrong_ += result.wrong.value_or(0);
    bus_bandwidths_.push_back(bus_bandwidth(run, result));
    return result;
  }

  void print_heading(const collective& what) const {
    const auto say = [&](std::string first, const std::string& result,
                         const std::string& comparison) {
      first.front() = '#';
      world_.say(first + result + result + (chosen_.compare ? comparison + comparison : ""));
    };
    world_.say(fmt::format("# Collective test starting: {}", what.name));
    world_.say(fmt::format(
        "#{:51}{:^33}{:^33}{}", "", "out-of-place", "in-place",
        chosen_.compare ? fmt::format("{:^25}{:^25}", "out-of-place", "in-place") : ""));
    say(fmt::format(trial_columns, "size", "count", "type", "redop", "root"),
        fmt::format(result_columns, "time", "algbw", "busbw", "#wrong"),
        fmt::format(comparison_columns, "raw", "ratio", "spread"));
    say(fmt::format(trial_columns, "(B)", "(elements)", "", "", ""),
        fmt::format(result_columns, "(us)", "(GB/s)", "(GB/s)", ""),
        fmt::format(comparison_columns, "(us)", "", "(IQR)"));
  }

  void print_summary() const {
    const char* const verdict = wrong_ == 0 ? "OK" : "FAILED";
    const double total = std::accumulate(bus_bandwidths_.begin(), bus_bandwidths_.end(), 0.0);
    world_.say(
        fmt::format("# Out of bounds values : {}\n# Avg bus bandwidth    : {:g}\n#",
                    chosen_.checks == 0 ? "not checked" : fmt::format("{} {}", wrong_, verdict),
                    total / static_cast<double>(bus_bandwidths_.size())));
  }

  world& world_;
  const arguments& chosen_;
  std::vector<nc::device_buffer<unsigned char>> inputs_;
  std::vector<nc::device_buffer<unsigned char>> outputs_;
  std::vector<json> rows_;
  std::size_t wrong_ = 0;               // of the current collective
  std::vector<double> bus_bandwidths_;  // likewise
};

}  // namespace

sweep_result sweep_sizes(world& ranks, const arguments& chosen) {
  return sweep{ranks, chosen}.run();
}

}  // namespace bench
