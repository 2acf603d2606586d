#include "measurement.hpp"

namespace bench {
namespace {

/// Calls as a program written with ncclpp makes them.
struct ncclpp_way {
  using graph = nc::graph;

  static void make(const call& one) { one.through_ncclpp(); }
  static void make_all(const std::vector<call>& calls) {
    nc::group([&] {
      for (const call& each : calls) make(each);
    });
  }
  template <class Body>
  static void capture(std::optional<graph>& into, const local_rank& who, const Body& body) {
    into = nc::capture(who.comm->stream(), body);
  }
  static void launch(const graph& replay, const local_rank& who) {
    replay.launch(who.comm->stream());
  }
  static void wait(const local_rank& who) { who.comm->wait(); }
};

/// The same in raw CUDA and NCCL.
struct raw_way {
  using graph = raw_graph;

  static void make(const call& one) { one.raw(); }
  static void make_all(const std::vector<call>& calls) {
    check(ncclGroupStart());
    for (const call& each : calls) make(each);
    const ncclResult_t ended = ncclGroupEnd();
    for (const call& each : calls) settle(ended, each.who().handle);
  }
  template <class Body>
  static void capture(std::optional<graph>& into, const local_rank& who, const Body& body) {
    into.emplace(who.stream, body);
  }
  static void launch(const graph& replay, const local_rank& who) { replay.launch(who.stream); }
  static void wait(const local_rank& who) { check(cudaStreamSynchronize(who.stream)); }
};

template <class Way>
class runner {
 public:
  /// Warms up, and captures if graphs are asked for.
  runner(world& ranks, const arguments& chosen, const std::vector<call>& calls)
      : world_(ranks), chosen_(chosen), calls_(calls) {
    enqueue(chosen.warmups);
    world_.wait();
    if (chosen.graph_launches == 0) return;
    timed_graphs_ = capture(chosen.iterations);
    launch(timed_graphs_);  // The first launch uploads it.
    world_.wait();
  }

  [[nodiscard]] double time_per_call() const {
    world_.barrier();
    const double time = time_us([&] {
      if (timed_graphs_.empty()) enqueue(chosen_.iterations);
      for (int i = 0; i < chosen_.graph_launches; ++i) launch(timed_graphs_);
      for (const call& each : calls_) Way::wait(each.who());
    });
    world_.wait();  // A raw wait takes an aborted kernel for a success.
    return world_.across_processes(time, nc::sum) / world_.job().size() / chosen_.iterations /
           std::max(chosen_.graph_launches, 1);
  }

  /// Runs the collective on fresh data, from a graph if that is what was timed.
  [[nodiscard]] std::size_t count_wrong() const {
    const graphs once = timed_graphs_.empty() ? graphs{} : capture(1);
    std::size_t wrong = 0;
    for (unsigned seed = 0; seed < static_cast<unsigned>(chosen_.checks); ++seed) {
      for (const call& each : calls_) each.prepare(seed);
      once.empty() ? enqueue(1) : launch(once);
      world_.wait();
      for (const call& each : calls_) wrong += each.count_wrong(seed);
    }
    return world_.across_processes(wrong, nc::sum);
  }

 private:
  using graphs = std::vector<std::optional<typename Way::graph>>;

  void enqueue(int times) const {
    for (int i = 0; i < times; ++i) {
      calls_.size() == 1 ? Way::make(calls_.front()) : Way::make_all(calls_);
    }
  }

  [[nodiscard]] graphs capture(int times) const {
    graphs made(calls_.size());
    world_.on_a_thread_each([&](std::size_t local) {
      Way::capture(made[local], calls_[local].who(), [&] {
        for (int i = 0; i < times; ++i) Way::make(calls_[local]);
      });
    });
    return made;
  }

  void launch(const graphs& replays) const {
    for (std::size_t i = 0; i < replays.size(); ++i) Way::launch(*replays[i], calls_[i].who());
  }

  world& world_;
  const arguments& chosen_;
  const std::vector<call>& calls_;
  graphs timed_graphs_;
};

}  // namespace

measurement measure(world& ranks, const arguments& chosen, const std::vector<call>& calls) {
  measurement result;
  const runner<ncclpp_way> ours{ranks, chosen, calls};
  if (!chosen.compare) {
    result.time_us = ours.time_per_call();
    if (chosen.checks > 0) result.wrong = ours.count_wrong();
    return result;
  }

  const runner<raw_way> raw{ranks, chosen, calls};
  const timings taken = interleave(
      {{"ncclpp", [&] { return ours.time_per_call(); }},
       {"raw", [&] { return raw.time_per_call(); }}},
      [&](std::size_t rounds) { return rounds < static_cast<std::size_t>(chosen.rounds); });
  result.time_us = spread_of(taken.at("ncclpp")).median;
  result.raw_time_us = spread_of(taken.at("raw")).median;
  result.ratio = paired(taken.at("ncclpp"), taken.at("raw"), std::divides{});
  if (chosen.checks > 0) {
    result.wrong = ours.count_wrong();
    *result.wrong += raw.count_wrong();  // Or the two might not be doing the same work.
  }
  return result;
}

}  // namespace bench
