#pragma once

/// \file
/// The group and the capture that a thread has open, which owners must not be released under.

#include <ncclpp/core/check.hpp>
#include <ncclpp/core/process.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <new>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

class release_list;

struct open_scopes {
  release_list* group = nullptr;    ///< The outermost open group.
  release_list* capture = nullptr;  ///< The graph that `capture` is making.
  bool in_failure_handler = false;
  /// While it waits for the GPU: how many failures had been forgotten when it began.
  std::uint64_t waiting_since = ~std::uint64_t{0};
};

// Trivial, so that it is still there when statics are destroyed.
NCCLPP_SHARED inline thread_local open_scopes thread_scopes;

/// Adds to the releases of the open group, or else of the open capture.
void bequeath(std::function<void()> release);

/// What every owner's destructor does with its resource. Work recorded in an open group has not
/// reached the GPU yet, and work in a capture runs for as long as its graph lives, so either one
/// inherits the release. `release` must be copyable and must not throw.
template <class Release>
void release_when_unused(const Release& release) noexcept {
  if (in_forked_child()) return;
  if (thread_scopes.group == nullptr && thread_scopes.capture == nullptr) return release();
  try {
    bequeath(release);
  } catch (const std::bad_alloc&) {
    // A leak is the lesser harm.
  }
}

/// Lets go of shared state in the same way. A forked child keeps its share for ever.
void drop_when_unused(std::shared_ptr<const void> state) noexcept;

void refuse_inside_group(const error_context& context);

}  // namespace detail
NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/core/open_scopes.ipp>
#endif
