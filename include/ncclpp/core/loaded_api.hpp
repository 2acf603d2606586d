#pragma once

#include <ncclpp/core/api.hpp>
#include <ncclpp/core/text.hpp>

#include <dlfcn.h>

#include <cstdlib>
#include <string>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

struct nccl_library : nccl_table {
  std::string path;
  std::string error;

  nccl_library();

 private:
  void* open();

  template <class Function>
  void bind(void* library, const char* name, Function*& slot, bool required) {
    slot = reinterpret_cast<Function*>(dlsym(library, name));
    if (slot == nullptr && required && error.empty()) {
      error = text("NCCL 2.19 or later is needed, and the library that was loaded lacks ", name);
    }
  }
};

// Never destroyed: communicators in statics may outlive any other static.
const nccl_library& loaded_nccl();

}  // namespace detail

/// An `Api` that opens NCCL at first use, for programs that must start without it. It takes the
/// file named by NCCLPP_NCCL_LIBRARY, else an NCCL already in the process, else libnccl.so.2.
/// Where there is none, whatever needs NCCL throws unsupported_error.
struct loaded_api : detail::linked_cuda {
  /// \cond
#define NCCLPP_X(name, ...)                                              \
  template <class... Args>                                               \
  static ncclResult_t name(Args... args) {                               \
    return detail::call_if_present(detail::loaded_nccl().name, args...); \
  }
  NCCLPP_NCCL_FUNCTIONS(NCCLPP_X)
  NCCLPP_NEWER_NCCL_FUNCTIONS(NCCLPP_X)
#undef NCCLPP_X
  static const char* ncclGetErrorString(ncclResult_t code) {
    return load_error() != nullptr ? load_error() : detail::loaded_nccl().ncclGetErrorString(code);
  }
  static const char* ncclGetLastError(ncclComm_t comm) {
    return load_error() != nullptr ? "" : detail::loaded_nccl().ncclGetLastError(comm);
  }
  /// \endcond

  /// Why NCCL cannot be called, or null if it can.
  static const char* load_error() {
    const std::string& why = detail::loaded_nccl().error;
    return why.empty() ? nullptr : why.c_str();
  }

  /// The file that NCCL was loaded from, or nothing.
  static const std::string& path() { return detail::loaded_nccl().path; }
};

NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/core/loaded_api.ipp>
#endif
