// A file that connects a job, and makes one call.

#include <ncclpp/ncclpp.hpp>

#include <vector>

namespace nc = ncclpp;

float average_over_job(float value) {
  nc::communicator comm = nc::connect(nc::job::from_environment());
  nc::device_buffer<float> x{comm.device(), std::vector<float>(1024, value)};
  comm.all_reduce(x, nc::avg);
  comm.wait();
  const float average = x.to_host(comm.stream()).front();
  comm.close();
  return average;
}
