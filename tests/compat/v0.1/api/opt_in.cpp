// fmt.hpp, nvtx.hpp and health.hpp.

#include <ncclpp/fmt.hpp>
#include <ncclpp/health.hpp>
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <ncclpp/nvtx.hpp>
#endif

#include <string>

#include "cases.hpp"

namespace health = nc::health;

CASE(formatters) {
  CHECK(fmt::format("{:>8} {} {} {} {}", nc::datatype::float32, nc::reduction_kind::max,
                    nc::call_kind::send, nc::call_state::failed,
                    nc::peer_state::enabled) == " float32 max send failed enabled");
  CHECK(fmt::format("{} {} {}", nc::sum, nc::reduction{nc::avg}, nc::premul_sum{1.0}) ==
        "sum avg premul_sum");
  CHECK(fmt::format("{} {}", gpu1, elsewhere) == "GPU 1 elsewhere.cpp:7");
  CHECK(contains(fmt::format("{}", nc::peer_link{gpu0, gpu1, nc::peer_state::enabled}), "GPU 1"));

  nc::device_buffer<int> x(gpu1, 3);
  const nc::pinned_buffer<int> pinned(gpu1, 3);
  for (const std::string& text :
       {fmt::format("{}", x), fmt::format("{}", pinned), fmt::format("{}", x.part(0, 1)),
        fmt::format("{}", nc::any_span{x})}) {
    CHECK(contains(text, "3 x int32"));
  }
  const nc::communicator comm{nc::unique_id::generate(), 0, 1, gpu1};
  comm.all_reduce(x, nc::sum);
  CHECK(contains(fmt::format("{}", comm), "rank 0 of 1"));
  CHECK(contains(fmt::format("{}", nc::communicator_ref{comm}), "rank 0 of 1"));
  CHECK(contains(fmt::format("{}", comm.history()), "all_reduce"));
  CHECK(fmt::format("{}", comm.history().back()) == to_string(comm.history().back()));
  comm.wait();
}

#if __has_include(<nvtx3/nvToolsExt.h>)
CASE(nvtx) {
  NOTHROW(nc::nvtx_tracer());
  nc::options settings;
  settings.tracer = nc::nvtx_tracer();
  CHECK(settings.tracer.begin != nullptr && settings.tracer.end != nullptr);
  CHECK(nc::connect(nc::job::from_environment(), settings).all_reduce_value(2, nc::sum) == 2);
}
#endif

namespace {

#define NAMED(type, name) same(name_of(health::type::name), #name)
static_assert(NAMED(source, unknown) && NAMED(source, estimated) && NAMED(source, derived) &&
              NAMED(source, measured) && NAMED(source, given));
static_assert(NAMED(precision, fp64) && NAMED(precision, fp32) && NAMED(precision, tf32) &&
              NAMED(precision, fp16) && NAMED(precision, bf16) && NAMED(precision, fp8) &&
              NAMED(precision, int8));
static_assert(NAMED(severity, note) && NAMED(severity, warning) && NAMED(severity, failure));
static_assert(NAMED(fitness, healthy) && NAMED(fitness, warnings) && NAMED(fitness, unfit));
static_assert(NAMED(outcome, skipped) && NAMED(outcome, passed) && NAMED(outcome, failed) &&
              NAMED(outcome, corrupt) && NAMED(outcome, hung));
static_assert(NAMED(link_kind, unknown) && NAMED(link_kind, nvlink) &&
              NAMED(link_kind, pcie_switch) && NAMED(link_kind, host_bridge) &&
              NAMED(link_kind, cross_socket));
#undef NAMED
static_assert(health::source::estimated < health::source::derived);
static_assert(health::severity::warning < health::severity::failure);
static_assert(static_cast<int>(health::fitness::healthy) == 0 &&
              static_cast<int>(health::fitness::warnings) == 1 &&
              static_cast<int>(health::fitness::unfit) == 2);
static_assert(health::precisions.size() >= 7 && health::json_schema_version >= 1);

// The limits and the speed of light are constant expressions.
constexpr health::device_attributes hopper{9, 0, 100, 1000000, 1000000, 4000};
static_assert(hopper.major == 9 && hopper.minor == 0 && hopper.multiprocessors == 100 &&
              hopper.clock_khz == 1000000 && hopper.memory_clock_khz == 1000000 &&
              hopper.memory_bus_bits == 4000);
constexpr health::device_limits limits = [] {
  health::device_limits derived = health::limits_of(hopper);
  derived.link_bandwidth = health::given(1e9);
  derived.peak(health::precision::fp32) = health::given(2e9);
  return derived;
}();
static_assert(limits.memory_bandwidth.value == 1e12 &&
              limits.memory_bandwidth.origin == health::source::derived);
static_assert(limits.peak(health::precision::fp16).value == 4096e11 &&
              limits.peaks.size() == health::precisions.size());
static_assert(limits.link_bandwidth.known() && !health::figure{}.known());
static_assert(health::figure{2, health::source::measured}.value == 2);
static_assert(health::nvlink_bandwidth(hopper, 18).value == 450e9);
static_assert(health::pcie_bandwidth(2.5, 4).value == 1e9);
static_assert(copy_time(limits, 500'000'000'000).value == 1);
static_assert(matmul_time(limits, health::precision::fp32, 1000, 1000, 1000).value == 1);
static_assert(collective_time(limits, health::collective::all_reduce, 1'000'000'000, 2).value == 1);
constexpr double on_four(health::collective kind) { return health::bus_factor(kind, 4); }
static_assert(on_four(health::collective::all_reduce) == 1.5 &&
              on_four(health::collective::reduce) == 1 &&
              on_four(health::collective::broadcast) == 1 &&
              on_four(health::collective::send_recv) == 1 &&
              on_four(health::collective::all_gather) == 0.75 &&
              on_four(health::collective::reduce_scatter) == 0.75 &&
              on_four(health::collective::all_to_all) == 0.75 &&
              on_four(health::collective::gather) == 0.75 &&
              on_four(health::collective::scatter) == 0.75);
NOTHROW(health::limits_of(hopper), health::given(1), limits.peak(health::precision::fp8),
        limits.link_bandwidth.known(), health::nvlink_bandwidth(hopper, 1),
        health::pcie_bandwidth(8, 1), copy_time(limits, 1),
        matmul_time(limits, health::precision::fp8, 1, 1, 1),
        bus_factor(health::collective::gather, 1),
        collective_time(limits, health::collective::gather, 1, 1), name_of(health::outcome::hung));

// A report with every field set by name.
health::report made_up_report() {
  const health::probe passed{health::outcome::passed, "", 0};
  health::report node;
  health::software_info& software = node.software;
  software.nccl_header = software.nccl_library = 22809;
  software.nccl_cuda = software.cuda_runtime = software.cuda_driver = 13000;
  software.nccl_path = "/lib/libnccl.so.2";
  software.kernel_module = "580.1";
  software.simulated = false;
  software.nccl = software.cuda = software.nvml = passed;

  health::host_info& host = node.host;
  host.name = "node7";
  host.memory_total = host.memory_available = host.swap_total = host.swap_free = 1U << 30;
  host.shm_total = host.shm_free = 1U << 30;
  host.memlock = health::host_info::unlimited;
  host.memlock_exempt = host.container = host.processes_hidden = false;
  host.interfaces = {"eth0"};
  host.rdma_devices = {"mlx5_0"};
  host.variables["NCCL_TOPO_FILE"] = "/nowhere";
  host.missing_files = {"NCCL_TOPO_FILE"};
  host.files = passed;

  health::pci_info pci;
  pci.off_bus = true;
  pci.driver = "nvidia";
  pci.iommu = "identity";
  pci.path = pci.acs_bridges = {"0000:00:01.0"};
  pci.acs_readable = true;
  pci.numa_node = 0;
  pci.lanes = 16;
  pci.gigatransfers = 32;

  health::gpu_info gpu;
  gpu.bus_id = "0000:1c:00.0";
  gpu.name = "H100";
  gpu.uuid = "GPU-1";
  gpu.cuda_device = gpu.minor = 0;
  gpu.pci = pci;
  gpu.memory_total = gpu.memory_used = 1U << 20;
  gpu.memory_by_process.emplace()[4711] = 1U << 20;
  gpu.uncorrected_ecc = 0;
  gpu.remap_pending = gpu.remap_failed = false;
  gpu.nvlinks["switch"] = 18;
  gpu.attributes = hopper;
  gpu.limits = limits;
  gpu.copy_bandwidth = health::given(9e11);
  gpu.nvml = gpu.cuda = gpu.copy = passed;
  node.gpus = {gpu, gpu};

  health::link_info& link = node.links.emplace_back();
  link.from = 0;
  link.to = 1;
  link.kind = health::link_kind::nvlink;
  link.nvlinks = 18;
  link.peer_access = true;
  link.copy = passed;

  health::process_info& process = node.processes.emplace_back();
  process.pid = 4711;
  process.name = "python";
  process.state = 'D';
  process.uid = 1000;
  process.device_files = {"/dev/nvidia0"};
  process.stuck = true;
  process.wait_channel = "nv_wait";

  node.all_reduce.result = health::outcome::failed;
  node.all_reduce.detail = "no route";
  node.all_reduce.code = ncclSystemError;
  node.all_reduce_gpus = {0, 1};
  node.expected_gpus = 2;
  node.seconds = 1.5;
  return node;
}

}  // namespace

CASE_WITH_SITE(limits_of_a_gpu) {
  CHECK(health::attributes_of(gpu1, where...).major == 9);
  CHECK(health::attributes_of<nc::loaded_api>(gpu1).major == 9);
  CHECK(health::limits_of(gpu1, where...).memory_bandwidth.known());
  CHECK(health::limits_of<nc::loaded_api>(gpu1).memory_bandwidth.known());
  // The simulator never gives a measurement.
  CHECK(!health::measure_copy_bandwidth(gpu1).known());
  CHECK(!health::measure_copy_bandwidth<nc::loaded_api>(gpu1, 1024, where...).known());
}

CASE(health_reports) {
  health::report node = made_up_report();
  CHECK(node.status() == health::fitness::healthy && !node.needs_reboot() && node.all_reduce.bad());
  NOTHROW(node.status(), node.needs_reboot(), node.all_reduce.bad());
  node.findings = diagnose(node);
  const health::finding& worst = node.findings.at(0);
  CHECK(worst.level == health::severity::failure && worst.code == "gpu_lost" &&
        worst.gpus == ints{0});
  CHECK(!worst.summary.empty() && !worst.evidence.empty() && !worst.advice.empty() &&
        worst.needs_reboot);
  CHECK(node.status() == health::fitness::unfit && node.needs_reboot());
  CHECK(contains(to_json(node), "\"gpu_lost\"") && contains(to_text(node), "node7"));
  health::text_style style;
  style.width = 60;
  style.color = true;
  CHECK(contains(to_text(node, style), "\x1b[") && !contains(to_text(node, {60, false}), "\x1b["));
}

CASE(health_checks) {
  sim::reset(2);
  HAS_TYPE(health::report, health::check_node());
  health::check_options options;
  CHECK(options.depth == health::check_depth::transfers);
  options.timeout = 1min;
  options.expected_gpus = 2;
  options.root = "/nowhere";
  options.nvml_library = "/nowhere/libnvidia-ml.so.1";
  options.environment = std::vector<std::string>{"NCCL_DEBUG=WARN"};
  const health::report full = check_node(options);
  CHECK(full.status() == health::fitness::healthy && full.software.simulated);
  CHECK(full.all_reduce.result == health::outcome::passed && full.host.variables.size() == 1);
  options.depth = health::check_depth::queries;
  const health::report queried = check_node(options);
  CHECK(queried.gpus.size() == 2 && queried.all_reduce.result == health::outcome::skipped);
  options.depth = health::check_depth::files;
  CHECK(check_node(options).gpus.empty());
}
