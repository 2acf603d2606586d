#pragma once

#include <ncclpp/core/open_scopes.hpp>
#include <ncclpp/core/release_list.hpp>

#include <utility>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_INLINE void bequeath(std::function<void()> release) {
  release_list* const heir =
      thread_scopes.group != nullptr ? thread_scopes.group : thread_scopes.capture;
  heir->add([later = std::move(release)] { release_when_unused(later); });
}

NCCLPP_INLINE void drop_when_unused(std::shared_ptr<const void> state) noexcept {
  if (state == nullptr) return;
  if (in_forked_child()) {
    alignas(std::shared_ptr<const void>) unsigned char grave[sizeof(state)];
    new (grave) std::shared_ptr<const void>(std::move(state));
    return;
  }
  release_when_unused([last = std::move(state)] {});
}

NCCLPP_INLINE void refuse_inside_group(const error_context& context) {
  if (thread_scopes.group == nullptr) return;
  refuse(context,
         "this waits, and cannot be called inside a group, whose calls start only when it ends");
}

}  // namespace detail
NCCLPP_END_NAMESPACE
