#pragma once

/// \file
/// Living in somebody else's process: forks and scopes.

#include <ncclpp/core/config.hpp>

#include <pthread.h>

#include <atomic>
#include <utility>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_SHARED inline std::atomic<bool> forked_flag{false};

/// Whether this is a child of a process that owned CUDA resources. They are the parent's: CUDA
/// does not work here, our threads are gone and our locks may be held, so owners release nothing.
inline bool in_forked_child() noexcept { return forked_flag.load(std::memory_order_relaxed); }

/// Called by whatever first comes to own a CUDA resource.
inline void watch_for_fork() noexcept {
  [[maybe_unused]] static const int once =
      pthread_atfork(nullptr, nullptr, [] { forked_flag.store(true); });
}

/// Runs a function when the scope ends.
template <class Function>
class at_scope_exit {
 public:
  explicit at_scope_exit(Function function) : function_(std::move(function)) {}
  at_scope_exit(const at_scope_exit&) = delete;
  at_scope_exit& operator=(const at_scope_exit&) = delete;
  ~at_scope_exit() { function_(); }

 private:
  Function function_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
