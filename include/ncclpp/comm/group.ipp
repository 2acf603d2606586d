#pragma once

#include <ncclpp/comm/group.hpp>
#include <ncclpp/comm/open_group.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_FLAT NCCLPP_INLINE void run_group(const nccl_table& nccl, function_ref<> body,
                                         const error_context& context) {
  if (open_group* const outer = open_group::current()) {
    const std::uint32_t before = outer->recorded();
    try {
      body();
    } catch (...) {
      outer->roll_back(before);
      throw;
    }
    return;
  }
  open_group ours;
  nccl_group theirs{nccl, context};  // begun now, so that raw calls in the body join
  body();
  ours.issue_all(nccl, theirs, context);
}

}  // namespace detail
NCCLPP_END_NAMESPACE
