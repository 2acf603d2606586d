// Reductions over NCCL's datatypes. Nothing here needs the lock.
#pragma once

#include <nccl.h>

#include <array>
#include <cstddef>
#include <vector>

namespace ncclpp::sim::detail {

/// One element of any type.
using any_element = std::array<std::byte, 8>;

/// Zero for an unknown type.
std::size_t size_of(ncclDataType_t type);
bool is_floating(ncclDataType_t type);
bool is_fp8(ncclDataType_t type);

/// 1/n, rounded to a floating type.
any_element reciprocal(ncclDataType_t type, int n);
/// Multiplies each element in place.
void scale(ncclDataType_t type, std::byte* data, std::size_t bytes, const any_element& factor);
/// Reduces the inputs in order, rounding at each step as NCCL does. ncclAvg divides the sum of
/// integers; floating inputs must have been scaled, and are just summed.
void reduce(ncclDataType_t type, ncclRedOp_t op, const std::vector<const std::byte*>& inputs,
            std::byte* out, std::size_t bytes);

}  // namespace ncclpp::sim::detail
