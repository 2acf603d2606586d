#include "scorecard.hpp"

namespace bench {
namespace {

constexpr const char* card_layout = "{:<30} {:>10} {:>10} {:>9} {:>20} {:>9} {:>8} {:>8} {:>6}  {}";

const char* unit_name(unit in) {
  if (in == unit::ratio) return "ratio";
  return in == unit::ns ? "ns" : "us";
}

spread compare(const std::vector<double>& subject, const std::vector<double>& baseline, unit in) {
  if (in == unit::ratio) return paired(subject, baseline, std::divides{});
  const double scale = in == unit::ns ? 1000 : 1;
  return paired(subject, baseline, [&](double a, double b) { return (a - b) * scale; });
}

std::string figure(std::optional<double> value, unit in) {
  if (!value) return "-";
  if (in == unit::ratio) return fmt::format("{:.3f}", *value);
  return fmt::format("{:+.{}f} {}", *value, in == unit::ns ? 0 : 2, unit_name(in));
}

const char* verdict_on(const criterion& row, double value) {
  if (!row.must) return "";
  if (value > *row.must) return "MISSED";
  return row.aim >= value ? "aim met" : "met";
}

}  // namespace

timings race(const world& ranks, double seconds, std::vector<contender> contenders) {
  contenders.push_back({control_side, contenders.front().batch});
  for (const contender& each : contenders) each.batch();  // NCCL connects in its first call.
  const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>{seconds};
  return interleave(contenders, [&](std::size_t rounds) {
    const int time_is_left = std::chrono::steady_clock::now() < end ? 1 : 0;
    return rounds < 3 || ranks.across_processes(time_is_left, nc::min) == 1;
  });
}

scorecard::scorecard(const world& ranks) : world_(ranks) {
  world_.say(fmt::format(card_layout, "# row", "ncclpp us", "other us", "result", "quartiles",
                         "raw/raw", "must", "aim", "rounds", "verdict"));
}

void scorecard::add(const criterion& row, const timings& taken) {
  const std::vector<double>& subject = taken.at(row.subject);
  const std::vector<double>& baseline = taken.at(row.baseline);
  const spread result = compare(subject, baseline, row.in);
  const spread control = compare(taken.at(control_side), taken.at(raw_side), row.in);
  const spread subject_us = spread_of(subject);
  const spread baseline_us = spread_of(baseline);

  world_.say(fmt::format(card_layout, row.id, fmt::format("{:.3f}", subject_us.median),
                         fmt::format("{:.3f}", baseline_us.median), figure(result.median, row.in),
                         figure(result.low, row.in) + ".." + figure(result.high, row.in),
                         figure(control.median, row.in), figure(row.must, row.in),
                         figure(row.aim, row.in), subject.size(),
                         world_.on_simulator() ? "simulated" : verdict_on(row, result.median)));
  rows_.push_back(json::object({{"id", row.id},
                                {"title", row.title},
                                {"unit", unit_name(row.in)},
                                {"must", row.must},
                                {"aim", row.aim},
                                {"rounds", subject.size()},
                                {"result", result},
                                {"control", control},
                                {"ncclpp_us", subject_us},
                                {"baseline_us", baseline_us}}));
}

}  // namespace bench
