#include <fmt/ranges.h>  // To which a pinned_buffer looks like a range.

#include <ncclpp/fmt.hpp>

#include "rig.hpp"

TEST_CASE("ncclpp's values format as strings") {
  const nc::peer_link link{nc::device{7}, nc::device{0}, nc::peer_state::already_enabled};
  CHECK(fmt::format("{:>7}|{}", nc::device{3}, link) == "  GPU 3|GPU 7 -> GPU 0: already_enabled");
  CHECK(fmt::format("{} {}", nc::datatype::bfloat16, nc::call_site{"a/b.cpp", 4}) ==
        "bfloat16 b.cpp:4");
  CHECK(fmt::format("{} {} {}", nc::avg, nc::reduction{nc::min}, nc::premul_sum{2}) ==
        "avg min premul_sum");
  CHECK(fmt::format("{}", nc::communicator{}) == "no communicator");
}

TEST_CASE_METHOD(two_ranks, "buffers, communicators and their calls format as strings") {
  using Catch::Matchers::ContainsSubstring;
  const nc::pinned_buffer<int> pinned(3);
  CHECK(fmt::format("{}", team[1]) == "rank 1 of 2 on GPU 7");
  CHECK(fmt::format("{}", nc::communicator_ref{team[0]}) == "rank 0 of 2 on GPU 5");
  CHECK(fmt::format("{}; {}", x[0], x[1].part(0, 2)) ==
        "4 x float32 on GPU 5; 2 x float32 on GPU 7");
  CHECK(fmt::format("{}; {}", pinned, nc::any_span{pinned}) == "3 x int32; 3 x int32");
  nc::group([&] { sum_all(); });
  team.wait();
  CHECK_THAT(
      fmt::format("{}", team[0].history()),
      ContainsSubstring("all_reduce #") && ContainsSubstring("(4 x float32, sum) at rig.hpp"));
}
