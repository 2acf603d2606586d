#include "arguments.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <string_view>

namespace bench {

const char* const help_text = R"(usage: ncclpp-bench [COLLECTIVE...] [OPTION...]
       ncclpp-bench --overhead [OPTION...]

Times and verifies NCCL's collectives through ncclpp, with the flags and columns of nccl-tests.
It runs on the GPUs of this process, or as one rank under torchrun, mpirun or srun.

  ncclpp-bench -b 8 -e 128M -f 2
  mpirun -n 16 ncclpp-bench all_gather reduce_scatter -b 1M -e 1G -f 4 --compare

COLLECTIVE is all_reduce (the default), all_gather, reduce_scatter, broadcast, reduce, alltoall,
gather, scatter, sendrecv or all. A SIZE is in bytes, or ends in K, M or G.

  -b, --minbytes SIZE    the first size (32M, or -e if that is less)
  -e, --maxbytes SIZE    the last size (32M, or -b if that is more)
  -i, --stepbytes SIZE   what to add between sizes (1M)
  -f, --stepfactor N     what to multiply by instead
  -g, --ngpus N          GPUs in this process (all; under a launcher, 1)
  -t, --nthreads 1       threads in this process; only 1
  -n, --iters N          timed calls (20)
  -w, --warmup_iters N   untimed calls before them (1)
  -d, --datatype TYPE    int8, uint8, int32, uint32, int64, uint64, half, float (the default),
                         double, bfloat16, f8e4m3, f8e5m2 or all
  -o, --op OP            sum (the default), prod, max, min, avg or all
  -r, --root RANK        a rank (0) or all
  -c, --check N          verified calls (1)
  -G, --cudagraph N      capture the timed calls as a graph, and launch it N times (0)
      --compare          add raw NCCL, taking turns on the same communicator: its time, the median
                         ratio of ncclpp's time to it, and that ratio's interquartile range
      --rounds N         how many turns each takes (12)
  -J, --json [FILE]      write the results as JSON too. With no FILE, or -, the JSON goes to
                         standard output and the table to standard error
  -h, --help

--overhead measures what ncclpp adds to each call, against its limits. One rank and several give
different rows. It takes --json, and:

  -e, --maxbytes SIZE    the largest transfer (1G)
  -t, --nthreads N       run N ranks as threads of this process, for host or buckets only. To share
                         one GPU they need NCCL 2.30.3 and NCCL_MULTI_RANK_GPU_ENABLE=1 (1)
      --effort FACTOR    scales the time spent on each row (1)
      --only EXPERIMENT  host or rivals; with one rank, group, completion or graph; with more,
                         profile, lifetime or buckets. The last runs only when it is named, and
                         times buckets and arenas against what raw NCCL offers

The exit status is 0 for success, 1 for a failure or a wrong result, and 2 for a bad command line.
)";

namespace {

using tools::expected;
using tools::whole_number;
using word = const std::string&;

std::size_t parse_size(word text) {
  char* rest = nullptr;
  double value = std::strtod(text.c_str(), &rest);
  const bool has_number = rest != text.c_str();
  const std::size_t suffix = std::string_view{"KkMmGg"}.find(*rest);
  if (suffix != std::string_view::npos) {
    value = std::ldexp(value, 10 * static_cast<int>(1 + suffix / 2));
    ++rest;
  }
  if (has_number && *rest == '\0' && value >= 0 && value < 1e18)
    return static_cast<std::size_t>(value);
  throw expected{"a size such as 8, 1K or 128M"};
}

double parse_factor(word text) {
  char* rest = nullptr;
  const double value = std::strtod(text.c_str(), &rest);
  if (*rest == '\0' && value > 0 && std::isfinite(value)) return value;
  throw expected{"a number above 0"};
}

/// The enumerator at the place of `text` among `names`, or all of them.
template <class Enum, std::size_t Size>
std::vector<Enum> parse_choice(word text, const std::array<std::string_view, Size>& names) {
  std::vector<Enum> chosen;
  for (std::size_t i = 0; i < Size; ++i) {
    if (text == "all" || text == names[i]) chosen.push_back(static_cast<Enum>(i));
  }
  if (chosen.empty()) throw expected{fmt::format("{} or all", fmt::join(names, ", "))};
  return chosen;
}

/// Underscores do not count, so that both ncclpp's and nccl-tests' names will do.
std::vector<collective> collectives_named(word text) {
  const auto bare = [](std::string name) {
    name.erase(std::remove(name.begin(), name.end(), '_'), name.end());
    return name;
  };
  std::vector<collective> named;
  for (const collective& each : all_collectives) {
    const std::string name = bare(std::string{each.name});
    if (text == "all" || bare(text) == name || bare(text) == name + "perf") named.push_back(each);
  }
  return named;
}

std::string parse_experiment(word text) {
  constexpr std::array<std::string_view, 8> names{"buckets",    "host",   "profile", "group",
                                                  "completion", "rivals", "graph",   "lifetime"};
  if (std::find(names.begin(), names.end(), text) != names.end()) return text;
  throw expected{fmt::format("one of {}", fmt::join(names, ", "))};
}

constexpr std::array<std::string_view, 5> op_names{"sum", "prod", "max", "min", "avg"};

bool looks_like_flag(word text) { return text.size() > 1 && text.front() == '-'; }

void declare_flags(tools::flags& flags, arguments& a) {
  flags.add("-b,--minbytes", [&](word v) { a.min_bytes = parse_size(v); });
  flags.add("-e,--maxbytes", [&](word v) { a.max_bytes = parse_size(v); });
  flags.add("-i,--stepbytes", [&](word v) { a.step_bytes = parse_size(v); });
  flags.add("-f,--stepfactor", [&](word v) { a.step_factor = whole_number(v, 1); });
  flags.add("-g,--ngpus", [&](word v) { a.gpus = whole_number(v, 1); });
  flags.add("-t,--nthreads", [&](word v) { a.threads = whole_number(v, 1); });
  flags.add("-n,--iters", [&](word v) { a.iterations = whole_number(v, 1); });
  flags.add("-w,--warmup_iters", [&](word v) { a.warmups = whole_number(v, 0); });
  flags.add("-d,--datatype",
            [&](word v) { a.types = parse_choice<ncclpp::datatype>(v, type_names); });
  flags.add("-o,--op", [&](word v) { a.ops = parse_choice<ncclpp::reduction_kind>(v, op_names); });
  flags.add("-r,--root", [&](word v) {
    a.root = v == "all" ? std::nullopt : std::optional{whole_number(v, 0)};
  });
  flags.add("-c,--check", [&](word v) { a.checks = whole_number(v, 0); });
  flags.add("-G,--cudagraph", [&](word v) { a.graph_launches = whole_number(v, 0); });
  flags.add_switch("--compare", a.compare);
  flags.add("--rounds", [&](word v) { a.rounds = whole_number(v, 1); });
  flags.add_with_optional_value("-J,--json", [&](word v) { a.json_path = v.empty() ? "-" : v; });
  flags.add_final_switch("-h,--help", a.help);
  flags.add_switch("--overhead", a.overhead);
  flags.add("--effort", [&](word v) { a.effort = parse_factor(v); });
  flags.add("--only", [&](word v) { a.only = parse_experiment(v); });
}

void refuse_flags_of_the_other_mode(bool overhead, const tools::flags& given) {
  for (const std::string name : {"--effort", "--only"}) {
    if (!overhead && given.has(name)) throw bad_usage{name + " needs --overhead"};
  }
  for (const std::string name :
       {"--minbytes", "--stepbytes", "--stepfactor", "--ngpus", "--iters", "--warmup_iters",
        "--datatype", "--op", "--root", "--check", "--cudagraph", "--compare", "--rounds"}) {
    if (overhead && given.has(name)) throw bad_usage{name + " does not go with --overhead"};
  }
}

/// Fills in the defaults that depend on other flags, and refuses what does not fit together.
void reconcile(arguments& chosen, const tools::flags& given) {
  constexpr int most_threads = 64;
  refuse_flags_of_the_other_mode(chosen.overhead, given);
  if (chosen.overhead) {
    if (!chosen.collectives.empty()) throw bad_usage{"--overhead chooses its own collectives"};
    if (!given.has("--maxbytes")) chosen.max_bytes = std::size_t{1} << 30;
    if (chosen.threads > most_threads) {
      throw bad_usage{fmt::format("-t {}: at most {} threads", chosen.threads, most_threads)};
    }
    chosen.gpus = 1;
    return;
  }
  if (chosen.threads != 1) throw bad_usage{"one thread drives all GPUs of a process; use -g"};
  if (chosen.collectives.empty()) chosen.collectives = {all_collectives.front()};
  if (!given.has("--minbytes")) chosen.min_bytes = std::min(chosen.min_bytes, chosen.max_bytes);
  if (!given.has("--maxbytes")) chosen.max_bytes = std::max(chosen.min_bytes, chosen.max_bytes);
  if (chosen.min_bytes > chosen.max_bytes) {
    throw bad_usage{fmt::format("-b is {} bytes, which is more than -e, {}", chosen.min_bytes,
                                chosen.max_bytes)};
  }
  if (chosen.step_bytes == 0 && chosen.step_factor == 1) throw bad_usage{"-i must be above 0"};
  if (given.has("--rounds") && !chosen.compare) throw bad_usage{"--rounds needs --compare"};
}

}  // namespace

std::optional<std::size_t> arguments::size_after(std::size_t size) const {
  const auto factor = static_cast<std::size_t>(step_factor);
  if (size > max_bytes / factor) return std::nullopt;
  const std::size_t next = factor > 1 ? std::max<std::size_t>(size * factor, 1) : size + step_bytes;
  return next <= max_bytes ? std::optional{next} : std::nullopt;
}

arguments parse_arguments(std::vector<std::string> words) {
  // In "--json all_gather" the second word is a collective, and no file.
  for (std::size_t at = 0; at + 1 < words.size(); ++at) {
    if (words[at] != "--json" && words[at] != "-J") continue;
    word next = words[at + 1];
    if (looks_like_flag(next) || !collectives_named(next).empty()) words[at] = "--json=-";
  }

  arguments chosen;
  tools::flags flags;
  declare_flags(flags, chosen);
  for (word each : flags.parse(words)) {
    if (looks_like_flag(each)) throw bad_usage{"there is no option " + each};
    const std::vector<collective> named = collectives_named(each);
    if (named.empty()) throw bad_usage{fmt::format("there is no collective \"{}\"", each)};
    chosen.collectives.insert(chosen.collectives.end(), named.begin(), named.end());
  }
  if (!chosen.help) reconcile(chosen, flags);
  return chosen;
}

}  // namespace bench
