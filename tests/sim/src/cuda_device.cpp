// Devices, contexts, peer access, versions, and the few driver functions.
#include <cuda.h>
#include <strings.h>

#include <cstdio>

#include "call.hpp"
#include "machine.hpp"
#include "memory.hpp"
#include "stream.hpp"

namespace ncclpp::sim::detail {
namespace {

cudaDeviceProp properties_of(const device_state& device) {
  const auto get = [&](cudaDeviceAttr which) { return attribute_of(device, which); };
  cudaDeviceProp p{};
  std::snprintf(p.name, sizeof p.name, "%s", device.name.c_str());
  p.uuid = uuid(device.physical);
  p.totalGlobalMem = device.total_memory;
  p.major = get(cudaDevAttrComputeCapabilityMajor);
  p.minor = get(cudaDevAttrComputeCapabilityMinor);
  p.multiProcessorCount = get(cudaDevAttrMultiProcessorCount);
  p.memoryBusWidth = get(cudaDevAttrGlobalMemoryBusWidth);
  p.l2CacheSize = get(cudaDevAttrL2CacheSize);
  p.warpSize = get(cudaDevAttrWarpSize);
  p.maxThreadsPerBlock = get(cudaDevAttrMaxThreadsPerBlock);
  p.maxThreadsPerMultiProcessor = get(cudaDevAttrMaxThreadsPerMultiProcessor);
  p.sharedMemPerBlock = static_cast<std::size_t>(get(cudaDevAttrMaxSharedMemoryPerBlock));
  p.regsPerBlock = get(cudaDevAttrMaxRegistersPerBlock);
  p.asyncEngineCount = get(cudaDevAttrAsyncEngineCount);
  p.pciDomainID = get(cudaDevAttrPciDomainId);
  p.pciBusID = get(cudaDevAttrPciBusId);
  p.pciDeviceID = get(cudaDevAttrPciDeviceId);
  p.integrated = get(cudaDevAttrIntegrated);
  p.ECCEnabled = get(cudaDevAttrEccEnabled);
  p.unifiedAddressing = get(cudaDevAttrUnifiedAddressing);
  p.managedMemory = get(cudaDevAttrManagedMemory);
  p.concurrentManagedAccess = get(cudaDevAttrConcurrentManagedAccess);
  p.concurrentKernels = get(cudaDevAttrConcurrentKernels);
  p.canMapHostMemory = get(cudaDevAttrCanMapHostMemory);
  p.memoryPoolsSupported = get(cudaDevAttrMemoryPoolsSupported);
  p.streamPrioritiesSupported = get(cudaDevAttrStreamPrioritiesSupported);
#if CUDART_VERSION < 13000
  p.clockRate = get(cudaDevAttrClockRate);
  p.memoryClockRate = get(cudaDevAttrMemoryClockRate);
  p.computeMode = get(cudaDevAttrComputeMode);
#endif
  return p;
}

template <class State>
void erase_on_device(handle_map<State>& map, int device) {
  for (auto item = map.begin(); item != map.end();) {
    item = item->second->device == device ? map.erase(item) : std::next(item);
  }
}

constexpr std::uintptr_t first_context = std::uintptr_t{0x4F} << 56U;

CUcontext primary_context(int device) {
  return to_handle<CUcontext>(first_context + static_cast<std::uintptr_t>(device));
}

// The codes that these can give have the same numbers in the driver and the runtime.
CUresult driver_function(const char* name, body_ref body) {
  return static_cast<CUresult>(driver_call(name, body));
}

CUresult get_current_context(CUcontext* context) {
  return driver_function("cuCtxGetCurrent", [&] {
    const thread_state& thread = this_thread();
    store(context, thread.bound ? primary_context(thread.device) : nullptr);
  });
}

CUresult set_current_context(CUcontext context) {
  return driver_function("cuCtxSetCurrent", [&] {
    const std::uintptr_t device = context != nullptr ? to_id(context) - first_context : 0;
    require(device < machine().devices.size(), cudaErrorDeviceUninitialized);
    this_thread().device = static_cast<int>(device);
    this_thread().bound = context != nullptr;
  });
}

CUresult get_context_id(CUcontext context, unsigned long long* id) {
  return driver_function("cuCtxGetId", [&] {
    require(context != nullptr || this_thread().bound, cudaErrorDeviceUninitialized);
    if (context == nullptr) context = primary_context(this_thread().device);
    const std::uintptr_t device = to_id(context) - first_context;
    require(device < machine().devices.size(), cudaErrorDeviceUninitialized);
    const device_state& state = machine().devices[device];
    require(state.has_context, cudaErrorContextIsDestroyed);
    // No id comes twice in a process, not even after sim::reset.
    store(id, (machine().id << 32U) + 1ULL + device + state.resets * machine().devices.size());
  });
}

CUresult get_device(CUdevice* device, int ordinal) {
  return driver_function("cuDeviceGet", [&] {
    named_device(ordinal);
    store(device, ordinal);
  });
}

CUresult get_uuid(CUuuid* id, CUdevice device) {
  return driver_function("cuDeviceGetUuid",
                         [&] { store(id, uuid(named_device(device).physical)); });
}

/// The handle of an allocation from ncclMemAlloc is its address.
CUresult retain_allocation(CUmemGenericAllocationHandle* handle, void* address) {
  return driver_function("cuMemRetainAllocationHandle", [&] {
    const location where = look_up(address);
    require(where.owner && where.owner->virtual_memory);
    if (where.owner->range) {
      store(handle, CUmemGenericAllocationHandle{where.owner->handle});
      ++machine().physical_memory.at(where.owner->handle).references;
      return;
    }
    store(handle, CUmemGenericAllocationHandle{to_id(where.owner->address)});
    ++where.owner->retains;
  });
}

CUresult release_allocation(CUmemGenericAllocationHandle handle) {
  return driver_function("cuMemRelease", [&] {
    if (release_physical(handle)) return;
    const location where = look_up(to_handle<void*>(handle));
    if (!where.owner || where.owner->retains == 0) {
      misuse("the allocation's handle was not retained");
      throw cuda_failure{cudaErrorInvalidValue};
    }
    --where.owner->retains;
  });
}

CUresult retain_context(CUcontext* context, CUdevice device) {
  return driver_function("cuDevicePrimaryCtxRetain", [&] {
    device_state& state = named_device(device);
    store(context, primary_context(device));
    state.has_context = true;
    ++state.context_retains;
  });
}

CUresult release_context(CUdevice device) {
  return driver_function("cuDevicePrimaryCtxRelease", [&] {
    require(device >= 0 && device < device_count(), cudaErrorInvalidDevice);
    if (device_at(device).context_retains == 0) {
      misuse("the context was not retained");
      throw cuda_failure{cudaErrorDeviceUninitialized};
    }
    --device_at(device).context_retains;
  });
}

CUresult context_state(CUdevice device, unsigned* flags, int* active) {
  return driver_function("cuDevicePrimaryCtxGetState", [&] {
    store(active, named_device(device).has_context ? 1 : 0);
    store(flags, 0U);
  });
}

cudaError_t entry_point(const char* name, const char* symbol, void** function,
                        cudaDriverEntryPointQueryResult* status) {
  return cuda_call(name, [&] {
    require(symbol != nullptr);
    store(function, driver_symbol(symbol));
    if (status == nullptr) return;
    *status =
        *function != nullptr ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  });
}

}  // namespace

void* driver_symbol(std::string_view name) {
  if (name == "cuCtxGetCurrent") return reinterpret_cast<void*>(&get_current_context);
  if (name == "cuCtxSetCurrent") return reinterpret_cast<void*>(&set_current_context);
  if (name == "cuCtxGetId") return reinterpret_cast<void*>(&get_context_id);
  // These two are counted and fail under the runtime's names, whichever way they are called.
  if (name == "cuEventRecord") return reinterpret_cast<void*>(&cudaEventRecord);
  if (name == "cuStreamIsCapturing") return reinterpret_cast<void*>(&cudaStreamIsCapturing);
  if (name == "cuDeviceGet") return reinterpret_cast<void*>(&get_device);
  if (name == "cuDeviceGetUuid") return reinterpret_cast<void*>(&get_uuid);
  if (name == "cuMemRetainAllocationHandle") return reinterpret_cast<void*>(&retain_allocation);
  if (name == "cuMemRelease") return reinterpret_cast<void*>(&release_allocation);
  if (name == "cuDevicePrimaryCtxRetain") return reinterpret_cast<void*>(&retain_context);
  if (name == "cuDevicePrimaryCtxRelease") return reinterpret_cast<void*>(&release_context);
  if (name == "cuDevicePrimaryCtxGetState") return reinterpret_cast<void*>(&context_state);
  if (void* const found = virtual_memory_symbol(name)) return found;
  return module_symbol(name);
}

NCCLPP_SIM_API cudaError_t cudaGetDriverEntryPoint(const char* symbol, void** funcPtr,
                                                   unsigned long long /*flags*/,
                                                   cudaDriverEntryPointQueryResult* driverStatus) {
  return entry_point(__func__, symbol, funcPtr, driverStatus);
}

NCCLPP_SIM_API cudaError_t cudaGetDriverEntryPointByVersion(
    const char* symbol, void** funcPtr, unsigned /*cudaVersion*/, unsigned long long /*flags*/,
    cudaDriverEntryPointQueryResult* driverStatus) {
  return entry_point(__func__, symbol, funcPtr, driverStatus);
}

NCCLPP_SIM_API cudaError_t cudaDriverGetVersion(int* driverVersion) {
  return driverless_call(__func__, [&] { store(driverVersion, machine().driver_version); });
}

NCCLPP_SIM_API cudaError_t cudaRuntimeGetVersion(int* runtimeVersion) {
  return driverless_call(__func__, [&] { store(runtimeVersion, CUDART_VERSION); });
}

NCCLPP_SIM_API cudaError_t cudaGetDeviceCount(int* count) {
  return cuda_call(__func__, [&] { store(count, device_count()); });
}

NCCLPP_SIM_API cudaError_t cudaGetDevice(int* device) {
  return cuda_call(__func__, [&] { store(device, this_thread().device); });
}

NCCLPP_SIM_API cudaError_t cudaSetDevice(int device) {
  const auto body = [&] {
    named_device(device).has_context = true;
    this_thread().device = device;
    this_thread().bound = true;
  };
  return cuda_call(__func__, body, device);
}

NCCLPP_SIM_API cudaError_t cudaInitDevice(int device, unsigned /*deviceFlags*/,
                                          unsigned /*flags*/) {
  const auto body = [&] { named_device(device).has_context = true; };
  return cuda_call(__func__, body, device);
}

NCCLPP_SIM_API cudaError_t cudaSetDeviceFlags(unsigned flags) {
  return cuda_call(__func__, [&] { device_at(current_context()).flags = flags; });
}

NCCLPP_SIM_API cudaError_t cudaGetDeviceFlags(unsigned* flags) {
  return cuda_call(__func__, [&] {
    store(flags, named_device(this_thread().device).flags | cudaDeviceMapHost);
  });
}

poll_function synchronize_device(int device) {
  for (const auto& capture : machine().captures) {
    for (const stream_ptr& stream : capture->streams) {
      if (stream->device == device) break_capture(*capture, cudaErrorStreamCaptureUnsupported);
    }
  }
  return drained(device);
}

NCCLPP_SIM_API cudaError_t cudaDeviceSynchronize() {
  return cuda_call(__func__, [&] {
    const int device = current_context();
    wait(synchronize_device(device));
    context_of(device);
  });
}

NCCLPP_SIM_API cudaError_t cudaDeviceReset() {
  return cuda_call(__func__, [&] {
    const int device = this_thread().device;
    named_device(device);
    wait(drained(device));
    free_all_on(device);
    erase_on_device(machine().streams, device);
    erase_on_device(machine().events, device);
    for (device_state& other : machine().devices) other.peers.erase(device);
    device_at(device).peers.clear();
    device_at(device).has_context = false;
    ++device_at(device).resets;
  });
}

NCCLPP_SIM_API cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  const auto body = [&] {
    require(attr > 0 && attr < cudaDevAttrMax);
    store(value, attribute_of(named_device(device), attr));
  };
  return cuda_call(__func__, body, device);
}

// CUDA 12's header renames this to _v2.
NCCLPP_SIM_API cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  const auto body = [&] { store(prop, properties_of(named_device(device))); };
  return cuda_call(__func__, body, device);
}

NCCLPP_SIM_API cudaError_t cudaDeviceGetPCIBusId(char* pciBusId, int len, int device) {
  const auto body = [&] {
    require(pciBusId != nullptr && len > 0);
    const std::string id = bus_id(named_device(device));
    require(std::snprintf(pciBusId, static_cast<std::size_t>(len), "%s", id.c_str()) < len);
  };
  return cuda_call(__func__, body, device);
}

NCCLPP_SIM_API cudaError_t cudaDeviceGetByPCIBusId(int* device, const char* pciBusId) {
  return cuda_call(__func__, [&] {
    require(pciBusId != nullptr);
    for (int index = 0; index < device_count(); ++index) {
      if (strcasecmp(bus_id(device_at(index)).c_str(), pciBusId) == 0) return store(device, index);
    }
    throw cuda_failure{cudaErrorInvalidDevice};
  });
}

NCCLPP_SIM_API cudaError_t cudaDeviceCanAccessPeer(int* canAccessPeer, int device, int peerDevice) {
  const auto body = [&] {
    named_device(device);
    named_device(peerDevice);
    store(canAccessPeer, can_access(device, peerDevice) ? 1 : 0);
  };
  return cuda_call(__func__, body, device);
}

NCCLPP_SIM_API cudaError_t cudaDeviceGetP2PAttribute(int* value, cudaDeviceP2PAttr attr,
                                                     int srcDevice, int dstDevice) {
  const auto body = [&] {
    named_device(srcDevice);
    named_device(dstDevice);
    require(srcDevice != dstDevice, cudaErrorInvalidDevice);
    store(value, attr != cudaDevP2PAttrPerformanceRank && can_access(srcDevice, dstDevice) ? 1 : 0);
  };
  return cuda_call(__func__, body, srcDevice);
}

NCCLPP_SIM_API cudaError_t cudaDeviceEnablePeerAccess(int peerDevice, unsigned flags) {
  return cuda_call(__func__, [&] {
    const int device = current_context();
    named_device(peerDevice);
    require(flags == 0);
    const cudaError_t code = enable_peer(device, peerDevice);
    require(code == cudaSuccess, code);
  });
}

NCCLPP_SIM_API cudaError_t cudaDeviceDisablePeerAccess(int peerDevice) {
  return cuda_call(__func__, [&] {
    const int device = current_context();
    named_device(peerDevice);
    require(device_at(device).peers.erase(peerDevice) != 0, cudaErrorPeerAccessNotEnabled);
  });
}

}  // namespace ncclpp::sim::detail
