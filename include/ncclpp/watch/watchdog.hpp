#pragma once

#include <ncclpp/watch/abort.hpp>
#include <ncclpp/watch/wait.hpp>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Keeps the deadlines of every communicator in the process.
///
/// Any CUDA call can block behind a stuck kernel, so the one thread that enforces deadlines makes
/// none, and waits for nothing. A probe thread per GPU asks CUDA and NCCL how things stand, and
/// verdicts, logs, aborts and frees get threads of their own. All end when the last communicator
/// does.
class watchdog {
 public:
  /// Returns false if the system has no thread to give.
  [[nodiscard]] bool watch(const std::shared_ptr<monitor>& m) {
    const std::lock_guard lock{mutex_};
    if (!running_) running_ = start_thread("ncclpp-watchdog", [this] { enforce(); });
    if (!running_ || !start_prober(m->link.device)) return false;
    entries_.push_back({m});
    outstanding_work().add(m.get());
    return true;
  }

  [[nodiscard]] monitor_list watched() {
    const std::lock_guard lock{mutex_};
    return watched_locked();
  }

  /// Waits a moment for a fresh look at the GPU, so that work which has finished is not counted
  /// among the unfinished by a failure that follows.
  void catch_up(const monitor& m) {
    if (m.failed() || !m.calls.busy()) return;
    const clock::time_point asked = clock::now();
    {
      const std::lock_guard lock{mutex_};
      probe_now(m.link.device);
    }
    poll_until([&] { return m.probed_at.load() >= asked; }, probe_patience);
  }

  /// No abort starts while this is held, so several communicators can fail as one.
  [[nodiscard]] std::unique_lock<std::mutex> pause() { return std::unique_lock{mutex_}; }

 private:
  struct entry {
    std::shared_ptr<monitor> watched;
    std::optional<clock::time_point> overdue_since = {};
    clock::time_point warned_of = {};  // the time of the call last logged as slow
    bool reporting = false;
    bool aborting = false;
  };

  static constexpr milliseconds tick{20};
  static constexpr milliseconds idle_probe{250};
  static constexpr milliseconds probe_patience{60};

  [[nodiscard]] monitor_list watched_locked() const {
    monitor_list all;
    for (const entry& e : entries_) all.push_back(e.watched);
    return all;
  }

  void enforce() noexcept {
    for (;;) {
      watchdog_bell().wait_for(tick);
      monitor_list ended;  // destroyed outside the lock
      const std::lock_guard lock{mutex_};
      for (auto e = entries_.begin(); e != entries_.end();) {
        if (inspect(*e)) {
          ++e;
          continue;
        }
        outstanding_work().remove(e->watched.get());
        probe_now(e->watched->link.device);
        ended.push_back(std::move(e->watched));
        e = entries_.erase(e);
      }
      running_ = !entries_.empty();
      if (!running_) return;
    }
  }

  /// Returns whether the communicator still needs watching.
  bool inspect(entry& e) {
    const std::shared_ptr<monitor>& m = e.watched;
    const bool finished = m->finished.is_open();
    if (m->failed() && !e.aborting) {
      e.aborting = start_thread(
          "ncclpp-abort", [m, all = watched_locked()]() mutable { run_abort(m, std::move(all)); });
      return true;
    }
    if (finished || m->failed() || e.reporting) return !finished;

    const clock::time_point probed_at = m->probed_at;  // first, or `seen` could be older than it
    const progress::snapshot seen = m->calls.look();
    const std::optional<timed_call> stuck = m->limits.most_urgent(seen);
    const clock::time_point now = clock::now();
    if (stuck) probe_now(m->link.device);
    if (!stuck || now < stuck->deadline()) {
      e.overdue_since.reset();
      if (stuck && now >= after(stuck->since, m->settings().warn_after)) warn(e, *stuck);
      return true;
    }
    // The whole process may have been stopped, and the work long done. Look once more first.
    if (!e.overdue_since) e.overdue_since = now;
    if (probed_at < *e.overdue_since && now < *e.overdue_since + probe_patience) {
      return true;
    }
    const error_context context = m->link.context(name_of(stuck->call.kind), stuck->call.where);
    const fault late = timeout_fault(*stuck, seen.last, context, m->link.size, has_neighbours(*m));
    e.reporting = true;
    if (!start_thread("ncclpp-verdict", [m, late] { m->report(late); })) m->fail(late);
    return true;
  }

  static void warn(entry& e, const timed_call& slow) {
    if (std::exchange(e.warned_of, slow.call.time) == slow.call.time) return;
    (void)start_thread("ncclpp-log", [m = e.watched, slow] {
      const std::string whom = m->channel() ? m->channel()->waiting_for() : "";
      log(text(to_string(slow.call), " on rank ", m->link.rank, " has waited ",
               elapsed_since(slow.since), whom.empty() ? "" : " for ", whom,
               slow.limit == no_timeout ? "" : text(", and gives up after ", slow.limit)));
    });
  }

  [[nodiscard]] bool has_neighbours(const monitor& m) const noexcept {
    return m.kin.clique != 0 && std::any_of(entries_.begin(), entries_.end(), [&](const entry& e) {
             return e.watched.get() != &m && e.watched->kin.clique == m.kin.clique;
           });
  }

  bool start_prober(int device) {
    if (probers_.count(device) != 0) return true;
    const auto bell = std::make_shared<doorbell>();
    probers_[device] = bell;
    if (start_thread("ncclpp-probe", [this, device, bell] { probe(device, *bell); })) return true;
    probers_.erase(device);
    return false;
  }

  void probe_now(int device) {
    if (const auto found = probers_.find(device); found != probers_.end()) found->second->ring();
  }

  void probe(int device, doorbell& bell) noexcept {
    std::shared_ptr<latch> freed;
    for (monitor_list mine;; mine.clear()) {
      bell.wait_for(idle_probe);
      {
        const std::lock_guard lock{mutex_};
        for (const entry& e : entries_) {
          if (e.watched->link.device == device) mine.push_back(e.watched);
        }
        if (mine.empty()) return static_cast<void>(probers_.erase(device));
      }
      for (const auto& m : mine) probe(*m);
      if (!freed || freed->is_open()) freed = release_parked(device);
    }
  }

  /// On another thread, because freeing waits for the program's own kernels, and finished calls
  /// would meanwhile look stuck. Returns what opens when that ends, or null if none was started.
  static std::shared_ptr<latch> release_parked(int device) {
    if (!outstanding_work().can_release(device)) return nullptr;
    auto freed = std::make_shared<latch>();
    const auto release = [device, freed] {
      outstanding_work().release_parked(device);
      freed->open();
    };
    return start_thread("ncclpp-free", release) ? freed : nullptr;
  }

  static void probe(monitor& m) {
    const clock::time_point start = clock::now();
    // Teardown does its own looking, and exit() may be unloading CUDA by the time it is done.
    if (m.failed() || m.drained.is_open()) return;
    if (m.connected) {
      const cuda_table& cuda = m.link.api;
      // The GPU first: entering relaxed mode would make a context on GPU 0.
      cudaError_t code = cuda.cudaSetDevice(m.link.device);
      if (code == cudaSuccess) {
        const relaxed_capture relaxed{cuda};
        look_for_progress(m, /*thorough=*/true);
        // The program's own kernel may have faulted, and the other ranks should not wait to learn.
        code = m.events.sticky_error();
      }
      if (code != cudaSuccess) m.fail(cuda_fault(cuda, code, "a kernel", m.current_context()));
    }
    m.probed_at = start;
    if (m.connected) look_for_async_error(m);
  }

  std::mutex mutex_;
  std::vector<entry> entries_;
  std::map<int, std::shared_ptr<doorbell>> probers_;
  bool running_ = false;
};

NCCLPP_SHARED inline watchdog& shared_watchdog() {
  static auto* const dog = new watchdog;  // never destroyed: its threads may outlive statics
  return *dog;
}

/// Fails communicators as one, at the program's wish. With `cancelled`, an exception is already on
/// its way to the program, so no handler runs.
inline void abort_together(const monitor_list& members, std::string_view why, bool cancelled,
                           call_site where) {
  for (const auto& m : members) shared_watchdog().catch_up(*m);
  const auto paused = shared_watchdog().pause();
  for (const auto& m : members) {
    if (cancelled && !m->failed()) m->kin.alarm->armed = false;
    fault made{fault_kind::aborted, {}, m->link.context("abort", where)};
    made.message = text("rank ", m->link.rank, "'s communicator ", why);
    if (const auto waiting = m->status().waiting) {
      made.message += text(", before ", to_string(*waiting), " had finished");
    }
    m->fail(std::move(made), cancelled);
  }
}

}  // namespace detail
NCCLPP_END_NAMESPACE
