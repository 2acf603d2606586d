#pragma once

/// \file
/// One thread's wait on many links.

#include <ncclpp/detail/net/link.hpp>

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <chrono>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Lets any thread end another's `poller::wait`.
class waker {
 public:
  /// Throws `std::system_error`.
  waker() : event_{descriptor::open([] { return ::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC); })} {
    if (!event_) throw std::system_error{errno, std::generic_category(), "eventfd"};
  }

  void wake() const noexcept { ::eventfd_write(event_.get(), 1); }

 private:
  friend class poller;
  descriptor event_;
};

/// Each round, `watch` what matters and then `wait`. Nothing watched may move or die in between.
class poller {
 public:
  using clock = std::chrono::steady_clock;

  /// The wait advances `connection` if it is ready.
  void watch(link& connection) { add(connection.interest(), {&connection, nullptr}); }

  /// The wait sets `readable` if `fd` is.
  void watch(int fd, bool& readable) { add({fd, POLLIN, 0}, {nullptr, &readable}); }

  /// The wait ends on, and consumes, a `wake()`.
  void watch(const waker& alarm) { add({alarm.event_.get(), POLLIN, 0}, {}); }

  /// The wait ends no later than this.
  void wake_at(clock::time_point time) noexcept { wake_at_ = std::min(wake_at_, time); }

  /// Blocks until something watched is ready or `deadline` passes, and forgets what was watched.
  /// It can return early.
  void wait(clock::time_point deadline = clock::time_point::max()) {
    wake_at(deadline);
    const auto now = clock::now();
    const auto pause = std::clamp(wake_at_, now, now + std::chrono::hours{1}) - now;
    const auto timeout = std::chrono::ceil<std::chrono::milliseconds>(pause).count();
    if (::poll(fds_.data(), fds_.size(), static_cast<int>(timeout)) > 0) {
      for (std::size_t i = 0; i < fds_.size(); ++i) {
        if (fds_[i].revents != 0) serve(fds_[i].fd, targets_[i]);
      }
    }
    fds_.clear();
    targets_.clear();
    wake_at_ = clock::time_point::max();
  }

 private:
  struct target {
    link* connection;
    bool* readable;
  };

  void add(pollfd interest, target what) {
    if (interest.fd < 0) return;
    fds_.push_back(interest);
    targets_.push_back(what);
  }

  static void serve(int fd, const target& what) {
    if (what.connection != nullptr) {
      what.connection->advance();
    } else if (what.readable != nullptr) {
      *what.readable = true;
    } else {
      eventfd_t wakes = 0;
      ::eventfd_read(fd, &wakes);
    }
  }

  std::vector<pollfd> fds_;
  std::vector<target> targets_;
  clock::time_point wake_at_ = clock::time_point::max();
};

}  // namespace detail
NCCLPP_END_NAMESPACE
