#pragma once

#include <ncclpp/core/work_registry.hpp>
#include <ncclpp/cuda/graph_state.hpp>
#include <ncclpp/watch/connection.hpp>
#include <ncclpp/watch/deadline.hpp>
#include <ncclpp/watch/event_pool.hpp>
#include <ncclpp/watch/options.hpp>

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// A run of options::on_failure, which the members of a team share.
struct failure_alarm {
  std::atomic<bool> armed{false};  ///< Not while a constructor or an unwinding will tell instead.
  std::atomic<bool> started{false};
  latch finished;

  /// The alarm of a communicator split from this one, which its members share in turn.
  std::shared_ptr<failure_alarm> child(std::uint64_t tag) {
    const std::lock_guard lock{mutex_};
    for (auto known = children_.begin(); known != children_.end();) {
      known = known->second.expired() ? children_.erase(known) : std::next(known);
    }
    std::shared_ptr<failure_alarm> found = children_[tag].lock();
    if (!found) children_[tag] = found = std::make_shared<failure_alarm>();
    return found;
  }

 private:
  std::mutex mutex_;
  std::map<std::uint64_t, std::weak_ptr<failure_alarm>> children_;
};

/// What ties a communicator to others in this process.
struct kinship {
  std::uint64_t clique = 0;  ///< Equal for the ranks of one communicator; 0 if unknown.
  std::shared_ptr<const void> abort_flags = std::make_shared<char>();  ///< Equal if NCCL's are.
  std::shared_ptr<failure_alarm> alarm = std::make_shared<failure_alarm>();
};

/// Rung when a communicator fails.
NCCLPP_SHARED inline doorbell& watchdog_bell() {
  static auto* const bell = new doorbell;  // never destroyed: the watchdog may outlive statics
  return *bell;
}

/// The state of an owned communicator that callers, the watchdog, the channel and teardown share.
/// It only keeps the books: see abort.hpp and teardown.hpp for what ends a communicator.
// NOLINTNEXTLINE(cppcoreguidelines-virtual-class-destructor): nothing derives from it
class monitor final : public channel_member,
                      public work_source,
                      public std::enable_shared_from_this<monitor> {
 public:
  monitor(std::shared_ptr<connection> nccl, options settings, std::shared_ptr<peer_channel> peers,
          kinship relatives)
      : link(*nccl),
        kin(std::move(relatives)),
        limits(settings.timeout, settings.connect_timeout),
        link_owner_(std::move(nccl)),
        settings_(std::move(settings)),
        channel_(std::move(peers)) {}

  connection& link;
  const kinship kin;
  deadlines limits;
  progress calls;
  event_pool events{link.api, calls};

  /// Held from before a call until its event is recorded. The watchdog never waits for it.
  spin_lock call_mutex;
  /// Every use of NCCL's handle is inside this, or by one who took call_mutex and then saw it open.
  gate nccl_gate;
  /// The same for copies to and from the connection's scratch memory.
  gate scratch_gate;

  std::atomic<bool> connected{false};  ///< Init has succeeded.
  std::atomic<bool> teardown_begun{false};
  std::atomic<bool> left{false};       ///< The channel's `leave` has returned.
  std::atomic<bool> abandoned{false};  ///< The owner gave up waiting for the teardown.
  std::atomic<bool> native_taken{false};
  std::atomic<bool> captured_by_program{false};
  /// When the last probe to finish began.
  std::atomic<clock::time_point> probed_at{clock::time_point{}};

  // The stages of its life, in order.
  latch handle_known;
  latch peers_warned;  ///< After a failure: nobody who can be reached will trust garbage now.
  latch flags_raised;  ///< After a failure: its kernels and calls are returning.
  latch closing;       ///< The owner has let go. No call may begin.
  latch drained;       ///< Its work has finished or failed.
  latch handle_gone;
  latch finished;

  [[nodiscard]] const options& settings() const noexcept { return settings_; }
  /// With the deadlines as they are now.
  [[nodiscard]] options current_settings() const {
    options now = settings_;
    now.timeout = limits.timeout;
    now.connect_timeout = limits.connect_timeout;
    return now;
  }
  [[nodiscard]] const std::shared_ptr<peer_channel>& channel() const noexcept { return channel_; }

  /// Once nccl_gate is closed and this is true, the handle may be freed.
  [[nodiscard]] bool callers_gone() const noexcept {
    return nccl_gate.empty() && !call_mutex.is_held();
  }

  /// Only one of abort, destroy and release may have the handle.
  [[nodiscard]] bool claim_handle() noexcept { return !claimed_.exchange(true); }

  [[nodiscard]] bool owns(ncclComm_t handle) const noexcept {
    return handle_known.is_open() && !claimed_ && link.handle == handle;
  }

  // Failure

  [[nodiscard]] bool failed() const noexcept override { return calls.frozen(); }

  /// Only once failed() is true.
  [[nodiscard]] failure& cause() const noexcept { return *failure_; }

  void throw_if_failed() const {
    if (failed()) cause().raise();
  }

  void throw_if_closed(const error_context& context) const {
    if (!closing.is_open()) return;
    yield_to_exit();
    refuse(context, "the communicator has been closed");
  }

  [[nodiscard]] bool usable() const noexcept {
    return !in_forked_child() && !closing.is_open() && !failed();
  }

  NCCLPP_COLD void throw_if_unusable(const error_context& context) const {
    if (in_forked_child()) refuse(context, "a communicator cannot be used in a forked child");
    throw_if_closed(context);
    throw_if_failed();
  }

  void fail(fault why) noexcept override { fail(std::move(why), /*cancelled=*/false); }

  /// With `inherited`, the cause is another communicator's, whose failure spoils this one's work.
  NCCLPP_COLD void fail(fault why, bool cancelled, bool inherited = false) noexcept {
    const std::lock_guard lock{failure_mutex_};
    if (failed() || handle_gone.is_open()) return;
    failure_->second_hand = is_second_hand(why, inherited);
    const int origin = why.context.device;
    if (why.context.rank != link.rank || origin != link.device) why.context = current_context();
    // Whoever inherits it in turn must still see that it is another GPU's.
    if (failure_->second_hand && is_local(why)) why.context.device = origin;
    // Calls that ncclpp cannot see may be on any of its streams.
    const bool everything = why.kind == fault_kind::mismatch || native_taken || captured_by_program;
    failure_->cause = std::move(why);
    failure_->cancelled = cancelled;
    try {
      calls.freeze(failure_, everything);
    } catch (const std::bad_alloc&) {
      // The communicator still throws; its streams cannot.
    }
    watchdog_bell().ring();
  }

  void inherit(fault why, bool cancelled = false) noexcept {
    fail(std::move(why), cancelled, /*inherited=*/true);
  }

  /// Fails with what this rank saw or, if the other ranks know better, with their verdict.
  NCCLPP_COLD void report(const fault& seen) noexcept {
    if (failed()) return;
    const bool others_may_know = seen.kind == fault_kind::timeout ||
                                 seen.kind == fault_kind::transport ||
                                 (seen.kind == fault_kind::nccl && seen.code == ncclInternalError);
    fail(channel_ && others_may_know ? channel_->explain(seen) : seen);
  }

  /// The call that a failure interrupts.
  [[nodiscard]] error_context current_context() const noexcept {
    const rank_status now = status();
    const std::optional<call_record>& call = now.waiting ? now.waiting : now.last;
    return call ? link.context(name_of(call->kind), call->where) : link.context("communicator", {});
  }

  [[nodiscard]] rank_status status() const noexcept override {
    const progress::snapshot seen = calls.look();
    rank_status now{seen.last, std::nullopt, milliseconds{}, limits.timeout, native_taken};
    if (const std::optional<timed_call> stuck = limits.most_urgent(seen)) {
      now.waiting = stuck->call;
      now.waited = elapsed_since(stuck->since);
      now.limit = stuck->limit;
      now.unsure = elapsed_since(probed_at.load()) > milliseconds{500};
    }
    return now;
  }

  // Graphs

  [[nodiscard]] bool busy_on(int device) const noexcept override {
    return (device < 0 || device == link.device) && !flags_raised.is_open() && calls.busy();
  }

  // Defined in replay.hpp.
  void replay(const stream_ref& stream, call_site where,
              const std::function<void()>& launch) override;

  /// A call is going into a graph: this thread's `capture`, or one of the program's own.
  NCCLPP_COLD void note_capture() {
    graph_state* const graph = graph_state::being_captured();
    if (graph == nullptr) {
      captured_by_program = true;
    } else if (graph->add_source(shared_from_this())) {
      const std::lock_guard lock{graphs_mutex_};
      graphs_.erase(std::remove_if(graphs_.begin(), graphs_.end(),
                                   [](const auto& other) { return other.expired(); }),
                    graphs_.end());
      graphs_.push_back(graph->weak_from_this());
    }
  }

  void retire_graphs() noexcept {
    std::unique_lock lock{graphs_mutex_};
    const auto graphs = std::move(graphs_);
    lock.unlock();
    for (const auto& weak : graphs) {
      if (const auto graph = weak.lock()) graph->retire();
    }
  }

  /// Until the teardown ends, so that an owner who abandons it makes no further CUDA call.
  std::shared_ptr<owned_stream> keeps_stream;

  /// The streams of the call in progress. Guarded by call_mutex, and kept for its capacity.
  std::vector<marked_stream> call_streams;
  std::vector<std::shared_ptr<owned_stream>> wait_streams;

 private:
  /// Another communicator's trouble with its ranks is no complaint about these, and an error on
  /// another GPU, or one that may be, is no fault of this rank.
  [[nodiscard]] bool is_second_hand(const fault& why, bool inherited) const noexcept {
    if (!is_local(why)) return inherited;
    return why.joint || (why.context.device >= 0 && why.context.device != link.device);
  }

  static bool is_local(const fault& why) noexcept {
    return why.kind == fault_kind::aborted || why.kind == fault_kind::nccl ||
           why.kind == fault_kind::cuda;
  }

  const std::shared_ptr<connection> link_owner_;
  const options settings_;
  const std::shared_ptr<peer_channel> channel_;
  std::atomic<bool> claimed_{false};

  std::mutex failure_mutex_;
  const std::shared_ptr<failure> failure_ = std::make_shared<failure>();

  std::mutex graphs_mutex_;
  std::vector<std::weak_ptr<graph_state>> graphs_;
};

using monitor_list = std::vector<std::shared_ptr<monitor>>;

/// Picks, among communicators that failed together, the one whose error says most.
class first_cause {
 public:
  void consider(const monitor& m) noexcept {
    if (!m.failed()) return;
    const auto hearsay = [](const failure& f) { return f.cause.kind == fault_kind::peer_lost; };
    failure* other = &m.cause();
    if (best_ == nullptr || (hearsay(*best_) && !hearsay(*other))) std::swap(best_, other);
    if (other != nullptr && told_) other->thrown = true;
  }

  /// With `told`, the caller is going to throw the cause, which stands for the others too.
  explicit first_cause(bool told) noexcept : told_(told) {}

  [[nodiscard]] failure* get() const noexcept { return best_; }

  void throw_if_any() const {
    if (best_ != nullptr) best_->raise();
  }

 private:
  failure* best_ = nullptr;
  bool told_;
};

inline void throw_first_cause(const monitor_list& members) {
  first_cause first{/*told=*/true};
  for (const auto& m : members) first.consider(*m);
  first.throw_if_any();
}

}  // namespace detail
NCCLPP_END_NAMESPACE
