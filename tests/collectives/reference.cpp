#include "reference.hpp"

#include <algorithm>
#include <stdexcept>

namespace reference {
namespace {

bool is_floating(datatype type) { return type >= datatype::float16; }

bool is_unsigned(datatype type) {
  return type == datatype::uint8 || type == datatype::uint32 || type == datatype::uint64;
}

int width_of(datatype type) { return static_cast<int>(8 * size_of(type)); }

std::uint64_t low_bits(std::uint64_t value, int bits) {
  return bits == 64 ? value : value & ((std::uint64_t{1} << bits) - 1);
}

int fraction_bits(datatype type) {
  switch (type) {
    case datatype::float64: return 52;
    case datatype::float32: return 23;
    case datatype::float16: return 10;
    case datatype::bfloat16: return 7;
    case datatype::float8_e4m3: return 3;
    default: return 2;
  }
}

/// The type holds every whole number up to this.
std::int64_t exact_up_to(datatype type) {
  return std::int64_t{1} << (is_floating(type) ? fraction_bits(type) + 1 : width_of(type) - 2);
}

std::int64_t draw(generator& random, datatype type, std::int64_t bound) {
  const auto size = static_cast<std::int64_t>(random() % static_cast<std::uint64_t>(bound + 1));
  return !is_unsigned(type) && random() % 2 == 0 ? -size : size;
}

/// Integers wrap around, so any bits will do.
std::uint64_t reduce_bits(generator& random, datatype type, reduction_kind op,
                          std::vector<words>& inputs) {
  const std::uint64_t sign = is_unsigned(type) ? 0 : std::uint64_t{1} << (width_of(type) - 1);
  std::uint64_t result = 0;
  for (words& input : inputs) {
    // Odd factors keep a product from running out of bits.
    const auto x = low_bits(random() | (op == reduction_kind::prod ? 1U : 0U), width_of(type));
    input.push_back(x);
    if (&input == &inputs.front()) {
      result = x;
    } else if (op == reduction_kind::sum) {
      result += x;
    } else if (op == reduction_kind::prod) {
      result *= x;
    } else if (((x ^ sign) < (result ^ sign)) == (op == reduction_kind::min)) {
      result = x;
    }
  }
  return low_bits(result, width_of(type));
}

/// Whole numbers so small that no partial result is rounded, or overflows.
std::uint64_t reduce_numbers(generator& random, datatype type, reduction_kind op,
                             std::vector<words>& inputs) {
  const auto ranks = static_cast<std::int64_t>(inputs.size());
  const std::int64_t limit = exact_up_to(type);
  std::int64_t result = op == reduction_kind::prod ? 1 : 0;
  for (int rank = 0; rank < ranks; ++rank) {
    std::int64_t x = 0;
    if (op == reduction_kind::prod) {
      x = static_cast<std::int64_t>(1 + random() % (rank == 0 ? 3 : 2));
      if (random() % 2 == 0) x = -x;
      result *= x;
    } else if (op == reduction_kind::premul_sum) {
      x = draw(random, type, is_fp8(type) ? 1 : 4);
      result += x * factor_of(type, rank);
    } else if (op == reduction_kind::min || op == reduction_kind::max) {
      x = draw(random, type, limit);
      if (rank == 0 || (x < result) == (op == reduction_kind::min)) result = x;
    } else {
      x = draw(random, type, limit / ranks);
      // NCCL's floating-point average multiplies each input by 1/n. For n a power of two, or 3,
      // that takes a multiple of n back to exactly the whole number.
      if (op == reduction_kind::avg && is_floating(type)) x *= ranks;
      result += x;
    }
    inputs[static_cast<std::size_t>(rank)].push_back(encode(type, x));
  }
  return encode(type, op == reduction_kind::avg ? result / ranks : result);
}

}  // namespace

std::uint64_t encode(datatype type, std::int64_t value) {
  const int width = width_of(type);
  if (!is_floating(type)) return low_bits(static_cast<std::uint64_t>(value), width);
  if (value == 0) return 0;
  const auto size = static_cast<std::uint64_t>(value < 0 ? -value : value);
  const int fraction = fraction_bits(type);
  const int exponent = 63 - __builtin_clzll(size);
  const int excess = exponent - fraction;
  if (excess > 0 && low_bits(size, excess) != 0) throw std::logic_error("inexact test data");
  const std::uint64_t digits = excess > 0 ? size >> excess : size << -excess;
  const int biased = exponent + (1 << (width - fraction - 2)) - 1;
  return std::uint64_t{value < 0} << (width - 1) | static_cast<std::uint64_t>(biased) << fraction |
         low_bits(digits, fraction);
}

words random_bits(generator& random, datatype type, std::size_t count) {
  words made(count);
  for (std::uint64_t& word : made) word = low_bits(random(), width_of(type));
  return made;
}

std::int64_t factor_of(datatype type, int rank) { return is_fp8(type) ? 2 : rank + 2; }

reduction_problem random_reduction(generator& random, datatype type, reduction_kind op, int ranks,
                                   std::size_t count) {
  const bool any_bits =
      !is_floating(type) && op != reduction_kind::avg && op != reduction_kind::premul_sum;
  reduction_problem made{std::vector<words>(static_cast<std::size_t>(ranks)), {}};
  for (std::size_t i = 0; i < count; ++i) {
    made.result.push_back((any_bits ? reduce_bits : reduce_numbers)(random, type, op, made.inputs));
  }
  return made;
}

}  // namespace reference
