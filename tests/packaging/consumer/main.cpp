#include <cstdio>

#include "sum.hpp"

int main() {
  ncclpp::team team;
  std::printf("%d ranks sum to %g\n", static_cast<int>(team.size()), sum_of_ranks(team));
}
