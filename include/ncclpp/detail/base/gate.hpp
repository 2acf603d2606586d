#pragma once

#include <ncclpp/detail/base/clock.hpp>

#include <atomic>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Counts the threads that are using a resource, so that it can be closed to new users and freed
/// once the present ones have left.
class gate {
 public:
  /// Holds the gate for a scope. It is false if the gate was already closed.
  class guard {
   public:
    explicit guard(gate& entered) noexcept
        : gate_(entered), open_((gate_.word_.fetch_add(1) & closed) == 0) {}
    guard(const guard&) = delete;
    guard& operator=(const guard&) = delete;
    ~guard() { gate_.word_.fetch_sub(1); }
    explicit operator bool() const noexcept { return open_; }

   private:
    gate& gate_;
    bool open_;
  };

  void close() noexcept { word_.fetch_or(closed); }
  void reopen() noexcept { word_.fetch_and(~closed); }
  [[nodiscard]] bool is_open() const noexcept { return (word_.load() & closed) == 0; }
  [[nodiscard]] bool empty() const noexcept { return (word_.load() & ~closed) == 0; }

  void close_and_wait() noexcept {
    close();
    poll_until([this] { return empty(); });
  }

 private:
  static constexpr std::uint32_t closed = 1U << 31U;
  std::atomic<std::uint32_t> word_{0};
};

}  // namespace detail
NCCLPP_END_NAMESPACE
