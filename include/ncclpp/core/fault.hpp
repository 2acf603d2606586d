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
  bool joint = false;  ///< It is of a group on several GPUs, and may be any member's.
};

/// Whether the context is lost. By number, because older headers lack some of the names.
constexpr bool is_sticky(int cuda_code) noexcept {
  for (const int sticky :
       {214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}) {
    if (cuda_code == sticky) return true;
  }
  return false;
}

[[noreturn]] void throw_fault(const fault& f);

/// The way back, for an error of a CUDA or NCCL call that is caught on one of ncclpp's threads.
fault fault_of(const std::exception& caught, const error_context& context);

}  // namespace detail
NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/core/fault.ipp>
#endif
