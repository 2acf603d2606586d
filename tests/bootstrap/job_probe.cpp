// Connects, checks an all-reduce, and prints one line that says how it went.
//
//     job_probe [WORD...]
//
//     file=PATH, address=HOST:PORT   meet there; RANK, WORLD_SIZE and LOCAL_RANK give the place
//     mpi                            meet through MPI_COMM_WORLD
//     device=N                       use that GPU
//     twice                          connect again while the first communicator lives
//     crash                          rank 1 dies before connecting, until torchrun has restarted it
//     hold=PATH                      once connected, wait for that file and all-reduce again

#include <ncclpp/detail/bootstrap/host.hpp>
#include <ncclpp/ncclpp.hpp>

#ifdef NCCLPP_TEST_MPI
#include <ncclpp/mpi.hpp>
#endif

#include <fmt/ranges.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <map>
#include <thread>

namespace nc = ncclpp;

namespace {

using named_values = std::map<std::string, std::string>;

int number_in(const char* variable) { return std::stoi(nc::detail::setting(variable)); }

nc::job job_for(const named_values& given) {
#ifdef NCCLPP_TEST_MPI
  if (given.count("mpi") != 0) {
    MPI_Init(nullptr, nullptr);
    nc::job job = nc::job_from_mpi(MPI_COMM_WORLD);
    MPI_Finalize();
    return job;
  }
#endif
  if (given.count("file") == 0 && given.count("address") == 0) return nc::job::from_environment();
  const nc::placement place{number_in("RANK"), number_in("WORLD_SIZE"), number_in("LOCAL_RANK")};
  return given.count("file") != 0 ? nc::job::from_file(place, given.at("file"))
                                  : nc::job::from_address(place, given.at("address"));
}

// Adds up rank + 1 and, to show that jobs do not mix, PROBE_MARK.
int sum_over(nc::communicator& comm) {
  const int mark = nc::detail::setting("PROBE_MARK").empty() ? 0 : number_in("PROBE_MARK");
  nc::device_buffer<int> value{comm.device(), std::vector<int>{comm.rank() + 1 + mark}};
  comm.all_reduce(value, nc::sum);
  comm.wait();
  return value.to_host(comm.stream()).front();
}

void probe(const named_values& given) {
  const nc::job job = job_for(given);
  if (given.count("crash") != 0 && job.rank() == 1 &&
      number_in("TORCHELASTIC_RESTART_COUNT") == 0) {
    fmt::print("rank 1 crashes\n");
    std::_Exit(3);
  }
  nc::communicator comm = given.count("device") != 0
                              ? nc::connect(job, nc::device{std::stoi(given.at("device"))})
                              : nc::connect(job);
  int sum = sum_over(comm);
  if (given.count("twice") != 0) {
    nc::communicator second = nc::connect(nc::job::from_environment());
    sum = sum_over(second);
    sum += sum_over(comm);
  }
  fmt::print("{} rank {}/{}: sum {} on GPU {}\n", job.launcher(), comm.rank(), comm.size(), sum,
             comm.device().index());
  if (given.count("hold") == 0) return;
  while (::access(given.at("hold").c_str(), F_OK) != 0) {
    std::this_thread::sleep_for(std::chrono::milliseconds{10});
  }
  sum_over(comm);
}

}  // namespace

int main(int argc, char** argv) try {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  // A launcher ends the other ranks when one fails, and they may be exiting already. In a coverage
  // build they would then leave half-written the counts that all tests share.
  std::atexit([] { std::signal(SIGTERM, SIG_IGN); });
  named_values given;
  for (const std::string& word : std::vector<std::string>(argv + 1, argv + argc)) {
    given[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
  probe(given);
  return 0;
} catch (const nc::rendezvous_error& failure) {
  fmt::print("rendezvous_error {}: {}\n", failure.suspects(), failure.what());
  return 1;
} catch (const nc::error& failure) {
  fmt::print("error: {}\n", failure.what());
  return 1;
}
