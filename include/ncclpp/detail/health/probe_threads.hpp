#pragma once

/// \file
/// Runs probes on threads that can be left behind, because nothing interrupts a call that hangs in
/// the driver.

#include <ncclpp/core/config.hpp>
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

// Saves a probe's work so far: what the caller gets if the next step never returns.
using checkpoint = std::function<void()>;

// The bookkeeping that does not depend on the type of the results.
class probe_threads {
 public:
  using task = std::function<void(std::size_t index)>;

  // Returns when all have finished or at the deadline. Rethrows the first exception of any.
  static void run(std::size_t count, deadline until, const task& body) {
    const auto state = std::make_shared<probe_threads>();
    state->finished_.resize(count);
    std::vector<std::thread> threads;
    threads.reserve(count);
    try {
      for (std::size_t i = 0; i < count; ++i) {
        threads.emplace_back([state, body, i] { state->work(body, i); });
      }
    } catch (...) {
      for (std::thread& thread : threads) thread.detach();
      throw;
    }

    std::unique_lock lock{state->mutex_};
    state->changed_.wait_until(lock, until, [&] { return state->done_ == count; });
    const std::vector<bool> finished = state->finished_;
    const std::exception_ptr error = state->error_;
    lock.unlock();
    for (std::size_t i = 0; i < count; ++i) finished[i] ? threads[i].join() : threads[i].detach();
    if (error) std::rethrow_exception(error);
  }

 private:
  void work(const task& body, std::size_t index) {
    std::exception_ptr error;
    try {
      body(index);
    } catch (...) {
      error = std::current_exception();
    }
    const std::lock_guard lock{mutex_};
    if (!error_) error_ = error;
    finished_[index] = true;
    ++done_;
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<bool> finished_;
  std::size_t done_ = 0;
  std::exception_ptr error_;
};

// Calls `body(index, item, checkpoint)` for all items at once, and returns each as it stood at its
// last checkpoint or at the end. The body may outlive the call, so it must capture by value.
template <class T, class Body>
std::vector<T> probe_each(std::vector<T> items, deadline until, Body body) {
  struct board {
    std::mutex mutex;
    std::vector<T> items;
  };
  const auto shared = std::make_shared<board>();
  shared->items = std::move(items);
  probe_threads::run(shared->items.size(), until, [shared, body](std::size_t index) {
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

// Marks a probe as hung in the step that it is about to take. Whatever follows overwrites the mark.
inline void begin_step(probe& state, std::string step, const checkpoint& save) {
  state = {outcome::hung, std::move(step)};
  save();
}

// How a probe starts out, so that one whose thread never gets to run does not pass for skipped.
inline probe pending() { return {outcome::hung, "starting the probe"}; }

inline probe passed() { return {outcome::passed, {}}; }

}  // namespace health::detail
NCCLPP_END_NAMESPACE
