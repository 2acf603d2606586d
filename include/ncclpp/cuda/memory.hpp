#pragma once

/// \file
/// The kinds of memory, and the buffer that is none.

#include <ncclpp/detail/base/config.hpp>

#include <cstdint>

NCCLPP_BEGIN_NAMESPACE

/// Where a device_buffer's memory comes from.
enum class memory_kind : std::uint8_t {
  standard,  ///< cudaMalloc.
  pool,      ///< The GPU's stream-ordered pool. Other GPUs need grant_pool_access to reach it.
  nccl,      ///< ncclMemAlloc, which suits registration.
};

/// The type of no_buffer.
struct no_buffer_t {};
/// Stands for an argument that this rank does not use, such as a broadcast's input off the root.
inline constexpr no_buffer_t no_buffer{};

NCCLPP_END_NAMESPACE
