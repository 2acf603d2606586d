#pragma once

/// \file
/// A communicator without NCCL, and calls for it to make.

#include <algorithm>
#include <functional>
#include <mutex>
#include <ncclpp/detail/runtime/peer_channel.hpp>
#include <optional>

namespace verdict_tests {

namespace nc = ncclpp;
namespace detail = ncclpp::detail;
using namespace std::chrono_literals;

inline detail::noted_call call_of(nc::call_kind kind, std::size_t count = 8, int peer = -1,
                                  nc::datatype type = nc::datatype::float32) {
  detail::noted_call call;
  call.kind = kind;
  call.count = count;
  call.peer = peer;
  call.type = type;
  call.where = {"src/train.cpp", 637};
  call.state = nc::call_state::enqueued;
  if (kind == nc::call_kind::all_reduce || kind == nc::call_kind::reduce) {
    call.reduction = nc::reduction_kind::sum;
  }
  return call;
}

inline detail::noted_call all_reduce(std::size_t count = 8) {
  return call_of(nc::call_kind::all_reduce, count);
}
inline detail::noted_call send_to(int peer, std::size_t count = 8) {
  return call_of(nc::call_kind::send, count, peer);
}
inline detail::noted_call recv_from(int peer, std::size_t count = 8) {
  return call_of(nc::call_kind::recv, count, peer);
}

inline detail::fault timed_out() { return {detail::fault_kind::timeout, "it timed out"}; }

class fake_member final : public detail::channel_member {
 public:
  virtual ~fake_member() = default;

  /// Numbers a call as a communicator does. If `stuck`, it never finishes. If `joins`, it is in one
  /// group with the call before it.
  detail::noted_call begin(detail::noted_call call, bool stuck, bool joins = false) {
    const std::lock_guard lock{mutex_};
    std::uint64_t& counter = detail::is_collective(call.kind) ? collectives_
                             : detail::is_transfer(call.kind) ? transfers_
                                                              : launches_;
    call.number = call.part ? collectives_ : ++counter;
    if (!joins && !call.part) group_time_ = std::max(detail::clock::now(), group_time_ + 1ns);
    call.time = group_time_;
    if (call.part) return call;
    status_.last = call;
    if (stuck && !status_.waiting) status_.waiting = call;
    if (stuck) status_.progress = detail::call_progress::reached;
    return call;
  }

  [[nodiscard]] detail::rank_status status() const override {
    const std::lock_guard lock{mutex_};
    return status_;
  }

  /// From now on its oldest unfinished call may in truth have finished.
  void lose_sight_of_gpu() {
    const std::lock_guard lock{mutex_};
    status_.unsure = true;
  }

  void fail(detail::fault cause) noexcept override {
    const std::lock_guard lock{mutex_};
    if (cause_) return;
    cause_ = std::move(cause);
    failed_at_ = detail::clock::now();
  }

  [[nodiscard]] bool failed() const noexcept override { return cause().has_value(); }

  [[nodiscard]] std::optional<detail::fault> cause() const {
    const std::lock_guard lock{mutex_};
    return cause_;
  }

  [[nodiscard]] detail::clock::time_point failed_at() const {
    const std::lock_guard lock{mutex_};
    return failed_at_;
  }

 private:
  mutable std::mutex mutex_;
  detail::rank_status status_{{}, {}, 30s, 30s};
  std::optional<detail::fault> cause_;
  detail::clock::time_point failed_at_;
  detail::clock::time_point group_time_;
  std::uint64_t collectives_ = 0;
  std::uint64_t transfers_ = 0;
  std::uint64_t launches_ = 0;
};

}  // namespace verdict_tests
