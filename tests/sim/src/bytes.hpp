// Host memory that stands in for device memory. Nothing here needs the lock.
#pragma once

#include <cstddef>
#include <functional>

namespace ncclpp::sim::detail {

/// The length of a stretch of junk, and the most that a copy from pageable memory stages.
inline constexpr std::size_t chunk_bytes = std::size_t{64} * 1024;
/// From this size on, a block is fresh pages, and a copy or fill writes no zeros over zeros. So
/// memory that the program never wrote is never committed.
inline constexpr std::size_t lazy_from = std::size_t{16} << 20U;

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

/// Maps the system's page of zeros wherever nothing is committed, in place of a fault for each.
void prepare_to_read(const std::byte* data, std::size_t size);

// Each takes an offset and a length.
using range_test = std::function<bool(std::size_t, std::size_t)>;
using range_action = std::function<void(std::size_t, std::size_t)>;

/// Calls `write` for the pages whose new contents are not all zero, and clears the others without
/// committing them.
void write_sparse(std::byte* to, std::size_t size, const range_test& is_zero,
                  const range_action& write);

void copy_bytes(std::byte* to, const std::byte* from, std::size_t size);
/// Copies through write_sparse, whatever the size.
void copy_sparse(std::byte* to, const std::byte* from, std::size_t size);
void fill_bytes(std::byte* to, int value, std::size_t size);
bool all_zero(const std::byte* data, std::size_t size);
/// Overwrites the start and the end of a range with junk.
void scribble(std::byte* data, std::size_t size);
/// Flips some bits, as a bad link would.
void corrupt(std::byte* data, std::size_t size);

}  // namespace ncclpp::sim::detail
