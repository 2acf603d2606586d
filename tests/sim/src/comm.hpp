// One rank of a communicator, and what it knows of the others.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "arithmetic.hpp"
#include "core.hpp"
#include "link.hpp"
#include "memory.hpp"

namespace ncclpp::sim::detail {

// The NCCL versions at which behaviour changes.
inline constexpr int since_lazy_connect = 22200;
inline constexpr int since_grouped_teardown = 22200;
inline constexpr int since_threaded_launch = 22300;
inline constexpr int since_scalable_init = 22304;
inline constexpr int since_fp8 = 22400;
inline constexpr int since_shrink = 22703;
inline constexpr int since_grow = 22902;
inline constexpr int since_one_sided = 22902;
inline constexpr int since_multi_rank_gpu = 23003;
inline constexpr int since_gpu_partitions = 23007;
inline constexpr int since_min_ctas_alone = 23102;
inline constexpr int since_grouped_init_rank = 23102;
inline constexpr int since_finalize_barrier = 23200;
inline constexpr int since_signals_with_windows = 23200;
inline constexpr int since_harmless_bad_argument = 23206;

/// What ranks tell each other when they form a communicator. It travels as bytes.
struct member {
  process_address address{};
  std::uint64_t comm = 0;
  std::uint64_t host = 0;
  std::int32_t gpu = 0;     ///< physical
  std::int32_t device = 0;  ///< as its own process numbers it
  std::int32_t version = 0;
  std::int32_t size = 0;
  std::int32_t color = 0;
  std::int32_t key = 0;   ///< in an init, a digest of the ids after the first
  std::uint64_t bus = 0;  ///< a hash of its GPU's bus id
};

/// What has passed between this rank and one other (or itself).
struct peer_state {
  std::deque<message> exchanges;
  std::set<message_kind> heard;  ///< the one-time messages
  std::set<message_kind> told;
  std::map<std::uint64_t, message> shares;  ///< of collectives, by sequence
  std::map<std::uint64_t, message> data;    ///< of sends, by sequence
  std::set<std::uint64_t> receipts;         ///< of this rank's sends
  std::uint64_t sends = 0;
  std::uint64_t receives = 0;
  std::uint64_t signals = 0;  ///< that have come from it, and were not yet waited for
  bool graph_signal = false;  ///< the same for graphs, which have room for one
  bool awaits_ack = false;    ///< it has not yet taken this rank's last graph signal
};

struct window_state {
  std::uint64_t number = 0;  ///< equal on all ranks
  location memory;
  std::size_t bytes = 0;
  bool symmetric = false;
};

struct premultiplier {
  ncclDataType_t type{};
  any_element value{};
  std::optional<location> on_device{};

  [[nodiscard]] any_element read() const {
    any_element result = value;
    if (on_device) copy_bytes(result.data(), on_device->data, size_of(type));
    return result;
  }
};

struct comm_state;
using comm_ptr = std::shared_ptr<comm_state>;

struct comm_state {
  std::uintptr_t id = next_id();
  int device = 0;
  int rank = 0;
  int size = 0;
  bool blocking = true;
  bool shares_on_split = false;
  bool shares_on_shrink = false;
  bool eager_signals = false;
  const char* name = nullptr;  ///< NCCL keeps the pointer, and no copy
  std::string name_as_given;
  std::vector<member> members;  ///< empty until the ranks have met
  std::optional<message> roster;
  std::map<int, peer_state> peers;
  std::deque<message> grow_ids;
  std::deque<message> grow_links;

  bool initialized = false;
  unsigned resets = 0;  ///< of its GPU, when it was initialized
  bool in_progress = false;
  ncclResult_t async_error = ncclSuccess;
  std::shared_ptr<bool> abort_flag = std::make_shared<bool>(false);
  std::weak_ptr<bool> child_abort_flag;  ///< of a child being split off
  bool revoked = false;
  bool suspended = false;
  bool finalized = false;
  bool releasing = false;  ///< Abort or Destroy has been called
  bool released = false;   ///< the handle is dead
  int callers = 0;         ///< threads blocked in a call on it

  std::uint64_t launched = 0;  ///< kernels, which run one at a time in this order
  std::uint64_t finished = 0;
  std::uint64_t collectives = 0;
  std::shared_ptr<int> graph_token = std::make_shared<int>();  ///< each graph holds a copy
  std::uintptr_t last_capture = 0;
  std::set<std::size_t> last_captured_nodes;

  std::map<int, std::shared_ptr<const premultiplier>> ops;
  std::set<std::uintptr_t> registrations;
  std::map<std::uintptr_t, window_state> windows;
  std::uint64_t windows_made = 0;
  bool signals_set_up = false;

  [[nodiscard]] bool aborted() const { return *abort_flag; }
  [[nodiscard]] const member& at(int other) const {
    return members[static_cast<std::size_t>(other)];
  }
  [[nodiscard]] bool same_host(int other) const { return at(other).host == at(rank).host; }
  /// Whether the other rank has closed its connections or ended.
  bool gone(int other);
  /// Whether this rank can tell that it has: only the socket transport notices.
  bool lost(int other) { return !same_host(other) && gone(other); }
  /// Whether no kernel of this rank is left to run.
  [[nodiscard]] bool drained() const;

  void tell(int other, message_header header, std::shared_ptr<const block> payload = {}) const;
  /// Sends a one-time message, unless it has been sent.
  void tell_once(int other, message_kind kind);
  /// Keeps the first asynchronous error.
  void fail(ncclResult_t code, const std::string& why);
};

comm_ptr find_comm(ncclComm_t handle);
/// Also throws if an earlier call is in progress or the communicator has failed.
comm_ptr ready_comm(ncclComm_t handle);

/// A host-side all-gather among some ranks of a communicator.
class exchange {
 public:
  /// Among all ranks, unless some are listed.
  explicit exchange(comm_ptr comm, const member& own = {}, std::vector<int> ranks = {});
  /// Whether all shares are in. Throws if the communicator is aborted.
  bool poll();
  [[nodiscard]] const std::vector<member>& shares() const { return shares_; }

 private:
  comm_ptr comm_;
  member own_;
  std::vector<int> ranks_;
  std::vector<member> shares_;
  bool sent_ = false;
};

/// Whether the ranks can map each other's memory. Only then does NCCL look at a window's.
bool supports_windows(const comm_state& comm);
/// Takes in a message of kind `put`.
void receive_put(comm_state& comm, const message& item);

std::shared_ptr<block> pack(const std::vector<member>& members);
std::vector<member> unpack(const block& bytes);

/// Throws what a host-side wait gives once the abort flag is up.
void stop_if_aborted(const comm_state& comm);
/// Raises the abort flag until the kernels have left, then lowers it.
void stop_kernels(const comm_ptr& comm);
/// Polls the connection that the first collective makes.
bool connect_collectives(comm_state& comm);
/// Polls the connection that the first send to, or receive from, a peer makes.
bool connect_peer(comm_state& comm, int other, bool sending);

}  // namespace ncclpp::sim::detail
