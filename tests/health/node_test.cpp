// The doctor on the machine that runs the test, with its real /proc, /sys and NVML.

#include <ncclpp/cuda/device_buffer.hpp>
#include <ncclpp/health/device.hpp>

#include <fmt/format.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_floating_point.hpp>
#include <support/support.hpp>

namespace {

#ifdef DOCTOR
const char* const real_doctor = DOCTOR;
#else
const char* const real_doctor = "";
#endif

support::outcome examine_this_node(const std::vector<std::string>& flags = {}) {
  std::vector<std::string> command{real_doctor};
  command.insert(command.end(), flags.begin(), flags.end());
  support::outcome result = support::run(
      command,
      {{"NCCL_SOCKET_IFNAME", "=lo"}, {"NCCL_IB_DISABLE", "1"}, {"NCCL_NET_PLUGIN", "none"}});
  fmt::print("$ ncclpp-doctor {}\n{}\n", fmt::join(flags, " "), result.report());
  return result;
}

}  // namespace

TEST_CASE("the doctor finds a real node healthy, and names who holds its memory", "[gpu][serial]") {
  if (support::on_simulator()) SKIP("needs a real GPU");

  const support::outcome idle = examine_this_node();
  CHECK(idle.exit_code == 0);
  CHECK(idle.printed("HEALTHY"));
  CHECK(idle.printed("the versions fit"));
  CHECK(idle.printed("measured"));
  CHECK(idle.printed("verified"));
  CHECK_FALSE(idle.printed("SIMULATED"));

  prctl(PR_SET_NAME, "memory-hog");
  const ncclpp::device_buffer<char> held(ncclpp::device{0}, std::size_t{6} << 30);
  const support::outcome busy = examine_this_node();
  CHECK(busy.printed(fmt::format("\"memory-hog\" (pid {}", getpid())));
  CHECK(busy.exit_code == 0);

  const support::outcome json = examine_this_node({"--json", "--passive"});
  CHECK(json.printed(fmt::format(R"("pid":{},"name":"memory-hog")", getpid())));
}

TEST_CASE("derived bandwidth is within a fifth of a measured copy", "[gpu][serial]") {
  namespace health = ncclpp::health;
  const ncclpp::device gpu{0};
  const health::figure derived = health::limits_of(gpu).memory_bandwidth;
  const health::figure measured = health::measure_copy_bandwidth(gpu);
  REQUIRE(derived.known());
  if (support::on_simulator()) {
    REQUIRE_FALSE(measured.known());
    SKIP("the simulator has no speed");
  }
  fmt::print("memory bandwidth: {:.0f} GB/s {}, {:.0f} GB/s {}, ratio {:.3f}\n",
             derived.value / 1e9, name_of(derived.origin), measured.value / 1e9,
             name_of(measured.origin), derived.value / measured.value);
  CHECK(measured.origin == health::source::measured);
  CHECK_THAT(derived.value, Catch::Matchers::WithinAbs(measured.value, 0.2 * measured.value));
}

TEST_CASE("the real doctor starts and explains without a driver and without libnccl") {
  if (*real_doctor == '\0') SKIP("there is no CUDA runtime to link it with");
  const support::outcome result =
      examine_this_node({"--passive", "--nccl", "/nowhere/libnccl.so.2"});
  CHECK(result.printed("There is no NCCL"));
  if (access("/dev/nvidiactl", F_OK) != 0) {
    CHECK(result.exit_code == 2);
    CHECK(result.printed("FAILURE"));
  }
  // With this variable, the loader lists the libraries that a program needs, and stops.
  const support::outcome needs = support::run({real_doctor}, {{"LD_TRACE_LOADED_OBJECTS", "1"}});
  CHECK(needs.printed("libc.so"));
  for (const char* library : {"libnccl.so", "libcuda.so", "libnvidia-ml.so"})
    CHECK_FALSE(needs.printed(library));
}
