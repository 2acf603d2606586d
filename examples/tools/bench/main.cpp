// ncclpp-bench: the bandwidth of NCCL's collectives through ncclpp, and what ncclpp adds to them.

#include "../output.hpp"
#include "arguments.hpp"
#include "overhead.hpp"
#include "sweep.hpp"
#include "world.hpp"

#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <thread>

namespace bench {
namespace {

/// Raised whenever a field changes its meaning or goes away.
constexpr int json_version = 1;

/// Breaks lines only between the elements of an array, so that grep finds a whole row.
std::string one_row_to_a_line(const json& document) {
  std::istringstream lines{text_of(document)};
  std::string text;
  for (std::string line; std::getline(lines, line); text += line) {
    if (!text.empty() && text.back() == ',') text += line.front() == '"' ? ' ' : '\n';
  }
  return text;
}

/// Where the JSON goes. It is opened first, so that a bad path does not cost a whole run.
class json_file {
 public:
  explicit json_file(std::string path)
      : path_(std::move(path)), file_(path_ == "-" ? stdout : std::fopen(path_.c_str(), "w")) {
    if (file_ == nullptr) tools::cannot_write(path_);
  }
  json_file(const json_file&) = delete;
  json_file& operator=(const json_file&) = delete;
  ~json_file() {
    if (file_ != nullptr && file_ != stdout) (void)std::fclose(file_);
  }

  /// Also closes the file, which is when a network file system reports that it is full.
  void write(const json& document) {
    (void)std::fprintf(file_, "%s\n", one_row_to_a_line(document).c_str());
    if (file_ == stdout) return tools::flush();
    tools::flush(file_, path_);
    if (std::fclose(std::exchange(file_, nullptr)) != 0) tools::cannot_write(path_);
  }

 private:
  std::string path_;
  std::FILE* file_;
};

json settings_of(const arguments& chosen) {
  if (chosen.overhead) return json::object({{"effort", chosen.effort}});
  return json::object({{"iterations", chosen.iterations},
                       {"warmups", chosen.warmups},
                       {"checks", chosen.checks},
                       {"graph_launches", chosen.graph_launches},
                       {"rounds", chosen.compare ? chosen.rounds : 1}});
}

std::string banner(const arguments& chosen, const world& ranks) {
  if (chosen.overhead) return "# ncclpp-bench --overhead, with every default protection on";
  const bool by_factor = chosen.step_factor > 1;
  return fmt::format(
      "# nThread 1 nGpus {} minBytes {} maxBytes {} step: {}({}) warmup iters: {} iters: {} "
      "validation: {} graph: {}",
      ranks.local().size(), chosen.min_bytes, chosen.max_bytes,
      by_factor ? static_cast<std::size_t>(chosen.step_factor) : chosen.step_bytes,
      by_factor ? "factor" : "bytes", chosen.warmups, chosen.iterations, chosen.checks,
      chosen.graph_launches);
}

/// Prints an error, and returns the exit status for it.
int report(const std::exception& problem) {
  const bool usage = dynamic_cast<const bad_usage*>(&problem) != nullptr;
  (void)std::fprintf(stderr, "ncclpp-bench: %s\n%s", problem.what(),
                     usage ? "See ncclpp-bench --help.\n" : "");
  return usage ? 2 : 1;
}

/// Returns whether every result was right.
bool run(const arguments& chosen, const nc::job& job, rank_threads* threads = nullptr) {
  world ranks{job, chosen.gpus, chosen.json_path == "-" ? stderr : stdout, threads};
  std::optional<json_file> output;
  if (chosen.json_path && ranks.job().rank() == 0) output.emplace(*chosen.json_path);

  ranks.say(banner(chosen, ranks));
  ranks.introduce();
  const auto [rows, wrong] = chosen.overhead ? sweep_result{measure_overhead(ranks, chosen), 0}
                                             : sweep_sizes(ranks, chosen);
  ranks.warn();
  if (output) {
    output->write(json::object({{"format", "ncclpp-bench"},
                                {"version", json_version},
                                {"mode", chosen.overhead ? "overhead" : "collectives"},
                                {"machine", ranks.describe()},
                                {"settings", settings_of(chosen)},
                                {"rows", rows}}));
  }
  ranks.close();
  return wrong == 0;
}

/// Runs a rank on each of several threads. They wait for each other without a deadline, so an error
/// on one ends the process.
void run_on_threads(const arguments& chosen) {
  if (nc::job::from_environment().size() > 1) throw bad_usage{"-t does not go with a launcher"};
  rank_threads shared{chosen.threads};
  const auto run_rank = [&](int rank) {
    try {
      const auto broadcast = [&](void* data, std::size_t size) {
        shared.broadcast(rank, data, size);
      };
      run(chosen, nc::job::from_broadcast({rank, chosen.threads, rank, chosen.threads}, broadcast),
          &shared);
    } catch (const std::exception& problem) {
      const int status = report(problem);
      (void)std::fflush(stdout);
      std::_Exit(status);
    }
  };
  std::vector<std::thread> threads;
  for (int rank = 0; rank < chosen.threads; ++rank) threads.emplace_back(run_rank, rank);
  for (std::thread& each : threads) each.join();
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) try {
  tools::require_standard_output();
  const bench::arguments chosen = bench::parse_arguments({argv + 1, argv + argc});
  if (chosen.help) {
    fmt::print("{}", bench::help_text);
  } else if (chosen.threads > 1) {
    bench::run_on_threads(chosen);
  } else if (!bench::run(chosen, nc::job::from_environment())) {
    return 1;
  }
  tools::flush();
  return 0;
} catch (const std::exception& problem) {
  return bench::report(problem);
}
