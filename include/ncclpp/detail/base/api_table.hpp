#pragma once

/// \file
/// The C functions that ncclpp calls, as lists and as tables of function pointers.

#include <ncclpp/detail/base/config.hpp>

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <cstddef>
#include <cstdint>

// Each list calls X(name, parameter types...).
// clang-format off
#define NCCLPP_CUDA_FUNCTIONS(X)                                                                   \
  X(cudaGetLastError, void)                                                                        \
  X(cudaDriverGetVersion, int*)                                                                    \
  X(cudaRuntimeGetVersion, int*)                                                                   \
  X(cudaGetDeviceCount, int*)                                                                      \
  X(cudaGetDevice, int*)                                                                           \
  X(cudaSetDevice, int)                                                                            \
  X(cudaDeviceSynchronize, void)                                                                   \
  X(cudaDeviceGetAttribute, int*, cudaDeviceAttr, int)                                             \
  X(cudaDeviceGetPCIBusId, char*, int, int)                                                        \
  X(cudaDeviceGetStreamPriorityRange, int*, int*)                                                  \
  X(cudaDeviceCanAccessPeer, int*, int, int)                                                       \
  X(cudaDeviceEnablePeerAccess, int, unsigned)                                                     \
  X(cudaDeviceDisablePeerAccess, int)                                                              \
  X(cudaDeviceGetMemPool, cudaMemPool_t*, int)                                                     \
  X(cudaMemPoolSetAccess, cudaMemPool_t, const cudaMemAccessDesc*, std::size_t)                    \
  X(cudaMemPoolGetAccess, cudaMemAccessFlags*, cudaMemPool_t, cudaMemLocation*)                    \
  X(cudaMalloc, void**, std::size_t)                                                               \
  X(cudaFree, void*)                                                                               \
  X(cudaMallocAsync, void**, std::size_t, cudaStream_t)                                            \
  X(cudaFreeAsync, void*, cudaStream_t)                                                            \
  X(cudaHostAlloc, void**, std::size_t, unsigned)                                                  \
  X(cudaFreeHost, void*)                                                                           \
  X(cudaPointerGetAttributes, cudaPointerAttributes*, const void*)                                 \
  X(cudaMemcpyAsync, void*, const void*, std::size_t, cudaMemcpyKind, cudaStream_t)                \
  X(cudaMemcpyPeerAsync, void*, int, const void*, int, std::size_t, cudaStream_t)                  \
  X(cudaMemsetAsync, void*, int, std::size_t, cudaStream_t)                                        \
  X(cudaStreamCreateWithPriority, cudaStream_t*, unsigned, int)                                    \
  X(cudaStreamDestroy, cudaStream_t)                                                               \
  X(cudaStreamGetId, cudaStream_t, unsigned long long*)                                            \
  X(cudaStreamGetPriority, cudaStream_t, int*)                                                     \
  X(cudaStreamQuery, cudaStream_t)                                                                 \
  X(cudaStreamSynchronize, cudaStream_t)                                                           \
  X(cudaStreamWaitEvent, cudaStream_t, cudaEvent_t, unsigned)                                      \
  X(cudaStreamIsCapturing, cudaStream_t, cudaStreamCaptureStatus*)                                 \
  X(cudaStreamBeginCapture, cudaStream_t, cudaStreamCaptureMode)                                   \
  X(cudaStreamEndCapture, cudaStream_t, cudaGraph_t*)                                              \
  X(cudaThreadExchangeStreamCaptureMode, cudaStreamCaptureMode*)                                   \
  X(cudaEventCreateWithFlags, cudaEvent_t*, unsigned)                                              \
  X(cudaEventDestroy, cudaEvent_t)                                                                 \
  X(cudaEventRecord, cudaEvent_t, cudaStream_t)                                                    \
  X(cudaEventQuery, cudaEvent_t)                                                                   \
  X(cudaEventSynchronize, cudaEvent_t)                                                             \
  X(cudaEventElapsedTime, float*, cudaEvent_t, cudaEvent_t)                                        \
  X(cudaGraphInstantiate, cudaGraphExec_t*, cudaGraph_t, unsigned long long)                       \
  X(cudaGraphLaunch, cudaGraphExec_t, cudaStream_t)                                                \
  X(cudaGraphDestroy, cudaGraph_t)                                                                 \
  X(cudaGraphExecDestroy, cudaGraphExec_t)

// Functions that NCCL 2.19 has.
#define NCCLPP_NCCL_FUNCTIONS(X)                                                                   \
  X(ncclGetVersion, int*)                                                                          \
  X(ncclGetUniqueId, ncclUniqueId*)                                                                \
  X(ncclCommInitRankConfig, ncclComm_t*, int, ncclUniqueId, int, ncclConfig_t*)                    \
  X(ncclCommSplit, ncclComm_t, int, int, ncclComm_t*, ncclConfig_t*)                               \
  X(ncclCommFinalize, ncclComm_t)                                                                  \
  X(ncclCommDestroy, ncclComm_t)                                                                   \
  X(ncclCommAbort, ncclComm_t)                                                                     \
  X(ncclCommGetAsyncError, ncclComm_t, ncclResult_t*)                                              \
  X(ncclCommCount, ncclComm_t, int*)                                                               \
  X(ncclCommUserRank, ncclComm_t, int*)                                                            \
  X(ncclCommCuDevice, ncclComm_t, int*)                                                            \
  X(ncclCommRegister, ncclComm_t, void*, std::size_t, void**)                                      \
  X(ncclCommDeregister, ncclComm_t, void*)                                                         \
  X(ncclMemAlloc, void**, std::size_t)                                                             \
  X(ncclMemFree, void*)                                                                            \
  X(ncclRedOpCreatePreMulSum, ncclRedOp_t*, void*, ncclDataType_t, ncclScalarResidence_t,          \
    ncclComm_t)                                                                                    \
  X(ncclRedOpDestroy, ncclRedOp_t, ncclComm_t)                                                     \
  X(ncclGroupStart, void)                                                                          \
  X(ncclGroupEnd, void)                                                                            \
  X(ncclAllReduce, const void*, void*, std::size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t,       \
    cudaStream_t)                                                                                  \
  X(ncclReduce, const void*, void*, std::size_t, ncclDataType_t, ncclRedOp_t, int, ncclComm_t,     \
    cudaStream_t)                                                                                  \
  X(ncclBroadcast, const void*, void*, std::size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) \
  X(ncclAllGather, const void*, void*, std::size_t, ncclDataType_t, ncclComm_t, cudaStream_t)      \
  X(ncclReduceScatter, const void*, void*, std::size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t,   \
    cudaStream_t)                                                                                  \
  X(ncclSend, const void*, std::size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t)             \
  X(ncclRecv, void*, std::size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t)

// Functions that the NCCL found at run time may lack. A window is a void*, because older headers
// have no type for it.
#define NCCLPP_NEWER_NCCL_FUNCTIONS(X)                                                             \
  X(ncclCommShrink, ncclComm_t, int*, int, ncclComm_t*, ncclConfig_t*, int)                        \
  X(ncclCommWindowRegister, ncclComm_t, void*, std::size_t, void**, int)                           \
  X(ncclCommWindowDeregister, ncclComm_t, void*)                                                   \
  X(ncclAlltoAll, const void*, void*, std::size_t, ncclDataType_t, ncclComm_t, cudaStream_t)       \
  X(ncclGather, const void*, void*, std::size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t)    \
  X(ncclScatter, const void*, void*, std::size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t)

// The same, but an `Api` may lack them too, since release 0.1 did not ask for them.
#define NCCLPP_OPTIONAL_NCCL_FUNCTIONS(X)                                                          \
  X(ncclAllReduceConfig, const void*, void*, std::size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, \
    cudaStream_t, const void*)                                                                     \
  X(ncclReduceConfig, const void*, void*, std::size_t, ncclDataType_t, ncclRedOp_t, int,           \
    ncclComm_t, cudaStream_t, const void*)                                                         \
  X(ncclBroadcastConfig, const void*, void*, std::size_t, ncclDataType_t, int, ncclComm_t,         \
    cudaStream_t, const void*)                                                                     \
  X(ncclAllGatherConfig, const void*, void*, std::size_t, ncclDataType_t, ncclComm_t,              \
    cudaStream_t, const void*)                                                                     \
  X(ncclReduceScatterConfig, const void*, void*, std::size_t, ncclDataType_t, ncclRedOp_t,         \
    ncclComm_t, cudaStream_t, const void*)                                                         \
  X(ncclAlltoAllConfig, const void*, void*, std::size_t, ncclDataType_t, ncclComm_t, cudaStream_t, \
    const void*)                                                                                   \
  X(ncclGatherConfig, const void*, void*, std::size_t, ncclDataType_t, int, ncclComm_t,            \
    cudaStream_t, const void*)                                                                     \
  X(ncclScatterConfig, const void*, void*, std::size_t, ncclDataType_t, int, ncclComm_t,           \
    cudaStream_t, const void*)                                                                     \
  X(ncclPutSignal, const void*, std::size_t, ncclDataType_t, int, void*, std::size_t, int, int,    \
    unsigned, ncclComm_t, cudaStream_t)                                                            \
  X(ncclSignal, int, int, int, unsigned, ncclComm_t, cudaStream_t)                                 \
  X(ncclWaitSignal, int, void*, ncclComm_t, cudaStream_t)                                          \
  X(ncclCommInitRankScalable, ncclComm_t*, int, int, int, ncclUniqueId*, ncclConfig_t*)            \
  X(ncclCommSuspend, ncclComm_t, int)                                                              \
  X(ncclCommResume, ncclComm_t)                                                                    \
  X(ncclCommMemStats, ncclComm_t, int, std::uint64_t*)                                             \
  X(ncclCommGetUniqueId, ncclComm_t, ncclUniqueId*)                                                \
  X(ncclCommGrow, ncclComm_t, int, const ncclUniqueId*, int, ncclComm_t*, ncclConfig_t*)
// clang-format on

NCCLPP_BEGIN_NAMESPACE
namespace detail {

// Weak references under names of our own: they need no declaration from the vendor's header, and
// are null where the library lacks the function, so the program still starts.
#define NCCLPP_X(name, ...) \
  NCCLPP_SHARED ncclResult_t weak_##name(__VA_ARGS__) __asm__(#name) __attribute__((weak));
NCCLPP_NEWER_NCCL_FUNCTIONS(NCCLPP_X)
NCCLPP_OPTIONAL_NCCL_FUNCTIONS(NCCLPP_X)
#undef NCCLPP_X
NCCLPP_SHARED cudaError_t weak_cudaStreamGetDevice(cudaStream_t,
                                                   int*) __asm__("cudaStreamGetDevice")
    __attribute__((weak));

template <class Function, class... Args>
ncclResult_t call_if_present(Function* function, Args... args) {
  return function != nullptr ? function(args...) : ncclInvalidUsage;
}

/// The CUDA runtime, which is always linked.
struct linked_cuda {
#define NCCLPP_X(name, ...) static constexpr cudaError_t (*name)(__VA_ARGS__) = ::name;
  NCCLPP_CUDA_FUNCTIONS(NCCLPP_X)
#undef NCCLPP_X
};

// Only the thin public classes are templates over an `Api`. The code below them takes one of these
// tables instead.
struct cuda_table {
#define NCCLPP_X(name, ...) cudaError_t (*name)(__VA_ARGS__);
  NCCLPP_CUDA_FUNCTIONS(NCCLPP_X)
#undef NCCLPP_X
};

struct nccl_table {
#define NCCLPP_X(name, ...) ncclResult_t (*name)(__VA_ARGS__);
  NCCLPP_NCCL_FUNCTIONS(NCCLPP_X)
#undef NCCLPP_X
  const char* (*ncclGetErrorString)(ncclResult_t);
  const char* (*ncclGetLastError)(ncclComm_t);
  const char* (*load_error)();
};

struct newer_nccl_table {
#define NCCLPP_X(name, ...) ncclResult_t (*name)(__VA_ARGS__);
  NCCLPP_NEWER_NCCL_FUNCTIONS(NCCLPP_X)
  NCCLPP_OPTIONAL_NCCL_FUNCTIONS(NCCLPP_X)
#undef NCCLPP_X
};

struct api_table : cuda_table, nccl_table, newer_nccl_table {};

// name_of<Api>(0) is that member of `Api`, or null if it has none.
#define NCCLPP_X(name, ...)                                                         \
  using name##_pointer = ncclResult_t (*)(__VA_ARGS__);                             \
  template <class Api>                                                              \
  constexpr auto name##_of(int)->decltype(static_cast<name##_pointer>(Api::name)) { \
    return Api::name;                                                               \
  }                                                                                 \
  template <class Api>                                                              \
  constexpr name##_pointer name##_of(long) {                                        \
    return nullptr;                                                                 \
  }
NCCLPP_OPTIONAL_NCCL_FUNCTIONS(NCCLPP_X)
#undef NCCLPP_X

#define NCCLPP_X(name, ...) Api::name,
#define NCCLPP_Y(name, ...) name##_of<Api>(0),
/// Refers to no NCCL symbol, so streams and events cost a program no link to NCCL.
template <class Api>
inline constexpr cuda_table cuda_of{NCCLPP_CUDA_FUNCTIONS(NCCLPP_X)};

/// Enough for buffers, which then compile no wrappers for the newer functions.
template <class Api>
inline constexpr nccl_table nccl_of{NCCLPP_NCCL_FUNCTIONS(NCCLPP_X) Api::ncclGetErrorString,
                                    Api::ncclGetLastError, Api::load_error};

template <class Api>
inline constexpr api_table api_of{
    cuda_of<Api>,
    nccl_of<Api>,
    {NCCLPP_NEWER_NCCL_FUNCTIONS(NCCLPP_X) NCCLPP_OPTIONAL_NCCL_FUNCTIONS(NCCLPP_Y)}};
#undef NCCLPP_X
#undef NCCLPP_Y

}  // namespace detail
NCCLPP_END_NAMESPACE
