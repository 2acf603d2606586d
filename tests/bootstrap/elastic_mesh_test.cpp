// Processes join a running mesh.
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "elastic.hpp"

namespace elastic {
namespace {

const std::vector<nc::axis> axes{{"dp", nc::rest}, {"tp", 2}};

void check_axes(const mesh& grid, int slices) {
  REQUIRE(grid["dp"].size() == slices);
  REQUIRE(grid["tp"].size() == 2);
  CHECK(grid["tp"].timeout() == settings().timeout);
  check_sum(grid["dp"]);
  check_sum(grid["tp"]);
}

}  // namespace

// Rank 1 is killed, and process 4 takes its place. That touches its GPU only after the kill.
NCCLPP_RANK_PROGRAM(replacement) {
  mesh grid;
  if (self.rank() == 4) {
    grid = mesh{join(self), axes};
  } else {
    grid = mesh{connect(self, 4), axes};
    const std::string invitation = grid.world().invite();
    check_axes(grid, 2);
    grid.world().barrier();
    grid.wait();
    self.put("ready" + std::to_string(self.rank()));
    for (const char* key : {"ready0", "ready1", "ready2", "ready3"}) self.get(key);
    if (self.rank() == 1) std::raise(SIGKILL);
    CHECK_THROWS_AS(grid.world().all_reduce_value(1, nc::sum), nc::peer_lost_error);
    grid = nc::recover(std::move(grid));
    CHECK(grid.is_spare() == (self.rank() == 0));
    if (self.rank() == 3) self.put("invitation", invitation);
    while (grid.size() < 4) {
      if (!grid.is_spare()) check_axes(grid, 1);
      grid = nc::grow(std::move(grid));
    }
  }
  CHECK(grid.world().previous_ranks() == ints{0, 1, 2, -1});
  CHECK(grid["tp"].rank() == (self.rank() == 4 ? 1 : self.rank() % 2));
  check_axes(grid, 2);
  grid.close();
}

TEST_CASE("grow: a 2 x 2 mesh goes through a kill, a recovery and a grow", "[gpu]") {
  support::ranks launched{"replacement", 5, launch()};
  require_all_but(launched, 5, 1);
}

TEST_CASE("grow: a mesh takes a replacement through ncclCommGrow") {
  support::ranks launched{"replacement", 5, launch({}, "22902")};
  require_all_but(launched, 5, 1);
}

NCCLPP_RANK_PROGRAM(lone_spare) {
  mesh grid{self.rank() < 2 ? connect(self, 2) : join(self), axes};
  if (self.rank() == 2) {
    CHECK(grid.is_spare());
    int rounds = 0;
    for (; grid; ++rounds) grid = nc::grow(std::move(grid));
    CHECK(rounds == 3);
    return;
  }
  if (self.rank() == 0) self.put("invitation", grid.world().invite());
  grow_to(grid, 3);
  const nc::basic_communicator_ref<api> before = grid["tp"];
  for (int round = 0; round < 2; ++round) grid = nc::grow(std::move(grid));
  CHECK(before);
  CHECK(grid.world().previous_ranks() == ints{0, 1, 2});
  check_axes(grid, 1);
  grid.close();
}

TEST_CASE("grow: a joiner without a place waits as a spare until the mesh closes") {
  support::require_ranks("lone_spare", 3, launch());
}

// Process 2 fails on its way in. Processes 3 and 4 come afterwards.
NCCLPP_RANK_PROGRAM(failing_mesh_joiner) {
  if (self.rank() == 2) {
    plan_fault(self, self.argument());
    communicator world = join(self, "first");
    reach("mesh");
    CHECK_THROWS_AS(
        (mesh{std::move(world),
              self.argument() == "axes" ? std::vector<nc::axis>{{"dp", nc::rest}} : axes}),
        nc::call_mismatch_error);
    // It must not go on as a job of its own.
    CHECK_THROWS_AS(nc::recover(std::move(world)), nc::rendezvous_error);  // NOLINT
    self.put("fault");
    return;
  }
  mesh grid{self.rank() < 2 ? connect(self, 2) : join(self), axes};
  if (self.rank() < 2) {
    const nc::basic_communicator_ref<api> before = grid["tp"];
    if (self.rank() == 0) self.put("first", grid.world().invite());
    check_cost(grow_until(grid, [&] { return self.has("fault"); }));
    CHECK(grid.world().previous_ranks() == ints{0, 1});
    CHECK(before.all_reduce_value(1, nc::sum) == 2);
    if (self.rank() == 0) self.put("invitation", grid.world().invite());
  }
  while (grid.size() < 4) grid = nc::grow(std::move(grid));
  check_axes(grid, 2);
  grid.close();
  CHECK(failures_handled == 0);
}

TEST_CASE("grow: a joiner that fails while the axes are made leaves the mesh as it was") {
  const std::string version = GENERATE(from_range(versions));
  const std::string fault = GENERATE("mesh kill", "mesh hang", "split kill", "split freeze");
  CAPTURE(version, fault);
  support::ranks launched{"failing_mesh_joiner", 5, launch(fault, version)};
  require_all_but(launched, 5, 2);
}

TEST_CASE("grow: a joiner with other axes is the only one to throw") {
  support::require_ranks("failing_mesh_joiner", 5, launch("axes"));
}

}  // namespace elastic
