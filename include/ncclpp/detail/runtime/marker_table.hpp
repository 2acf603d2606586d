#pragma once

/// \file
/// The markers that are outstanding on each stream of a communicator.
///
/// Behind each call or group, an event is recorded on each of its streams. Such an event is a
/// *marker*. Once CUDA reports a marker as reached, it is *retired*, along with those before it on
/// its stream. A call that may follow other work also gets an event in front, its *start marker*,
/// which tells whether the GPU has come as far as the call.

#include <ncclpp/detail/runtime/peer_channel.hpp>
#include <ncclpp/detail/runtime/unmarked_calls.hpp>

#include <algorithm>
#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Calls that were made together, by their indices in the flight recorder, which they may have
/// left.
struct call_span {
  noted_call first_call;
  std::uint64_t first = 0;
  std::uint64_t end = 0;
};

struct marker {
  call_span calls;
  cudaEvent_t event;
  marker_id id;
  cudaEvent_t start;  ///< Null for a wait, a lone rank, and a call that directly follows another.
  stream_id stream;
  call_progress progress;  ///< It holds once the marker is the oldest on its stream.
  bool timed = false;
};

/// How many of the markers have an id up to and including `id`.
inline std::size_t count_up_to(const lean_vector<marker>& markers, marker_id id) noexcept {
  const auto end = std::partition_point(markers.begin(), markers.end(),
                                        [&](const marker& m) { return m.id <= id; });
  return static_cast<std::size_t>(end - markers.begin());
}

struct stream_progress {
  stream_id id = unknown_stream;
  std::weak_ptr<owned_stream> owner;
  lean_vector<marker> markers;  ///< Those not yet retired, oldest first.
  clock::time_point last_used;
  bool issuing = false;    ///< The host is inside a call that uses it.
  bool unwaited = false;   ///< It has had a call since it was last waited for.
  bool permanent = false;  ///< Its entry is never reused.

  /// Null if that marker has been retired.
  [[nodiscard]] marker* find(marker_id wanted) noexcept {
    const std::size_t count = count_up_to(markers, wanted);
    return count != 0 && markers[count - 1].id == wanted ? &markers[count - 1] : nullptr;
  }
};

/// One stream_progress for each stream. It never shrinks, so an index stays valid. Not thread-safe.
class marker_table {
 public:
  /// Some stream has had a call since it was last waited for, and its entry no longer says so.
  bool lost_unwaited = false;

  [[nodiscard]] std::size_t size() const noexcept { return streams_.size(); }
  stream_progress& operator[](std::size_t index) noexcept { return streams_[index]; }
  [[nodiscard]] stream_progress* begin() noexcept { return streams_.begin(); }
  [[nodiscard]] stream_progress* end() noexcept { return streams_.end(); }
  [[nodiscard]] const stream_progress* begin() const noexcept { return streams_.begin(); }
  [[nodiscard]] const stream_progress* end() const noexcept { return streams_.end(); }

  /// The entry of that stream, which is added if there is none.
  stream_progress& of(stream_id stream) {
    stream_progress* stalest = nullptr;
    for (stream_progress& each : streams_) {
      if (each.id == stream) return each;
      const bool idle = each.markers.empty() && !each.issuing && !each.permanent;
      if (idle && (stalest == nullptr || each.last_used < stalest->last_used)) stalest = &each;
    }
    const bool reuse = stalest != nullptr && streams_.size() >= streams_kept;
    stream_progress& added = reuse ? *stalest : streams_.emplace_back();
    if (std::exchange(added.unwaited, false)) lost_unwaited = true;
    added.id = stream;
    added.owner.reset();
    added.last_used = clock::now();
    added.markers.reserve(256);
    return added;
  }

  /// Whether a marker up to `newest` is outstanding on that stream, or on any if it is unknown.
  [[nodiscard]] bool has_marker(marker_id newest, stream_id only) const noexcept {
    for (const stream_progress& each : streams_) {
      const bool wanted = only == unknown_stream || each.id == only;
      if (wanted && !each.markers.empty() && each.markers.front().id <= newest) return true;
    }
    return false;
  }

  /// Null if none is outstanding.
  [[nodiscard]] const marker* oldest_marker() const noexcept {
    const marker* found = nullptr;
    for (const stream_progress& each : streams_) {
      if (each.markers.empty()) continue;
      if (found == nullptr || each.markers.front().id < found->id) found = &each.markers.front();
    }
    return found;
  }

 private:
  static constexpr std::size_t streams_kept = 32;  // Beyond this, idle entries are reused.

  lean_vector<stream_progress> streams_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
