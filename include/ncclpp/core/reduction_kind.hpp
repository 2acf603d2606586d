#pragma once

#include <ncclpp/core/datatype.hpp>

#include <cstdint>

NCCLPP_BEGIN_NAMESPACE

/// Which reduction a call makes. The first five values are those of ncclRedOp_t.
enum class reduction_kind : std::uint8_t { sum, prod, max, min, avg, premul_sum, none };

/// The enumerator's name, such as "sum".
constexpr const char* name_of(reduction_kind kind) noexcept {
  constexpr const char* names[] = {"sum", "prod", "max", "min", "avg", "premul_sum"};
  return kind < reduction_kind::none ? names[static_cast<std::size_t>(kind)] : "none";
}

namespace detail {

constexpr bool allows(reducible type, reduction_kind kind) noexcept {
  const bool compares = kind == reduction_kind::min || kind == reduction_kind::max;
  switch (type) {
    case reducible::ordered:
      return compares;
    case reducible::additive:
      return !compares && kind != reduction_kind::prod;
    default:
      return type == reducible::fully;
  }
}

}  // namespace detail
NCCLPP_END_NAMESPACE
