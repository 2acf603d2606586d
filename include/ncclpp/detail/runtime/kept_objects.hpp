#pragma once

#include <ncclpp/detail/runtime/call_tracker.hpp>

#include <atomic>
#include <memory>
#include <mutex>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// What work::keep holds for one communicator. Thread-safe. The objects' destructors may call
/// anything, so the caller holds no lock.
class kept_objects {
 public:
  void add(marker_range call, std::shared_ptr<void> object) {
    const std::lock_guard lock{mutex_};
    entries_ = new entry{call, std::move(object), entries_};
    any_ = true;
  }

  /// Destroys those whose calls have finished, the oldest first.
  void release(call_tracker& calls) noexcept {
    if (any_) release_due(calls);
  }

  /// Destroys all, and lets release() destroy any that come later. No call runs any more.
  void close(call_tracker& calls) noexcept {
    closed_ = true;
    release(calls);
  }

 private:
  struct entry {
    marker_range call;
    std::shared_ptr<void> object;
    entry* next;
  };

  NCCLPP_COLD void release_due(call_tracker& calls) noexcept {
    entry* due = nullptr;
    {
      const std::lock_guard lock{mutex_};
      for (entry** place = &entries_; entry* const each = *place;) {
        const bool awaits_idle = each->call.first == until_idle.first;
        if (closed_ || (awaits_idle ? !calls.busy() : calls.has_finished(each->call))) {
          *place = std::exchange(each->next, due);
          due = each;
        } else {
          place = &each->next;
        }
      }
      any_ = entries_ != nullptr;
    }
    // The caller has waited for one call, and freeing a buffer would wait for the later ones too.
    const bool before = std::exchange(current_thread.defers_frees, true);
    while (due != nullptr) delete std::exchange(due, due->next);
    current_thread.defers_frees = before;
  }

  std::mutex mutex_;
  entry* entries_ = nullptr;  // The newest first.
  std::atomic<bool> any_{false};
  std::atomic<bool> closed_{false};
};

}  // namespace detail
NCCLPP_END_NAMESPACE
