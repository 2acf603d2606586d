// The last-error slot, and the names of errors.
#include "call.hpp"
#include "machine.hpp"

namespace ncclpp::sim::detail {

error_description describe(cudaError_t code) {
#define NCCLPP_SIM_ERROR(name, text) \
  if (code == (name)) return {#name, text}
  NCCLPP_SIM_ERROR(cudaSuccess, "no error");
  NCCLPP_SIM_ERROR(cudaErrorInvalidValue, "invalid argument");
  NCCLPP_SIM_ERROR(cudaErrorMemoryAllocation, "out of memory");
  NCCLPP_SIM_ERROR(cudaErrorInitializationError, "initialization error");
  NCCLPP_SIM_ERROR(cudaErrorCudartUnloading, "driver shutting down");
  NCCLPP_SIM_ERROR(cudaErrorInvalidConfiguration, "invalid configuration argument");
  NCCLPP_SIM_ERROR(cudaErrorInvalidPitchValue, "invalid pitch argument");
  NCCLPP_SIM_ERROR(cudaErrorInvalidMemcpyDirection, "invalid copy direction for memcpy");
  NCCLPP_SIM_ERROR(cudaErrorStubLibrary, "CUDA driver is a stub library");
  NCCLPP_SIM_ERROR(cudaErrorInsufficientDriver,
                   "CUDA driver version is insufficient for CUDA runtime version");
  NCCLPP_SIM_ERROR(cudaErrorCallRequiresNewerDriver, "the call needs a newer driver");
  NCCLPP_SIM_ERROR(cudaErrorDevicesUnavailable, "the device is busy or unavailable");
  NCCLPP_SIM_ERROR(cudaErrorMissingConfiguration, "a kernel was called without a configuration");
  NCCLPP_SIM_ERROR(cudaErrorInvalidDeviceFunction, "invalid device function");
  NCCLPP_SIM_ERROR(cudaErrorNoDevice, "no CUDA-capable device is detected");
  NCCLPP_SIM_ERROR(cudaErrorInvalidDevice, "invalid device ordinal");
  NCCLPP_SIM_ERROR(cudaErrorDeviceUninitialized, "invalid device context");
  NCCLPP_SIM_ERROR(cudaErrorECCUncorrectable, "uncorrectable ECC error encountered");
  NCCLPP_SIM_ERROR(cudaErrorPeerAccessUnsupported,
                   "peer access is not supported between these two devices");
  NCCLPP_SIM_ERROR(cudaErrorNvlinkUncorrectable, "uncorrectable NVLink error");
  NCCLPP_SIM_ERROR(cudaErrorInvalidResourceHandle, "invalid resource handle");
  NCCLPP_SIM_ERROR(cudaErrorIllegalState, "the operation cannot be performed in the present state");
  NCCLPP_SIM_ERROR(cudaErrorNotReady, "device not ready");
  NCCLPP_SIM_ERROR(cudaErrorIllegalAddress, "an illegal memory access was encountered");
  NCCLPP_SIM_ERROR(cudaErrorLaunchTimeout, "the launch timed out");
  NCCLPP_SIM_ERROR(cudaErrorPeerAccessAlreadyEnabled, "peer access is already enabled");
  NCCLPP_SIM_ERROR(cudaErrorPeerAccessNotEnabled, "peer access has not been enabled");
  NCCLPP_SIM_ERROR(cudaErrorContextIsDestroyed, "context is destroyed");
  NCCLPP_SIM_ERROR(cudaErrorAssert, "device-side assert triggered");
  NCCLPP_SIM_ERROR(cudaErrorTooManyPeers, "peer mapping resources exhausted");
  NCCLPP_SIM_ERROR(cudaErrorHostMemoryAlreadyRegistered, "the memory is already registered");
  NCCLPP_SIM_ERROR(cudaErrorHostMemoryNotRegistered, "the memory is not registered");
  NCCLPP_SIM_ERROR(cudaErrorHardwareStackError, "hardware stack error");
  NCCLPP_SIM_ERROR(cudaErrorIllegalInstruction, "an illegal instruction was encountered");
  NCCLPP_SIM_ERROR(cudaErrorMisalignedAddress, "misaligned address");
  NCCLPP_SIM_ERROR(cudaErrorInvalidAddressSpace, "invalid address space");
  NCCLPP_SIM_ERROR(cudaErrorInvalidPc, "invalid program counter");
  NCCLPP_SIM_ERROR(cudaErrorLaunchFailure, "unspecified launch failure");
  NCCLPP_SIM_ERROR(cudaErrorNotPermitted, "operation not permitted");
  NCCLPP_SIM_ERROR(cudaErrorNotSupported, "operation not supported");
  NCCLPP_SIM_ERROR(cudaErrorSystemNotReady, "system not yet initialized");
  NCCLPP_SIM_ERROR(cudaErrorSystemDriverMismatch,
                   "the display driver and the CUDA driver do not match");
  NCCLPP_SIM_ERROR(cudaErrorStreamCaptureUnsupported,
                   "operation not permitted when stream is capturing");
  NCCLPP_SIM_ERROR(cudaErrorStreamCaptureInvalidated, "an earlier error invalidated the capture");
  NCCLPP_SIM_ERROR(cudaErrorStreamCaptureMerge, "two captures would merge");
  NCCLPP_SIM_ERROR(cudaErrorStreamCaptureUnmatched, "the capture did not begin in this stream");
  NCCLPP_SIM_ERROR(cudaErrorStreamCaptureUnjoined, "capturing stream has unjoined work");
  NCCLPP_SIM_ERROR(cudaErrorStreamCaptureIsolation, "a capture would depend on uncaptured work");
  NCCLPP_SIM_ERROR(cudaErrorStreamCaptureImplicit, "the legacy stream would depend on a capture");
  NCCLPP_SIM_ERROR(cudaErrorCapturedEvent, "the event was last recorded in a capture");
  NCCLPP_SIM_ERROR(cudaErrorStreamCaptureWrongThread, "the capture began on another thread");
  NCCLPP_SIM_ERROR(cudaErrorUnknown, "unknown error");
#undef NCCLPP_SIM_ERROR
  return {"unrecognized error code", "unrecognized error code"};
}

NCCLPP_SIM_API const char* cudaGetErrorName(cudaError_t error) { return describe(error).name; }

NCCLPP_SIM_API const char* cudaGetErrorString(cudaError_t error) { return describe(error).text; }

NCCLPP_SIM_API cudaError_t cudaGetLastError() {
  cudaError_t code = cudaSuccess;
  plain_call(__func__, [&] { std::swap(code, this_thread().last_error); });
  return code;
}

NCCLPP_SIM_API cudaError_t cudaPeekAtLastError() {
  cudaError_t code = cudaSuccess;
  plain_call(__func__, [&] { code = this_thread().last_error; });
  return code;
}

}  // namespace ncclpp::sim::detail
