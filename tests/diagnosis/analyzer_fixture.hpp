#pragma once

/// \file
/// A referee and its witnesses on one thread, with a clock that the test turns.

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <deque>
#include <ncclpp/detail/diagnosis/failure_analyzer.hpp>
#include <ncclpp/detail/diagnosis/rank_reporter.hpp>
#include <ncclpp/detail/net/message_codec.hpp>
#include <vector>

#include "fake_member.hpp"

namespace verdict_tests {

using Catch::Matchers::ContainsSubstring;
using ranks = std::vector<int>;

/// Every message passes through its encoding.
class mock_trial {
 public:
  struct party {
    party(int rank, int size, std::optional<nc::call_check> check)
        : own{rank, size, check},
          who{detail::whereabouts::of("node" + std::to_string(rank / 8), 4700 + rank,
                                      "0000:1c:00.0")} {
      own.attach(member);
    }

    party& calls(const detail::noted_call& call, bool stuck = false, bool joins = false) {
      const detail::noted_call numbered = member->begin(call, stuck, joins);
      own.calls().note(&numbered, 1, sizeof numbered);
      return *this;
    }
    party& hangs_in(const detail::noted_call& call) { return calls(call, true); }
    party& grouped_with(const detail::noted_call& call) { return calls(call, false, true); }
    void leaves() {
      own.amend([](detail::stance& s) { s.left = true; });
    }
    void takes_native() {
      own.amend([](detail::stance& s) { s.hidden = true; });
    }
    void complains(const detail::fault& seen = timed_out()) {
      own.amend([&](detail::stance& s) { s.complaint = std::make_shared<detail::fault>(seen); });
    }
    void confirms() {
      const std::uint64_t up_to = own.calls().meeting_point();
      own.amend([&](detail::stance& s) {
        ++s.confirm;
        s.confirm_up_to = up_to;
      });
    }
    [[nodiscard]] bool confirmed() const { return own.told().confirmed == own.state().confirm; }
    void bids(int outsiders = 0) {
      own.amend([&](detail::stance& s) { s.bid = detail::recovery_bid{60s, outsiders}; });
    }

    std::shared_ptr<stand_in> member = std::make_shared<stand_in>();
    detail::witness own;
    detail::whereabouts who;
    detail::witness::cursor informed;
    bool frozen = false;
  };

  explicit mock_trial(int size, std::optional<nc::call_check> check = {})
      : mock_trial{std::vector(static_cast<std::size_t>(size), check)} {}

  explicit mock_trial(const std::vector<std::optional<nc::call_check>>& checks)
      : size_{static_cast<int>(checks.size())} {
    for (const auto check : checks) {
      parties_.emplace_back(static_cast<int>(parties_.size()), size_, check).who.heard = now_;
    }
    seat_referee();
  }

  party& operator[](int rank) { return parties_.at(static_cast<std::size_t>(rank)); }
  detail::referee& judge() { return *judge_; }

  /// Every rank but those in `except` makes the call.
  void all(const detail::noted_call& call, const ranks& except = {}, bool stuck = false) {
    for (int rank = 0; rank < size_; ++rank) {
      if (!std::count(except.begin(), except.end(), rank)) (*this)[rank].calls(call, stuck);
    }
  }
  void all_hang_in(const detail::noted_call& call, const ranks& except = {}) {
    all(call, except, true);
  }

  /// Lets time pass, in steps of 10 ms.
  void pass(std::chrono::milliseconds time = 10ms) {
    for (const auto end = now_ + time; now_ < end; now_ += 10ms) {
      for (party& each : parties_) {
        if (!each.frozen) each.who.heard = now_;
        each.who.silent = now_ - each.who.heard > 500ms;
      }
      while (exchange()) ++rounds;
    }
  }

  /// A new referee takes over, and inherits only the wills.
  void replace_referee() {
    const std::unique_ptr<detail::referee> old = std::move(judge_);
    seat_referee();
    for (const int rank : old->seats().where([](auto& s) { return s.state.left; })) {
      const auto bytes = detail::encode_record({{0, size_, rank}, rank, old->will_of(rank)});
      judge_->inherit(rank, *detail::decode_record(bytes, size_).value().will, now_);
    }
  }

  /// The verdict, which every rank that runs and has not left must have been given.
  detail::fault verdict(detail::fault_kind kind, const ranks& suspects) {
    REQUIRE(judge_->verdict() != nullptr);
    const detail::fault& ruled = *judge_->verdict();
    INFO(ruled.message);
    CHECK(ruled.kind == kind);
    CHECK(ruled.suspects == suspects);
    for (party& each : parties_) {
      if (each.frozen || each.who.gone || each.own.state().left) continue;
      REQUIRE(each.member->failed());
      CHECK(each.member->cause()->message == ruled.message);
      CHECK(each.member->cause()->suspects == suspects);
    }
    return ruled;
  }

  /// The verdict's text, or nothing if there is none.
  [[nodiscard]] std::string accusation() const {
    return judge_->verdict() ? judge_->verdict()->message : "";
  }

  bool settling = false;  ///< As after a change of coordinator.
  int rounds = 0;
  std::size_t questions = 0;
  std::vector<std::string> statements;  ///< Every one so far, encoded.
  std::vector<std::string> directives;

 private:
  void seat_referee() {
    judge_ = std::make_unique<detail::referee>(size_);
    for (int rank = 0; rank < size_; ++rank) {
      judge_->place(rank, (*this)[rank].who);
      (*this)[rank].informed = {};
    }
  }

  template <class Message>
  Message carried(int rank, const Message& message, std::vector<std::string>& log) {
    detail::seat_address seat{0, size_, rank};
    log.push_back(detail::encode_for(seat, message));
    Message arrived;
    if (!detail::decode_for(log.back(), size_, seat, arrived)) FAIL("a message does not decode");
    return arrived;
  }

  bool exchange() {
    for (int rank = 0; rank < size_; ++rank) {
      party& each = (*this)[rank];
      if (each.frozen || each.who.gone) continue;
      for (auto& order : std::exchange(mail_[rank], {})) each.own.hear(order, each.informed);
      if (const auto said = each.own.testify(each.informed, true)) {
        judge_->hear(rank, carried(rank, *said, statements), now_);
      }
    }
    const detail::directives orders = judge_->step(now_, settling);
    for (const auto& [rank, order] : orders) {
      questions += order.questions.size();
      mail_[rank].push_back(carried(rank, order, directives));
    }
    return !orders.empty();
  }

  int size_;
  detail::clock::time_point now_{1h};
  std::deque<party> parties_;
  std::unique_ptr<detail::referee> judge_;
  std::map<int, std::vector<detail::directive>> mail_;
};

}  // namespace verdict_tests
