#pragma once

/// \file
/// What the tests of `invite`, `join` and `grow` share. Of a launch's processes, the first few are
/// the job and the others are joiners.

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <mutex>
#include <ncclpp/ncclpp.hpp>
#include <support/support.hpp>
#include <thread>

namespace elastic {

namespace nc = ncclpp;
using namespace std::chrono_literals;
using ints = std::vector<int>;
using support::rank_context;

/// The simulated versions on each side of ncclCommGrow. A GPU has only its own.
inline const std::vector<std::string> versions{"22809", "22902"};

/// Where and how this process fails, as in "init kill". Empty for never.
inline std::string planned_fault;
inline std::mutex fault_mutex;
inline const support::mailbox* fault_mail = nullptr;

inline void reach(const std::string& step) {
  std::unique_lock lock{fault_mutex};
  if (planned_fault.rfind(step + ' ', 0) != 0) return;
  const std::string how = std::exchange(planned_fault, {}).substr(step.size() + 1);
  lock.unlock();
  if (how != "pause") fault_mail->put("fault");
  if (how == "kill") std::raise(SIGKILL);
  if (how == "freeze") std::raise(SIGSTOP);
  if (how == "pause") std::this_thread::sleep_for(100ms);
  while (how == "hang") ::pause();
}

inline void plan_fault(const rank_context& self, std::string fault) {
  const std::lock_guard lock{fault_mutex};
  fault_mail = &self;
  planned_fault = std::move(fault);
}

/// Counts the calls of ncclCommGrow, and is slow or fails as planned.
struct api : nc::linked_api {
  static inline std::atomic<int> grows{0};
  static inline std::chrono::milliseconds delay_alone{};  ///< Of an init of one rank.
  static inline std::chrono::milliseconds delay{};        ///< Of any other.

  static cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
    reach("rendezvous");
    return linked_api::cudaDeviceGetPCIBusId(id, size, device);
  }
  static ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                             ncclConfig_t* config) {
    std::this_thread::sleep_for(size > 1 ? delay : delay_alone);
    if (size > 1) reach("init");
    return linked_api::ncclCommInitRankConfig(comm, size, id, rank, config);
  }
  static ncclResult_t ncclCommGrow(ncclComm_t old, int size, const ncclUniqueId* id, int rank,
                                   ncclComm_t* comm, ncclConfig_t* config) {
    ++grows;
    reach("init");
    return linked_api::ncclCommGrow(old, size, id, rank, comm, config);
  }
  static ncclResult_t ncclGroupEnd() {
    if (grows > 0) reach("growing");
    return linked_api::ncclGroupEnd();
  }
  static ncclResult_t ncclAllReduce(const void* in, void* out, std::size_t count,
                                    ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                    cudaStream_t stream) {
    reach("collective");
    return linked_api::ncclAllReduce(in, out, count, type, op, comm, stream);
  }
  static ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* child,
                                    ncclConfig_t* config) {
    reach("split");
    return linked_api::ncclCommSplit(comm, color, key, child, config);
  }
};

using communicator = nc::basic_communicator<api>;
using mesh = nc::basic_mesh<api>;

inline std::atomic<int> failures_handled{0};

inline nc::options settings() {
  nc::options chosen;
  chosen.timeout = 30s;
  chosen.connect_timeout = 40s;
  chosen.on_failure = [](const nc::error&) { ++failures_handled; };
  return chosen;
}

/// No rank has an address but loopback, so invitations name only Unix sockets.
inline support::launch_options launch(const std::string& argument = {},
                                      const std::string& version = {}) {
  support::launch_options options;
  options.argument = argument;
  options.env = {{"NCCL_SOCKET_IFNAME", "=lo"}, {"NCCLPP_SIM_QUIET", "1"}};
  if (!version.empty()) options.env["NCCLPP_SIM_NCCL_VERSION"] = version;
  return options;
}

inline communicator connect(const rank_context& self, int size,
                            const nc::options& chosen = settings()) {
  const nc::placement place{self.rank(), size, self.rank(), size};
  return nc::connect<api>(nc::job::from_file(place, self.folder() + "/ticket"),
                          nc::device{self.device()}, chosen);
}

inline communicator join(const rank_context& self, const std::string& key = "invitation",
                         const nc::options& chosen = settings()) {
  return nc::join<api>(self.get(key), nc::device{self.device()}, chosen);
}

/// Settings with which `join` puts `key` once it is waiting for the job.
inline nc::options telling_when_waiting(const rank_context& self, const std::string& key) {
  nc::set_log_handler([mail = support::mailbox{self.folder()}, key](std::string_view line) {
    if (line.find("for the job to call ncclpp::grow") != std::string_view::npos) mail.put(key);
  });
  nc::options chosen = settings();
  chosen.warn_after = 300ms;
  return chosen;
}

inline communicator& world_of(communicator& comm) { return comm; }
inline communicator& world_of(mesh& grid) { return grid.world(); }

/// Calls `grow` until `done()` is true on some rank, and returns how long the slowest call took.
template <class Job, class Done>
std::chrono::milliseconds grow_until(Job& job, Done done) {
  support::clock::duration longest{};
  do {
    std::this_thread::sleep_for(10ms);
    const int before = world_of(job).size();
    const auto began = support::clock::now();
    job = nc::grow(std::move(job));
    longest = std::max(longest, support::clock::now() - began);
    if (world_of(job).size() != before) break;
  } while (world_of(job).all_reduce_value(done() ? 1 : 0, nc::max) == 0);
  return std::chrono::duration_cast<std::chrono::milliseconds>(longest);
}

template <class Job>
void grow_to(Job& job, int size) {
  while (world_of(job).size() < size) grow_until(job, [] { return false; });
}

inline void check_sum(const communicator& comm) {
  CHECK(comm.all_reduce_value(comm.rank() + 1, nc::sum) == comm.size() * (comm.size() + 1) / 2);
}

/// Every side channel, listener and task must end with the last communicator.
inline void check_threads_end() {
  CHECK(support::eventually(
      [] {
        const std::vector<std::string> names = support::thread_names();
        return std::none_of(names.begin(), names.end(),
                            [](const std::string& name) { return name.rfind("ncclpp-", 0) == 0; });
      },
      10s));
}

/// The promise is one second. The rest is room for a busy machine.
inline void check_cost(std::chrono::milliseconds cost) {
  std::printf("the slowest grow took %d ms\n", static_cast<int>(cost.count()));
  if (support::on_simulator() && !support::under_sanitizer()) CHECK(cost < 2s);
}

/// Waits for all ranks but `victim`, which must succeed. The victim is then killed, if it lives.
inline void require_all_but(support::ranks& launched, int size, int victim) {
  std::string report;
  bool ok = true;
  for (int rank = 0; rank < size; ++rank) {
    if (rank == victim) continue;
    const support::outcome result = launched[rank].wait();
    ok = ok && result.ok();
    report += "--- rank " + std::to_string(rank) + ' ' + result.report();
  }
  launched[victim].signal(SIGKILL);
  const support::outcome result = launched[victim].wait();
  if (!support::on_simulator()) std::puts(report.c_str());  // For the times.
  INFO(report << "--- the victim " << result.report());
  REQUIRE(ok);
}

}  // namespace elastic
