#pragma once

#include <ncclpp/core/config.hpp>

#include <cstddef>
#include <cstdint>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

struct byte_range {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  byte_range() = default;
  byte_range(const void* data, std::size_t bytes) noexcept
      : begin(reinterpret_cast<std::uintptr_t>(data)), end(begin + bytes) {}

  [[nodiscard]] bool overlaps(byte_range other) const noexcept {
    return begin < other.end && other.begin < end && begin < end && other.begin < other.end;
  }
};

}  // namespace detail
NCCLPP_END_NAMESPACE
