#pragma once

/// \file
/// How a communicator hears of the other ranks: in memory for a team, over sockets for a job.

#include <ncclpp/core/fault.hpp>
#include <ncclpp/core/timeout.hpp>
#include <ncclpp/watch/call_record.hpp>
#include <ncclpp/watch/options.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// A call as the channel sees it. A collective that ncclpp builds from other calls (an uneven
/// form, or a fallback) comes as its own record followed by its parts, which carry its number and
/// call site. Parts are sends, receives, broadcasts or reduces, and those of count 0 are included.
struct noted_call : call_record {
  bool part = false;
  bool grouped = false;  ///< Issued together with other calls.
};

/// What a rank is doing.
struct rank_status {
  std::optional<call_record> last;     ///< Its newest call.
  std::optional<call_record> waiting;  ///< Its oldest unfinished call; a `wait` if there is none.
  milliseconds waited{};               ///< Since `waiting` was made or anything finished.
  milliseconds limit{};                ///< The deadline that applies to `waiting`.
  bool native_taken = false;           ///< It may be making calls that ncclpp cannot see.
  bool unsure = false;  ///< CUDA has not answered of late, so `waiting` may have finished.
};

/// The communicator, as its channel sees it. Any thread may call these; they make no CUDA or NCCL
/// call, never wait, and never call back into the channel on the caller's thread.
class channel_member {
 public:
  [[nodiscard]] virtual rank_status status() const = 0;

  /// Marks the communicator as failed: once this returns, no wait on it succeeds. The first cause
  /// is kept. The member fills in the cause's context.
  virtual void fail(fault cause) noexcept = 0;

  [[nodiscard]] virtual bool failed() const noexcept = 0;

 protected:
  ~channel_member() = default;
};

/// How long the other ranks get to acknowledge a failure before its kernels are released.
inline constexpr milliseconds warning_patience{200};

/// One rank's end of the channel of one communicator. No function throws, std::bad_alloc aside.
class peer_channel {
 public:
  virtual ~peer_channel() = default;

  /// Called once and first, before NCCL is asked to connect.
  virtual void attach(std::weak_ptr<channel_member> member) = 0;

  /// The call path: these calls are about to go to NCCL. One thread at a time; `stride` is the
  /// distance between them in bytes. Makes no system call, and allocates nothing in steady state.
  virtual void note(const noted_call* first, std::size_t count, std::size_t stride) = 0;

  /// For call_check::strict: returns once the other ranks have noted the same calls, or the
  /// member has failed. A group notes its calls on every communicator before it confirms any.
  virtual void confirm() = 0;

  /// The program is about to get the native handle.
  virtual void note_native() = 0;

  /// This rank saw a deadline pass, or NCCL report an error that another rank may have caused.
  /// Returns the verdict that all ranks will get, or `seen` if there is none. Takes at most 300 ms.
  /// `seen.detail` of a timeout is advice from this rank, with which the verdict should end.
  virtual fault explain(const fault& seen) = 0;

  /// "rank 0 (node7, pid 4711)", for the log of a long wait, or nothing. Takes at most a second.
  virtual std::string waiting_for() = 0;

  /// The member has failed, for whatever cause. Makes the other ranks fail too, unless they have:
  /// in a team before it returns, in a job it returns once the news has left this process.
  virtual void announce(const fault& cause) = 0;

  /// Follows `announce` and the failure handler. Returns once every reachable rank has failed and
  /// come this far, or after `warning_patience`. Only then are the abort flags raised.
  virtual void await_release() = 0;

  /// The member makes no more calls, and its work has finished or failed. Hands over its final
  /// counts and any coordinating role. A mismatch that can be known by now fails the member before
  /// this returns. Does not wait for other ranks to leave, and takes at most a second.
  virtual void leave() = 0;

  /// After `leave`: whether another rank on this host is alive and has neither left nor failed,
  /// so that NCCL has a reason to keep this rank's teardown waiting. False where it is not known.
  [[nodiscard]] virtual bool peers_busy() = 0;

  /// The channel of a communicator split or shrunk from this one, in which this rank is `rank` of
  /// `size`. Exactly its members pass this `tag`. It may outlive its parent. Does not wait.
  virtual std::shared_ptr<peer_channel> child(std::uint64_t tag, int rank, int size,
                                              std::optional<call_check> check) = 0;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
