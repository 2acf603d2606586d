#include "heap_account.hpp"

#include <cstdlib>
#include <new>
#include <utility>

namespace bench {

std::atomic<heap_account*> account_for_next_thread{nullptr};

namespace {

struct alignas(std::max_align_t) block_header {
  heap_account* account;
  std::size_t size;
};

thread_local heap_account* current = nullptr;
thread_local bool has_allocated = false;

void* allocate(std::size_t size) noexcept {
  if (!std::exchange(has_allocated, true) && current == nullptr) {
    current = account_for_next_thread.exchange(nullptr);
  }
  void* const block = std::malloc(sizeof(block_header) + size);
  if (block == nullptr) return nullptr;
  if (current != nullptr) {
    const std::size_t total = current->bytes += size;
    std::size_t peak = current->peak;
    while (peak < total && !current->peak.compare_exchange_weak(peak, total)) {
    }
  }
  return new (block) block_header{current, size} + 1;
}

void release(void* memory) noexcept {
  if (memory == nullptr) return;
  block_header* const header = static_cast<block_header*>(memory) - 1;
  if (header->account != nullptr) header->account->bytes -= header->size;
  std::free(header);
}

}  // namespace

charge_scope::charge_scope(heap_account* account) noexcept
    : previous_{std::exchange(current, account)} {}

charge_scope::~charge_scope() { current = previous_; }

}  // namespace bench

// Each form is replaced, because a sanitizer's own would not call the plain ones.
void* operator new(std::size_t size) {
  void* const memory = bench::allocate(size);
  if (memory == nullptr) throw std::bad_alloc{};
  return memory;
}
void* operator new[](std::size_t size) { return operator new(size); }
void* operator new(std::size_t size, const std::nothrow_t& /*tag*/) noexcept {
  return bench::allocate(size);
}
void* operator new[](std::size_t size, const std::nothrow_t& /*tag*/) noexcept {
  return bench::allocate(size);
}
void operator delete(void* memory) noexcept { bench::release(memory); }
void operator delete[](void* memory) noexcept { bench::release(memory); }
void operator delete(void* memory, std::size_t /*size*/) noexcept { bench::release(memory); }
void operator delete[](void* memory, std::size_t /*size*/) noexcept { bench::release(memory); }
