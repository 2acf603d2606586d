#pragma once

/// \file
/// Starts job_probe and reads what it prints.

#include "two_hosts.hpp"
#include "variables.hpp"

#include <fmt/core.h>

#include <catch2/catch_test_macros.hpp>
#include <support/support.hpp>

namespace jobs {

using command = std::vector<std::string>;

inline command operator+(command front, const command& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

/// A program of this build, ready to be a rank: on real hardware all ranks share one GPU.
inline command program(const std::string& name) {
  const std::string path =
      NCCLPP_TEST_PROGRAMS "/" + name + (support::on_simulator() ? "_sim" : "");
  if (::access(path.c_str(), X_OK) != 0) SKIP(name << " is not part of this build");
  return support::on_simulator() ? command{path} : command{NCCLPP_TEST_SHARE_GPU, path};
}

inline command probe(const command& words = {}) { return program("job_probe") + words; }

/// `changes`, in an environment that shows no sign of a launcher that may have started the tests.
inline support::environment clean(support::environment changes = {}) {
  changes.insert({{"NCCLPP_CONNECT_TIMEOUT", "40s"},
                  {"NCCLPP_SIM_DEVICES", "4"},
                  {"NCCLPP_SIM_QUIET", "1"},
                  {"OMP_NUM_THREADS", "1"},
                  {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
                  {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"}});
  for (const std::string& name : variables::of_the_job()) changes.emplace(name, std::nullopt);
  return changes;
}

/// Checks that `output` has `line_of(rank)` for each of `size` ranks.
template <class Line>
void check_lines(const std::string& output, int size, Line line_of) {
  std::string missing;
  for (int rank = 0; rank < size; ++rank) {
    if (output.find(line_of(rank)) == std::string::npos) missing += line_of(rank) + '\n';
  }
  CAPTURE(output, missing);
  CHECK(missing.empty());
}

/// Checks the probe's lines. The sum is that of 1 to `size`, unless it is given.
inline void check_ranks(const std::string& output, const std::string& launcher, int size,
                        int sum = 0) {
  if (sum == 0) sum = size * (size + 1) / 2;
  check_lines(output, size, [&](int rank) {
    return fmt::format("{} rank {}/{}: sum {} ", launcher, rank, size, sum);
  });
}

/// Waits for processes that must succeed, and returns all that they printed.
inline std::string finish(std::deque<support::process>& processes) {
  std::string output;
  bool all_succeeded = true;
  for (support::process& each : processes) {
    const support::outcome result = each.wait();
    output += result.report();
    all_succeeded = all_succeeded && result.ok();
  }
  INFO(output);
  REQUIRE(all_succeeded);
  return output;
}

inline std::string finish(const command& line, const support::environment& changes = {}) {
  std::deque<support::process> one;
  one.emplace_back(line, clean(changes));
  return finish(one);
}

}  // namespace jobs

using jobs::operator+;
