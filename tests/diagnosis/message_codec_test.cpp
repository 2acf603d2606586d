#include <random>

#include "analyzer_fixture.hpp"

namespace verdict_tests {
namespace {

// A run that sends every kind of message.
void eventful_run(mock_trial& trial) {
  trial.all(all_reduce());
  trial[0].calls(send_to(1)).calls(all_reduce()).confirms();
  trial[3].calls(all_reduce()).calls(all_reduce()).leaves();
  trial[2].own.amend([](detail::stance& s) { ++s.query; });
  trial.pass();
  trial[1].hangs_in(recv_from(0, 1)).complains();
  for (const int rank : {0, 1, 2}) trial[rank].bids();
  trial.pass(1s);
  REQUIRE(trial.judge().plan() != nullptr);
}

TEST_CASE("no truncated or extended message decodes") {
  mock_trial trial{4};
  eventful_run(trial);
  for (const std::string& whole : trial.statements) {
    std::size_t accepted = 0;
    for (std::size_t size = 0; size <= whole.size() + 1; ++size) {
      detail::seat_address seat;
      detail::statement said;
      accepted += detail::decode_for((whole + '\0').substr(0, size), 4, seat, said);
    }
    CHECK(accepted == 1);
  }
}

TEST_CASE("whatever decodes is safe to give to a referee or a witness") {
  mock_trial source{4};
  eventful_run(source);
  std::mt19937 random{1};
  const auto damaged = [&](const std::vector<std::string>& corpus) {
    std::string bytes = corpus[random() % corpus.size()];
    for (auto flips = random() % 4; flips > 0; --flips) {
      bytes[random() % bytes.size()] = static_cast<char>(random() % 2 ? random() % 4 : random());
    }
    return bytes;
  };
  int decoded = 0;
  for (int round = 0; round < 400; ++round) {
    mock_trial trial{4};
    for (int i = 0; i < 20; ++i) {
      const auto now = detail::clock::time_point{1h} + i * 50ms;
      detail::seat_address seat;
      detail::statement said;
      if (detail::decode_for(damaged(source.statements), 4, seat, said) && seat.size == 4) {
        ++decoded;
        if (round % 2 == 0) said.verdict = nullptr;
        trial.judge().hear(seat.rank, std::move(said), now);
        trial.judge().step(now);
      }
      detail::directive order;
      if (detail::decode_for(damaged(source.directives), 4, seat, order) && seat.size == 4) {
        auto& party = trial[seat.rank].calls(all_reduce());
        party.own.hear(std::move(order), party.informed);
        party.own.testify(party.informed, true);
      }
    }
    const std::string words = trial.accusation();
    REQUIRE(words == detail::printable(words, 8192));
  }
  CHECK(decoded > 2000);
}

}  // namespace
}  // namespace verdict_tests
