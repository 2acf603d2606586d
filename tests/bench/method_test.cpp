// The parts of ncclpp-bench that need no GPU: its order of turns, statistics, reference data and
// JSON.

#include "../../examples/tools/bench/json.hpp"
#include "../../examples/tools/bench/reference.hpp"
#include "../../examples/tools/bench/statistics.hpp"

#include <catch2/catch_test_macros.hpp>

#include <cstring>
#include <map>

namespace {

using ncclpp::datatype;
using ncclpp::reduction_kind;

bench::trial all_reduce_of(datatype type, reduction_kind op, int ranks) {
  return {bench::all_collectives.front(), type, op, -1, ranks, 1024};
}

/// Reduces the ranks' float inputs the plain way, leaving out the first `skipped`.
bench::byte_string total_of(const bench::trial& run, int skipped, float scale) {
  std::vector<float> total(bench::data_period);
  std::vector<float> input(bench::data_period);
  for (int rank = skipped; rank < run.ranks; ++rank) {
    const bench::byte_string bytes = bench::input_period(run, rank, 0);
    std::memcpy(input.data(), bytes.data(), bytes.size());
    for (std::size_t i = 0; i < total.size(); ++i) total[i] += input[i] * scale;
  }
  bench::byte_string bytes(total.size() * sizeof(float));
  std::memcpy(bytes.data(), total.data(), bytes.size());
  return bytes;
}

}  // namespace

TEST_CASE("a name keeps its characters in JSON, and a stray byte is replaced") {
  CHECK(bench::text_of("n\xC5\x93ud \"7\"") == R"("n\u0153ud \"7\"")");
  CHECK(bench::text_of("gpu\xFF") == "\"gpu\\ufffd\"");
}

TEST_CASE("each contender has every place and every predecessor equally often") {
  for (std::size_t count = 2; count <= 7; ++count) {
    std::map<std::pair<std::size_t, std::size_t>, int> places;
    std::map<std::pair<std::size_t, std::size_t>, int> neighbours;
    for (std::size_t round = 0; round < 2 * count; ++round) {
      for (std::size_t turn = 0; turn < count; ++turn) {
        const std::size_t who = bench::contender_at(round, turn, count);
        ++places[{turn, who}];
        if (turn > 0) ++neighbours[{bench::contender_at(round, turn - 1, count), who}];
      }
    }
    CAPTURE(count);
    CHECK(places.size() == count * count);
    CHECK(neighbours.size() == count * (count - 1));
    for (const auto& each : places) CHECK(each.second == 2);
    for (const auto& each : neighbours) CHECK(each.second == 2);
  }
}

TEST_CASE("a ratio is taken round by round, so drift and one outlier do not move it") {
  const bench::spread ratio =
      bench::paired({15, 30, 60, 9000, 240}, {10, 20, 40, 80, 160}, std::divides{});
  CHECK(ratio.median == 1.5);
  CHECK(ratio.high == 1.5);

  const bench::spread even = bench::spread_of({4, 1, 3, 2});
  CHECK(even.low == 1.75);
  CHECK(even.median == 2.5);
  CHECK(even.high == 3.25);
}

TEST_CASE("the reference notices a missing rank, however many there are") {
  for (const int ranks : {2, 7, 100}) {
    for (const reduction_kind op : {reduction_kind::sum, reduction_kind::avg}) {
      CAPTURE(ranks, ncclpp::name_of(op));
      const bench::trial run = all_reduce_of(datatype::float32, op, ranks);
      const float scale = op == reduction_kind::avg ? 1.0F / static_cast<float>(ranks) : 1.0F;
      const bench::expectation expected{run, 0, 0, 0};
      CHECK(expected.count_wrong(total_of(run, 0, scale)) == 0);
      CHECK(expected.count_wrong(total_of(run, 1, scale)) > 0);
    }
  }
}

TEST_CASE("an output that was never written is wrong in every element and type") {
  for (std::size_t type = 0; type < bench::type_names.size(); ++type) {
    const bench::trial run = all_reduce_of(static_cast<datatype>(type), reduction_kind::avg, 3);
    CAPTURE(run.type_name());
    const bench::byte_string garbage(10000 * run.element_bytes(), 0xff);
    CHECK(bench::expectation{run, 0, 0, 0}.count_wrong(garbage) == 10000);
  }
}
