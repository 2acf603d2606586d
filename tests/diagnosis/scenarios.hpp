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

inline constexpr int cast_size = 4;
inline constexpr std::chrono::milliseconds short_timeout = 1s;

/// What a rank has to play with.
struct stage {
  nc::communicator& comm;
  nc::device_buffer<float>& x;
  nc::device_buffer<int>& n;

  void plays_fair() const {
    comm.all_reduce(x, nc::sum);
    comm.wait();
  }
};

struct mishap {
  std::string name;
  std::string type;
  std::vector<std::string> phrases;
  std::function<void(const stage&)> culprit;
  std::function<void(const stage&)> others = &stage::plays_fair;
  /// A wait that returns has been handed garbage. Only a mismatch in the background may do that.
  bool may_succeed = false;
  bool culprit_is_told = true;
  bool names_culprit = true;
};

/// Holds up the communicator's stream until it has failed, as a link that moves no data would.
inline void hang_in_all_reduce(const stage& on) {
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
  on.plays_fair();
}

inline void unwind(const stage& on) {
  try {
    const nc::communicator owned = std::move(on.comm);
    throw std::domain_error{"the loss is NaN"};
  } catch (const std::domain_error&) {
    // The process lives on.
  }
}

inline const mishap& mishap_named(const std::string& name) {
  const auto idles = [](const stage&) {};
  const auto mismatch = [](std::string called, std::string phrase,
                           std::function<void(const stage&)> culprit) {
    return mishap{std::move(called),  "call_mismatch_error", {std::move(phrase), "scenarios.hpp:"},
                  std::move(culprit), &stage::plays_fair,    true};
  };
  const auto loss = [](std::string called, std::string phrase,
                       std::function<void(const stage&)> culprit) {
    return mishap{std::move(called),
                  "peer_lost_error",
                  {std::move(phrase)},
                  std::move(culprit),
                  &stage::plays_fair,
                  false,
                  false};
  };
  static const std::vector<mishap> all{
      // On a GPU, NCCL may miss a dying process before its last descriptor has closed.
      loss("killed", support::on_simulator() ? "is gone" : " is ",
           [](const stage&) { std::raise(SIGKILL); }),
      loss("left", "left the communicator without calling all_reduce",
           [](const stage& on) { on.comm.close(); }),
      loss("aborted", "was aborted at scenarios.hpp:", [](const stage& on) { on.comm.abort(); }),
      loss("unwound", "unwound by an exception", unwind),
      {"absent", "timeout_error", {"never called it", "its last call was broadcast"}, idles},
      {"frozen", "timeout_error", {"is unresponsive"}, [](const stage&) { std::raise(SIGSTOP); }},
      {"hung",
       "timeout_error",
       {"transport or the hardware"},
       hang_in_all_reduce,
       &stage::plays_fair,
       false,
       true,
       false},
      mismatch("count", "the count of",
               [](const stage& on) { on.comm.all_reduce(on.x.subspan(0, 1000), nc::sum); }),
      mismatch("type", "the type of", [](const stage& on) { on.comm.all_reduce(on.n, nc::sum); }),
      mismatch("reduction", "the reduction of",
               [](const stage& on) { on.comm.all_reduce(on.x, nc::max); }),
      mismatch("order", "the order of calls",
               [](const stage& on) {
                 on.comm.broadcast(on.x, 0);
                 on.comm.all_reduce(on.x, nc::sum);
               }),
      {"root",
       "call_mismatch_error",
       {"the root of"},
       [](const stage& on) { on.comm.broadcast(on.x, 1); },
       [](const stage& on) { on.comm.broadcast(on.x, 0); },
       true},
  };
  for (const mishap& each : all) {
    if (each.name == name) return each;
  }
  throw std::invalid_argument{name};
}

/// One run of a mishap.
struct scene {
  std::string name;
  int culprit = 0;

  [[nodiscard]] std::string key(const char* what, int rank) const {
    return fmt::format("{}.{}.{}.{}", name, culprit, what, rank);
  }

  /// One rank's part. Uses no assertion, so that a team can play it on threads.
  void play(nc::communicator& comm, const support::mailbox& mail) const {
    const mishap& plot = mishap_named(name);
    const int rank = comm.rank();
    nc::device_buffer<float> x(comm.device(), std::vector<float>(1024, 1));
    nc::device_buffer<int> n(comm.device(), std::vector<int>(1024, 1));
    const stage on{comm, x, n};
    on.plays_fair();
    comm.broadcast(x, 0);
    comm.wait();
    if (plot.type == "timeout_error") comm.set_timeout(short_timeout);
    if (rank != culprit) {
      mail.put(key("ready", rank));
      mail.get(key("start", culprit));
    } else {
      for (int other = 0; other < cast_size; ++other) {
        if (other != rank) mail.get(key("ready", other));
      }
      mail.put_value(key("start", rank), clock::now());
    }
    told::file(mail, key("told", rank), [&] {
      (rank == culprit ? plot.culprit : plot.others)(on);
      if (rank == culprit ? plot.culprit_is_told : plot.may_succeed) await_failure(comm);
    });
  }

  /// Checks what the ranks were told, and when. `thaw` runs once all but the culprit know.
  void review(
      const support::mailbox& mail, const std::function<void()>& thaw = [] {}) const {
    const mishap& plot = mishap_named(name);
    const told first = told::fetch(mail, key("told", (culprit + 1) % cast_size));
    INFO(name << ", rank " << culprit << ": " << first.what);
    CHECK(first.type == plot.type);
    CHECK(first.suspects == (plot.names_culprit ? fmt::format("[{}]", culprit) : "[]"));
    for (const std::string& phrase : plot.phrases)
      CHECK_THAT(first.what, ContainsSubstring(phrase));
    if (plot.names_culprit)
      CHECK_THAT(first.what, ContainsSubstring(fmt::format("Rank {} (", culprit)));
    CHECK_THAT(first.what, ContainsSubstring(", pid ") && ContainsSubstring(", GPU 0000"));

    const auto same_as_first = [&](int rank) {
      const told other = told::fetch(mail, key("told", rank));
      INFO("on rank " << rank);
      CHECK(other.type == first.type);
      CHECK(other.what == first.what);
      CHECK(other.suspects == first.suspects);
      return seconds_between(mail.get_value<clock::time_point>(key("start", culprit)), other.when);
    };
    double earliest = 1e9;
    double latest = 0;
    for (int rank = 0; rank < cast_size; ++rank) {
      if (rank == culprit) continue;
      const double took = same_as_first(rank);
      earliest = std::min(earliest, took);
      latest = std::max(latest, took);
    }
    thaw();
    if (plot.culprit_is_told) same_as_first(culprit);

    const double deadline =
        plot.type == "timeout_error" ? seconds_between({}, clock::time_point{short_timeout}) : 0;
    fmt::print("{}, rank {}: all knew {:.3f} s after the {}\n  {}\n", name, culprit,
               latest - deadline, deadline > 0 ? "deadline" : "fault", first.what);
    CHECK(earliest >= deadline);
    if (!support::under_sanitizer()) CHECK(latest < deadline + 1);
  }
};

}  // namespace verdict_tests
