#pragma once

/// \file
/// Starting jobs, and collecting what their ranks were told.

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <ncclpp/ncclpp.hpp>
#include <string>
#include <support/library.hpp>
#include <support/support.hpp>
#include <vector>

namespace verdict_tests {

namespace nc = ncclpp;
using namespace std::chrono_literals;
using Catch::Matchers::ContainsSubstring;
using support::clock;
using support::patient;
using ranks = std::vector<int>;

/// The variables of a job that was started by hand.
inline support::launch_options job_of(int size, std::string argument = {}) {
  support::launch_options launch;
  launch.argument = std::move(argument);
  launch.time_limit = 100s;
  launch.env = {{"WORLD_SIZE", std::to_string(size)},
                {"MASTER_ADDR", "127.0.0.1"},
                {"MASTER_PORT", std::to_string(support::free_port())}};
  for (int rank = 0; rank < size; ++rank) {
    launch.rank_env[rank] = {{"RANK", std::to_string(rank)}, {"LOCAL_RANK", std::to_string(rank)}};
  }
  return launch;
}

inline nc::communicator join(const support::rank_context& self,
                             const nc::options& settings = patient()) {
  return nc::connect(nc::job::from_environment(), nc::device{self.device()}, settings);
}

/// The sum of rank + 1 over the communicator, by way of a real all-reduce.
inline int sum_of_ranks(nc::communicator& comm) {
  nc::device_buffer<int> x(comm.device(), std::vector<int>(4, comm.rank() + 1));
  comm.all_reduce(x, nc::sum);
  comm.wait();
  return x.to_host(comm.stream()).front();
}

/// Blocks until the communicator has failed, and throws that.
inline void await_failure(const nc::communicator& comm) {
  support::eventually([&] { return comm.failed(); });
  comm.check();
}

/// What a rank caught.
struct caught_error {
  std::string type;
  std::string suspects;
  std::string what;
  clock::time_point when;
  std::string world_suspects = {};

  /// Runs `body`, and records what it throws under `key`.
  template <class Body>
  static void record(const support::mailbox& mail, const std::string& key, Body body) {
    caught_error caught{"nothing", "", "", {}};
    try {
      body();
    } catch (const nc::comm_error& failure) {
      caught = {type_of(failure),
                fmt::to_string(failure.suspects()),
                failure.what(),
                {},
                fmt::to_string(failure.world_suspects())};
    }
    mail.put_value(key + ".when", clock::now());
    mail.put(key + ".type", caught.type);
    mail.put(key + ".suspects", caught.suspects);
    mail.put(key + ".world", caught.world_suspects);
    mail.put(key, caught.what);
  }

  /// Blocks until it has been recorded.
  static caught_error fetch(const support::mailbox& mail, const std::string& key) {
    std::string what = mail.get(key);
    return {mail.get(key + ".type"), mail.get(key + ".suspects"), std::move(what),
            mail.get_value<clock::time_point>(key + ".when"), mail.get(key + ".world")};
  }

 private:
  static std::string type_of(const nc::comm_error& failure) {
    if (dynamic_cast<const nc::timeout_error*>(&failure)) return "timeout_error";
    if (dynamic_cast<const nc::peer_lost_error*>(&failure)) return "peer_lost_error";
    if (dynamic_cast<const nc::call_mismatch_error*>(&failure)) return "call_mismatch_error";
    if (dynamic_cast<const nc::transport_error*>(&failure)) return "transport_error";
    return dynamic_cast<const nc::aborted_error*>(&failure) ? "aborted_error" : "comm_error";
  }
};

inline double seconds_between(clock::time_point start, clock::time_point end) {
  return std::chrono::duration<double>{end - start}.count();
}

}  // namespace verdict_tests
