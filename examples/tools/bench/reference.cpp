#include "reference.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>

namespace bench {
namespace {

using ncclpp::datatype;
using ncclpp::reduction_kind;

/// A floating-point type, for numbers that are not negative.
struct float_format {
  int fraction_bits;
  int bias;

  /// Rounds down.
  [[nodiscard]] std::uint64_t encode(double value) const {
    if (value == 0) return 0;
    const int exponent = std::max(std::ilogb(value), 1 - bias);
    const auto significand =
        static_cast<std::uint64_t>(std::ldexp(value, fraction_bits - exponent));
    return (static_cast<std::uint64_t>(exponent + bias - 1) << fraction_bits) + significand;
  }

  /// Negative numbers, infinities and NaNs come out as large ones.
  [[nodiscard]] double decode(std::uint64_t bits) const {
    const int field = std::max(static_cast<int>(bits >> fraction_bits), 1);
    const std::uint64_t significand =
        bits - (static_cast<std::uint64_t>(field - 1) << fraction_bits);
    return std::ldexp(static_cast<double>(significand), field - bias - fraction_bits);
  }
};

std::optional<float_format> format_of(datatype type) {
  switch (type) {
    case datatype::float16: return float_format{10, 15};
    case datatype::float32: return float_format{23, 127};
    case datatype::float64: return float_format{52, 1023};
    case datatype::bfloat16: return float_format{7, 127};
    case datatype::float8_e4m3: return float_format{3, 7};
    case datatype::float8_e5m2: return float_format{2, 15};
    default: return std::nullopt;
  }
}

std::uint64_t bits_of(double value, datatype type) {
  const auto format = format_of(type);
  return format ? format->encode(value) : static_cast<std::uint64_t>(value);
}

/// Every platform of CUDA's is little-endian.
template <class BitsAt>
byte_string fill_period(datatype type, BitsAt bits_at) {
  const std::size_t size = ncclpp::size_of(type);
  byte_string made(data_period * size);
  for (std::size_t i = 0; i < data_period; ++i) {
    const std::uint64_t bits = bits_at(i);
    std::memcpy(&made[i * size], &bits, size);
  }
  return made;
}

std::uint64_t noise(int rank, std::size_t index, unsigned seed) {
  std::uint64_t x = (std::uint64_t{seed} << 44) + (static_cast<std::uint64_t>(rank + 1) << 12) +
                    index % data_period;
  for (int i = 0; i < 2; ++i) x = (x ^ (x >> 31)) * 0x9e3779b97f4a7c15;
  return x ^ (x >> 32);
}

// Four ranks at most give an element a value that counts, and a small one. Every partial result is
// then exact in every type, whatever the order and the number of ranks.
constexpr int most_contributors = 4;

int first_contributor(const trial& run, std::size_t index, unsigned seed) {
  return static_cast<int>(noise(-1, index, seed) % static_cast<unsigned>(run.ranks));
}

double neutral_operand(reduction_kind op) {
  if (op == reduction_kind::min) return 8;
  return op == reduction_kind::prod ? 1 : 0;
}

double operand(const trial& run, int rank, std::size_t index, unsigned seed) {
  const int place = (rank + run.ranks - first_contributor(run, index, seed)) % run.ranks;
  if (place >= most_contributors) return neutral_operand(run.op);
  const bool compares = run.op == reduction_kind::min || run.op == reduction_kind::max;
  return static_cast<double>(1 + noise(rank, index, seed) % (compares ? 8 : 2));
}

double reduced(const trial& run, std::size_t index, unsigned seed) {
  const int first = first_contributor(run, index, seed);
  double result = neutral_operand(run.op);
  for (int i = 0; i < std::min(run.ranks, most_contributors); ++i) {
    const double value = operand(run, (first + i) % run.ranks, index, seed);
    switch (run.op) {
      case reduction_kind::prod: result *= value; break;
      case reduction_kind::max: result = std::max(result, value); break;
      case reduction_kind::min: result = std::min(result, value); break;
      default: result += value;
    }
  }
  return run.op == reduction_kind::avg ? result / run.ranks : result;
}

/// Whose input a share of `rank`'s output is a copy of.
int source_of(const trial& run, int rank, std::size_t share) {
  if (run.what.is(collective::shared_output)) return static_cast<int>(share);
  return run.what.is(collective::rooted) ? run.root : (rank + run.ranks - 1) % run.ranks;
}

}  // namespace

byte_string input_period(const trial& run, int rank, unsigned seed) {
  return fill_period(run.type, [&](std::size_t i) {
    if (!run.what.is(collective::reduces)) return noise(rank, i, seed);
    return bits_of(operand(run, rank, i, seed), run.type);
  });
}

bool has_output(const trial& run, int rank) {
  return rank == run.root || (run.what.kind != pattern::reduce && run.what.kind != pattern::gather);
}

expectation::expectation(const trial& run, int rank, std::size_t share, unsigned seed)
    : type_(run.type) {
  const std::size_t offset =
      run.what.is(collective::shared_input) ? run.count() * static_cast<std::size_t>(rank) : 0;
  const bool rounds = run.op == reduction_kind::avg && format_of(type_);
  exact_ = fill_period(type_, [&](std::size_t i) {
    if (!run.what.is(collective::reduces))
      return noise(source_of(run, rank, share), offset + i, seed);
    const double value = reduced(run, offset + i, seed);
    if (rounds) averages_.push_back(value);
    return bits_of(value, type_);
  });
}

bool expectation::accepts(const unsigned char* element, std::size_t index) const {
  const std::size_t size = ncclpp::size_of(type_);
  if (std::memcmp(element, &exact_[index * size], size) == 0) return true;
  const auto format = format_of(type_);
  if (!format || averages_.empty()) return false;
  std::uint64_t bits = 0;
  std::memcpy(&bits, element, size);
  // NCCL rounds 1 / ranks, and then each of three additions, by half a step.
  const double step =
      std::max(std::ldexp(averages_[index], -format->fraction_bits), 2 * format->decode(1));
  return std::abs(format->decode(bits) - averages_[index]) <= 2 * step;
}

std::size_t expectation::count_wrong(const byte_string& found) const {
  const std::size_t size = ncclpp::size_of(type_);
  std::size_t wrong = 0;
  for (std::size_t start = 0; start < found.size(); start += exact_.size()) {
    const std::size_t length = std::min(exact_.size(), found.size() - start);
    if (std::memcmp(&found[start], exact_.data(), length) == 0) continue;
    for (std::size_t i = 0; i < length / size; ++i) {
      if (!accepts(&found[start + i * size], i)) ++wrong;
    }
  }
  return wrong;
}

}  // namespace bench
