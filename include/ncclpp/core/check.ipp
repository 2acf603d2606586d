#pragma once

#include <ncclpp/core/check.hpp>

#include <cstring>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_COLD NCCLPP_INLINE std::string heading(const error_context& context) {
  std::string out = context.operation;
  if (context.where.line != 0) out += text(" at ", context.where);
  if (context.rank >= 0) out += text(" on rank ", context.rank);
  return out + ": ";
}

NCCLPP_COLD NCCLPP_INLINE std::string headed(const error_context& context,
                                             std::initializer_list<piece> pieces) {
  return heading(context) + join(pieces);
}

NCCLPP_INLINE std::string cuda_version_text(int code) {
  return text(code / 1000, '.', code % 1000 / 10);
}

NCCLPP_INLINE std::string nccl_version_text(int code) {
  return text(code / 10000, '.', code % 10000 / 100, '.', code % 100);
}

/// What to do about the errors that a wrong installation gives.
NCCLPP_COLD inline std::string cuda_advice(const cuda_table& cuda, cudaError_t code) {
  if (is_sticky(code)) return ". The GPU's context is lost: the process must restart";
  if (code == cudaErrorNoDevice) {
    return ". No GPU is visible: check CUDA_VISIBLE_DEVICES and, in a container, that it was "
           "started with GPUs";
  }
  if (code == cudaErrorInsufficientDriver || code == cudaErrorStubLibrary) {
    int driver = 0;
    int runtime = CUDART_VERSION;
    (void)cuda.cudaDriverGetVersion(&driver);
    if (driver == 0) {
      return ". No NVIDIA driver was found: install one, or link ncclpp::sim to run without a GPU";
    }
    (void)cuda.cudaRuntimeGetVersion(&runtime);
    return text(". The driver is too old: it supports CUDA ", cuda_version_text(driver),
                " and this program uses CUDA ", cuda_version_text(runtime),
                ". Update the driver, or build with an older toolkit");
  }
  if (code == cudaErrorSystemDriverMismatch) {
    return ". The driver's kernel module and libraries differ: reboot after a driver update";
  }
  return {};
}

NCCLPP_COLD NCCLPP_INLINE fault cuda_fault(const cuda_table& cuda, cudaError_t code,
                                           std::string_view call, const error_context& context) {
  fault made{fault_kind::cuda, heading(context), context};
  made.code = code;
  made.message += text(call, " failed");
  if (context.device >= 0) made.message += text(" on GPU ", context.device);
  made.message += text(" with ", cudaGetErrorName(code), " (", made.code, ", ",
                       cudaGetErrorString(code), ")", cuda_advice(cuda, code));
  (void)cuda.cudaGetLastError();
  return made;
}

NCCLPP_COLD NCCLPP_INLINE fault nccl_fault(const nccl_table& nccl, ncclResult_t code,
                                           std::string_view call, const error_context& context) {
  fault made{fault_kind::nccl, heading(context), context};
  made.code = code;
  // NCCL rewrites this 1,024-byte buffer without a lock, so it may lack its terminator.
  if (const char* const warning = nccl.ncclGetLastError(nullptr)) {
    made.detail = trimmed({warning, strnlen(warning, 1023)});
  }
  made.message +=
      text(call, " failed with NCCL error ", made.code, " (", nccl.ncclGetErrorString(code), ")");
  if (!made.detail.empty()) made.message += text(". NCCL's last warning: ", made.detail);
  return made;
}

NCCLPP_COLD NCCLPP_INLINE void throw_error(const cuda_table& cuda, cudaError_t code,
                                           const char* call, const error_context& context) {
  throw_fault(cuda_fault(cuda, code, call, context));
}

NCCLPP_COLD NCCLPP_INLINE void throw_error(const nccl_table& nccl, ncclResult_t code,
                                           const char* call, const error_context& context) {
  throw_fault(nccl_fault(nccl, code, call, context));
}

}  // namespace detail
NCCLPP_END_NAMESPACE
