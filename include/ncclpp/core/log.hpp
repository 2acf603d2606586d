#pragma once

#include <ncclpp/core/config.hpp>

#include <functional>
#include <string_view>

NCCLPP_BEGIN_NAMESPACE

/// Takes one message, without a final newline. It may be called from any thread, also at once.
using log_handler = std::function<void(std::string_view message)>;

namespace detail {

void log(std::string_view message) noexcept;

}  // namespace detail

/// Sends ncclpp's messages (failures and long waits, nothing else) to `handler`, and returns the
/// previous one. An empty handler writes to standard error. Thread-safe.
log_handler set_log_handler(log_handler handler);

NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/core/log.ipp>
#endif
