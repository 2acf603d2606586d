#pragma once

/// \file
/// What ncclpp knows of the process and of the calling thread, and when that lets an owner release
/// its resource.

#include <ncclpp/detail/base/check.hpp>
#include <ncclpp/detail/base/keep_loaded.hpp>

#include <pthread.h>

#include <atomic>
#include <functional>  // Programs of release 0.1 may have it only through here.
#include <memory>
#include <new>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

struct runtime_hooks;

/// The flags that every call reads, together in one cache line.
struct alignas(64) process_state {
  std::atomic<bool> forked{false};
  std::atomic<bool> any_tainted{false};  ///< Whether the taint_registry has an entry.
  /// Null until the process makes its first owning communicator.
  std::atomic<const runtime_hooks*> hooks{nullptr};
};

NCCLPP_SHARED inline process_state this_process;

/// Whether this is a forked child of a process that owned CUDA resources. CUDA does not work in
/// the child, ncclpp's threads are gone and its locks may be held, so owners release nothing.
inline bool in_forked_child() noexcept {
  return this_process.forked.load(std::memory_order_relaxed);
}

/// Everything that comes to own a CUDA resource calls this.
inline void watch_for_fork() noexcept {
  [[maybe_unused]] static const int once =
      pthread_atfork(nullptr, nullptr, [] { this_process.forked.store(true); });
}

/// Releases that have been postponed. They run in order, at the latest when this is destroyed.
class release_list {
 public:
  release_list() = default;
  release_list(const release_list&) = delete;
  release_list& operator=(const release_list&) = delete;
  ~release_list() { run_releases(); }

  [[nodiscard]] bool has_releases() const noexcept { return releases_ != nullptr; }

  void run_releases() noexcept {
    if (has_releases()) run();
  }

  /// This one must be empty.
  void take_from(release_list& other) noexcept {
    releases_ = std::exchange(other.releases_, nullptr);
    entry** const end = std::exchange(other.end_, &other.releases_);
    if (releases_ != nullptr) end_ = end;
  }

  /// With `hand_on`, the release goes to the capture, if one is open when its turn comes.
  template <class Release>
  NCCLPP_COLD void add(const Release& release, bool hand_on = false) {
    struct holder : entry {
      Release release;
    };
    const auto run_and_delete = [](entry* self) noexcept {
      static_cast<holder*>(self)->release();
      delete static_cast<holder*>(self);
    };
    append(new holder{{run_and_delete, hand_on}, release});
  }

 private:
  struct entry {
    void (*run_and_delete)(entry*) noexcept;
    bool hand_on;
    entry* next = nullptr;
  };

  void append(entry* added) noexcept {
    *end_ = added;
    end_ = &added->next;
  }

  void run() noexcept;

  entry* releases_ = nullptr;
  entry** end_ = &releases_;
};

/// The calls that a thread has made inside the program's own ncclGroupStart: see
/// call/raw_group.hpp.
struct deferred_calls : release_list {
  /// Whether that group is still open, and holds a call on `stream` or one that conflicts.
  bool (*holds_back)(cudaStream_t stream, memory_access) noexcept = nullptr;
  void (*release_if_ended)() noexcept = nullptr;
};

/// It has no destructor, so that the destructors of statics can still use it.
struct thread_state {
  release_list* group = nullptr;     ///< The outermost open group, an open_group.
  release_list* capture = nullptr;   ///< The graph that `capture` is making, a graph_state.
  const int* group_depth = nullptr;  ///< NCCL's, once it is known: see group_depth.hpp.
  deferred_calls* deferred = nullptr;
  bool in_failure_handler = false;
  bool defers_frees = false;  ///< A free must not wait for unfinished calls: see pending_free.
};

NCCLPP_SHARED inline thread_local thread_state current_thread;

NCCLPP_COLD inline void release_list::run() noexcept {
  while (entry* const first = releases_) {
    releases_ = first->next;
    if (releases_ == nullptr) end_ = &releases_;
    if (first->hand_on && current_thread.capture != nullptr) {
      first->hand_on = false;
      first->next = nullptr;
      current_thread.capture->append(first);
    } else {
      first->run_and_delete(first);
    }
  }
}

/// Every owner's destructor releases its resource through this. The calls of an open group have
/// not reached the GPU yet, and captured calls run for as long as their graph lives, so inside
/// either the release is postponed. A group inside a capture hands it on when it ends. `release`
/// must be copyable and must not throw.
template <class Release>
void release_when_unused(const Release& release) noexcept {
  if (in_forked_child()) return;
  const bool in_group = current_thread.group != nullptr;
  if (!in_group && current_thread.capture == nullptr) return release();
  try {
    (in_group ? current_thread.group : current_thread.capture)->add(release, /*hand_on=*/in_group);
  } catch (const std::bad_alloc&) {
    // A leak does less harm than freeing what the GPU will use.
  }
}

/// Drops a share of some state in the same way. A forked child never drops its share.
inline void drop_when_unused(std::shared_ptr<const void> state) noexcept {
  if (state == nullptr) return;
  if (in_forked_child()) {
    alignas(std::shared_ptr<const void>) unsigned char never_destroyed[sizeof(state)];
    new (never_destroyed) std::shared_ptr<const void>(std::move(state));
    return;
  }
  release_when_unused([last = std::move(state)] {});
}

inline void refuse_inside_group(const error_context& context) {
  if (current_thread.group == nullptr) return;
  refuse(context,
         "this waits, and cannot be called inside a group, whose calls start only when it ends");
}

inline bool is_deferred(cudaStream_t stream, memory_access access) noexcept {
  return current_thread.deferred != nullptr && current_thread.deferred->holds_back(stream, access);
}

/// Frees what only the calls of raw groups that have ended were holding back. It may block.
inline void release_behind_raw_groups() noexcept {
  if (current_thread.deferred != nullptr) current_thread.deferred->release_if_ended();
}

[[noreturn]] NCCLPP_COLD inline void refuse_inside_raw_group(const error_context& context) {
  refuse(context,
         "this waits for a call inside the program's own ncclGroupStart, which starts only at "
         "ncclGroupEnd");
}

}  // namespace detail
NCCLPP_END_NAMESPACE
