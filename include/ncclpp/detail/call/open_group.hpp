#pragma once

/// \file
/// NCCL cannot cancel half a group. So a group only stores ncclpp's calls, and submits them once
/// its body has returned.

#include <ncclpp/detail/call/comm_hold.hpp>
#include <ncclpp/detail/call/launch.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Pairs a group's sends to the rank itself with its receives, in order, as NCCL does. NCCL would
/// fail the whole group for one that has no partner.
NCCLPP_COLD inline void check_self_transfers(const comm_state& comm, call_range calls) {
  const auto next = [&](const pending_call* from, call_kind kind) {
    while (from != calls.end() && (from->kind != kind || from->peer != comm.rank)) ++from;
    return from;
  };
  const auto bytes = [](const pending_call& call) { return call.count * size_of(call.type); };
  const pending_call* send = calls.begin();
  const pending_call* recv = calls.begin();
  for (;; ++send, ++recv) {
    send = next(send, call_kind::send);
    recv = next(recv, call_kind::recv);
    if (send == calls.end() || recv == calls.end()) break;
    if (bytes(*send) == bytes(*recv)) continue;
    refuse<size_error>(comm.context("recv", recv->where), "the rank sends itself ", bytes(*send),
                       " bytes, and receives ", bytes(*recv));
  }
  if (send == recv) return;
  const pending_call& alone = send != calls.end() ? *send : *recv;
  refuse(comm.context(name_of(alone.kind), alone.where),
         "a rank's send to itself and the matching recv must be in one group");
}

struct group_repeats;
class group_configs;

/// What some calls need done around the submission of their whole group.
struct group_steps {
  void (*check)(batch_range);  ///< It may refuse the group.
  /// Runs once the calls are on their streams, and before their markers are.
  void (*finish)(batch_range, device_scope&);
};

/// The calls that a group has stored for one communicator.
class group_calls {
 public:
  group_calls() = default;
  group_calls(const group_calls&) = delete;
  group_calls& operator=(const group_calls&) = delete;
  // NOLINTNEXTLINE(modernize-use-equals-default): g++ would then inline it into itself.
  NCCLPP_COLD ~group_calls() {}

  comm_hold comm;  ///< Null while this is not in use.
  std::unique_ptr<group_calls> following;

  void start(const shared_state& on, cudaStream_t stream) noexcept {
    comm.take(on);
    next_ = slots_.data();
    first_stream_ = stream;
    unpaired_ = 0;
    irregular_ = false;
  }

  /// Returns the place for the next call, which the caller must fill in without throwing.
  pending_call& append(cudaStream_t stream) {
    if (next_ == slots_.data() + slots_.size()) grow();
    if (NCCLPP_UNLIKELY(stream != first_stream_)) irregular_ = true;
    return *next_++;
  }

  /// The same, but returns null unless there is room and the stream is that of the first call.
  pending_call* try_append(cudaStream_t stream) noexcept {
    if (NCCLPP_UNLIKELY(stream != first_stream_)) return nullptr;
    return NCCLPP_LIKELY(next_ != slots_.data() + slots_.size()) ? next_++ : nullptr;
  }

  /// Usually each transfer to the rank itself is followed by its partner, which this notices.
  void note_self_transfer(bool sends, std::size_t bytes) noexcept {
    const bool partner_expected = unpaired_ != 0;
    unpaired_ += sends ? bytes + 1 : ~bytes;  // The two cancel, and neither is 0.
    if (NCCLPP_UNLIKELY(partner_expected && unpaired_ != 0)) irregular_ = true;
  }

  [[nodiscard]] bool empty() const noexcept { return next_ == slots_.data(); }

  [[nodiscard]] call_range stored() noexcept { return {slots_.data(), next_}; }

  /// Forgets the calls whose pending_call::order is above `kept`.
  void roll_back(std::uint32_t kept) noexcept {
    while (!empty() && next_[-1].order > kept) --next_;
    irregular_ = true;
  }

  [[nodiscard]] bool needs_checks() const noexcept { return irregular_ || unpaired_ != 0; }

  /// Makes the checks that need all the calls, and links their streams.
  [[gnu::noinline]] void check() {
    check_self_transfers(*comm, stored());
    link_streams(stored());
  }

  /// Returns the calls, for submitting.
  call_range finish(bool grouped) noexcept {
    slots_.front().grouped = grouped;
    return stored();
  }

 private:
  NCCLPP_COLD void grow() {
    slots_.emplace_back();
    next_ = &slots_.back();
  }

  lean_vector<pending_call> slots_;
  pending_call* next_ = nullptr;
  cudaStream_t first_stream_ = nullptr;
  std::size_t unpaired_ = 0;
  bool irregular_ = false;  // The calls may be on several streams, or pair up in another order.
};

/// The calls of a thread's outermost group. A thread uses one object for all its groups in turn, so
/// that a group allocates nothing. As a release_list, it keeps the owners that are destroyed while
/// the group is open.
class open_group : public group_state {
 public:
  // See group_order.hpp.
  bool has_repeats = false;
  std::shared_ptr<group_repeats> repeats;
  std::shared_ptr<group_configs> configs;  ///< See configured_calls.hpp.

  /// Null if the thread has no group open.
  static open_group* current() noexcept { return static_cast<open_group*>(current_thread.group); }

  /// NCCL's group starts now too, so that the raw NCCL calls of the body join it.
  static void open(const nccl_table& nccl, call_site where) {
    open_group& group = NCCLPP_LIKELY(idle_ != nullptr) ? *std::exchange(idle_, nullptr) : make();
    current_thread.group = &group;
    try {
      group.started_.start(nccl, where);
    } catch (...) {
      group.close_fully();
      throw;
    }
  }

  /// Forgets the calls, and runs the postponed releases.
  void close() noexcept {
    const bool plain = NCCLPP_LIKELY(simple_) && NCCLPP_LIKELY(!started_.is_open()) &&
                       NCCLPP_LIKELY(!has_repeats) && NCCLPP_LIKELY(!has_releases());
    if (NCCLPP_UNLIKELY(!plain) || NCCLPP_UNLIKELY(!first_.comm.try_reset())) return close_fully();
    current_thread.group = nullptr;
    become_idle();
  }

  /// Where the next call of `comm`, which is on `stream`, is to be stored.
  group_calls& calls_for(const shared_state& comm, cudaStream_t stream) {
    return is_first(comm, stream) ? first_ : calls_for_other(comm, stream);
  }

  /// Whether that is first(), which it becomes if the group has no communicator yet.
  bool is_first(const shared_state& comm, cudaStream_t stream) noexcept {
    if (first_.comm) return NCCLPP_LIKELY(first_.comm.get() == comm.get());
    order = comm->ops.group_order;
    first_.start(comm, stream);
    return true;
  }

  [[nodiscard]] group_calls& first() noexcept { return first_; }

  /// Follows the storing of a call that needs them.
  void add_steps(const group_steps& steps) noexcept {
    simple_ = false;
    steps_ = &steps;
  }

  /// For call_ops::submit_several, after its launch.
  void finish_steps(batch_range batches, device_scope& gpu) {
    if (steps_ != nullptr) std::exchange(steps_, nullptr)->finish(batches, gpu);
  }

  /// Counts one more call, and returns its pending_call::order.
  std::uint32_t next_order() noexcept { return ++size_; }

  [[nodiscard]] std::uint32_t size() const noexcept { return size_; }

  /// The first stored call that passes `test`, or null.
  const pending_call* find(function_ref<bool(const pending_call&)> test) {
    for (group_calls* each = &first_; each != nullptr && each->comm; each = each->following.get()) {
      for (const pending_call& call : each->stored()) {
        if (test(call)) return &call;
      }
    }
    return nullptr;
  }

  /// Forgets all but the first `kept` calls.
  NCCLPP_COLD void roll_back(std::uint32_t kept) noexcept {
    for (group_calls* each = &first_; each != nullptr && each->comm; each = each->following.get()) {
      each->roll_back(kept);
    }
    size_ = kept;
    if (has_repeats) order->roll_back(kept);
  }

  /// Submits the stored calls, and ends NCCL's group.
  void submit(call_site where) {
    if (NCCLPP_UNLIKELY(!simple_ || size_ == 0)) return submit_several(where);
    if (NCCLPP_UNLIKELY(first_.needs_checks())) return submit_checked();
    submit_first();
  }

 private:
  NCCLPP_COLD static open_group& make() {
    if (!thread_ended_) {
      thread_local const at_scope_exit at_thread_exit{+[] {
        thread_ended_ = true;
        discard(std::exchange(idle_, nullptr));
      }};
    }
    return *new open_group;
  }

  NCCLPP_COLD static void discard(open_group* group) noexcept { delete group; }

  /// close(), whatever the group holds.
  [[gnu::noinline]] void close_fully() noexcept {
    (void)started_.end();
    current_thread.group = nullptr;
    for (group_calls* each = &first_; each != nullptr; each = each->following.get()) {
      each->comm.reset();
    }
    simple_ = true;
    steps_ = nullptr;
    has_repeats = false;
    run_releases();
    become_idle();
  }

  void become_idle() noexcept {
    size_ = 0;
    order = nullptr;
    // A release may have used a group of its own, and groups can run after the thread's
    // destructors.
    if (NCCLPP_UNLIKELY(idle_ != nullptr || thread_ended_)) return discard(this);
    idle_ = this;
  }

  [[gnu::noinline]] group_calls& calls_for_other(const shared_state& comm, cudaStream_t stream) {
    simple_ = false;
    group_calls* found = &first_;
    while (found->comm && found->comm.get() != comm.get()) {
      if (!found->following) found->following = std::make_unique<group_calls>();
      found = found->following.get();
    }
    if (!found->comm) found->start(comm, stream);
    return *found;
  }

  void submit_first() {
    first_.comm->ops.submit(*first_.comm, first_.finish(size_ > 1), &started_);
  }

  [[gnu::noinline]] void submit_checked() {
    first_.check();
    submit_first();
  }

  /// For a group that is empty or not simple.
  [[gnu::noinline]] void submit_several(call_site where) {
    const error_context context{"group", where};
    batches_.clear();
    const comm_state* submitter = nullptr;  // An owner, if there is one.
    for (group_calls* each = &first_; each != nullptr && each->comm; each = each->following.get()) {
      if (each->empty()) continue;
      if (each->needs_checks()) each->check();
      batches_.push_back({each->comm.get(), each->finish(size_ > 1)});
      if (submitter == nullptr || submitter->owner == nullptr) submitter = each->comm.get();
      if (batches_.front().comm->nonblocking != each->comm->nonblocking) {
        refuse(context, "NCCL cannot have blocking and non-blocking communicators in one group");
      }
    }
    if (steps_ != nullptr) steps_->check({batches_.data(), batches_.size()});
    if (submitter != nullptr) {
      return submitter->ops.submit_several({batches_.data(), batches_.size()}, started_);
    }
    const nccl_table& nccl = started_.api();
    const ncclResult_t result = started_.end();
    if (result != ncclInProgress) check(nccl, result, "ncclGroupEnd", context);
  }

  std::uint32_t size_ = 0;
  bool simple_ = true;  // It has one communicator at most, and no steps.
  nccl_group started_;
  group_calls first_;  // Those in use come first in the list.
  lean_vector<batch> batches_;
  const group_steps* steps_ = nullptr;

  static inline thread_local open_group* idle_ = nullptr;
  static inline thread_local bool thread_ended_ = false;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
