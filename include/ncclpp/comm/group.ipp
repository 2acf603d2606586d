#pragma once

#include <ncclpp/comm/group.hpp>
#include <ncclpp/comm/open_group.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_INLINE void make_group(const nccl_table& nccl, function_ref<> body, call_site where) {
  run_group(nccl, body, {"group", where});
}

}  // namespace detail
NCCLPP_END_NAMESPACE
