#pragma once

// The rows of --overhead, each against its limits.

#include "world.hpp"

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace bench {

/// Every experiment has these contenders. The control does exactly what raw does.
inline constexpr const char* raw_side = "raw";
inline constexpr const char* control_side = "control";
inline constexpr const char* our_side = "ncclpp";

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
