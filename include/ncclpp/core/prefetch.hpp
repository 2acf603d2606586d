#pragma once

#include <ncclpp/core/config.hpp>

#include <cstddef>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Starts to fetch a record that will soon be written. The call path's rings are too large for the
/// first caches, and other threads read them; this way the wait passes while NCCL is at work. It is
/// only a hint, and harmless at any address.
inline void prefetch(const void* record, std::size_t size) noexcept {
  const auto* const bytes = static_cast<const char*>(record);
  for (std::size_t at = 0; at < size; at += 64) __builtin_prefetch(bytes + at, /*write=*/1);
  __builtin_prefetch(bytes + size - 1, /*write=*/1);
}

template <class T>
void prefetch(const T* record) noexcept {
  prefetch(record, sizeof(T));
}

}  // namespace detail
NCCLPP_END_NAMESPACE
