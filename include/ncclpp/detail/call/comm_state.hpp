#pragma once

/// \file
/// The state behind every communicator, and the two tables of functions through which it is used.
///
/// Whoever makes a communicator fills in the tables: call/borrowed.hpp for a borrowed handle, and
/// runtime/operations.hpp for an owned one. So a file that only uses communicators never includes
/// the runtime. Virtual functions would make g++ compile the runtime in every file that sees it.

#include <ncclpp/collectives/peer.hpp>
#include <ncclpp/detail/base/gate.hpp>
#include <ncclpp/detail/call/memory_region.hpp>
#include <ncclpp/detail/call/pending_call.hpp>
#include <ncclpp/options.hpp>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

NCCLPP_BEGIN_NAMESPACE

class call_history;

namespace detail {

class nccl_group;
class join_listener;

/// All that the public communicator classes hold.
using shared_state = std::shared_ptr<comm_state>;

/// What owned and borrowed communicators do differently. The functions are named after these
/// members: `submit` is submit_owned (runtime/submit.hpp) or submit_borrowed, and so on.
struct call_ops {
  /// Hands calls to NCCL, and then ends `group` unless that is null.
  void (*submit)(comm_state&, call_range, nccl_group* group);
  /// The same for several communicators. An owner's function also takes borrowed ones.
  void (*submit_several)(batch_range, nccl_group& group);
  void (*run_setup)(comm_state&, const setup_call&);
  /// Waits for `stream` or, if that is null, for all that an owner has enqueued.
  void (*wait)(comm_state&, const stream_info* stream, std::optional<milliseconds> limit,
               const error_context&);
  /// Calls `use` with comm_state::scratch_size bytes, which outlast what that puts on the stream.
  void (*use_scratch)(comm_state&, const stream_info&, function_ref<void(char*)> use,
                      const error_context&);
  // These are the same for both. They are here so that a file of calls does not compile them.
  launch_function launch_with_helpers;
  void (*require_captured)(const comm_state&, const error_context&);
  const group_order_ops* group_order;
};

/// The markers behind one call or group, from `first` to `last`: see runtime/marker_table.hpp.
struct marker_range {
  std::uint64_t first = 1;
  std::uint64_t last = 0;
};

/// For owner_ops::keep: until the communicator has no unfinished call at all.
inline constexpr marker_range until_idle{0, 0};

/// What only an owned communicator can do. Most are the bodies of public members of that name.
struct owner_ops {
  void (*throw_if_unusable)(const comm_state&, const error_context&);
  /// Fails it with an error that NCCL returned, or with the verdict of all ranks on that error.
  void (*diagnose_and_fail)(comm_state&, const fault&);
  void (*check)(comm_state&, const error_context&);
  void (*verify)(comm_state&, const error_context&);
  /// The calls that it has just submitted are inside the program's own group: see raw_group.hpp.
  void (*defer)(comm_state&, call_range);
  void (*take_native)(comm_state&, const error_context&);
  void (*abort)(comm_state&, std::string_view reason, call_site);
  call_history (*history)(comm_state&);
  /// Fills in what the other ranks have said of themselves.
  void (*find_peers)(comm_state&, std::vector<peer>&);
  int (*first_rank_on_host)(const shared_state&, const error_context&);
  std::vector<straggler> (*stragglers)(const shared_state&, const error_context&);
  /// Null `settings` stand for the parent's.
  shared_state (*make_child)(comm_state&, const child_call&, const options* settings);
  /// Runs the call once the communicator's work has finished, or leaves it to the teardown.
  void (*deregister)(comm_state&, const setup_call&, bool unwinding);
  void (*close)(comm_state&, call_site);
  void (*release)(comm_state&, call_site);
  void (*destroy)(comm_state&, bool unwinding) noexcept;
  /// Records a call that is only compared with those of the other ranks. It does not wait for them.
  void (*note)(comm_state&, pending_call&);
  /// Does the bookkeeping of all calls so far.
  void (*flush)(comm_state&) noexcept;
  marker_range (*last_work)(comm_state&, const error_context&);
  /// Returns whether the call has finished within the limit.
  bool (*await_work)(comm_state&, marker_range, milliseconds limit, const error_context&);
  void (*order_behind_work)(comm_state&, marker_range, const stream_info&, const error_context&);
  void (*keep)(comm_state&, marker_range, std::shared_ptr<void>);
  /// Calls `ask` while no other thread uses NCCL's handle, which may be suspended.
  void (*query)(comm_state&, function_ref<void()> ask, const error_context&);
};

/// A buffer or window that is registered with NCCL.
struct registered_memory {
  void* handle = nullptr;
  bool window = false;
  bool symmetric = false;
  byte_range range = {};
};

/// Whether a communicator can make one-sided calls: see signals.hpp.
enum class signal_support : std::uint8_t { no_window_yet, ready, unavailable };

/// Whether the thread that made a communicator has it in an open group: see comm_hold.hpp.
enum class hold_flag : std::uint8_t {
  none,
  held,
  last,  ///< It is held, and the program has no share of it left.
};

/// What the world of a job hands on to the one that `recover` or `grow` makes of it.
struct invitations {
  /// The body of `invite`. Null in any other communicator, which therefore cannot grow.
  std::string (*issue)(comm_state&, const error_context&) = nullptr;
  std::shared_ptr<join_listener> listener = {};  ///< Null until the first `invite`.
};

/// NCCL's communicator, and the few resources that calls on it need. The runtime's owned_comm
/// derives from it. Unless a function says otherwise, the communicator's GPU must be current, and
/// one thread at a time may call it.
struct alignas(64) comm_state {
  comm_state(const api_table& table, const call_ops& functions) noexcept
      : api(table), ops(functions) {}
  comm_state(const comm_state&) = delete;
  comm_state& operator=(const comm_state&) = delete;
  ~comm_state() { free_helpers(); }

  // The bits of `flags`. Only the last is ever cleared, and a borrowed handle has none.
  static constexpr unsigned closed_flag = 1;     ///< Its teardown has begun.
  static constexpr unsigned failing_flag = 2;    ///< A failure is being recorded.
  static constexpr unsigned failed_flag = 4;     ///< It has been recorded, and can be thrown.
  static constexpr unsigned suspended_flag = 8;  ///< It changes only under the call lock.

  // Every call reads these, so they are kept together.
  const api_table& api;
  ncclComm_t handle = nullptr;
  int rank = -1;
  int size = 0;
  int device = -1;
  std::atomic<unsigned> flags{0};
  stream_info stream{nullptr};  ///< For calls that name none. A borrowed handle has none.
  driver_fast_path driver;
  /// NCCL does not report the mode. An owner learns it at init, others at the first ncclInProgress.
  std::atomic<bool> nonblocking{false};
  bool proxy_in_use = false;  ///< See enter_proxy_stream().
  std::atomic<hold_flag> hold{hold_flag::none};
  int version = 0;  ///< Of NCCL.
  /// The thread that made it, or null for a borrowed handle. Only for comparing.
  const thread_state* home_thread = nullptr;
  const call_ops ops;

  const owner_ops* owner = nullptr;  ///< Null for a borrowed handle.
  shared_state last_share;           ///< Keeps itself alive for a group: see comm_hold::hand_over.
  std::atomic<milliseconds> timeout{no_timeout};
  std::atomic<milliseconds> connect_timeout{no_timeout};
  std::vector<int> previous_ranks;
  std::string name = "world";
  int world_rank = -1;
  std::mutex peers_mutex;
  std::vector<peer> peers;  ///< Empty until it is asked for, and fixed from then on.

  std::mutex invited_mutex;
  invitations invited;
  milliseconds init_time{};  ///< How long this rank took to connect.
  /// It is a grown world that the old ranks may still give up, and so runs no failure handler.
  std::atomic<bool> provisional{false};
  /// Set while a joiner's mesh is being made. Returns once the old ranks have admitted the joiner.
  std::function<void(const error_context&)> await_admission;
  /// Set on rank 0. A failed ncclCommGrow may leave messages in the handle, which the next would
  /// take.
  bool nccl_grow_tried = false;

  std::mutex registered_mutex;
  lean_vector<registered_memory> registered;
  region_list regions;
  std::atomic<signal_support> signals{signal_support::no_window_yet};
  std::atomic<bool> signals_set_up{false};
  bool eager_signals = false;  ///< Its configuration has rmaEagerInit.
  /// What the program's kernels poll while they wait, and an abort sets. It is pinned host memory,
  /// and null until the first device_communicator.
  std::atomic<std::uint32_t*> kernel_abort_flag{nullptr};
  /// The program has a view of a window or device_communicator, for kernels that it launches
  /// itself.
  std::atomic<bool> unseen_kernels{false};
  /// Some of its calls launch kernels that are not NCCL's, and which NCCL therefore does not keep
  /// in order across streams: see runtime/call_order.hpp.
  std::atomic<bool> orders_streams{false};
  bool zero_cta_policy = false;  ///< Its configuration has NCCL_CTA_POLICY_ZERO.

  // The regions of the scratch memory.
  static constexpr std::size_t barrier_offset = 0;
  static constexpr std::size_t fence_offset = 32;
  static constexpr std::size_t value_offset = 128;
  static constexpr std::size_t value_size = 128;
  static constexpr std::size_t scratch_size = value_offset + value_size;
  std::mutex value_mutex;   ///< Guards the value region and the staging memory.
  gate scratch_gate;        ///< Held while the host copies to or from either kind of memory.
  void* staging = nullptr;  ///< See host_calls.hpp.
  std::size_t staging_size = 0;

  [[nodiscard]] bool closed() const noexcept { return (flags & closed_flag) != 0; }
  [[nodiscard]] bool has_failed() const noexcept { return (flags & failed_flag) != 0; }
  [[nodiscard]] bool suspended() const noexcept { return (flags & suspended_flag) != 0; }
  [[nodiscard]] bool usable() const noexcept {
    return NCCLPP_LIKELY(flags == 0) && NCCLPP_LIKELY(!in_forked_child());
  }

  [[nodiscard]] error_context context(const char* operation, call_site where) const noexcept {
    return {operation, where, rank, device};
  }

  /// Throws if an owned communicator has failed, is closed or suspended, or belongs to the parent
  /// of a fork.
  NCCLPP_COLD void throw_if_unusable(const error_context& context) const {
    if (owner != nullptr) owner->throw_if_unusable(*this, context);
  }

  /// Whether the program's kernels may be using NCCL's memory.
  [[nodiscard]] bool has_kernels() const noexcept {
    return unseen_kernels || kernel_abort_flag != nullptr;
  }

  /// Either this throws, or an abort finds the flag set and leaves NCCL's memory mapped.
  void expect_unseen_kernels(const error_context& context) {
    if (!unseen_kernels) unseen_kernels = true;
    if (!usable()) throw_if_unusable(context);
  }

  [[nodiscard]] invitations current_invitations() {
    const std::lock_guard lock{invited_mutex};
    return invited;
  }

  /// Once it is closed, ends its invitations, unless they have been handed on.
  void withdraw_invitations() noexcept {
    if (!closed() || in_forked_child()) return;
    const std::lock_guard lock{invited_mutex};
    invited.listener.reset();
  }

  /// NCCL's asynchronous error state. Any thread may ask a blocking communicator.
  [[nodiscard]] ncclResult_t async_state() const noexcept {
    ncclResult_t found = ncclSuccess;
    const ncclResult_t asked = api.ncclCommGetAsyncError(handle, &found);
    return asked != ncclSuccess ? asked : found;
  }

  /// Polls until a non-blocking communicator has finished its last call, and returns the result.
  /// That is still ncclInProgress if `limit` passes or `give_up()` becomes true first.
  [[nodiscard]] ncclResult_t await_nccl(
      milliseconds limit, function_ref<bool()> give_up = [] { return false; }) {
    ncclResult_t result = ncclSuccess;
    const auto done = [&] {
      result = async_state();
      if (result == ncclInProgress) nonblocking = true;
      return result != ncclInProgress || give_up();
    };
    poll_until(done, limit);
    return result;
  }

  /// Takes on a handle that somebody else made, once NCCL has finished making it.
  void attach(ncclComm_t made, milliseconds limit, const error_context& context) {
    if (made == nullptr) refuse(context, "the handle is null");
    version = open_nccl(api, context);
    handle = made;
    nonblocking = nccl_switch("NCCL_COMM_BLOCKING") == false;
    const ncclResult_t state = await_nccl(limit);
    if (state == ncclInProgress) {
      refuse<timeout_error>(context, "NCCL is still busy with the handle after ", limit);
    }
    check(api, state, "the communicator", context);
    NCCLPP_CALL(api, context, ncclCommUserRank, handle, &rank);
    world_rank = rank;
    NCCLPP_CALL(api, context, ncclCommCount, handle, &size);
    NCCLPP_CALL(api, context, ncclCommCuDevice, handle, &device);
  }

  /// The scratch memory of an owner, which allocates it at init, so any thread may
  /// ask for it. After free_helpers() the address dangles, but every call is refused by then.
  [[nodiscard]] char* scratch(std::size_t offset, const error_context& context) {
    if (scratch_ == nullptr) {
      const device_scope scope{api, device, context};
      const relaxed_capture relaxed{api};
      void* memory = nullptr;
      NCCLPP_CALL(api, context, cudaMalloc, &memory, scratch_size);
      watch_for_fork();
      scratch_ = static_cast<char*>(memory);
    }
    return scratch_ + offset;
  }

  /// A non-blocking communicator launches from a thread of NCCL's, where cudaStreamPerThread names
  /// another stream. So such a call goes to the proxy stream that this returns, which has been made
  /// to wait for the caller's.
  [[nodiscard]] cudaStream_t enter_proxy_stream(const error_context& context) {
    if (!proxy_stream_) proxy_stream_ = make_stream(api, device, 0, context);
    proxy_in_use = true;
    chain_streams(api, cudaStreamPerThread, proxy_stream_->handle, context);
    return proxy_stream_->handle;
  }

  /// After the launch, makes the caller's per-thread stream wait for the proxy stream.
  void leave_proxy_stream(const error_context& context) {
    proxy_in_use = false;
    chain_streams(api, proxy_stream_->handle, cudaStreamPerThread, context);
  }

  [[nodiscard]] ncclResult_t deregister(registered_memory memory) const noexcept {
    return memory.window ? api.ncclCommWindowDeregister(handle, memory.handle)
                         : api.ncclCommDeregister(handle, memory.handle);
  }

  /// May wait for the whole GPU. Any GPU may be current.
  void free_helpers() noexcept {
    proxy_stream_.reset();
    if (std::uint32_t* const flag = kernel_abort_flag.exchange(nullptr)) {
      release_on(api, device, [&] { return api.cudaFreeHost(flag); });
    }
    if (std::exchange(memory_freed_, true)) return;
    // Freeing the first waits for the work that may still use the second.
    for (void* const memory : {static_cast<void*>(scratch_), staging}) {
      if (memory != nullptr) release_on(api, device, [&] { return api.cudaFree(memory); });
    }
  }

  /// Makes free_helpers() leave CUDA alone, after a reset of the GPU.
  void forget_helpers() noexcept {
    if (proxy_stream_) proxy_stream_->released = true;
    memory_freed_ = true;
    kernel_abort_flag = nullptr;
  }

 private:
  char* scratch_ = nullptr;
  bool memory_freed_ = false;
  std::shared_ptr<owned_stream> proxy_stream_;
};

/// Each reference that borrows a handle has a state of its own.
inline bool is_same_communicator(const comm_state& a, const comm_state& b) noexcept {
  return &a == &b || (a.owner == nullptr && b.owner == nullptr && a.handle == b.handle);
}

inline comm_state& checked(const shared_state& state, const char* operation, call_site where) {
  if (!state) refuse({operation, where}, "the communicator is empty: moved from or released");
  return *state;
}

/// The same, for what a borrowed handle cannot do.
inline comm_state& owned(const shared_state& state, const char* operation, call_site where) {
  comm_state& comm = checked(state, operation, where);
  const error_context context = comm.context(operation, where);
  if (comm.owner == nullptr) {
    refuse(context, "this needs an owning communicator, and the handle is borrowed");
  }
  if (in_forked_child()) comm.throw_if_unusable(context);
  return comm;
}

/// The same, for what only the world of a job can do.
inline comm_state& job_world(const shared_state& state, const char* operation, call_site where) {
  comm_state& comm = owned(state, operation, where);
  if (comm.invited.issue == nullptr) {
    refuse(comm.context(operation, where),
           "only a communicator from connect() or join(), or what recover() or grow() has made of "
           "one, can take in new ranks");
  }
  return comm;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
