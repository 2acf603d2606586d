#pragma once

/// \file
/// The shortest time in which a GPU's limits allow an operation. Launch latency is left out.
/// Each result is in seconds and is as certain as the least certain limit that it rests on.

#include <ncclpp/health/limits.hpp>

#include <algorithm>
#include <array>
#include <cstddef>

NCCLPP_BEGIN_NAMESPACE
namespace health {

/// The operations that `collective_time` knows.
enum class collective {
  all_reduce,
  reduce,
  broadcast,
  all_gather,
  reduce_scatter,
  all_to_all,
  gather,
  scatter,
  send_recv,
};

namespace detail {

constexpr figure time_for(double work, figure speed) noexcept {
  return speed.known() && speed.value > 0 ? figure{work / speed.value, speed.origin} : figure{};
}

// The longer time, with the less certain origin: `source` is ordered by certainty.
constexpr figure slower_of(figure a, figure b) noexcept {
  if (!a.known() || !b.known()) return {};
  return {(std::max)(a.value, b.value), (std::min)(a.origin, b.origin)};
}

// Whether one of the two buffers is a single rank's share of the other.
constexpr bool has_shares(collective kind) noexcept {
  return kind == collective::all_gather || kind == collective::reduce_scatter ||
         kind == collective::gather || kind == collective::scatter;
}

}  // namespace detail

/// A copy within one GPU, which reads and writes each byte.
constexpr figure copy_time(const device_limits& limits, std::size_t bytes) noexcept {
  return detail::time_for(2 * static_cast<double>(bytes), limits.memory_bandwidth);
}

/// An m x k matrix times a k x n one, all three in `type`: the arithmetic or one pass over the
/// matrices, whichever takes longer.
constexpr figure matmul_time(const device_limits& limits, precision type, std::size_t m,
                             std::size_t n, std::size_t k) noexcept {
  constexpr std::array<double, precisions.size()> element_bytes{8, 4, 4, 2, 2, 1, 1};
  const auto rows = static_cast<double>(m);
  const auto columns = static_cast<double>(n);
  const auto depth = static_cast<double>(k);
  const double bytes =
      (rows * depth + depth * columns + rows * columns) * element_bytes[detail::index_of(type)];
  return detail::slower_of(detail::time_for(2 * rows * columns * depth, limits.peak(type)),
                           detail::time_for(bytes, limits.memory_bandwidth));
}

/// The bytes that cross the busiest link, one way, for each byte of a rank's larger buffer.
/// This is the factor between algorithm bandwidth and bus bandwidth.
constexpr double bus_factor(collective kind, int ranks) noexcept {
  if (ranks < 2) return 0;
  const double others = (ranks - 1.0) / ranks;
  if (kind == collective::all_reduce) return 2 * others;
  return detail::has_shares(kind) || kind == collective::all_to_all ? others : 1;
}

/// An out-of-place collective whose larger buffer has `bytes`: the traffic on the link or in
/// memory, whichever takes longer. Unknown for several ranks until `limits.link_bandwidth` is set.
/// A switch that reduces (NVLS, SHARP) can beat the time for an all-reduce by up to half.
constexpr figure collective_time(const device_limits& limits, collective kind, std::size_t bytes,
                                 int ranks) noexcept {
  if (ranks < 1) return {};
  if (ranks == 1) return copy_time(limits, bytes);
  const auto size = static_cast<double>(bytes);
  const double touched = size + (detail::has_shares(kind) ? size / ranks : size);
  return detail::slower_of(detail::time_for(size * bus_factor(kind, ranks), limits.link_bandwidth),
                           detail::time_for(touched, limits.memory_bandwidth));
}

}  // namespace health
NCCLPP_END_NAMESPACE
