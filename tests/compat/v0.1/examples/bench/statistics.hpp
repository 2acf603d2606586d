#pragma once

// Timing several contenders in turns, and summarising the turns.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace bench {

/// The microseconds that `body` takes.
template <class Body>
double time_us(const Body& body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  const auto end = std::chrono::steady_clock::now();
  return std::chrono::duration<double, std::micro>{end - start}.count();
}

/// The median and quartiles of a sample.
struct spread {
  double low = 0;
  double median = 0;
  double high = 0;
};

/// `values` must not be empty.
inline spread spread_of(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  const auto quantile = [&](double share) {
    const double place = share * static_cast<double>(values.size() - 1);
    const auto below = static_cast<std::size_t>(place);
    const std::size_t above = std::min(below + 1, values.size() - 1);
    return values[below] + (values[above] - values[below]) * (place - static_cast<double>(below));
  };
  return {quantile(0.25), quantile(0.5), quantile(0.75)};
}

/// The spread of `combine(a[i], b[i])`. Pairing by round cancels drift in clock speed and load.
template <class Combine>
spread paired(const std::vector<double>& a, const std::vector<double>& b, Combine combine) {
  std::vector<double> combined(a.size());
  std::transform(a.begin(), a.end(), b.begin(), combined.begin(), combine);
  return spread_of(std::move(combined));
}

/// Who has turn `turn` of round `round`, among `count`. This is Williams' Latin square: in
/// 2 * count rounds, each contender has every place, and follows every other, equally often.
inline std::size_t contender_at(std::size_t round, std::size_t turn, std::size_t count) {
  if (round / count % 2 == 1) turn = count - 1 - turn;
  const std::size_t offset = turn % 2 == 1 ? (turn + 1) / 2 : count - turn / 2;
  return (round + offset) % count;
}

/// One way of doing the work. `batch` returns microseconds, and leaves nothing queued.
struct contender {
  std::string name;
  std::function<double()> batch;
};

/// Each contender's time in each round, by name.
using timings = std::map<std::string, std::vector<double>>;

/// Runs rounds for as long as `go_on(rounds so far)`.
inline timings interleave(const std::vector<contender>& contenders,
                          const std::function<bool(std::size_t)>& go_on) {
  timings taken;
  for (std::size_t round = 0; go_on(round); ++round) {
    for (std::size_t turn = 0; turn < contenders.size(); ++turn) {
      const contender& next = contenders[contender_at(round, turn, contenders.size())];
      const double time = next.batch();
      taken[next.name].push_back(time);
    }
  }
  return taken;
}

}  // namespace bench
