#pragma once

/// \file
/// The work of a process's side-channel thread: it speaks for the process's ranks to whichever
/// coordinators dial it, and becomes one when there is none.

#include <ncclpp/detail/net/acceptor.hpp>
#include <ncclpp/detail/net/coordinator.hpp>

#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <thread>
#include <utility>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Used by one thread.
class side_node {
 public:
  explicit side_node(roster job)
      : job_{std::move(job)},
        pace_{job_.size()},
        door_{std::move(job_.door), job_.key, static_cast<std::size_t>(job_.size())},
        stepped_{clock::now()},
        orphaned_{job_.rank == 0 ? stepped_ : stepped_ + pace_.silence},
        place_{job_.rank == 0 ? 0 : -1} {}

  void admit(std::uint64_t id, std::shared_ptr<witness> rank) { ranks_[id] = std::move(rank); }

  /// Blocks until there may be something to do.
  void wait(const waker& alarm) {
    if (chair_) std::this_thread::sleep_until(stepped_ + pace_.batch);
    events_.watch(alarm);
    door_.watch(events_);
    for (audience& each : audiences_) {
      events_.watch(each.wire);
      if (each.pleaded && is_live(each, stepped_))
        events_.wake_at(*each.pleaded + pace_.acknowledge);
    }
    if (chair_) {
      chair_->watch(events_, stepped_);
    } else if (orphaned_ && turn() > stepped_) {
      events_.wake_at(turn());
    }
    events_.wait(next_report_);
  }

  void step() {
    const clock::time_point now = clock::now();
    if (now - std::exchange(stepped_, now) > pace_.silence / 2 + pace_.report) forgive(now);
    for (detail::link& proven : door_.take()) audiences_.push_back({std::move(proven), now});
    for (audience& each : audiences_) listen_to(each, now);
    audiences_.remove_if([](const audience& each) { return each.wire.ended(); });

    const bool routine = now >= next_report_;
    if (routine) next_report_ = now + pace_.report;
    std::vector<std::uint64_t> dropped;
    for (const auto& [id, rank] : ranks_) {
      if (rank->state().dropped) dropped.push_back(id);
    }
    for (audience& each : audiences_) speak_to(each, routine, now);
    for (const std::uint64_t id : dropped) {
      if (!has_been_heard(*ranks_.at(id))) continue;
      ranks_.erase(id);
      for (audience& each : audiences_) each.informed.erase(id);
    }
    consider_chair(now);
    if (chair_ && !chair_->step(now)) stand_down(now);
  }

  /// Whether the kernel has all that this node has said.
  [[nodiscard]] bool flushed() const noexcept {
    return (!chair_ || chair_->flushed()) &&
           std::all_of(audiences_.begin(), audiences_.end(),
                       [](const audience& each) { return each.wire.flushed(); });
  }

  /// The bytes between this node and its coordinators, both ways. Summed over the nodes of a job,
  /// it is all the traffic of the side channel.
  [[nodiscard]] std::uint64_t traffic() const noexcept { return traffic_; }

 private:
  // A coordinator, as its nodes see it.
  struct audience {
    detail::link wire;
    clock::time_point heard;
    int node = -1;
    std::optional<clock::time_point> pleaded = {};  // Since when it owes an answer.
    bool owed_pulse = false;
    std::uint64_t records_sent = 0;
    std::uint64_t bytes_counted = 0;
    std::map<std::uint64_t, witness::cursor> informed = {};
  };

  struct kept_record {
    std::string payload;
    bool has_will = false;
    std::uint64_t serial = 0;
  };

  bool is_live(const audience& one, clock::time_point now) const noexcept {
    return one.node >= 0 && now - one.heard <= pace_.silence &&
           (!one.pleaded || now - *one.pleaded < pace_.acknowledge);
  }

  // A last word that is a failure waits for a coordinator to hear it.
  bool has_been_heard(const witness& rank) const { return !orphaned_ || !rank.pressing(); }

  void forgive(clock::time_point now) {
    for (audience& each : audiences_) {
      each.heard = now;
      each.pleaded.reset();
    }
    if (orphaned_) orphaned_ = now;
    if (chair_) chair_->forgive(now);
  }

  void listen_to(audience& from, clock::time_point now) {
    while (std::optional<frame> next = from.wire.receive()) {
      from.heard = now;
      from.pleaded.reset();
      reader in{next->payload};
      switch (static_cast<side_frame>(next->type)) {
        case side_frame::beat:
          from.node = in.index(job_.size());
          from.owed_pulse = true;
          if (from.node < job_.rank) chair_.reset();
          break;
        case side_frame::directive:
          obey(from, next->payload);
          break;
        case side_frame::record:
          keep(from, std::move(next->payload));
          break;
        case side_frame::appoint:
          place_ = in.index(job_.size());
          break;
        case side_frame::forget:
          records_.erase(in.u64());
          break;
        default:
          break;
      }
    }
  }

  void obey(audience& from, std::string_view payload) {
    seat_address seat;
    directive order;
    if (!decode_for(payload, job_.size(), seat, order)) return;
    const auto found = ranks_.find(seat.id);
    if (found == ranks_.end() || found->second->rank() != seat.rank ||
        found->second->size() != seat.size) {
      return;
    }
    found->second->hear(std::move(order), from.informed[seat.id]);
  }

  void keep(audience& from, std::string payload) {
    const std::optional<seat_record> record = decode_record(payload, job_.size());
    if (!record) return;
    kept_record& kept = records_[record->seat.id][record->seat.rank];
    if (kept.serial != 0 && (kept.has_will || !record->will)) return;
    if (from.records_sent == last_record_) ++from.records_sent;  // It need not hear it back.
    kept = {std::move(payload), record->will.has_value(), ++last_record_};
  }

  void speak_to(audience& to, bool routine, clock::time_point now) {
    if (to.node < 0) return;
    for (auto next = records_.begin(); to.records_sent != last_record_ && next != records_.end();
         ++next) {
      for (const auto& [rank, kept] : next->second) {
        if (kept.serial > to.records_sent) to.wire.send(side_frame::record, kept.payload);
      }
    }
    to.records_sent = last_record_;

    // A frozen coordinator is still told what matters, for when it thaws, up to a point.
    const bool silent = now - to.heard > pace_.silence;
    for (const auto& [id, rank] : ranks_) {
      witness::cursor& informed = to.informed[id];
      if (silent && !to.wire.flushed() && !rank->pressing()) continue;
      const bool roll_call = informed.prompted && informed.questions.empty();
      std::optional<statement> said = rank->testify(informed, routine && !silent);
      if (!said) continue;
      if (roll_call && !said->doing.waiting) said->doing.elsewhere = waiting_anywhere();
      const bool plea = rank->pressing();
      if (plea && !to.pleaded) to.pleaded = now;
      to.wire.send(plea ? side_frame::plea : side_frame::statement,
                   encode_for({id, rank->size(), rank->rank()}, *said));
    }
    if (std::exchange(to.owed_pulse, false)) {
      to.wire.send(side_frame::pulse, writer{}.u8(chair_ ? 1 : 0).take());
    }
    const std::uint64_t bytes = to.wire.bytes_sent() + to.wire.bytes_received();
    traffic_ += bytes - std::exchange(to.bytes_counted, bytes);
  }

  std::string waiting_anywhere() const {
    for (const auto& each : ranks_) {
      std::string call = each.second->waiting_in();
      if (!call.empty()) return call;
    }
    return {};
  }

  // When this node takes over, unless another has by then. The heirs go first.
  clock::time_point turn() const noexcept {
    if (place_ >= 0) return *orphaned_ + place_ * pace_.succession;
    int steps = 2;
    for (int rest = job_.rank; rest > 1; rest /= 2) ++steps;
    return *orphaned_ + steps * pace_.succession + milliseconds{job_.rank};
  }

  void consider_chair(clock::time_point now) {
    if (chair_ || std::any_of(audiences_.begin(), audiences_.end(),
                              [&](const audience& each) { return is_live(each, now); })) {
      return orphaned_.reset();
    }
    const auto any_rank = [&](auto test) {
      return std::any_of(ranks_.begin(), ranks_.end(),
                         [&](auto& one) { return test(*one.second); });
    };
    const bool pressed = any_rank([](const witness& rank) { return rank.pressing(); });
    if (!orphaned_ || (pressed && *orphaned_ > now + pace_.acknowledge)) {
      orphaned_ = orphaned_ ? now + pace_.acknowledge : now;
    }
    if (!pressed && !any_rank([](const witness& rank) { return !rank.state().left; })) {
      return orphaned_.reset();  // This node needs no coordinator, and will soon be gone.
    }
    if (now >= turn()) take_chair(now);
  }

  // The other coordinator's link to this node may not be proven yet.
  void stand_down(clock::time_point now) {
    chair_.reset();
    audiences_.remove_if([&](const audience& each) { return each.node == job_.rank; });
    orphaned_ = now + pace_.acknowledge;
  }

  void take_chair(clock::time_point now) {
    // A private socket, so that this node hears its own coordinator even without a network.
    const listener inner = listener::local();
    detail::link to_self = detail::link::dial(inner.address(), job_.key);
    descriptor far = inner.accept();
    while (far && !same_user(far)) far = inner.accept();
    if (!far) throw std::system_error{errno, std::generic_category(), "accept"};
    chair_.emplace(job_, std::move(to_self), now);
    for (const audience& each : audiences_) {
      if (each.node >= 0 && each.node != job_.rank) chair_->last_heard(each.node, each.heard);
    }
    audiences_.push_back({detail::link::serve(std::move(far), job_.key, false), now});
    orphaned_.reset();
  }

  roster job_;
  side_pace pace_;
  acceptor door_;
  poller events_;
  std::map<std::uint64_t, std::shared_ptr<witness>> ranks_;  // By communicator.
  std::list<audience> audiences_;
  std::optional<coordinator> chair_;
  std::map<std::uint64_t, std::map<int, kept_record>> records_;  // By communicator and rank.
  std::uint64_t last_record_ = 0;
  std::uint64_t traffic_ = 0;
  clock::time_point stepped_;
  clock::time_point next_report_;
  std::optional<clock::time_point> orphaned_;  // Since when there has been no coordinator.
  int place_;                                  // In the succession, or -1.
};

}  // namespace detail
NCCLPP_END_NAMESPACE
