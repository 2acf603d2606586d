#pragma once

/// \file
/// How a communicator talks to the other ranks: in memory for a team, and over sockets for a job.
/// This is only the interface; rank_channel (in diagnosis/) implements it.

#include <ncclpp/collectives/peer.hpp>
#include <ncclpp/detail/call/pending_call.hpp>
#include <ncclpp/detail/call/tensor_list.hpp>
#include <ncclpp/options.hpp>

#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Whether a GPU has come as far as a call that its host has enqueued.
enum class call_progress : std::uint8_t {
  unknown = 0,
  not_reached = 1,  ///< The GPU is still in earlier work on the stream.
  reached = 2,
};

/// What a rank is doing.
struct rank_status {
  std::optional<call_record> last;     ///< Its newest call.
  std::optional<call_record> waiting;  ///< The unfinished call that is due first. Empty if idle.
  milliseconds waited{};               ///< Since `waiting` was made or anything finished.
  milliseconds limit{};                ///< The deadline that applies to `waiting`.
  bool native_taken = false;           ///< It may be making calls that ncclpp cannot see.
  bool unsure = false;  ///< CUDA has not answered of late, so `waiting` may have finished.
  call_progress progress = call_progress::unknown;  ///< Of `waiting`.
  stream_id stream = unknown_stream;                ///< Of `waiting`.
  bool host_blocked = false;  ///< A thread is in a wait of ncclpp's for its GPU, or in NCCL.
  std::shared_ptr<const fault> interruption = {};  ///< See world_member::interruption.
  milliseconds interruption_age{};
};

/// What a new communicator is to the one that it is made from.
struct child_role {
  std::string name = {};   ///< Empty for that of the parent.
  bool new_world = false;  ///< It takes the place of a world, and its ranks become the world ranks.
  bool mesh_axis = false;  ///< It and its parent fail as one.
};

/// The communicator, as its channel sees it. Any thread may call these. They make no CUDA or NCCL
/// call, never wait, and call nothing of the channel but `note` and `note_tensors`.
class channel_member {
 public:
  /// Passes every call made so far to peer_channel::note.
  virtual void flush_calls() const noexcept {}

  /// This does the same first.
  [[nodiscard]] virtual rank_status status() const = 0;

  /// Marks the communicator as failed: once this returns, no wait on it succeeds. The first cause
  /// is kept. The communicator fills in the cause's context.
  virtual void fail(fault cause) noexcept = 0;

  [[nodiscard]] virtual bool failed() const noexcept = 0;

 protected:
  ~channel_member() = default;
};

/// How long the other ranks get to acknowledge a failure before it aborts.
inline constexpr milliseconds peer_ack_limit{200};

/// One rank's end of the channel of one communicator. No function throws, std::bad_alloc aside.
///
/// A *verdict* is the one diagnosis of a failure that all ranks get: its text and its suspects.
class peer_channel {
 public:
  virtual ~peer_channel() = default;

  /// Called once and first, before NCCL is asked to connect.
  virtual void attach(std::weak_ptr<channel_member> member) = 0;

  /// Records one call or one group, for comparing with the other ranks. One thread at a time calls
  /// it. `stride` is the distance between the calls in bytes.
  virtual void note(const noted_call* first, std::size_t count, std::size_t stride) = 0;

  /// Comes before the `note` of a bucket's call, so that a verdict can name a tensor.
  virtual void note_tensors(const tensor_list& /*tensors*/) {}

  /// For call_check::strict: returns once the other ranks have noted the same calls, or the
  /// member has failed. A group notes its calls on every communicator before it confirms any.
  /// A `launch` in a team is only compared with those so far: one thread may have to make them all.
  virtual void confirm(bool launch) = 0;

  /// Returns once the other ranks have noted all the calls that this one has, or the member has
  /// failed. Returns false if the ranks do not compare their calls.
  [[nodiscard]] virtual bool verify() = 0;

  /// The program is about to get the native handle.
  virtual void note_native() = 0;

  /// The program may launch a graph of this communicator's calls by itself.
  virtual void note_unseen_launches() noexcept {}

  /// This rank saw a deadline pass, or NCCL report an error that another rank may have caused.
  /// Returns the verdict that all ranks will get, or `seen` if there is none. Takes at most 300 ms,
  /// or 900 ms if an analyzer is at work.
  /// By then the verdict has usually failed the member. `seen.detail` of a timeout is advice from
  /// this rank, with which the verdict should end.
  virtual fault explain(const fault& seen) = 0;

  /// "rank 0 (node7, pid 4711)", for the log of a long wait, or nothing. Takes at most a second.
  virtual std::string waiting_for() = 0;

  /// The communicator has failed, for whatever cause. This makes the other ranks fail too. In a
  /// team they have when it returns; in a job it returns once the message has left this process.
  virtual void announce(const fault& cause) = 0;

  /// Follows `announce` and the failure handler. Returns once every reachable rank has failed and
  /// called this too, or after `limit`. Only then may ncclCommAbort be called.
  virtual void await_abort_permission(milliseconds limit = peer_ack_limit) = 0;

  /// The communicator makes no more calls, and its work has finished or failed. This sends its
  /// final counts, and hands over any coordinating role. It waits until the others have reported
  /// the same calls, and if they differ, the communicator fails before this returns. It does not
  /// wait for other ranks to leave, and takes at most a second.
  virtual void leave() = 0;

  /// After `leave`: whether another rank on this host is alive and has neither left nor failed.
  /// NCCL's teardown waits for such ranks. False where it is not known.
  [[nodiscard]] virtual bool peers_busy() = 0;

  /// The channel of a communicator split or shrunk from this one, in which this rank is `rank` of
  /// `size`. Exactly its members pass this `tag`. It may outlive its parent. Does not wait.
  virtual std::shared_ptr<peer_channel> child(std::uint64_t tag, int rank, int size,
                                              std::optional<call_check> check,
                                              const child_role& role) = 0;

  /// The world rank of each rank. Empty if the ranks have not all reported within `limit`. With no
  /// time to wait, it is safe inside a call to a `channel_member`.
  virtual std::vector<int> members(milliseconds limit) = 0;

  /// The process that has this rank in the world.
  [[nodiscard]] virtual peer process_of(int world_rank) const = 0;

  /// For a rank that has nothing to do. Returns true once another rank has made a collective that
  /// this one has not, or the member has failed, and false once no other rank can make any.
  virtual bool await_next_collective() = 0;

  /// Sends the calls so far at once, so that ranks in `await_next_collective` need not wait.
  virtual void publish_calls() = 0;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
