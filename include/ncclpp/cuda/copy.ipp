#pragma once

#include <ncclpp/core/failure_registry.hpp>
#include <ncclpp/cuda/copy.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The GPU whose default stream is meant, and on which to make the call.
inline int device_for(const stream_info& stream, int first, int second = anywhere) noexcept {
  if (stream.device >= 0) return stream.device;
  return first >= 0 ? first : second;
}

NCCLPP_INLINE void copy_memory(const memory_view& in, const memory_view& out,
                               const stream_info& stream, const error_context& context) {
  check_not_moved(in.location, "the input", context);
  check_not_moved(out.location, "the output", context);
  check_compatible(in, out, context);
  if (in.size != out.size) {
    refuse<size_error>(context, "input has ", in.size, " elements, output ", out.size);
  }
  if (in.size == 0 || in.data == out.data) return;
  if (in.data == nullptr || out.data == nullptr) refuse<pointer_error>(context, "null pointer");
  if (in.range().overlaps(out.range())) refuse<overlap_error>(context, "input and output overlap");

  const cuda_table& cuda = stream.cuda();
  const device_scope scope{cuda, device_for(stream, in.location, out.location), context};
  const bool captured = is_capturing(cuda, stream.handle, context);
  const failure_registry::wait_scope waiting{failures()};
  // Pool memory needs the peer form, which cannot be captured.
  if (in.location >= 0 && out.location >= 0 && in.location != out.location && !captured) {
    NCCLPP_CALL(cuda, context, cudaMemcpyPeerAsync, out.data, out.location, in.data, in.location,
                in.bytes(), stream.handle);
  } else {
    NCCLPP_CALL(cuda, context, cudaMemcpyAsync, out.data, in.data, in.bytes(), cudaMemcpyDefault,
                stream.handle);
  }
  // Afterwards, because a copy to pageable memory has waited for the stream.
  if (captured || !failures().any()) return;
  failures().throw_if_failed(stream.identify());
  failures().throw_if_failed(in.range());
}

NCCLPP_INLINE void zero_memory(const memory_view& out, const stream_info& stream,
                               const error_context& context) {
  check_not_moved(out.location, "the buffer", context);
  check_compatible(out, out, context);
  if (out.size == 0) return;
  const device_scope scope{stream.cuda(), device_for(stream, out.location), context};
  NCCLPP_CALL(stream.cuda(), context, cudaMemsetAsync, out.data, 0, out.bytes(), stream.handle);
}

NCCLPP_INLINE void read_back(const memory_view& in, void* host, const stream_info& stream,
                             const error_context& context) {
  check_not_moved(in.location, "the buffer", context);
  const cuda_table& cuda = stream.cuda();
  const device_scope scope{cuda, device_for(stream, in.location), context};
  check_waitable(stream, context);
  const failure_registry::wait_scope waiting{failures()};
  // A copy to pageable memory would block inside CUDA, where it can hold up other threads.
  synchronize(stream, context);
  if (in.size != 0) {
    const relaxed_capture relaxed{cuda};
    NCCLPP_CALL(cuda, context, cudaMemcpyAsync, host, in.data, in.bytes(), cudaMemcpyDefault,
                stream.handle);
    synchronize(stream, context);
  }
  failures().throw_if_failed(in.range());
}

}  // namespace detail
NCCLPP_END_NAMESPACE
