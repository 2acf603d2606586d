#include <catch2/generators/catch_generators.hpp>

#include "jobs.hpp"

namespace verdict_tests {
namespace {

constexpr std::chrono::milliseconds delay = 70ms;
constexpr int steps = 6;

// The argument says whether the host or the GPU is slow, and whether calls are timed.
NCCLPP_RANK_PROGRAM(straggles) {
  CAPTURE(self.argument());
  nc::options settings = patient();
  settings.time_calls = self.argument().find("timed") != std::string::npos;
  const bool host = self.argument().find("host") != std::string::npos;
  nc::mesh mesh{join(self, settings), {{"dp", 2}, {"tp", 2}}};
  const nc::stream stream{mesh.world().device()};
  nc::device_buffer<float> x(mesh.world().device(), std::vector<float>(8, 1));
  const nc::device_guard current{mesh.world().device()};
  const auto pause = [](void*) { std::this_thread::sleep_for(delay); };
  for (const int slow : {-1, 3, 0}) {  // Nobody is slow while NCCL connects.
    for (int step = 0; step < (slow < 0 ? 1 : steps); ++step) {
      if (self.rank() == slow && host) {
        stream.synchronize();  // A pause while the last step still runs would hold up nobody.
        pause(nullptr);
      }
      if (self.rank() == slow && !host)
        REQUIRE(cudaLaunchHostFunc(stream.native(), pause, nullptr) == cudaSuccess);
      mesh["tp"].all_reduce(x, nc::avg, stream);
      mesh["dp"].all_reduce(x, nc::avg, stream);
    }
    mesh.wait();
    const std::vector<nc::straggler> found = mesh.world().stragglers();
    if (slow < 0) continue;
    REQUIRE(found.size() == 4);
    CHECK(found[0].world_rank == slow);
    CHECK(found[0].late > steps * delay / 2);
    CHECK(found[1].late < found[0].late / 2);
    CHECK(found[3].late == 0us);
  }
  const std::chrono::nanoseconds last = mesh["dp"].history().back().gpu_time;
  CHECK((last > 0ns) == settings.time_calls);
  if (settings.time_calls && self.rank() == 2) CHECK(last > delay / 2);
}

TEST_CASE("stragglers names the rank that others wait for, and not those that wait for it",
          "[gpu]") {
  support::require_ranks("straggles", 4,
                         job_of(4, GENERATE("host", "gpu", "host, timed", "gpu, timed")));
}

TEST_CASE("history_size sets how many calls are kept") {
  nc::options settings;
  settings.history_size = 0;
  CHECK_THROWS_AS((nc::team{{0}, settings}), nc::usage_error);
  settings.history_size = 3;
  const nc::team team{{0}, settings};
  for (int i = 0; i < 5; ++i) team[0].barrier();
  CHECK(team[0].history().size() == 3);
  CHECK(team[0].history().back().number == 5);
}

}  // namespace
}  // namespace verdict_tests
