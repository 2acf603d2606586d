#pragma once

#include <ncclpp/core/errors.hpp>

#include <cstdint>
#include <string>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

enum class fault_kind : std::uint8_t {
  timeout,
  peer_lost,
  mismatch,
  aborted,
  transport,
  nccl,
  cuda,  ///< The code decides between cuda_error and its subclasses.
};

/// An error as plain data, which can be kept, sent to another rank and thrown many times.
struct fault {
  fault_kind kind = fault_kind::aborted;
  std::string message = {};
  error_context context = {};
  std::vector<int> suspects = {};
  int code = 0;
  std::string detail = {};
};

/// Whether the context is lost. By number, because older headers lack some of the names.
constexpr bool is_sticky(int cuda_code) noexcept {
  for (const int sticky :
       {214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}) {
    if (cuda_code == sticky) return true;
  }
  return false;
}

[[noreturn]] NCCLPP_COLD inline void throw_fault(const fault& f) {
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

/// The way back, for an error of a CUDA or NCCL call that is caught on one of ncclpp's threads.
NCCLPP_COLD inline fault fault_of(const std::exception& caught, const error_context& context) {
  fault made{fault_kind::aborted, caught.what(), context};
  if (const auto* cuda = dynamic_cast<const cuda_error*>(&caught)) {
    made.kind = fault_kind::cuda;
    made.code = cuda->code();
  } else if (const auto* nccl = dynamic_cast<const nccl_error*>(&caught)) {
    made.kind = fault_kind::nccl;
    made.code = nccl->code();
    made.detail = nccl->detail();
  }
  return made;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
