#pragma once

/// \file
/// The `Api` parameter of ncclpp's classes, which says how they reach CUDA and NCCL.

#include <ncclpp/detail/base/versions.hpp>

#include <dlfcn.h>

#include <cstdlib>

NCCLPP_BEGIN_NAMESPACE

/// The default `Api`: the CUDA runtime and the NCCL that the program is linked with.
///
/// Each member has the name and signature of its C function. To trace or mock some, derive and
/// hide them with static functions. They are called from ncclpp's threads too, and must not throw.
///
///     struct counting_api : ncclpp::linked_api {
///       static ncclResult_t ncclGroupEnd() { ++groups; return linked_api::ncclGroupEnd(); }
///     };
struct linked_api : detail::linked_cuda {
  /// \cond
#define NCCLPP_X(name, ...) static constexpr ncclResult_t (*name)(__VA_ARGS__) = ::name;
  NCCLPP_NCCL_FUNCTIONS(NCCLPP_X)
#undef NCCLPP_X
#define NCCLPP_X(name, ...)                                       \
  template <class... Args>                                        \
  static ncclResult_t name(Args... args) {                        \
    return detail::call_if_present(detail::weak_##name, args...); \
  }
  NCCLPP_NEWER_NCCL_FUNCTIONS(NCCLPP_X)
  NCCLPP_OPTIONAL_NCCL_FUNCTIONS(NCCLPP_X)
#undef NCCLPP_X
  static constexpr const char* (*ncclGetErrorString)(ncclResult_t) = ::ncclGetErrorString;
  static constexpr const char* (*ncclGetLastError)(ncclComm_t) = ::ncclGetLastError;
  /// \endcond

  /// Why NCCL cannot be called, or null if it can.
  static const char* load_error() noexcept { return nullptr; }
};

namespace detail {

/// The functions of an NCCL that was opened at run time.
struct nccl_library : nccl_table, newer_nccl_table {
  std::string path;
  std::string error;  ///< Empty if it can be used.

  nccl_library() : nccl_table{}, newer_nccl_table{} {
    void* const library = open();
    if (!error.empty()) return;
#define NCCLPP_X(name, ...) name = reinterpret_cast<decltype(name)>(require(library, #name));
    NCCLPP_NCCL_FUNCTIONS(NCCLPP_X)
    NCCLPP_X(ncclGetErrorString, void)
    NCCLPP_X(ncclGetLastError, void)
#undef NCCLPP_X
#define NCCLPP_X(name, ...) name = reinterpret_cast<decltype(name)>(dlsym(library, #name));
    NCCLPP_NEWER_NCCL_FUNCTIONS(NCCLPP_X)
    NCCLPP_OPTIONAL_NCCL_FUNCTIONS(NCCLPP_X)
#undef NCCLPP_X
    if (!error.empty()) ncclGroupStart = nullptr;  // So that a group reports the error too.
    Dl_info info{};
    if (dladdr(reinterpret_cast<void*>(ncclGetVersion), &info) != 0) path = info.dli_fname;
  }

 private:
  void* open() {
    const char* const chosen = std::getenv("NCCLPP_NCCL_LIBRARY");
    const bool named = chosen != nullptr && *chosen != '\0';
    // Two copies of NCCL in one process cannot share handles or groups.
    if (!named && dlsym(RTLD_DEFAULT, "ncclGetVersion") != nullptr) return RTLD_DEFAULT;
    void* const library = dlopen(named ? chosen : "libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) {
      error = text("NCCL 2.19 or later is needed, and none could be loaded (", dlerror(),
                   "). Install it, add its folder to LD_LIBRARY_PATH, or set NCCLPP_NCCL_LIBRARY "
                   "to the file");
    }
    return library;
  }

  void* require(void* library, const char* name) {
    void* const function = dlsym(library, name);
    if (function == nullptr && error.empty()) {
      error = text("NCCL 2.19 or later is needed, and the library that was loaded lacks ", name);
    }
    return function;
  }
};

inline const nccl_library& loaded_nccl() {
  // Never destroyed, because a communicator in a static may outlive any other static.
  static const auto* const library = new nccl_library;
  return *library;
}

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
  NCCLPP_OPTIONAL_NCCL_FUNCTIONS(NCCLPP_X)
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

/// The version of the NCCL in use, as in NCCL_VERSION_CODE: 22809 for 2.28.9. Throws
/// unsupported_error if there is none, or it is older than 2.19.
template <class Api = linked_api>
[[nodiscard]] int nccl_version(call_site where = call_site::current()) {
  return detail::open_nccl(detail::nccl_of<Api>, {"nccl_version", where});
}

NCCLPP_END_NAMESPACE
