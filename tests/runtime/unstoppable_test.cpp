// A call that an abort cannot stop. Every wait, copy and destructor still ends by the deadline.

#include <fmt/format.h>

#include <atomic>
#include <optional>

#include "outcome.hpp"

namespace runtime_test {
namespace {

constexpr milliseconds deadline = 500ms;

template <class Body>
void check_ends(const char* what, const std::string& error, milliseconds limit, Body body) {
  const ending result = ending_of(body);
  fmt::print("{}: {} after {} ms\n", what, result.type, result.took().count());
  CAPTURE(what, result.message);
  CHECK(result.type == error);
  if (!support::under_sanitizer()) CHECK(result.took() <= limit);
}

/// Buffers of every kind, made before anything is stuck.
struct bystanders {
  explicit bystanders(nc::device gpu) : other{gpu}, recorded{gpu}, pinned{std::in_place, gpu, 8} {
    for (const auto kind :
         {nc::memory_kind::standard, nc::memory_kind::pool, nc::memory_kind::nccl}) {
      buffers.emplace_back(gpu, 8, kind);
    }
  }

  /// `stream` holds the stuck call, which writes `output`. The wait named `first` meets the
  /// deadline.
  void check_waits(const std::string& first, nc::stream_ref stream,
                   const nc::device_buffer<float>& output) {
    recorded.record(stream);
    floats pageable(output.size());
    const auto each = [&](const std::string& name) {
      if (name == "stream") stream.synchronize();
      if (name == "event") recorded.synchronize();
      if (name == "to_host") (void)output.to_host(other);
      if (name == "copy") nc::copy(output, pageable, stream);
      if (name == "free") buffers.clear();
    };
    // A destructor first gives the abort time to work.
    const milliseconds limit = deadline + allowed_lateness + (first == "free" ? 1s : 0s);
    check_ends(first.c_str(), first == "free" ? "success" : "timeout_error", limit,
               [&] { each(first); });
    for (const char* name : {"stream", "event", "to_host", "copy"}) {
      check_ends(name, "timeout_error", allowed_lateness, [&] { each(name); });
    }
    check_ends("frees", "success", 1500ms, [&] {
      buffers.clear();
      pinned.reset();
    });
  }

  nc::stream other;
  nc::event recorded;
  std::vector<nc::device_buffer<float>> buffers;
  std::optional<nc::pinned_buffer<float>> pinned;
};

}  // namespace

NCCLPP_RANK_PROGRAM(is_stuck_behind_endless_work) {
  const nc::device gpu{0};
  nc::communicator comm{nc::unique_id::generate(), 0, 1, gpu};
  const nc::stream stream{gpu};
  std::optional<nc::device_buffer<float>> in{std::in_place, gpu, floats(8, 1)};
  std::optional<nc::device_buffer<float>> out{std::in_place, gpu, 8};
  bystanders others{gpu};
  comm.send_recv(*in, 0, *out, 0, stream);
  comm.wait();
  comm.set_timeout(deadline);

  static std::atomic<bool> released{false};
  const cudaHostFn_t hold = [](void*) { support::eventually([] { return released.load(); }); };
  REQUIRE(cudaLaunchHostFunc(stream.native(), hold, nullptr) == cudaSuccess);
  const bool raw_group = self.argument() == "to_host";
  if (raw_group) REQUIRE(ncclGroupStart() == ncclSuccess);
  comm.send_recv(*in, 0, *out, 0, stream);
  if (raw_group) ncclGroupEnd();
  others.check_waits(self.argument(), stream, *out);
  if (self.argument() == "stream") {
    check_ends("the call's buffers", "success", allowed_lateness, [&] { in.reset(), out.reset(); });
    static std::atomic<bool> explained{false};
    nc::set_log_handler([](std::string_view line) {
      if (line.find("which the abort could not stop") != line.npos) explained = true;
    });
    check_ends("the communicator", "success", allowed_teardown, [&] { comm = {}; });
    // With an NCCL before 2.22 the abort has one phase, and it is NCCL that does not return.
    if (nc::nccl_version() >= 22200) CHECK(support::eventually([] { return explained.load(); }));
    // Nothing is tainted any more.
    check_ends("afterwards", "timeout_error", 2 * deadline + allowed_lateness,
               [&] { stream.synchronize(); });
  }
  released = true;
}

NCCLPP_RANK_PROGRAM(unwinds_behind_endless_work) {
  const nc::device gpu{0};
  const nc::stream stream{gpu};
  static std::atomic<bool> released{false};
  const auto body = [&] {
    // These are destroyed after the communicator's abort.
    nc::device_buffer<float> in{gpu, floats(8, 1)};
    nc::device_buffer<float> out{gpu, 8};
    nc::communicator comm{nc::unique_id::generate(), 0, 1, gpu};
    comm.send_recv(in, 0, out, 0, stream);
    comm.wait();
    const cudaHostFn_t hold = [](void*) { support::eventually([] { return released.load(); }); };
    REQUIRE(cudaLaunchHostFunc(stream.native(), hold, nullptr) == cudaSuccess);
    comm.send_recv(in, 0, out, 0, stream);
    comm.wait(deadline);
  };
  check_ends("unwinding", "timeout_error", 20s, body);
  released = true;
}

TEST_CASE("waits, copies and frees end although an abort stops nothing", "[gpu]") {
  support::ranks unwinding{"unwinds_behind_endless_work", 1};
  support::check_with_each_argument("is_stuck_behind_endless_work",
                                    {"stream", "event", "to_host", "copy", "free"});
  const support::outcomes ended = unwinding.wait();
  INFO(ended.report());
  CHECK(ended.ok());
}

NCCLPP_RANK_PROGRAM(is_stuck_in_a_copy_engine_collective) {
  constexpr std::size_t share = std::size_t{1} << 20U;
  nc::options options;
  options.cta_policy = 2;  // NCCL_CTA_POLICY_ZERO
  std::optional<nc::team> team{std::in_place, nc::device_list{0, 0}, options};
  std::vector<nc::device_buffer<float>> data;
  std::vector<nc::registration> windows(2);
  for (const auto& comm : *team) data.emplace_back(comm.device(), 2 * share, nc::memory_kind::nccl);
  std::optional<bystanders> others{std::in_place, nc::device{0}};
  const auto gather = [&](nc::communicator& comm) {
    auto& own = data[static_cast<std::size_t>(comm.rank())];
    comm.all_gather(own.part(comm.rank(), 2), own);
  };
  team->run([&](nc::communicator& comm) {
    const auto rank = static_cast<std::size_t>(comm.rank());
    windows[rank] = comm.register_window(data[rank]);
    gather(comm);
    comm.wait();
  });
  team->set_timeout(deadline);

  const nc::stream_ref stream = (*team)[0].stream();
  gather((*team)[0]);
  others->check_waits("stream", stream, data[0]);
  fmt::print("after the abort the stream is {}\n",
             cudaStreamQuery(stream.native()) == cudaErrorNotReady ? "still busy" : "idle");
  check_ends("the rest", "success", allowed_teardown, [&] {
    windows.clear();
    data.clear();
    team.reset();
  });
  check_ends("a stream and an event", "success", allowed_lateness, [&] { others.reset(); });
}

TEST_CASE("waits, copies and frees end behind a copy-engine collective", "[gpu]") {
  int version = 0;
  REQUIRE(ncclGetVersion(&version) == ncclSuccess);
  if (support::on_simulator()) SKIP("the simulator has no copy-engine collectives");
  if (version < 23003) SKIP("ranks can share a GPU from NCCL 2.30.3; this is " << version);
  support::launch_options options;
  options.time_limit = 30s;
  options.env = {{"NCCL_MULTI_RANK_GPU_ENABLE", "1"},
                 {"NCCL_NVLS_ENABLE", "0"},
                 {"CUDA_DEVICE_MAX_CONNECTIONS", "32"}};
  const auto ended = support::require_ranks("is_stuck_in_a_copy_engine_collective", 1, options);
  fmt::print("{}", ended[0].output);
}

}  // namespace runtime_test
