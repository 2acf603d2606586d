#pragma once

/// \file
/// NCCL cannot cancel half a group. So a group only records ncclpp's calls, and submits them once
/// its body has returned.

#include <ncclpp/detail/call/launch.hpp>

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Pairs a group's sends to the rank itself with its receives, in order, as NCCL does. NCCL would
/// fail the whole group for one that has no partner.
inline void check_self_transfers(const comm_state& comm, call_range calls) {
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

/// The calls that a group has recorded for one communicator.
struct recording {
  shared_state comm;
  std::vector<pending_call> slots;  ///< The first `size` are in use.
  std::size_t size = 0;
  bool has_self_transfer = false;
};

/// Memory that the groups of a thread use in turn, so that a group allocates nothing.
class group_storage {
 public:
  std::vector<recording> recordings;
  std::vector<batch> batches;

  static group_storage& acquire() { return current_ != nullptr ? *current_ : make(); }

  /// Groups can run after the thread's destructors have. Their storage is freed each time.
  static void release() noexcept {
    if (thread_ended_) discard();
  }

 private:
  NCCLPP_COLD static group_storage& make() {
    if (!thread_ended_) {
      thread_local const at_scope_exit at_thread_exit{+[] {
        thread_ended_ = true;
        // After exit() in a group's body, the destructors of statics still record into that group.
        if (current_thread.group == nullptr) discard();
      }};
    }
    return *(current_ = new group_storage);
  }

  NCCLPP_COLD static void discard() noexcept { delete std::exchange(current_, nullptr); }

  static inline thread_local group_storage* current_ = nullptr;
  static inline thread_local bool thread_ended_ = false;
};

/// The outermost group of a thread. As a release_list, it keeps the owners that are destroyed while
/// it is open.
class open_group : public release_list {
 public:
  open_group() { current_thread.group = this; }
  open_group(const open_group&) = delete;
  open_group& operator=(const open_group&) = delete;
  ~open_group() {
    current_thread.group = nullptr;
    for (recording& each : used()) each.comm.reset();
    group_storage::release();
  }

  static open_group* current() noexcept { return static_cast<open_group*>(current_thread.group); }

  /// Returns the place for the next call, which the caller must fill in without throwing.
  NCCLPP_FLAT pending_call& append(const shared_state& comm, bool self_transfer) {
    recording& into = recording_for(comm);
    if (into.size == into.slots.size()) grow(into.slots);
    into.has_self_transfer = into.has_self_transfer || self_transfer;
    ++size_;
    return into.slots[into.size++];
  }

  /// The number of calls so far, which is the pending_call::order of the latest.
  [[nodiscard]] std::uint32_t size() const noexcept { return size_; }

  /// Forgets all but the first `kept` calls.
  NCCLPP_COLD void roll_back(std::uint32_t kept) noexcept {
    for (recording& each : used()) {
      while (each.size != 0 && each.slots[each.size - 1].order > kept) --each.size;
    }
    size_ = kept;
  }

  /// Submits the recorded calls, and ends `group`.
  void submit(const nccl_table& nccl, nccl_group& group, call_site where) {
    if (used_ != 1 || size_ == 0) return submit_several(nccl, group, {"group", where});
    recording& only = storage_.recordings.front();
    only.comm->ops.submit(*only.comm, checked_calls(only), &group);
  }

 private:
  [[nodiscard]] array_view<recording> used() const noexcept {
    return {storage_.recordings.data(), used_};
  }

  template <class T>
  NCCLPP_COLD static void grow(std::vector<T>& items) {
    items.emplace_back();
  }

  recording& recording_for(const shared_state& comm) {
    for (recording& each : used()) {
      if (each.comm == comm) return each;
    }
    if (used_ == storage_.recordings.size()) grow(storage_.recordings);
    recording& added = storage_.recordings[used_++];
    added.comm = comm;
    added.size = 0;
    added.has_self_transfer = false;
    return added;
  }

  call_range checked_calls(recording& of) const {
    const call_range calls{of.slots.data(), of.size};
    if (of.has_self_transfer) check_self_transfers(*of.comm, calls);
    calls.first->grouped = size_ > 1;
    return calls;
  }

  /// For the calls of several communicators, or of none.
  [[gnu::noinline]] void submit_several(const nccl_table& nccl, nccl_group& group,
                                        const error_context& context) {
    std::vector<batch>& batches = storage_.batches;
    batches.clear();
    const comm_state* submitter = nullptr;  // An owner, if there is one.
    for (recording& each : used()) {
      if (each.size == 0) continue;
      batches.push_back({each.comm.get(), checked_calls(each)});
      if (submitter == nullptr || submitter->owner == nullptr) submitter = each.comm.get();
      if (batches.front().comm->nonblocking != each.comm->nonblocking) {
        refuse(context, "NCCL cannot have blocking and non-blocking communicators in one group");
      }
    }
    if (submitter != nullptr) {
      return submitter->ops.submit_several({batches.data(), batches.size()}, group);
    }
    const ncclResult_t result = group.end();
    if (result != ncclInProgress) check(nccl, result, "ncclGroupEnd", context);
  }

  group_storage& storage_ = group_storage::acquire();
  std::size_t used_ = 0;  // The number of recordings in use.
  std::uint32_t size_ = 0;
};

NCCLPP_FLAT inline void run_group(const nccl_table& nccl, function_ref<void()> body,
                                  call_site where) {
  if (open_group* const outer = open_group::current()) {
    const std::uint32_t before = outer->size();
    try {
      return body();
    } catch (...) {
      outer->roll_back(before);
      throw;
    }
  }
  open_group recorded;
  nccl_group started{nccl, where};  // Before the body, so that its raw NCCL calls join the group.
  body();
  recorded.submit(nccl, started, where);
}

}  // namespace detail
NCCLPP_END_NAMESPACE
