// In 0.1 this one header was enough to make a communicator and use it, with nothing else linked.

#include <ncclpp/comm/communicator.hpp>

int main() {
  const ncclpp::communicator comm{ncclpp::unique_id::generate(), 0, 1, ncclpp::device{0}};
  return comm.all_reduce_value(3, ncclpp::sum) == 3 ? 0 : 1;
}
