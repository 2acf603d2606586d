#pragma once

#include <ncclpp/core/failure_registry.hpp>
#include <ncclpp/cuda/event.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_INLINE bool ask_event(const cuda_table& cuda, const event_state& event,
                             cudaError_t (*question)(cudaEvent_t), const char* name,
                             const error_context& context) {
  refuse_inside_group(context);
  if (event.captured) refuse(context, "the event was last recorded in a capture");
  const device_scope scope{cuda, event.device, context};
  const relaxed_capture relaxed{cuda};
  const failure_registry::wait_scope waiting{failures()};
  const cudaError_t code = question(event.handle);
  if (code != cudaErrorNotReady) succeeded(cuda, code);
  failures().throw_if_failed(event.stream, event.time);
  if (code != cudaErrorNotReady) check(cuda, code, name, context);
  return code == cudaSuccess;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
