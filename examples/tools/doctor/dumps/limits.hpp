#pragma once

/// \file
/// How much the doctor reads. docs/internals/dumps.md states each of these.

#include <cstddef>
#include <cstdint>

namespace doctor::dumps::limits {

inline constexpr std::uint64_t gibibyte = std::uint64_t{1} << 30;

/// Enough for four communicators with the largest options::history_size.
inline constexpr std::uint64_t file_bytes = 1 * gibibyte;
inline constexpr std::uint64_t folder_bytes = 8 * gibibyte;
/// As many as a job can have ranks.
inline constexpr std::size_t files = 65536;
inline constexpr int ranks = 65536;
/// A dump needs five levels.
inline constexpr std::size_t depth = 32;

}  // namespace doctor::dumps::limits
