#pragma once

/// \file
/// An analyzer and its ranks' reporters on one thread, with a clock that the test advances.

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <deque>
#include <ncclpp/detail/diagnosis/job_analyzer.hpp>
#include <ncclpp/detail/diagnosis/rank_reporter.hpp>
#include <ncclpp/detail/net/message_codec.hpp>
#include <vector>

#include "fake_member.hpp"

namespace verdict_tests {

using Catch::Matchers::ContainsSubstring;
using ranks = std::vector<int>;

/// Every message passes through its encoding.
class analyzer_fixture {
 public:
  struct test_rank {
    test_rank(int rank, int size, std::optional<nc::call_check> check)
        : reporter{rank, size, check, {"world", 0, 0, rank}},
          process{detail::rank_process::of("node" + std::to_string(rank / 8), 4700 + rank,
                                           "0000:1c:00.0")} {
      reporter.attach(member);
    }

    test_rank& calls(const detail::noted_call& call, bool stuck = false, bool joins = false) {
      const detail::noted_call numbered = member->begin(call, stuck, joins);
      reporter.calls().note(&numbered, 1, sizeof numbered);
      return *this;
    }
    test_rank& hangs_in(const detail::noted_call& call) { return calls(call, true); }
    test_rank& grouped_with(const detail::noted_call& call) { return calls(call, false, true); }
    void leaves() {
      reporter.update([](detail::reported_state& s) { s.left = true; });
    }
    void takes_native() {
      reporter.update([](detail::reported_state& s) { s.log_incomplete = true; });
    }
    void observes(const detail::fault& seen = timed_out()) {
      reporter.update(
          [&](detail::reported_state& s) { s.observed = std::make_shared<detail::fault>(seen); });
    }
    void confirms() {
      const std::uint64_t up_to = reporter.calls().position_to_confirm();
      reporter.update([&](detail::reported_state& s) {
        ++s.confirm;
        s.confirm_up_to = up_to;
      });
    }
    [[nodiscard]] bool confirmed() const {
      return reporter.decisions().confirmed == reporter.state().confirm;
    }
    void asks_to_recover(int excluded = 0) {
      reporter.update([&](detail::reported_state& s) {
        s.recovery = detail::recovery_request{60s, excluded};
      });
    }

    std::shared_ptr<fake_member> member = std::make_shared<fake_member>();
    detail::rank_reporter reporter;
    detail::rank_process process;
    detail::rank_reporter::cursor cursor;
    bool frozen = false;
  };

  explicit analyzer_fixture(int size, std::optional<nc::call_check> check = {})
      : analyzer_fixture{std::vector(static_cast<std::size_t>(size), check)} {}

  explicit analyzer_fixture(const std::vector<std::optional<nc::call_check>>& checks)
      : size_{static_cast<int>(checks.size())} {
    for (const auto check : checks) {
      ranks_.emplace_back(static_cast<int>(ranks_.size()), size_, check).process.last_heard = now_;
    }
    make_analyzer();
  }

  test_rank& operator[](int rank) { return ranks_.at(static_cast<std::size_t>(rank)); }
  detail::failure_analyzer& analyzer() { return *analyzer_; }
  void step(detail::clock::time_point now) {
    job_->step(now, [this](const detail::rank_table&) { return catching_up; });
  }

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
      for (test_rank& each : ranks_) {
        if (!each.frozen) each.process.last_heard = now_;
        each.process.silent = now_ - each.process.last_heard > 500ms;
      }
      while (exchange()) ++rounds;
    }
  }

  /// A new analyzer takes over, and gets only the final reports of the ranks that have left.
  void replace_analyzer() {
    const std::unique_ptr<detail::job_analyzer> old_job = std::move(job_);
    const std::unique_ptr<detail::listed_analyzer> old = std::move(analyzer_);
    make_analyzer();
    for (int rank = 0; rank < size_; ++rank) {
      if (!old->ranks()[rank].reported.left) continue;
      const detail::rank_record record{rank, old->identity_of(rank), true, old->final_report(rank)};
      std::vector<std::string> unused;
      analyzer_->restore(rank, round_trip(rank, record, unused).final_report, now_);
    }
  }

  /// The verdict, which every rank that runs and has not left must have been given.
  detail::fault verdict(detail::fault_kind kind, const ranks& suspects) {
    REQUIRE(analyzer_->verdict() != nullptr);
    const detail::fault& decided = *analyzer_->verdict();
    INFO(decided.message);
    CHECK(decided.kind == kind);
    CHECK(decided.suspects == suspects);
    for (test_rank& each : ranks_) {
      if (each.frozen || each.process.exited || each.reporter.state().left) continue;
      REQUIRE(each.member->failed());
      CHECK(each.member->cause()->message == decided.message);
      CHECK(each.member->cause()->suspects == suspects);
    }
    return decided;
  }

  /// The verdict's text, or nothing if there is none.
  [[nodiscard]] std::string verdict_text() const {
    return analyzer_->verdict() ? analyzer_->verdict()->message : "";
  }

  bool catching_up = false;  ///< As after a change of coordinator.
  int rounds = 0;
  std::size_t requests = 0;
  std::vector<std::string> reports;  ///< Every one so far, encoded.
  std::vector<std::string> replies;

 private:
  void make_analyzer() {
    job_ = std::make_unique<detail::job_analyzer>();
    analyzer_ = std::make_unique<detail::listed_analyzer>(*job_, size_);
    for (int rank = 0; rank < size_; ++rank) {
      analyzer_->set_process(rank, (*this)[rank].process, (*this)[rank].reporter.identity());
      (*this)[rank].cursor = {};
    }
  }

  template <class Message>
  Message round_trip(int rank, const Message& message, std::vector<std::string>& log) {
    detail::rank_address address{0, size_, rank};
    log.push_back(detail::message_codec::encode(address, message));
    Message arrived;
    if (!detail::message_codec::decode(log.back(), size_, address, arrived))
      FAIL("a message does not decode");
    return arrived;
  }

  bool exchange() {
    for (int rank = 0; rank < size_; ++rank) {
      test_rank& each = (*this)[rank];
      if (each.frozen || each.process.exited) continue;
      for (auto& reply : std::exchange(in_flight_[rank], {})) {
        each.reporter.receive(std::move(reply), each.cursor);
      }
      if (!each.reporter.has_news(each.cursor, true)) continue;
      analyzer_->receive(rank, round_trip(rank, each.reporter.make_report(each.cursor), reports),
                         now_);
    }
    step(now_);
    bool replied = false;
    for (int rank = 0; rank < size_; ++rank) {
      if (!analyzer_->ranks()[rank].has_reply) continue;
      const detail::analyzer_reply reply = analyzer_->take_reply(rank);
      requests += reply.requests.size();
      in_flight_[rank].push_back(round_trip(rank, reply, replies));
      replied = true;
    }
    return replied;
  }

  int size_;
  detail::clock::time_point now_{1h};
  std::deque<test_rank> ranks_;
  std::unique_ptr<detail::job_analyzer> job_;
  std::unique_ptr<detail::listed_analyzer> analyzer_;
  std::map<int, std::vector<detail::analyzer_reply>> in_flight_;
};

}  // namespace verdict_tests
