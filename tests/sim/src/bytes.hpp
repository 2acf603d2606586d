// Host memory that stands in for device memory. Nothing here needs the lock.
#pragma once

#include <cstddef>

namespace ncclpp::sim::detail {

/// Large transfers go by chunks, and skip those that would not change, so that memory which the
/// program never wrote is never committed.
inline constexpr std::size_t chunk_bytes = std::size_t{64} * 1024;

/// Uninitialised bytes. A large block is committed only as it is written.
class block {
 public:
  explicit block(std::size_t size);
  ~block();
  block(const block&) = delete;
  block& operator=(const block&) = delete;

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  std::byte* data_;
  std::size_t size_;
};

/// Maps pages that crash on any access, or that can be read and written. Throws std::bad_alloc.
std::byte* map_pages(std::size_t size, bool accessible);

void copy_bytes(std::byte* to, const std::byte* from, std::size_t size);
void fill_bytes(std::byte* to, int value, std::size_t size);
bool all_zero(const std::byte* data, std::size_t size);
/// Overwrites the start and the end of a range with junk.
void scribble(std::byte* data, std::size_t size);
/// Flips some bits, as a bad link would.
void corrupt(std::byte* data, std::size_t size);

}  // namespace ncclpp::sim::detail
