#pragma once

/// \file
/// The one place where a checked call becomes a call of NCCL's.

#include <ncclpp/watch/connection.hpp>
#include <ncclpp/watch/pending_call.hpp>

#include <cstring>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

inline ncclResult_t call_nccl(const connection& link, const pending_call& c, ncclRedOp_t op,
                              cudaStream_t on) noexcept {
  const api_table& api = link.api;
  ncclComm_t comm = link.handle;
  // An NCCL that does not know fp8 can still move it.
  const bool as_bytes = is_fp8(c.type) && c.reduction == reduction_kind::none;
  const auto type = as_bytes ? ncclUint8 : static_cast<ncclDataType_t>(c.type);
  switch (c.kind) {
    case call_kind::all_reduce:
      return api.ncclAllReduce(c.in, c.out, c.count, type, op, comm, on);
    case call_kind::barrier:
      return api.ncclAllReduce(c.in, c.out, 1, ncclUint8, ncclMax, comm, on);
    case call_kind::reduce:
      return api.ncclReduce(c.in, c.out, c.count, type, op, c.peer, comm, on);
    case call_kind::reduce_scatter:
      return api.ncclReduceScatter(c.in, c.out, c.count, type, op, comm, on);
    case call_kind::broadcast:
      return api.ncclBroadcast(c.in, c.out, c.count, type, c.peer, comm, on);
    case call_kind::all_gather:
      return api.ncclAllGather(c.in, c.out, c.count, type, comm, on);
    case call_kind::all_to_all:
      return api.ncclAlltoAll(c.in, c.out, c.count, type, comm, on);
    case call_kind::gather:
      return api.ncclGather(c.in, c.out, c.count, type, c.peer, comm, on);
    case call_kind::scatter:
      return api.ncclScatter(c.in, c.out, c.count, type, c.peer, comm, on);
    case call_kind::send:
      return api.ncclSend(c.in, c.count, type, c.peer, comm, on);
    case call_kind::recv:
      return api.ncclRecv(c.out, c.count, type, c.peer, comm, on);
    default:
      return ncclInternalError;
  }
}

/// NCCL copies the operator into the call, so it need not outlive it. In a group only: outside
/// one, a non-blocking communicator would refuse to destroy it.
NCCLPP_COLD inline ncclResult_t call_nccl_scaled(const connection& link, const pending_call& c,
                                                 cudaStream_t on) noexcept {
  factor scale = c.scale;
  void* scalar = scale.bytes;
  if (scale.on_device) std::memcpy(&scalar, scale.bytes, sizeof scalar);
  ncclRedOp_t op = ncclSum;
  const ncclResult_t made = link.api.ncclRedOpCreatePreMulSum(
      &op, scalar, static_cast<ncclDataType_t>(c.type),
      scale.on_device ? ncclScalarDevice : ncclScalarHostImmediate, link.handle);
  if (made != ncclSuccess) return made;
  const ncclResult_t result = call_nccl(link, c, op, on);
  const ncclResult_t destroyed = link.api.ncclRedOpDestroy(op, link.handle);
  return result != ncclSuccess ? result : destroyed;
}

/// A send of nothing still pairs with its receive, as in raw NCCL.
NCCLPP_COLD inline bool goes_when_empty(const pending_call& c) noexcept {
  return c.kind == call_kind::barrier || (is_transfer(c.kind) && !c.part);
}

inline ncclResult_t call_nccl(const connection& link, const pending_call& c,
                              cudaStream_t on) noexcept {
  if (c.composite || (c.count == 0 && !goes_when_empty(c))) return ncclSuccess;
  if (c.reduction == reduction_kind::premul_sum) return call_nccl_scaled(link, c, on);
  // With one rank every reduction is a copy, and NCCL fails an average of fp8.
  return call_nccl(link, c, link.size == 1 ? ncclSum : static_cast<ncclRedOp_t>(c.reduction), on);
}

/// NCCL's group on this thread. It is ended whatever happens: left open, it would swallow every
/// later call.
class nccl_group {
 public:
  nccl_group(const nccl_table& nccl, const error_context& context) : nccl_(&nccl) {
    if (const char* const why = nccl.load_error()) refuse<unsupported_error>(context, why);
    check(nccl, nccl.ncclGroupStart(), "ncclGroupStart", context);
  }
  nccl_group(const nccl_group&) = delete;
  nccl_group& operator=(const nccl_group&) = delete;
  ~nccl_group() { (void)end(); }

  [[nodiscard]] ncclResult_t end() noexcept {
    return nccl_ != nullptr ? std::exchange(nccl_, nullptr)->ncclGroupEnd() : ncclSuccess;
  }

 private:
  const nccl_table* nccl_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
