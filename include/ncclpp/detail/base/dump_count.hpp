#pragma once

/// \file
/// Lets a process that is about to end wait for its dumps. It is apart from the code that writes
/// them (runtime/dump.hpp), because exit_on_failure is in a light header.

#include <ncclpp/detail/base/clock.hpp>

#include <atomic>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The dumps that are being written, less those whose directory has stopped answering.
NCCLPP_SHARED inline std::atomic<int> dumps_in_progress{0};

/// How long an exit waits for them. A failure handler must be done before its own time is up.
inline constexpr milliseconds exit_dump_limit{10000};
inline constexpr milliseconds handler_dump_limit{1500};

inline void await_dumps(milliseconds limit) noexcept {
  poll_until([] { return dumps_in_progress == 0; }, limit);
}

}  // namespace detail
NCCLPP_END_NAMESPACE
