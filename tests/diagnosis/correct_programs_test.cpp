// Programs that look odd and are right. Any verdict on them is a false alarm.

#include <atomic>
#include <catch2/generators/catch_generators.hpp>
#include <csignal>
#include <cstdlib>
#include <numeric>
#include <random>
#include <thread>

#include "jobs.hpp"

namespace verdict_tests {
namespace {

nc::options checked_as(char mode) {
  nc::options settings = patient();
  if (mode == 'o') settings.check_calls = nc::call_check::off;
  if (mode == 'b') settings.check_calls = nc::call_check::background;
  if (mode == 's') settings.check_calls = nc::call_check::strict;
  settings.on_failure = nc::exit_on_failure;
  return settings;
}

// One step of a program that every rank derives from the same `plan`.
void random_step(nc::communicator& comm, std::mt19937& plan, nc::device_buffer<float>& x,
                 nc::device_buffer<float>& y) {
  const int size = comm.size();
  const int rank = comm.rank();
  const auto any_rank = [&] { return static_cast<int>(plan() % static_cast<unsigned>(size)); };
  const std::size_t count = plan() % 8;
  const int from = any_rank();
  const int to = any_rank();
  switch (plan() % 7) {
    case 0:
      for (auto burst = plan() % 40; burst > 0; --burst)
        comm.all_reduce(x.subspan(0, count), nc::max);
      return;
    case 1: return comm.broadcast(x.subspan(0, count), from);
    case 2:
      if (from != to && rank == from) comm.send(x.subspan(0, count), to);
      if (from != to && rank == to) comm.recv(x.subspan(0, count), from);
      return;
    case 3:
      return comm.send_recv(x.subspan(0, static_cast<std::size_t>(rank) + 1), (rank + 1) % size,
                            y.subspan(0, static_cast<std::size_t>((rank + size - 1) % size) + 1),
                            (rank + size - 1) % size);
    case 4: {
      std::vector<std::size_t> sends;
      std::vector<std::size_t> receives;
      for (int peer = 0; peer < size; ++peer) {
        sends.push_back(static_cast<std::size_t>(2 * rank + peer + from) % 3);
        receives.push_back(static_cast<std::size_t>(2 * peer + rank + from) % 3);
      }
      const auto total = [](const auto& counts) {
        return std::accumulate(counts.begin(), counts.end(), std::size_t{0});
      };
      return comm.all_to_all_v(x.subspan(0, total(sends)), sends, y.subspan(0, total(receives)),
                               receives);
    }
    case 5: {
      // Ranks need not group their calls alike.
      const auto both = [&] {
        comm.all_reduce(x, nc::min);
        comm.reduce(y, nc::max, from);
      };
      return rank == to ? nc::group(both) : both();
    }
    default: return comm.barrier();
  }
}

// The argument has a letter for each rank's check_calls. NCCLPP_SOAK_SECONDS makes it run longer.
NCCLPP_RANK_PROGRAM(soak) {
  const char* const seconds = std::getenv("NCCLPP_SOAK_SECONDS");
  const auto end = clock::now() + std::chrono::seconds{seconds != nullptr ? std::stoi(seconds) : 3};
  std::mt19937 plan{static_cast<unsigned>(std::stoi(std::getenv("MASTER_PORT")))};
  std::mt19937 random{static_cast<unsigned>(self.rank())};
  const auto dawdle = [&](unsigned rarity, unsigned most_ms) {
    if (random() % rarity == 0) std::this_thread::sleep_for(random() % most_ms * 1ms);
  };
  int steps = 0;
  for (bool more = true; more;) {
    nc::communicator world =
        join(self, checked_as(self.argument().at(static_cast<std::size_t>(self.rank()))));
    nc::communicator half = world.split(self.rank() % 2, -self.rank());
    self.put(fmt::format("running{}", self.rank()));
    nc::device_buffer<float> x(world.device(), std::vector<float>(32, 1));
    nc::device_buffer<float> y(world.device(), std::vector<float>(32, 1));
    for (int i = 0; i < 100; ++i, ++steps) {
      random_step(world, plan, x, y);
      dawdle(40, 100);
    }
    more = world.all_reduce_value(clock::now() < end ? 1 : 0, nc::min) == 1;
    world.wait();
    if (random() % 2 == 0) world.close();
    std::mt19937 own_plan{static_cast<unsigned>(plan())};
    for (int i = 0; i < 20 + self.rank() % 2 * 30; ++i, ++steps) random_step(half, own_plan, x, y);
    half.wait();
    dawdle(2, 200);
    half.close();
    world.close();
  }
  fmt::print("{} steps\n", steps);
}

TEST_CASE("skewed and bursty ranks on busy cores are never blamed", "[serial][slow]") {
  const std::string modes = GENERATE("------", "s-ob-s");
  support::launch_options launch = job_of(6, modes);
  launch.time_limit = 1h;
  support::ranks job{"soak", 6, launch};
  const auto running = [&] { return job[0].running() || job[5].running(); };
  std::atomic<bool> over{false};
  std::vector<std::thread> hogs(std::min(std::thread::hardware_concurrency(), 4U));
  for (std::thread& hog : hogs) {
    hog = std::thread{[&] {
      while (!over) continue;
    }};
  }
  // Pauses long enough to have the coordinator replaced, as a debugger or a swapping host makes.
  std::mt19937 random{1};
  support::eventually([&] { return job.mail().has("running5") || !running(); });
  while (running()) {
    support::process& stopped = job[random() % 2 == 0 ? 0 : static_cast<int>(random() % 6)];
    stopped.signal(SIGSTOP);
    std::this_thread::sleep_for(random() % 900 * 1ms);
    stopped.signal(SIGCONT);
    std::this_thread::sleep_for(random() % 900 * 1ms);
  }
  over = true;
  for (std::thread& hog : hogs) hog.join();
  const support::outcomes ended = job.wait();
  INFO(ended.report());
  CHECK(ended.ok());
  fmt::print("{}", ended[0].output.substr(0, ended[0].output.find("steps") + 6));
}

NCCLPP_RANK_PROGRAM(finishes_first) {
  nc::communicator comm = join(self, checked_as('-'));
  CHECK(sum_of_ranks(comm) == 10);
  if (self.rank() == 0) return;
  if (self.rank() == 1) std::exit(0);  // With the communicator alive.
  self.get("both gone");
  nc::device_buffer<float> x(comm.device(), std::vector<float>(8, 1));
  std::this_thread::sleep_for(300ms);
  self.rank() == 2 ? comm.send(x, 3) : comm.recv(x, 2);
  comm.close();
}

TEST_CASE("ranks that finish first, rank 0 among them, are no fault") {
  support::ranks job{"finishes_first", 4, job_of(4)};
  job[0].wait();
  job[1].wait();
  job.mail().put("both gone");
  const support::outcomes ended = job.wait();
  INFO(ended.report());
  CHECK(ended.ok());
}

NCCLPP_RANK_PROGRAM(busy_neighbour) {
  nc::communicator comm = join(self, checked_as('-'));
  CHECK(sum_of_ranks(comm) == 3);
  if (self.rank() == 1) std::this_thread::sleep_for(5500ms);
  comm.close();
}

TEST_CASE("close waits quietly for a healthy rank that is still busy", "[slow]") {
  support::launch_options launch = job_of(2);
  launch.env["NCCLPP_SIM_TEARDOWN_WAITS"] = "1";
  CHECK_FALSE(support::require_ranks("busy_neighbour", 2, launch)[0].printed("ncclpp: "));
}

NCCLPP_RANK_PROGRAM(half_ported) {
  nc::options settings = patient();
  if (self.argument() == "explicit") settings.check_calls = nc::call_check::background;
  nc::communicator comm = join(self, settings);
  nc::device_buffer<float> x(comm.device(), std::vector<float>(8, 1));
  caught_error::record(self, fmt::format("told{}", self.rank()), [&] {
    if (self.rank() == 0) {
      ncclAllReduce(x.data(), x.data(), 8, ncclFloat, ncclSum, comm.native(),
                    comm.stream().native());
    } else {
      comm.all_reduce(x, nc::sum);
    }
    comm.broadcast(x, 0);
    comm.wait();
    std::this_thread::sleep_for(400ms);
    comm.close();
  });
  if (self.rank() == 1) {
    CHECK(self.get("told1.type") ==
          (self.argument() == "explicit" ? "call_mismatch_error" : "nothing"));
  }
}

TEST_CASE("a raw call on one rank is no mismatch, unless checks were asked for") {
  support::require_ranks("half_ported", 2, job_of(2, GENERATE("default", "explicit")));
}

NCCLPP_RANK_PROGRAM(captured) {
  nc::communicator comm = join(self, checked_as(self.argument().front()));
  nc::device_buffer<float> x(comm.device(), std::vector<float>(8, 1));
  CHECK(sum_of_ranks(comm) == 3);
  // Rank 0 is thousands of calls ahead for a while, and then runs them all.
  if (self.rank() == 1) self.get("captured");
  nc::graph graph = nc::capture(comm.stream(), [&] {
    for (int i = self.argument() == "strict" ? 100 : 2000; i > 0; --i)
      comm.all_reduce(x.subspan(0, 1 + static_cast<std::size_t>(i % 7)), nc::max);
  });
  if (self.rank() == 0) {
    std::this_thread::sleep_for(250ms);
    self.put("captured");
  }
  for (int i = 0; i < 2; ++i) graph.launch(comm.stream());
  CHECK(sum_of_ranks(comm) == 3);
  comm.close();
}

TEST_CASE("captured calls count once, however far apart the captures are") {
  support::require_ranks("captured", 2, job_of(2, GENERATE("default", "strict")));
}

TEST_CASE("one thread can send and then receive in a strict team") {
  nc::team team{{0, 1}, checked_as('s')};
  nc::device_buffer<float> x(team[0].device(), {1, 2});
  nc::device_buffer<float> y(team[1].device(), 2);
  const auto transfer = [&] {
    team[0].send(x, 1);
    team[1].recv(y, 0);
  };
  nc::group(transfer);  // NCCL connects on first use, and needs both ends for that.
  transfer();
  team.wait();
  CHECK(y.to_host(team[1].stream()) == std::vector<float>{1, 2});
}

}  // namespace
}  // namespace verdict_tests
