#include "arithmetic.hpp"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "bytes.hpp"

namespace ncclpp::sim::detail {
namespace {

// By number, because older headers lack the names.
constexpr int fp8_e4m3 = 10;
constexpr int fp8_e5m2 = 11;

template <class Visitor>
void with_type(ncclDataType_t type, const Visitor& visit) {
  switch (static_cast<int>(type)) {
    case ncclInt8: return visit(std::int8_t{});
    case ncclUint8: return visit(std::uint8_t{});
    case ncclInt32: return visit(std::int32_t{});
    case ncclUint32: return visit(std::uint32_t{});
    case ncclInt64: return visit(std::int64_t{});
    case ncclUint64: return visit(std::uint64_t{});
    case ncclFloat16: return visit(__half{});
    case ncclFloat32: return visit(float{});
    case ncclFloat64: return visit(double{});
    case ncclBfloat16: return visit(__nv_bfloat16{});
    case fp8_e4m3: return visit(__nv_fp8_e4m3{});
    case fp8_e5m2: return visit(__nv_fp8_e5m2{});
    default: return;
  }
}

template <class T>
T load(const std::byte* from) {
  T value;
  std::memcpy(static_cast<void*>(&value), from, sizeof value);
  return value;
}

template <class T>
T combine(ncclRedOp_t op, T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (op == ncclMax) return std::max(a, b);
    if (op == ncclMin) return std::min(a, b);
    // Unsigned, so that overflow wraps as it does on a GPU.
    const auto x = static_cast<std::uint64_t>(std::int64_t(a));
    const auto y = static_cast<std::uint64_t>(std::int64_t(b));
    return static_cast<T>(op == ncclProd ? x * y : x + y);
  } else {
    using wide = std::conditional_t<std::is_same_v<T, double>, double, float>;
    const auto x = static_cast<wide>(a);
    const auto y = static_cast<wide>(b);
    if (op == ncclMax) return T(std::fmax(x, y));
    if (op == ncclMin) return T(std::fmin(x, y));
    return T(op == ncclProd ? x * y : x + y);
  }
}

template <class T>
void reduce_range(ncclRedOp_t op, const std::vector<const std::byte*>& inputs, std::byte* out,
                  std::size_t begin, std::size_t end) {
  for (std::size_t at = begin; at < end; at += sizeof(T)) {
    T value = load<T>(inputs[0] + at);
    for (std::size_t i = 1; i < inputs.size(); ++i) {
      value = combine(op, value, load<T>(inputs[i] + at));
    }
    if constexpr (std::is_integral_v<T>) {
      using wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
      if (op == ncclAvg) value = static_cast<T>(value / static_cast<wide>(inputs.size()));
    }
    std::memcpy(out + at, &value, sizeof value);
  }
}

}  // namespace

std::size_t size_of(ncclDataType_t type) {
  std::size_t size = 0;
  with_type(type, [&](auto value) { size = sizeof value; });
  return size;
}

bool is_floating(ncclDataType_t type) { return type >= ncclFloat16; }

bool is_fp8(ncclDataType_t type) { return static_cast<int>(type) >= fp8_e4m3; }

any_element reciprocal(ncclDataType_t type, int n) {
  any_element result{};
  with_type(type, [&](auto zero) {
    using element = decltype(zero);
    using wide = std::conditional_t<std::is_same_v<element, double>, double, float>;
    const auto value = static_cast<element>(static_cast<wide>(1.0 / n));
    std::memcpy(result.data(), &value, sizeof value);
  });
  return result;
}

void scale(ncclDataType_t type, std::byte* data, std::size_t bytes, const any_element& factor) {
  with_type(type, [&](auto zero) {
    using element = decltype(zero);
    const auto by = load<element>(factor.data());
    for (std::size_t at = 0; at < bytes; at += sizeof(element)) {
      const element value = combine(ncclProd, load<element>(data + at), by);
      const auto* const result = reinterpret_cast<const std::byte*>(&value);
      if (std::memcmp(data + at, result, sizeof value) != 0) {
        std::memcpy(data + at, result, sizeof value);
      }
    }
  });
}

void reduce(ncclDataType_t type, ncclRedOp_t op, const std::vector<const std::byte*>& inputs,
            std::byte* out, std::size_t bytes) {
  for (const std::byte* input : inputs) prepare_to_read(input, bytes);
  const auto blank = [&](std::size_t at, std::size_t n) {
    return std::all_of(inputs.begin(), inputs.end(),
                       [&](const std::byte* input) { return all_zero(input + at, n); });
  };
  write_sparse(out, bytes, blank, [&](std::size_t at, std::size_t n) {
    with_type(type, [&](auto zero) { reduce_range<decltype(zero)>(op, inputs, out, at, at + n); });
  });
}

}  // namespace ncclpp::sim::detail
