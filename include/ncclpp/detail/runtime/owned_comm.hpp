#pragma once

#include <ncclpp/detail/call/launch.hpp>
#include <ncclpp/detail/cuda/graph_state.hpp>
#include <ncclpp/detail/runtime/call_clock.hpp>
#include <ncclpp/detail/runtime/deadline.hpp>
#include <ncclpp/detail/runtime/event_pool.hpp>
#include <ncclpp/detail/runtime/exit_gate.hpp>
#include <ncclpp/detail/runtime/flag_sharing.hpp>
#include <ncclpp/detail/runtime/kept_objects.hpp>
#include <ncclpp/detail/runtime/reserve_allocator.hpp>
#include <ncclpp/detail/runtime/standby_thread.hpp>

#include <atomic>
#include <forward_list>
#include <functional>
#include <memory>
#include <mutex>
#include <new>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The one run of options::on_failure that the ranks of a communicator in this process share.
struct handler_run {
  /// False while a constructor or an unwinding will report the failure instead.
  std::atomic<bool> enabled{false};
  std::atomic<bool> started{false};
  latch finished;
  standby_thread thread;

  /// The same for the child communicator that `tag` names.
  std::shared_ptr<handler_run> child(std::uint64_t tag) {
    const std::lock_guard lock{mutex_};
    children_.remove_if([](const named& each) { return each.run.expired(); });
    for (const named& each : children_) {
      std::shared_ptr<handler_run> found = each.tag == tag ? each.run.lock() : nullptr;
      if (found) return found;
    }
    auto made = std::make_shared<handler_run>();
    children_.push_front({tag, made});
    return made;
  }

 private:
  struct named {
    std::uint64_t tag;
    std::weak_ptr<handler_run> run;
  };

  std::mutex mutex_;
  std::forward_list<named> children_;
};

NCCLPP_SHARED inline std::atomic<std::uint64_t> last_abort_flags{0};

/// What ties a communicator to others in this process.
struct comm_family {
  std::uint64_t id = 0;  ///< Equal for the ranks of one communicator, unless they were adopted.
  /// Equal for communicators that share NCCL's abort flags, so that aborting one aborts all.
  std::uint64_t abort_flags = ++last_abort_flags;
  /// Equal for those too, and for a parent and child of which it is not known.
  std::shared_ptr<flag_relatives> relatives = std::make_shared<flag_relatives>();
  std::shared_ptr<handler_run> handler = std::make_shared<handler_run>();
  lean_vector<std::uint64_t> ancestors = {};  ///< The ids of those that it was split from.
  bool mesh_axis = false;                     ///< It and its parent fail as one.

  /// Equal for the communicators of one mesh.
  [[nodiscard]] std::uint64_t mesh() const noexcept { return mesh_axis ? ancestors.back() : id; }

  /// Whether it, or what it was split from, was adopted. Only such a world has an even id.
  [[nodiscard]] bool adopted() const noexcept {
    return (ancestors.empty() ? id : ancestors.front()) % 2 == 0;
  }
};

/// Notified when a communicator fails or its teardown ends.
NCCLPP_SHARED inline wakeup_event& watchdog_wakeup() {
  // Never destroyed, because the watchdog may outlive the statics.
  static auto* const event = new wakeup_event;
  return *event;
}

/// Held from before a call until its markers are recorded. The watchdog never waits for it.
using call_lock = std::unique_lock<spin_lock>;

/// The state of an owned communicator, which its callers, the watchdog, the channel and its
/// teardown share. A shared pointer to it keeps this bookkeeping valid, but does not keep NCCL's
/// handle open: abort.hpp and teardown.hpp free that.
// NOLINTNEXTLINE(cppcoreguidelines-virtual-class-destructor): nothing derives from it
class owned_comm final : public channel_member,
                         public comm_state,
                         public std::enable_shared_from_this<owned_comm> {
 public:
  NCCLPP_COLD owned_comm(const api_table& table, const call_ops& call_functions,
                         const owner_ops& owner_functions, const options& chosen)
      : comm_state(table, call_functions),
        strict(chosen.check_calls == call_check::strict),
        traced(chosen.tracer.begin != nullptr || chosen.tracer.end != nullptr),
        timed(chosen.time_calls),
        has_extra_steps(strict || traced || timed),
        events(api, calls, timed),
        calls(*this, chosen.history_size),
        settings(chosen) {
    owner = &owner_functions;
    timeout = chosen.timeout;
    connect_timeout = chosen.connect_timeout;
  }

  // Every call uses these, so they are kept together.
  spin_lock call_mutex;
  const bool strict;
  const bool traced;
  const bool timed;
  const bool has_extra_steps;  ///< Any of those three.
  call_clock time;
  event_pool events;
  mutable call_tracker calls;

  const stream_calls cudart_calls{api.cudaStreamIsCapturing, api.cudaEventRecord};
  comm_family family;                          ///< Fixed once it is in the registry.
  std::shared_ptr<world_member> member;        ///< Fixed once it is in the registry.
  std::atomic<std::int64_t> waited_before{0};  ///< world_member::waited at the last `stragglers`.
  const options settings;                      ///< As the program gave them.
  /// options::stop, until the program may destroy the flag. Cleared under the registry's mutex.
  std::atomic<const stop_flag*> stop{settings.stop};
  flag_sharing sharing;
  deadlines limits{*this};
  std::shared_ptr<peer_channel> channel;  ///< Null if it cannot reach the other ranks.

  kept_objects kept;

  /// Held by whoever uses NCCL's handle without the call lock.
  gate handle_gate;

  std::atomic<bool> connected{false};            ///< Its init has succeeded.
  std::atomic<bool> left_channel{false};         ///< peer_channel::leave has returned.
  std::atomic<bool> abandoned{false};            ///< The owner gave up waiting for the teardown.
  std::atomic<bool> native_taken{false};         ///< The program may make raw calls on it.
  std::atomic<bool> captured_by_program{false};  ///< It is in a graph that `capture` did not make.
  std::atomic<bool> captured{false};             ///< It is in any graph.
  std::atomic<bool> survived_abort{false};       ///< A call has gone on running after the abort.
  std::atomic<bool> finalizing{false};           ///< Its teardown is inside ncclCommFinalize.
  /// Another rank on this host has gone without ncclCommFinalize, which may wait for it for ever.
  std::atomic<bool> neighbour_gone{false};
  std::atomic<bool> may_have_raw_work{false};  ///< It was closed without the fence that it needed.
  std::atomic<bool> abort_held{false};         ///< Its abort waits for work that it could spoil.
  std::atomic<bool> abort_meets_call{false};   ///< Its freeing waits for a call that goes on.
  std::atomic<bool> nccl_returned{false};      ///< After options::stop: no call is in NCCL.
  // After a failure, the abort sets one of these and the probe clears it.
  std::atomic<bool> awaits_reset_check{false};  ///< Until look_for_reset has run.
  std::atomic<bool> awaits_own_work{false};     ///< Until its markers are reached.
  /// The upstream_bit of each communicator whose abort waits for this one's peers_notified.
  std::atomic<std::uint64_t> upstream{0};
  /// When the last probe to finish began.
  std::atomic<clock::time_point> probed_at{clock::time_point{}};

  // The stages of its life, in order.
  latch handle_known;    ///< NCCL has written `handle`.
  latch peers_notified;  ///< After a failure: every rank that can be reached knows of it.
  latch flags_raised;  ///< After a failure: its kernels and calls are being ended, if any is left.
  latch closing;       ///< Its teardown has begun.
  latch drained;       ///< Its work has finished or failed.
  latch handle_gone;   ///< NCCL's handle has been freed or released.
  latch finished;      ///< Its teardown has ended.

  // The watchdog keeps both for as long as it watches the communicator.
  standby_thread abort_thread;  ///< Asks for the verdict on a timeout, and aborts.
  standby_thread teardown_thread;
  fault timed_out;  ///< What the watchdog hands to abort_thread.

  /// What begin_teardown hands to teardown_thread.
  struct {
    call_site where;
    bool keep_handle = false;
  } teardown;

  /// Opens once the abort is releasing its kernels. In one phase, that returns only when they end.
  [[nodiscard]] const latch& releasing() const noexcept {
    return version >= since::grouped_abort ? flags_raised : peers_notified;
  }

  /// Only the watchdog's thread uses this.
  struct {
    std::optional<clock::time_point> overdue_since;
    clock::time_point slow_call;  ///< The time of the call that was last logged as slow.
    std::optional<countdown> finalize_limit;
    std::shared_ptr<owned_comm> next_ended;  ///< Links those that have just left the registry.
    bool ending_finalize = false;
    bool diagnosing = false;
    bool aborting = false;
  } watched;

  // These are guarded by the call lock, and released by the teardown.
  std::shared_ptr<owned_stream> own_stream;       ///< What comm_state::stream refers to.
  std::shared_ptr<owned_stream> fence_stream;     ///< See wait.hpp.
  std::shared_ptr<owned_stream> follower_stream;  ///< See graph_launch.hpp.
  lean_vector<pending_call> wait_calls;           ///< Kept, so that a wait allocates nothing.
  lean_vector<std::shared_ptr<owned_stream>> wait_streams;
  std::forward_list<std::uint64_t> shrinks;  ///< The child_call::key of each shrink so far.

  /// One of the streams above, which is created at its first use.
  stream_info helper_stream(std::shared_ptr<owned_stream>& which, const error_context& context) {
    if (!which) which = make_stream(api, device, 0, context);
    return info_of(*which);
  }

  /// Gives it its place in a world, once `family` is set.
  NCCLPP_COLD void set_member(std::shared_ptr<world_member> of_world) {
    member = failure_->member = std::move(of_world);
    calls.member = member.get();
    world_rank = member->rank;
    waited_before = member->waited.load();
    failure_->lineage = family.ancestors;
    failure_->lineage.push_back(family.id);
  }

  /// Notes what NCCL has made its handle with. See flag_sharing::note.
  NCCLPP_COLD void note_config(const ncclConfig_t& config, bool adopted = false) noexcept {
    sharing.note(config, adopted, settings.shrink_share);
    flag_relatives& all = *family.relatives;
    if (sharing.with_child(call_kind::split) || sharing.with_child(call_kind::shrink)) {
      all.may_share = true;
    }
    if (sharing.unknown()) all.unknown = true;
    if (adopted) all.exposed = true;
#if NCCL_VERSION_CODE >= 22800
    zero_cta_policy = config.CTAPolicy > 0 && (config.CTAPolicy & NCCL_CTA_POLICY_ZERO) != 0;
#endif
#if NCCL_VERSION_CODE >= 23100
    eager_signals = config.rmaEagerInit == 1;
#endif
#if NCCL_VERSION_CODE >= 23200
    if (config.rmaEagerInit == 1) signals = signal_support::ready;
#endif
    if (!nccl_switch("NCCL_NUM_RMA_CTX").value_or(settings.num_rma_ctx != 0)) {
      signals = signal_support::unavailable;
    }
  }

  /// Whether an abort of `other` is taken to raise its flags too.
  ///
  /// An adopted handle may be a raw child of any handle on its GPU that the program can reach, or
  /// the parent of an adopted one. That counts if either has asked for sharing.
  [[nodiscard]] NCCLPP_COLD bool shares_abort_flags(const owned_comm& other) const noexcept {
    if (family.abort_flags == other.family.abort_flags) return true;
    const bool may_be_related = sharing.adopted() ? other.sharing.adopted() || other.native_taken
                                                  : other.sharing.adopted() && native_taken;
    return may_be_related && device == other.device &&
           (sharing.asked_for() || other.sharing.asked_for());
  }

  /// Whether that cannot be told. It takes an adopted handle whose options do not say.
  [[nodiscard]] NCCLPP_COLD bool may_share_abort_flags(const owned_comm& other) const noexcept {
    if (shares_abort_flags(other)) return false;
    if (family.relatives == other.family.relatives) return true;
    return device == other.device && family.relatives->unknown && other.family.relatives->unknown;
  }

  /// Whether its ncclCommFinalize can wait for ever, and an abort would reach no raw handle.
  [[nodiscard]] bool may_abort_finalize() const noexcept {
    const bool reaches_program = family.relatives->exposed && family.relatives->may_share;
    return version >= since::finalize_barrier && !reaches_program && !captured_by_program &&
           !may_have_raw_work;
  }

  [[nodiscard]] bool is_world() const noexcept { return family.ancestors.empty(); }

  /// `In "tp": ` for the start of a message, or nothing in a world.
  [[nodiscard]] NCCLPP_COLD std::string prefix() const {
    return is_world() ? std::string{} : text("In \"", printable(name, 128), "\": ");
  }

  /// Whether `other` is another rank of the same communicator. Of adopted ones, that is a guess.
  [[nodiscard]] bool may_be_sibling_of(const owned_comm& other) const noexcept {
    if (size != other.size || rank == other.rank) return false;
    return family.id == other.family.id || (family.adopted() && other.family.adopted());
  }

  /// Its settings, with the deadlines as they are now.
  [[nodiscard]] options current_settings() const {
    options now = settings;
    now.timeout = timeout;
    now.connect_timeout = connect_timeout;
    return now;
  }

  // Who may use NCCL's handle

  /// Takes the call lock. The result is empty if the communicator has any of its `flags` set, apart
  /// from the `ignored`.
  [[nodiscard]] call_lock try_lock(unsigned ignored = 0) noexcept {
    if (NCCLPP_UNLIKELY(in_forked_child())) return {};
    if (NCCLPP_LIKELY((flags & ~ignored) == 0) &&
        (NCCLPP_LIKELY(call_mutex.lock_if_free()) || await_call_mutex(ignored))) {
      call_lock lock{call_mutex, std::adopt_lock};
      if (NCCLPP_LIKELY((flags & ~ignored) == 0)) return lock;
    }
    await_failure_recorded();
    return {};
  }

  /// Locks call_mutex if it is free, the thread has the communicator's GPU current, and no option
  /// adds a step to a call. The caller must look at `flags` afterwards.
  [[nodiscard]] bool try_lock_for_plain_calls() noexcept {
    return NCCLPP_LIKELY(!has_extra_steps) && NCCLPP_LIKELY(!in_forked_child()) &&
           NCCLPP_LIKELY(driver.applies()) && NCCLPP_LIKELY(call_mutex.lock_if_free());
  }

  /// For try_lock: locks call_mutex, unless one of the `flags` is set first. Its holder may be in a
  /// call that no abort ends, such as ncclCommSuspend on a busy GPU.
  NCCLPP_COLD bool await_call_mutex(unsigned ignored) noexcept {
    bool locked = false;
    poll_until([&] {
      locked = call_mutex.try_lock();
      return locked || (flags & ~ignored) != 0;
    });
    return locked;
  }

  /// Takes the call lock, or throws why it cannot.
  [[nodiscard]] [[gnu::noinline]] call_lock lock(const char* operation, call_site where,
                                                 unsigned ignored = 0) {
    // This repeats only if another thread has just resumed it.
    for (;;) {
      if (call_lock held = try_lock(ignored)) return held;
      require_usable(context(operation, where), ignored);
    }
  }

  /// The body of throw_if_unusable. `ignored` may be suspended_flag.
  NCCLPP_COLD void require_usable(const error_context& context, unsigned ignored = 0) const {
    if (in_forked_child()) refuse(context, "a communicator cannot be used in a forked child");
    if (closed()) {
      yield_to_exit();
      refuse(context, "the communicator has been closed");
    }
    throw_if_failed();
    if ((flags & suspended_flag & ~ignored) == 0) return;
    refuse(context, "the communicator is suspended: call resume() first");
  }

  /// Once handle_gate is closed, the handle may be freed as soon as this is true.
  [[nodiscard]] bool callers_gone() const noexcept {
    return handle_gate.empty() && !call_mutex.is_held();
  }

  /// Abort, destroy and release each ask this, and only the first gets the handle.
  [[nodiscard]] bool claim_handle() noexcept { return !claimed_.exchange(true); }
  [[nodiscard]] bool owns(ncclComm_t other) const noexcept {
    return handle_known.is_open() && !claimed_ && handle == other;
  }

  // Failure

  [[nodiscard]] bool failed() const noexcept override { return has_failed(); }

  /// Whether failed() is true, or another thread is about to make it so.
  [[nodiscard]] bool failing() const noexcept { return NCCLPP_UNLIKELY(flags & failing_flag); }

  NCCLPP_COLD void await_failure_recorded() const noexcept {
    poll_until([this] { return failed() || !failing(); });
  }

  /// Its cause is valid only once failed() is true.
  [[nodiscard]] failure& failure_state() const noexcept { return *failure_; }

  void throw_if_failed() const {
    if (failed()) failure_state().raise();
  }

  void fail(fault why) noexcept override { fail(std::move(why), /*cancelled=*/false); }

  /// Records the first failure, taints its streams and outputs, and wakes the watchdog, which then
  /// starts the abort. With `inherited`, the cause is another communicator's. For `guessed`, see
  /// `failure`.
  NCCLPP_COLD void fail(fault why, bool cancelled, bool inherited = false,
                        bool guessed = false) noexcept {
    const std::lock_guard lock{failure_mutex_};
    if (failed() || handle_gone.is_open()) return;
    const bool local = is_local(why.kind);
    const int origin = why.context.device;
    // A failure inherited from another communicator must not blame this one's ranks. An error on
    // another GPU, or one that may be, must not blame this rank.
    failure_->indirect = local ? why.from_group || (origin >= 0 && origin != device) : inherited;
    if (why.context.rank != rank || origin != device) why.context = current_context();
    // Whoever inherits it from here must still see which GPU it came from.
    if (failure_->indirect && local) why.context.device = origin;
    // After a mismatch, calls that seemed to finish may be wrong. Calls that ncclpp cannot see may
    // be on any of the streams.
    const bool everything =
        why.kind == fault_kind::mismatch || native_taken || captured_by_program || unseen_kernels;
    failure_->cause = std::move(why);
    failure_->cancelled = cancelled;
    failure_->guessed = guessed;
    if_memory_allows([&] {
      if (inherited) adopt_numbering(failure_->cause);
      failure_->cause.world = member->world;
      if (calls.busy()) failure_->note_interruption();
    });
    // Even if it runs out of memory, this ends every wait.
    if (!if_memory_allows([&] { calls.mark_failed(failure_, everything); })) {
      taints().add_everything(failure_);
    }
    watchdog_wakeup().notify();
  }

  /// Turns the suspects of another communicator's failure into ranks of this one.
  NCCLPP_COLD void adopt_numbering(fault& cause) const {
    if (cause.world != member->world) cause.world_suspects.clear();
    cause.suspects.clear();
    if (channel && !is_local(cause.kind)) renumber(cause, channel->members({}));
  }

  /// Throws another communicator's failure from a call on this one.
  [[noreturn]] NCCLPP_COLD void raise(failure& other) const {
    fault cause = copy_of(other.cause);
    if (&other != failure_.get()) if_memory_allows([&] { adopt_numbering(cause); });
    other.raise_as(cause);
  }

  NCCLPP_COLD void inherit(const fault& why, bool cancelled = false,
                           bool guessed = false) noexcept {
    fail(copy_of(why), cancelled, /*inherited=*/true, guessed);
  }

  /// Fails with what this rank saw or, if other ranks may be the cause, with the verdict of all.
  /// A verdict has usually failed the communicator already as it arrived, in
  /// rank_reporter::receive.
  NCCLPP_COLD void diagnose_and_fail(const fault& seen) noexcept {
    if (failed()) return;
    const bool others_may_know = seen.kind == fault_kind::timeout ||
                                 seen.kind == fault_kind::transport ||
                                 (seen.kind == fault_kind::nccl && seen.code == ncclInternalError);
    if (channel && others_may_know) if_memory_allows([&] { fail(channel->explain(seen)); });
    if (!failed()) fail(copy_of(seen));
  }

  /// Whether the program has called cudaDeviceReset since the init. Every handle of CUDA's and
  /// NCCL's that the communicator has is then dead, and none may be used, even to free it.
  [[nodiscard]] NCCLPP_COLD bool look_for_reset() noexcept {
    if (!reset_seen_ && connected && driver.context_is_gone(device)) reset_seen_ = true;
    return reset_seen_;
  }

  /// The last answer of look_for_reset, for a thread that must not wait for the driver.
  [[nodiscard]] bool reset_seen() const noexcept { return reset_seen_; }

  /// Fails it if look_for_reset is true, and returns that.
  NCCLPP_COLD bool fail_if_reset() noexcept {
    if (!look_for_reset()) return false;
    fail(fault_or_bare(fault_kind::aborted, [this] {
      return fault{fault_kind::cuda,
                   text(prefix(), "GPU ", device, " was reset while the communicator of rank ",
                        rank, " was open. Close it before calling cudaDeviceReset"),
                   current_context(),
                   {},
                   cudaErrorContextIsDestroyed};
    }));
    return true;
  }

  /// Sees an NCCL call that returned `result` through to its end, and fails on an error.
  NCCLPP_COLD void complete(ncclResult_t result, const char* call, const error_context& context) {
    if (result == ncclInProgress) result = await_nccl(no_timeout, [this] { return failed(); });
    if (result == ncclSuccess || failed()) return;
    diagnose_and_fail(communicator_fault(*this, result, call, context));
  }

  /// Up to NCCL 2.26, a non-blocking call keeps its job in the caller's thread-local storage. So a
  /// thread that gave up on one calls this, without the call lock, before it goes on. After
  /// options::stop, it is enough that the job has ended.
  void wait_for_abort() const noexcept {
    if (!nonblocking || !failed() || current_thread.in_failure_handler) return;
    poll_until([this] { return flags_raised.is_open() || nccl_returned; },
               handler_limit + milliseconds{1000});
  }

  /// The call that a failure would interrupt now.
  [[nodiscard]] error_context current_context() const noexcept {
    const rank_status now = status();
    const std::optional<call_record>& call = now.waiting ? now.waiting : now.last;
    return call ? context(name_of(call->kind), call->where) : context("communicator", {});
  }

  void flush_calls() const noexcept override { calls.update(); }

  [[nodiscard]] NCCLPP_COLD rank_status status() const noexcept override {
    const call_tracker::snapshot seen = calls.look();
    rank_status now{seen.last, std::nullopt, milliseconds{}, timeout, native_taken};
    now.host_blocked = seen.on_host || taints().any_waiting(device);
    now.interruption = member->interruption(now.interruption_age);
    if (const std::optional<timed_call> stuck = limits.most_urgent(seen)) {
      now.waiting = stuck->call;
      now.waited = elapsed_since(stuck->since);
      now.limit = stuck->limit;
      now.unsure = elapsed_since(probed_at.load()) > milliseconds{500};
      now.progress = now.unsure ? call_progress::unknown : stuck->progress;
      now.stream = stuck->stream;
    }
    return now;
  }

  // Graphs

  /// A call is going into a graph: that of this thread's `capture`, or one of the program's own.
  NCCLPP_COLD void note_capture() {
    graph_state* const graph = graph_state::being_captured();
    captured = true;
    if (graph == nullptr) {
      if (!captured_by_program.exchange(true) && channel) channel->note_unseen_launches();
      return;
    }
    // A launch locks the communicators in this order, which must be that of their addresses.
    auto place = graph->comms.begin();
    while (place != graph->comms.end() && std::less<>{}(place->get(), this)) ++place;
    if (place != graph->comms.end() && place->get() == this) return;
    calls.add_graph(*graph);
    graph->comms.insert(place, shared_from_this());

    const std::lock_guard lock{graphs_mutex_};
    graphs_.remove_if([](const std::weak_ptr<graph_state>& other) { return other.expired(); });
    graphs_.push_front(graph->self);
  }

  /// NCCL cannot free a communicator while a graph that captured it exists.
  void destroy_graphs() noexcept {
    std::unique_lock lock{graphs_mutex_};
    const auto graphs = std::move(graphs_);
    lock.unlock();
    for (const auto& weak : graphs) {
      if (const auto graph = weak.lock()) graph->destroy();
    }
  }

 private:
  std::atomic<bool> claimed_{false};
  std::atomic<bool> reset_seen_{false};
  std::mutex failure_mutex_;
  const std::shared_ptr<failure> failure_ = std::make_shared<failure>();
  std::mutex graphs_mutex_;
  std::forward_list<std::weak_ptr<graph_state>> graphs_;
};

using comm_list =
    std::vector<std::shared_ptr<owned_comm>, reserve_allocator<std::shared_ptr<owned_comm>>>;

inline owned_comm& as_owned(comm_state& comm) noexcept { return static_cast<owned_comm&>(comm); }

/// Picks, among communicators that failed together, the one whose error says most.
class first_cause {
 public:
  /// With `to_throw`, the caller will throw the cause, which then counts for the others too.
  explicit first_cause(bool to_throw) noexcept : to_throw_(to_throw) {}

  void consider(const owned_comm& comm) noexcept {
    if (!comm.failed()) return;
    // A lost peer is a consequence, and a peer in this process may know the cause.
    const auto consequence = [](const failure& f) { return f.cause.kind == fault_kind::peer_lost; };
    failure* other = &comm.failure_state();
    if (best_ == nullptr || (consequence(*best_) && !consequence(*other))) std::swap(best_, other);
    if (other != nullptr && to_throw_) other->thrown = true;
  }

  [[nodiscard]] failure* get() const noexcept { return best_; }

 private:
  failure* best_ = nullptr;
  bool to_throw_;
};

template <class Comms>
void throw_first_cause(const Comms& comms) {
  first_cause first{/*to_throw=*/true};
  for (const auto& comm : comms) first.consider(*comm);
  if (first.get() != nullptr) first.get()->raise();
}

}  // namespace detail
NCCLPP_END_NAMESPACE
