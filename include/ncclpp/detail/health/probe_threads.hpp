#pragma once

/// \file
/// Runs probes on threads that are detached at a deadline, because a call that hangs in the driver
/// cannot be interrupted.

#include <ncclpp/health/report.hpp>

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace health::detail {

using deadline = std::chrono::steady_clock::time_point;

// Saves a probe's results so far. The caller gets them if the next step never returns.
using checkpoint = std::function<void()>;

// Calls `body(index)` on `count` threads. Returns when all have finished or at the deadline, and
// detaches those still running. Rethrows the first exception. No template, so it is compiled once.
inline void run_threads(std::size_t count, deadline until,
                        const std::function<void(std::size_t)>& body) {
  struct shared_state {
    std::mutex mutex;
    std::condition_variable changed;
    std::vector<bool> finished;
    std::exception_ptr error;
  };
  const auto state = std::make_shared<shared_state>();
  const auto work = [state, body](std::size_t index) {
    std::exception_ptr error;
    try {
      body(index);
    } catch (...) {
      error = std::current_exception();
    }
    const std::lock_guard lock{state->mutex};
    if (!state->error) state->error = error;
    state->finished[index] = true;
    state->changed.notify_all();
  };
  state->finished.resize(count);
  std::vector<std::thread> threads;
  try {
    for (std::size_t i = 0; i < count; ++i) threads.emplace_back(work, i);
  } catch (...) {
    for (std::thread& thread : threads) thread.detach();
    throw;
  }

  const std::vector<bool> all(count, true);
  std::unique_lock lock{state->mutex};
  state->changed.wait_until(lock, until, [&] { return state->finished == all; });
  const std::vector<bool> finished = state->finished;
  const std::exception_ptr error = state->error;
  lock.unlock();
  for (std::size_t i = 0; i < count; ++i) finished[i] ? threads[i].join() : threads[i].detach();
  if (error) std::rethrow_exception(error);
}

// Calls `body(index, item, checkpoint)` for all items at once, and returns each as it stood at its
// last checkpoint or at the end. The body may outlive the call, so it must capture by value.
template <class T, class Body>
std::vector<T> probe_each(std::vector<T> items, deadline until, Body body) {
  struct shared_items {
    std::mutex mutex;
    std::vector<T> items;
  };
  const auto shared = std::make_shared<shared_items>();
  shared->items = std::move(items);
  run_threads(shared->items.size(), until, [shared, body](std::size_t index) {
    T item = shared->items[index];
    const checkpoint save = [&] {
      const std::lock_guard lock{shared->mutex};
      shared->items[index] = item;
    };
    body(index, item, save);
    save();
  });
  const std::lock_guard lock{shared->mutex};
  return shared->items;
}

// The same for one item: `body(item, checkpoint)`.
template <class T, class Body>
T probe_one(T item, deadline until, Body body) {
  const auto only = [body](std::size_t, T& value, const checkpoint& save) { body(value, save); };
  return probe_each(std::vector<T>{std::move(item)}, until, only).front();
}

// Saves "hung in `step`" as the result, which stands unless the step returns and overwrites it.
inline void begin_step(probe& state, std::string step, const checkpoint& save) {
  state = {outcome::hung, std::move(step)};
  save();
}

// A probe's initial result. If its thread never runs, it is reported as hung and not as skipped.
inline probe pending() { return {outcome::hung, "starting the probe"}; }

inline probe passed() { return {outcome::passed, {}}; }

}  // namespace health::detail
NCCLPP_END_NAMESPACE
