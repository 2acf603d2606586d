// A plugin that brings the runtime into unloading_program.cpp.

#include <ncclpp/team.hpp>

extern "C" [[gnu::visibility("default")]] int sum_on_a_team() {
  ncclpp::team team{{0}};
  const int sum = team[0].all_reduce_value(3, ncclpp::sum);
  team.close();
  return sum;
}
