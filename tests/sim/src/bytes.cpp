#include "bytes.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <new>

namespace ncclpp::sim::detail {
namespace {

constexpr std::size_t lazy_from = std::size_t{16} << 20U;

}  // namespace

block::block(std::size_t size)
    : data_{size < lazy_from ? new std::byte[size] : map_pages(size, true)}, size_{size} {}

block::~block() {
  if (size_ < lazy_from) {
    delete[] data_;
  } else {
    munmap(data_, size_);
  }
}

std::byte* map_pages(std::size_t size, bool accessible) {
  void* pages = mmap(nullptr, size, accessible ? PROT_READ | PROT_WRITE : PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc{};
  // Reading untouched memory then maps one huge zero page instead of 512 small ones.
  if (accessible && size >= lazy_from) madvise(pages, size, MADV_HUGEPAGE);
  return static_cast<std::byte*>(pages);
}

void copy_bytes(std::byte* to, const std::byte* from, std::size_t size) {
  if (to == from || size == 0) return;
  if (size < lazy_from) {
    std::memmove(to, from, size);
    return;
  }
  for (std::size_t at = 0; at < size; at += chunk_bytes) {
    const std::size_t n = std::min(chunk_bytes, size - at);
    if (std::memcmp(to + at, from + at, n) != 0) std::memmove(to + at, from + at, n);
  }
}

void fill_bytes(std::byte* to, int value, std::size_t size) {
  for (std::size_t at = 0; at < size; at += chunk_bytes) {
    const std::size_t n = std::min(chunk_bytes, size - at);
    if (size < lazy_from || value != 0 || !all_zero(to + at, n)) std::memset(to + at, value, n);
  }
}

bool all_zero(const std::byte* data, std::size_t size) {
  return size == 0 || (data[0] == std::byte{0} && std::memcmp(data, data + 1, size - 1) == 0);
}

void scribble(std::byte* data, std::size_t size) {
  const std::size_t n = std::min(size, chunk_bytes);
  fill_bytes(data, 0xDB, n);
  fill_bytes(data + size - n, 0xDB, n);
}

void corrupt(std::byte* data, std::size_t size) {
  // Eight in a row, so that the top byte of an element of any type is among them.
  for (std::size_t at = size / 2; at < std::min(size, size / 2 + 8); ++at) {
    data[at] ^= std::byte{0x11};
  }
}

}  // namespace ncclpp::sim::detail
