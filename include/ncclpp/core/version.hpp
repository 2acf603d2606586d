#pragma once

#include <ncclpp/core/check.hpp>

#include <string>

#if NCCL_VERSION_CODE < 21900
#error "ncclpp needs NCCL 2.19 or later"
#endif
#if CUDART_VERSION < 12000
#error "ncclpp needs CUDA 12.0 or later"
#endif

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The first NCCL release with each feature.
namespace since {
inline constexpr int supported = 21900;
inline constexpr int grouped_abort = 22200;
inline constexpr int fp8 = 22400;
inline constexpr int shrink = 22700;
inline constexpr int windows = 22700;
inline constexpr int all_to_all = 22800;  // also gather and scatter
}  // namespace since

inline void require_nccl(int needed, int found, std::string_view feature,
                         const error_context& context) {
  if (found >= needed) return;
  refuse<unsupported_error>(context, feature, " needs NCCL ", nccl_version_text(needed),
                            " or later, and found ", nccl_version_text(found));
}

/// The version of the NCCL in use. Whatever needs NCCL starts here.
inline int open_nccl(const nccl_table& nccl, const error_context& context) {
  if (const char* const why = nccl.load_error()) refuse<unsupported_error>(context, why);
  int version = 0;
  NCCLPP_CALL(nccl, context, ncclGetVersion, &version);
  require_nccl(since::supported, version, "ncclpp", context);
  return version;
}

/// What a failed init ends with.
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

}  // namespace detail

/// The version of the NCCL in use, as in NCCL_VERSION_CODE: 22809 for 2.28.9. Throws
/// unsupported_error if there is none, or it is older than 2.19.
template <class Api = linked_api>
[[nodiscard]] int nccl_version(call_site where = call_site::current()) {
  return detail::open_nccl(detail::api_of<Api>, {"nccl_version", where});
}

NCCLPP_END_NAMESPACE
