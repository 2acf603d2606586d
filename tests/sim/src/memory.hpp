// Allocations, and how a pointer that the program holds maps to host memory.
#pragma once

#include <optional>
#include <set>

#include "bytes.hpp"
#include "core.hpp"

namespace ncclpp::sim::detail {

struct stream_state;

enum class memory_kind { device, pool, nccl, managed, pinned, registered, mapped };

struct allocation {
  allocation(memory_kind of_kind, int on_device, std::size_t bytes, void* existing);
  ~allocation();
  allocation(const allocation&) = delete;
  allocation& operator=(const allocation&) = delete;

  [[nodiscard]] bool on_host() const {
    return kind == memory_kind::pinned || kind == memory_kind::registered;
  }
  [[nodiscard]] bool host_can_read() const { return on_host() || kind == memory_kind::managed; }
  /// Where the host finds its first byte.
  [[nodiscard]] std::byte* data() const { return backing ? backing->data() : address; }

  memory_kind kind;
  int device;
  std::size_t size;
  std::byte* address = nullptr;  ///< what the program holds
  std::optional<block> backing;  ///< where the bytes are, if not at the address
  bool used = false;
  bool freed = false;
  bool virtual_memory = false;  ///< mapped, or from ncclMemAlloc unless NCCL_CUMEM_ENABLE is 0
  int retains = 0;              ///< of its handle, if it is from ncclMemAlloc

  // Only for what cuMemMap has mapped.
  std::shared_ptr<allocation> range;  ///< the reserved addresses, which hold its bytes
  std::uintptr_t handle = 0;
  std::set<int> grants;  ///< the devices that may access it
};

/// A pointer, resolved. It keeps the bytes mapped even after the program has freed them.
struct location {
  std::shared_ptr<allocation> owner;  ///< null for pageable memory
  std::byte* data = nullptr;
  std::size_t room = 0;  ///< bytes to the end of the allocation

  [[nodiscard]] bool pageable() const { return !owner; }
  [[nodiscard]] bool on_device() const { return owner && !owner->host_can_read(); }
  [[nodiscard]] bool freed() const { return owner && owner->freed; }
  /// Whether a kernel on the device may touch that many bytes here.
  [[nodiscard]] bool reachable_from(int device, std::size_t bytes) const;
};

/// Resolves a pointer whose bytes will be read or written. The first use of device memory puts junk
/// at its start, so that a program which reads what it never wrote goes wrong.
location locate(const void* pointer);
/// Resolves a pointer only to ask about it, which commits no memory.
location look_up(const void* pointer);

/// Counts that many bytes as used. Throws if the device has too few left.
void reserve_device_memory(int device, std::size_t bytes);
/// Drops a reference to an allocation of cuMemCreate. False if there is none with that handle.
bool release_physical(std::uintptr_t handle);
/// One of the driver's virtual memory functions by name, or null.
void* virtual_memory_symbol(std::string_view name);

/// Allocates on the device. Zero bytes give null.
void* allocate(memory_kind kind, int device, std::size_t bytes);
/// Waits for the device unless the memory is from a pool, then frees it.
void free_memory(void* pointer, std::initializer_list<memory_kind> kinds);
/// Frees every allocation that resetting the device would.
void free_all_on(int device);

/// Enqueues a copy as cudaMemcpyAsync does.
void enqueue_copy(const std::shared_ptr<stream_state>& stream, void* to, const void* from,
                  std::size_t bytes, cudaMemcpyKind kind);

}  // namespace ncclpp::sim::detail
