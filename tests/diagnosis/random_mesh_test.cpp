// Seeded random jobs: a mesh or plain splits, a step of random calls, and one random fault. No rank
// may hang, get a wrong sum, or blame anyone but the faulty rank. NCCLPP_SCHEDULES says how many to
// run, and NCCLPP_FIRST_SEED where to start.

#include <csignal>
#include <cstdlib>
#include <ncclpp/sim.hpp>
#include <numeric>
#include <random>

#include "jobs.hpp"

namespace verdict_tests {
namespace {

enum class fault_type : std::uint8_t {
  hang,
  slow_gpu,
  freeze,
  kill,
  exit,
  exception,
  abort,
  gpu_fault,
  network,
  count
};
enum class call_type : std::uint8_t { all_reduce, broadcast, ring, count };
enum class pace_type : std::uint8_t { wait_for_each, one_stream, own_streams, one_group, count };

constexpr std::array fault_names{"hang",      "slow GPU", "freeze",    "kill",   "exit",
                                 "exception", "abort",    "GPU fault", "network"};

struct planned_call {
  std::size_t axis;
  call_type type;
};

// Every rank draws the same from the seed.
struct schedule {
  explicit schedule(unsigned seed) {
    std::mt19937 random{seed};
    const auto below = [&](auto limit) {
      return static_cast<decltype(limit)>(random() % static_cast<unsigned>(limit));
    };
    while (size < 2 || size > 8) {
      sizes.resize(1 + below(std::size_t{3}));
      for (int& each : sizes) each = 1 + below(4);
      size = std::accumulate(sizes.begin(), sizes.end(), 1, std::multiplies<>{});
    }
    rest_axis = below(sizes.size());
    is_mesh = below(3) != 0;
    pace = below(pace_type::count);
    // An all-reduce on each axis makes every rank depend on every other.
    for (std::size_t axis = 0; axis < sizes.size(); ++axis)
      step.push_back({axis, call_type::all_reduce});
    for (int more = below(3); more > 0; --more)
      step.push_back({below(sizes.size()), below(call_type::count)});
    for (std::size_t i = 1; i < step.size(); ++i) std::swap(step[i], step[below(i + 1)]);
    fault = below(fault_type::count);
    faulty = below(size);
    fault_step = below(4);
    fault_call = pace == pace_type::one_group ? 0 : below(step.size());
    for (int rank = 0; rank < size; ++rank) {
      timeouts.emplace_back(1000 + 150 * below(3));
      unwinds.push_back(!is_mesh && below(2) == 0);
    }
  }

  [[nodiscard]] bool survives(int rank) const {
    return rank != faulty || fault == fault_type::slow_gpu || fault == fault_type::network;
  }

  std::vector<int> sizes;
  int size = 0;
  std::size_t rest_axis = 0;
  bool is_mesh = false;
  pace_type pace{};
  std::vector<planned_call> step;
  fault_type fault{};
  int faulty = 0;
  int fault_step = 0;
  std::size_t fault_call = 0;
  std::vector<std::chrono::milliseconds> timeouts;
  std::vector<bool> unwinds;  // The error leaves the scope of the rank's communicators.
};

// One rank's communicators and buffers.
class random_rank {
 public:
  random_rank(support::rank_context& self, const schedule& plan)
      : self_{self}, plan_{plan}, stream_{nc::device{self.device()}} {
    nc::options settings = patient();
    settings.on_failure = nullptr;
    world_ = join(self, settings);
    std::vector<nc::axis> axes;
    for (std::size_t i = 0; i < plan.sizes.size(); ++i) {
      axes.emplace_back(std::to_string(i), i == plan.rest_axis ? nc::rest : plan.sizes[i]);
    }
    if (plan.is_mesh) mesh_ = nc::mesh{std::move(world_), axes};
    for (int i = 0, stride = plan.size; !plan.is_mesh && i < static_cast<int>(axes.size()); ++i) {
      const int size = plan.sizes[static_cast<std::size_t>(i)];
      stride /= size;
      children_.push_back(world_.split(self.rank() - self.rank() / stride % size * stride));
    }
    for (std::size_t i = 0; i < 2 * plan.step.size(); ++i)
      buffers_.emplace_back(stream_.device(), 4);
  }

  // Runs until something is thrown.
  [[noreturn]] void run() {
    for (int number = 0; number < plan_.fault_step; ++number) step(number);
    self_.barrier();
    for (std::size_t i = 0; i < plan_.sizes.size(); ++i) {
      axis(i).set_timeout(plan_.timeouts[static_cast<std::size_t>(self_.rank())]);
    }
    for (int number = plan_.fault_step;; ++number) step(number);
  }

  void recover() {
    const int alive = plan_.survives(plan_.faulty) ? plan_.size : plan_.size - 1;
    const int slice = plan_.size / plan_.sizes[plan_.rest_axis];
    mesh_ = nc::recover(std::move(mesh_));
    CHECK(mesh_.world().size() == alive);
    CHECK(mesh_.size() == alive - alive % slice);
    if (!mesh_.is_spare()) step(-1);
    mesh_.close();
  }

 private:
  nc::communicator& axis(std::size_t index) {
    return plan_.is_mesh ? mesh_[std::to_string(index)] : children_[index];
  }

  nc::stream_ref stream_of(const planned_call& call) {
    return plan_.pace == pace_type::own_streams ? axis(call.axis).stream()
                                                : nc::stream_ref{stream_};
  }

  void step(int number) {
    const std::size_t calls = plan_.step.size();
    for (std::size_t i = 0; i < calls; ++i) {
      const std::vector input(4, number + axis(plan_.step[i].axis).rank());
      nc::copy(input, buffers_[2 * i], stream_of(plan_.step[i]));
    }
    const auto inject_if_due = [&](std::size_t i) {
      if (self_.rank() == plan_.faulty && number == plan_.fault_step && i == plan_.fault_call)
        inject(plan_.step[i]);
    };
    if (plan_.pace == pace_type::one_group) {
      inject_if_due(0);
      nc::group([&] {
        for (std::size_t i = 0; i < calls; ++i) enqueue(i);
      });
    }
    for (std::size_t i = 0; plan_.pace != pace_type::one_group && i < calls; ++i) {
      inject_if_due(i);
      enqueue(i);
      if (plan_.pace == pace_type::wait_for_each) axis(plan_.step[i].axis).wait();
    }
    // A wait on a communicator ends at its deadline even where the stream is held.
    for (const planned_call& call : plan_.step) axis(call.axis).wait();
    for (std::size_t i = 0; i < calls; ++i) {
      const std::vector<int> result = buffers_[2 * i + 1].to_host(stream_of(plan_.step[i]));
      CHECK(result == std::vector(4, expected(plan_.step[i], number)));
    }
  }

  void enqueue(std::size_t i) {
    const planned_call& call = plan_.step[i];
    const nc::communicator& comm = axis(call.axis);
    auto& in = buffers_[2 * i];
    auto& out = buffers_[2 * i + 1];
    const int size = comm.size();
    if (call.type == call_type::all_reduce) comm.all_reduce(in, out, nc::sum, stream_of(call));
    if (call.type == call_type::broadcast) comm.broadcast(in, out, size - 1, stream_of(call));
    if (call.type == call_type::ring)
      comm.send_recv(in, (comm.rank() + 1) % size, out, (comm.rank() + size - 1) % size,
                     stream_of(call));
  }

  int expected(const planned_call& call, int number) {
    const int size = axis(call.axis).size();
    if (call.type == call_type::all_reduce) return size * number + size * (size - 1) / 2;
    return number +
           (call.type == call_type::ring ? axis(call.axis).rank() + size - 1 : size - 1) % size;
  }

  void inject(const planned_call& next) {
    self_.put_value("fault", clock::now());
    switch (plan_.fault) {
      case fault_type::slow_gpu: return nc::sim::hold(stream_of(next).native());
      case fault_type::network: return nc::sim::stall_collectives(self_.device());
      case fault_type::gpu_fault: return nc::sim::inject_device_fault(self_.device());
      case fault_type::exception: throw std::domain_error{"the loss is NaN"};
      case fault_type::abort: return axis(next.axis).abort();
      case fault_type::exit: std::exit(0);  // NOLINT(concurrency-mt-unsafe)
      case fault_type::freeze: std::raise(SIGSTOP); break;
      case fault_type::hang: self_.get("never"); break;
      default: break;
    }
    std::raise(SIGKILL);
  }

  support::rank_context& self_;
  const schedule& plan_;
  nc::stream stream_;
  std::vector<nc::device_buffer<int>> buffers_;
  nc::communicator world_;
  std::vector<nc::communicator> children_;
  nc::mesh mesh_;
};

NCCLPP_RANK_PROGRAM(random_rank) {
  const schedule plan{static_cast<unsigned>(std::stoul(self.argument()))};
  const std::string key = fmt::format("told{}", self.rank());
  if (!plan.survives(self.rank())) {
    CHECK_THROWS(random_rank{self, plan}.run());
  } else if (plan.unwinds[static_cast<std::size_t>(self.rank())] && self.rank() != plan.faulty) {
    caught_error::record(self, key, [&] { random_rank{self, plan}.run(); });
  } else {
    random_rank rank{self, plan};
    caught_error::record(self, key, [&] { rank.run(); });
    // A plain split stays as it is until all have failed, and a stalled GPU stays stalled.
    self.get("all told");
    nc::sim::release();
    if (plan.is_mesh) rank.recover();
  }
}

void run_schedule(unsigned seed) {
  const schedule plan{seed};
  INFO(fmt::format("seed {}: {} {}, pace {}, {} on rank {} in step {}", seed,
                   plan.is_mesh ? "mesh" : "splits", plan.sizes, static_cast<int>(plan.pace),
                   fault_names.at(static_cast<std::size_t>(plan.fault)), plan.faulty,
                   plan.fault_step));
  support::ranks job{"random_rank", plan.size, job_of(plan.size, std::to_string(seed))};
  const std::string suspects =
      plan.fault == fault_type::network ? "[]" : fmt::format("[{}]", plan.faulty);
  for (int rank = 0; rank < plan.size; ++rank) {
    if (!plan.survives(rank)) continue;
    const std::string key = fmt::format("told{}", rank);
    if (!support::eventually([&] { return job.mail().has(key); }))
      FAIL("rank " << rank << " hangs");
    const caught_error caught = caught_error::fetch(job.mail(), key);
    INFO("rank " << rank << ": " << caught.what);
    CHECK(caught.world_suspects == suspects);
    const double took =
        seconds_between(job.mail().get_value<clock::time_point>("fault"), caught.when);
    if (plan.is_mesh && !support::under_sanitizer())
      CHECK(took < (caught.type == "timeout_error" ? 2.3 : plan.fault == fault_type::exit ? 3 : 1));
  }
  if (!plan.survives(plan.faulty)) {
    job[plan.faulty].signal(SIGKILL);
    job[plan.faulty].wait();  // While it may be alive, one rank of two has no majority.
  }
  job.mail().put("all told");
  const support::outcomes ended = job.wait();
  INFO(ended.report());
  for (int rank = 0; rank < plan.size; ++rank) {
    if (plan.survives(rank)) CHECK(ended[rank].ok());
  }
}

unsigned from_environment(const char* name, unsigned otherwise) {
  const char* const value = std::getenv(name);
  return value != nullptr ? static_cast<unsigned>(std::stoul(value)) : otherwise;
}

TEST_CASE("random faults in random meshes are put down to the faulty rank") {
  const unsigned first = from_environment("NCCLPP_FIRST_SEED", 1);
  const unsigned count = from_environment("NCCLPP_SCHEDULES", 12);
  for (unsigned seed = first; seed < first + count; ++seed) run_schedule(seed);
}

}  // namespace
}  // namespace verdict_tests
