#pragma once

#include <ncclpp/comm/shared_state.hpp>
#include <ncclpp/watch/replay.hpp>
#include <ncclpp/watch/wait.hpp>

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// What a communicator and the references to it share. A borrowed handle has only the connection.
struct comm_state {
  explicit comm_state(std::shared_ptr<connection> nccl) noexcept
      : link(std::move(nccl)), rank(link->rank), size(link->size), device(link->device) {}

  const std::shared_ptr<connection> link;
  const int rank;
  const int size;
  const int device;
  std::shared_ptr<monitor> watch;
  std::shared_ptr<owned_stream> stream;
  std::vector<int> previous_ranks;

  std::atomic<milliseconds> borrowed_timeout{no_timeout};
  std::mutex value_mutex;  ///< Guards the scratch memory of all_reduce_value.
  std::map<std::uint64_t, std::uint64_t>
      shrinks;  ///< How often each set of ranks has been excluded.

  [[nodiscard]] std::atomic<milliseconds>& timeout() noexcept {
    return watch ? watch->limits.timeout : borrowed_timeout;
  }

  /// For `only` or, on an owner, for all that it has enqueued if that is null.
  void wait(const stream_info* only, std::optional<milliseconds> limit,
            const error_context& context) const {
    if (watch) return detail::wait(*watch, only, limit, context);
    wait_unwatched(*link, *only, limit.value_or(borrowed_timeout), context);
  }
};

inline comm_state& checked(const shared_state& state, const char* operation, call_site where) {
  if (!state) refuse({operation, where}, "the communicator is empty: moved from or released");
  return *state;
}

/// The monitor, for what a borrowed handle cannot do.
inline monitor& owned(const shared_state& state, const char* operation, call_site where) {
  const comm_state& comm = checked(state, operation, where);
  const error_context context = comm.link->context(operation, where);
  if (!comm.watch) refuse(context, "this needs an owning communicator, and the handle is borrowed");
  if (in_forked_child()) comm.watch->throw_if_unusable(context);
  return *comm.watch;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
