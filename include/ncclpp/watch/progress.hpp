#pragma once

#include <ncclpp/core/failure_registry.hpp>
#include <ncclpp/watch/flight_recorder.hpp>
#include <ncclpp/watch/spin_lock.hpp>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Identifies a mark. Later marks have higher tickets.
using ticket = std::uint64_t;
inline constexpr ticket any_ticket = ~ticket{0};

/// A stream and the event that has been recorded on it behind some calls.
struct marked_stream {
  stream_info stream;
  cudaEvent_t event = nullptr;
};

/// A call that has not been seen to finish.
struct unfinished_call {
  noted_call call;
  clock::time_point since;  ///< When it was made, or when anything was last seen to finish.
};

/// What a communicator has been asked to do, and what of it is known to be done. Thread-safe. Its
/// lock is never held across a CUDA call, so the watchdog can always read it.
class progress {
 public:
  /// The host is about to make these calls, on these streams.
  void begin(call_range calls, const std::vector<marked_stream>& streams, call_state state) {
    const clock::time_point now = clock::now();
    const std::lock_guard lock{mutex_};
    if (!frozen_) {
      for (const marked_stream& marked : streams) {
        lane& on = lane_for(marked.stream);
        on.issuing = true;
        if (on.marks.size() < on.marks.capacity()) prefetch(on.marks.data() + on.marks.size());
      }
    }
    const std::uint64_t first = recorder_.end();
    // Waits would crowd the calls out of the recorder.
    if (calls.first->kind == call_kind::wait || calls.first->kind == call_kind::init) {
      calls.first->time = now;
    } else {
      recorder_.add(calls, now, state);
    }
    if (!frozen_)
      on_host_ = span{static_cast<const noted_call&>(*calls.first), first, recorder_.end()};
  }

  /// Whether the calls in progress are also going onto a stream that gets no mark.
  void set_issuing(const stream_info& stream, bool issuing) {
    const std::lock_guard lock{mutex_};
    if (!frozen_) lane_for(stream).issuing = issuing;
  }

  /// The host has made them, and recorded an event behind them on each of their streams.
  ticket end(const std::vector<marked_stream>& streams) {
    const std::lock_guard lock{mutex_};
    if (frozen_) return tickets_;
    for (const marked_stream& marked : streams) {
      lane& on = lane_for(marked.stream);
      on.marks.push_back({*on_host_, marked.event, ++tickets_});
      on.issuing = false;
      // The communicators of one graph begin its launch in turn, and each is behind all the others.
      const bool shared = on_host_->call.kind == call_kind::graph_launch;
      on.last_used = shared ? clock::now() : on_host_->call.time;
      on.unwaited = on_host_->call.kind != call_kind::wait;
    }
    on_host_.reset();
    return tickets_;
  }

  /// An event to ask about.
  struct probe_point {
    cudaEvent_t event;
    ticket number;
  };

  /// The marks of a lane, by ticket, that are still worth asking about.
  struct interval {
    ticket low = 0;
    ticket high = any_ticket;
  };

  [[nodiscard]] std::size_t lane_count() const noexcept {
    const std::lock_guard lock{mutex_};
    return lanes_.size();
  }

  /// The newest mark of a lane in `range`, or the middle one.
  [[nodiscard]] std::optional<probe_point> pick(std::size_t index, interval range,
                                                bool newest) const noexcept {
    const std::lock_guard lock{mutex_};
    const std::vector<mark>& marks = lanes_[index].marks;
    const auto low = first_after(marks, range.low);
    const auto high = first_after(marks, range.high);
    if (frozen_ || low >= high) return std::nullopt;
    const auto chosen = newest ? high - 1 : low + (high - low - 1) / 2;
    return probe_point{chosen->event, chosen->number};
  }

  /// That mark has been reached, and so have those before it in its lane. After a failure this
  /// proves nothing, and is ignored.
  void retire(std::size_t index, ticket reached) {
    const clock::time_point now = clock::now();
    const std::lock_guard lock{mutex_};
    std::vector<mark>& marks = lanes_[index].marks;
    const auto rest = first_after(marks, reached);
    if (frozen_ || rest == marks.begin()) return;
    for (auto done = marks.cbegin(); done != rest; ++done) {
      spare_events_.push_back(done->event);
      // Or waiting again and again for an idle stream would keep a stuck call alive.
      if (done->calls.call.kind != call_kind::wait) last_progress_ = now;
    }
    marks.erase(marks.begin(), rest);
    const mark* const next = oldest();
    recorder_.note_finished(next != nullptr ? next->calls.first
                            : on_host_      ? on_host_->first
                                            : recorder_.end());
  }

  /// Moves the events of retired marks to `stock`. `total` is the number that exist.
  void collect_events(std::vector<cudaEvent_t>& stock, std::size_t total) {
    const std::lock_guard lock{mutex_};
    stock.insert(stock.end(), spare_events_.begin(), spare_events_.end());
    spare_events_.clear();
    spare_events_.reserve(total);
  }

  /// Whether a mark up to `newest` is outstanding, on that stream or on any.
  [[nodiscard]] bool outstanding(ticket newest, stream_id only = unknown_stream) const noexcept {
    const std::lock_guard lock{mutex_};
    return std::any_of(lanes_.begin(), lanes_.end(), [&](const lane& l) {
      return (only == unknown_stream || l.id == only) && !l.marks.empty() &&
             l.marks.front().number <= newest;
    });
  }

  [[nodiscard]] bool busy() const noexcept {
    const std::lock_guard lock{mutex_};
    return on_host_ || oldest() != nullptr;
  }

  struct snapshot {
    std::optional<call_record> last;
    std::optional<unfinished_call> on_gpu;  ///< The oldest.
    std::optional<unfinished_call> on_host;
  };

  [[nodiscard]] snapshot look() const noexcept {
    const std::lock_guard lock{mutex_};
    const auto unfinished = [&](const span& s, call_state state) {
      unfinished_call found{s.call, (std::max)(s.call.time, last_progress_)};
      found.call.state = state;
      return found;
    };
    snapshot seen{recorder_.last(), {}, {}};
    if (const mark* first = oldest()) seen.on_gpu = unfinished(first->calls, call_state::enqueued);
    if (on_host_) seen.on_host = unfinished(*on_host_, call_state::issuing);
    return seen;
  }

  /// Takes the streams that have had calls since they were last waited for. Returns false if there
  /// is also one that cannot be touched, because the program may have destroyed it.
  bool take_unwaited(std::vector<std::shared_ptr<owned_stream>>& streams) {
    const std::lock_guard lock{mutex_};
    bool complete = !std::exchange(lost_unwaited_, false);
    for (lane& l : lanes_) {
      if (!std::exchange(l.unwaited, false)) continue;
      streams.push_back(l.owner.lock());
      complete = complete && streams.back() != nullptr && !streams.back()->released;
    }
    return complete;
  }

  /// Makes the next wait cover everything, after one that took streams and was then refused.
  void distrust() noexcept {
    const std::lock_guard lock{mutex_};
    lost_unwaited_ = true;
  }

  /// Each stream that has unfinished calls, and when the newest reached it at the latest.
  [[nodiscard]] std::vector<failure_registry::spoiled_stream> busy_streams() const {
    const std::lock_guard lock{mutex_};
    std::vector<failure_registry::spoiled_stream> streams;
    for (const lane& l : lanes_) {
      if (l.issuing) {
        streams.push_back({l.id, clock::now()});
      } else if (!l.marks.empty()) {
        streams.push_back({l.id, l.last_used});
      }
    }
    return streams;
  }

  /// Lists a stream that calls which ncclpp cannot see are likely to use.
  void know(const stream_info& stream) {
    const std::lock_guard lock{mutex_};
    lane_for(stream).kept = true;
  }

  /// Stops the record at a failure, and publishes what that spoils: the unfinished calls, or with
  /// `everything` also those that seemed to finish.
  void freeze(const std::shared_ptr<failure>& what, bool everything) {
    std::vector<failure_registry::spoiled_stream> streams;
    std::vector<byte_range> outputs;
    const std::lock_guard lock{mutex_};
    const at_scope_exit publish{[this] { frozen_.store(true, std::memory_order_release); }};
    frozen_at_ = recorder_.end();
    const auto replays = [](const span& s) { return s.call.kind == call_kind::graph_launch; };
    bool replaying = on_host_ && replays(*on_host_);
    for (const lane& l : lanes_) {
      for (const mark& m : l.marks) replaying = replaying || replays(m.calls);
      if (everything) {
        streams.push_back({l.id, {}});
      } else if (!l.marks.empty()) {
        streams.push_back({l.id, l.marks.front().calls.call.time});
      } else if (on_host_ && l.issuing) {
        streams.push_back({l.id, on_host_->call.time});
      }
    }
    for (std::uint64_t i = recorder_.begin(); i != recorder_.end(); ++i) {
      const byte_range output = recorder_[i].output;
      const bool spoiled = everything || is_unfinished(state_of(i));
      if (spoiled && output.begin != output.end) outputs.push_back(output);
    }
    recorder_.evicted_outputs().append_to(outputs);
    if (everything || replaying) recorder_.captured_outputs().append_to(outputs);
    failures().add(what, std::move(streams), std::move(outputs));
  }

  /// True only once the registry knows.
  [[nodiscard]] bool frozen() const noexcept { return frozen_.load(std::memory_order_acquire); }

  [[nodiscard]] std::vector<call_record> history() const {
    std::vector<call_record> calls;
    calls.reserve(flight_recorder::capacity);
    const std::lock_guard lock{mutex_};
    for (std::uint64_t i = recorder_.begin(); i != recorder_.end(); ++i) {
      calls.push_back(recorder_[i].call);
      const call_state state = state_of(i);
      calls.back().state = frozen_ && is_unfinished(state) ? call_state::failed : state;
    }
    return calls;
  }

 private:
  /// Calls made together: the first, which may have left the recorder, and their indices there.
  struct span {
    noted_call call;
    std::uint64_t first;
    std::uint64_t end;
  };

  struct mark {
    span calls;
    cudaEvent_t event;
    ticket number;
  };

  /// One stream's outstanding marks, oldest first.
  struct lane {
    stream_id id = unknown_stream;
    std::weak_ptr<owned_stream> owner;
    std::vector<mark> marks;
    clock::time_point last_used;
    bool issuing = false;
    bool unwaited = false;
    bool kept = false;  // Never reused, because it is listed for calls that leave no mark.
  };

  // Beyond this many streams, idle lanes are reused.
  static constexpr std::size_t lanes_kept = 32;

  static std::vector<mark>::const_iterator first_after(const std::vector<mark>& marks,
                                                       ticket number) noexcept {
    return std::partition_point(marks.begin(), marks.end(),
                                [&](const mark& m) { return m.number <= number; });
  }

  lane& lane_for(const stream_info& stream) {
    for (lane& l : lanes_) {
      if (l.id == stream.id) return l;
    }
    return new_lane(stream);
  }

  NCCLPP_COLD lane& new_lane(const stream_info& stream) {
    lane* chosen = nullptr;
    for (lane& l : lanes_) {
      const bool idle = l.marks.empty() && !l.issuing && !l.kept;
      if (idle && (chosen == nullptr || l.last_used < chosen->last_used)) chosen = &l;
    }
    if (chosen == nullptr || lanes_.size() < lanes_kept) chosen = &lanes_.emplace_back();
    if (std::exchange(chosen->unwaited, false)) lost_unwaited_ = true;
    chosen->id = stream.id;
    chosen->owner =
        stream.owner != nullptr ? stream.owner->weak_from_this() : std::weak_ptr<owned_stream>{};
    chosen->marks.reserve(256);
    return *chosen;
  }

  [[nodiscard]] const mark* oldest() const noexcept {
    const mark* found = nullptr;
    for (const lane& l : lanes_) {
      if (l.marks.empty()) continue;
      if (found == nullptr || l.marks.front().number < found->number) found = &l.marks.front();
    }
    return found;
  }

  static bool is_unfinished(call_state state) noexcept { return state <= call_state::enqueued; }

  [[nodiscard]] call_state state_of(std::uint64_t index) const noexcept {
    if (on_host_ && index >= on_host_->first && index < on_host_->end) return call_state::issuing;
    if (index >= frozen_at_) return call_state::failed;
    if (recorder_[index].call.state == call_state::captured) return call_state::captured;
    for (const lane& l : lanes_) {
      const auto covering = std::partition_point(
          l.marks.begin(), l.marks.end(), [&](const mark& m) { return m.calls.end <= index; });
      if (covering != l.marks.end() && covering->calls.first <= index) return call_state::enqueued;
    }
    return call_state::completed;
  }

  mutable spin_lock mutex_;
  flight_recorder recorder_;
  std::optional<span> on_host_;
  std::vector<lane> lanes_;  // never shrinks, so indices stay valid
  std::vector<cudaEvent_t> spare_events_;
  clock::time_point last_progress_;
  ticket tickets_ = 0;
  std::uint64_t frozen_at_ = ~std::uint64_t{0};  // the recorder's end at the failure
  bool lost_unwaited_ = false;
  std::atomic<bool> frozen_{false};
};

}  // namespace detail
NCCLPP_END_NAMESPACE
