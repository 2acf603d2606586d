// Two hosts, in network namespaces, that lose each other. The simulator's own traffic does not
// cross that network, so a rank that stays out of the call stands in for the data that is lost.

#include <catch2/generators/catch_generators.hpp>
#include <thread>

#include "../bootstrap/two_hosts.hpp"
#include "jobs.hpp"

namespace verdict_tests {
namespace {

// `hosts` has a digit for each rank.
support::launch_options across(const support::two_hosts& net, const std::string& hosts) {
  const int size = static_cast<int>(hosts.size());
  support::launch_options launch = job_of(size, hosts);
  launch.env["MASTER_ADDR"] = support::two_hosts::ipv4(hosts[0] - '0');
  for (int rank = 0; rank < size; ++rank) {
    launch.rank_prefix[rank] = net.on(hosts[static_cast<std::size_t>(rank)] - '0');
  }
  return launch;
}

NCCLPP_RANK_PROGRAM(cut_off) {
  // Simulated NCCL does not use the network, so one side's abort would get through the partition.
  nc::options settings = patient();
  settings.on_failure = [&self](const nc::error& failure) {
    nc::log_failure(failure);
    self.put(fmt::format("failed{}", self.rank()));
    for (int rank = 0; rank < self.size(); ++rank) self.get(fmt::format("failed{}", rank));
  };
  nc::communicator comm = join(self, settings);
  sum_of_ranks(comm);
  self.put(fmt::format("ready{}", self.rank()));
  self.get("cut");
  comm.set_timeout(1s);
  nc::device_buffer<float> x(comm.device(), std::vector<float>(8, 1));
  // Each side waits in a call that the other cannot finish.
  const std::string& hosts = self.argument();
  const bool on_host_1 = hosts[static_cast<std::size_t>(self.rank())] == '1';
  caught_error::record(self, fmt::format("told{}", self.rank()), [&] {
    if (on_host_1) {
      comm.all_reduce(x, nc::sum);
    } else if (self.rank() == static_cast<int>(hosts.find('0'))) {
      comm.recv(x, static_cast<int>(hosts.find('1')));
    }
    await_failure(comm);
  });
  try {
    comm = nc::recover(std::move(comm));
    CHECK(sum_of_ranks(comm) == comm.size() * (comm.size() + 1) / 2);
    self.put(fmt::format("outcome{}", self.rank()), fmt::to_string(comm.previous_ranks()));
  } catch (const nc::rendezvous_error& refused) {
    CHECK_THAT(refused.what(), ContainsSubstring("no majority"));
    self.put(fmt::format("outcome{}", self.rank()), "refused");
  }
}

TEST_CASE("each side of a partition has one verdict, and only one side recovers") {
  // The minority has rank 0; then an exact half.
  const auto [hosts, winner] = GENERATE(table<std::string, char>({{"0111", '1'}, {"0101", '0'}}));
  const support::two_hosts net;
  support::ranks job{"cut_off", 4, across(net, hosts)};
  for (int rank = 0; rank < 4; ++rank) job.mail().get(fmt::format("ready{}", rank));
  net.partition();
  const clock::time_point cut = clock::now();
  job.mail().put("cut");
  const support::outcomes ended = job.wait();
  INFO(ended.report());
  REQUIRE(ended.ok());

  std::map<char, ranks> sides;
  for (int rank = 0; rank < 4; ++rank) sides[hosts[static_cast<std::size_t>(rank)]].push_back(rank);
  for (const auto& [host, side] : sides) {
    const caught_error first = caught_error::fetch(job.mail(), fmt::format("told{}", side.front()));
    CHECK(first.type == "timeout_error");
    CHECK(first.suspects == fmt::to_string(host == '1' ? sides['0'] : ranks{1}));
    CHECK_THAT(first.what, ContainsSubstring("unresponsive") &&
                               ContainsSubstring(host == '1' ? "(host0, " : "(host1, "));
    for (const int rank : side) {
      const caught_error own = caught_error::fetch(job.mail(), fmt::format("told{}", rank));
      CHECK(own.what == first.what);
      CHECK(own.when - cut >= 1s);
      if (!support::under_sanitizer()) CHECK(own.when - cut < 2s);
      CHECK(job.mail().get(fmt::format("outcome{}", rank)) ==
            (host == winner ? fmt::to_string(side) : "refused"));
    }
  }
}

NCCLPP_RANK_PROGRAM(brief_outage) {
  nc::communicator comm = join(self);
  self.put(fmt::format("ready{}", self.rank()));
  while (comm.all_reduce_value(self.has("healed") ? 1 : 0, nc::min) == 0) {
    std::this_thread::sleep_for(20ms);
  }
  nc::device_buffer<float> x(comm.device(), std::vector<float>(8, 1));
  caught_error::record(self, fmt::format("told{}", self.rank()), [&] {
    comm.all_reduce(x, self.rank() == 3 ? nc::reduction{nc::max} : nc::reduction{nc::sum});
    await_failure(comm);
  });
  const caught_error caught = caught_error::fetch(self, fmt::format("told{}", self.rank()));
  CHECK(caught.type == "call_mismatch_error");
  CHECK(caught.suspects == "[3]");
}

TEST_CASE("a partition that heals before the deadline fails nothing, and checks go on") {
  const support::two_hosts net;
  support::ranks job{"brief_outage", 4, across(net, "0011")};
  for (int rank = 0; rank < 4; ++rank) job.mail().get(fmt::format("ready{}", rank));
  net.partition();
  std::this_thread::sleep_for(1200ms);
  net.heal();
  std::this_thread::sleep_for(1500ms);  // TCP is backing off.
  job.mail().put("healed");
  const support::outcomes ended = job.wait();
  INFO(ended.report());
  CHECK(ended.ok());
}

}  // namespace
}  // namespace verdict_tests
