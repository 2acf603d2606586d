#pragma once

#include <ncclpp/core/version.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_COLD NCCLPP_INLINE void require_nccl(int needed, int found, std::string_view feature,
                                            const error_context& context) {
  if (found >= needed) return;
  refuse<unsupported_error>(context, feature, " needs NCCL ", nccl_version_text(needed),
                            " or later, and found ", nccl_version_text(found));
}

NCCLPP_INLINE int open_nccl(const nccl_table& nccl, const error_context& context) {
  if (const char* const why = nccl.load_error()) refuse<unsupported_error>(context, why);
  int version = 0;
  NCCLPP_CALL(nccl, context, ncclGetVersion, &version);
  require_nccl(since::supported, version, "ncclpp", context);
  return version;
}

NCCLPP_COLD NCCLPP_INLINE std::string versions_in_use(const api_table& api, int nccl_version) {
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
NCCLPP_END_NAMESPACE
