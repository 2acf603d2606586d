// The program, on the simulator and a made-up node.

#include <ncclpp/detail/base/check.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "made_up_node.hpp"

using Catch::Matchers::ContainsSubstring;
using strings = std::vector<std::string>;

namespace {

struct visit : support::outcome {
  // The output with each run of white space as one space, so that wrapping does not matter.
  std::string words() const {
    return fmt::to_string(fmt::join(health::detail::split(output, " \n"), " "));
  }

  void check_fits_one_screen() const {
    CHECK(std::count(output.begin(), output.end(), '\n') <= 40);
    for (const std::string& line : health::detail::split(output, "\n")) CHECK(line.size() <= 100);
  }
};

visit run_doctor(const made_up_node& node, const strings& flags = {},
                 support::environment variables = {}) {
  strings command{DOCTOR_SIM, "--root", node.root(), "--nvml", FAKE_NVML};
  command.insert(command.end(), flags.begin(), flags.end());
  variables.merge(node.environment());
  visit result{support::run(command, variables)};
  fmt::print("{}\n", result.output);
  return result;
}

// Half of it must be ample for any sound probe on a busy machine, even after one stage has hung.
int patience() { return support::under_sanitizer() ? 24 : 8; }

visit run_into_hang(const made_up_node& node, const support::environment& variables = {}) {
  visit result = run_doctor(node, {"--timeout", std::to_string(patience())}, variables);
  CHECK(result.exit_code == 2);
  if (!support::under_sanitizer())
    CHECK(result.ended - result.started < std::chrono::seconds{patience() + 4});
  return result;
}

void wreck(const made_up_node& node) {
  node.take_off_bus(1);
  for (const int gpu : {0, 2, 3})
    node.nvml(gpu, fmt::format("used {}", 40 * gib + static_cast<unsigned>(gpu) * gib / 10));
  node.add_process(4711, "python", 'D', {"/dev/nvidia0", "/dev/nvidia2", "/dev/nvidia3"},
                   "os_acquire_rwlock_write");
  node.add_process(4712, "pt_data_worker", 'D', {}, "uvm_va_space_destroy");
  node.add_process(800, "sshd", 'S');
  node.set_memory(3 * gib, 0);
}

}  // namespace

TEST_CASE("doctor: a healthy node") {
  const made_up_node node{8};
  for (int gpu = 0; gpu < 8; ++gpu)
    node.nvml(gpu, "links" + fmt::format(" {}", fmt::join(strings(18, "switch"), " ")));
  const visit result = run_doctor(node, {"--gpus=8"});
  CHECK(result.exit_code == 0);
  CHECK_THAT(
      result.words(),
      ContainsSubstring("from 0 . NV18 NV18") && ContainsSubstring("SIMULATED") &&
          ContainsSubstring("56 of 56 peer copies verified; all-reduce on GPUs 0-7 verified") &&
          ContainsSubstring("HEALTHY") && !ContainsSubstring("\x1b"));
  result.check_fits_one_screen();
}

TEST_CASE("doctor: after a failed job, one GPU is lost and three hold memory") {
  const made_up_node node{4};
  wreck(node);
  const visit result = run_doctor(node, {}, {{"NCCLPP_SIM_LOST", "1"}});
  CHECK(result.exit_code == 2);
  for (const char* words :
       {"FAILURE GPU 1 has fallen off the bus - PCI device 0000:11:00.0 reads revision ff",
        "FAILURE Memory is held on GPUs 0, 2-3 with no process listed - 40.0 GiB on GPU 0",
        "device files held by \"python\" (pid 4711, uid 1000) stuck",
        "WARNING 2 GPU processes stuck in state D", "WARNING Swap is full",
        "all-reduce on GPUs 0, 2-3 verified",
        "UNFIT Drain and reboot this node. 2 failures, 2 warnings"}) {
    CHECK_THAT(result.words(), ContainsSubstring(words));
  }
  CHECK_FALSE(result.printed("sshd"));
  result.check_fits_one_screen();
}

TEST_CASE("doctor: a GPU's limits do not come from its name") {
  const made_up_node node{1};
  const std::string name = GENERATE("NVIDIA H100 80GB HBM3", "Prototype 9");
  node.nvml(0, "name " + name);
  const visit result = run_doctor(node, {}, {{"NCCLPP_SIM_NAME", name}});
  CHECK(result.exit_code == 0);
  CHECK_THAT(result.words(), ContainsSubstring(name) && ContainsSubstring("fp16 1071") &&
                                 ContainsSubstring("memory 3352, link 63 GB/s (derived)"));
  result.check_fits_one_screen();
}

TEST_CASE("doctor: init fails because NCCL and the driver do not fit") {
  const visit result = run_doctor(made_up_node{2}, {"--nccl", FAKE_NCCL});
  CHECK(result.exit_code == 2);
  CHECK_THAT(result.words(),
             ContainsSubstring(fmt::format("was built with CUDA {}.0, but the driver supports only",
                                           CUDART_VERSION / 1000 + 1)) &&
                 ContainsSubstring("the versions do not fit") && ContainsSubstring(FAKE_NCCL) &&
                 ContainsSubstring(
                     "NCCL's last warning: Cuda failure 'CUDA driver version is insufficient") &&
                 !ContainsSubstring("reboot"));
  result.check_fits_one_screen();
}

TEST_CASE("doctor: peer access looks fine, but copies arrive corrupt") {
  const made_up_node node{4};
  node.enable_acs(2);
  node.enable_iommu(3);
  const visit result = run_doctor(node, {}, {{"NCCLPP_SIM_CORRUPT", "2-3"}});
  CHECK(result.exit_code == 2);
  CHECK_THAT(
      result.words(),
      ContainsSubstring("Peer copies arrive corrupt (2>3), though CUDA reports peer access") &&
          ContainsSubstring("from 2 CPU CPU . CORRUPT from 3 CPU CPU switch .") &&
          ContainsSubstring("ACS redirects peer traffic at " + node.bridge_of(2)) &&
          ContainsSubstring("the IOMMU translates for GPU 3") &&
          ContainsSubstring("NCCL_P2P_DISABLE=1"));
  result.check_fits_one_screen();
}

TEST_CASE("doctor: peer access looks fine, but a copy hangs") {
  const made_up_node node{3};
  node.enable_acs(1);
  const visit result = run_into_hang(node, {{"NCCLPP_SIM_HANG", "cudaMemcpyPeerAsync:1"}});
  CHECK_THAT(result.words(), ContainsSubstring("Peer copies hang (") &&
                                 ContainsSubstring("though CUDA reports peer access") &&
                                 ContainsSubstring("ACS redirects") &&
                                 ContainsSubstring("from 2 CPU"));
  result.check_fits_one_screen();
}

TEST_CASE("doctor: an all-reduce hangs", "[slow]") {
  const visit result = run_into_hang(made_up_node{2}, {{"NCCLPP_SIM_STALL", "all"}});
  CHECK_THAT(result.words(), ContainsSubstring("An all-reduce on GPUs 0-1 hangs") &&
                                 ContainsSubstring("2 of 2 peer copies verified"));
}

TEST_CASE("doctor: a GPU that hangs in the driver hides none of the others") {
  const made_up_node node{3};
  node.nvml(1, "nvmlDeviceGetMemoryInfo_v2 hang");
  CHECK_THAT(run_into_hang(node).words(),
             ContainsSubstring("GPU 1 does not answer - nvmlDeviceGetMemoryInfo_v2: no answer") &&
                 ContainsSubstring("all-reduce on GPUs 0, 2 verified") &&
                 ContainsSubstring("reboot this node"));
}

TEST_CASE("doctor: the whole driver hangs", "[slow]") {
  CHECK_THAT(run_into_hang(made_up_node{2}, {{"NCCLPP_SIM_HANG", "cudaGetDeviceCount"}}).words(),
             ContainsSubstring("The driver does not answer - cudaGetDeviceCount") &&
                 ContainsSubstring("0000:11:00.0"));
}

TEST_CASE("doctor: it exits on time even if the whole probing process freezes", "[slow]") {
  const made_up_node node{2};
  node.nvml(-1, "nvmlInit_v2 freeze");
  CHECK_THAT(run_into_hang(node).words(),
             ContainsSubstring("it stopped answering") && ContainsSubstring("0000:11:00.0"));
}

TEST_CASE("doctor: a crash in the driver leaves what /proc and /sys show") {
  const made_up_node node{2};
  node.take_off_bus(1);
  node.nvml(0, "nvmlDeviceGetName crash");
  const visit result = run_doctor(node);
  CHECK(result.exit_code == 2);
  CHECK_THAT(result.words(), ContainsSubstring("it died of signal 9") &&
                                 ContainsSubstring("GPU 1 has fallen off the bus"));
}

TEST_CASE("doctor: without libnccl it warns, and still tests the GPUs") {
  const visit result = run_doctor(made_up_node{2}, {"--nccl", "/nowhere/libnccl.so.2"});
  CHECK(result.exit_code == 1);
  CHECK_THAT(result.words(), ContainsSubstring("There is no NCCL") &&
                                 ContainsSubstring("2 of 2 peer copies verified"));
}

TEST_CASE("doctor: its JSON parses, and is as documented") {
  if (!support::has_program("python3")) SKIP("needs python3");
  const made_up_node node{4};
  wreck(node);
  node.add_process(4713, "\"\\\n\x1b\xff\xc3\xa9", 'S', {"/dev/nvidia0"});
  node.nvml(0, "compute 4713 1048576");
  const visit result =
      run_doctor(node, {"--json"}, {{"NCCLPP_SIM_LOST", "1"}, {"NCCL_DEBUG", "INFO"}});
  CHECK(result.exit_code == 2);
  node.write("/report.json", result.output);
  const support::outcome checked =
      support::run({"python3", SOURCE_FOLDER "/tests/health/check_json.py",
                    node.root() + "/report.json", SOURCE_FOLDER});
  INFO(checked.report());
  CHECK(checked.ok());
}

TEST_CASE("doctor: colour needs a terminal, and no NO_COLOR") {
  if (!support::has_program("python3")) SKIP("needs python3 for a terminal");
  const made_up_node node{1};
  const auto on_terminal = [&](const std::optional<std::string>& no_color) {
    support::environment variables = node.environment();
    variables.insert({{"TERM", "xterm"}, {"NO_COLOR", no_color}});
    support::outcome result =
        support::run({"python3", "-c", "import pty, sys; pty.spawn(sys.argv[1:])", DOCTOR_SIM,
                      "--passive", "--root", node.root(), "--nvml", FAKE_NVML},
                     variables);
    CHECK(result.printed("HEALTHY"));
    return result;
  };
  CHECK(on_terminal(std::nullopt).printed("\x1b[32mHEALTHY"));
  CHECK_FALSE(on_terminal("1").printed("\x1b"));
}

TEST_CASE("doctor: its command line") {
  const support::outcome help = support::run({DOCTOR_SIM, "--help"});
  CHECK(help.ok());
  for (const char* flag : {"--json", "--passive", "--gpus", "--timeout", "--nccl", "--nvml",
                           "--root", "--verbose", "--version", "--dumps", "--trace"}) {
    CHECK(help.printed(flag));
  }
  CHECK(support::run({DOCTOR_SIM, "--version"}).printed("ncclpp-doctor "));
  for (const char* limit : {"90", "30sec", "10m", "1.5h", "off"}) {
    CHECK(support::run({DOCTOR_SIM, "--timeout", limit, "--version"}).ok());
  }
  for (const char* wrong : {"--jsno", "--json=1", "stray", "--dumps", "--trace=alone", "--timeout",
                            "--timeout=0", "--timeout=5x", "--gpus=-1", "--gpus=99999999999",
                            "--root=/nowhere", "--nccl=", "\x1b[2J"}) {
    const support::outcome result = support::run({DOCTOR_SIM, wrong});
    INFO(result.report());
    CHECK(result.exit_code == 64);
    CHECK(result.printed("See --help"));
    CHECK_FALSE(result.printed("\x1b"));
  }
  CHECK(support::run({DOCTOR_SIM, "--json="}).printed("--json takes no value"));
  CHECK(support::run({DOCTOR_SIM, "--jsno="}).printed("unknown argument \"--jsno=\""));
  CHECK(support::run({DOCTOR_SIM, "--nccl=", "--json"}).printed("--nccl needs a value"));
  for (const std::string line :
       {"--help >/dev/full", "--version >&-", "--json >/dev/full", ">&-"}) {
    const support::outcome result = support::run({"sh", "-c", "exec \"$0\" " + line, DOCTOR_SIM});
    INFO(line << result.report());
    CHECK(result.exit_code == 74);
    CHECK(result.printed("cannot write standard output"));
  }
}
