// What ten times the ranks cost, in bytes. side_channel_bench measures the times.

#include <malloc.h>

#include <catch2/generators/catch_generators.hpp>
#include <ncclpp/detail/net/roster_table.hpp>
#include <support/support.hpp>

#include "shares.hpp"

namespace verdict_tests {
namespace {

double heap_in_use() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<double>(heap.uordblks + heap.hblkhd);
}

// Eight to a host, on IPv6, with process ids and ports that follow no pattern.
std::vector<detail::roster_entry> entries_of(int size) {
  std::vector<detail::roster_entry> entries;
  for (int rank = 0; rank < size; ++rank) {
    const std::uint64_t noise = detail::mix(1, static_cast<std::uint64_t>(rank));
    const auto port = static_cast<std::uint16_t>(noise);
    entries.push_back({detail::text("gpu-node-", rank / 8, ".cluster.example"),
                       static_cast<int>(noise >> 42), detail::text("0000:1", rank % 8, ":00.0"),
                       *detail::endpoint::numeric(detail::text("2001:db8::", rank / 8), port)});
  }
  return entries;
}

// The heap of one rank's log after an all_to_all_v.
double log_bytes(int size) {
  std::vector calls{call_of(nc::call_kind::all_to_all_v)};
  for (int peer = 0; peer < size; ++peer) {
    calls.push_back(as_part(send_to(peer)));
    calls.push_back(as_part(recv_from(peer)));
  }
  const double before = heap_in_use();
  detail::call_log log{0, size};
  log.note(calls.data(), calls.size(), sizeof calls[0]);
  return heap_in_use() - before;
}

// What the reports add to the heap, and the bytes of all messages, for each rank.
struct exchange_cost {
  double heap;
  double traffic;
};

// All ranks make two, one rank perhaps late, and then they leave.
exchange_cost cost_of_exchange(int size, bool one_is_late) {
  std::optional<analyzer_fixture> job{size};
  for (int rank = 0; rank < size; ++rank) all_to_all_v(*job, rank);
  for (int rank = one_is_late ? 1 : 0; rank < size; ++rank) all_to_all_v(*job, rank);
  const double heap_before = heap_in_use();
  job->pass(500ms);
  if (one_is_late) all_to_all_v(*job, 0);
  for (int rank = 0; rank < size; ++rank) (*job)[rank].leaves();
  job->pass();
  CHECK(job->verdict_text().empty());
  CHECK((*job)[size - 1].reporter.decisions().leave_acknowledged);
  double traffic = 0;
  for (std::vector<std::string>* log : {&job->reports, &job->replies}) {
    for (const std::string& each : std::exchange(*log, {})) traffic += double(each.size());
  }
  return {(heap_in_use() - heap_before) / size, traffic / size};
}

TEST_CASE("an all_to_all_v of ten times the ranks costs the analyzer no more for each") {
  const bool one_is_late = GENERATE(false, true);
  const exchange_cost small = cost_of_exchange(30, one_is_late);
  const exchange_cost large = cost_of_exchange(300, one_is_late);
  CHECK(large.traffic < 1.1 * small.traffic);
  if (support::under_sanitizer()) return;  // Its heap is not the one that mallinfo2 counts.
  CHECK(large.heap < 2048);
}

TEST_CASE("a rank's log of an all_to_all_v grows by a few bytes for each peer") {
  if (support::under_sanitizer()) SKIP("the sanitizer has its own heap");
  CHECK((log_bytes(10'000) - log_bytes(1000)) / 9000 < 6);
}

TEST_CASE("a roster takes about twenty bytes a rank, in memory and on the wire") {
  const int size = GENERATE(1000, 10'000);
  detail::writer out;
  detail::roster_table{entries_of(size)}.write(out);
  const std::string bytes = out.take();
  CHECK(double(bytes.size()) / size < 20);
  if (support::under_sanitizer()) return;
  const double before = heap_in_use();
  detail::reader in{bytes};
  const detail::roster_table table = detail::roster_table::read(in);
  CHECK(table.size() == size);
  CHECK((heap_in_use() - before) / size < 21);
}

TEST_CASE("the members of an axis take the same bytes however many they are") {
  const auto bytes_for = [](int size) {
    ranks members;
    for (int rank = 0; rank < size; ++rank) members.push_back(3 + 8 * rank);
    detail::analyzer_reply reply;
    reply.members = detail::rank_list::of(members);
    CHECK(reply.members.expanded() == members);
    return detail::message_codec::encode({1, size, 0}, reply).size();
  };
  CHECK(bytes_for(1000) == bytes_for(100));
}

}  // namespace
}  // namespace verdict_tests
