#pragma once

#include <ncclpp/core/log.hpp>

#include <cstdio>
#include <mutex>
#include <string>
#include <utility>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

struct log_sink {
  std::mutex mutex;
  log_handler handler;
};

NCCLPP_SHARED inline log_sink& shared_log_sink() {
  static auto* const sink = new log_sink;  // never destroyed: statics log as they end
  return *sink;
}

NCCLPP_INLINE void log(std::string_view message) noexcept {
  try {
    log_sink& sink = shared_log_sink();
    std::unique_lock lock{sink.mutex};
    const log_handler handler = sink.handler;
    lock.unlock();
    if (handler) return handler(message);
    // One write, so that the lines of several ranks do not mix.
    const std::string line = "ncclpp: " + std::string{message} + '\n';
    (void)std::fwrite(line.data(), 1, line.size(), stderr);
  } catch (...) {
    // There is nowhere left to report to.
  }
}

}  // namespace detail

NCCLPP_INLINE log_handler set_log_handler(log_handler handler) {
  detail::log_sink& sink = detail::shared_log_sink();
  const std::lock_guard lock{sink.mutex};
  return std::exchange(sink.handler, std::move(handler));
}

NCCLPP_END_NAMESPACE
