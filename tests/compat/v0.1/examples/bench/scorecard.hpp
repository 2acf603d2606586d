#pragma once

// The races of --overhead, and their rows, each against its limits.

#include "world.hpp"

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace bench {

/// Every experiment has these contenders. The control does exactly what raw does.
inline constexpr const char* raw_side = "raw";
inline constexpr const char* control_side = "control";
inline constexpr const char* our_side = "ncclpp";

inline constexpr std::size_t small_count = 1024 / sizeof(float);
inline constexpr std::size_t batch_calls = 20;
/// These go before a batch, untimed: every contender keeps NCCL's code in the caches, but not the
/// others' own.
inline constexpr std::size_t warming_calls = 4;

/// Warms up, and then interleaves the contenders and a control for about `seconds`. The first
/// contender is the raw one.
[[nodiscard]] timings race(const world& ranks, double seconds, std::vector<contender> contenders);

/// A ratio, or a difference in that unit.
enum class unit : std::uint8_t { ratio, ns, us };

/// What a row compares, and the most that it may be.
struct criterion {
  std::string id;
  std::string title;
  std::optional<double> must = {};
  std::optional<double> aim = {};
  std::string subject = our_side;
  std::string baseline = raw_side;
  unit in = unit::ratio;
};

/// Prints rows as they come, and keeps them for --json.
class scorecard {
 public:
  explicit scorecard(const world& ranks);

  void add(const criterion& row, const timings& taken);
  [[nodiscard]] const std::vector<json>& rows() const { return rows_; }

 private:
  const world& world_;
  std::vector<json> rows_;
};

}  // namespace bench
