#include <catch2/catch_test_macros.hpp>
#include <ncclpp/detail/bootstrap/mesh_placement.hpp>
#include <random>
#include <set>

namespace placement_tests {
namespace {

using ncclpp::detail::mesh_place;
using ncclpp::detail::slice_geometry;
using positions = std::vector<int>;

constexpr int none = -1;

// From the survivors' positions in a mesh of `slices` to their new ones.
positions placed(const positions& before, int slices, const slice_geometry& geometry) {
  std::vector<mesh_place> places;
  for (const int each : before)
    places.push_back(each < 0 ? mesh_place{} : geometry.place_of(each, slices));
  positions now;
  for (const mesh_place each : ncclpp::detail::place_ranks(places, geometry)) {
    now.push_back(each.slice < 0 ? none
                                 : geometry.position_of(
                                       each, geometry.slices_for(static_cast<int>(before.size()))));
  }
  return now;
}

TEST_CASE("whole slices are kept, and what is left of a broken one is spare") {
  CHECK(placed({0, 1, 2}, 2, {1, 2, true}) == positions{0, 1, none});
  CHECK(placed({1, 2, 3}, 2, {1, 2, true}) == positions{none, 0, 1});
  // With the rest axis last, a slice is every third position.
  CHECK(placed({0, 2, 3, 4, 5}, 3, {2, 1, true}) == positions{0, 1, 2, none, 3});
}

TEST_CASE("a hole is filled before a slice is dropped, by a rank of the same offset if possible") {
  CHECK(placed({0, 3, 4, 5}, 3, {1, 2, true}) == positions{0, 1, 2, 3});
  CHECK(placed({0, 1, 2, none}, 2, {1, 2, true}) == positions{0, 1, 2, 3});
  CHECK(placed({none, 0, 1, 4, 5}, 2, {1, 3, true}) == positions{none, 0, 1, none, 2});
}

TEST_CASE("a mesh without a rest axis is whole or has no places") {
  CHECK(placed({0, 1, 3}, 1, {1, 4, false}) == positions{none, none, none});
  CHECK(placed({0, 1, 3, none, none}, 1, {1, 4, false}) == positions{0, 1, 3, 2, none});
}

TEST_CASE("every place goes to exactly one rank, whatever the ranks claim") {
  std::mt19937 random{1};
  const auto below = [&](int limit) {
    return static_cast<int>(random() % static_cast<unsigned>(limit));
  };
  for (int round = 0; round < 2000; ++round) {
    const slice_geometry geometry{1 + below(3), 1 + below(3), true};
    const int slices = 1 + below(4);
    positions before(static_cast<std::size_t>(1 + below(30)));
    for (int& each : before) each = below(slices * geometry.slice_size() + 1) - 1;
    std::multiset<int> found;
    for (const int each : placed(before, slices, geometry)) {
      if (each != none) found.insert(each);
    }
    std::multiset<int> all;
    const int ranks = static_cast<int>(before.size());
    for (int place = 0; place < ranks - ranks % geometry.slice_size(); ++place) all.insert(place);
    REQUIRE(found == all);
  }
}

}  // namespace
}  // namespace placement_tests
