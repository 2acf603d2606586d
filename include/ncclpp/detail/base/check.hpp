#pragma once

/// \file
/// Turns return codes and broken preconditions into errors.

#include <ncclpp/detail/base/api_table.hpp>
#include <ncclpp/detail/base/fault.hpp>
#include <ncclpp/detail/base/text.hpp>

#include <dlfcn.h>

#include <cstring>
#include <initializer_list>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The start of a message: "all_reduce at train.cpp:637 on rank 2: "
NCCLPP_COLD inline std::string heading(const error_context& context) {
  std::string out = context.operation;
  if (in_program(context.where).line != 0) out += text(" at ", context.where);
  if (context.rank >= 0) out += text(" on rank ", context.rank);
  out += ": ";
  return out;
}

template <class Error>
[[noreturn]] NCCLPP_COLD void throw_with_heading(const error_context& context,
                                                 std::initializer_list<piece> pieces) {
  throw Error(heading(context).append(printable(join(pieces))), context);
}

/// Throws an `Error` whose message is the heading and then the pieces. Those may quote a variable,
/// a path or a host name, so they are made printable.
template <class Error = usage_error, class... Pieces>
[[noreturn]] NCCLPP_COLD void refuse(const error_context& context, const Pieces&... pieces) {
  throw_with_heading<Error>(context, {piece{pieces}...});
}

inline std::string cuda_version_text(int code) { return text(code / 1000, '.', code % 1000 / 10); }

inline std::string nccl_version_text(int code) {
  return text(code / 10000, '.', code % 10000 / 100, '.', code % 100);
}

/// Whether the process has a simulator with a driver, although the caller's runtime has found none.
NCCLPP_COLD inline bool bypasses_simulator() noexcept {
  void* const query = dlsym(RTLD_DEFAULT, "cudaDriverGetVersion");
  if (query == nullptr || dlsym(RTLD_DEFAULT, "ncclpp_simulator") == nullptr) return false;
  int driver = 0;
  (void)reinterpret_cast<cudaError_t (*)(int*)>(query)(&driver);
  return driver != 0;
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
    if (driver == 0 && bypasses_simulator()) {
      return ". The simulator is loaded, but this code calls a static copy of the CUDA runtime: "
             "link it to ncclpp::sim, or with nvcc -cudart shared";
    }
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

/// Describes a failed CUDA call, and clears its code from the thread's last-error slot.
NCCLPP_COLD inline fault cuda_fault(const cuda_table& cuda, cudaError_t code, std::string_view call,
                                    const error_context& context) {
  fault made{fault_kind::cuda, heading(context), context};
  made.code = code;
  made.message += text(call, " failed");
  if (context.device >= 0) made.message += text(" on GPU ", context.device);
  made.message += text(" with ", cudaGetErrorName(code), " (", made.code, ", ",
                       cudaGetErrorString(code), ")", cuda_advice(cuda, code));
  (void)cuda.cudaGetLastError();
  return made;
}

NCCLPP_COLD inline fault nccl_fault(const nccl_table& nccl, ncclResult_t code,
                                    std::string_view call, const error_context& context) {
  fault made{fault_kind::nccl, heading(context), context};
  made.code = code;
  // NCCL rewrites this 1,024-byte buffer without a lock, so it may lack its terminator.
  if (const char* const warning = nccl.ncclGetLastError(nullptr)) {
    made.detail = trimmed({warning, strnlen(warning, 1023)});
  }
  made.message +=
      text(call, " failed with NCCL error ", made.code, " (", nccl.ncclGetErrorString(code), ")");
  if (!made.detail.empty()) made.message += text(". NCCL's last warning: ", printable(made.detail));
  return made;
}

[[noreturn]] NCCLPP_COLD inline void throw_error(const cuda_table& cuda, cudaError_t code,
                                                 const char* call, const error_context& context) {
  throw_fault(cuda_fault(cuda, code, call, context));
}

[[noreturn]] NCCLPP_COLD inline void throw_error(const nccl_table& nccl, ncclResult_t code,
                                                 const char* call, const error_context& context) {
  const fault why = nccl_fault(nccl, code, call, context);
  throw nccl_error(why.message, why.context, code, why.detail);
}

inline void check(const cuda_table& cuda, cudaError_t code, const char* call,
                  const error_context& context) {
  if (code != cudaSuccess) throw_error(cuda, code, call, context);
}

inline void check(const nccl_table& nccl, ncclResult_t code, const char* call,
                  const error_context& context) {
  if (code != ncclSuccess) throw_error(nccl, code, call, context);
}

/// Says whether a call worked, and empties the thread's last-error slot if not. It is for ncclpp's
/// own threads, for errors that are thrown anyway, and for calls that fail only once CUDA is lost.
/// Any other call whose failure is tolerated goes through NCCLPP_TRY.
inline bool succeeded(const cuda_table& cuda, cudaError_t code) noexcept {
  if (code != cudaSuccess) (void)cuda.cudaGetLastError();
  return code == cudaSuccess;
}

/// Notes, before a call whose failure is tolerated, whether the program has an error that it has
/// not read yet. CUDA keeps only a thread's newest error, and cannot put an older one back. So a
/// failure is cleared only if the slot was empty, and the program's next check still fails.
class unread_error {
 public:
  [[gnu::noinline]] explicit unread_error(const cuda_table& cuda) noexcept
      : cuda_(cuda), exists_(cudaPeekAtLastError() != cudaSuccess) {}

  [[nodiscard]] bool exists() const noexcept { return exists_; }

  /// Takes the call's result, and returns it.
  [[gnu::noinline]] cudaError_t tolerate(cudaError_t code) const noexcept {
    if (!exists_) succeeded(cuda_, code);
    return code;
  }

 private:
  const cuda_table& cuda_;
  bool exists_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE

/// Calls a function of an Api table and throws if it fails.
#define NCCLPP_CALL(table, context, function, ...) \
  ::ncclpp::detail::check(table, (table).function(__VA_ARGS__), #function, context)

/// Makes a CUDA call whose failure is tolerated, and gives its result. C++17 evaluates the object
/// before the argument.
#define NCCLPP_TRY(table, ...) ::ncclpp::detail::unread_error(table).tolerate(__VA_ARGS__)
