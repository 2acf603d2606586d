#include "sum.hpp"

#include <vector>

float sum_of_ranks(ncclpp::team& team) {
  std::vector<ncclpp::device_buffer<float>> x;
  for (ncclpp::communicator& comm : team) {
    x.emplace_back(comm.device(), std::vector<float>{static_cast<float>(comm.rank() + 1)});
  }
  ncclpp::group([&] {
    auto buffer = x.begin();
    for (ncclpp::communicator& comm : team) comm.all_reduce(*buffer++, ncclpp::sum);
  });
  team.wait();
  return x[0].to_host(team[0].stream()).at(0);
}
