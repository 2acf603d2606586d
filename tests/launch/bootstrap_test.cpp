// Jobs whose ranks are started by hand.

#include "jobs.hpp"

#include <catch2/matchers/catch_matchers_string.hpp>

namespace {

using jobs::command;

class hand_started {
 public:
  explicit hand_started(int size, const std::string& address = "127.0.0.1")
      : shared{{"WORLD_SIZE", std::to_string(size)},
               {"MASTER_ADDR", address},
               {"MASTER_PORT", std::to_string(support::free_port())}} {}

  support::process& start(int rank, const command& line = jobs::probe(),
                          support::environment own = {}) {
    own.insert({{"RANK", std::to_string(rank)}, {"LOCAL_RANK", std::to_string(rank)}});
    own.insert(shared.begin(), shared.end());
    return ranks.emplace_back(line, jobs::clean(own));
  }

  // Ranks 0 and 2 on the first host, and 1 and 3 on the second.
  void start_four(const support::two_hosts& hosts, const command& words = {}) {
    for (int rank = 3; rank >= 0; --rank) {
      start(rank, hosts.on(rank % 2, jobs::probe(words)),
            {{"LOCAL_RANK", std::to_string(rank / 2)}});
    }
  }

  void check_all_print(const std::string& words) {
    for (support::process& each : ranks) {
      const support::outcome result = each.wait();
      CHECK_THAT(result.report(), Catch::Matchers::ContainsSubstring(words));
      CHECK(result.exit_code == 1);
    }
  }

  support::environment shared;
  std::deque<support::process> ranks;
};

// The number of TCP sockets that listen on a host which runs nothing but the job.
std::size_t listening_ports(const support::two_hosts& hosts, int host) {
  const support::outcome listing =
      support::run(hosts.on(host, {"ss", "--listening", "--tcp", "--no-header"}));
  REQUIRE(listing.ok());
  return static_cast<std::size_t>(std::count(listing.output.begin(), listing.output.end(), '\n'));
}

}  // namespace

TEST_CASE("a program that is started alone is a job of one") {
  jobs::check_ranks(jobs::finish(jobs::probe()), "none", 1);
}

TEST_CASE("the local rank picks the GPU") {
  hand_started job{2};
  std::string expected = "rank 1/2: sum 3 on GPU 1";
  SECTION("by default") {
    for (const int rank : {0, 1}) job.start(rank);
  }
  SECTION("unless only one is visible") {
    for (const int rank : {0, 1})
      job.start(rank, jobs::probe(), {{"CUDA_VISIBLE_DEVICES", std::to_string(rank)}});
    expected.back() = '0';
  }
  SECTION("unless the program does") {
    for (const int rank : {0, 1})
      job.start(rank, jobs::probe({fmt::format("device={}", rank + 2)}));
    expected.back() = '3';
  }
  SECTION("unless the ranks share one on purpose") {
    for (const int rank : {0, 1}) job.start(rank, command{NCCLPP_TEST_SHARE_GPU} + jobs::probe());
    expected.back() = '0';
  }
  CHECK_THAT(jobs::finish(job.ranks), Catch::Matchers::ContainsSubstring(expected));
}

TEST_CASE("too few GPUs are an error on every rank") {
  hand_started job{3};
  job.shared["NCCLPP_SIM_DEVICES"] = "2";
  for (const int rank : {0, 1, 2}) job.start(rank);
  job.check_all_print("local rank 2 needs a GPU of its own, and this process sees 2");
  CHECK(job.ranks[0].wait().printed("rendezvous_error [2]"));
}

TEST_CASE("a rank without a driver tells the others") {
  hand_started job{2};
  job.start(0);
  job.start(1, jobs::probe(), {{"NCCLPP_SIM_DRIVER", "missing"}});
  job.check_all_print("No NVIDIA driver was found");
  CHECK(job.ranks[0].wait().printed("rendezvous_error [1]"));
}

TEST_CASE("two ranks on one GPU are refused before NCCL is asked", "[gpu]") {
  hand_started job{2};
  const command line = jobs::probe({"device=0"});
  for (const int rank : {0, 1}) job.start(rank, {line.end() - 2, line.end()});  // No share_gpu.sh.
  job.check_all_print("ranks 0-1 use the same GPU");
}

TEST_CASE("ranks with different NCCLs are refused") {
  hand_started job{3};
  for (const int rank : {0, 1}) job.start(rank);
  job.start(2, jobs::probe(), {{"NCCLPP_SIM_NCCL_VERSION", "22105"}});
  job.check_all_print("2.21.5 on rank 2");
}

TEST_CASE("a job spans two hosts") {
  const support::two_hosts hosts;
  const support::scratch_folder folder;
  hand_started job{4, hosts.ipv4(0)};
  std::string launcher = "environment";

  SECTION("over IPv4, with a secret, twice") {
    job.shared["NCCLPP_SECRET"] = "open sesame";
    job.start_four(hosts, {"twice"});
    jobs::check_ranks(jobs::finish(job.ranks), launcher, 4, 20);
    return;
  }
  SECTION("over IPv6") {
    if (!hosts.has_ipv6()) SKIP("this kernel has no IPv6");
    job.shared["MASTER_ADDR"] = hosts.ipv6(0);
    job.start_four(hosts);
  }
  SECTION("by a name that is loopback on rank 0's host") {
    job.start_four(hosts, {"address=host0:7000"});
    launcher = "address";
  }
  SECTION("with localhost for the ranks beside rank 0") {
    job.shared["LOCAL_WORLD_SIZE"] = "2";
    for (const int rank : {0, 1})
      job.start(rank, hosts.on(0, jobs::probe()), {{"MASTER_ADDR", "localhost"}});
    for (const int rank : {2, 3})
      job.start(rank, hosts.on(1, jobs::probe()), {{"LOCAL_RANK", std::to_string(rank - 2)}});
  }
  SECTION("through a file") {
    job.start_four(hosts, {"file=" + folder.path() + "/job"});
    launcher = "file";
  }
  if (!job.ranks.empty()) jobs::check_ranks(jobs::finish(job.ranks), launcher, 4);
}

TEST_CASE("a job on one host listens on no port") {
  const support::two_hosts hosts;
  const support::scratch_folder folder;
  const command held = hosts.on(0, jobs::probe({"hold=" + folder.path() + "/go"}));
  hand_started job{2};

  SECTION("at any time, if it knows that from the start") {
    job.start(0, held);
    REQUIRE(support::eventually([&] {
      return support::run(hosts.on(0, {"ss", "--listening", "--unix", "--no-header"}))
          .printed("@ncclpp-");
    }));
    CHECK(listening_ports(hosts, 0) == 0);
  }
  SECTION("once its ranks have met, if it does not") {
    job.shared["MASTER_ADDR"] = hosts.ipv4(0);
    job.start(0, held);
    REQUIRE(support::eventually([&] { return listening_ports(hosts, 0) > 0; }));
  }
  job.start(1, held);
  for (const support::process& each : job.ranks) REQUIRE(each.wait_for_output("sum 3"));
  CHECK(listening_ports(hosts, 0) == 0);
  support::write_file(folder.path() + "/go", "");
  jobs::finish(job.ranks);
}

TEST_CASE("ranks that cannot meet across hosts say why") {
  const support::two_hosts hosts;
  hand_started job{2, hosts.ipv4(0)};
  job.shared["NCCLPP_CONNECT_TIMEOUT"] = support::under_sanitizer() ? "4s" : "2s";
  const auto start = [&](int rank, const support::environment& own = {}) -> support::process& {
    return job.start(rank, hosts.on(rank, jobs::probe()), own);
  };

  SECTION("a partition") {
    hosts.partition();
    start(0);
    start(1);
    job.check_all_print("never arrived");
    CHECK(job.ranks[0].wait().printed("rendezvous_error [1]"));
    CHECK(job.ranks[1].wait().printed("no answer"));
  }
  SECTION("another secret") {
    start(0, {{"NCCLPP_SECRET", "open sesame"}});
    start(1, {{"NCCLPP_SECRET", "open barley"}});
    job.check_all_print("another NCCLPP_SECRET");
  }
  SECTION("a name that does not resolve") {
    start(1, {{"MASTER_ADDR", "host9.invalid"}, {"NCCLPP_CONNECT_TIMEOUT", "300ms"}});
    job.check_all_print("does not resolve");
    job.check_all_print("MASTER_ADDR");
  }
  SECTION("a port that another job holds") {
    hand_started other = hand_started{2};
    other.shared = job.shared;
    other.start(0, hosts.on(0, jobs::probe()),
                {{"NCCLPP_JOB_ID", "other"}, {"NCCLPP_CONNECT_TIMEOUT", "40s"}});
    REQUIRE(support::eventually([&] { return listening_ports(hosts, 0) == 2; }));
    start(0);
    job.check_all_print("another program does. The port is from MASTER_ADDR and MASTER_PORT");
  }
}

TEST_CASE("a job meets once a partition has healed") {
  const support::two_hosts hosts;
  hand_started job{4, hosts.ipv4(0)};
  hosts.partition();
  job.start_four(hosts);
  REQUIRE(support::eventually([&] {
    return support::run(hosts.on(1, {"ss", "--tcp", "--numeric"})).printed("SYN-SENT");
  }));
  hosts.heal();
  jobs::check_ranks(jobs::finish(job.ranks), "environment", 4);
}
