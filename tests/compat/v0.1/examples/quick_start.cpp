// Sums a buffer across every GPU of this machine, from one thread.

#include <ncclpp/ncclpp.hpp>

#include <cstdio>
#include <vector>

namespace nc = ncclpp;

int main() try {
  nc::team team;
  std::vector<nc::device_buffer<int>> x;
  for (auto& comm : team) x.emplace_back(comm.device(), std::vector<int>(512, comm.rank() + 1));

  nc::group([&] {
    for (auto& comm : team) comm.all_reduce(x[static_cast<std::size_t>(comm.rank())], nc::sum);
  });
  team.wait();

  const int n = team.size();
  const std::vector<int> result = x[0].to_host(team[0].stream());
  std::printf("sum over %d GPU%s: %d\n", n, n == 1 ? "" : "s", result[0]);
  return result == std::vector<int>(512, n * (n + 1) / 2) ? 0 : 1;
} catch (const nc::error& e) {
  std::fprintf(stderr, "%s\n", e.what());
  return 1;
}
