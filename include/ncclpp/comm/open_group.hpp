#pragma once

/// \file
/// NCCL cannot cancel half a group. So a group only records ncclpp's calls, and issues them once
/// its body has returned.

#include <ncclpp/comm/issue.hpp>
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
    bool has_self_transfers = false;
  };
  std::vector<recording> recordings;
  std::vector<batch> batches;
};

/// The storage that this thread's groups use in turn, so that they allocate nothing. Once the
/// thread has begun to end, `otherwise`.
inline group_storage& thread_group_storage(group_storage& otherwise) noexcept {
  thread_local group_storage* kept = nullptr;
  thread_local bool ended = false;
  if (kept != nullptr) return *kept;
  if (ended) return otherwise;
  kept = new (std::nothrow) group_storage;
  thread_local const at_scope_exit end{+[] {
    ended = true;
    // After exit() in a group's body, the destructors of statics still record into it.
    if (thread_scopes.group == nullptr) delete std::exchange(kept, nullptr);
  }};
  return kept != nullptr ? *kept : otherwise;
}

/// NCCL would fail the whole group for a transfer to the rank itself that has no partner.
inline void check_self_transfers(const comm_state& comm, const std::vector<pending_call>& calls) {
  const auto next = [&](auto from, call_kind kind) {
    while (from != calls.end() && (from->kind != kind || from->peer != comm.rank)) ++from;
    return from;
  };
  const auto bytes = [](auto call) { return call->count * size_of(call->type); };
  const auto context = [&](auto call) {
    return comm.link->context(name_of(call->kind), call->where);
  };
  auto send = next(calls.begin(), call_kind::send);
  auto recv = next(calls.begin(), call_kind::recv);
  for (; send != calls.end() && recv != calls.end();
       send = next(send + 1, call_kind::send), recv = next(recv + 1, call_kind::recv)) {
    if (bytes(send) == bytes(recv)) continue;
    refuse<size_error>(context(recv), "the rank sends itself ", bytes(send),
                       " bytes, and receives ", bytes(recv));
  }
  if (send == recv) return;
  refuse(context(send != calls.end() ? send : recv),
         "a rank's send to itself and the matching recv must be in one group");
}

/// The outermost group of a thread. Inherits the owners that are destroyed while it is open.
class open_group : public release_list {
 public:
  open_group() noexcept : storage_(thread_group_storage(last_resort_)) {
    thread_scopes.group = this;
  }
  open_group(const open_group&) = delete;
  open_group& operator=(const open_group&) = delete;
  ~open_group() {
    thread_scopes.group = nullptr;
    for (std::size_t i = 0; i < used_; ++i) {
      storage_.recordings[i].comm.reset();
      storage_.recordings[i].calls.clear();
    }
    storage_.batches.clear();
  }

  static open_group* current() noexcept { return static_cast<open_group*>(thread_scopes.group); }

  void add(const shared_state& comm, const pending_call& call) {
    group_storage::recording& into = recording_for(comm);
    into.calls.push_back(call);
    into.calls.back().order = recorded_++;
    if (is_transfer(call.kind) && call.peer == comm->rank) into.has_self_transfers = true;
  }

  [[nodiscard]] std::uint32_t recorded() const noexcept { return recorded_; }

  /// Forgets all but the first `kept` calls.
  void roll_back(std::uint32_t kept) noexcept {
    for (std::size_t i = 0; i < used_; ++i) {
      std::vector<pending_call>& calls = storage_.recordings[i].calls;
      while (!calls.empty() && calls.back().order >= kept) calls.pop_back();
    }
    recorded_ = kept;
  }

  void issue_all(const nccl_table& nccl, nccl_group& group, const error_context& context) {
    for (std::size_t i = 0; i < used_; ++i) {
      auto& [comm, calls, has_self_transfers] = storage_.recordings[i];
      if (calls.empty()) continue;
      if (has_self_transfers) check_self_transfers(*comm, calls);
      if (!storage_.batches.empty() &&
          storage_.batches.front().link.nonblocking != comm->link->nonblocking) {
        refuse(context, "NCCL cannot have blocking and non-blocking communicators in one group");
      }
      calls.front().grouped = recorded_ > 1;
      if (used_ == 1) return issue_alone(*comm, {calls.data(), calls.size()}, &group);
      storage_.batches.emplace_back(*comm, call_range{calls.data(), calls.size()});
    }
    if (!storage_.batches.empty()) return issue_together(storage_.batches, group);
    const ncclResult_t result = group.end();
    if (result != ncclInProgress) check(nccl, result, "ncclGroupEnd", context);
  }

 private:
  group_storage::recording& recording_for(const shared_state& comm) {
    auto& all = storage_.recordings;
    for (std::size_t i = 0; i < used_; ++i) {
      if (all[i].comm == comm) return all[i];
    }
    if (used_ == all.size()) all.emplace_back();
    all[used_].comm = comm;
    all[used_].has_self_transfers = false;
    return all[used_++];
  }

  group_storage last_resort_;
  group_storage& storage_;
  std::size_t used_ = 0;
  std::uint32_t recorded_ = 0;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
