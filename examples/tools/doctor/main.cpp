// ncclpp-doctor: is this node fit for a job, and how fast can it be? See docs/tools.md.
// With --dumps: what went wrong in a job?

#include <ncclpp/health.hpp>

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <sysexits.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "../output.hpp"
#include "command_line.hpp"
#include "worker.hpp"

namespace doctor {
namespace {

namespace health = ncclpp::health;
using namespace std::chrono_literals;

health::text_style style_of_output() {
  health::text_style style;
  if (isatty(STDOUT_FILENO) == 0) return style;
  const auto variable = [](const char* name) -> std::string_view {
    const char* const value = std::getenv(name);
    return value != nullptr ? value : "";
  };
  style.color = variable("NO_COLOR").empty() && variable("TERM") != "dumb";
  winsize window{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0) {
    style.width = std::min<std::size_t>(window.ws_col, 120);
  }
  return style;
}

// Keeps the doctor's NCCL from writing over a job's files or taking its status port.
void prepare_nccl(const request& asked) {
  if (!asked.nccl_library.empty()) setenv("NCCLPP_NCCL_LIBRARY", asked.nccl_library.c_str(), 1);
  setenv("NCCL_DEBUG_FILE", "", 1);
  setenv("NCCL_TOPO_DUMP_FILE", "/dev/null", 1);
  setenv("NCCL_GRAPH_DUMP_FILE", "/dev/null", 1);
  setenv("NCCL_RAS_ENABLE", "0", 1);
}

std::vector<std::string> environment_as_given() {
  std::vector<std::string> all;
  for (char** entry = environ; *entry != nullptr; ++entry) all.emplace_back(*entry);
  return all;
}

// A driver can crash the worker. Each time, the next worker does less, to report what it can.
answer examine(const request& asked) {
  const auto start = std::chrono::steady_clock::now();
  const health::text_style style = style_of_output();
  health::finding crashes{
      health::severity::failure,
      "check_crashed",
      {},
      "The process that tests the GPUs was lost, so this report is partial",
      {},
      "Look for NVRM, Xid and the OOM killer in dmesg, and run again with --verbose."};
  const auto present = [&](health::report node) {
    if (!crashes.evidence.empty()) node.findings.insert(node.findings.begin(), crashes);
    node.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    return answer{static_cast<int>(node.status()),
                  asked.json ? to_json(node) : to_text(node, style)};
  };

  health::check_options options = asked.check;
  options.environment = environment_as_given();
  prepare_nccl(asked);
  for (;;) {
    const worker_result result = run_worker([&] { return present(health::check_node(options)); },
                                            options.timeout + 1s, asked.verbose);
    if (result.reply) return *result.reply;
    crashes.evidence.push_back(result.trouble);
    if (options.depth == health::check_depth::files) return present({});

    const auto left = std::chrono::ceil<std::chrono::milliseconds>(
        start + asked.check.timeout - std::chrono::steady_clock::now());
    const bool ask_again = options.depth == health::check_depth::transfers && left > 1s;
    options.depth = ask_again ? health::check_depth::queries : health::check_depth::files;
    options.timeout = std::max<std::chrono::milliseconds>(left, 1s);
  }
}

answer respond(const request& asked) {
  if (asked.help) return {EX_OK, usage()};
  if (asked.version) {
    return {EX_OK, fmt::format("ncclpp-doctor {}.{}.{}\n", NCCLPP_VERSION_MAJOR,
                               NCCLPP_VERSION_MINOR, NCCLPP_VERSION_PATCH)};
  }
  if (asked.dumps.folder.empty()) return examine(asked);
#ifdef DOCTOR_READS_DUMPS
  return dumps::examine(asked.dumps, asked.json);
#else
  fmt::print(stderr,
             "ncclpp-doctor: this build has no --dumps, because nlohmann/json was missing. Install "
             "it, or configure with -DNCCLPP_FETCH=ON, and build again.\n");
  return {EX_UNAVAILABLE, {}};
#endif
}

}  // namespace
}  // namespace doctor

int main(int argc, char** argv) {
  doctor::request asked;
  try {
    asked = doctor::parse_command_line(argc, argv);
  } catch (const tools::bad_usage& mistake) {
    fmt::print(stderr, "ncclpp-doctor: {}. See --help.\n", mistake.what());
    return EX_USAGE;
  }
  try {
    tools::require_standard_output();
    const doctor::answer reply = doctor::respond(asked);
    (void)std::fputs(reply.output.c_str(), stdout);
    tools::flush();
    return reply.status;
  } catch (const std::system_error& failure) {
    (void)std::fprintf(stderr, "ncclpp-doctor: %s\n", failure.what());
    return EX_IOERR;
  }
}
