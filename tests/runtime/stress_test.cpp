// Random schedules of calls, faults and teardown, from a thread for each rank.
//
// NCCLPP_STRESS_SCHEDULES is how many to run, and NCCLPP_STRESS_SEED the seed of the first. A seed
// fixes what each thread does, but not how the threads interleave.

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <random>

#include "machine.hpp"

namespace runtime_test {
namespace {

class dice {
 public:
  explicit dice(unsigned seed) : engine_{seed} {}
  /// From 0 to `sides` - 1.
  int roll(int sides) { return static_cast<int>(engine_() % static_cast<unsigned>(sides)); }
  bool one_in(int sides) { return roll(sides) == 0; }
  unsigned seed() { return static_cast<unsigned>(engine_()); }

 private:
  std::mt19937 engine_;
};

enum class mishap { none, abort, async_error, failed_call, stall, sticky, skips, throws, count };

struct schedule {
  explicit schedule(unsigned seed) : random{seed} {}

  dice random;
  int size = 1 + random.roll(4);
  bool as_team = random.one_in(2);
  bool blocking = !random.one_in(3);
  bool split_share = random.one_in(3);
  int steps = 3 + random.roll(10);
  mishap what = static_cast<mishap>(random.roll(static_cast<int>(mishap::count)));
  int who = random.roll(size);
  int when = random.roll(steps);
  unsigned script = random.seed();  ///< All ranks roll the same calls.
  unsigned private_seed = random.seed();

  std::string describe() const {
    return fmt::format("{} {} ranks, blocking {}, split_share {}, mishap {} on rank {} at step {}",
                       size, as_team ? "team" : "bare", blocking, split_share,
                       static_cast<int>(what), who, when);
  }
};

struct own_exception {};

/// One rank's thread. Each step's result goes to a buffer of its own, and is checked if and when
/// the library says that it is there.
class player {
 public:
  player(const schedule& plan, nc::communicator comm)
      : plan_{plan},
        rank_{comm.rank()},
        script_{plan.script},
        own_{plan.private_seed + static_cast<unsigned>(rank_)},
        comm_{std::move(comm)} {}

  void play() {
    side_stream_.emplace(comm_.device());
    for (step_ = 0; step_ < plan_.steps; ++step_) {
      inputs_.emplace_back(comm_.device(), floats(4, input_of(rank_)));
      outputs_.emplace_back(comm_.device(), floats(4, -1.0F));
    }
    if (plan_.what != mishap::none) comm_.set_timeout(brief);
    if (plan_.what != mishap::none) comm_.set_connect_timeout(2 * brief);
    try {
      for (step_ = 0; step_ < plan_.steps; ++step_) {
        if (step_ == plan_.when && rank_ == plan_.who && !cause_mishap()) return;
        take_step();
      }
      if (!own_.one_in(4)) check_results();
    } catch (const nc::error&) {
      // Whatever can still be read without an error must be right.
      for (const pending& one : pending_) {
        ending_of([&] { compare(one, outputs_[one.output].to_host(one.stream)); });
      }
      throw;
    }
  }

  void destroy_in_any_order() {
    std::vector<std::function<void()>> steps = {
        [&] { own_.one_in(2) ? comm_.close() : void(comm_ = {}); },
        [&] { child_ = {}; },
        [&] { graphs_.clear(); },
        [&] { side_stream_.reset(); },
        [&] { inputs_.clear(); },
        [&] { outputs_.clear(); }};
    std::shuffle(steps.begin(), steps.end(), std::mt19937{own_.seed()});
    for (const auto& step : steps) step();
  }

 private:
  struct pending {
    std::size_t output;
    nc::stream_ref stream;
    float expected;
  };

  float input_of(int rank) const { return static_cast<float>(100 * step_ + rank + 1); }

  float sum_over(int first, int stride) const {
    float sum = 0;
    for (int rank = first; rank < plan_.size; rank += stride) sum += input_of(rank);
    return sum;
  }

  /// Returns whether the rank goes on.
  bool cause_mishap() {
    const std::chrono::microseconds delay{own_.roll(3000)};
    const auto soon = [&](auto act) {
      meddler_ = std::async(std::launch::async, [delay, act] {
        std::this_thread::sleep_for(delay);
        act();
      });
    };
    const nc::communicator_ref target = child_ && own_.one_in(2) ? child_ : comm_;
    const int gpu = rank_;
    const int nth = 1 + own_.roll(100);
    switch (plan_.what) {
      case mishap::abort: soon([target] { target.abort(); }); break;
      case mishap::async_error: soon([gpu] { sim::inject_async_error_on(gpu); }); break;
      case mishap::sticky: soon([gpu] { sim::inject_device_fault(gpu); }); break;
      case mishap::failed_call: sim::fail_any(nth); break;
      case mishap::stall: sim::stall_collectives(gpu); break;
      case mishap::throws: throw own_exception{};
      default: break;
    }
    return plan_.what != mishap::skips;
  }

  void take_step() {
    const auto index = static_cast<std::size_t>(step_);
    nc::device_buffer<float>& in = inputs_[index];
    nc::device_buffer<float>& out = outputs_[index];
    const nc::stream_ref on = script_.one_in(3) ? nc::stream_ref{*side_stream_} : comm_.stream();
    const int root = script_.roll(plan_.size);
    const int before = (rank_ + plan_.size - 1) % plan_.size;
    float expected = sum_over(0, 1);
    switch (script_.roll(7)) {
      case 0: comm_.all_reduce(in, out, nc::sum, on); break;
      case 1:
        comm_.broadcast(in, out, root, on);
        expected = input_of(root);
        break;
      case 2:
        comm_.send_recv(in, (rank_ + 1) % plan_.size, out, before, on);
        expected = input_of(before);
        break;
      case 3:
        nc::group([&] {
          comm_.barrier(on);
          nc::group([&] { comm_.all_reduce(in, out, nc::sum, on); });
        });
        break;
      case 4:
        graphs_.push_back(nc::capture(on, [&] { comm_.all_reduce(in, out, nc::sum, on); }));
        graphs_.back().launch(on);
        break;
      case 5: {
        const nc::registration registered = comm_.register_buffer(out);
        comm_.all_reduce(in, out, nc::sum, on);
        break;
      }
      default:
        if (!child_) child_ = comm_.split(rank_ % 2);
        child_.all_reduce(in, out, nc::sum, on);
        expected = sum_over(rank_ % 2, 2);
    }
    pending_.push_back({index, on, expected});
    if (own_.one_in(4)) check_results();
    if (own_.one_in(8)) (void)comm_.history();
  }

  void check_results() {
    const int how = own_.roll(3);
    if (how == 0) comm_.wait();
    if (how == 0 && child_) child_.wait();
    for (const pending& one : pending_) {
      if (how == 1) comm_.wait(one.stream);
      const nc::device_buffer<float>& output = outputs_[one.output];
      floats found(4);
      if (how == 2) {
        compare(one, output.to_host(one.stream));
      } else if (cudaMemcpy(found.data(), output.data(), 16, cudaMemcpyDefault) == cudaSuccess) {
        compare(one, found);  // The wait alone vouches for it.
      }
    }
    pending_.clear();
  }

  void compare(const pending& one, const floats& found) const {
    if (found == floats(4, one.expected)) return;
    throw std::logic_error{fmt::format("step {} on rank {} gave {} for {}, as a success",
                                       one.output, rank_, found[0], one.expected)};
  }

  const schedule& plan_;
  const int rank_;
  dice script_;
  dice own_;
  int step_ = 0;
  std::vector<pending> pending_;
  std::future<void> meddler_;
  nc::communicator comm_;
  nc::communicator child_;
  std::optional<nc::stream> side_stream_;
  std::vector<nc::device_buffer<float>> inputs_;
  std::vector<nc::device_buffer<float>> outputs_;
  std::vector<nc::graph> graphs_;
};

/// Returns how each rank ended.
std::vector<ending> play_out(const schedule& plan) {
  nc::options options = patient();
  options.blocking = plan.blocking && abort_has_two_phases();
  options.split_share = plan.split_share;
  std::vector<int> gpus;
  for (int gpu = 0; gpu < plan.size; ++gpu) {
    gpus.push_back(gpu);
    // On one host, only a team can keep a rank from taking its neighbour's abort for success.
    if (!plan.as_team) sim::set_host_id(gpu, std::to_string(gpu));
  }
  std::optional<nc::team> team;
  if (plan.as_team) team.emplace(gpus, options);
  const nc::unique_id id = nc::unique_id::generate();

  std::vector<std::future<nc::communicator>> joining;
  joining.reserve(gpus.size());
  for (const int rank : gpus) {
    joining.push_back(std::async(std::launch::async, [&, rank] {
      return team ? std::move((*team)[rank])
                  : nc::communicator{id, rank, plan.size, nc::device{rank}, options};
    }));
  }
  for (const auto& one : joining) one.wait();
  std::vector<std::future<ending>> players;
  players.reserve(gpus.size());
  for (auto& joined : joining) {
    players.push_back(in_background([&] {
      try {
        player me{plan, joined.get()};
        me.play();
        me.destroy_in_any_order();
      } catch (const own_exception&) {
        return;
      }
    }));
  }
  std::vector<ending> endings;
  for (auto& one : players) {
    if (still_blocked(one, 45s)) {
      fmt::print(stderr, "a rank hangs\n");  // Catch2 adds the seed.
      std::abort();
    }
    endings.push_back(one.get());
  }
  return endings;
}

unsigned number_from(const char* variable, unsigned otherwise) {
  const char* const text = std::getenv(variable);
  return text != nullptr ? static_cast<unsigned>(std::stoul(text)) : otherwise;
}

}  // namespace

TEST_CASE("random schedules neither hang, nor leak, nor pass a wrong result off as success") {
  const unsigned first = number_from("NCCLPP_STRESS_SEED", 1);
  const unsigned count = number_from("NCCLPP_STRESS_SCHEDULES", 60);
  std::map<std::string, int> tally;
  for (unsigned seed = first; seed != first + count; ++seed) {
    const schedule plan{seed};
    INFO("NCCLPP_STRESS_SEED=" << seed << ": " << plan.describe());
    const machine fresh;
    std::vector<ending> endings;
    CHECK_NOTHROW(endings = play_out(plan));
    for (const ending& rank : endings) {
      INFO(rank.message);
      CHECK((plan.what == mishap::none ? rank.type == "success" : rank.type != "usage_error"));
      ++tally[rank.type];
    }
    CHECK(fresh.logged("abandoned").empty());
  }
  fmt::print("{} schedules; their ranks ended with:\n", count);
  for (const auto& [type, ranks] : tally) fmt::print("{:8} {}\n", ranks, type);
}

}  // namespace runtime_test
