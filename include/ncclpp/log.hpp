#pragma once

/// \file
/// Where ncclpp's messages go.

#include <ncclpp/detail/base/config.hpp>

#include <sys/uio.h>

#include <cerrno>
#include <cstdio>
#include <functional>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

NCCLPP_BEGIN_NAMESPACE

/// Takes one message, without a final newline. It may be called from any thread, also at once.
using log_handler = std::function<void(std::string_view message)>;

namespace detail {

struct log_sink {
  std::mutex mutex;
  log_handler handler;
};

NCCLPP_SHARED inline log_sink& shared_log_sink() {
  // It is not on the heap, which may be exhausted, and is never destroyed: statics log as they end.
  alignas(log_sink) static unsigned char storage[sizeof(log_sink)];
  static auto* const sink = new (storage) log_sink;
  return *sink;
}

/// One write, so that the lines of several ranks do not mix. It bypasses stdio, whose lock exit()
/// and the program would have to wait for while this waits for room.
inline void write_to_standard_error(std::string_view message) noexcept {
  std::string_view rest[] = {"ncclpp: ", message, "\n"};
  while (!rest[2].empty()) {
    iovec pieces[3];
    for (int i = 0; i < 3; ++i) pieces[i] = {const_cast<char*>(rest[i].data()), rest[i].size()};
    const ssize_t written = ::writev(fileno(stderr), pieces, 3);
    if (written <= 0 && errno != EINTR) return;
    std::size_t count = written > 0 ? static_cast<std::size_t>(written) : 0;
    for (std::string_view& piece : rest) {
      const std::size_t taken = count < piece.size() ? count : piece.size();
      piece.remove_prefix(taken);
      count -= taken;
    }
  }
}

inline void log(std::string_view message) noexcept {
  try {
    log_sink& sink = shared_log_sink();
    std::unique_lock lock{sink.mutex};
    const log_handler handler = sink.handler;
    lock.unlock();
    handler ? handler(message) : write_to_standard_error(message);
  } catch (...) {
    // There is nowhere left to report to.
  }
}

}  // namespace detail

/// Sends ncclpp's messages (failures, long waits and one warning about windows) to `handler`, and
/// returns the previous one. An empty handler writes to standard error. Thread-safe.
inline log_handler set_log_handler(log_handler handler) {
  detail::log_sink& sink = detail::shared_log_sink();
  const std::lock_guard lock{sink.mutex};
  sink.handler.swap(handler);
  return handler;
}

NCCLPP_END_NAMESPACE
