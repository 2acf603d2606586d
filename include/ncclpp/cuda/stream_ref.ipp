#pragma once

#include <ncclpp/core/failure_registry.hpp>
#include <ncclpp/cuda/driver_contexts.hpp>
#include <ncclpp/cuda/stream_ref.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_INLINE owned_stream::~owned_stream() {
  if (handle == nullptr || released || in_forked_child()) return;
  failures().forget(id);
  release_on(cuda, device, [this] { return cuda.cudaStreamDestroy(handle); });
}

NCCLPP_INLINE stream_id stream_info::identify() const noexcept {
  stream_id found = id;
  if (found != unknown_stream) return found;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (!succeeded(cuda(), cuda().cudaStreamIsCapturing(handle, &status))) return found;
  if (status != cudaStreamCaptureStatusNone) return found;
  return succeeded(cuda(), cuda().cudaStreamGetId(handle, &found)) ? found : unknown_stream;
}

NCCLPP_INLINE void check_waitable(const stream_info& stream, const error_context& context) {
  refuse_inside_group(context);
  if (!is_capturing(stream.cuda(), stream.handle, context)) return;
  refuse(context, "this waits, and the stream is being captured, so its work does not run yet");
}

NCCLPP_INLINE stream_info inspect(cudaStream_t handle) noexcept {
  stream_info found;
  if (handle != nullptr) found.handle = handle;
  if (found.is_implicit()) return found;
  const any_context query;
  const cuda_table& cuda = found.cuda();
  found.id = found.identify();
  if (found.id == unknown_stream) return found;
  static const bool tells_device = [&] {
    int runtime = 0;
    return succeeded(cuda, cuda.cudaRuntimeGetVersion(&runtime)) && runtime >= 12080 &&
           &weak_cudaStreamGetDevice != nullptr;
  }();
  if (tells_device && !succeeded(cuda, weak_cudaStreamGetDevice(handle, &found.device))) {
    found.device = -1;
  }
  return found;
}

NCCLPP_INLINE void finish_wait(const stream_info& stream, cudaError_t code, const char* call,
                               const error_context& context) {
  if (failures().any()) {
    succeeded(stream.cuda(), code);
    failures().throw_if_failed(stream.identify());
  }
  check(stream.cuda(), code, call, context);
}

NCCLPP_INLINE void synchronize(const stream_info& stream, const error_context& context) {
  const failure_registry::wait_scope waiting{failures()};
  if (failures().any()) failures().throw_if_failed(stream.identify());
  const relaxed_capture relaxed{stream.cuda()};
  finish_wait(stream, stream.cuda().cudaStreamSynchronize(stream.handle), "cudaStreamSynchronize",
              context);
}

}  // namespace detail

NCCLPP_INLINE void stream_ref::synchronize(call_site where) const {
  const error_context context{"synchronize", where, -1, state_.device};
  const detail::device_scope scope{state_.cuda(), state_.device, context};
  detail::check_waitable(state_, context);
  detail::synchronize(state_, context);
}

NCCLPP_INLINE bool stream_ref::done(call_site where) const {
  const error_context context{"done", where, -1, state_.device};
  const detail::device_scope scope{state_.cuda(), state_.device, context};
  detail::check_waitable(state_, context);
  const detail::relaxed_capture relaxed{state_.cuda()};
  const cudaError_t code = state_.cuda().cudaStreamQuery(state_.handle);
  detail::finish_wait(state_, code == cudaErrorNotReady ? cudaSuccess : code, "cudaStreamQuery",
                      context);
  return code == cudaSuccess;
}

NCCLPP_INLINE void stream_ref::wait_for(stream_ref other, call_site where) const {
  const error_context context{"wait_for", where, -1, state_.device};
  const detail::stream_info& source = other.state_;
  const detail::cuda_table& cuda = state_.cuda();
  const detail::device_scope scope{cuda, source.device >= 0 ? source.device : state_.device,
                                   context};
  cudaEvent_t event = nullptr;
  NCCLPP_CALL(cuda, context, cudaEventCreateWithFlags, &event, cudaEventDisableTiming);
  const detail::at_scope_exit destroy{
      [&] { detail::succeeded(cuda, cuda.cudaEventDestroy(event)); }};
  NCCLPP_CALL(cuda, context, cudaEventRecord, event, source.handle);
  const bool captured = detail::is_capturing(cuda, source.handle, context);
  follow(event, captured ? detail::unknown_stream : source.identify(), detail::clock::now(),
         context);
}

NCCLPP_INLINE int stream_ref::priority(call_site where) const {
  const error_context context{"priority", where, -1, state_.device};
  const detail::device_scope scope{state_.cuda(), state_.device, context};
  int found = 0;
  NCCLPP_CALL(state_.cuda(), context, cudaStreamGetPriority, state_.handle, &found);
  return found;
}

NCCLPP_INLINE void stream_ref::follow(cudaEvent_t event, detail::stream_id source,
                                      detail::clock::time_point as_of,
                                      const error_context& context) const {
  NCCLPP_CALL(state_.cuda(), context, cudaStreamWaitEvent, state_.handle, event, 0U);
  if (source == detail::unknown_stream) return;
  detail::failures().note_dependency(state_.identify(), source, as_of);
}

NCCLPP_END_NAMESPACE
