#pragma once

/// \file
/// NCCL would fail a whole group for a transfer to the rank itself that has no partner.

#include <ncclpp/comm/comm_state.hpp>

#include <cstddef>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Follows a group's transfers to the rank itself. Mostly each is followed by its partner, and then
/// the group needs no check_self_transfers.
class self_pairing {
 public:
  void add(const pending_call& call) noexcept {
    if (!open_) {
      kind_ = call.kind;
      type_ = call.type;
      count_ = call.count;
    } else if (call.kind == kind_ || call.type != type_ || call.count != count_) {
      doubtful_ = true;
    }
    open_ = !open_;
  }

  /// Some of what was added is gone again.
  void doubt() noexcept { doubtful_ = true; }

  [[nodiscard]] bool all_paired() const noexcept { return !open_ && !doubtful_; }

 private:
  // The transfer that waits for its partner, if `open_`.
  std::size_t count_ = 0;
  call_kind kind_ = {};
  datatype type_ = {};
  bool open_ = false;
  bool doubtful_ = false;
};

/// Pairs sends with receives in order, as NCCL does.
NCCLPP_COLD inline void check_self_transfers(const comm_state& comm,
                                             const std::vector<pending_call>& calls) {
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

}  // namespace detail
NCCLPP_END_NAMESPACE
