#include "stream.hpp"

#include <algorithm>

#include "call.hpp"
#include "machine.hpp"

namespace ncclpp::sim::detail {
namespace {

// A thread that enqueues faster than the engine drains runs the queue itself at this depth.
constexpr std::uint64_t queue_batch = 512;

void push(const stream_ptr& stream, poll_function work) {
  if (stream->queue.empty()) machine().busy_streams.push_back(stream);
  stream->queue.push_back(std::move(work));
  kick();
  if (++stream->submitted % queue_batch == 0) settle();
}

void push_wait(const stream_ptr& stream, const marker& point) {
  if (point.reached() || point.stream == stream) return;
  push(stream, [point] { return point.reached(); });
}

/// The unfinished work that the stream must follow because it, or the other, is the legacy stream.
std::vector<marker> implied_by_legacy(const stream_state& stream) {
  std::vector<marker> points;
  if (!stream.blocking) return points;
  for (const stream_ptr& other : machine().busy_streams) {
    if (other->device == stream.device && other->blocking && other->legacy != stream.legacy) {
      points.push_back({other, other->submitted});
    }
  }
  return points;
}

/// Prepares a stream for one more piece of work.
void admit(const stream_ptr& stream) {
  const cudaError_t fault = device_at(stream->device).fault;
  require(fault == cudaSuccess, fault);
  if (stream->capture) {
    require(!stream->capture->invalidated, cudaErrorStreamCaptureInvalidated);
    return;
  }
  if (capture_state* capture = implicit_capture(*stream)) {
    break_capture(*capture, cudaErrorStreamCaptureImplicit);
  }
  for (const marker& point : implied_by_legacy(*stream)) push_wait(stream, point);
}

stream_ptr special_stream(stream_ptr& slot, int device, bool legacy) {
  if (!slot) {
    slot = std::make_shared<stream_state>();
    slot->device = device;
    slot->legacy = legacy;
  }
  return slot;
}

void drop_work(stream_state& stream) {
  stream.queue.clear();
  stream.completed = stream.submitted;
}

}  // namespace

stream_ptr find_stream(cudaStream_t handle, int device) {
  if (handle == nullptr) handle = per_thread_default() ? cudaStreamPerThread : cudaStreamLegacy;
  if (handle == cudaStreamLegacy) {
    return special_stream(device_at(device).legacy_stream, device, true);
  }
  if (handle == cudaStreamPerThread) {
    return special_stream(this_thread().own_streams[device], device, false);
  }
  const auto found = machine().streams.find(to_id(handle));
  if (found != machine().streams.end()) return found->second;
  misuse("the stream is destroyed, or never existed");
  throw cuda_failure{cudaErrorInvalidResourceHandle};
}

stream_ptr use_stream(cudaStream_t handle) {
  stream_ptr stream = find_stream(handle, current_context());
  context_of(stream->device);
  return stream;
}

void submit(const stream_ptr& stream, poll_function work) {
  if (stream->capture) return submit_factory(stream, [work = std::move(work)] { return work; });
  admit(stream);
  push(stream, std::move(work));
}

void submit_factory(const stream_ptr& stream, work_factory make) {
  admit(stream);
  if (!stream->capture) return push(stream, make());
  std::vector<graph_node>& nodes = stream->capture->nodes;
  nodes.push_back({std::move(make), std::move(stream->frontier)});
  stream->frontier = {nodes.size() - 1};
}

marker mark(const stream_ptr& stream) {
  admit(stream);
  if (stream->capture) return {nullptr, 0, stream->capture, stream->frontier};
  return {stream, stream->submitted};
}

void follow(const stream_ptr& stream, const marker& point) {
  admit(stream);
  if (!point.capture) {
    if (!stream->capture) return push_wait(stream, point);
    if (point.stream) break_capture(*stream->capture, cudaErrorStreamCaptureIsolation);
    return;
  }
  require(!point.capture->ended);
  if (stream->legacy) break_capture(*point.capture, cudaErrorStreamCaptureImplicit);
  if (!stream->capture) {
    stream->capture = point.capture;
    point.capture->streams.push_back(stream);
  } else if (stream->capture != point.capture) {
    point.capture->invalidated = true;
    break_capture(*stream->capture, cudaErrorStreamCaptureMerge);
  }
  stream->frontier.insert(point.frontier.begin(), point.frontier.end());
}

void synchronize(const stream_ptr& stream) {
  const marker point = mark(stream);
  if (!point.reached()) wait([&] { return point.reached(); });
  context_of(stream->device);
}

bool idle(const stream_ptr& stream) {
  if (capture_state* capture = implicit_capture(*stream)) {
    break_capture(*capture, cudaErrorStreamCaptureImplicit);
  }
  return stream->queue.empty() && (!stream->legacy || implied_by_legacy(*stream).empty());
}

poll_function drained(int device) {
  std::vector<marker> points;
  for (const stream_ptr& stream : machine().busy_streams) {
    if (stream->device == device) points.push_back({stream, stream->submitted});
  }
  return [points = std::move(points)] {
    return std::all_of(points.begin(), points.end(), [](const marker& p) { return p.reached(); });
  };
}

bool run_streams() {
  std::vector<stream_ptr>& busy = machine().busy_streams;
  bool moved = false;
  for (const stream_ptr& stream : busy) {
    const device_state& device = device_at(stream->device);
    const std::uint64_t before = stream->completed;
    while (!stream->queue.empty() && device.fault == cudaSuccess && stream->queue.front()()) {
      stream->queue.pop_front();
      ++stream->completed;
    }
    if (device.fault != cudaSuccess) drop_work(*stream);
    moved = moved || stream->completed != before;
  }
  busy.erase(
      std::remove_if(busy.begin(), busy.end(), [](const auto& s) { return s->queue.empty(); }),
      busy.end());
  return moved;
}

void drop_all_work() {
  for (const stream_ptr& stream : machine().busy_streams) drop_work(*stream);
  for (const auto& capture : machine().captures) {
    capture->streams.clear();
    capture->nodes.clear();
  }
}

void break_capture(capture_state& capture, cudaError_t code) {
  capture.invalidated = true;
  throw cuda_failure{code};
}

void forbid_during_capture() {
  const thread_state& thread = this_thread();
  if (thread.capture_mode == cudaStreamCaptureModeRelaxed) return;
  bool barred = false;
  for (const auto& capture : machine().captures) {
    const bool bars = capture->thread == thread.id
                          ? capture->mode != cudaStreamCaptureModeRelaxed
                          : capture->mode == cudaStreamCaptureModeGlobal &&
                                thread.capture_mode == cudaStreamCaptureModeGlobal;
    if (bars) barred = capture->invalidated = true;
  }
  require(!barred, cudaErrorStreamCaptureUnsupported);
}

capture_state* implicit_capture(const stream_state& stream) {
  if (!stream.legacy) return nullptr;
  for (const auto& capture : machine().captures) {
    for (const stream_ptr& member : capture->streams) {
      if (member->blocking && member->device == stream.device) return capture.get();
    }
  }
  return nullptr;
}

}  // namespace ncclpp::sim::detail
