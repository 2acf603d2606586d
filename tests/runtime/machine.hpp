// A simulated machine for one case, and ranks to put on it.
#pragma once

#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstdlib>
#include <filesystem>
#include <future>
#include <mutex>
#include <ncclpp/sim.hpp>
#include <thread>

#include "outcome.hpp"

namespace runtime_test {

namespace sim = ncclpp::sim;
using Catch::Matchers::ContainsSubstring;

/// A deadline that a case waits out.
constexpr milliseconds brief = 100ms;

/// Whether a thread that is blocked inside NCCL can be freed safely. Before NCCL 2.22 that takes a
/// non-blocking communicator.
inline bool abort_has_two_phases() {
  int version = 0;
  return ncclGetVersion(&version) == ncclSuccess && version >= 22200;
}

/// Whom the communicator's failure accuses. Nobody, if it has not failed.
inline std::vector<int> suspects_of(const nc::communicator& comm) {
  try {
    comm.check();
  } catch (const nc::comm_error& told) {
    UNSCOPED_INFO(told.what());
    return told.suspects();
  }
  return {};
}

/// The names of the library's threads.
inline std::vector<std::string> library_threads() {
  std::vector<std::string> found;
  for (const std::string& name : support::thread_names()) {
    if (name.rfind("ncclpp-", 0) == 0) found.push_back(name);
  }
  return found;
}

/// Four fresh GPUs, and the library's log. At the end nothing may be left behind or misused.
class machine {
 public:
  machine() {
    sim::reset(4);
    nc::set_log_handler([log = log_](std::string_view message) {
      const std::lock_guard lock{log->mutex};
      log->lines.emplace_back(message);
    });
  }
  machine(const machine&) = delete;
  machine& operator=(const machine&) = delete;
  ~machine() {
    sim::release();
    sim::cancel_failures();
    const auto all_gone = [] { return sim::live().total() == 0 && library_threads().empty(); };
    const bool nothing_left = support::eventually(all_gone, 5s);
    const sim::resources left = sim::live();
    CAPTURE(left.allocations, left.streams, left.events, left.graphs, left.communicators,
            left.registrations, library_threads(), logged());
    CHECK(nothing_left);
    CHECK(sim::misuses() == 0);
    CHECK(sim::group_depth() == 0);
    nc::set_log_handler({});
  }

  /// The lines of the log that contain `text`.
  std::vector<std::string> logged(const std::string& text = {}) const {
    const std::lock_guard lock{log_->mutex};
    std::vector<std::string> found;
    for (const std::string& line : log_->lines) {
      if (line.find(text) != std::string::npos) found.push_back(line);
    }
    return found;
  }

 private:
  struct log_lines {
    std::mutex mutex;
    std::vector<std::string> lines;
  };
  std::shared_ptr<log_lines> log_ = std::make_shared<log_lines>();
};

/// Sets an environment variable for a scope.
class scoped_variable {
 public:
  scoped_variable(const char* name, const char* value) : name_{name} { setenv(name, value, 1); }
  scoped_variable(const scoped_variable&) = delete;
  scoped_variable& operator=(const scoped_variable&) = delete;
  ~scoped_variable() { unsetenv(name_); }

 private:
  const char* name_;
};

template <class Body>
std::future<ending> in_background(Body body) {
  return std::async(std::launch::async, [body] { return ending_of(body); });
}

inline bool still_blocked(const std::future<ending>& call, milliseconds time = 50ms) {
  return call.wait_for(time) == std::future_status::timeout;
}

/// Calls `make(rank)` for both ranks at once.
template <class Make>
std::vector<nc::communicator> make_both(Make make) {
  auto second = std::async(std::launch::async, make, 1);
  std::vector<nc::communicator> both;
  both.push_back(make(0));
  both.push_back(second.get());
  return both;
}

inline nc::communicator lone_rank(int gpu = 0, const nc::options& options = patient()) {
  return {nc::unique_id::generate(), 0, 1, nc::device{gpu}, options};
}

/// Two ranks with no side channel, on GPUs 0 and 1. The case is about rank 0.
struct two_ranks {
  explicit two_ranks(const nc::options& options = patient(), bool connected = true)
      : two_ranks{make_both([&, id = nc::unique_id::generate()](int rank) {
                    return nc::communicator{id, rank, 2, nc::device{rank}, options};
                  }),
                  connected} {}

  explicit two_ranks(std::vector<nc::communicator> both, bool connected = true)
      : comm{std::move(both[0])}, peer{std::move(both[1])} {
    if (connected) check_works();
  }

  /// Children of these two.
  std::vector<nc::communicator> split() const {
    return make_both([this](int rank) { return (rank == 0 ? comm : peer).split(0); });
  }

  /// Makes the maximum of `x` and `y`, which is the same however often it is made.
  void both_reduce() {
    nc::group([&] {
      reduce_alone();
      peer_reduces();
    });
  }
  void reduce_alone(nc::call_site where = nc::call_site::current()) {
    comm.all_reduce(x, nc::max, {}, where);
  }
  void peer_reduces() { peer.all_reduce(y, nc::max); }

  void check_works() {
    both_reduce();
    comm.wait();
    peer.wait();
    CHECK(x.to_host(comm.stream()) == floats(8, 2.0F));
  }

  /// Leaves rank 0 with a collective that times out.
  void get_stuck(nc::call_site where = nc::call_site::current()) {
    reduce_alone(where);
    comm.set_timeout(brief);
  }

  nc::device_buffer<float> x{nc::device{0}, floats(8, 1.0F)};
  nc::device_buffer<float> y{nc::device{1}, floats(8, 2.0F)};
  nc::communicator comm;
  nc::communicator peer;
};

/// Raw handles for GPUs 0 and 1.
inline std::vector<ncclComm_t> raw_pair(int split_share) {
  const nc::unique_id id = nc::unique_id::generate();
  std::vector<ncclComm_t> handles(2);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.splitShare = split_share;
  nc::group([&] {
    for (const int rank : {0, 1}) {
      const nc::device_guard guard{nc::device{rank}};
      ncclCommInitRankConfig(&handles[std::size_t(rank)], 2, id.native(), rank, &config);
    }
  });
  return handles;
}

inline std::vector<ncclComm_t> raw_children(const std::vector<ncclComm_t>& parents) {
  std::vector<ncclComm_t> handles(2);
  nc::group([&] {
    for (const std::size_t rank : {0U, 1U})
      ncclCommSplit(parents[rank], 0, 0, &handles[rank], nullptr);
  });
  return handles;
}

inline two_ranks adopted(const std::vector<ncclComm_t>& handles,
                         const nc::options& options = patient()) {
  return two_ranks{make_both(
      [&](int rank) { return nc::communicator::adopt(handles[std::size_t(rank)], options); })};
}

/// For adopting a handle that has abort flags of its own.
inline nc::options unshared() {
  nc::options options = patient();
  options.split_share = options.shrink_share = false;
  return options;
}

/// A connected team, and a buffer for each member.
struct whole_team {
  explicit whole_team(const nc::device_list& devices, const nc::options& options = patient())
      : team{devices, options} {
    for (auto& comm : team) x.emplace_back(comm.device(), floats(8, 1.0F));
    on_each([](auto& comm, auto& data) { comm.all_reduce(data, nc::max); });
    on_each([](auto& comm, auto& data) { comm.broadcast(data, 0); });
    team.wait();
  }

  /// Calls `body(member, buffer)` in one group, for the ranks from `first` on.
  template <class Body>
  void on_each(Body body, std::size_t first = 0) {
    nc::group([&] {
      for (std::size_t rank = first; rank < x.size(); ++rank) body(team[rank], x[rank]);
    });
  }

  std::vector<nc::device_buffer<float>> x;
  nc::team team;
};

inline void check_within(milliseconds took, milliseconds limit) {
  if (!support::under_sanitizer()) CHECK(took <= limit);
}

/// Checks that `body` times out, neither early nor late, and returns the message.
template <class Body>
std::string check_times_out(milliseconds limit, Body&& body,
                            nc::call_site where = nc::call_site::current()) {
  const ending result = ending_of(body);
  CAPTURE(where.line, result.message);
  CHECK(result.type == "timeout_error");
  CHECK(result.took() >= limit);
  check_within(result.took(), limit + allowed_lateness);
  return result.message;
}

}  // namespace runtime_test
