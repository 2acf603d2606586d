#pragma once

#include <base/expect.hpp>
#include <ncclpp/ncclpp.hpp>
#include <vector>

using floats = nc::device_buffer<float>;
using machine = expect::clean_machine<8>;

/// A failure that a test provokes stays out of the log, and a wait that it did not foresee ends.
inline nc::options quiet() {
  nc::options settings;
  settings.timeout = settings.connect_timeout = std::chrono::seconds{30};
  settings.on_failure = [](const nc::error&) {};
  return settings;
}

/// Checks that the team's next all-reduce is right.
template <class Api>
void check_usable(const nc::basic_team<Api>& team) {
  std::vector<floats> x;
  for (const auto& comm : team) x.push_back(floats(comm.device(), {float(comm.rank() + 1)}));
  nc::group<Api>([&] {
    for (const auto& comm : team) comm.all_reduce(x[std::size_t(comm.rank())], nc::sum);
  });
  team.wait();
  const int total = team.size() * (team.size() + 1) / 2;
  for (const auto& comm : team) {
    CHECK(x[std::size_t(comm.rank())].to_host(comm.stream())[0] == float(total));
  }
}

/// A team on GPUs 5 and 7, in which rank r has four elements of value r + 1.
struct two_ranks : machine {
  nc::team team{{5, 7}, quiet()};
  floats x[2] = {floats(nc::device{5}, {1, 1, 1, 1}), floats(nc::device{7}, {2, 2, 2, 2})};

  void sum_all() {
    for (const nc::communicator& comm : team) comm.all_reduce(x[comm.rank()], nc::sum);
  }

  /// Waits, and gives the first element on a rank.
  float first_on(int rank) {
    team.wait();
    return x[rank].to_host(team[rank].stream())[0];
  }
};
