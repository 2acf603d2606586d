#pragma once

/// \file
/// The helpers that need ncclpp itself.

#include <catch2/catch_test_macros.hpp>
#include <chrono>
#include <cstddef>
#include <ncclpp/cuda/device_guard.hpp>
#include <ncclpp/options.hpp>

namespace support {

/// A deadline that no case waits out.
inline constexpr std::chrono::milliseconds ample = std::chrono::seconds{40};

/// The same settings, with deadlines that only a hang reaches.
inline ncclpp::options patient(ncclpp::options settings = {}) {
  settings.timeout = ample;
  settings.connect_timeout = std::chrono::seconds{90};  // compute-sanitizer slows NCCL's init.
  return settings;
}

/// The bytes that are free on a GPU.
inline std::size_t free_memory(ncclpp::device gpu) {
  const ncclpp::device_guard guard{gpu};
  std::size_t free = 0;
  std::size_t total = 0;
  CHECK(cudaMemGetInfo(&free, &total) == cudaSuccess);
  return free;
}

}  // namespace support
