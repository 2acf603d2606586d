#pragma once

/// \file
/// Turns return codes and broken preconditions into errors.

#include <ncclpp/core/api.hpp>
#include <ncclpp/core/fault.hpp>
#include <ncclpp/core/text.hpp>

#include <string>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// "all_reduce at train.cpp:637 on rank 2: "
std::string heading(const error_context& context);

/// The heading, and then the pieces.
std::string headed(const error_context& context, std::initializer_list<piece> pieces);

/// Throws an `Error` whose message is the heading and then the pieces.
template <class Error = usage_error, class... Pieces>
[[noreturn]] NCCLPP_COLD void refuse(const error_context& context, const Pieces&... pieces) {
  throw Error(headed(context, {piece{pieces}...}), context);
}

std::string cuda_version_text(int code);

std::string nccl_version_text(int code);

/// Describes a failed CUDA call, and takes its code out of the thread's last-error slot.
fault cuda_fault(const cuda_table& cuda, cudaError_t code, std::string_view call,
                 const error_context& context);

fault nccl_fault(const nccl_table& nccl, ncclResult_t code, std::string_view call,
                 const error_context& context);

[[noreturn]] void throw_error(const cuda_table& cuda, cudaError_t code, const char* call,
                              const error_context& context);

[[noreturn]] void throw_error(const nccl_table& nccl, ncclResult_t code, const char* call,
                              const error_context& context);

inline void check(const cuda_table& cuda, cudaError_t code, const char* call,
                  const error_context& context) {
  if (code != cudaSuccess) throw_error(cuda, code, call, context);
}

inline void check(const nccl_table& nccl, ncclResult_t code, const char* call,
                  const error_context& context) {
  if (code != ncclSuccess) throw_error(nccl, code, call, context);
}

/// For a call whose failure is tolerated: says whether it worked, and leaves no error behind.
inline bool succeeded(const cuda_table& cuda, cudaError_t code) noexcept {
  if (code != cudaSuccess) (void)cuda.cudaGetLastError();
  return code == cudaSuccess;
}

}  // namespace detail
NCCLPP_END_NAMESPACE

/// Calls a function of an Api table and throws if it fails.
#define NCCLPP_CALL(table, context, function, ...) \
  ::ncclpp::detail::check(table, (table).function(__VA_ARGS__), #function, context)

#if NCCLPP_DEFINITIONS
#include <ncclpp/core/check.ipp>
#endif
