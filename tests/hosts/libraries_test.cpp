// Two shared libraries with hidden visibility, one C++17 and one C++20 with NDEBUG.

#include <collectives/rig.hpp>

#include "library.hpp"

namespace {

struct two_libraries : machine {
  const library& a = first_library();
  const library& b = second_library();
  nc::team team = a.make_team();
  nc::device_buffer<int> x = nc::device_buffer<int>(nc::device{0}, {1});
  nc::device_buffer<int> y = nc::device_buffer<int>(nc::device{1}, {2});
};

}  // namespace

TEST_CASE("no layout depends on NDEBUG or the language version") {
  REQUIRE(first_library().layouts != second_library().layouts);
  CHECK(first_library().layouts() == second_library().layouts());
}

TEST_CASE_METHOD(two_libraries, "a group opened in one library covers calls in the other") {
  b.group([&] {
    a.sum(team[0], x);
    b.sum(team[1], y);
    CHECK(sim::calls("ncclAllReduce") == 0);
    CHECK(a.catch_from([&] { a.read(x, team[0].stream()); }) == "usage_error");
  });
  CHECK(a.read(x, team[0].stream()) == 3);
  CHECK(b.read(y, team[1].stream()) == 3);
}

TEST_CASE_METHOD(two_libraries, "an error thrown in one library is caught in the other") {
  const auto mistaken = [&] {
    b.sum(team[0], x);
    b.sum(team[1], x);
  };
  CHECK(a.catch_from([&] { a.group(mistaken); }) == "device_mismatch_error");
  CHECK(sim::calls("ncclAllReduce") == 0);
  check_usable(team);
}

TEST_CASE_METHOD(two_libraries, "one library knows that the other's collective left garbage") {
  check_usable(team);
  sim::stall_collectives();
  a.group([&] {
    a.sum(team[0], x);
    a.sum(team[1], y);
  });
  team.abort();
  CHECK(a.catch_from([&] { b.read(x, nc::stream_ref::null_stream()); }) == "aborted_error");
}
