#include "drill.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <deque>

namespace runtime_test {
namespace {

constexpr std::size_t mebibyte = std::size_t{1} << 20U;

// Enough to stand out in the GPU's free memory. The simulator's is the host's, and per process.
std::size_t ballast_bytes() { return support::on_simulator() ? mebibyte : 2048 * mebibyte; }

struct victim_times {
  clock::time_point deadline;
  clock::time_point thrown;
};

std::string key(const char* what, int rank) { return fmt::format("{}.{}", what, rank); }

support::launch_options launch_options_for(const drill& plan) {
  support::launch_options options;
  options.env = plan.env;
  options.time_limit = support::on_simulator() ? 60s : 30s;
  if (plan.env.count("NCCL_HOSTID") != 0) return options;
  for (int rank = 0; rank < plan.size; ++rank) {
    options.rank_env[rank] = {{"NCCL_HOSTID", key("host", rank)}};
  }
  return options;
}

class running_drill {
 public:
  explicit running_drill(const drill& plan)
      : plan_{plan}, job_{plan.program, plan.size, launch_options_for(plan)} {}

  void await_ready() {
    for (int rank = 0; rank < plan_.size; ++rank) job_[rank].wait_for_output("ready for the drill");
  }

  void start() { job_.mail().put("start"); }

  /// Returns when the last of them had its error.
  clock::time_point await_victims() {
    clock::time_point last;
    for (const int rank : plan_.victims) {
      job_[rank].wait();
      if (job_.mail().has(key("times", rank))) last = std::max(last, times(rank).thrown);
    }
    return last;
  }

  void dismiss() {
    dismissed_ = clock::now();
    job_.mail().put("over");
  }

  void judge() {
    const support::outcomes ended = job_.wait();
    INFO(title() << "\n" << ended.report());
    std::set<std::string> errors;
    std::string printed;
    for (int rank = 0; rank < plan_.size; ++rank) {
      INFO("rank " << rank);
      CHECK((rank == plan_.killed ? ended[rank].signal == SIGKILL : ended[rank].ok()));
      if (plan_.victims.count(rank) == 0) {
        check_exit(rank, "stood by", between(dismissed_, std::max(dismissed_, ended[rank].ended)));
      } else if (job_.mail().has(key("times", rank))) {
        errors.insert(judge_victim(rank, ended[rank]));
        printed += ended[rank].output;
      }
    }
    CHECK(errors.count(plan_.error) == 1);
    INFO("must print: " << plan_.prints);
    CHECK(printed.find(plan_.prints) != std::string::npos);
  }

 private:
  std::string title() const {
    const bool blocking = plan_.env.count("NCCL_COMM_BLOCKING") == 0;
    return plan_.program + (blocking ? "" : " (non-blocking)");
  }

  victim_times times(int rank) const {
    return job_.mail().get_value<victim_times>(key("times", rank));
  }

  std::string judge_victim(int rank, const support::outcome& process) const {
    if (!support::on_simulator()) fmt::print("{}", process.output);
    std::string error = job_.mail().get(key("error", rank));
    const milliseconds late = between(times(rank).deadline, times(rank).thrown);
    check_exit(rank, fmt::format("{} {:+} ms from the deadline", error, late.count()),
               between(times(rank).thrown, process.ended));
    const bool second_hand = error == "transport_error" || error == "timeout_error";
    CHECK((error == plan_.error || (second_hand && plan_.victims.size() > 1)));
    if (error == "timeout_error") CHECK(late >= 0ms);
    if (!support::under_sanitizer()) CHECK(late <= allowed_lateness);
    return error;
  }

  void check_exit(int rank, const std::string& what, milliseconds took) const {
    fmt::print("{}, rank {}: {}, gone after {} ms\n", title(), rank, what, took.count());
    if (!support::under_sanitizer()) CHECK(took <= allowed_teardown);
  }

  drill plan_;
  support::ranks job_;
  clock::time_point dismissed_;
};

}  // namespace

drill nonblocking(drill blocking) {
  blocking.env["NCCL_COMM_BLOCKING"] = "0";
  return blocking;
}

drill on_one_host(drill over_sockets) {
  int version = 0;
  REQUIRE(ncclGetVersion(&version) == ncclSuccess);
  if (!support::on_simulator() && version < 23003) {
    SKIP("ranks can share a GPU over the same-host transport from NCCL 2.30.3; this is "
         << version);
  }
  over_sockets.env["NCCL_HOSTID"] = "one_host";
  over_sockets.env["NCCL_MULTI_RANK_GPU_ENABLE"] = "1";
  return over_sockets;
}

void run_drills(const std::vector<drill>& drills) {
  const nc::device gpu{0};
  const std::size_t free_before = free_memory(gpu);
  std::deque<running_drill> running;
  std::size_t victims_hold = 0;
  for (const drill& plan : drills) {
    running.emplace_back(plan);
    victims_hold += plan.victims.size() * ballast_bytes();
  }
  for (running_drill& one : running) one.await_ready();
  const std::size_t free_during = free_memory(gpu);
  for (running_drill& one : running) one.start();

  clock::time_point thrown;
  for (running_drill& one : running) thrown = std::max(thrown, one.await_victims());
  // On the simulator each rank checks its own memory.
  if (!support::on_simulator()) {
    CHECK(support::eventually([&] { return free_memory(gpu) >= free_during + victims_hold; }, 5s));
    const milliseconds took = between(thrown, clock::now());
    fmt::print("the victims' GPU memory was free {} ms after the last error\n", took.count());
    CHECK(took <= allowed_teardown);
  }

  for (running_drill& one : running) one.dismiss();
  for (running_drill& one : running) one.judge();
  if (support::on_simulator()) return;
  CHECK(support::eventually([&] { return free_memory(gpu) + 64 * mebibyte >= free_before; }, 5s));
  fmt::print("free MiB: {} before, {} during, {} after\n", free_before / mebibyte,
             free_during / mebibyte, free_memory(gpu) / mebibyte);
}

drill_rank::drill_rank(support::rank_context& self)
    : gpu{self.device()},
      id{self.from_root([] { return nc::unique_id::generate(); })},
      deadline{support::on_simulator() ? 300ms : 700ms},
      self_{self},
      free_at_first_{free_memory(gpu)} {
  REQUIRE(cudaSetDevice(gpu.index()) == cudaSuccess);
  options.timeout = options.connect_timeout = 25s;
  ballast_.emplace(gpu, ballast_bytes());
  x.emplace(gpu, floats(1024, 1.0F));
}

drill_rank::~drill_rank() {
  const clock::time_point start = clock::now();
  x.reset();
  ballast_.reset();
  comm = {};
  fmt::print("teardown took {} ms\n", between(start, clock::now()).count());
  if (support::on_simulator() && !strands_memory) CHECK(free_memory(gpu) == free_at_first_);
}

void drill_rank::join() { comm = nc::communicator{id, self_.rank(), self_.size(), gpu, options}; }

void drill_rank::join_and_warm_up() {
  join();
  comm.all_reduce(*x, nc::sum);
  comm.broadcast(*x, 0);
  comm.wait();
  REQUIRE(x->to_host(comm.stream()) == floats(1024, static_cast<float>(self_.size())));
}

void drill_rank::start() {
  fmt::print("ready for the drill\n");
  self_.get("start");
  if (!comm) return;
  comm.set_timeout(deadline);
  comm.set_connect_timeout(deadline);
}

void drill_rank::report(const ending& how) {
  fmt::print("{} after {} ms: {}\n", how.type, how.took().count(), how.message);
  CHECK(how.type != "success");
  self_.put(key("error", self_.rank()), how.type);
  self_.put_value(key("times", self_.rank()), victim_times{how.started + deadline, how.ended});
}

void drill_rank::stand_by() {
  start();
  self_.get("over");
}

void drill_rank::die() {
  start();
  std::raise(SIGKILL);
}

}  // namespace runtime_test
