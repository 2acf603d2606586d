// A fault drill: processes run into a fault, and the test that started them times how they get out.
#pragma once

#include <optional>
#include <set>

#include "outcome.hpp"

namespace runtime_test {

/// What the test expects of a rank program that uses `drill_rank`.
struct drill {
  std::string program;
  int size = 2;
  /// The ranks that run into the fault. The others stay alive and idle until these have gone.
  std::set<int> victims = {0};
  /// What one victim must get. Others may hear of its end from NCCL first, or time out.
  std::string error = "timeout_error";
  /// What the victims must print between them.
  std::string prints = {};
  support::environment env = {};
  /// A rank that kills itself, or -1.
  int killed = -1;
};

/// The same drill on non-blocking communicators.
drill nonblocking(drill blocking);

/// The same drill over the same-host transport. Skips the case where ranks cannot have that.
drill on_one_host(drill over_sockets);

/// Runs the drills side by side. Every victim must have its error no later than half a second after
/// the deadline, and within five seconds of that be gone and have left the GPU's memory free.
void run_drills(const std::vector<drill>& drills);

/// One rank's part in a drill.
class drill_rank {
 public:
  explicit drill_rank(support::rank_context& self);
  drill_rank(const drill_rank&) = delete;
  drill_rank& operator=(const drill_rank&) = delete;
  ~drill_rank();

  const nc::device gpu;
  const nc::unique_id id;
  nc::options options;
  milliseconds deadline;
  /// Set where the fault keeps memory from being freed before the process ends.
  bool strands_memory = false;

  nc::communicator comm;
  std::optional<nc::device_buffer<float>> x;  ///< 1,024 elements.

  /// Makes `comm`, with time to spare.
  void join();
  /// Also makes an all-reduce and a broadcast, so that NCCL has connected.
  void join_and_warm_up();

  /// Starts the drill, and reports how `body` ends under the deadline.
  template <class Body>
  void suffer(Body&& body) {
    start();
    report(ending_of(body));
  }
  /// Starts the drill, and does nothing until the victims have gone.
  void stand_by();
  /// Starts the drill, and ends by SIGKILL.
  void die();

  template <class Body>
  void suffer_on_rank_0(Body&& body) {
    self_.rank() == 0 ? suffer(body) : stand_by();
  }

 private:
  void start();
  void report(const ending& how);

  support::rank_context& self_;
  std::size_t free_at_first_;
  std::optional<nc::device_buffer<char>> ballast_;
};

}  // namespace runtime_test
