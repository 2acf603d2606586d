#pragma once

/// \file
/// Which NCCL is in use, and what it can do.

#include <ncclpp/detail/base/check.hpp>

#include <cstdlib>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

#if NCCL_VERSION_CODE < 21900
#error "ncclpp needs NCCL 2.19 or later"
#endif
#if CUDART_VERSION < 12000
#error "ncclpp needs CUDA 12.0 or later"
#endif

/// The first NCCL release with each feature. A call's first release is in its call_descriptor.
namespace since {
inline constexpr int supported = 21900;
inline constexpr int grouped_abort = 22200;
inline constexpr int scalable_init = 22304;
inline constexpr int fp8 = 22400;
inline constexpr int grow = 22902;
inline constexpr int suspend = 22907;
inline constexpr int gpu_partitions = 23007;
inline constexpr int finalize_barrier = 23200;
}  // namespace since

NCCLPP_COLD inline void require_nccl(int needed, int found, std::string_view feature,
                                     const error_context& context) {
  if (found >= needed) return;
  refuse<unsupported_error>(context, feature, " needs NCCL ", nccl_version_text(needed),
                            " or later, and found ", nccl_version_text(found));
}

/// Loads NCCL if need be, and returns its version. Everything that needs NCCL calls this first.
inline int open_nccl(const nccl_table& nccl, const error_context& context) {
  if (const char* const why = nccl.load_error()) refuse<unsupported_error>(context, why);
  int version = 0;
  NCCLPP_CALL(nccl, context, ncclGetVersion, &version);
  require_nccl(since::supported, version, "ncclpp", context);
  return version;
}

/// The last sentences of the message of a failed init.
NCCLPP_COLD inline std::string versions_in_use(const api_table& api, int nccl_version) {
  int runtime = 0;
  int driver = 0;
  succeeded(api, api.cudaRuntimeGetVersion(&runtime));
  succeeded(api, api.cudaDriverGetVersion(&driver));
  return text("In use: NCCL ", nccl_version_text(nccl_version), " (built with ",
              nccl_version_text(NCCL_VERSION_CODE), "), CUDA runtime ", cuda_version_text(runtime),
              ", a driver for CUDA ", cuda_version_text(driver),
              ". Run ncclpp-doctor to check this node.");
}

/// Reads one of NCCL's on/off variables. A value from NCCL's configuration files is seen only once
/// NCCL has made an id or a communicator.
inline std::optional<bool> nccl_switch(const char* variable) noexcept {
  const char* const value = std::getenv(variable);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return std::strtol(value, nullptr, 0) != 0;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
