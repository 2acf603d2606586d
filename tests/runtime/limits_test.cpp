// The failure path works in a process that is refused threads, memory, descriptors or room in
// standard error, and such a rank blames no healthy one.

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <list>
#include <ncclpp/detail/health/probe_threads.hpp>

#include "machine.hpp"

namespace {
std::atomic<bool> refuse_memory{false};
}

// The sanitizers bring an operator new of their own, whose checks the other cases need.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define NCCLPP_TEST_SANITIZED
#elif defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define NCCLPP_TEST_SANITIZED
#endif
#endif

#ifndef NCCLPP_TEST_SANITIZED
[[gnu::noinline]] void* operator new(std::size_t size) {
  const bool refused = refuse_memory && !ncclpp::sim::inside();
  void* const memory = refused ? nullptr : std::malloc(size == 0 ? 1 : size);
  if (memory == nullptr) throw std::bad_alloc{};
  return memory;
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*size*/) noexcept {
  std::free(memory);
}
#endif

namespace runtime_test {
namespace {

/// Makes every new thread fail, by a stack that cannot be mapped. RLIMIT_NPROC does not bind root.
void refuse_threads() {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, std::size_t{1} << 60U);
  REQUIRE(pthread_setattr_default_np(&attributes) == 0);
  REQUIRE_THROWS_AS(std::thread{[] {}}.join(), std::system_error);
}

void set_limit(int resource, rlim_t soft, rlim_t hard) {
  const rlimit limit{soft, hard};
  REQUIRE(setrlimit(resource, &limit) == 0);
}

void fill_standard_error() {
  int ends[2];
  REQUIRE(pipe2(ends, O_NONBLOCK) == 0);
  while (write(ends[1], "filler", 6) > 0 || write(ends[1], "x", 1) > 0) {
  }
  REQUIRE(fcntl(ends[1], F_SETFL, 0) == 0);
  REQUIRE(dup2(ends[1], STDERR_FILENO) == STDERR_FILENO);
}

/// Holds the process at the limits that `names` lists, some of them for good.
class at_limit {
 public:
  explicit at_limit(const std::string& names) {
    const auto wanted = [&](const char* name) { return names.find(name) != std::string::npos; };
    getrlimit(RLIMIT_AS, &address_space_);
    if (wanted("threads")) refuse_threads();
    if (wanted("standard error")) fill_standard_error();
    if (wanted("lowered descriptors")) set_limit(RLIMIT_NOFILE, 1, 1);
    if (wanted("used descriptors")) {
      set_limit(RLIMIT_NOFILE, 128, 128);
      while (const int fd = open("/dev/null", O_RDONLY | O_CLOEXEC)) {
        if (fd < 0) break;
        used_.push_back(fd);
      }
    }
    if (wanted("address space")) set_limit(RLIMIT_AS, 1, address_space_.rlim_max);
    refuse_memory = wanted("memory");
  }
  at_limit(const at_limit&) = delete;
  at_limit& operator=(const at_limit&) = delete;
  ~at_limit() {
    refuse_memory = false;
    setrlimit(RLIMIT_AS, &address_space_);
    for (const int fd : used_) close(fd);
  }

 private:
  rlimit address_space_{};
  std::vector<int> used_;
};

/// The limits that this build can be put at.
std::vector<std::string> limits() {
  std::vector<std::string> all{"standard error"};
  // Before NCCL 2.22 communicators are non-blocking, and NCCL itself then starts threads.
  if (abort_has_two_phases()) all.insert(all.end(), {"threads", "threads and standard error"});
  // A sanitizer needs memory, and UBSan opens a pipe to check a virtual call.
  if (support::under_sanitizer()) return all;
  all.insert(all.end(), {"memory", "address space", "used descriptors", "lowered descriptors"});
  return all;
}

support::launch_options job_of(int size, const std::string& argument) {
  support::launch_options options;
  options.argument = argument;
  options.time_limit = 30s;
  options.env = {{"WORLD_SIZE", std::to_string(size)},
                 {"MASTER_ADDR", "127.0.0.1"},
                 {"MASTER_PORT", std::to_string(support::free_port())}};
  for (int rank = 0; rank < size; ++rank) {
    const std::string number = std::to_string(rank);
    options.rank_env[rank] = {{"RANK", number}, {"LOCAL_RANK", number}};
  }
  return options;
}

/// Runs a job at each limit, side by side, and checks how each ended.
template <class Check>
void at_each_limit(const std::string& program, int size, const char* mode, Check check) {
  std::vector<support::launch_options> jobs;
  for (const std::string& limit : limits()) jobs.push_back(job_of(size, limit + mode));
  support::check_side_by_side(program, size, jobs, check);
}

/// Whether `body` throws an `Error`. It allocates nothing itself.
template <class Error, class Body>
bool throws(Body body) {
  try {
    body();
  } catch (const Error&) {
    return true;
  }
  return false;
}

}  // namespace

NCCLPP_RANK_PROGRAM(team_times_out_at_limit) {
  nc::options options = patient();
  if (self.argument().find(", exits") != std::string::npos)
    options.on_failure = nc::exit_on_failure;
  std::optional<whole_team> all{std::in_place, nc::device_list{0, 1}, options};
  const nc::pinned_buffer<float> staging(8);
  const nc::communicator& comm = all->team[0];
  comm.all_reduce(all->x[0], nc::max);
  bool timed_out = false;
  bool garbage_refused = false;
  {
    const at_limit limited{self.argument()};
    comm.set_timeout(brief);
    cudaStreamSynchronize(comm.stream().native());
    timed_out = throws<nc::timeout_error>([&] { comm.check(); });
    garbage_refused = throws<nc::timeout_error>([&] { comm.stream().synchronize(); }) &&
                      throws<nc::comm_error>([&] { all->team[1].check(); });
    all.reset();
  }
  CHECK(timed_out);
  CHECK(garbage_refused);
  CHECK(support::eventually([] { return sim::live().communicators == 0; }));
}

TEST_CASE("at any limit a deadline frees the kernels, and the destructors return") {
  at_each_limit("team_times_out_at_limit", 1, "", [](auto& ended) { CHECK(ended.ok()); });
}

TEST_CASE("at any limit exit_on_failure ends the process") {
  at_each_limit("team_times_out_at_limit", 1, ", exits",
                [](auto& ended) { CHECK(ended[0].exit_code == 70); });
}

NCCLPP_RANK_PROGRAM(mesh_ends_at_limit) {
  std::optional<nc::mesh> mesh;
  mesh.emplace(nc::connect(nc::job::from_environment(), patient()),
               std::vector<nc::axis>{{"dp", nc::rest}});
  CHECK((*mesh)["dp"].all_reduce_value(1, nc::sum) == 1);
  struct unrelated {};
  {
    const at_limit limited{self.argument()};
    if (self.argument().find(", aborts") != std::string::npos) mesh->world().abort();
    if (self.argument().find(", unwinds") == std::string::npos) mesh.reset();
    throws<unrelated>([&] {
      const nc::detail::at_scope_exit destroy{[&] { mesh.reset(); }};
      throw unrelated{};
    });
  }
  CHECK(support::eventually([] { return sim::live().total() == 0; }));
}

TEST_CASE("at any limit a mesh is freed, also by unwinding or after abort()") {
  const char* const mode = GENERATE("", ", unwinds", ", aborts");
  at_each_limit("mesh_ends_at_limit", 1, mode, [](auto& ended) { CHECK(ended.ok()); });
}

// The argument ends with two digits: the rank that is at the limit, and the one that dies.
NCCLPP_RANK_PROGRAM(peer_dies_at_limit) {
  const std::string& argument = self.argument();
  const int limited_rank = argument[argument.size() - 2] - '0';
  const int dying_rank = argument.back() - '0';
  nc::options options = patient();
  options.on_failure = nullptr;
  const nc::communicator comm = nc::connect(nc::job::from_environment(), options);
  nc::device_buffer<float> data{comm.device(), 8};
  comm.all_reduce(data, nc::max);
  comm.wait();
  self.barrier();
  if (self.rank() == dying_rank) {
    std::this_thread::sleep_for(700ms);  // Long enough for a rank that is not heard to be silent.
    std::raise(SIGKILL);
  }
  comm.all_reduce(data, nc::max);
  {
    const at_limit limited{self.rank() == limited_rank ? argument : ""};
    support::eventually([&] { return comm.failed(); });
  }
  const std::vector<int> suspects = suspects_of(comm);
  // Without memory, or a way to accept a new coordinator, a rank hears no verdict, and gives up.
  const bool deaf = argument.find("memory") == 0 ||
                    (dying_rank == 0 && argument.find("lowered descriptors") == 0);
  CHECK(comm.failed());
  if (!deaf) CHECK(suspects == std::vector<int>{dying_rank});
  for (const int suspect : suspects) CHECK((suspect == dying_rank || suspect == limited_rank));
}

TEST_CASE("a coordinator at its limit blames only the rank that died") {
  at_each_limit("peer_dies_at_limit", 3, ", 02",
                [](auto& ended) { CHECK((ended[0].ok() && ended[1].ok())); });
}

TEST_CASE("a rank at its limit that is next to coordinate blames only the rank that died") {
  at_each_limit("peer_dies_at_limit", 3, ", 10",
                [](auto& ended) { CHECK((ended[1].ok() && ended[2].ok())); });
}

NCCLPP_RANK_PROGRAM(nobody_can_take_over) {
  nc::options options = patient();
  options.on_failure = nullptr;
  const nc::communicator comm = nc::connect(nc::job::from_environment(), options);
  nc::device_buffer<float> data{comm.device(), 8};
  comm.all_reduce(data, nc::max);
  comm.verify();
  self.barrier();
  if (self.rank() == 0) {
    std::this_thread::sleep_for(700ms);
    std::raise(SIGKILL);
  }
  comm.all_reduce(data, nc::max);
  {
    const at_limit limited{"used descriptors"};
    support::eventually([&] { return comm.failed(); }, 5s);
  }
  CHECK_THROWS_WITH(comm.check(), ContainsSubstring("run out of descriptors"));
}

TEST_CASE("ranks give up their calls if none has the descriptors to coordinate") {
  if (support::under_sanitizer()) SKIP("a sanitizer cannot work without a descriptor");
  constexpr int size = 22;  // More than the descriptors that are kept back can reach.
  support::launch_options options = job_of(size, "");
  options.env["NCCLPP_SIM_DEVICES"] = std::to_string(size);
  const support::outcomes ended = support::run_ranks("nobody_can_take_over", size, options);
  INFO(ended.report());
  for (int rank = 1; rank < size; ++rank) CHECK(ended[rank].ok());
}

NCCLPP_RANK_PROGRAM(exits_with_blocked_output) {
  fill_standard_error();
  try {
    (void)nc::communicator{nc::unique_id::generate(), 1, 1, nc::device{0}};
  } catch (const nc::error& caught) {
    nc::exit_on_failure(caught);
  }
}

NCCLPP_RANK_PROGRAM(aborts_with_blocked_handler_and_no_threads) {
  two_ranks two;
  nc::set_log_handler([](std::string_view) { std::this_thread::sleep_for(ample); });
  if (abort_has_two_phases()) refuse_threads();
  two.get_stuck();
  CHECK(cudaStreamSynchronize(two.comm.stream().native()) == cudaSuccess);
  CHECK_THROWS_AS(two.comm.check(), nc::timeout_error);
}

NCCLPP_RANK_PROGRAM(connects_with_blocked_output) {
  if (self.rank() == 0) setenv("NCCL_IB_DISABLE", "1", 1);
  const int saved = dup(STDERR_FILENO);
  fill_standard_error();
  CHECK(nc::connect(nc::job::from_environment(), patient()).all_reduce_value(1, nc::sum) == 2);
  dup2(saved, STDERR_FILENO);
}

TEST_CASE("output that blocks holds up no exit from a catch block, no abort and no connect") {
  const scoped_variable no_greeting{"NCCLPP_SIM_QUIET", "1"};  // That would block too.
  support::ranks exits{"exits_with_blocked_output", 1, job_of(1, "")};
  support::ranks aborts{"aborts_with_blocked_handler_and_no_threads", 1, job_of(1, "")};
  support::ranks connects{"connects_with_blocked_output", 2, job_of(2, "")};
  CHECK(exits.wait()[0].exit_code == 70);
  for (support::ranks* each : {&aborts, &connects}) {
    const support::outcomes ended = each->wait();
    INFO(ended.report());
    CHECK(ended.ok());
  }
}

NCCLPP_RANK_PROGRAM(aborts_many_without_memory) {
  constexpr std::size_t count = 270;
  nc::options options = patient();
  options.on_failure = nullptr;
  std::vector<nc::communicator> comms;
  while (comms.size() < count) comms.push_back(lone_rank(0, options));
  {
    const at_limit limited{"memory"};
    for (const nc::communicator& each : comms) each.abort();
    comms.clear();
  }
  CHECK(support::eventually([] { return sim::live().communicators == 0; }));
}

TEST_CASE("hundreds of communicators can be aborted and destroyed without memory") {
  if (support::under_sanitizer()) SKIP("a sanitizer cannot work without memory");
  (void)support::require_ranks("aborts_many_without_memory", 1);
}

TEST_CASE_METHOD(machine, "a log handler that blocks holds up no abort and no destructor") {
  std::promise<void> gate;
  nc::set_log_handler([opened = gate.get_future().share()](std::string_view) { opened.wait(); });
  {
    two_ranks two;
    two.get_stuck();
    CHECK(cudaStreamSynchronize(two.comm.stream().native()) == cudaSuccess);
    CHECK_THROWS_AS(two.comm.check(), nc::timeout_error);
  }
  gate.set_value();
}

// Running time

NCCLPP_RANK_PROGRAM(waits_while_suspended) {
  nc::options options = patient();
  const bool in_connect = self.argument() == "connect";
  (in_connect ? options.connect_timeout : options.timeout) = 1500ms;
  const auto hold_back_rank_1 = [&] {
    self.barrier();
    std::puts("waiting");
    std::fflush(stdout);
    if (self.rank() == 1) self.get("resumed");
  };
  if (in_connect) hold_back_rank_1();
  nc::communicator comm = nc::connect(nc::job::from_environment(), options);
  if (self.argument() == "a later call") CHECK(comm.all_reduce_value(1, nc::sum) == 3);
  if (!in_connect) hold_back_rank_1();
  CHECK(comm.all_reduce_value(1, nc::sum) == 3);
  comm.close();
}

TEST_CASE("a job that is suspended as a whole for longer than its deadlines goes on") {
  std::list<support::ranks> jobs;
  for (const char* where : {"connect", "the first call", "a later call"}) {
    support::ranks& job = jobs.emplace_back("waits_while_suspended", 3, job_of(3, where));
    for (int rank = 0; rank < 3; ++rank) REQUIRE(job[rank].wait_for_output("waiting"));
    std::this_thread::sleep_for(100ms);
    for (int rank = 0; rank < 3; ++rank) job[rank].signal(SIGSTOP);
  }
  std::this_thread::sleep_for(1700ms);
  for (support::ranks& job : jobs) {
    for (int rank = 0; rank < 3; ++rank) job[rank].signal(SIGCONT);
    std::this_thread::sleep_for(200ms);  // Long enough for a deadline that has passed to fire.
    job.mail().put("resumed");
    const support::outcomes ended = job.wait();
    INFO(ended.report());
    CHECK(ended.ok());
  }
}

NCCLPP_RANK_PROGRAM(is_paused_with_two_calls) {
  two_ranks two;
  two.comm.set_timeout(2s);
  const ending ended = ending_of([&] {
    two.reduce_alone();
    std::this_thread::sleep_for(1500ms);
    std::puts("waiting");
    std::fflush(stdout);
    two.comm.send(two.x, 1);  // The first to a peer waits on the host.
    two.comm.wait();
  });
  CHECK(ended.type == "timeout_error");
  check_within(ended.took(), 3200ms);
}

TEST_CASE("a pause does not give an older call the deadline of a newer one") {
  support::ranks job{"is_paused_with_two_calls", 1};
  REQUIRE(job[0].wait_for_output("waiting"));
  std::this_thread::sleep_for(100ms);
  job[0].signal(SIGSTOP);
  std::this_thread::sleep_for(250ms);
  job[0].signal(SIGCONT);
  const support::outcomes ended = job.wait();
  INFO(ended.report());
  CHECK(ended.ok());
}

NCCLPP_RANK_PROGRAM(probes_while_suspended) {
  namespace probes = nc::health::detail;
  const auto answer = [&self](bool& answered, const probes::checkpoint&) {
    std::puts("waiting");
    std::fflush(stdout);
    self.get("resumed");
    answered = true;
  };
  CHECK(probes::probe_one(false, probes::deadline_in(1s), answer));
}

TEST_CASE("a probe of the health check has not hung because the process was suspended") {
  support::ranks job{"probes_while_suspended", 1};
  REQUIRE(job[0].wait_for_output("waiting"));
  job[0].signal(SIGSTOP);
  std::this_thread::sleep_for(1100ms);
  job[0].signal(SIGCONT);
  std::this_thread::sleep_for(100ms);
  job.mail().put("resumed");
  const support::outcomes ended = job.wait();
  INFO(ended.report());
  CHECK(ended.ok());
}

TEST_CASE("a forked child can read the running time, whatever other threads were doing") {
  std::atomic<bool> done{false};
  auto reader = in_background([&] {
    while (!done) (void)nc::detail::running_time.now();
  });
  int status = 0;
  for (int forks = 0; forks < 30 && status == 0; ++forks) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(5);
      _exit(nc::detail::countdown{ample}.expired() ? 1 : 0);
    }
    if (child < 0 || waitpid(child, &status, 0) != child) status = -1;
  }
  done = true;
  CHECK(status == 0);
}

NCCLPP_RANK_PROGRAM(is_stuck_between_pauses) {
  two_ranks two;
  two.reduce_alone();
  two.comm.set_timeout(1s);
  std::puts("waiting");
  std::fflush(stdout);
  CHECK_THROWS_AS(two.comm.wait(), nc::timeout_error);
}

TEST_CASE("a deadline still passes in a process that is suspended again and again") {
  support::ranks job{"is_stuck_between_pauses", 1};
  REQUIRE(job[0].wait_for_output("waiting"));
  for (int pauses = 0; job[0].running(); ++pauses) {
    REQUIRE(pauses < 30);
    job[0].signal(SIGSTOP);
    std::this_thread::sleep_for(250ms);
    job[0].signal(SIGCONT);
    std::this_thread::sleep_for(250ms);
  }
  const support::outcomes ended = job.wait();
  INFO(ended.report());
  CHECK(ended.ok());
}

}  // namespace runtime_test
