#pragma once

/// \file
/// What a communicator has been asked to do, and how much of that is known to be done.

#include <ncclpp/detail/call/comm_state.hpp>
#include <ncclpp/detail/runtime/graph_calls.hpp>
#include <ncclpp/detail/runtime/marker_table.hpp>
#include <ncclpp/detail/runtime/peer_channel.hpp>
#include <ncclpp/detail/runtime/unmarked_calls.hpp>
#include <ncclpp/detail/runtime/world_member.hpp>

#include <algorithm>
#include <memory>
#include <mutex>
#include <new>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// A call that has not been seen to finish.
struct unfinished_call {
  noted_call call;
  clock::time_point since;  ///< When it was made, or when anything was last seen to finish.
  call_progress progress = call_progress::unknown;
  stream_id stream = unknown_stream;
};

/// Thread-safe, except that the functions in the first section need the communicator's call lock.
/// Its mutex is never held across a CUDA call, so the watchdog can always read it.
class call_tracker {
 public:
  call_tracker(comm_state& comm, std::size_t history_size) noexcept
      : comm_(comm), recorder_(history_size) {}

  /// Gets every call, for comparing with the other ranks. Set before the first, or left null.
  peer_channel* channel = nullptr;
  world_member* member = nullptr;  ///< Set before the first call.

  // For the thread that holds the call lock

  /// The host is about to make these calls.
  void begin(call_range calls, clock::time_point now) {
    calls.first->starts_batch = true;
    calls.first->time = now;
    while (!queue_.begin(calls)) make_room(calls.size());
  }

  /// The host has made them, and recorded their markers.
  void end() noexcept { queue_.end(); }

  [[gnu::always_inline]] void prefetch() const noexcept { queue_.prefetch(); }

  /// Empties the queue, and makes sure that it can take `count` calls.
  NCCLPP_COLD void make_room(std::size_t count) {
    const update_lock lock{*this};
    queue_.rewind(count);
  }

  /// Whether add_stream can be skipped, because this was the last stream that it was given.
  [[nodiscard]] bool is_latest_stream(stream_id stream) const noexcept {
    return stream == latest_stream_;
  }

  /// Lists a stream, with its owner if it is one of ncclpp's. One that is `permanent` stays listed,
  /// for calls that ncclpp cannot see.
  void add_stream(stream_id stream, const owned_stream* owner, bool permanent = false) {
    const update_lock lock{*this};
    stream_progress& added = streams_.of(stream);
    if (owner != nullptr && added.owner.expired()) added.owner = owner->self;
    added.permanent = added.permanent || permanent;
    latest_stream_ = stream;
  }

  /// Makes is_latest_stream false for every stream.
  void forget_latest_stream() noexcept { latest_stream_ = no_stream; }

  /// Says whether the call in progress is also going onto a stream that gets no marker.
  void set_issuing(stream_id stream, bool issuing) {
    const update_lock lock{*this};
    if (!failed()) streams_.of(stream).issuing = issuing;
  }

  /// The first of the calls in progress, with its number.
  [[nodiscard]] NCCLPP_COLD call_record current() noexcept {
    const update_lock lock{*this};
    return static_cast<const call_record&>(*queue_.front().first);
  }

  /// Adds the streams that have had calls since they were last waited for. Returns false if one of
  /// them must not be touched, because the program may have destroyed it.
  bool take_unwaited(lean_vector<std::shared_ptr<owned_stream>>& streams) {
    const update_lock lock{*this};
    bool complete = !std::exchange(streams_.lost_unwaited, false);
    for (stream_progress& each : streams_) {
      if (!std::exchange(each.unwaited, false)) continue;
      std::shared_ptr<owned_stream> alive = each.owner.lock();
      if (alive != nullptr && !alive->released) {
        streams.push_back(std::move(alive));
      } else {
        complete = false;
      }
    }
    return complete;
  }

  void note_waited(stream_id stream) {
    const update_lock lock{*this};
    streams_.of(stream).unwaited = false;
  }

  /// From now on, keeps the calls that are captured for `graph`, which its launches then make.
  NCCLPP_COLD void add_graph(const graph_state& graph) {
    const update_lock lock{*this};
    graphs_.add_graph(graph);
  }

  /// The calls in progress are deferred: see call/raw_group.hpp.
  NCCLPP_COLD void defer(call_range calls) {
    const update_lock lock{*this};
    unmarked_.add(calls);
    has_unmarked_ = true;
  }

  /// Adds the streams of the deferred calls, except `known`. Returns false if one of them must not
  /// be touched, because the program may have destroyed it.
  NCCLPP_COLD bool deferred_streams(lean_vector<std::shared_ptr<owned_stream>>& streams,
                                    stream_id known) {
    const update_lock lock{*this};
    std::size_t found = 0;
    for (const stream_progress& each : streams_) {
      if (!unmarked_.is_on(each.id)) continue;
      std::shared_ptr<owned_stream> alive = each.owner.lock();
      if (each.id != known && (alive == nullptr || alive->released)) continue;
      if (each.id != known) streams.push_back(std::move(alive));
      ++found;
    }
    return found == unmarked_.stream_count();
  }

  /// The markers so far are behind the deferred calls: see unmarked_calls::mark.
  void mark_deferred(bool all) {
    const update_lock lock{*this};
    if (unmarked_.any()) last_work_.last = markers_;
    unmarked_.mark(markers_, all, uses_);
    has_unmarked_ = unmarked_.any();
    if (!failed()) prune_uses();
  }

  /// Makes the next take_unwaited return false, after a wait that took streams and was refused.
  void lose_unwaited() noexcept {
    const update_lock lock{*this};
    streams_.lost_unwaited = true;
  }

  // For any thread

  /// Applies the queued calls. Every function below does this first.
  void update() noexcept { const update_lock lock{*this}; }

  [[nodiscard]] marker_id newest_marker() noexcept {
    const update_lock lock{*this};
    return markers_;
  }

  [[nodiscard]] std::size_t stream_count() noexcept {
    const update_lock lock{*this};
    return streams_.size();
  }

  [[nodiscard]] bool has_unmarked() const noexcept { return has_unmarked_; }

  /// How the deferred calls bear on a use of this stream and memory by the calling thread.
  struct relation {
    bool launched;   ///< See unmarked_calls::have_launched.
    bool on_stream;  ///< Some are on the stream.
    bool conflict;
  };
  [[nodiscard]] NCCLPP_COLD relation deferred_and(stream_id stream,
                                                  const memory_query& access) noexcept {
    const update_lock lock{*this};
    return {unmarked_.have_launched(), unmarked_.is_on(stream), unmarked_.conflict(access)};
  }

  /// A marker to ask CUDA about. Its event is null if there is none.
  struct candidate {
    cudaEvent_t event = nullptr;
    marker_id id = 0;
    cudaEvent_t start = nullptr;
    stream_id stream = unknown_stream;
    clock::time_point time = {};  ///< When its calls were made.
  };

  /// The marker of a stream that `access` must wait for, also after a failure.
  [[nodiscard]] candidate last_conflict(std::size_t stream, const memory_query& access,
                                        stream_id except = unknown_stream) noexcept {
    const update_lock lock{*this};
    const stream_progress& on = streams_[stream];
    if (on.markers.empty() || on.id == except) return {};
    const std::size_t count = count_up_to(on.markers, uses_.last_conflict(access, on.id));
    return count == 0 ? candidate{} : candidate_of(on.markers[count - 1]);
  }

  /// A stream's newest marker, also after a failure.
  [[nodiscard]] candidate newest_on(std::size_t stream) noexcept {
    const update_lock lock{*this};
    const lean_vector<marker>& markers = streams_[stream].markers;
    return markers.empty() ? candidate{} : candidate_of(markers.back());
  }

  /// The newest or the middle one of a stream's markers after `low`, up to and including `high`.
  [[nodiscard]] candidate pick(std::size_t stream, marker_id low, marker_id high,
                               bool newest) noexcept {
    const update_lock lock{*this};
    const lean_vector<marker>& markers = streams_[stream].markers;
    const std::size_t first = count_up_to(markers, low);
    const std::size_t end = count_up_to(markers, high);
    if (failed() || first >= end) return {};
    return candidate_of(markers[newest ? end - 1 : first + (end - first - 1) / 2]);
  }

  /// A stream's oldest marker after `low`, up to and including `high`.
  [[nodiscard]] candidate first_between(std::size_t stream, marker_id low,
                                        marker_id high) noexcept {
    const update_lock lock{*this};
    const lean_vector<marker>& markers = streams_[stream].markers;
    const std::size_t first = count_up_to(markers, low);
    if (failed() || first >= count_up_to(markers, high)) return {};
    return candidate_of(markers[first]);
  }

  /// Says what CUDA answered about the start of that marker's calls.
  void note_progress(std::size_t stream, marker_id id, call_progress progress) noexcept {
    const update_lock lock{*this};
    if (marker* const found = streams_[stream].find(id)) found->progress = progress;
  }

  /// Says how long that marker's calls ran. Only the first answer counts.
  void note_gpu_time(std::size_t stream, marker_id id, std::chrono::nanoseconds time) noexcept {
    const update_lock lock{*this};
    marker* const found = streams_[stream].find(id);
    if (found == nullptr || failed() || std::exchange(found->timed, true)) return;
    recorder_.set_gpu_time(found->calls.first, found->calls.end, time);
    member->waited += time.count();
  }

  /// That marker has been reached. After a failure this is ignored, because an aborted kernel
  /// finishes too.
  void retire(std::size_t stream, marker_id reached) {
    const clock::time_point now = clock::now();
    const update_lock lock{*this};
    lean_vector<marker>& markers = streams_[stream].markers;
    const std::size_t count = count_up_to(markers, reached);
    if (failed() || count == 0) return;
    for (std::size_t i = 0; i < count; ++i) {
      spare_events_.push_back(markers[i].event);
      if (markers[i].start != nullptr) spare_events_.push_back(markers[i].start);
      // A wait is no progress. Otherwise waiting for an idle stream would put off a deadline.
      if (markers[i].calls.first_call.kind != call_kind::wait) last_progress_ = now;
    }
    markers.erase(markers.begin(), markers.begin() + static_cast<std::ptrdiff_t>(count));
    prune_uses();
  }

  /// Moves the events of retired markers to `stock`. `total` is the number that exist.
  void collect_events(lean_vector<cudaEvent_t>& stock, std::size_t total) {
    const update_lock lock{*this};
    for (cudaEvent_t event : spare_events_) stock.push_back(event);
    spare_events_.clear();
    spare_events_.reserve(total);
  }

  /// Whether a marker up to `newest` is still to be retired, on that stream or on any. If a call
  /// could not be tracked, this stays true until the watchdog fails the communicator.
  [[nodiscard]] bool outstanding(marker_id newest, stream_id only = unknown_stream) noexcept {
    const update_lock lock{*this};
    return streams_.has_marker(newest, only) || out_of_memory_;
  }

  /// The markers of the newest call that has any. `first` is 0 if a captured call has come since.
  /// A call that met a failure on the host has none, and gets a range that never finishes.
  [[nodiscard]] marker_range last_work() noexcept {
    const update_lock lock{*this};
    const bool interrupted = on_host_ && latest_.first_call.kind != call_kind::wait;
    const bool lost = failed() && (interrupted || unmarked_.any() || recorder_.end() > failed_at_);
    return lost ? marker_range{any_marker, any_marker} : last_work_;
  }

  /// Whether all those markers have been retired.
  [[nodiscard]] bool has_finished(marker_range call) noexcept {
    const update_lock lock{*this};
    for (const stream_progress& each : streams_) {
      const std::size_t count = count_up_to(each.markers, call.last);
      if (count != 0 && each.markers[count - 1].id >= call.first) return false;
    }
    return call.last <= markers_ && !out_of_memory_;
  }

  [[nodiscard]] bool busy() noexcept {
    const update_lock lock{*this};
    return on_host_ || streams_.oldest_marker() != nullptr;
  }

  struct snapshot {
    std::optional<call_record> last;
    std::optional<unfinished_call> on_gpu;  ///< The oldest.
    std::optional<unfinished_call> on_host;
    bool out_of_memory = false;  ///< Some call could not be tracked.
  };

  [[nodiscard]] snapshot look() noexcept {
    const update_lock lock{*this};
    const auto unfinished = [&](const call_span& calls, call_state state) {
      unfinished_call found{calls.first_call, (std::max)(calls.first_call.time, last_progress_)};
      found.call.state = state;
      return found;
    };
    snapshot seen{recorder_.last(), {}, {}, out_of_memory_};
    if (const marker* first = streams_.oldest_marker()) {
      seen.on_gpu = unfinished(first->calls, call_state::enqueued);
      seen.on_gpu->progress = first->progress;
      seen.on_gpu->stream = first->stream;
    }
    if (on_host_) seen.on_host = unfinished(latest_, call_state::issuing);
    return seen;
  }

  /// Each stream that has unfinished calls, with the latest time at which one may have reached it.
  [[nodiscard]] lean_vector<stream_since> busy_streams() {
    const update_lock lock{*this};
    lean_vector<stream_since> found;
    for (const stream_progress& each : streams_) {
      if (!each.issuing && each.markers.empty()) continue;
      found.push_back({each.id, each.issuing ? clock::now() : each.last_used});
    }
    return found;
  }

  /// Marks the communicator as failed, after which nothing counts as finishing. First it taints the
  /// streams and outputs of the unfinished calls or, with `everything`, of all calls.
  NCCLPP_COLD void mark_failed(const std::shared_ptr<failure>& what, bool everything) {
    // From here on no call is launched, and every call that has been is in the queue.
    comm_.flags |= comm_state::failing_flag;
    const update_lock lock{*this};
    const at_scope_exit publish{[this] { comm_.flags |= comm_state::failed_flag; }};
    failed_at_ = recorder_.end();
    everything = everything || out_of_memory_;

    lean_vector<stream_since> streams;
    for (const stream_progress& each : streams_) {
      if (everything) {
        streams.push_back({each.id, {}});
      } else if (!each.markers.empty()) {
        streams.push_back({each.id, each.markers.front().calls.first_call.time});
      } else if (on_host_ && each.issuing) {
        streams.push_back({each.id, latest_.first_call.time});
      }
    }
    lean_vector<byte_range> outputs;
    const auto add_output = [&](byte_range output) {
      for (const byte_range range : output.parts()) outputs.push_back(range);
    };
    uses_.append_outputs(outputs);
    unmarked_.append_to(streams, outputs);
    if (on_host_ && front_applied_) {
      for (const queued_call& call : calls_made_by(queue_.front())) add_output(call.memory.written);
    }
    for (std::uint64_t i = recorder_.begin(); everything && i != recorder_.end(); ++i) {
      add_output(recorder_[i].output);
    }
    if (everything) recorder_.captured_outputs().append_to(outputs);
    if (everything && comm_.has_kernels()) comm_.regions.append_to(outputs);
    taints().add(what, std::move(streams), std::move(outputs));
  }

  [[nodiscard]] std::vector<call_record> history() {
    std::vector<call_record> calls;
    const update_lock lock{*this};
    for (std::uint64_t i = recorder_.begin(); i != recorder_.end(); ++i) {
      calls.push_back(recorder_[i].call);
      const call_state state = state_of(i);
      calls.back().state = failed() && is_unfinished(state) ? call_state::failed : state;
    }
    return calls;
  }

 private:
  /// Holds the mutex, with everything in the queue applied.
  class update_lock {
   public:
    explicit update_lock(call_tracker& tracker) noexcept : lock_(tracker.mutex_) {
      tracker.apply_queue();
    }

   private:
    std::lock_guard<std::mutex> lock_;
  };

  static constexpr stream_id no_stream = unknown_stream - 1;  // No stream's id, known or not.

  [[nodiscard]] bool failed() const noexcept { return comm_.has_failed(); }

  static candidate candidate_of(const marker& m) noexcept {
    return {m.event, m.id, m.start, m.stream, m.calls.first_call.time};
  }

  void prune_uses() noexcept {
    const auto outstanding = [this](marker_id last, stream_id on) {
      return streams_.has_marker(last, on);
    };
    uses_.prune(outstanding);
    unmarked_.prune(outstanding);
  }

  /// The calls themselves, or those that a graph holds if this is its launch.
  call_queue::batch calls_made_by(call_queue::batch calls) noexcept {
    if (calls.first->kind != call_kind::graph_launch) return calls;
    graph_calls::held* const held = graphs_.find(calls.first->graph);
    if (held == nullptr) return {};
    return {held->calls.data(), held->calls.size()};
  }

  void note_tensors(const queued_call& call) {
    const tensor_list* const tensors = tensor_list::of(call.memory);
    if (tensors != nullptr && channel != nullptr) channel->note_tensors(*tensors);
  }

  /// Other ranks may launch another graph, or make the same calls without one.
  NCCLPP_COLD void note_replayed(call_queue::batch launch) {
    const call_queue::batch held = calls_made_by(launch);
    for (queued_call& call : held) {
      call.time = launch.first->time;
      note_tensors(call);
      // Numbers never go back, and a launch does not advance them.
      call.number = is_transfer(call.kind) && !call.part ? transfers_ : collectives_;
    }
    if (held.size() != 0) channel->note(held.first, held.size(), sizeof(queued_call));
  }

  std::uint64_t number_for(const noted_call& call) noexcept {
    const call_scope scope = traits_of(call.kind).scope;
    if (call.part) return collectives_;
    if (scope == call_scope::collective) return ++collectives_;
    if (scope == call_scope::transfer) return ++transfers_;
    return scope == call_scope::graph_launch ? ++launches_ : 0;
  }

  [[gnu::noinline]] void apply_queue() noexcept {
    for (call_queue::batch calls = queue_.front(); calls.size() != 0; calls = queue_.front()) {
      const bool ended = queue_.has_ended(calls);
      try {
        if (!std::exchange(front_applied_, true)) apply_begin(calls);
        if (ended) apply_end(calls);
      } catch (const std::bad_alloc&) {
        out_of_memory_ = true;  // The watchdog fails the communicator.
      }
      if (!ended) return;
      queue_.pop(calls);
      front_applied_ = false;
    }
  }

  void apply_begin(call_queue::batch calls) {
    for (queued_call& call : calls) {
      call.number = number_for(call);
      call.time = calls.first->time;
      if (const tensor_list* const tensors = tensor_list::of(call.memory)) {
        call.place = tensors->digest;
      } else if (comm_.regions.first != nullptr) {
        comm_.regions.set_place(call);
      }
      note_tensors(call);
    }
    const std::uint64_t first = recorder_.end();
    // Waits would crowd the calls out of the recorder.
    if (calls.first->kind != call_kind::wait && calls.first->kind != call_kind::init) {
      for (const queued_call& call : calls) {
        if (!call.part) recorder_.add(call, call.memory.written);
      }
      if (!failed()) member->note_call(calls.first->time);
      if (channel != nullptr) channel->note(calls.first, calls.size(), sizeof(queued_call));
      if (channel != nullptr && calls.first->kind == call_kind::graph_launch) note_replayed(calls);
    }
    if (calls.first->state == call_state::captured) graphs_.add_captured(calls);
    if (failed()) return;
    latest_ = {static_cast<const noted_call&>(*calls.first), first, recorder_.end()};
    on_host_ = true;
    for (const queued_call& call : calls) {
      if (call.event != nullptr) streams_.of(call.stream).issuing = true;
    }
  }

  void apply_end(call_queue::batch calls) {
    if (failed()) return;
    on_host_ = false;
    const marker_id first = markers_ + 1;
    for (const queued_call& call : calls) {
      if (call.event == nullptr) continue;
      stream_progress& on = streams_.of(call.stream);
      on.issuing = false;
      on.last_used = call.time;
      on.unwaited = on.unwaited || call.kind != call_kind::wait;
      const bool follows_call =
          call.start == nullptr && call.kind != call_kind::wait && comm_.size > 1;
      on.markers.push_back({latest_, call.event, ++markers_, call.start, call.stream,
                            follows_call ? call_progress::reached : call_progress::unknown});
    }
    if (calls.first->state == call_state::captured) last_work_.first = 0;
    if (calls.first->event == nullptr) return;
    if (calls.first->kind != call_kind::wait) last_work_ = {first, markers_};
    if (const auto earlier = unmarked_.take_covered()) {
      uses_.add(earlier, calls.first->stream, markers_);
    }
    for (const queued_call& call : calls) uses_.add(call.memory, call.stream, markers_);
    if (calls.first->kind != call_kind::graph_launch) return;
    if (const graph_calls::held* const held = graphs_.find(calls.first->graph)) {
      uses_.add(held->memory, calls.first->stream, markers_);
    }
  }

  static bool is_unfinished(call_state state) noexcept {
    return state == call_state::issuing || state == call_state::enqueued;
  }

  [[nodiscard]] call_state state_of(std::uint64_t index) const noexcept {
    if (on_host_ && index >= latest_.first && index < latest_.end) return call_state::issuing;
    if (index >= failed_at_) return call_state::failed;
    if (recorder_[index].call.state == call_state::captured) return call_state::captured;
    for (const stream_progress& each : streams_) {
      const auto covering =
          std::partition_point(each.markers.begin(), each.markers.end(),
                               [&](const marker& m) { return m.calls.end <= index; });
      if (covering == each.markers.end()) continue;
      if (covering->calls.first <= index) return call_state::enqueued;
    }
    return call_state::completed;
  }

  // The call path uses only these.
  stream_id latest_stream_ = no_stream;
  call_queue queue_;

  alignas(64) std::mutex mutex_;  // Guards the rest.
  comm_state& comm_;
  std::uint64_t collectives_ = 0;
  std::uint64_t transfers_ = 0;
  std::uint64_t launches_ = 0;
  bool front_applied_ = false;  // The beginning of the queue's first batch has been applied.
  call_span latest_;
  bool on_host_ = false;  // The host is still inside the calls of `latest_`.
  marker_table streams_;
  lean_vector<cudaEvent_t> spare_events_;
  clock::time_point last_progress_;
  marker_id markers_ = 0;
  marker_range last_work_;
  std::uint64_t failed_at_ = ~std::uint64_t{0};  // The recorder's end at the failure.
  bool out_of_memory_ = false;
  flight_recorder recorder_;
  memory_uses uses_;
  unmarked_calls unmarked_;
  std::atomic<bool> has_unmarked_{false};  // For reading without the mutex.
  graph_calls graphs_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
