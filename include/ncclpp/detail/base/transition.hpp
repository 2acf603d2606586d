#pragma once

#include <ncclpp/detail/base/threads.hpp>
#include <ncclpp/detail/runtime/call_queue.hpp>
#include <ncclpp/detail/runtime/peer_channel.hpp>

#include <algorithm>
#include <map>
#include <system_error>
#include <thread>

NCCLPP_BEGIN_NAMESPACE
namespace detail {
template <class T>
void prefetch(const T*) noexcept {}
inline void prefetch(const void*, std::size_t) noexcept {}
inline bool start_thread(const char* name, std::function<void()> body) noexcept {
  const bool task =
      std::string_view{name} == "ncclpp-resolve" || std::string_view{name} == "ncclpp-task";
  return start_thread(task ? thread_kind::task : thread_kind::channel, std::move(body));
}
}  // namespace detail
NCCLPP_END_NAMESPACE
