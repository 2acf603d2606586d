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

void require_nccl(int needed, int found, std::string_view feature, const error_context& context);

/// The version of the NCCL in use. Whatever needs NCCL starts here.
int open_nccl(const nccl_table& nccl, const error_context& context);

/// What a failed init ends with.
std::string versions_in_use(const api_table& api, int nccl_version);

}  // namespace detail

/// The version of the NCCL in use, as in NCCL_VERSION_CODE: 22809 for 2.28.9. Throws
/// unsupported_error if there is none, or it is older than 2.19.
template <class Api = linked_api>
[[nodiscard]] int nccl_version(call_site where = call_site::current()) {
  return detail::open_nccl(detail::api_of<Api>, {"nccl_version", where});
}

NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/core/version.ipp>
#endif
