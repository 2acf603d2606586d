#pragma once

#include <ncclpp/core/fault.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_COLD NCCLPP_INLINE void throw_fault(const fault& f) {
  const auto nccl_code = [&] { return static_cast<ncclResult_t>(f.code); };
  switch (f.kind) {
    case fault_kind::timeout:
      throw timeout_error(f.message, f.context, f.suspects);
    case fault_kind::peer_lost:
      throw peer_lost_error(f.message, f.context, f.suspects);
    case fault_kind::mismatch:
      throw call_mismatch_error(f.message, f.context, f.suspects);
    case fault_kind::aborted:
      throw aborted_error(f.message, f.context, f.suspects);
    case fault_kind::transport:
      throw transport_error(f.message, f.context, nccl_code(), f.detail, f.suspects);
    case fault_kind::nccl:
      throw nccl_error(f.message, f.context, nccl_code(), f.detail);
    case fault_kind::cuda:
      break;
  }
  const auto code = static_cast<cudaError_t>(f.code);
  if (is_sticky(f.code)) throw device_fault_error(f.message, f.context, code);
  if (code == cudaErrorMemoryAllocation) throw out_of_memory_error(f.message, f.context, code);
  throw cuda_error(f.message, f.context, code);
}

NCCLPP_COLD NCCLPP_INLINE fault fault_of(const std::exception& caught,
                                         const error_context& context) {
  fault made{fault_kind::aborted, caught.what(), context};
  if (const auto* cuda = dynamic_cast<const cuda_error*>(&caught)) {
    made.kind = fault_kind::cuda;
    made.code = cuda->code();
    // A group or a graph can span GPUs.
    made.context.device = cuda->device().value_or(context.device);
  } else if (const auto* nccl = dynamic_cast<const nccl_error*>(&caught)) {
    made.kind = fault_kind::nccl;
    made.code = nccl->code();
    made.detail = nccl->detail();
  }
  return made;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
