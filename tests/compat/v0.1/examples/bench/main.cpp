// ncclpp-bench: the bandwidth of NCCL's collectives through ncclpp, and what ncclpp adds to them.

#include "arguments.hpp"
#include "overhead.hpp"
#include "sweep.hpp"
#include "world.hpp"

#include <cerrno>
#include <cstdio>
#include <system_error>

namespace bench {
namespace {

/// Raised whenever a field changes its meaning or goes away.
constexpr int json_version = 1;

/// Where the JSON goes. It is opened first, so that a bad path does not cost a whole run.
class json_file {
 public:
  explicit json_file(std::string path)
      : path_(std::move(path)), file_(path_ == "-" ? stdout : std::fopen(path_.c_str(), "w")) {
    if (file_ == nullptr) fail();
  }
  json_file(const json_file&) = delete;
  json_file& operator=(const json_file&) = delete;
  ~json_file() {
    if (file_ != stdout) (void)std::fclose(file_);
  }

  void write(const json& document) const {
    if (std::fprintf(file_, "%s\n", document.text().c_str()) < 0 || std::fflush(file_) != 0) fail();
  }

 private:
  [[noreturn]] void fail() const {
    const int cause = errno;
    throw std::system_error{cause, std::generic_category(), "cannot write " + path_};
  }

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

/// Returns whether every result was right.
bool run(const arguments& chosen) {
  world ranks{nc::job::from_environment(), chosen.gpus, chosen.json_path == "-" ? stderr : stdout};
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

}  // namespace
}  // namespace bench

int main(int argc, char** argv) try {
  const bench::arguments chosen = bench::parse_arguments({argv + 1, argv + argc});
  if (!chosen.help) return bench::run(chosen) ? 0 : 1;
  fmt::print("{}", bench::help_text);
  return 0;
} catch (const bench::bad_usage& problem) {
  fmt::print(stderr, "ncclpp-bench: {}\nSee ncclpp-bench --help.\n", problem.what());
  return 2;
} catch (const std::exception& problem) {
  fmt::print(stderr, "ncclpp-bench: {}\n", problem.what());
  return 1;
}
