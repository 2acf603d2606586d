#pragma once

#include <ncclpp/watch/monitor.hpp>

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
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
};

inline comm_state& checked(const std::shared_ptr<comm_state>& state, const char* operation,
                           call_site where) {
  if (!state) refuse({operation, where}, "the communicator is empty: moved from or released");
  return *state;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
