#pragma once

/// \file
/// The settings of a communicator.

#include <ncclpp/collectives/call_record.hpp>
#include <ncclpp/detail/base/clock.hpp>
#include <ncclpp/detail/base/dump_count.hpp>
#include <ncclpp/log.hpp>

#include <cstdio>
#include <cstdlib>
#include <functional>

NCCLPP_BEGIN_NAMESPACE

/// How the ranks of a job or team compare their calls.
enum class call_check : std::uint8_t {
  off,         ///< Only to explain a timeout.
  background,  ///< Off the call path. A mismatched call may run, and is reported within a second.
  strict,      ///< Before each call is enqueued, which costs a round trip between the hosts.
};

/// The default failure handler: writes the report to the log.
inline void log_failure(const error& failure) noexcept { detail::log(failure.what()); }

/// A failure handler that writes the report and ends the process at once, with status 70. Use it
/// where the program waits with raw CUDA calls, which report an aborted collective as success.
/// With options::dump_directory, it first gives the dump up to 1.5 s. If its output blocks, a
/// SIGALRM of its own ends the process after 3 s.
[[noreturn]] inline void exit_on_failure(const error& failure) noexcept {
  if (!detail::exiting_on_failure.exchange(true)) detail::set_exit_alarm();
  log_failure(failure);
  detail::await_dumps(detail::handler_dump_limit);
  (void)std::fflush(stderr);
  // Another thread may hold the lock of stdout for ever.
  if (ftrylockfile(stdout) == 0) (void)std::fflush(stdout);
  std::_Exit(detail::failure_exit_status);  // exit() would wait for the stuck kernels.
}

/// Functions that run just before and after each call, or each group, is handed to NCCL. For a
/// group they get its first call. See nvtx.hpp.
struct call_tracer {
  /// Before, on the caller's thread.
  void (*begin)(const call_record& call, void* context) noexcept = nullptr;
  /// After, on the same.
  void (*end)(const call_record& call, void* context) noexcept = nullptr;
  /// Passed to both.
  void* context = nullptr;
};

namespace detail {

inline std::string default_dump_directory() {
  const char* const value = std::getenv("NCCLPP_DUMP_DIR");
  return std::string{trimmed(value != nullptr ? value : "")};
}

}  // namespace detail

/// The settings of a communicator.
struct options {
  /// How long outstanding work may make no progress. 10 minutes, or NCCLPP_TIMEOUT.
  std::chrono::milliseconds timeout = detail::default_timeout("NCCLPP_TIMEOUT");
  /// How long the rendezvous, init, a split or a shrink may take. 10 minutes, or
  /// NCCLPP_CONNECT_TIMEOUT.
  std::chrono::milliseconds connect_timeout = detail::default_timeout("NCCLPP_CONNECT_TIMEOUT");
  /// A call that has waited this long logs, once, whom it is waiting for.
  std::chrono::milliseconds warn_after = std::chrono::minutes{1};

  /// Unset, it is `background` until a rank takes the native handle, and `off` from then on.
  std::optional<call_check> check_calls = {};

  /// Runs once, on a thread of ncclpp's, when the communicator or team fails and before its stuck
  /// kernels are released. It gets two seconds, and must not wait for the GPU.
  std::function<void(const error&)> on_failure = log_failure;

  /// Off by default.
  call_tracer tracer = {};

  /// Whether NCCL's communicator is a blocking one. Deadlines hold either way, and non-blocking
  /// calls cost several times more. Unset, it is blocking from NCCL 2.22 on. NCCL_COMM_BLOCKING
  /// overrides it.
  std::optional<bool> blocking = {};

  /// \name The fields of ncclConfig_t
  /// Unset fields are left to NCCL. Setting one that it lacks gives unsupported_error.
  ///@{
  std::optional<int> cga_cluster_size = {};  ///< cgaClusterSize
  std::optional<int> min_ctas = {};          ///< minCTAs
  std::optional<int> max_ctas = {};          ///< maxCTAs
  std::optional<std::string> net_name = {};  ///< netName
  std::optional<bool> split_share = {};      ///< splitShare; parent and children then fail together
  std::optional<int> traffic_class = {};     ///< NCCL 2.26
  std::optional<std::string> comm_name = {};      ///< NCCL 2.27; also the communicator's name()
  std::optional<bool> collnet_enable = {};        ///< NCCL 2.27
  std::optional<int> cta_policy = {};             ///< NCCL 2.27
  std::optional<bool> shrink_share = {};          ///< NCCL 2.27
  std::optional<int> nvls_ctas = {};              ///< NCCL 2.27
  std::optional<int> channels_per_net_peer = {};  ///< NCCL 2.28
  std::optional<bool> nvlink_centric_sched = {};  ///< NCCL 2.28
  /// NCCL 2.29.2. 0 if its calls are in no graph, 1 for one graph at a time, and 2 for any mix.
  std::optional<int> graph_usage_mode = {};
  std::optional<int> num_rma_ctx = {};             ///< NCCL 2.29.2
  std::optional<int> max_p2p_peers = {};           ///< NCCL 2.30.3
  std::optional<bool> graph_stream_ordering = {};  ///< NCCL 2.30.7
  std::optional<bool> launch_order_implicit = {};  ///< NCCL 2.31
  std::optional<int> num_rma_sig = {};             ///< NCCL 2.31
  std::optional<bool> rma_eager_init = {};         ///< NCCL 2.31
  std::optional<int> host_cft_mode = {};           ///< NCCL 2.31; a value of ncclHostCftMode_t
  std::optional<int> nvls_host_mode = {};          ///< NCCL 2.32; flags of ncclNvlsHostMode_t
  /// Runs last and may change any field, such as one that is newer than these.
  std::function<void(ncclConfig_t&)> configure = {};
  ///@}

  /// How many calls the flight recorder keeps, from 1 to 1,048,576.
  std::size_t history_size = 1024;
  /// Whether to measure each call on the GPU, for call_record::gpu_time and exact stragglers.
  bool time_calls = false;
  /// Where a failure leaves a file with the calls of every communicator in the process, for
  /// `ncclpp-doctor --dumps`. It is created if it is missing. Empty for none, or NCCLPP_DUMP_DIR.
  std::string dump_directory = detail::default_dump_directory();

  /// Once this flag is true, the communicator fails with aborted_error, as do `connect`, `join` and
  /// `recover`, and the other ranks hear that this one left on purpose. A signal handler may set
  /// it. It must outlive the communicator and its children.
  const std::atomic<bool>* stop = nullptr;

  /// In `connect`, one of each so many ranks makes an id and serves a share of NCCL's init, which
  /// speeds up a large job. Unset, it is 128 from NCCL 2.23.4 on. Setting it on an older one gives
  /// unsupported_error.
  std::optional<int> ranks_per_id = {};
};

NCCLPP_END_NAMESPACE
