#include "command_line.hpp"

#include <ncclpp/detail/base/clock.hpp>

#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>

namespace doctor {
namespace {

using word = const std::string&;

std::chrono::milliseconds duration(word text) {
  // The deadline goes to poll() as an int of milliseconds.
  constexpr std::chrono::milliseconds longest = std::chrono::hours{24 * 20};
  if (const auto parsed = ncclpp::detail::parse_duration(text)) return std::min(*parsed, longest);
  throw tools::expected{"a duration such as 90, 30s, 10m or off"};
}

std::string existing_folder(word path) {
  struct stat status {};
  if (stat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode)) return path;
  throw tools::expected{"a folder"};
}

}  // namespace

request parse_command_line(int argc, char** argv) try {
  request asked;
  bool passive = false;
  tools::flags flags;
  flags.add_switch("--json", asked.json);
  flags.add_switch("--passive", passive);
  flags.add_switch("--verbose", asked.verbose);
  flags.add_switch("-h,--help", asked.help);
  flags.add_switch("--version", asked.version);
  flags.add("--gpus", [&](word v) { asked.check.expected_gpus = tools::whole_number(v, 1, 1024); });
  flags.add("--timeout", [&](word v) { asked.check.timeout = duration(v); });
  flags.add("--nccl", [&](word v) { asked.nccl_library = v; });
  flags.add("--nvml", [&](word v) { asked.check.nvml_library = v; });
  flags.add("--root", [&](word v) { asked.check.root = existing_folder(v); });
  flags.add("--dumps", [&](word v) { asked.dumps.folder = existing_folder(v); });
  flags.add("--trace", [&](word v) { asked.dumps.trace = v; });

  const std::vector<std::string> rest = flags.parse({argv + 1, argv + argc});
  if (!rest.empty()) throw tools::bad_usage{fmt::format("unknown argument {:?}", rest.front())};
  if (passive) asked.check.depth = ncclpp::health::check_depth::queries;
  if (flags.has("--trace") && !flags.has("--dumps"))
    throw tools::bad_usage{"--trace needs --dumps"};
  for (const char* of_a_node : {"--passive", "--gpus", "--timeout", "--nccl", "--nvml", "--root"}) {
    if (flags.has("--dumps") && flags.has(of_a_node)) {
      throw tools::bad_usage{fmt::format("--dumps checks no node, so it takes no {}", of_a_node)};
    }
  }
  return asked;
} catch (const tools::bad_value& bad) {
  throw tools::bad_usage{fmt::format("{} takes {}, not {:?}", bad.flag, bad.wanted, bad.value)};
}

std::string usage() {
  const ncclpp::health::check_options defaults;
  return fmt::format(R"(Usage: ncclpp-doctor [options]
       ncclpp-doctor --dumps FOLDER [--json] [--trace FILE]

Says whether this node is fit for an NCCL job, and how fast its GPUs can be.
It changes no setting and ends nobody's process.

  --json             print one line of JSON instead of the table
  --passive          only ask: put no work on the GPUs, so it is safe beside a job
  --gpus N           fail unless at least N GPUs work
  --timeout TIME     report whatever still hangs after this long (default {}s)
  --nccl FILE        the NCCL to test (default libnccl.so.2)
  --nvml FILE        the NVML to ask (default {})
  --root FOLDER      read proc, sys, dev and etc under this folder (default /)
  --verbose          pass what NCCL and the driver print to standard error
  --version          print the version
  -h, --help         print this text

Exit status: 0 healthy, 1 warnings, 2 unfit, 64 bad arguments, 74 could not write.
There is colour only on a terminal, and none if NO_COLOR is set.

With --dumps it needs no GPU, and says instead what went wrong in a job.

  --dumps FOLDER     join the dumps and histories in this folder (NCCLPP_DUMP_DIR)
  --trace FILE       also write one trace of all ranks, which Perfetto opens

Exit status: 0 all files read, 1 some skipped, 2 none read, 64 and 74 as above,
69 built without the JSON library that it needs.
)",
                     std::chrono::duration_cast<std::chrono::seconds>(defaults.timeout).count(),
                     defaults.nvml_library);
}

}  // namespace doctor
