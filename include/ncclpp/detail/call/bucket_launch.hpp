#pragma once

/// \file
/// How a bucket's call reaches the GPU. It is one pending_call, always in a group. Its launch
/// function packs and makes NCCL's calls, and it is unpacked once NCCL's group has ended.

#include <ncclpp/collectives/all_reduce.hpp>
#include <ncclpp/collectives/broadcast.hpp>
#include <ncclpp/detail/call/tensor_list.hpp>
#include <ncclpp/detail/cuda/copy_kernel.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// A plan with its addresses. The call's pending_call::in points to it.
struct bucket_launch {
  /// The memory of one of NCCL's calls.
  struct segment {
    char* data;
    std::size_t bytes;
    datatype type;
  };

  array_view<const segment> in_place;
  array_view<const segment> packed;     ///< One for each type, one after the other.
  array_view<const copy_piece> pieces;  ///< In GPU memory.
  copy_kernel kernel;

  static const bucket_launch& of(const pending_call& call) noexcept {
    return *static_cast<const bucket_launch*>(call.in);
  }

  /// Packs what the call reads, or unpacks what it writes.
  void copy(comm_state& comm, const pending_call& call, bool packs) const {
    const byte_range used = packs ? call.memory.read : call.memory.written;
    if (pieces.size() == 0 || used.list() == nullptr) return;
    const error_context context = comm.context(name_of(call.kind), call.where);
    // The runtime gives a thread its context on first use, and the driver does not.
    if (driver_contexts::get().thread_is_unbound()) {
      NCCLPP_CALL(comm.api, context, cudaSetDevice, comm.device);
    }
    check(comm.api, kernel.launch(pieces, packed.first->data, packs, call.stream_handle),
          "launching the bucket's copy kernel", context);
  }
};

/// Packs, and passes each of NCCL's calls to `launch`, as a call on one buffer.
inline ncclResult_t launch_bucket(comm_state& comm, const pending_call& c, launch_function launch) {
  const bucket_launch& bucket = bucket_launch::of(c);
  bucket.copy(comm, c, /*packs=*/true);
  // Types do not matter to a broadcast, so all that is packed goes in one.
  const bool typed = c.kind == call_kind::all_reduce;
  pending_call one = c;
  ncclResult_t result = ncclSuccess;
  const auto launch_segment = [&](const bucket_launch::segment& each) {
    const datatype type = typed ? each.type : datatype::uint8;
    one.in = one.out = each.data;
    one.count = each.bytes / size_of(type);
    one.nccl_type = static_cast<ncclDataType_t>(type);
    if (!is_error(result)) result = launch(comm, one);
  };
  std::size_t packed = 0;
  for (const bucket_launch::segment& each : bucket.packed) {
    if (typed) launch_segment(each);
    packed += each.bytes;
  }
  if (!typed && packed != 0) launch_segment({bucket.packed.first->data, packed, datatype::uint8});
  for (const bucket_launch::segment& each : bucket.in_place) launch_segment(each);
  return result;
}

inline ncclResult_t launch_bucket_all_reduce(comm_state& comm, const pending_call& c) {
  return launch_bucket(comm, c, launch_all_reduce);
}

inline ncclResult_t launch_bucket_broadcast(comm_state& comm, const pending_call& c) {
  return launch_bucket(comm, c, launch_broadcast);
}

/// All buckets of a group are packed before any of its calls runs, and unpacked after all have. So
/// another call on the same memory would miss a bucket's result, or lose its own.
inline void refuse_overlaps_with_buckets(batch_range batches) {
  const auto check_against_others = [&](const comm_state& comm, const pending_call& bucket) {
    for (const batch& b : batches) {
      if (b.comm->device != comm.device) continue;
      for (const pending_call& other : b.calls) {
        const bool checked =
            tensor_list::of(other.memory) != nullptr && other.order >= bucket.order;
        if (checked || !bucket.memory.conflicts(other.memory)) continue;
        refuse<overlap_error>(comm.context(name_of(bucket.kind), bucket.where), "the call at ",
                              other.where,
                              " in the same group uses one of the bucket's tensors. Put them in "
                              "two groups");
      }
    }
  };
  for (const batch& b : batches) {
    for (const pending_call& call : b.calls) {
      if (tensor_list::of(call.memory) != nullptr) check_against_others(*b.comm, call);
    }
  }
}

inline void unpack_buckets(batch_range batches, device_scope& gpu) {
  for (const batch& b : batches) {
    for (const pending_call& call : b.calls) {
      if (call.memory.written.list() == nullptr) continue;
      if (!gpu.is_on(b.comm->device)) gpu.enter(b.comm->device, context_of(b));
      bucket_launch::of(call).copy(*b.comm, call, /*packs=*/false);
    }
  }
}

inline constexpr group_steps bucket_steps{refuse_overlaps_with_buckets, unpack_buckets};
inline constexpr call_descriptor bucket_all_reduce_call{call_kind::all_reduce,
                                                        launch_bucket_all_reduce};
inline constexpr call_descriptor bucket_broadcast_call{call_kind::broadcast,
                                                       launch_bucket_broadcast};

}  // namespace detail
NCCLPP_END_NAMESPACE
