#pragma once

#include <ncclpp/detail/bootstrap/grow_attempt.hpp>
#include <ncclpp/job.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_INLINE shared_state grow_state(const shared_state& state, call_site where) {
  const std::vector<shared_state> grown = grow_attempt{state, where}.run(std::nullopt);
  return grown.empty() ? nullptr : grown.front();
}

}  // namespace detail
NCCLPP_END_NAMESPACE
