// suspend, resume and memory_use. The simulator counts a kernel on a suspended communicator as a
// misuse, and says so in the output that these cases check.

#include <atomic>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <ncclpp/detail/call/kernel_call.hpp>
#include <thread>

#include "thread_ranks.hpp"

namespace runtime_test {
namespace suspend_test {

using Catch::Matchers::ContainsSubstring;
using support::rank_context;

void require_program(const std::string& program, int size, const std::string& argument = {},
                     const std::string& simulated_version = "23207") {
  if (!support::on_simulator() && nc::nccl_version() < 22907) {
    SKIP("suspend needs NCCL 2.29.7; this is " << nc::nccl_version());
  }
  CAPTURE(argument);
  support::launch_options options;
  options.time_limit = 40s;
  options.argument = argument;
  options.env = {{"NCCLPP_SIM_NCCL_VERSION", simulated_version}};
  const support::outcomes ended = support::require_ranks(program, size, options);
  CHECK_THAT(ended.report(), !ContainsSubstring("misuse"));
}

nc::communicator connect(const rank_context& self, const nc::options& options = patient()) {
  const nc::placement place{self.rank(), self.size(), self.rank(), self.size()};
  return nc::connect(nc::job::from_file(place, self.folder() + "/ticket"),
                     nc::device{self.device()}, options);
}

void check_sum(const nc::communicator& comm) {
  CHECK(comm.all_reduce_value(comm.rank() + 1, nc::sum) == comm.size() * (comm.size() + 1) / 2);
}

template <class Body>
void check_refused(const std::string& reason, Body body, int line = __builtin_LINE()) {
  CAPTURE(line);
  const ending result = ending_of(body);
  CHECK(result.type == "usage_error");
  CHECK_THAT(result.message, ContainsSubstring(reason));
}

NCCLPP_RANK_PROGRAM(suspended_calls) {
  nc::options options = patient();
  options.blocking = self.argument() == "blocking";
  const nc::communicator comm = connect(self, options);
  const int peer = 1 - comm.rank();
  nc::device_buffer<float> x{comm.device(), floats(4, 1.0F)};
  nc::device_buffer<float> y{comm.device(), 4};
  nc::bucket bucket{comm};
  bucket.add(x);
  comm.send_recv(x, peer, y, peer);
  comm.all_reduce(bucket, nc::sum);
  comm.wait();
  const nc::graph graph = nc::capture(comm.stream(), [&] { comm.all_reduce(x, nc::sum); });
  check_refused("is not suspended", [&] { comm.resume(); });
  check_refused("inside a group", [&] { nc::group([&] { comm.suspend(); }); });
  check_refused("captured", [&] { (void)nc::capture(comm.stream(), [&] { comm.suspend(); }); });
  REQUIRE(ncclGroupStart() == ncclSuccess);
  check_refused("ncclGroupStart", [&] { comm.suspend(); });
  REQUIRE(ncclGroupEnd() == ncclSuccess);

  const nc::memory_usage awake = comm.memory_use();
  CHECK(awake.total == awake.persistent + awake.suspendable);
  CHECK(awake.released == 0);
  if (comm.rank() == 1) std::this_thread::sleep_for(50ms);
  comm.all_reduce(x, nc::sum);
  const nc::work unfinished = comm.last_work();
  comm.suspend();
  CHECK(comm.suspended());
  CHECK(unfinished.done());
  const nc::memory_usage asleep = comm.memory_use();
  CHECK(asleep.total == asleep.persistent);
  CHECK(asleep.released >= awake.suspendable);

  // Only one rank tries, so a call that had been counted would show as a mismatch later.
  if (comm.rank() == 0) {
    const std::string why = "is suspended: call resume()";
    check_refused(why, [&] { comm.all_reduce(x, nc::sum); });
    check_refused(why, [&] { comm.send(x, peer); });
    check_refused(why, [&] { nc::group([&] { comm.recv(y, peer); }); });
    check_refused(why, [&] { comm.barrier(); });
    check_refused(why, [&] { comm.all_reduce(bucket, nc::sum); });
    check_refused(why, [&] { graph.launch(comm.stream()); });
    check_refused(why, [&] { (void)nc::capture(comm.stream(), [&] { comm.broadcast(x, 0); }); });
    check_refused(why, [&] { nc::communicator_ref{comm}.all_reduce(x, nc::sum); });
    check_refused(why, [&] { (void)comm.all_gather_value(1); });
    check_refused(why, [&] { (void)comm.register_buffer(x); });
    check_refused(why, [&] { (void)nc::arena{comm, 4096}; });
    check_refused(why, [&] { (void)comm.split(0); });
    check_refused(why, [&] { (void)comm.shrink({1}); });
    check_refused(why, [&] {
      nc::detail::kernel_call<0>{nc::detail::access::state(comm), {}, {}};
    });
    check_refused("suspended already", [&] { comm.suspend(); });
  }
  comm.check();
  comm.verify();
  CHECK(x.to_host(comm.stream()) == floats(4, 4.0F));

  comm.resume();
  CHECK_FALSE(comm.suspended());
  CHECK(comm.memory_use().suspendable == asleep.released);
  graph.launch(comm.stream());
  comm.all_reduce(bucket, nc::sum);
  comm.send_recv(x, peer, y, peer);
  comm.verify();
  CHECK(y.to_host(comm.stream()) == floats(4, 16.0F));
}

TEST_CASE("a suspended communicator refuses calls, fails nothing, and works once resumed",
          "[gpu]") {
  require_program("suspended_calls", 2, GENERATE("blocking", "non-blocking"));
}

NCCLPP_RANK_PROGRAM(one_stays_out) {
  nc::communicator comm = connect(self);
  check_sum(comm);
  const std::string& how = self.argument();
  if (how == "never resumes") comm.suspend();
  self.barrier();
  comm.set_timeout(how == "makes another call" ? 20s : 500ms);
  try {
    if (comm.rank() != 2) how == "never resumes" ? comm.resume() : comm.suspend();
    if (how == "makes another call") (void)comm.all_reduce_value(1, nc::sum);
    support::eventually([&] { return comm.failed(); });
    comm.check();
    FAIL("nothing was thrown");
  } catch (const nc::comm_error& failure) {
    INFO(failure.what());
    CHECK(class_of(failure) ==
          (how == "makes another call" ? "call_mismatch_error" : "timeout_error"));
    CHECK_THAT(failure.what(),
               ContainsSubstring(how == "never resumes" ? "resume #" : "suspend #"));
    CHECK_THAT(failure.what(), !ContainsSubstring("first use"));
    CHECK(failure.suspects() == std::vector<int>{2});
  }
  comm = nc::recover(std::move(comm));
  comm.set_timeout(20s);
  CHECK(comm.size() == 3);
  CHECK_FALSE(comm.suspended());
  check_sum(comm);
}

TEST_CASE("a rank that does not suspend or resume is named, and the job can recover", "[gpu]") {
  require_program("one_stays_out", 3, GENERATE("is idle", "makes another call", "never resumes"));
}

/// Counts the calls that end a registration or a communicator.
struct counting_api : nc::linked_api {
  static inline std::atomic<int> deregistered{0};
  static inline std::atomic<int> destroyed{0};

  static ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
    ++deregistered;
    return linked_api::ncclCommDeregister(comm, handle);
  }
  static ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    ++destroyed;
    return linked_api::ncclCommDestroy(comm);
  }
};

NCCLPP_RANK_PROGRAM(ends_suspended) {
  using communicator = nc::basic_communicator<counting_api>;
  const nc::device gpu{self.device()};
  const nc::unique_id id = self.from_root([] { return nc::unique_id::generate(); });
  communicator comm{id, self.rank(), 2, gpu, patient()};
  nc::device_buffer<float> x{gpu, floats(4, 1.0F)};
  comm.all_reduce(x, nc::sum);
  nc::registration registered = comm.register_buffer(x);
  // With the handle taken, a teardown would otherwise make a call of its own.
  const nc::communicator_ref borrowed{comm.native()};
  check_refused("borrowed", [&] { borrowed.suspend(); });
  comm.suspend();
  CHECK(borrowed.memory_use().released == comm.memory_use().released);
  comm.wait();
  const int registrations = registered.native() != nullptr ? 1 : 0;
  registered = {};
  CHECK(counting_api::deregistered == registrations);

  comm = communicator::adopt(comm.release(), patient());
  check_refused("is suspended", [&] { comm.all_reduce(x, nc::sum); });
  comm.resume();
  comm.all_reduce(x, nc::sum);
  comm.suspend();
  CHECK(x.to_host(comm.stream()) == floats(4, 4.0F));
  (void)comm.native();
  comm.close();
  CHECK(support::eventually([] { return counting_api::destroyed == 1; }, 10s));
  check_refused("closed", [&] { comm.resume(); });
  check_refused("closed", [&] { (void)comm.memory_use(); });
}

TEST_CASE("a suspended communicator can deregister, be released and adopted, and close", "[gpu]") {
  require_program("ends_suspended", 2);
}

NCCLPP_RANK_PROGRAM(suspended_mesh) {
  nc::mesh mesh{connect(self), {{"dp", nc::rest}, {"tp", 2}}};
  check_sum(mesh["tp"]);
  const nc::memory_usage awake = mesh.memory_use();
  CHECK(awake.total > mesh.world().memory_use().total);
  check_refused("the mesh is not suspended", [&] { mesh.resume(); });
  mesh["tp"].suspend();
  mesh.suspend();
  CHECK(mesh.memory_use().released == awake.suspendable);
  check_refused("is suspended", [&] { mesh["dp"].barrier(); });
  check_refused("is suspended", [&] { mesh.world().barrier(); });
  check_refused("is suspended", [&] { mesh = nc::grow(std::move(mesh)); });
  check_refused("the mesh is suspended already", [&] { mesh.suspend(); });
  mesh.wait();
  mesh.resume();
  CHECK_FALSE(mesh.suspended());
  for (const char* axis : {"dp", "tp"}) check_sum(mesh[axis]);
  if (self.argument() != "with a loss") return;

  // A process ends while all sleep, and the one that is left over then waits in `grow`.
  mesh.suspend();
  self.barrier();
  if (self.rank() == 3) std::_Exit(0);
  CHECK(ending_of([&] { mesh.resume(); }).type == "peer_lost_error");
  mesh = nc::recover(std::move(mesh));
  if (!mesh.is_spare()) {
    mesh.suspend();
    CHECK(mesh["tp"].suspended());
    mesh.resume();
    check_sum(mesh["tp"]);
  }
  mesh = nc::grow(std::move(mesh));
  check_sum(mesh.world());
}

TEST_CASE("a mesh suspends and resumes as one", "[gpu]") { require_program("suspended_mesh", 4); }

TEST_CASE("a suspended mesh recovers from a loss, and its spare need not suspend") {
  require_program("suspended_mesh", 4, "with a loss");
}

NCCLPP_RANK_PROGRAM(suspended_team) {
  const nc::team team{two_gpus(), patient()};
  nc::device_buffer<float> x[] = {{team[0].device(), floats(4, 1.0F)},
                                  {team[1].device(), floats(4, 2.0F)}};
  const auto sum = [&] {
    nc::group([&] {
      for (const nc::communicator& comm : team) comm.all_reduce(x[comm.rank()], nc::sum);
    });
  };
  sum();
  const std::size_t free_before = free_memory(team[0].device());
  team.suspend();
  const std::size_t released = team[0].memory_use().released;
  std::printf("suspend gave back %zu MiB of rank 0\n", released >> 20U);
  CHECK(released > 0);
  // Other tests may be using a real GPU.
  if (support::on_simulator()) CHECK(free_memory(team[0].device()) == free_before + released);
  CHECK(team.suspended());
  check_refused("is suspended", sum);
  check_refused("the team is suspended already", [&] { team.suspend(); });
  team.resume();
  sum();
  team.wait();
  CHECK(x[1].to_host(team[1].stream()) == floats(4, 6.0F));
}

TEST_CASE("one thread suspends and resumes a team", "[gpu]") {
  std::fputs(run_threads("suspended_team", 22907).c_str(), stdout);
}

NCCLPP_RANK_PROGRAM(shares_resources) {
  nc::options options = patient();
  options.split_share = true;
  const nc::communicator parent = connect(self, options);
  const nc::communicator child = parent.split(0);
  check_refused("shares its resources", [&] { parent.suspend(); });
  check_refused("shares its resources", [&] { child.suspend(); });
  check_sum(parent);
  check_sum(child);
}

TEST_CASE("communicators that share resources cannot suspend, and go on working", "[gpu]") {
  require_program("shares_resources", 2);
}

NCCLPP_RANK_PROGRAM(suspend_faults) {
  nc::team team{two_gpus(), patient()};
  if (self.argument() == "an old NCCL") {
    CHECK_THROWS_AS(team.suspend(), nc::unsupported_error);
    CHECK_THROWS_AS(team[0].resume(), nc::unsupported_error);
    CHECK_THROWS_AS(team[0].memory_use(), nc::unsupported_error);
    CHECK_FALSE(team.failed());
  } else if (self.argument() == "the memory is taken") {
    team.suspend();
    const nc::device_buffer<char> all{team[1].device(), free_memory(team[1].device())};
    CHECK_THROWS_MATCHES(team.resume(), nc::nccl_error,
                         Catch::Matchers::MessageMatches(ContainsSubstring("out of memory")));
    CHECK(team.failed());
  } else {
    // NCCL waits for the whole GPU, and no abort ends that.
    static std::atomic<bool> released{false};
    const nc::stream other{team[1].device()};
    const cudaHostFn_t block = [](void*) { support::eventually([] { return released.load(); }); };
    REQUIRE(cudaLaunchHostFunc(other.native(), block, nullptr) == cudaSuccess);
    team.set_timeout(300ms);
    std::string watched;
    std::atomic<bool> watch_ended{false};
    std::thread monitor{[&] {
      support::eventually([&] { return !team[1].history().empty(); });
      watched = ending_of([&] { (void)team[1].memory_use(); }).type;
      watch_ended = true;
    }};
    const ending result = ending_of([&] { team.suspend(); });
    CHECK(support::eventually([&] { return watch_ended.load(); }, 3s));
    released = true;
    monitor.join();
    CHECK(watched == "timeout_error");
    CHECK(result.type == "timeout_error");
    CHECK(result.took() < allowed_teardown);
  }
}

TEST_CASE("suspend and resume report what keeps them from working") {
  require_program("suspend_faults", 1, "an old NCCL", "22903");
  require_program("suspend_faults", 1, "the memory is taken");
  require_program("suspend_faults", 1, "the GPU is busy");
}

}  // namespace suspend_test
}  // namespace runtime_test
