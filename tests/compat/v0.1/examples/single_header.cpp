// ncclpp as one copied file, with no build system. From the top of the repository:
//
//   g++ -std=c++17 examples/single_header.cpp -Iinclude -I/usr/local/cuda/include
//       -L/usr/local/cuda/lib64 -lnccl -lcudart -pthread -ldl

#include <ncclpp_single.hpp>

#include <cstdio>

namespace nc = ncclpp;

int main() try {
  nc::team team;
  team.run([](nc::communicator& comm) {
    const int ranks = comm.all_reduce_value(1, nc::sum);
    if (ranks != comm.size()) throw std::runtime_error("the ranks miscounted themselves");
    std::printf("rank %d counts %d\n", comm.rank(), ranks);
  });
} catch (const std::exception& e) {
  std::fprintf(stderr, "%s\n", e.what());
  return 1;
}
