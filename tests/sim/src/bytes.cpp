#include "bytes.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <new>

namespace ncclpp::sim::detail {
namespace {

constexpr std::size_t page_bytes = 4096;
constexpr std::size_t huge_page_bytes = std::size_t{2} << 20U;
constexpr int populate_read = 22;  // MADV_POPULATE_READ, which older headers lack

/// Gives advice on the whole units within a range. If the system ignores it, only time is lost.
void advise(const std::byte* data, std::size_t size, std::size_t unit, int advice) {
  if (size < lazy_from) return;
  const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(data) % unit;
  madvise(const_cast<std::byte*>(data + skipped), (size - skipped) / unit * unit, advice);
}

/// For a range that will all be written, where huge pages save faults and waste nothing.
void prepare_to_write(std::byte* data, std::size_t size) {
  advise(data, size, huge_page_bytes, MADV_HUGEPAGE);
}

void clear(std::byte* data, std::size_t size) {
  prepare_to_read(data, size);
  for (std::size_t at = 0; at < size; at += page_bytes) {
    const std::size_t n = std::min(page_bytes, size - at);
    if (!all_zero(data + at, n)) std::memset(data + at, 0, n);
  }
}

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
  // With huge pages, writing one byte would commit 2 MiB.
  if (accessible) madvise(pages, size, MADV_NOHUGEPAGE);
  return static_cast<std::byte*>(pages);
}

void prepare_to_read(const std::byte* data, std::size_t size) {
  advise(data, size, page_bytes, populate_read);
}

void write_sparse(std::byte* to, std::size_t size, const range_test& is_zero,
                  const range_action& write) {
  const auto page_is_zero = [&](std::size_t at) {
    return is_zero(at, std::min(page_bytes, size - at));
  };
  for (std::size_t begin = 0, end = 0; begin < size; begin = end) {
    const bool zero = page_is_zero(begin);
    do {
      end = std::min(end + page_bytes, size);
    } while (end < size && page_is_zero(end) == zero);
    if (zero) {
      clear(to + begin, end - begin);
    } else {
      prepare_to_write(to + begin, end - begin);
      write(begin, end - begin);
    }
  }
}

void copy_sparse(std::byte* to, const std::byte* from, std::size_t size) {
  prepare_to_read(from, size);
  write_sparse(
      to, size, [&](std::size_t at, std::size_t n) { return all_zero(from + at, n); },
      [&](std::size_t at, std::size_t n) { std::memmove(to + at, from + at, n); });
}

void copy_bytes(std::byte* to, const std::byte* from, std::size_t size) {
  if (to == from || size == 0) return;
  if (size >= lazy_from) return copy_sparse(to, from, size);
  std::memmove(to, from, size);
}

void fill_bytes(std::byte* to, int value, std::size_t size) {
  if (size >= lazy_from && value == 0) return clear(to, size);
  prepare_to_write(to, size);
  if (size != 0) std::memset(to, value, size);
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
