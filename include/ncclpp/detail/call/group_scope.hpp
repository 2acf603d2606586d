#pragma once

/// \file
/// Opens, submits and closes the thread's open_group around the body of a `group`.

#include <ncclpp/detail/call/open_group.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// One group, which may be nested in another. Unless finish() is called, its calls are dropped.
///
/// The body runs in the caller's own frame, between calls of these members. A function around them
/// all would cost more: after NCCL's launch, the processor mispredicts each return that is pending.
class group_scope {
 public:
  group_scope(const nccl_table& nccl, call_site where) : kept_(enter(nccl, where)) {}
  group_scope(const group_scope&) = delete;
  group_scope& operator=(const group_scope&) = delete;
  [[gnu::always_inline]] ~group_scope() { leave(kept_); }

  /// Submits the calls, or leaves them to the outer group.
  [[gnu::always_inline]] void finish(call_site where) {
    if (NCCLPP_LIKELY(kept_ == outermost)) return submit(where);
    kept_ = all;
  }

 private:
  static constexpr std::int64_t outermost = -1;
  static constexpr std::int64_t all = -2;

  NCCLPP_FLAT static std::int64_t enter(const nccl_table& nccl, call_site where) {
    const open_group* const outer = open_group::current();
    if (NCCLPP_UNLIKELY(outer != nullptr)) return outer->size();
    mark_own_deferred_calls("group", where);
    open_group::open(nccl, where);
    return outermost;
  }

  NCCLPP_FLAT static void submit(call_site where) {
    open_group& group = *open_group::current();
    if (NCCLPP_UNLIKELY(group.has_repeats)) return group.order->submit_and_repeat(where);
    group.submit(where);
  }

  NCCLPP_FLAT static void leave(std::int64_t kept) noexcept {
    open_group& group = *open_group::current();
    if (NCCLPP_LIKELY(kept == outermost)) return group.close();
    if (kept != all) group.roll_back(static_cast<std::uint32_t>(kept));
  }

  std::int64_t kept_;  // How many calls the outer group keeps when this ends, or one of the two.
};

/// `group`, with one copy of its code for all callers.
NCCLPP_FLAT inline void run_group(const nccl_table& nccl, function_ref<void()> body,
                                  call_site where) {
  group_scope scope{nccl, where};
  body();
  scope.finish(where);
}

}  // namespace detail
NCCLPP_END_NAMESPACE
