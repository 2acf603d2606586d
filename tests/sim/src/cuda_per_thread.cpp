// The names that a program built with the per-thread default stream calls.
#include <tuple>

#include "call.hpp"

namespace ncclpp::sim::detail {

// cuda_runtime_api.h lacks these two before CUDA 12.8 and 12.5.
extern "C" cudaError_t cudaStreamGetDevice(cudaStream_t, int*);
extern "C" cudaError_t cudaGetDriverEntryPointByVersion(const char*, void**, unsigned,
                                                        unsigned long long,
                                                        cudaDriverEntryPointQueryResult*);
// Only nvcc sees the declaration of this one.
extern "C" cudaError_t __cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t);

namespace {

template <class Function, class... Arguments>
cudaError_t with_own_stream(Function* function, Arguments... arguments) {
  per_thread_default() = true;
  const cudaError_t code = function(arguments...);
  per_thread_default() = false;
  return code;
}

/// The type of a function's parameter.
template <std::size_t Index, class... Parameters>
std::tuple_element_t<Index, std::tuple<Parameters...>> parameter(cudaError_t (*)(Parameters...));

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses)
#define NCCLPP_SIM_PARAMETERS_1(f) decltype(parameter<0>(f)) a0
#define NCCLPP_SIM_PARAMETERS_2(f) NCCLPP_SIM_PARAMETERS_1(f), decltype(parameter<1>(f)) a1
#define NCCLPP_SIM_PARAMETERS_3(f) NCCLPP_SIM_PARAMETERS_2(f), decltype(parameter<2>(f)) a2
#define NCCLPP_SIM_PARAMETERS_4(f) NCCLPP_SIM_PARAMETERS_3(f), decltype(parameter<3>(f)) a3
#define NCCLPP_SIM_PARAMETERS_5(f) NCCLPP_SIM_PARAMETERS_4(f), decltype(parameter<4>(f)) a4
#define NCCLPP_SIM_PARAMETERS_6(f) NCCLPP_SIM_PARAMETERS_5(f), decltype(parameter<5>(f)) a5
#define NCCLPP_SIM_PARAMETERS_7(f) NCCLPP_SIM_PARAMETERS_6(f), decltype(parameter<6>(f)) a6
#define NCCLPP_SIM_PARAMETERS_8(f) NCCLPP_SIM_PARAMETERS_7(f), decltype(parameter<7>(f)) a7
#define NCCLPP_SIM_ARGUMENTS_1 a0
#define NCCLPP_SIM_ARGUMENTS_2 a0, a1
#define NCCLPP_SIM_ARGUMENTS_3 a0, a1, a2
#define NCCLPP_SIM_ARGUMENTS_4 a0, a1, a2, a3
#define NCCLPP_SIM_ARGUMENTS_5 a0, a1, a2, a3, a4
#define NCCLPP_SIM_ARGUMENTS_6 a0, a1, a2, a3, a4, a5
#define NCCLPP_SIM_ARGUMENTS_7 a0, a1, a2, a3, a4, a5, a6
#define NCCLPP_SIM_ARGUMENTS_8 a0, a1, a2, a3, a4, a5, a6, a7
#define NCCLPP_SIM_VARIANT(f, suffix, count)                               \
  NCCLPP_SIM_API cudaError_t f##suffix(NCCLPP_SIM_PARAMETERS_##count(f)) { \
    return with_own_stream(f, NCCLPP_SIM_ARGUMENTS_##count);               \
  }
// NOLINTEND(bugprone-macro-parentheses)

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
NCCLPP_SIM_VARIANT(cudaGetDriverEntryPoint, _ptsz, 4)
#pragma GCC diagnostic pop
NCCLPP_SIM_VARIANT(cudaGetDriverEntryPointByVersion, _ptsz, 5)
NCCLPP_SIM_VARIANT(cudaMemcpyAsync, _ptsz, 5)
NCCLPP_SIM_VARIANT(cudaMemcpy2DAsync, _ptsz, 8)
NCCLPP_SIM_VARIANT(cudaMemsetAsync, _ptsz, 4)
NCCLPP_SIM_VARIANT(cudaMallocAsync, _ptsz, 3)
NCCLPP_SIM_VARIANT(cudaMallocFromPoolAsync, _ptsz, 4)
NCCLPP_SIM_VARIANT(cudaFreeAsync, _ptsz, 2)
NCCLPP_SIM_VARIANT(cudaStreamSynchronize, _ptsz, 1)
NCCLPP_SIM_VARIANT(cudaStreamQuery, _ptsz, 1)
NCCLPP_SIM_VARIANT(cudaStreamGetId, _ptsz, 2)
NCCLPP_SIM_VARIANT(cudaStreamGetDevice, _ptsz, 2)
NCCLPP_SIM_VARIANT(cudaStreamGetPriority, _ptsz, 2)
NCCLPP_SIM_VARIANT(cudaStreamGetFlags, _ptsz, 2)
NCCLPP_SIM_VARIANT(cudaStreamWaitEvent, _ptsz, 3)
NCCLPP_SIM_VARIANT(cudaStreamAddCallback, _ptsz, 4)
NCCLPP_SIM_VARIANT(cudaLaunchHostFunc, _ptsz, 3)
NCCLPP_SIM_VARIANT(cudaLaunchKernel, _ptsz, 6)
NCCLPP_SIM_VARIANT(__cudaLaunchKernel, _ptsz, 6)
NCCLPP_SIM_VARIANT(cudaLaunchKernelExC, _ptsz, 3)
NCCLPP_SIM_VARIANT(cudaLaunchCooperativeKernel, _ptsz, 6)
NCCLPP_SIM_VARIANT(cudaEventRecord, _ptsz, 2)
NCCLPP_SIM_VARIANT(cudaEventRecordWithFlags, _ptsz, 3)
NCCLPP_SIM_VARIANT(cudaStreamBeginCapture, _ptsz, 2)
NCCLPP_SIM_VARIANT(cudaStreamEndCapture, _ptsz, 2)
NCCLPP_SIM_VARIANT(cudaStreamIsCapturing, _ptsz, 2)
NCCLPP_SIM_VARIANT(cudaGraphUpload, _ptsz, 2)
NCCLPP_SIM_VARIANT(cudaGraphLaunch, _ptsz, 2)
NCCLPP_SIM_VARIANT(cudaMemcpy, _ptds, 4)
NCCLPP_SIM_VARIANT(cudaMemcpy2D, _ptds, 7)
NCCLPP_SIM_VARIANT(cudaMemset, _ptds, 3)
#if CUDART_VERSION >= 13000
NCCLPP_SIM_VARIANT(cudaStreamGetCaptureInfo, _ptsz, 7)
#else
NCCLPP_SIM_VARIANT(cudaStreamGetCaptureInfo_v2, _ptsz, 6)
#endif

}  // namespace ncclpp::sim::detail
