#pragma once

/// \file
/// What collectives must compute, worked out on the host with no code of NCCL's, CUDA's or ours.

#include <cstddef>
#include <cstdint>
#include <ncclpp/collectives/reduction.hpp>
#include <ncclpp/cuda/datatype.hpp>
#include <random>
#include <vector>

namespace reference {

using ncclpp::datatype;
using ncclpp::reduction_kind;

/// The bits of elements of any type, one to a word.
using words = std::vector<std::uint64_t>;
using generator = std::mt19937_64;

inline constexpr datatype all_types[] = {
    datatype::int8,    datatype::uint8,    datatype::int32,       datatype::uint32,
    datatype::int64,   datatype::uint64,   datatype::float16,     datatype::float32,
    datatype::float64, datatype::bfloat16, datatype::float8_e4m3, datatype::float8_e5m2};

inline bool is_fp8(datatype type) { return type >= datatype::float8_e4m3; }

/// The bits of a whole number. Throws if a floating-point type cannot hold it exactly.
std::uint64_t encode(datatype type, std::int64_t value);

/// Any bits at all, NaNs among them.
words random_bits(generator& random, datatype type, std::size_t count);

/// The factor that a rank gives to a pre-multiplied sum.
std::int64_t factor_of(datatype type, int rank);

struct reduction_problem {
  std::vector<words> inputs;  ///< By rank.
  words result;
};

/// Random inputs whose result is the same in any order and at any precision, so that it can be
/// compared bit for bit.
reduction_problem random_reduction(generator& random, datatype type, reduction_kind op, int ranks,
                                   std::size_t count);

}  // namespace reference
