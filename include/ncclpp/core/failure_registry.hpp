#pragma once

/// \file
/// An aborted collective leaves garbage behind a stream that reports success. This is how streams
/// and buffers, which know nothing of communicators, learn that they carry such work.

#include <ncclpp/core/byte_range.hpp>
#include <ncclpp/core/fault.hpp>
#include <ncclpp/core/open_scopes.hpp>
#include <ncclpp/core/stream_id.hpp>
#include <ncclpp/core/threads.hpp>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// How long a failure handler may take.
inline constexpr milliseconds handler_limit{2000};

/// The failure of one communicator.
struct failure {
  fault cause;
  bool cancelled = false;             ///< Its owner was unwound; the program has its exception.
  bool second_hand = false;           ///< It says nothing of this communicator's ranks.
  latch handled;                      ///< The failure handler has returned, or had its time.
  std::atomic<bool> thrown{false};    ///< The program has been told.
  std::atomic<bool> orphaned{false};  ///< The communicator is gone.

  [[noreturn]] NCCLPP_COLD void raise() {
    // A handler that ends the process must not race with the program's own `catch`.
    if (!thread_scopes.in_failure_handler) {
      handled.wait_for(handler_limit + milliseconds{500});
      yield_to_exit();
      thrown = true;
    }
    throw_fault(cause);
  }
};

/// Which streams and memory carry failed work. A failure is forgotten once it has been thrown and
/// its communicator is gone, so that streams can be used again after a recovery.
class failure_registry {
 public:
  /// Work put on `stream` at or after `since` may have read garbage.
  struct spoiled_stream {
    stream_id stream;
    clock::time_point since;
  };

  void add(std::shared_ptr<failure> what, std::vector<spoiled_stream> streams,
           std::vector<byte_range> outputs) {
    if (streams.empty() && outputs.empty()) return;
    const std::lock_guard lock{mutex_};
    const auto orphaned = [](const entry& e) { return e.what->orphaned.load(); };
    if (std::count_if(entries_.begin(), entries_.end(), orphaned) >= orphan_limit) {
      entries_.erase(std::find_if(entries_.begin(), entries_.end(), orphaned));
    }
    entries_.push_back({std::move(what), std::move(streams), std::move(outputs)});
    any_ = true;
  }

  /// Spans a wait for the GPU. A failure that another thread is done with meanwhile is still found
  /// by this one, when it wakes.
  class wait_scope {
   public:
    explicit wait_scope(failure_registry& registry) : registry_(registry) {
      if (registry.any()) registry.first([](const entry&) { return false; });
      ++registry.waiters_;
      outer_ = thread_scopes.waiting_since;
      thread_scopes.waiting_since = (std::min)(outer_, registry.forgotten_.load());
    }
    wait_scope(const wait_scope&) = delete;
    wait_scope& operator=(const wait_scope&) = delete;
    ~wait_scope() {
      thread_scopes.waiting_since = outer_;
      --registry_.waiters_;
    }

   private:
    failure_registry& registry_;
    std::uint64_t outer_;
  };

  /// The call path pays only for this.
  [[nodiscard]] bool any() const noexcept { return any_.load(std::memory_order_acquire); }

  /// The first failure that can have affected what `stream` held at the time `as_of`.
  std::shared_ptr<failure> find(stream_id stream,
                                clock::time_point as_of = (clock::time_point::max)()) {
    if (!any()) return nullptr;
    return first([&](entry& e) { return reaches(e, stream, as_of); });
  }

  /// The same question, of one failure.
  bool spoils(const failure& what, stream_id stream, clock::time_point as_of) {
    return first([&](entry& e) { return e.what.get() == &what && reaches(e, stream, as_of); }) !=
           nullptr;
  }

  /// The first failure that was to write some of this memory.
  std::shared_ptr<failure> find(byte_range memory) {
    if (!any()) return nullptr;
    return first([&](entry& e) {
      return std::any_of(e.outputs.begin(), e.outputs.end(),
                         [&](byte_range output) { return output.overlaps(memory); });
    });
  }

  template <class... Where>
  void throw_if_failed(Where... where) {
    if (const auto found = find(where...)) found->raise();
  }

  /// `waiter` now waits for what `source` held at the time `as_of`.
  void note_dependency(stream_id waiter, stream_id source, clock::time_point as_of) {
    if (waiter == unknown_stream || source == unknown_stream) return;
    const std::lock_guard lock{mutex_};
    clock::time_point& newest = dependencies_[{source, waiter}];
    newest = (std::max)(newest, as_of);
    if (dependencies_.size() > dependency_limit) forget_old_dependencies();
  }

  void forget(stream_id destroyed) noexcept {
    if (!any()) return;
    first([&](entry& e) {
      spread(e);
      erase_if(e.streams, [&](const spoiled_stream& s) { return s.stream == destroyed; });
      return false;
    });
  }

  void forget(byte_range freed) noexcept {
    if (!any()) return;
    first([&](entry& e) {
      cut_out(e.outputs, freed);
      return false;
    });
  }

 private:
  struct entry {
    std::shared_ptr<failure> what;
    std::vector<spoiled_stream> streams;
    std::vector<byte_range> outputs;
    std::uint64_t forgotten_as = 0;  // counts from 1
  };

  // Nothing tells us when a program destroys a stream or buffer of its own. So old pairs age out,
  // and so do failures that nobody asked about before their communicator went.
  static constexpr std::ptrdiff_t orphan_limit = 16;
  static constexpr std::size_t dependency_limit = 4096;

  template <class T, class Predicate>
  static void erase_if(std::vector<T>& items, Predicate unwanted) {
    items.erase(std::remove_if(items.begin(), items.end(), unwanted), items.end());
  }

  template <class Predicate>
  std::shared_ptr<failure> first(Predicate matches) {
    const std::lock_guard lock{mutex_};
    for (entry& e : entries_) {
      const bool over = e.what->thrown || (e.streams.empty() && e.outputs.empty());
      if (e.forgotten_as == 0 && e.what->orphaned && over) e.forgotten_as = ++forgotten_;
    }
    if (waiters_ == 0) erase_if(entries_, [](const entry& e) { return e.forgotten_as != 0; });
    any_ = !entries_.empty();
    const auto found = std::find_if(entries_.begin(), entries_.end(), [&](entry& e) {
      return (e.forgotten_as == 0 || e.forgotten_as > thread_scopes.waiting_since) && matches(e);
    });
    return found != entries_.end() ? found->what : nullptr;
  }

  /// Neighbouring buffers can share a range, and the others are still spoiled.
  static void cut_out(std::vector<byte_range>& ranges, byte_range hole) {
    for (std::size_t i = 0, count = ranges.size(); i < count; ++i) {
      if (!ranges[i].overlaps(hole)) continue;
      byte_range above = ranges[i];
      above.begin = hole.end;
      ranges[i].end = hole.begin;
      if (above.begin < above.end) ranges.push_back(above);
    }
    erase_if(ranges, [](byte_range range) { return range.begin >= range.end; });
  }

  bool reaches(entry& e, stream_id stream, clock::time_point as_of) const {
    spread(e);
    return std::any_of(e.streams.begin(), e.streams.end(), [&](const spoiled_stream& s) {
      return s.stream == stream && s.since <= as_of;
    });
  }

  /// Adds the streams that wait, directly or not, for spoiled work.
  void spread(entry& e) const {
    for (std::size_t i = 0; i < e.streams.size(); ++i) {
      const spoiled_stream source = e.streams[i];
      for (auto edge = dependencies_.lower_bound({source.stream, 0});
           edge != dependencies_.end() && edge->first.first == source.stream; ++edge) {
        const stream_id waiter = edge->first.second;
        const bool known = std::any_of(e.streams.begin(), e.streams.end(), [&](const auto& s) {
          return s.stream == waiter && s.since <= source.since;
        });
        if (!known && edge->second >= source.since) e.streams.push_back({waiter, source.since});
      }
    }
  }

  void forget_old_dependencies() {
    std::vector<clock::time_point> times;
    for (const auto& edge : dependencies_) times.push_back(edge.second);
    const auto middle = times.begin() + static_cast<std::ptrdiff_t>(times.size() / 2);
    std::nth_element(times.begin(), middle, times.end());
    for (auto edge = dependencies_.begin(); edge != dependencies_.end();) {
      edge = edge->second < *middle ? dependencies_.erase(edge) : std::next(edge);
    }
  }

  std::mutex mutex_;
  std::atomic<bool> any_{false};
  std::atomic<int> waiters_{0};
  std::atomic<std::uint64_t> forgotten_{0};
  std::vector<entry> entries_;
  std::map<std::pair<stream_id, stream_id>, clock::time_point> dependencies_;  // source, waiter
};

NCCLPP_SHARED inline failure_registry& failures() {
  static auto* const registry =
      new failure_registry;  // never destroyed: statics use it as they end
  return *registry;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
