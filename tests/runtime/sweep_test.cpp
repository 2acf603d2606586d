// Fails each CUDA and NCCL call of the main paths in turn.

#include <fmt/format.h>

#include <climits>
#include <map>
#include <set>

#include "machine.hpp"

namespace runtime_test {
namespace {

#define NCCLPP_X(name, ...) #name,
const std::vector<std::string> api_functions = {NCCLPP_CUDA_FUNCTIONS(NCCLPP_X)
                                                    NCCLPP_NCCL_FUNCTIONS(NCCLPP_X) "ncclAlltoAll",
                                                "ncclGather", "ncclScatter"};
#undef NCCLPP_X

/// Whose failure may go unreported. The results must be right all the same.
const std::set<std::string> may_pass_unseen = {
    // A destructor has nobody to tell.
    "cudaFree", "cudaFreeHost", "cudaFreeAsync", "cudaStreamDestroy", "cudaEventDestroy",
    "cudaGraphDestroy", "cudaGraphExecDestroy", "cudaDeviceSynchronize", "ncclMemFree",
    "cudaGetDevice", "cudaSetDevice",
    // Also asked only to learn of a sticky fault, and to wait for the GPU before a free.
    "cudaEventQuery", "cudaMalloc",
    // It only lifts a restriction that a capture may have imposed.
    "cudaThreadExchangeStreamCaptureMode"};

void require_values(const floats& found, float expected) {
  if (found != floats(found.size(), expected)) throw std::logic_error{"wrong data as a success"};
}

nc::options sweep_options(bool blocking) {
  nc::options options = patient();
  options.blocking = blocking;
  return options;
}

/// A team's life, on one thread.
void team_path(bool blocking) {
  nc::team team{{0, 1}, sweep_options(blocking)};
  nc::device_buffer<float> x[] = {{nc::device{0}, floats(2, 1.0F)},
                                  {nc::device{1}, floats(2, 2.0F)}};
  nc::device_buffer<float> y[] = {{nc::device{0}, 2, nc::memory_kind::pool},
                                  {nc::device{1}, 2, nc::memory_kind::nccl}};
  nc::group([&] {
    for (auto& comm : team) comm.all_reduce(x[comm.rank()], nc::sum);
  });
  nc::group([&] {
    for (int r = 0; r < 2; ++r) team[r].send_recv(x[r], 1 - r, y[r], 1 - r);
  });
  team.wait();
  require_values(y[1].to_host(team[1].stream()), 3);
  team.close();
}

/// A single rank's, with each kind of call and all that it can own.
void rank_path(bool blocking) {
  nc::communicator comm = lone_rank(1, sweep_options(blocking));
  const nc::stream stream{comm.device()};
  nc::device_buffer<float> x{comm.device(), floats(2, 4.0F)};
  nc::device_buffer<float> y{comm.device(), 2};
  nc::pinned_buffer<float> host(2);
  const nc::registration registered = comm.register_buffer(x);
  nc::communicator child = comm.split(0);
  child.broadcast(x, y, 0, stream);
  comm.reduce(y, x, nc::sum, 0, stream);
  comm.all_gather(x, y, stream);
  comm.reduce_scatter(y, x, nc::sum, stream);
  comm.all_to_all(x, y, stream);
  comm.gather(y, x, 0, stream);
  comm.scatter(x, y, 0, stream);
  const nc::graph step = nc::capture(stream, [&] { comm.all_reduce(y, x, nc::sum, stream); });
  step.launch(stream);
  comm.stream().wait_for(stream);
  nc::copy(x, host, comm.stream());
  comm.wait(comm.stream());
  require_values({host.data(), host.data() + 2}, 4);
  require_values({comm.all_reduce_value(5.0F, nc::sum)}, 5);
  child.close();
  comm.close();
}

using path = void (*)(bool blocking);

std::map<std::string, int> count_calls(path run, bool blocking) {
  const machine fresh;
  run(blocking);
  std::map<std::string, int> counts;
  for (const std::string& function : api_functions) {
    // The first cannot fail, and the simulator lacks what the headers do.
    if (function == "cudaGetLastError") continue;
    if (NCCL_VERSION_CODE < 22800 && function == "ncclAlltoAll") break;
    counts[function] = static_cast<int>(sim::calls(function));
  }
  return counts;
}

/// Returns whether the call was made: polling differs from run to run.
bool fail_one_call(path run, bool blocking, const std::string& function, int nth) {
  CAPTURE(blocking, function, nth);
  const machine fresh;
  const bool is_cuda = function.rfind("cuda", 0) == 0;
  sim::fail(function, is_cuda ? int{cudaErrorUnknown} : int{ncclInternalError}, nth);
  ending result;
  CHECK_NOTHROW(result = ending_of([&] { run(blocking); }));
  if (sim::failed_function().empty()) return false;
  CAPTURE(result.type, result.message, fresh.logged());
  if (result.type == "success") {
    CHECK((may_pass_unseen.count(function) != 0 || !fresh.logged().empty()));
  } else if (is_cuda) {
    CHECK((result.type == "cuda_error" || result.type == "peer_lost_error"));
  } else {
    CHECK((result.type == "nccl_error" || result.type == "transport_error" ||
           result.type == "peer_lost_error"));
  }
  check_within(result.took(), 2s);
  return true;
}

/// Fails up to `most` calls of each function, evenly spread from its first to its last.
void sweep(path run, bool blocking, int most) {
  if (blocking && !abort_has_two_phases())
    SKIP("before NCCL 2.22 a blocking call cannot be aborted safely");
  int failed = 0;
  for (const auto& [function, calls] : count_calls(run, blocking)) {
    // A pool's hundreds of events come from one loop, and go in another.
    const bool pooled = function == "cudaEventCreateWithFlags" || function == "cudaEventDestroy";
    const bool polled = function == "cudaEventQuery" || function == "ncclCommGetAsyncError";
    const int tries = std::min({calls, most, pooled || polled ? 24 : calls});
    for (int i = 0; i < tries; ++i) {
      const int nth = tries == 1 || polled ? i + 1 : 1 + i * (calls - 1) / (tries - 1);
      if (fail_one_call(run, blocking, function, nth)) ++failed;
    }
  }
  fmt::print("{} calls failed in turn\n", failed);
  CHECK(failed > 20);
}

}  // namespace

TEST_CASE("a failure of any function on a team's path is a typed error and leaks nothing") {
  sweep(team_path, abort_has_two_phases(), 3);
}

TEST_CASE("a failure of any function on a rank's path is a typed error and leaks nothing") {
  sweep(rank_path, abort_has_two_phases(), 3);
}

TEST_CASE("a failure of any call on a team's path is a typed error and leaks nothing", "[slow]") {
  sweep(team_path, GENERATE(true, false), INT_MAX);
}

TEST_CASE("a failure of any call on a rank's path is a typed error and leaks nothing", "[slow]") {
  sweep(rank_path, GENERATE(true, false), INT_MAX);
}

}  // namespace runtime_test
