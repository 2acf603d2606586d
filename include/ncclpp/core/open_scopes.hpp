#pragma once

/// \file
/// The group and the capture that a thread has open, which owners must not be released under.

#include <ncclpp/core/check.hpp>
#include <ncclpp/core/process.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Releases that have been put off. They run, in order, when this is destroyed.
class release_list {
 public:
  release_list() = default;
  release_list(const release_list&) = delete;
  release_list& operator=(const release_list&) = delete;
  ~release_list() {
    for (const auto& release : releases_) release();
  }

  void add(std::function<void()> release) { releases_.push_back(std::move(release)); }

 private:
  std::vector<std::function<void()>> releases_;
};

struct open_scopes {
  release_list* group = nullptr;    ///< The outermost open group.
  release_list* capture = nullptr;  ///< The graph that `capture` is making.
  bool in_failure_handler = false;
  /// While it waits for the GPU: how many failures had been forgotten when it began.
  std::uint64_t waiting_since = ~std::uint64_t{0};
};

// Trivial, so that it is still there when statics are destroyed.
NCCLPP_SHARED inline thread_local open_scopes thread_scopes;

/// What every owner's destructor does with its resource. Work recorded in an open group has not
/// reached the GPU yet, and work in a capture runs for as long as its graph lives, so either one
/// inherits the release. `release` must be copyable and must not throw.
template <class Release>
void release_when_unused(Release release) noexcept {
  if (in_forked_child()) return;
  release_list* const heir =
      thread_scopes.group != nullptr ? thread_scopes.group : thread_scopes.capture;
  if (heir == nullptr) return release();
  try {
    heir->add([release] { release_when_unused(release); });
  } catch (const std::bad_alloc&) {
    // A leak is the lesser harm.
  }
}

/// Lets go of shared state in the same way. A forked child keeps its share for ever.
template <class T>
void drop_when_unused(std::shared_ptr<T>& state) noexcept {
  if (state == nullptr) return;
  if (in_forked_child()) {
    alignas(std::shared_ptr<T>) unsigned char grave[sizeof(state)];
    new (grave) std::shared_ptr<T>(std::move(state));
    return;
  }
  release_when_unused([last = std::move(state)] {});
}

inline void refuse_inside_group(const error_context& context) {
  if (thread_scopes.group == nullptr) return;
  refuse(context,
         "this waits, and cannot be called inside a group, whose calls start only when it ends");
}

}  // namespace detail
NCCLPP_END_NAMESPACE
