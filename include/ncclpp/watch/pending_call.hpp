#pragma once

#include <ncclpp/core/factor.hpp>
#include <ncclpp/cuda/stream_ref.hpp>
#include <ncclpp/watch/peer_channel.hpp>

#include <cstddef>
#include <cstdint>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// A call that has passed its checks, with all that NCCL needs to make it.
struct pending_call : noted_call {
  // NOLINTNEXTLINE(modernize-use-equals-default): a vector would then zero all of it first.
  pending_call() noexcept {}

  const void* in = nullptr;
  void* out = nullptr;
  std::size_t out_bytes = 0;
  stream_info stream;
  factor scale;
  bool composite = false;   ///< Only its parts, which follow it, go to NCCL.
  std::uint32_t order = 0;  ///< Its place in its group.
};

/// Consecutive calls on one communicator.
struct call_range {
  pending_call* first = nullptr;
  std::size_t size = 0;

  [[nodiscard]] pending_call* begin() const noexcept { return first; }
  [[nodiscard]] pending_call* end() const noexcept { return first + size; }
};

inline pending_call call_without_data(call_kind kind, call_site where) noexcept {
  pending_call call;
  call.kind = kind;
  call.where = where;
  return call;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
