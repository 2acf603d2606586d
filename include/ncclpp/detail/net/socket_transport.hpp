#pragma once

/// \file
/// The transport of a job. Its *side channel* is a set of sockets beside NCCL's, served by one
/// thread in each process for all the job's communicators. See docs/internals/verdicts.md.

#include <ncclpp/detail/net/side_node.hpp>

#include <atomic>
#include <mutex>
#include <thread>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Owns the thread that runs this process's `side_node`.
class socket_transport final : public transport {
 public:
  /// Throws `std::system_error`.
  NCCLPP_COLD explicit socket_transport(job_roster job) : roster_{job.entries} {
    shared_->node.emplace(std::move(job));
    if (!start_lasting_thread(thread_kind::channel, [shared = shared_] { shared->run(); })) {
      throw std::system_error{EAGAIN, std::generic_category(), "cannot start a thread"};
    }
  }
  socket_transport(const socket_transport&) = delete;
  socket_transport& operator=(const socket_transport&) = delete;
  ~socket_transport() override { stop(); }

  /// Ends the thread, and waits briefly for the last reports to go out and the sockets to close. To
  /// the other nodes this looks like the end of the process.
  NCCLPP_COLD void stop() noexcept {
    shared_->stopping = true;
    notify_later();
    if (shared_->thread != std::this_thread::get_id()) shared_->stopped.wait_for(milliseconds{500});
  }

  void add(std::uint64_t id, int, const std::shared_ptr<rank_reporter>& reporter) override {
    const std::lock_guard lock{shared_->mutex};
    shared_->added[id] = reporter;
    notify_later();
  }
  void notify() override { notify_later(); }
  void notify_later() noexcept override { shared_->wakeup.wake(); }
  [[nodiscard]] peer process_of(int root_rank) const override {
    if (root_rank < 0 || root_rank >= roster_.size()) return {};
    const roster_entry entry = roster_[root_rank];
    return {-1, entry.host, entry.pid};
  }
  [[nodiscard]] bool is_team() const noexcept override { return false; }

  /// See `side_node::traffic`.
  [[nodiscard]] std::uint64_t traffic() const noexcept { return shared_->traffic; }

 private:
  // The thread is detached, so it shares the ownership of everything that it uses.
  struct thread_state {
    NCCLPP_COLD void run() noexcept {
      thread = std::this_thread::get_id();
      clock::time_point deadline = (clock::time_point::max)();
      for (bool done = false; !done && clock::now() < deadline;) {
        const bool ending = stopping;
        if (ending) deadline = (std::min)(deadline, clock::now() + milliseconds{200});
        try {
          take_added();
          node->step();
          traffic = node->traffic();
          done = ending && node->flushed();
          if (!done) node->wait(wakeup);
        } catch (const std::exception&) {
          // Memory has run out. Ending here would look like a crash to the others.
          node->start_over();
          std::this_thread::sleep_for(milliseconds{50});
        }
      }
      node.reset();
      stopped.open();
    }

    void take_added() {
      const std::lock_guard lock{mutex};
      node->take(added);
    }

    std::optional<side_node> node;
    waker wakeup;
    std::mutex mutex;  // Guards `added`.
    reporter_map added;
    std::atomic<bool> stopping{false};
    std::atomic<std::thread::id> thread{};
    std::atomic<std::uint64_t> traffic{0};
    latch stopped;
  };

  descriptor_reserve reserve_;
  roster_table roster_;
  std::shared_ptr<thread_state> shared_{new thread_state};
};

/// Makes this rank's end of the job's side channel, without waiting for the other ranks. A job of
/// one rank gets no thread. Throws `error` if a thread or a descriptor cannot be had.
NCCLPP_COLD inline std::shared_ptr<peer_channel> make_side_channel(job_roster&& job,
                                                                   const options& settings) {
  const int rank = job.rank;
  const int size = job.size();
  try {
    std::shared_ptr<transport> sockets;
    if (size > 1) sockets.reset(new socket_transport{std::move(job)});
    return std::shared_ptr<peer_channel>{new rank_channel{
        sockets, 0, rank, size, settings.check_calls, settings.comm_name.value_or("world")}};
  } catch (const std::system_error& cause) {
    refuse<error>({"connect", {}, rank}, "cannot open the side channel: ", cause.what());
  }
}

}  // namespace detail
NCCLPP_END_NAMESPACE
