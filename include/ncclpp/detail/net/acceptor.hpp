#pragma once

/// \file
/// Keeps strangers away from the code that serves a listener.

#include <ncclpp/detail/net/link.hpp>
#include <ncclpp/detail/net/poller.hpp>

#include <list>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Accepts connections, and hands over only those that prove the key. The rest cost a bounded
/// number of descriptors for a bounded time, and never delay the ones behind them.
class acceptor {
 public:
  /// How long a connection may take to prove itself.
  static constexpr std::chrono::seconds patience{30};

  /// How many unproven connections are kept beyond `expected_peers`. The oldest makes way.
  static constexpr std::size_t max_strangers = 128;

  acceptor() = default;
  acceptor(listener socket, const digest& key, std::size_t expected_peers)
      : listener_{std::move(socket)}, key_{key}, capacity_{expected_peers + max_strangers} {}

  const endpoint& address() const noexcept { return listener_.address(); }

  /// Adds the listener and the unproven connections to the next wait of `events`.
  void watch(poller& events) {
    if (poller::clock::now() < resume_) {
      events.wake_at(resume_);
    } else {
      events.watch(listener_.fd(), knocked_);
    }
    for (visitor& each : visitors_) events.watch(each.connection);
    if (!visitors_.empty()) events.wake_at(visitors_.front().deadline);
  }

  /// The links that the last wait proved. They may hold frames already, and may even have ended.
  std::vector<link> take() {
    const auto now = poller::clock::now();
    std::vector<link> proven;
    visitors_.remove_if([&](visitor& each) {
      if (each.connection.proven()) {
        proven.push_back(std::move(each.connection));
        return true;
      }
      const link_end end = each.connection.end();
      if (end == link_end::wrong_key || end == link_end::wrong_version) {
        last_refusal_ = each.connection.why();
      }
      return end != link_end::none || now >= each.deadline;
    });
    if (std::exchange(knocked_, false)) admit(now);
    return proven;
  }

  /// Why another ncclpp process was last turned away, or nothing. A hint for error messages.
  const std::string& last_refusal() const noexcept { return last_refusal_; }

 private:
  struct visitor {
    link connection;
    poller::clock::time_point deadline;
  };

  // Takes fewer than it keeps, so each visitor gets its turn before a flood can push it out.
  void admit(poller::clock::time_point now) {
    for (std::size_t i = 0; i < max_strangers / 4; ++i) {
      descriptor socket = listener_.accept();
      if (!socket) {
        if (errno != EAGAIN && errno != ECONNABORTED) back_off(now);
        return;
      }
      if (visitors_.size() >= capacity_) visitors_.pop_front();
      visitors_.push_back(
          {link::serve(std::move(socket), key_, address().is_tcp()), now + patience});
    }
  }

  // Out of descriptors or memory. The listener stays readable, so polling it again would spin.
  void back_off(poller::clock::time_point now) {
    last_refusal_ = "accepting it failed: " + std::generic_category().message(errno);
    if (!visitors_.empty()) visitors_.pop_front();
    resume_ = now + std::chrono::milliseconds{10};
  }

  listener listener_;
  digest key_{};
  std::size_t capacity_ = 0;
  std::list<visitor> visitors_;
  poller::clock::time_point resume_;
  bool knocked_ = false;
  std::string last_refusal_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
