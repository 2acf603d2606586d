// Counts the heap by owner, because all the ranks of the benchmark share one process.
#pragma once

#include <atomic>
#include <cstddef>

namespace bench {

// The bytes that `operator new` has handed out for an owner, whichever thread frees them. It must
// outlive them all.
struct heap_account {
  std::atomic<std::size_t> bytes{0};
  std::atomic<std::size_t> peak{0};
};

// Charges what this thread allocates to `account`, which may be null, for as long as it lives.
class charge_scope {
 public:
  explicit charge_scope(heap_account* account) noexcept;
  charge_scope(const charge_scope&) = delete;
  charge_scope& operator=(const charge_scope&) = delete;
  ~charge_scope();

 private:
  heap_account* previous_;
};

// The next thread to make its first allocation takes this account for life, and leaves null.
extern std::atomic<heap_account*> account_for_next_thread;

}  // namespace bench
