// One process per GPU. The same binary runs alone or under a launcher:
//
//     torchrun --standalone --nproc-per-node 4 --no-python ./quick_start_job
//     mpirun -n 4 ./quick_start_job
//     srun -n 4 ./quick_start_job
//
// With fewer GPUs than ranks, put examples/share_gpu.sh in front of the program.

#include <ncclpp/ncclpp.hpp>

#include <fmt/core.h>

#include <chrono>
#include <cmath>
#include <vector>

namespace nc = ncclpp;
using namespace std::chrono_literals;

int main() try {
  nc::options options;
  options.timeout = 30s;
  nc::communicator comm = nc::connect(nc::job::from_environment(), options);

  const std::vector<float> mine(1024, static_cast<float>(comm.rank() + 1));
  nc::device_buffer<float> gradients{comm.device(), mine};

  comm.all_reduce(gradients, nc::avg);
  comm.wait();

  const float average = gradients.to_host(comm.stream()).front();
  comm.close();  // A destructor could only log that the ranks had disagreed on a call.

  fmt::print("rank {} of {}: the average is {:g}\n", comm.rank(), comm.size(), average);
  return std::abs(2 * average - static_cast<float>(comm.size() + 1)) < 1e-3F * average ? 0 : 1;
} catch (const nc::error& failure) {
  // If another rank crashed, stalled or made a different call, this says which, and where it runs.
  fmt::print(stderr, "{}\n", failure.what());
  return 1;
}
