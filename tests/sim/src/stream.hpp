// Streams, the points in them that events mark, and capture.
#pragma once

#include <deque>
#include <optional>
#include <set>
#include <vector>

#include "core.hpp"

namespace ncclpp::sim::detail {

struct stream_state;
using stream_ptr = std::shared_ptr<stream_state>;

/// Makes a piece of work afresh for each launch.
using work_factory = std::function<poll_function()>;

struct graph_node {
  work_factory make;
  std::set<std::size_t> after;  ///< earlier nodes
};

struct capture_state {
  std::uintptr_t id = next_id();
  std::uintptr_t thread = 0;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  bool invalidated = false;
  bool ended = false;
  std::vector<stream_ptr> streams;  ///< the origin first
  std::vector<graph_node> nodes;
};

struct stream_state {
  std::uintptr_t id = next_id();
  int device = 0;
  int priority = 0;
  bool blocking = true;  ///< ordered against the legacy stream
  bool legacy = false;

  std::deque<poll_function> queue;
  std::uint64_t submitted = 0;
  std::uint64_t completed = 0;

  std::shared_ptr<capture_state> capture;
  std::set<std::size_t> frontier;  ///< the nodes that the next captured one follows
};

/// A point in a stream or in a capture. The default one has been reached.
struct marker {
  stream_ptr stream{};
  std::uint64_t ticket = 0;
  std::shared_ptr<capture_state> capture{};
  std::set<std::size_t> frontier{};
  /// When the point was reached, for an event that is timed or is recorded by a graph.
  std::shared_ptr<std::optional<clock::time_point>> time{};

  [[nodiscard]] bool reached() const {
    return stream ? stream->completed >= ticket : !time || time->has_value();
  }
};

struct event_state {
  int device = 0;
  bool timed = true;
  marker point;
};

/// Resolves a handle, taking the special ones to mean those of `device`.
stream_ptr find_stream(cudaStream_t handle, int device);
/// Resolves a handle for a runtime call: makes the current context, and throws sticky faults.
stream_ptr use_stream(cudaStream_t handle);

/// Appends work to the stream, or to its capture.
void submit(const stream_ptr& stream, poll_function work);
void submit_factory(const stream_ptr& stream, work_factory make);
marker mark(const stream_ptr& stream);
/// Makes later work on the stream wait for the point.
void follow(const stream_ptr& stream, const marker& point);
/// Blocks until the stream is idle. Throws its device's fault.
void synchronize(const stream_ptr& stream);
bool idle(const stream_ptr& stream);
/// A poll that finishes once all work now on the device has.
poll_function drained(int device);
/// The same, but as cudaDeviceSynchronize it breaks a capture on the device, and then throws.
poll_function synchronize_device(int device);

/// Advances every stream as far as it can go. Returns whether any moved.
bool run_streams();
void drop_all_work();

/// Takes every stream out of the capture, and returns its nodes.
std::vector<graph_node> end_capture(std::shared_ptr<capture_state> capture);
/// Invalidates the capture and throws.
[[noreturn]] void break_capture(capture_state& capture, cudaError_t code);
/// For a "potentially unsafe" call: throws if the thread's capture mode bars it now.
void forbid_during_capture();
/// The capture that using this stream would implicitly join, if it is the legacy stream.
capture_state* implicit_capture(const stream_state& stream);

}  // namespace ncclpp::sim::detail
