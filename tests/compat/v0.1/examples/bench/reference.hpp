#pragma once

// The data that ranks put in and should get out, worked out on the host.

#include "collectives.hpp"

#include <cstddef>
#include <cstdint>
#include <vector>

namespace bench {

using byte_string = std::vector<unsigned char>;

/// Data repeats after this many elements. It is prime, so that a misplaced share shows.
inline constexpr std::size_t data_period = 4093;

/// The first period of a rank's input.
byte_string input_period(const trial& run, int rank, unsigned seed);

/// What one share of a rank's output should hold.
class expectation {
 public:
  expectation(const trial& run, int rank, std::size_t share, unsigned seed);

  /// How many elements of `found` are wrong. It must start at a multiple of the period.
  [[nodiscard]] std::size_t count_wrong(const byte_string& found) const;

 private:
  [[nodiscard]] bool accepts(const unsigned char* element, std::size_t index) const;

  ncclpp::datatype type_;
  byte_string exact_;
  std::vector<double> averages_;  ///< Only where rounding is allowed.
};

/// Whether the collective gives this rank anything.
bool has_output(const trial& run, int rank);

}  // namespace bench
