#pragma once

#include <ncclpp/core/loaded_api.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_INLINE nccl_library::nccl_library() : nccl_table{} {
  void* const library = open();
  if (!error.empty()) return;
#define NCCLPP_X(name, ...) bind(library, #name, name, /*required=*/true);
  NCCLPP_NCCL_FUNCTIONS(NCCLPP_X)
  NCCLPP_X(ncclGetErrorString, void)
  NCCLPP_X(ncclGetLastError, void)
#undef NCCLPP_X
#define NCCLPP_X(name, ...) bind(library, #name, name, /*required=*/false);
  NCCLPP_NEWER_NCCL_FUNCTIONS(NCCLPP_X)
#undef NCCLPP_X
  Dl_info info{};
  if (dladdr(reinterpret_cast<void*>(ncclGetVersion), &info) != 0) path = info.dli_fname;
}

NCCLPP_INLINE void* nccl_library::open() {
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

NCCLPP_INLINE const nccl_library& loaded_nccl() {
  static const auto* const library = new nccl_library;
  return *library;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
