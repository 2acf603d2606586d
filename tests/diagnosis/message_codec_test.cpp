#include <random>

#include "shares.hpp"

namespace verdict_tests {
namespace {

// A run that sends every kind of message.
void eventful_run(analyzer_fixture& job) {
  job.all(all_reduce());
  for (const int rank : {0, 1, 2, 3}) all_to_all_v(job, rank);
  job[0].calls(send_to(1)).calls(all_reduce()).confirms();
  job[3].calls(all_reduce());
  all_to_all_v(job, 3);
  job[3].leaves();
  job[2].reporter.update([](detail::reported_state& s) { ++s.query; });
  job.pass();
  job[1].hangs_in(recv_from(0, 1)).observes();
  for (const int rank : {0, 1, 2}) job[rank].asks_to_recover();
  job.pass(1s);
  REQUIRE(job.analyzer().plan() != nullptr);
}

TEST_CASE("no truncated or extended message decodes") {
  analyzer_fixture job{4};
  eventful_run(job);
  for (const std::string& whole : job.reports) {
    std::size_t accepted = 0;
    for (std::size_t size = 0; size <= whole.size() + 1; ++size) {
      detail::rank_address address;
      detail::rank_report report;
      accepted += detail::message_codec::decode((whole + '\0').substr(0, size), 4, address, report);
    }
    CHECK(accepted == 1);
  }
}

TEST_CASE("a list of members decodes only with a rank of the job for each rank") {
  const auto decoded = [](const detail::rank_list& members) {
    detail::analyzer_reply sent;
    sent.members = members;
    detail::rank_address address{1, 4, 0};
    detail::analyzer_reply reply;
    const std::string bytes = detail::message_codec::encode(address, sent);
    return detail::message_codec::decode(bytes, 8, address, reply) ? reply.members.expanded()
                                                                   : ranks{};
  };
  for (const ranks& members :
       {ranks{0, 1, 2, 3}, ranks{7, 5, 3, 1}, ranks{2, 6, 7, 0}, ranks{0, 1, 2, 7}}) {
    CHECK(decoded(detail::rank_list::of(members)) == members);
  }
  for (const ranks& runs : {ranks{0, 1, 3}, ranks{5, 1, 4}, ranks{2, -1, 4}, ranks{0, 1, 4, 0},
                            ranks{0, 1, 5, 0, 0, -1}, ranks{0, 1 << 30, 4}}) {
    CHECK(decoded({runs}).empty());
  }
}

TEST_CASE("whatever decodes is safe to give to an analyzer or a reporter") {
  analyzer_fixture source{4};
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
    analyzer_fixture job{4};
    for (int i = 0; i < 20; ++i) {
      const auto now = detail::clock::time_point{1h} + i * 50ms;
      detail::rank_address address;
      detail::rank_report report;
      if (detail::message_codec::decode(damaged(source.reports), 4, address, report) &&
          address.size == 4) {
        ++decoded;
        if (round % 2 == 0) report.verdict = nullptr;
        job.analyzer().receive(address.rank, std::move(report), now);
        job.step(now);
      }
      detail::analyzer_reply reply;
      if (detail::message_codec::decode(damaged(source.replies), 4, address, reply) &&
          address.size == 4) {
        all_to_all_v(job, address.rank);
        auto& one = job[address.rank].calls(all_reduce());
        one.reporter.receive(std::move(reply), one.cursor);
        if (one.reporter.has_news(one.cursor, true)) one.reporter.make_report(one.cursor);
      }
    }
    const std::string message = job.verdict_text();
    REQUIRE(message == detail::printable(message, 8192));
  }
  CHECK(decoded > 2000);
}

}  // namespace
}  // namespace verdict_tests
