#include <sched.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "rig.hpp"

namespace raw {
namespace {

/// Joins, and sums more data than a socket holds.
ncclComm_t join_and_sum(support::rank_context& self) {
  ncclComm_t comm = nullptr;
  ok(cudaSetDevice(self.device()));
  ok(ncclCommInitRank(&comm, self.size(), self.from_root(new_id), self.rank()));
  const stream s;
  const buffer<> x{floats(300'000, 1)};
  ok(sum_in_place(x, comm, s));
  CHECK((x.read(s) == floats(x.size, static_cast<float>(self.size()))));
  return comm;
}

}  // namespace

NCCLPP_RANK_PROGRAM(isolated) {
  if (self.argument() == "namespaces" && unshare(CLONE_NEWNET) != 0) {
    SKIP("may not make a network namespace");
  }
  join_and_sum(self);  // and leaves at once, while the others may still need its data
}

NCCLPP_RANK_PROGRAM(named_host) {
  if (unshare(CLONE_NEWUTS) != 0) SKIP("may not make a UTS namespace");
  const std::string name = "node" + std::to_string(self.rank());
  REQUIRE(sethostname(name.data(), name.size()) == 0);
  ncclComm_t comm = nullptr;
  CHECK(ncclCommInitRank(&comm, 2, self.from_root(new_id), self.rank()) == ncclSuccess);
}

TEST_CASE("sim: hosts with different names each have a GPU 0") {
  support::require_ranks("named_host", 2);
}

TEST_CASE("sim: eight processes sum") { support::require_ranks("isolated", 8); }

TEST_CASE("sim: ranks meet across network namespaces") {
  support::launch_options options;
  options.argument = "namespaces";
  support::require_ranks("isolated", 2, options);
}

NCCLPP_RANK_PROGRAM(silent_death) {
  ncclComm_t comm = join_and_sum(self);
  self.barrier();
  if (self.rank() == 1) std::raise(SIGKILL);
  const stream s;
  const buffer<> x{floats(4)};
  ok(sum_in_place(x, comm, s));
  CHECK(stays_busy(s, 200ms));
  CHECK(async_error(comm) == ncclSuccess);
  ok(ncclCommAbort(comm));
}

TEST_CASE("sim: a killed peer on the same host is a silent hang, and leaves no file", "[serial]") {
  const auto result = support::run_ranks("silent_death", 2);
  INFO(result.report());
  CHECK(result[0].ok());
  CHECK(result[1].signal == SIGKILL);
  for (const char* folder : {"/tmp", "/dev/shm"}) {
    for (const auto& item : std::filesystem::directory_iterator{folder}) {
      if (item.path().filename().string().rfind(".ncclpp-sim", 0) == 0) FAIL(item.path());
    }
  }
}

NCCLPP_RANK_PROGRAM(waiting_teardown) {
  ncclComm_t comm = join_and_sum(self);
  if (self.rank() == 1) self.get("blocked");
  auto freeing = in_background([comm] { return ncclCommDestroy(comm); }, self.device());
  if (self.rank() == 0) {
    CHECK(still_blocked(freeing));
    self.put("blocked");
  }
  CHECK(freeing.get() == ncclSuccess);
}

TEST_CASE("sim: teardown can be made to wait for peers") {
  support::launch_options options;
  options.env["NCCLPP_SIM_TEARDOWN_WAITS"] = "1";
  support::require_ranks("waiting_teardown", 2, options);
}

NCCLPP_RANK_PROGRAM(exits_on_sigterm) {
  static const stream s;
  static const buffer<> x{floats(60'000)};
  std::atexit([] {
    std::printf("a stream at exit: %s\n", cudaGetErrorName(cudaStreamQuery(s)));
    sim::release();  // Freeing x waits for the stream.
  });
  // As schedulers' wrappers do, although exit is not safe in a handler.
  std::signal(SIGTERM, [](int) { std::exit(42); });
  const bool blocked = self.argument() == "blocked";
  if (blocked) sim::hold(s);
  const pthread_t main_thread = pthread_self();
  std::thread{[=] {
    while (sim::calls("cudaStreamSynchronize") < (blocked ? 2 : 20)) std::this_thread::yield();
    // Let the other thread take the lock again. It fills memory under it nearly all the time.
    std::this_thread::sleep_for(2ms);
    pthread_kill(main_thread, SIGTERM);
  }}.detach();
  for (;;) {
    cudaMemsetAsync(x, 1, x.bytes(), s);
    cudaStreamSynchronize(s);
  }
}

TEST_CASE("sim: a signal handler can exit, whatever call it interrupts") {
  for (const char* state : {"busy", "blocked"}) {
    support::launch_options options;
    options.argument = state;
    options.time_limit = 20s;
    options.env["TSAN_OPTIONS"] = "report_signal_unsafe=0:atexit_sleep_ms=0";
    for (const auto& rank : support::run_ranks("exits_on_sigterm", 4, options).ranks) {
      INFO(state << ": " << rank.report());
      CHECK(rank.exit_code == 42);
      CHECK(rank.printed(options.argument == "blocked" ? "at exit: cudaErrorNotReady" : "at exit"));
    }
  }
}

TEST_CASE("sim: a call leaves the thread's signal mask as it was") {
  sim::reset(1);
  sigset_t mask;
  sigemptyset(&mask);
  sigaddset(&mask, SIGUSR1);
  pthread_sigmask(SIG_SETMASK, &mask, nullptr);
  const stream s;
  ok(cudaLaunchHostFunc(
      s, [](void*) { std::this_thread::sleep_for(5ms); }, nullptr));
  ok(cudaStreamSynchronize(s));
  pthread_sigmask(SIG_SETMASK, nullptr, &mask);
  CHECK(sigismember(&mask, SIGUSR1) == 1);
  CHECK(sigismember(&mask, SIGTERM) == 0);
}

TEST_CASE("sim: a call leaves a thread the one signal that it takes") {
  sim::reset(1);
  sigset_t usual;
  pthread_sigmask(SIG_SETMASK, nullptr, &usual);
  for (const int taken : {SIGHUP, SIGTERM, SIGRTMAX}) {
    sigset_t mask;
    sigfillset(&mask);
    sigdelset(&mask, taken);
    pthread_sigmask(SIG_SETMASK, &mask, nullptr);
    ok(cudaSetDevice(0));
    pthread_sigmask(SIG_SETMASK, nullptr, &mask);
    CHECK(sigismember(&mask, taken) == 0);
    CHECK(sigismember(&mask, SIGUSR1) == 1);
  }
  pthread_sigmask(SIG_SETMASK, &usual, nullptr);
}

NCCLPP_RANK_PROGRAM(list_devices) {
  int count = 0;
  const cudaError_t counted = cudaGetDeviceCount(&count);
  std::string line = "<" + std::to_string(counted);
  for (int device = 0; device < count; ++device) {
    int bus = 0;
    const bool alive = cudaDeviceGetAttribute(&bus, cudaDevAttrPciBusId, device) == cudaSuccess;
    line += alive ? " " + std::to_string(bus - 0x10) : " lost";
  }
  std::printf("%s>\n", line.c_str());
}

TEST_CASE("sim: the environment describes the machine") {
  const auto run = [](support::environment changes) {
    support::launch_options options;
    options.env = std::move(changes);
    options.env.insert({{"NCCLPP_SIM_DEVICES", std::nullopt},
                        {"NCCLPP_SIM_QUIET", std::nullopt},
                        {"CUDA_VISIBLE_DEVICES", std::nullopt}});
    return support::run_ranks("list_devices", 1, options)[0];
  };
  CHECK(run({}).printed("<0 0 1 2 3>"));
  CHECK(run({}).printed("ncclpp simulator"));
  CHECK_FALSE(run({{"NCCLPP_SIM_QUIET", "1"}}).printed("ncclpp simulator"));
  CHECK(run({{"NCCLPP_SIM_DEVICES", "2"}, {"NCCLPP_SIM_LOST", "1"}}).printed("<0 0 lost>"));
  CHECK(run({{"CUDA_VISIBLE_DEVICES", "3,GPU-0151,9,0"}}).printed("<0 3 1>"));
  CHECK(run({{"CUDA_VISIBLE_DEVICES", ""}}).printed("<100>"));
  CHECK(run({{"NCCLPP_SIM_DRIVER", "too_old"}}).printed("<35>"));
  CHECK(run({{"NCCLPP_SIM_FAIL", "cudaDeviceGetAttribute:999:2"}}).printed("<0 0 lost 2 3>"));
  CHECK(run({{"NCCLPP_SIM_HANG", "cudaMaloc"}}).printed("cannot understand NCCLPP_SIM_HANG"));
}

}  // namespace raw
