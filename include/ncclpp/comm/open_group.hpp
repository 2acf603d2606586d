#pragma once

/// \file
/// NCCL cannot cancel half a group. So a group only records ncclpp's calls, and issues them once
/// its body has returned.

#include <ncclpp/comm/issue.hpp>
#include <ncclpp/comm/self_transfers.hpp>
#include <ncclpp/core/release_list.hpp>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <new>
#include <utility>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

struct group_storage {
  struct recording {
    shared_state comm;
    std::vector<pending_call> calls;
    self_pairing to_itself;
  };
  std::vector<recording> recordings;
  std::vector<batch> batches;
};

/// The storage that this thread's groups use in turn, so that they allocate nothing.
class thread_group_storage {
 public:
  /// Once the thread has begun to end, the storage is new and `otherwise` owns it.
  static group_storage& get(std::unique_ptr<group_storage>& otherwise) {
    return kept_ != nullptr ? *kept_ : make(otherwise);
  }

 private:
  NCCLPP_COLD static group_storage& make(std::unique_ptr<group_storage>& otherwise) {
    if (ended_) return *(otherwise = std::make_unique<group_storage>());
    thread_local const at_scope_exit end{+[] {
      ended_ = true;
      // After exit() in a group's body, the destructors of statics still record into it.
      if (thread_scopes.group == nullptr) delete std::exchange(kept_, nullptr);
    }};
    return *(kept_ = new group_storage);
  }

  static inline thread_local group_storage* kept_ = nullptr;
  static inline thread_local bool ended_ = false;
};

/// The outermost group of a thread. Inherits the owners that are destroyed while it is open.
class open_group : public release_list {
 public:
  open_group() : storage_(thread_group_storage::get(last_resort_)) { thread_scopes.group = this; }
  open_group(const open_group&) = delete;
  open_group& operator=(const open_group&) = delete;
  ~open_group() {
    thread_scopes.group = nullptr;
    for (std::size_t i = 0; i < used_; ++i) {
      storage_.recordings[i].comm.reset();
      storage_.recordings[i].calls.clear();
    }
  }

  static open_group* current() noexcept { return static_cast<open_group*>(thread_scopes.group); }

  /// `describe` fills in the call where it is kept, and must not throw.
  template <class Describe>
  void add(const shared_state& comm, Describe describe) {
    group_storage::recording& into = recording_for(comm);
    pending_call& call = into.calls.emplace_back();
    describe(call);
    call.order = recorded_++;
    if (is_transfer(call.kind) && call.peer == comm->rank) into.to_itself.add(call);
  }

  [[nodiscard]] std::uint32_t recorded() const noexcept { return recorded_; }

  /// Forgets all but the first `kept` calls.
  NCCLPP_COLD void roll_back(std::uint32_t kept) noexcept {
    for (std::size_t i = 0; i < used_; ++i) {
      auto& [comm, calls, to_itself] = storage_.recordings[i];
      while (!calls.empty() && calls.back().order >= kept) calls.pop_back();
      to_itself.doubt();
    }
    recorded_ = kept;
  }

  void issue_all(const nccl_table& nccl, nccl_group& group, const error_context& context) {
    if (used_ != 1 || recorded_ == 0) return issue_several(nccl, group, context);
    group_storage::recording& only = storage_.recordings.front();
    issue_batch(*only.comm, checked_calls(only), &group);
  }

 private:
  group_storage::recording& recording_for(const shared_state& comm) {
    auto& all = storage_.recordings;
    for (std::size_t i = 0; i < used_; ++i) {
      if (all[i].comm == comm) return all[i];
    }
    if (used_ == all.size()) grow();
    all[used_].comm = comm;
    all[used_].to_itself = {};
    return all[used_++];
  }

  NCCLPP_COLD void grow() { storage_.recordings.emplace_back(); }

  call_range checked_calls(group_storage::recording& of) const {
    if (!of.to_itself.all_paired()) check_self_transfers(*of.comm, of.calls);
    of.calls.front().grouped = recorded_ > 1;
    return {of.calls.data(), of.calls.size()};
  }

  /// The calls of several communicators, or of none.
  [[gnu::noinline]] void issue_several(const nccl_table& nccl, nccl_group& group,
                                       const error_context& context) {
    std::vector<batch>& batches = storage_.batches;
    batches.clear();
    for (std::size_t i = 0; i < used_; ++i) {
      group_storage::recording& next = storage_.recordings[i];
      if (next.calls.empty()) continue;
      batches.emplace_back(*next.comm, checked_calls(next));
      if (batches.front().link.nonblocking != batches.back().link.nonblocking) {
        refuse(context, "NCCL cannot have blocking and non-blocking communicators in one group");
      }
    }
    if (!batches.empty()) return issue<false>{batches.data(), batches.size(), &group}.run();
    const ncclResult_t result = group.end();
    if (result != ncclInProgress) check(nccl, result, "ncclGroupEnd", context);
  }

  std::unique_ptr<group_storage> last_resort_;
  group_storage& storage_;
  std::size_t used_ = 0;
  std::uint32_t recorded_ = 0;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
