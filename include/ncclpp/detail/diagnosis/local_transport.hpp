#pragma once

/// \file
/// The channels of a team: witnesses and referees in one process, with function calls between them.

#include <ncclpp/core/threads.hpp>
#include <ncclpp/detail/diagnosis/failure_analyzer.hpp>
#include <ncclpp/detail/diagnosis/rank_channel.hpp>

#include <unistd.h>

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The referees of a team and of all that is split from it. Whoever has news delivers it and all
/// that follows from it; a thread does so ten times a second for the calls that nobody announces.
class team_court {
 public:
  explicit team_court(const std::vector<std::string>& bus_ids) {
    char host[256] = {};
    (void)::gethostname(host, sizeof host - 1);
    for (const std::string& gpu : bus_ids)
      places_.push_back(whereabouts::of(host, ::getpid(), gpu));
  }

  /// `place` is the rank in the first team.
  void admit(std::uint64_t id, std::size_t place, std::shared_ptr<witness> rank) {
    const std::lock_guard lock{mutex_};
    session& into = sessions_.try_emplace(id, rank->size()).first->second;
    if (rank->size() != into.judge.seats().size()) return;
    into.judge.place(rank->rank(), places_[place]);
    const int index = rank->rank();
    into.ranks[index] = {std::move(rank), place};
  }

  /// Passes messages until nobody has more to say.
  void deliver() {
    std::unique_lock lock{mutex_};
    bool busy = false;
    for (auto next = sessions_.begin(); next != sessions_.end();) {
      session& each = next->second;
      // New calls are taken once, so that a rank that never rests cannot keep this thread here.
      for (bool routine = true; exchange(each, routine);) routine = false;
      busy = busy || each.judge.busy();
      const bool over = !each.judge.seats().any([](const seat& s) { return !s.state.dropped; });
      next = over ? sessions_.erase(next) : std::next(next);
    }
    lock.unlock();
    const std::lock_guard pace{pace_mutex_};
    if (busy && !busy_) paced_.notify_all();
    busy_ = busy;
  }

  /// The thread's work, until `stop`.
  void run() noexcept {
    std::unique_lock lock{pace_mutex_};
    thread_ = std::this_thread::get_id();
    while (!stopping_) {
      paced_.wait_for(lock, milliseconds{busy_ ? 2 : 100});
      if (stopping_) break;
      lock.unlock();
      try {
        deliver();
      } catch (const std::bad_alloc&) {
        // The ranks' own deadlines still hold.
      }
      lock.lock();
    }
    stopped_.open();
  }

  void stop() noexcept {
    std::unique_lock lock{pace_mutex_};
    stopping_ = true;
    paced_.notify_all();
    const bool is_own_thread = thread_ == std::this_thread::get_id();
    lock.unlock();
    if (!is_own_thread) stopped_.wait_for(milliseconds{500});
  }

 private:
  struct attendee {
    std::shared_ptr<witness> rank;
    std::size_t place = 0;
    witness::cursor informed = {};
  };
  struct session {
    explicit session(int size) : judge{size} {}
    referee judge;
    std::map<int, attendee> ranks;
  };

  // One round. Returns whether the referee said anything.
  bool exchange(session& in, bool routine) {
    const clock::time_point now = clock::now();
    for (auto& [rank, each] : in.ranks) {
      const bool roll_call = each.informed.prompted && each.informed.questions.empty();
      std::optional<statement> said = each.rank->testify(each.informed, routine);
      if (!said) continue;
      if (roll_call && !said->doing.waiting) said->doing.elsewhere = waiting_at(each.place);
      in.judge.hear(rank, std::move(*said), now);
    }
    directives orders = in.judge.step(now);
    // Every member fails before any of them can be released.
    for (auto& [rank, order] : orders) {
      attendee& each = in.ranks.at(rank);
      each.rank->hear(std::move(order), each.informed);
    }
    return !orders.empty();
  }

  std::string waiting_at(std::size_t place) const {
    for (const auto& each : sessions_) {
      for (const auto& one : each.second.ranks) {
        std::string call = one.second.place == place ? one.second.rank->waiting_in() : "";
        if (!call.empty()) return call;
      }
    }
    return {};
  }

  std::vector<whereabouts> places_;
  std::mutex mutex_;
  std::map<std::uint64_t, session> sessions_;

  std::mutex pace_mutex_;
  std::condition_variable paced_;
  bool busy_ = false;
  bool stopping_ = false;
  std::thread::id thread_;
  latch stopped_;
};

/// One GPU's way to the court. The court's thread ends with the last of them.
class team_venue final : public venue {
 public:
  team_venue(std::shared_ptr<team_court> court, std::size_t place) noexcept
      : court_{std::move(court)}, place_{place} {}

  void admit(std::uint64_t id, std::shared_ptr<witness> rank) override {
    court_->admit(id, place_, std::move(rank));
  }
  void rouse() override { court_->deliver(); }
  void rouse_later() noexcept override {}
  [[nodiscard]] bool is_team() const noexcept override { return true; }

 private:
  std::shared_ptr<team_court> court_;
  std::size_t place_;
};

/// One channel for each GPU of a team, by rank. Starts one thread, or none for a team of one.
/// Throws `error` if the system has no thread to give.
inline std::vector<std::shared_ptr<peer_channel>> make_team_channels(
    const std::vector<std::string>& bus_ids, const options& settings) {
  const int size = static_cast<int>(bus_ids.size());
  std::shared_ptr<team_court> lease;
  if (size > 1) {
    const auto court = std::make_shared<team_court>(bus_ids);
    if (!start_thread("ncclpp-referee", [court] { court->run(); })) {
      refuse<error>({"team"}, "the system has no thread to give");
    }
    lease = {court.get(), [court](team_court* done) { done->stop(); }};
  }
  std::vector<std::shared_ptr<peer_channel>> channels;
  channels.reserve(bus_ids.size());
  for (int rank = 0; rank < size; ++rank) {
    auto place = std::make_shared<team_venue>(lease, static_cast<std::size_t>(rank));
    channels.push_back(
        std::make_shared<refereed_channel>(std::move(place), 0, rank, size, settings.check_calls));
  }
  return channels;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
