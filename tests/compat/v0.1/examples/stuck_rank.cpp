// What a hang looks like with ncclpp: the last rank leaves a loop one step early. Needs two GPUs.

#include <ncclpp/ncclpp.hpp>

#include <chrono>
#include <cstdio>
#include <vector>

namespace nc = ncclpp;

int main() try {
  nc::options options;
  options.timeout = std::chrono::seconds{2};
  nc::team team{options};
  const int last = team.size() - 1;

  try {
    team.run([&](nc::communicator& comm) {
      nc::device_buffer<float> gradients(comm.device(), std::vector<float>(1024, 1));
      const int steps = comm.rank() == last ? 99 : 100;
      for (int step = 0; step < steps; ++step) comm.all_reduce(gradients, nc::avg);
      comm.wait();
    });
  } catch (const nc::timeout_error& e) {
    // The report is already on standard error. Raw NCCL would have waited for ever.
    return e.suspects() == std::vector<int>{last} ? 0 : 1;
  }
  std::puts("a single rank has nobody to wait for");
  return last == 0 ? 0 : 1;
} catch (const nc::error& e) {
  std::fprintf(stderr, "%s\n", e.what());
  return 1;
}
