// Allocation, pools and pointer queries.
#include <sys/mman.h>

#include <algorithm>

#include "call.hpp"
#include "machine.hpp"
#include "memory.hpp"
#include "stream.hpp"

namespace ncclpp::sim::detail {
namespace {

// One more page than the size needs, so that an overrun is never inside the next allocation.
std::size_t mapped_size(std::size_t bytes) { return bytes + 4096; }

bool uses_device_memory(memory_kind kind) {
  return kind == memory_kind::device || kind == memory_kind::pool || kind == memory_kind::nccl;
}

/// Takes an allocation out of the program's reach.
std::shared_ptr<allocation> retire(void* pointer, std::initializer_list<memory_kind> kinds) {
  const auto found = machine().allocations.find(to_id(pointer));
  if (found == machine().allocations.end() ||
      std::count(kinds.begin(), kinds.end(), found->second->kind) == 0) {
    misuse("the pointer is already freed, or is not one that this function frees");
    throw cuda_failure{cudaErrorInvalidValue};
  }
  std::shared_ptr<allocation> memory = std::move(found->second);
  machine().allocations.erase(found);
  if (uses_device_memory(memory->kind)) device_at(memory->device).used_memory -= memory->size;
  return memory;
}

cudaError_t allocate_call(const char* name, void** pointer, memory_kind kind, std::size_t bytes) {
  return cuda_call(name, [&] {
    require(pointer != nullptr);
    const int device = current_context();
    forbid_during_capture();
    *pointer = allocate(kind, device, bytes);
  });
}

/// A buffer may go on into the next mappings, as far as those grant the same access.
location locate_mapped(const std::shared_ptr<allocation>& first, std::size_t offset) {
  const auto& all = machine().allocations;
  std::size_t size = 0;
  for (auto next = all.find(to_id(first->address));
       next != all.end() && next->second->grants == first->grants;
       next = all.find(to_id(first->address) + size)) {
    size += next->second->size;
  }
  std::byte* const base = first->range->data() + (first->address - first->range->address);
  return {first, base + offset, size - offset};
}

constexpr std::uintptr_t first_pool = std::uintptr_t{0x50} << 56U;

cudaMemPool_t pool_of(int device) {
  named_device(device);
  return to_handle<cudaMemPool_t>(first_pool + static_cast<std::uintptr_t>(device));
}

int pool_device(cudaMemPool_t pool) {
  require(to_id(pool) - first_pool < machine().devices.size());
  return static_cast<int>(to_id(pool) - first_pool);
}

void allocate_async(void** pointer, std::size_t bytes, int device, const stream_state& stream) {
  require(pointer != nullptr);
  if (!stream.capture) forbid_during_capture();
  *pointer = allocate(memory_kind::pool, device, bytes);
}

}  // namespace

allocation::allocation(memory_kind of_kind, int on_device, std::size_t bytes, void* existing)
    : kind{of_kind}, device{on_device}, size{bytes}, address{static_cast<std::byte*>(existing)} {
  if (kind == memory_kind::registered || kind == memory_kind::mapped) return;
  if (!host_can_read()) backing.emplace(size);
  address = map_pages(mapped_size(size), host_can_read());
}

allocation::~allocation() {
  if (kind != memory_kind::registered && kind != memory_kind::mapped)
    munmap(address, mapped_size(size));
}

bool location::reachable_from(int device, std::size_t bytes) const {
  if (bytes == 0) return true;
  if (!owner || owner->freed || bytes > room) return false;
  if (owner->kind == memory_kind::mapped) return owner->grants.count(device) != 0;
  if (owner->host_can_read() || owner->device == device) return true;
  if (owner->kind == memory_kind::nccl) return can_access(device, owner->device);
  if (owner->kind == memory_kind::pool) {
    return device_at(owner->device).pool_grants.count(device) != 0;
  }
  return device_at(device).peers.count(owner->device) != 0;
}

location look_up(const void* pointer) {
  const auto& all = machine().allocations;
  if (auto above = all.upper_bound(to_id(pointer)); above != all.begin()) {
    const auto& [start, memory] = *--above;
    if (const std::size_t offset = to_id(pointer) - start; offset < memory->size) {
      if (memory->range) return locate_mapped(memory, offset);
      return {memory, memory->data() + offset, memory->size - offset};
    }
  }
  return {nullptr, to_handle<std::byte*>(to_id(pointer)), pointer != nullptr ? SIZE_MAX : 0};
}

location locate(const void* pointer) {
  location where = look_up(pointer);
  if (!where.on_device()) return where;
  allocation& memory = where.owner->range ? *where.owner->range : *where.owner;
  if (!std::exchange(memory.used, true))
    scribble(memory.data(), std::min(memory.size, chunk_bytes));
  return where;
}

void reserve_device_memory(int device, std::size_t bytes) {
  require(bytes <= free_bytes(device_at(device)), cudaErrorMemoryAllocation);
  device_at(device).used_memory += bytes;
}

std::size_t free_bytes(const device_state& device) {
  const std::size_t used = device.used_memory + held_by_communicators(device);
  return device.total_memory - std::min(device.total_memory, device.held_by_others + used);
}

void* allocate(memory_kind kind, int device, std::size_t bytes) {
  if (bytes == 0) return nullptr;
  constexpr std::size_t host_limit = std::size_t{1} << 38U;
  device_state& owner = context_of(device);
  require(bytes <= (uses_device_memory(kind) ? free_bytes(owner) : host_limit),
          cudaErrorMemoryAllocation);
  const auto memory = std::make_shared<allocation>(kind, device, bytes, nullptr);
  machine().allocations[to_id(memory->address)] = memory;
  if (uses_device_memory(kind)) owner.used_memory += bytes;
  return memory->address;
}

void free_memory(void* pointer, std::initializer_list<memory_kind> kinds) {
  if (pointer == nullptr) return;
  if (const auto owner = look_up(pointer).owner; owner && owner->kind != memory_kind::pool) {
    wait(drained(owner->device));
  }
  const std::shared_ptr<allocation> memory = retire(pointer, kinds);
  memory->freed = true;
  context_of(memory->device);
}

void free_all_on(int device) {
  const auto all = machine().allocations;
  for (const auto& [address, memory] : all) {
    if (memory->device != device || memory->kind == memory_kind::pool || memory->range) continue;
    retire(memory->address, {memory->kind})->freed = true;
  }
}

NCCLPP_SIM_API cudaError_t cudaMalloc(void** devPtr, size_t size) {
  return allocate_call(__func__, devPtr, memory_kind::device, size);
}

NCCLPP_SIM_API cudaError_t cudaMallocPitch(void** devPtr, size_t* pitch, size_t width,
                                           size_t height) {
  const std::size_t row = (width + 511) / 512 * 512;
  if (pitch != nullptr) *pitch = row;
  return allocate_call(__func__, devPtr, memory_kind::device, row * height);
}

NCCLPP_SIM_API cudaError_t cudaMallocManaged(void** devPtr, size_t size, unsigned /*flags*/) {
  return allocate_call(__func__, devPtr, memory_kind::managed, size);
}

NCCLPP_SIM_API cudaError_t cudaMallocHost(void** ptr, size_t size) {
  return allocate_call(__func__, ptr, memory_kind::pinned, size);
}

NCCLPP_SIM_API cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned /*flags*/) {
  return allocate_call(__func__, pHost, memory_kind::pinned, size);
}

NCCLPP_SIM_API cudaError_t cudaFree(void* devPtr) {
  return cuda_call(__func__, [&] {
    forbid_during_capture();
    free_memory(devPtr, {memory_kind::device, memory_kind::pool, memory_kind::managed});
    current_context();
  });
}

NCCLPP_SIM_API cudaError_t cudaFreeHost(void* ptr) {
  return cuda_call(__func__, [&] {
    forbid_during_capture();
    free_memory(ptr, {memory_kind::pinned});
    current_context();
  });
}

NCCLPP_SIM_API cudaError_t cudaHostRegister(void* ptr, size_t size, unsigned /*flags*/) {
  return cuda_call(__func__, [&] {
    const int device = current_context();
    require(ptr != nullptr && size != 0);
    const location start = locate(ptr);
    require(start.pageable() || start.owner->kind == memory_kind::registered);
    auto& all = machine().allocations;
    const auto above = all.lower_bound(to_id(ptr));
    require(start.pageable() && (above == all.end() || above->first - to_id(ptr) >= size),
            cudaErrorHostMemoryAlreadyRegistered);
    all[to_id(ptr)] = std::make_shared<allocation>(memory_kind::registered, device, size, ptr);
  });
}

NCCLPP_SIM_API cudaError_t cudaHostUnregister(void* ptr) {
  return cuda_call(__func__, [&] {
    require(!locate(ptr).pageable(), cudaErrorHostMemoryNotRegistered);
    free_memory(ptr, {memory_kind::registered});
  });
}

NCCLPP_SIM_API cudaError_t cudaHostGetDevicePointer(void** pDevice, void* pHost, unsigned flags) {
  return cuda_call(__func__, [&] {
    current_context();
    const location where = locate(pHost);
    require(pDevice != nullptr && flags == 0 && where.owner && where.owner->on_host());
    *pDevice = pHost;
  });
}

NCCLPP_SIM_API cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes,
                                                    const void* ptr) {
  return cuda_call(__func__, [&] {
    require(attributes != nullptr);
    const int device = current_context();
    const location where = look_up(ptr);
    void* const address = to_handle<void*>(to_id(ptr));
    *attributes = {};
    attributes->device = where.owner ? where.owner->device : cudaInvalidDeviceId;
    attributes->hostPointer = where.on_device() ? nullptr : address;
    attributes->devicePointer = where.reachable_from(device, 1) ? address : nullptr;
    if (where.on_device()) {
      attributes->type = cudaMemoryTypeDevice;
    } else if (where.owner) {
      attributes->type = where.owner->on_host() ? cudaMemoryTypeHost : cudaMemoryTypeManaged;
    }
  });
}

NCCLPP_SIM_API cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return cuda_call(__func__, [&] {
    const device_state& device = device_at(current_context());
    if (free != nullptr) *free = free_bytes(device);
    if (total != nullptr) *total = device.total_memory;
  });
}

NCCLPP_SIM_API cudaError_t cudaMallocAsync(void** devPtr, size_t size, cudaStream_t hStream) {
  return cuda_call(__func__, [&] {
    const auto stream = use_stream(hStream);
    allocate_async(devPtr, size, stream->device, *stream);
  });
}

NCCLPP_SIM_API cudaError_t cudaMallocFromPoolAsync(void** ptr, size_t size, cudaMemPool_t memPool,
                                                   cudaStream_t stream) {
  return cuda_call(__func__,
                   [&] { allocate_async(ptr, size, pool_device(memPool), *use_stream(stream)); });
}

NCCLPP_SIM_API cudaError_t cudaFreeAsync(void* devPtr, cudaStream_t hStream) {
  return cuda_call(__func__, [&] {
    const auto stream = find_stream(hStream, this_thread().device);
    if (!stream->capture) forbid_during_capture();
    if (devPtr == nullptr) return;
    const auto memory = retire(devPtr, {memory_kind::device, memory_kind::pool});
    current_context();
    // A graph's memory serves every replay, and goes with the graph.
    submit(stream, [memory, replayed = stream->capture != nullptr] {
      memory->freed = !replayed;
      return true;
    });
  });
}

NCCLPP_SIM_API cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* memPool, int device) {
  const auto body = [&] {
    require(memPool != nullptr);
    *memPool = pool_of(device);
  };
  return cuda_call(__func__, body, device);
}

NCCLPP_SIM_API cudaError_t cudaDeviceGetMemPool(cudaMemPool_t* memPool, int device) {
  const auto body = [&] {
    require(memPool != nullptr);
    *memPool = pool_of(device);
  };
  return cuda_call(__func__, body, device);
}

NCCLPP_SIM_API cudaError_t cudaMemPoolSetAccess(cudaMemPool_t memPool,
                                                const cudaMemAccessDesc* descList, size_t count) {
  return cuda_call(__func__, [&] {
    const int owner = pool_device(memPool);
    require(descList != nullptr || count == 0);
    for (std::size_t i = 0; i < count; ++i) {
      require(descList[i].location.type == cudaMemLocationTypeDevice);
      const int accessor = descList[i].location.id;
      named_device(accessor);
      if (descList[i].flags == cudaMemAccessFlagsProtNone) {
        require(accessor != owner, cudaErrorInvalidDevice);
        device_at(owner).pool_grants.erase(accessor);
      } else {
        require(accessor == owner || can_access(accessor, owner), cudaErrorInvalidDevice);
        device_at(owner).pool_grants.insert(accessor);
      }
    }
  });
}

NCCLPP_SIM_API cudaError_t cudaMemPoolGetAccess(cudaMemAccessFlags* flags, cudaMemPool_t memPool,
                                                cudaMemLocation* location) {
  return cuda_call(__func__, [&] {
    const int owner = pool_device(memPool);
    require(flags != nullptr && location != nullptr);
    named_device(location->id);
    const bool granted =
        location->id == owner || device_at(owner).pool_grants.count(location->id) != 0;
    *flags = granted ? cudaMemAccessFlagsProtReadWrite : cudaMemAccessFlagsProtNone;
  });
}

NCCLPP_SIM_API cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t memPool, cudaMemPoolAttr attr,
                                                   void* value) {
  return cuda_call(__func__, [&] {
    require(value != nullptr);
    require(attr == cudaMemPoolAttrReleaseThreshold, cudaErrorNotSupported);
    device_at(pool_device(memPool)).pool_release_threshold = *static_cast<std::uint64_t*>(value);
  });
}

NCCLPP_SIM_API cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t memPool, cudaMemPoolAttr attr,
                                                   void* value) {
  return cuda_call(__func__, [&] {
    require(value != nullptr);
    require(attr == cudaMemPoolAttrReleaseThreshold, cudaErrorNotSupported);
    *static_cast<std::uint64_t*>(value) = device_at(pool_device(memPool)).pool_release_threshold;
  });
}

NCCLPP_SIM_API cudaError_t cudaMemPoolTrimTo(cudaMemPool_t memPool, size_t /*minBytesToKeep*/) {
  return cuda_call(__func__, [&] { pool_device(memPool); });  // the pool caches nothing
}

}  // namespace ncclpp::sim::detail
