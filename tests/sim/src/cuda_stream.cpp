// Streams, events and host functions.
#include <algorithm>

#include "call.hpp"
#include "machine.hpp"
#include "stream.hpp"

namespace ncclpp::sim::detail {
namespace {

constexpr int greatest_priority = -5;

cudaError_t create_stream(const char* name, cudaStream_t* handle, unsigned flags, int priority) {
  return cuda_call(name, [&] {
    require(handle != nullptr && flags <= cudaStreamNonBlocking);
    auto stream = std::make_shared<stream_state>();
    stream->device = current_context();
    stream->blocking = flags == cudaStreamDefault;
    stream->priority = std::clamp(priority, greatest_priority, 0);
    const std::uintptr_t spare = std::exchange(machine().spare_stream_handle, 0);
    const std::uintptr_t id = spare != 0 ? spare : stream->id;
    machine().streams[id] = std::move(stream);
    *handle = to_handle<cudaStream_t>(id);
  });
}

/// For the calls that are illegal on a capturing stream.
stream_ptr uncaptured_stream(cudaStream_t handle) {
  stream_ptr stream = use_stream(handle);
  if (stream->capture) break_capture(*stream->capture, cudaErrorStreamCaptureUnsupported);
  return stream;
}

void enqueue_host_function(cudaStream_t handle, std::function<void()> function) {
  submit(use_stream(handle), [function = std::move(function), running = task{}]() mutable {
    return running.run(SIZE_MAX, [function] {
      inside_flag() = false;
      function();
      inside_flag() = true;
    });
  });
}

cudaError_t create_event(const char* name, cudaEvent_t* handle, unsigned flags) {
  return cuda_call(name, [&] {
    require(handle != nullptr && flags <= (cudaEventBlockingSync | cudaEventDisableTiming));
    auto event = std::make_shared<event_state>();
    event->device = current_context();
    event->timed = (flags & cudaEventDisableTiming) == 0;
    const std::uintptr_t id = next_id();
    machine().events[id] = std::move(event);
    *handle = to_handle<cudaEvent_t>(id);
  });
}

std::shared_ptr<event_state> find_event(cudaEvent_t handle) {
  const auto found = machine().events.find(to_id(handle));
  if (found != machine().events.end()) return found->second;
  if (handle != nullptr) misuse("the event is destroyed, or never existed");
  throw cuda_failure{cudaErrorInvalidResourceHandle};
}

/// For the calls that look at an event from the host.
std::shared_ptr<event_state> observed_event(cudaEvent_t handle) {
  current_context();
  auto event = find_event(handle);
  context_of(event->device);
  if (const auto& capture = event->point.capture) {
    require(!capture->ended);
    break_capture(*capture, cudaErrorCapturedEvent);
  }
  forbid_during_capture();
  return event;
}

/// Gives the marker a time, and returns the work that sets it.
poll_function stamp(marker& point) {
  point.time = std::make_shared<std::optional<clock::time_point>>();
  return [time = point.time] {
    *time = clock::now();
    return true;
  };
}

cudaError_t record_event(const char* name, cudaEvent_t handle, cudaStream_t on, unsigned flags) {
  return cuda_call(name, [&] {
    const auto stream = use_stream(on);
    const auto event = find_event(handle);
    require(event->device == stream->device, cudaErrorInvalidResourceHandle);
    if (flags == cudaEventRecordExternal) {
      require(stream->capture != nullptr, cudaErrorIllegalState);
      return submit_factory(stream, [event] { return stamp(event->point = {}); });
    }
    marker timing;
    if (event->timed && !stream->capture) submit(stream, stamp(timing));
    event->point = mark(stream);
    event->point.time = timing.time;
  });
}

/// A query that finds work pending also runs it, so that a loop of queries makes progress.
template <class Ready>
cudaError_t query(const char* name, const Ready& is_ready) {
  bool ready = false;
  const cudaError_t code = cuda_call(name, [&] {
    ready = is_ready();
    if (!ready) settle();
  });
  return code == cudaSuccess && !ready ? cudaErrorNotReady : code;
}

}  // namespace

NCCLPP_SIM_API cudaError_t cudaStreamCreate(cudaStream_t* pStream) {
  return create_stream(__func__, pStream, cudaStreamDefault, 0);
}

NCCLPP_SIM_API cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned flags) {
  return create_stream(__func__, pStream, flags, 0);
}

NCCLPP_SIM_API cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned flags,
                                                        int priority) {
  return create_stream(__func__, pStream, flags, priority);
}

NCCLPP_SIM_API cudaError_t cudaDeviceGetStreamPriorityRange(int* leastPriority,
                                                            int* greatestPriority) {
  return cuda_call(__func__, [&] {
    current_context();
    if (leastPriority != nullptr) *leastPriority = 0;
    if (greatestPriority != nullptr) *greatestPriority = greatest_priority;
  });
}

NCCLPP_SIM_API cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return cuda_call(__func__, [&] {
    const auto state = find_stream(stream, this_thread().device);
    require(machine().streams.erase(to_id(stream)) != 0, cudaErrorInvalidResourceHandle);
    if (machine().reuse_stream_handles) machine().spare_stream_handle = to_id(stream);
    if (state->capture && state->capture->streams.front() == state) end_capture(state->capture);
    context_of(state->device);
  });
}

NCCLPP_SIM_API cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return cuda_call(__func__, [&] {
    const auto state = uncaptured_stream(stream);
    forbid_during_capture();
    synchronize(state);
  });
}

NCCLPP_SIM_API cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return query(__func__, [&] {
    const auto state = uncaptured_stream(stream);
    forbid_during_capture();
    return idle(state);
  });
}

NCCLPP_SIM_API cudaError_t cudaStreamGetId(cudaStream_t hStream, unsigned long long* streamId) {
  return cuda_call(__func__,
                   [&] { store(streamId, uncaptured_stream(hStream)->id / 16 % (1ULL << 48U)); });
}

NCCLPP_SIM_API cudaError_t cudaStreamGetDevice(cudaStream_t hStream, int* device) {
  return cuda_call(__func__, [&] {
    require(machine().driver_version >= 12080, cudaErrorCallRequiresNewerDriver);
    store(device, uncaptured_stream(hStream)->device);
  });
}

NCCLPP_SIM_API cudaError_t cudaStreamGetPriority(cudaStream_t hStream, int* priority) {
  return cuda_call(__func__, [&] { store(priority, use_stream(hStream)->priority); });
}

NCCLPP_SIM_API cudaError_t cudaStreamGetFlags(cudaStream_t hStream, unsigned* flags) {
  return cuda_call(__func__, [&] {
    store(flags, use_stream(hStream)->blocking ? unsigned{cudaStreamDefault}
                                               : unsigned{cudaStreamNonBlocking});
  });
}

NCCLPP_SIM_API cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event,
                                               unsigned flags) {
  return cuda_call(__func__, [&] {
    const auto state = use_stream(stream);
    const auto awaited = find_event(event);
    if (flags != cudaEventWaitExternal) return follow(state, awaited->point);
    require(state->capture != nullptr, cudaErrorIllegalState);
    submit_factory(state, [awaited] {
      return poll_function{[point = awaited->point] { return point.reached(); }};
    });
  });
}

NCCLPP_SIM_API cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn,
                                              void* userData) {
  return cuda_call(__func__, [&] {
    require(fn != nullptr);
    enqueue_host_function(stream, [fn, userData] { fn(userData); });
  });
}

NCCLPP_SIM_API cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback,
                                                 void* userData, unsigned flags) {
  return cuda_call(__func__, [&] {
    require(callback != nullptr && flags == 0);
    uncaptured_stream(stream);
    enqueue_host_function(stream, [=] { callback(stream, cudaSuccess, userData); });
  });
}

NCCLPP_SIM_API cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return create_event(__func__, event, cudaEventDefault);
}

NCCLPP_SIM_API cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return create_event(__func__, event, flags);
}

NCCLPP_SIM_API cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return cuda_call(__func__, [&] {
    const int device = find_event(event)->device;
    machine().events.erase(to_id(event));
    context_of(device);
  });
}

NCCLPP_SIM_API cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return record_event(__func__, event, stream, cudaEventRecordDefault);
}

NCCLPP_SIM_API cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream,
                                                    unsigned flags) {
  return record_event(__func__, event, stream, flags);
}

NCCLPP_SIM_API cudaError_t cudaEventQuery(cudaEvent_t event) {
  return query(__func__, [&] { return observed_event(event)->point.reached(); });
}

NCCLPP_SIM_API cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return cuda_call(__func__, [&] {
    const event_state awaited = *observed_event(event);
    wait([&] { return awaited.point.reached() || device_at(awaited.device).fault != cudaSuccess; });
    context_of(awaited.device);
  });
}

NCCLPP_SIM_API cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  return query(__func__, [&] {
    const auto first = observed_event(start);
    const auto last = observed_event(end);
    require(first->timed && last->timed && first->point.time && last->point.time &&
                first->device == last->device,
            cudaErrorInvalidResourceHandle);
    const auto& from = *first->point.time;
    const auto& to = *last->point.time;
    if (!from || !to) return false;
    store(ms, std::chrono::duration<float, std::milli>{*to - *from}.count());
    return true;
  });
}

}  // namespace ncclpp::sim::detail
