#pragma once

/// \file
/// NCCL cannot cancel half a group. So a group only records ncclpp's calls, and issues them once
/// its body has returned.

#include <ncclpp/comm/issue.hpp>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

struct group_storage {
  struct recording {
    std::shared_ptr<comm_state> comm;
    std::vector<pending_call> calls;
    bool has_self_transfers = false;
  };
  std::vector<recording> recordings;
  std::vector<batch> batches;
};

/// The storage of this thread's last group, so that the next allocates nothing. Null once the
/// thread has begun to end.
inline group_storage* spare_group_storage() noexcept {
  thread_local bool ended = false;
  struct keeper : group_storage {
    ~keeper() { ended = true; }
  };
  if (ended) return nullptr;
  thread_local keeper spare;
  return &spare;
}

/// NCCL would fail the whole group for a transfer to the rank itself that has no partner.
inline void check_self_transfers(const comm_state& comm, const std::vector<pending_call>& calls) {
  const auto next = [&](auto from, call_kind kind) {
    return std::find_if(from, calls.end(), [&](const pending_call& call) {
      return call.kind == kind && call.peer == comm.rank;
    });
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
  open_group() noexcept : spare_(spare_group_storage()) {
    if (spare_ != nullptr) std::swap(storage_, *spare_);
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
    if (spare_ != nullptr) std::swap(storage_, *spare_);
  }

  static open_group* current() noexcept { return static_cast<open_group*>(thread_scopes.group); }

  void add(const std::shared_ptr<comm_state>& comm, const pending_call& call) {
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
          storage_.batches.front().link().nonblocking != comm->link->nonblocking) {
        refuse(context, "NCCL cannot have blocking and non-blocking communicators in one group");
      }
      calls.front().grouped = recorded_ > 1;
      storage_.batches.push_back({comm.get(), {calls.data(), calls.size()}});
    }
    if (!storage_.batches.empty()) {
      return issue{storage_.batches.data(), storage_.batches.size(), &group}.run();
    }
    const ncclResult_t result = group.end();
    if (result != ncclInProgress) check(nccl, result, "ncclGroupEnd", context);
  }

 private:
  group_storage::recording& recording_for(const std::shared_ptr<comm_state>& comm) {
    auto& all = storage_.recordings;
    for (std::size_t i = 0; i < used_; ++i) {
      if (all[i].comm == comm) return all[i];
    }
    if (used_ == all.size()) all.emplace_back();
    all[used_].comm = comm;
    all[used_].has_self_transfers = false;
    return all[used_++];
  }

  group_storage* spare_;
  group_storage storage_;
  std::size_t used_ = 0;
  std::uint32_t recorded_ = 0;
};

template <class Body>
void run_group(const nccl_table& nccl, Body&& body, const error_context& context) {
  if (open_group* const outer = open_group::current()) {
    const std::uint32_t before = outer->recorded();
    try {
      std::forward<Body>(body)();
    } catch (...) {
      outer->roll_back(before);
      throw;
    }
    return;
  }
  open_group ours;
  nccl_group theirs{nccl, context};  // begun now, so that raw calls in the body join
  std::forward<Body>(body)();
  ours.issue_all(nccl, theirs, context);
}

}  // namespace detail

/// Runs `body`, and then issues the calls that it made as one. A thread that drives several ranks
/// needs this, and so do transfers that depend on each other. Groups nest, and belong to a thread.
///
/// Each call is checked where it is made. If `body` throws, none of its calls is issued and the
/// communicators still work. An owner destroyed in `body` is released after the calls are issued.
/// Raw NCCL calls in `body` join the group, but go first and cannot be cancelled. Waiting in `body`
/// is a usage_error. Blocks and throws as its calls would.
template <class Api = linked_api, class Body>
void group(Body&& body, call_site where = call_site::current()) {
  detail::run_group(detail::api_of<Api>, std::forward<Body>(body), {"group", where});
}

NCCLPP_END_NAMESPACE
