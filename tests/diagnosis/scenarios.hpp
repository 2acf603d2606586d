#pragma once

/// \file
/// The rows of the table of verdicts, as programs that run alike on jobs, splits and teams.

#include <atomic>
#include <csignal>
#include <functional>
#include <memory>
#include <stdexcept>
#include <thread>

#include "jobs.hpp"

namespace verdict_tests {

inline constexpr int scenario_size = 4;
inline constexpr std::chrono::milliseconds short_timeout = 1s;

/// A rank's communicator and buffers.
struct rank_fixture {
  nc::communicator& comm;
  nc::device_buffer<float>& x;
  nc::device_buffer<int>& n;

  void calls_correctly() const {
    comm.all_reduce(x, nc::sum);
    comm.wait();
  }
};

struct scenario {
  std::string name;
  std::string type;
  std::vector<std::string> phrases;
  std::function<void(const rank_fixture&)> faulty;
  std::function<void(const rank_fixture&)> others = &rank_fixture::calls_correctly;
  /// A wait that returns has been handed garbage. Only a mismatch in the background may do that.
  bool may_succeed = false;
  bool faulty_gets_verdict = true;
};

/// Holds up the communicator's stream until it has failed, as an endless kernel would.
inline void hang_in_all_reduce(const rank_fixture& on) {
  static std::atomic<bool> released;
  released = false;
  const auto hold = [](void*) {
    support::eventually([] { return released.load(); }, 10s);
    std::this_thread::sleep_for(
        400ms);  // Or the call could finish after all, on a rank not yet told.
  };
  const nc::detail::at_scope_exit release{[] { released = true; }};
  const nc::device_guard current{on.comm.device()};
  if (cudaLaunchHostFunc(on.comm.stream().native(), hold, nullptr) != cudaSuccess) {
    throw std::runtime_error{"cudaLaunchHostFunc failed"};
  }
  on.calls_correctly();
}

inline void unwind(const rank_fixture& on) {
  try {
    const nc::communicator owned = std::move(on.comm);
    throw std::domain_error{"the loss is NaN"};
  } catch (const std::domain_error&) {
    // The process lives on.
  }
}

inline const scenario& scenario_named(const std::string& name) {
  const auto idles = [](const rank_fixture&) {};
  const auto mismatch = [](std::string called, std::string phrase,
                           std::function<void(const rank_fixture&)> faulty) {
    return scenario{
        std::move(called), "call_mismatch_error",          {std::move(phrase), "scenarios.hpp:"},
        std::move(faulty), &rank_fixture::calls_correctly, true};
  };
  const auto loss = [](std::string called, std::string phrase,
                       std::function<void(const rank_fixture&)> faulty) {
    return scenario{std::move(called),
                    "peer_lost_error",
                    {std::move(phrase)},
                    std::move(faulty),
                    &rank_fixture::calls_correctly,
                    false,
                    false};
  };
  static const std::vector<scenario> all{
      // On a GPU, NCCL may miss a dying process before its last descriptor has closed.
      loss("killed", support::on_simulator() ? "is gone" : " is ",
           [](const rank_fixture&) { std::raise(SIGKILL); }),
      loss("left", "left the communicator without calling all_reduce",
           [](const rank_fixture& on) { on.comm.close(); }),
      loss("aborted",
           "was aborted at scenarios.hpp:", [](const rank_fixture& on) { on.comm.abort(); }),
      loss("unwound", "unwound by an exception", unwind),
      {"absent", "timeout_error", {"never called it", "its last call was broadcast"}, idles},
      {"frozen",
       "timeout_error",
       {"is unresponsive"},
       [](const rank_fixture&) { std::raise(SIGSTOP); }},
      {"hung", "timeout_error", {"its GPU has not reached it"}, hang_in_all_reduce},
      mismatch("count", "the count of",
               [](const rank_fixture& on) { on.comm.all_reduce(on.x.subspan(0, 1000), nc::sum); }),
      mismatch("type", "the type of",
               [](const rank_fixture& on) { on.comm.all_reduce(on.n, nc::sum); }),
      mismatch("reduction", "the reduction of",
               [](const rank_fixture& on) { on.comm.all_reduce(on.x, nc::max); }),
      mismatch("order", "the order of calls",
               [](const rank_fixture& on) {
                 on.comm.broadcast(on.x, 0);
                 on.comm.all_reduce(on.x, nc::sum);
               }),
      {"root",
       "call_mismatch_error",
       {"the root of"},
       [](const rank_fixture& on) { on.comm.broadcast(on.x, 1); },
       [](const rank_fixture& on) { on.comm.broadcast(on.x, 0); },
       true},
  };
  for (const scenario& each : all) {
    if (each.name == name) return each;
  }
  throw std::invalid_argument{name};
}

/// One run of a scenario.
struct scenario_run {
  std::string name;
  int faulty = 0;

  [[nodiscard]] std::string key(const char* what, int rank) const {
    return fmt::format("{}.{}.{}.{}", name, faulty, what, rank);
  }

  /// Runs one rank. It uses no assertion, so that a team can run it on threads.
  void run(nc::communicator& comm, const support::mailbox& mail) const {
    const scenario& spec = scenario_named(name);
    const int rank = comm.rank();
    nc::device_buffer<float> x(comm.device(), std::vector<float>(1024, 1));
    nc::device_buffer<int> n(comm.device(), std::vector<int>(1024, 1));
    const rank_fixture on{comm, x, n};
    on.calls_correctly();
    comm.broadcast(x, 0);
    comm.wait();
    if (spec.type == "timeout_error") comm.set_timeout(short_timeout);
    if (rank != faulty) {
      mail.put(key("ready", rank));
      mail.get(key("start", faulty));
    } else {
      for (int other = 0; other < scenario_size; ++other) {
        if (other != rank) mail.get(key("ready", other));
      }
      mail.put_value(key("start", rank), clock::now());
    }
    caught_error::record(mail, key("told", rank), [&] {
      (rank == faulty ? spec.faulty : spec.others)(on);
      if (rank == faulty ? spec.faulty_gets_verdict : spec.may_succeed) await_failure(comm);
    });
  }

  /// Checks what the ranks were told, and when. `resume` runs once all but the faulty rank know.
  void check(
      const support::mailbox& mail, const std::function<void()>& resume = [] {}) const {
    const scenario& spec = scenario_named(name);
    const caught_error first = caught_error::fetch(mail, key("told", (faulty + 1) % scenario_size));
    INFO(name << ", rank " << faulty << ": " << first.what);
    CHECK(first.type == spec.type);
    CHECK(first.suspects == fmt::format("[{}]", faulty));
    for (const std::string& phrase : spec.phrases)
      CHECK_THAT(first.what, ContainsSubstring(phrase));
    CHECK_THAT(first.what, ContainsSubstring(fmt::format("Rank {} (", faulty)));
    CHECK_THAT(first.what, ContainsSubstring(", pid ") && ContainsSubstring(", GPU 0000"));

    const auto same_as_first = [&](int rank) {
      const caught_error other = caught_error::fetch(mail, key("told", rank));
      INFO("on rank " << rank);
      CHECK(other.type == first.type);
      CHECK(other.what == first.what);
      CHECK(other.suspects == first.suspects);
      return seconds_between(mail.get_value<clock::time_point>(key("start", faulty)), other.when);
    };
    double earliest = 1e9;
    double latest = 0;
    for (int rank = 0; rank < scenario_size; ++rank) {
      if (rank == faulty) continue;
      const double took = same_as_first(rank);
      earliest = std::min(earliest, took);
      latest = std::max(latest, took);
    }
    resume();
    if (spec.faulty_gets_verdict) same_as_first(faulty);

    const double deadline =
        spec.type == "timeout_error" ? seconds_between({}, clock::time_point{short_timeout}) : 0;
    fmt::print("{}, rank {}: all knew {:.3f} s after the {}\n  {}\n", name, faulty,
               latest - deadline, deadline > 0 ? "deadline" : "fault", first.what);
    CHECK(earliest >= deadline);
    if (!support::under_sanitizer()) CHECK(latest < deadline + 1);
  }
};

}  // namespace verdict_tests
