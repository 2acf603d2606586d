// The driver's virtual memory calls: a reserved range of addresses, into which allocations are
// mapped. The bytes belong to the range, so that neighbouring mappings form one buffer.
#include <cuda.h>

#include "call.hpp"
#include "machine.hpp"
#include "memory.hpp"

namespace ncclpp::sim::detail {
namespace {

constexpr std::size_t granularity = std::size_t{2} << 20U;

CUresult memory_function(const char* name, body_ref body) {
  return static_cast<CUresult>(driver_call(name, body));
}

bool is_whole(std::size_t size) { return size != 0 && size % granularity == 0; }

int device_of(const CUmemLocation& place) {
  require(place.type == CU_MEM_LOCATION_TYPE_DEVICE, cudaErrorNotSupported);
  named_device(place.id);
  return place.id;
}

/// The mappings that exactly cover a range.
std::vector<std::shared_ptr<allocation>> mappings_of(CUdeviceptr start, std::size_t size) {
  std::vector<std::shared_ptr<allocation>> found;
  for (CUdeviceptr next = start; next != start + size; next += found.back()->size) {
    const auto at = machine().allocations.find(next);
    require(at != machine().allocations.end() && at->second->kind == memory_kind::mapped);
    found.push_back(at->second);
  }
  return found;
}

bool any_mapped(CUdeviceptr start, std::size_t size) {
  const auto above = machine().allocations.lower_bound(start);
  return look_up(to_handle<void*>(start)).owner ||
         (above != machine().allocations.end() && above->first < start + size);
}

CUresult get_granularity(std::size_t* size, const CUmemAllocationProp* properties,
                         CUmemAllocationGranularity_flags /*option*/) {
  return memory_function("cuMemGetAllocationGranularity", [&] {
    require(size != nullptr && properties != nullptr);
    *size = granularity;
  });
}

CUresult reserve_addresses(CUdeviceptr* start, std::size_t size, std::size_t /*alignment*/,
                           CUdeviceptr /*hint*/, unsigned long long flags) {
  return memory_function("cuMemAddressReserve", [&] {
    require(start != nullptr && is_whole(size) && flags == 0);
    const auto range = std::make_shared<allocation>(memory_kind::device, -1, size, nullptr);
    *start = to_id(range->address);
    machine().reserved_ranges[*start] = range;
  });
}

CUresult free_addresses(CUdeviceptr start, std::size_t size) {
  return memory_function("cuMemAddressFree", [&] {
    const auto range = machine().reserved_ranges.find(start);
    require(range != machine().reserved_ranges.end() && range->second->size == size);
    require(!any_mapped(start, size));
    machine().reserved_ranges.erase(range);
  });
}

CUresult create_memory(CUmemGenericAllocationHandle* handle, std::size_t size,
                       const CUmemAllocationProp* properties, unsigned long long flags) {
  return memory_function("cuMemCreate", [&] {
    require(handle != nullptr && properties != nullptr && is_whole(size) && flags == 0);
    const int device = device_of(properties->location);
    reserve_device_memory(device, size);
    *handle = next_id();
    machine().physical_memory[*handle] = {device, size};
  });
}

CUresult map_memory(CUdeviceptr start, std::size_t size, std::size_t offset,
                    CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return memory_function("cuMemMap", [&] {
    const auto memory = machine().physical_memory.find(handle);
    auto range = machine().reserved_ranges.upper_bound(start);
    require(memory != machine().physical_memory.end() && offset == 0 && flags == 0);
    require(range != machine().reserved_ranges.begin() && !any_mapped(start, size));
    --range;
    require((start - range->first) % granularity == 0 &&
            start - range->first + size <= range->second->size);
    physical_allocation& physical = memory->second;
    require(size == physical.size && !physical.was_mapped, cudaErrorNotSupported);
    physical.was_mapped = true;
    ++physical.references;
    const auto made = std::make_shared<allocation>(memory_kind::mapped, physical.device, size,
                                                   to_handle<void*>(start));
    made->virtual_memory = true;
    made->range = range->second;
    made->handle = handle;
    machine().allocations[start] = made;
  });
}

CUresult set_access(CUdeviceptr start, std::size_t size, const CUmemAccessDesc* grants,
                    std::size_t count) {
  return memory_function("cuMemSetAccess", [&] {
    require(grants != nullptr && count != 0);
    for (const auto& mapping : mappings_of(start, size)) {
      for (const CUmemAccessDesc* grant = grants; grant != grants + count; ++grant) {
        const int device = device_of(grant->location);
        require(device == mapping->device || can_access(device, mapping->device),
                cudaErrorInvalidDevice);
        mapping->grants.erase(device);
        if (grant->flags != CU_MEM_ACCESS_FLAGS_PROT_NONE) mapping->grants.insert(device);
      }
    }
  });
}

CUresult unmap_memory(CUdeviceptr start, std::size_t size) {
  return memory_function("cuMemUnmap", [&] {
    for (const auto& mapping : mappings_of(start, size)) {
      mapping->freed = true;
      machine().allocations.erase(to_id(mapping->address));
      release_physical(mapping->handle);
    }
  });
}

}  // namespace

bool release_physical(std::uintptr_t handle) {
  const auto memory = machine().physical_memory.find(handle);
  if (memory == machine().physical_memory.end()) return false;
  if (--memory->second.references != 0) return true;
  device_at(memory->second.device).used_memory -= memory->second.size;
  machine().physical_memory.erase(memory);
  return true;
}

void* virtual_memory_symbol(std::string_view name) {
  if (name == "cuMemGetAllocationGranularity") return reinterpret_cast<void*>(&get_granularity);
  if (name == "cuMemAddressReserve") return reinterpret_cast<void*>(&reserve_addresses);
  if (name == "cuMemAddressFree") return reinterpret_cast<void*>(&free_addresses);
  if (name == "cuMemCreate") return reinterpret_cast<void*>(&create_memory);
  if (name == "cuMemMap") return reinterpret_cast<void*>(&map_memory);
  if (name == "cuMemSetAccess") return reinterpret_cast<void*>(&set_access);
  if (name == "cuMemUnmap") return reinterpret_cast<void*>(&unmap_memory);
  return nullptr;
}

}  // namespace ncclpp::sim::detail
