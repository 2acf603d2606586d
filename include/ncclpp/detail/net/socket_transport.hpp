#pragma once

/// \file
/// The `peer_channel` of a job: one thread in each process, which all the communicators split from
/// the job or recovered from it share. docs/verdicts.md describes the protocol.

#include <ncclpp/core/threads.hpp>
#include <ncclpp/detail/net/side_node.hpp>

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Owns the thread of a `side_node`.
class side_venue final : public venue {
 public:
  /// Throws `std::system_error`.
  explicit side_venue(roster job) {
    desk_->node.emplace(std::move(job));
    if (!start_thread("ncclpp-side", [desk = desk_] { desk->run(); })) {
      throw std::system_error{EAGAIN, std::generic_category(), "cannot start a thread"};
    }
  }
  side_venue(const side_venue&) = delete;
  side_venue& operator=(const side_venue&) = delete;

  ~side_venue() override { stop(); }

  /// Ends the thread, and waits a moment for the last words to go out and the sockets to close. To
  /// the other nodes this is the end of the process.
  void stop() noexcept {
    desk_->stopping = true;
    desk_->alarm.wake();
    if (desk_->thread != std::this_thread::get_id()) desk_->stopped.wait_for(milliseconds{500});
  }

  void admit(std::uint64_t id, std::shared_ptr<witness> rank) override {
    const std::lock_guard lock{desk_->mutex};
    desk_->arrivals.emplace_back(id, std::move(rank));
    desk_->alarm.wake();
  }
  void rouse() override { desk_->alarm.wake(); }
  void rouse_later() noexcept override { desk_->alarm.wake(); }
  [[nodiscard]] bool is_team() const noexcept override { return false; }

  /// See `side_node::traffic`.
  [[nodiscard]] std::uint64_t traffic() const noexcept { return desk_->traffic; }

 private:
  // What the thread shares with the program's threads.
  struct desk {
    void run() noexcept {
      thread = std::this_thread::get_id();
      clock::time_point give_up = (clock::time_point::max)();
      for (bool last = false; !last;) {
        const bool ending = stopping;
        if (ending) give_up = (std::min)(give_up, clock::now() + milliseconds{200});
        try {
          take_arrivals();
          node->step();
          traffic = node->traffic();
          last = ending && node->flushed();
          if (!last) node->wait(alarm);
        } catch (const std::exception&) {
          // Out of memory or descriptors. Ending here would look like a crash of this process.
          std::this_thread::sleep_for(milliseconds{50});
        }
        last = last || clock::now() >= give_up;
      }
      node.reset();
      stopped.open();
    }

    void take_arrivals() {
      const std::lock_guard lock{mutex};
      for (const auto& [id, rank] : arrivals) node->admit(id, rank);
      arrivals.clear();
    }

    std::optional<side_node> node;
    waker alarm;
    std::mutex mutex;
    std::vector<std::pair<std::uint64_t, std::shared_ptr<witness>>> arrivals;
    std::atomic<bool> stopping{false};
    std::atomic<std::thread::id> thread{};
    std::atomic<std::uint64_t> traffic{0};
    latch stopped;
  };

  std::shared_ptr<desk> desk_ = std::make_shared<desk>();
};

/// This rank's end of the job's side channel. Does not wait for the others. A job of one rank gets
/// no thread. Throws `error` if the system has no thread or descriptor to give.
inline std::shared_ptr<peer_channel> make_side_channel(roster&& job, const options& settings) {
  const int rank = job.rank;
  const int size = job.size();
  try {
    return std::make_shared<refereed_channel>(
        size > 1 ? std::make_shared<side_venue>(std::move(job)) : nullptr, 0, rank, size,
        settings.check_calls);
  } catch (const std::system_error& cause) {
    refuse<error>({"connect", {}, rank}, "cannot open the side channel: ", cause.what());
  }
}

}  // namespace detail
NCCLPP_END_NAMESPACE
