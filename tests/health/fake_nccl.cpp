// An NCCL built for the next major version of CUDA. Its init fails as that of such a library does;
// all other functions are the simulator's.

#include <ncclpp/sim.hpp>

#if CUDART_VERSION < 13000
#define NEXT_CUDA "13.0"
#else
#define NEXT_CUDA "14.0"
#endif

#pragma GCC visibility push(default)
extern "C" {

const char* fake_nccl_banner() { return "NCCL version 2.28.9+cuda" NEXT_CUDA; }

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclpp_simulator() != 0 ? ncclSuccess : ncclInternalError;  // keeps the simulator linked
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t*, int, ncclUniqueId, int, ncclConfig_t*) {
  return ncclUnhandledCudaError;
}

const char* ncclGetLastError(ncclComm_t) {
  return "Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'";
}
}
#pragma GCC visibility pop
