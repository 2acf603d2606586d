#pragma once

/// \file
/// What graphs and buffers need to know of communicators, without knowing them.

#include <ncclpp/core/call_site.hpp>

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

NCCLPP_BEGIN_NAMESPACE

class stream_ref;

namespace detail {

/// Something that puts work on a GPU which may never finish: a communicator.
class work_source {
 public:
  /// Whether some of its work on this GPU has not been seen to finish.
  [[nodiscard]] virtual bool busy_on(int device) const noexcept = 0;

  /// Runs `launch`, which replays a graph that holds its work, under its deadline.
  virtual void replay(const stream_ref& stream, call_site where,
                      const std::function<void()>& launch) = 0;

 protected:
  ~work_source() = default;
};

class work_registry {
 public:
  void add(const work_source* source) {
    const std::lock_guard lock{mutex_};
    sources_.push_back(source);
  }

  void remove(const work_source* source) noexcept {
    const std::lock_guard lock{mutex_};
    sources_.erase(std::remove(sources_.begin(), sources_.end(), source), sources_.end());
  }

  [[nodiscard]] bool busy(int device) {
    const std::lock_guard lock{mutex_};
    return busy_locked(device);
  }

  /// Freeing memory waits for the whole GPU. If that could take until a deadline, this keeps
  /// `release` for later and returns true. A negative `device` stands for any.
  bool park(int device, const std::function<void()>& release) {
    const std::lock_guard lock{mutex_};
    if (!busy_locked(device)) return false;
    parked_.emplace(device, release);
    return true;
  }

  /// Whether release_parked has anything to do.
  [[nodiscard]] bool can_release(int device) {
    const std::lock_guard lock{mutex_};
    const auto due = [this](int key) { return parked_.count(key) != 0 && !busy_locked(key); };
    return due(device) || due(-1);
  }

  /// Runs the parked releases that no longer have anything to wait for.
  void release_parked(int device) {
    for (const int key : {device, -1}) {
      while (const auto release = take_parked(key)) release();
    }
  }

 private:
  [[nodiscard]] bool busy_locked(int device) const {
    return std::any_of(sources_.begin(), sources_.end(),
                       [&](const work_source* source) { return source->busy_on(device); });
  }

  std::function<void()> take_parked(int device) {
    const std::lock_guard lock{mutex_};
    const auto found = parked_.find(device);
    if (found == parked_.end() || busy_locked(device)) return {};
    return std::move(parked_.extract(found).mapped());
  }

  std::mutex mutex_;
  std::vector<const work_source*> sources_;
  std::multimap<int, std::function<void()>> parked_;
};

NCCLPP_SHARED inline work_registry& outstanding_work() {
  static auto* const registry = new work_registry;  // never destroyed: statics use it as they end
  return *registry;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
