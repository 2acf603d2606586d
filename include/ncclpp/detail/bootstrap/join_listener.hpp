#pragma once

/// \file
/// The listener behind an invitation, which keeps the joiners' connections until a `grow`.

#include <ncclpp/detail/bootstrap/invitation.hpp>
#include <ncclpp/detail/call/comm_state.hpp>
#include <ncclpp/detail/net/acceptor.hpp>

#include <list>
#include <mutex>
#include <thread>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Owns a thread that authenticates joiners, so that one without the token is refused whatever the
/// program is doing. Destroying it closes every connection. Thread-safe.
class join_listener {
 public:
  /// Throws `std::system_error`.
  NCCLPP_COLD join_listener() {
    listener local = listener::local();
    invitation made{random_digest(), job_ticket::own_addresses()};
    if (!made.addresses.empty()) {
      shared_->tcp = acceptor{listener{endpoint::any()}, made.key(), expected_joiners};
    }
    for (endpoint& ip : made.addresses) ip.port = shared_->tcp.address().port;
    made.addresses.insert(made.addresses.begin(), local.address());
    shared_->local = acceptor{std::move(local), made.key(), expected_joiners};
    line_ = made.encode();
    if (!start_thread(thread_kind::channel, [shared = shared_] { shared->run(); })) {
      throw std::system_error{EAGAIN, std::generic_category(), "cannot start a thread"};
    }
  }
  join_listener(const join_listener&) = delete;
  join_listener& operator=(const join_listener&) = delete;

  ~join_listener() {
    shared_->stopping = true;
    shared_->wakeup.wake();
  }

  [[nodiscard]] const std::string& line() const noexcept { return line_; }

  /// Hands over the connections that have authenticated, oldest first. Some may have ended.
  [[nodiscard]] std::list<connection> take_waiting() {
    const std::lock_guard lock{shared_->mutex};
    return std::exchange(shared_->waiting, {});
  }

 private:
  static constexpr std::size_t expected_joiners = 1024;

  // The thread is detached, so it shares the ownership of everything that it uses.
  struct thread_state {
    NCCLPP_COLD void run() noexcept {
      while (!stopping) {
        try {
          serve();
        } catch (const std::exception&) {
          std::this_thread::sleep_for(milliseconds{50});  // Memory has run out.
        }
      }
    }

    void serve() {
      poller events;
      events.watch(wakeup);
      local.watch(events);
      tcp.watch(events);
      events.wait();
      std::list<connection> arrived = local.take();
      arrived.splice(arrived.end(), tcp.take());
      if (arrived.empty()) return;
      const std::lock_guard lock{mutex};
      // Joiners that have given up must not pile up in a job that seldom grows.
      for (auto next = waiting.begin(); next != waiting.end();) {
        next->advance();
        next = next->end() == end_reason::none ? std::next(next) : waiting.erase(next);
      }
      waiting.splice(waiting.end(), arrived);
    }

    acceptor local;
    acceptor tcp;
    waker wakeup;
    std::atomic<bool> stopping{false};
    std::mutex mutex;  // Guards `waiting`.
    std::list<connection> waiting;
  };

  std::shared_ptr<thread_state> shared_{new thread_state};
  std::string line_;
};

/// See invitations::issue. A communicator that has failed may still invite a replacement.
NCCLPP_COLD inline std::string issue_invitation(comm_state& world, const error_context& context) {
  const std::lock_guard lock{world.invited_mutex};
  if (world.closed()) refuse(context, "the communicator has been closed");
  try {
    if (!world.invited.listener) world.invited.listener.reset(new join_listener);
  } catch (const std::system_error& cause) {
    refuse<error>(context, cause.what());
  }
  return world.invited.listener->line();
}

}  // namespace detail
NCCLPP_END_NAMESPACE
