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
  std::string out;
  append(out, {context.operation});
  if (in_program(context.where).line != 0) append(out, {" at ", context.where});
  if (context.rank >= 0) append(out, {" on rank ", context.rank});
  append(out, {": "});
  return out;
}

/// The heading and then the pieces. Those may quote a variable, a path or a host name, so they are
/// made printable.
NCCLPP_COLD inline std::string refusal(const error_context& context,
                                       std::initializer_list<piece> pieces) {
  std::string out = heading(context);
  const std::size_t start = out.size();
  append(out, pieces);
  make_printable(out, start);
  return out;
}

template <class Error>
[[noreturn]] NCCLPP_COLD void throw_refusal(const error_context& context,
                                            std::initializer_list<piece> pieces) {
  throw Error(refusal(context, pieces), context);
}

/// Throws an `Error` whose message is the heading and then the pieces, which are as for `text`.
template <class Error = usage_error, class... Pieces>
[[noreturn]] NCCLPP_COLD void refuse(const error_context& context, Pieces... pieces) {
  throw_refusal<Error>(context, {pieces...});
}

NCCLPP_COLD inline std::string cuda_version_text(int code) {
  return join({code / 1000, '.', code % 1000 / 10});
}

NCCLPP_COLD inline std::string nccl_version_text(int code) {
  return join({code / 10000, '.', code % 10000 / 100, '.', code % 100});
}

/// Whether the process has a simulator with a driver, although the caller's runtime has found none.
NCCLPP_COLD inline bool bypasses_simulator() noexcept {
  void* const query = dlsym(RTLD_DEFAULT, "cudaDriverGetVersion");
  if (query == nullptr || dlsym(RTLD_DEFAULT, "ncclpp_simulator") == nullptr) return false;
  int driver = 0;
  (void)reinterpret_cast<cudaError_t (*)(int*)>(query)(&driver);
  return driver != 0;
}

/// Appends what to do about the errors that a wrong installation gives.
inline void append_advice(std::string& out, const cuda_table& cuda, cudaError_t code) {
  if (is_sticky(code)) {
    out += ". The GPU's context is lost: the process must restart";
  } else if (code == cudaErrorNoDevice) {
    out +=
        ". No GPU is visible: check CUDA_VISIBLE_DEVICES and, in a container, that it was started "
        "with GPUs";
  } else if (code == cudaErrorSystemDriverMismatch) {
    out += ". The driver's kernel module and libraries differ: reboot after a driver update";
  } else if (code == cudaErrorInsufficientDriver || code == cudaErrorStubLibrary) {
    int driver = 0;
    int runtime = CUDART_VERSION;
    (void)cuda.cudaDriverGetVersion(&driver);
    if (driver != 0) {
      (void)cuda.cudaRuntimeGetVersion(&runtime);
      append(out, {". The driver is too old: it supports CUDA ", cuda_version_text(driver),
                   " and this program uses CUDA ", cuda_version_text(runtime),
                   ". Update the driver, or build with an older toolkit"});
    } else if (bypasses_simulator()) {
      out +=
          ". The simulator is loaded, but this code calls a static copy of the CUDA runtime: link "
          "it to ncclpp::sim, or with nvcc -cudart shared";
    } else {
      out += ". No NVIDIA driver was found: install one, or link ncclpp::sim to run without a GPU";
    }
  }
}

/// Describes a failed CUDA call, and clears its code from the thread's last-error slot.
NCCLPP_COLD inline std::string cuda_message(const cuda_table& cuda, cudaError_t code,
                                            std::string_view call, const error_context& context) {
  std::string out = heading(context);
  append(out, {call, " failed"});
  if (context.device >= 0) append(out, {" on GPU ", context.device});
  append(out, {" with ", cudaGetErrorName(code), " (", static_cast<int>(code), ", ",
               cudaGetErrorString(code), ")"});
  append_advice(out, cuda, code);
  (void)cuda.cudaGetLastError();
  return out;
}

NCCLPP_COLD inline std::string last_warning(const nccl_table& nccl) {
  // NCCL rewrites this 1,024-byte buffer without a lock, so it may lack its terminator.
  const char* const warning = nccl.ncclGetLastError(nullptr);
  if (warning == nullptr) return {};
  return text(trimmed({warning, strnlen(warning, 1023)}));
}

NCCLPP_COLD inline std::string nccl_message(const nccl_table& nccl, ncclResult_t code,
                                            std::string_view call, const std::string& warning,
                                            const error_context& context) {
  std::string out = heading(context);
  append(out, {call, " failed with NCCL error ", static_cast<int>(code), " (",
               nccl.ncclGetErrorString(code), ")"});
  const std::size_t start = out.size();
  if (!warning.empty()) append(out, {". NCCL's last warning: ", warning});
  make_printable(out, start);
  return out;
}

NCCLPP_COLD inline fault cuda_fault(const cuda_table& cuda, cudaError_t code, std::string_view call,
                                    const error_context& context) {
  fault made{fault_kind::cuda, cuda_message(cuda, code, call, context), context};
  made.code = code;
  return made;
}

NCCLPP_COLD inline fault nccl_fault(const nccl_table& nccl, ncclResult_t code,
                                    std::string_view call, const error_context& context) {
  fault made{fault_kind::nccl, {}, context};
  made.code = code;
  made.detail = last_warning(nccl);
  made.message = nccl_message(nccl, code, call, made.detail, context);
  return made;
}

// These two do without throw_fault, with which a file would compile every class of error.
[[noreturn]] NCCLPP_COLD inline void throw_error(const cuda_table& cuda, cudaError_t code,
                                                 const char* call, const error_context& context) {
  throw_cuda_error(cuda_message(cuda, code, call, context), context, code);
}

[[noreturn]] NCCLPP_COLD inline void throw_error(const nccl_table& nccl, ncclResult_t code,
                                                 const char* call, const error_context& context) {
  const std::string warning = last_warning(nccl);
  throw nccl_error(nccl_message(nccl, code, call, warning, context), context, code, warning);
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
