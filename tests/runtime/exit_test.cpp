// CUDA and NCCL unload after ncclpp's exit handler, so from then on the background frees nothing.

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <thread>
#include <type_traits>
#include <vector>

#include "outcome.hpp"

namespace runtime_test {
namespace {

/// Ends whatever the program is stuck behind.
std::atomic<bool> unstuck{false};
std::atomic<bool> stuck_work_ended{false};

void stay_stuck() {
  support::eventually([] { return unstuck.load(); });
  stuck_work_ended = true;
}

/// A delay that exit() must wait out. A real GPU adds the time of the freeing itself.
milliseconds slow_freeing() { return support::on_simulator() ? 1800ms : 300ms; }

/// Counts the calls that free, and makes some of them slow.
struct counted_frees : nc::linked_api {
  // NOLINTBEGIN(readability-identifier-naming): these hide NCCL's and CUDA's functions.
  static ncclResult_t ncclGroupEnd() {
    if (!aborting) return linked_api::ncclGroupEnd();
    return counted(linked_api::ncclGroupEnd, abort_delay);
  }
  static ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* made,
                                    ncclConfig_t* config) {
    const ncclResult_t result = linked_api::ncclCommSplit(comm, color, key, made, config);
    child = *made;
    stay_stuck();
    return result;
  }
  static ncclResult_t ncclCommAbort(ncclComm_t comm) {
    const auto abort = [comm] { return linked_api::ncclCommAbort(comm); };
    ++aborts;
    return comm == child ? counted(abort) : abort();
  }
  static ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
    return counted([=] { return linked_api::ncclCommDeregister(comm, handle); }, 300ms);
  }
  static ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    const ncclResult_t result = linked_api::ncclCommFinalize(comm);
    stay_stuck();
    return result;
  }
  static ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    return counted([comm] { return linked_api::ncclCommDestroy(comm); });
  }
  static cudaError_t cudaEventDestroy(cudaEvent_t event) {
    return counted([event] { return linked_api::cudaEventDestroy(event); },
                   next_event_delay.exchange(0ms));
  }
  // NOLINTEND(readability-identifier-naming)

  template <class Free>
  static std::invoke_result_t<Free> counted(Free free, milliseconds delay = 0ms) {
    ++begun;
    std::this_thread::sleep_for(delay);
    const auto result = free();
    ++ended;
    return result;
  }

  static inline std::atomic<bool> aborting{false};  ///< ncclGroupEnd is then an abort's freeing.
  static inline std::atomic<milliseconds> abort_delay{slow_freeing()};
  static inline std::atomic<milliseconds> next_event_delay{0ms};
  static inline std::atomic<ncclComm_t> child{nullptr};
  static inline std::atomic<int> aborts{0};
  static inline std::atomic<int> begun{0};
  static inline std::atomic<int> ended{0};
};

/// Takes most of exit()'s wait for each buffer but the last, and more than the rest for that.
struct slow_buffer_frees : nc::linked_api {
  // NOLINTNEXTLINE(readability-identifier-naming): this hides CUDA's function.
  static cudaError_t cudaFree(void* memory) {
    return counted_frees::counted([memory] { return linked_api::cudaFree(memory); },
                                  ++begun < buffers ? 2500ms : slow_freeing());
  }

  static constexpr int buffers = 3;  ///< One more than the threads that run deferred frees.
  static inline std::atomic<int> begun{0};
};

using counted_communicator = nc::basic_communicator<counted_frees>;

/// An assertion for an exit handler, by which time Catch2 has finished.
void exit_unless(bool holds, const char* otherwise) {
  if (holds) return;
  (void)std::fputs(otherwise, stderr);
  std::_Exit(1);
}

/// Makes `handler` run between ncclpp's exit handler and those of NCCL and CUDA.
void run_after_exit_handler(void (*handler)()) {
  ncclComm_t first = nullptr;
  REQUIRE(cudaFree(nullptr) == cudaSuccess);
  REQUIRE(ncclCommInitAll(&first, 1, nullptr) == ncclSuccess);
  REQUIRE(ncclCommDestroy(first) == ncclSuccess);
  REQUIRE(std::atexit(handler) == 0);
}

void check_that_nothing_is_freed() {
  const int freed = counted_frees::ended;
  exit_unless(counted_frees::begun == freed, "exit() did not wait for a freeing to end\n");
  unstuck = true;
  std::this_thread::sleep_for(700ms);
  exit_unless(counted_frees::begun == freed, "a freeing began after the exit handler\n");
}

/// Leaves an abandoned communicator, whose call into `out` waits on `stream` until `unstuck`.
void time_out_behind_endless_work(nc::device_buffer<float>& out, const nc::stream& stream,
                                  const nc::options& options = {}) {
  const nc::device_buffer<float> in{out.device(), floats(out.size(), 1)};
  const counted_communicator comm{nc::unique_id::generate(), 0, 1, out.device(), options};
  comm.send_recv(in, 0, out, 0, stream);
  comm.wait();
  const cudaHostFn_t hold = [](void*) { stay_stuck(); };
  REQUIRE(cudaLaunchHostFunc(stream.native(), hold, nullptr) == cudaSuccess);
  comm.send_recv(in, 0, out, 0, stream);
  counted_frees::aborting = true;
  CHECK_THROWS_AS(comm.wait(500ms), nc::timeout_error);
}

const counted_communicator& leave_a_communicator_open() {
  static const auto* const comm =
      new counted_communicator{nc::unique_id::generate(), 0, 1, nc::device{0}};
  comm->barrier();
  return *comm;
}

void skip_before_two_phase_abort() {
  if (nc::nccl_version() < 22200) SKIP("before NCCL 2.22, an abort frees inside its one call");
}

bool is_allocated(const void* memory) {
  cudaPointerAttributes found{};
  return cudaPointerGetAttributes(&found, memory) == cudaSuccess &&
         found.type == cudaMemoryTypeDevice;
}

}  // namespace

NCCLPP_RANK_PROGRAM(exits_as_its_endless_work_ends) {
  static const void* output = nullptr;
  run_after_exit_handler([] {
    const bool allocated = is_allocated(output);
    check_that_nothing_is_freed();
    exit_unless(is_allocated(output) == allocated, "the buffer was freed\n");
  });
  const nc::device gpu{0};
  const nc::stream stream{gpu};
  {
    nc::device_buffer<float> out{gpu, 8};
    output = out.data();
    time_out_behind_endless_work(out, stream);
  }
  REQUIRE(counted_frees::begun == 0);
  REQUIRE(is_allocated(output));
  if (self.argument() == "during") return;
  unstuck = true;
  REQUIRE(support::eventually([] { return counted_frees::begun != 0; }));
}

TEST_CASE("an abandoned abort frees nothing while CUDA unloads", "[gpu]") {
  skip_before_two_phase_abort();
  support::check_with_each_argument("exits_as_its_endless_work_ends", {"before", "during"});
}

NCCLPP_RANK_PROGRAM(exits_after_a_slow_abort) {
  run_after_exit_handler(check_that_nothing_is_freed);
  const nc::device gpu{0};
  const nc::stream stream{gpu};
  nc::device_buffer<float> out{gpu, 8};
  time_out_behind_endless_work(out, stream);
  counted_frees::abort_delay = 2500ms;
  counted_frees::next_event_delay = slow_freeing();
  unstuck = true;
  REQUIRE(support::eventually([] { return counted_frees::next_event_delay.load() == 0ms; }));
  std::exit(0);
}

TEST_CASE("exit() waits for the rest of a freeing, however long the abort took") {
  skip_before_two_phase_abort();
  support::require_ranks("exits_after_a_slow_abort", 1);
}

NCCLPP_RANK_PROGRAM(exits_after_a_slow_deferred_free) {
  run_after_exit_handler(check_that_nothing_is_freed);
  const nc::device gpu{0};
  const nc::stream stream{gpu};
  nc::device_buffer<float> out{gpu, 8};
  {
    std::vector<nc::device_buffer<float, slow_buffer_frees>> others;
    while (others.size() < slow_buffer_frees::buffers) others.emplace_back(gpu, 8);
    time_out_behind_endless_work(out, stream);
  }
  REQUIRE(slow_buffer_frees::begun == 0);
  counted_frees::abort_delay = 0ms;
  unstuck = true;
  REQUIRE(
      support::eventually([] { return slow_buffer_frees::begun == slow_buffer_frees::buffers; }));
  std::exit(0);
}

TEST_CASE("exit() waits for each deferred free, however long the earlier ones took") {
  skip_before_two_phase_abort();
  support::require_ranks("exits_after_a_slow_deferred_free", 1);
}

NCCLPP_RANK_PROGRAM(exits_from_its_failure_handler) {
  run_after_exit_handler([] {
    unstuck = true;
    exit_unless(support::eventually([] { return counted_frees::aborts != 0; }), "no abort began\n");
    std::this_thread::sleep_for(1500ms);  // It may wait for a second before it frees.
    exit_unless(counted_frees::begun == 0, "a freeing began after the exit handler\n");
    std::_Exit(0);
  });
  nc::options options;
  options.on_failure = [](const nc::error&) { std::exit(1); };
  const nc::device gpu{0};
  const nc::stream stream{gpu};
  nc::device_buffer<float> out{gpu, 8};
  time_out_behind_endless_work(out, stream, options);
  std::this_thread::sleep_for(30s);
  FAIL("the handler did not end the process");
}

TEST_CASE("after a failure handler has called exit(), its abort frees nothing") {
  skip_before_two_phase_abort();
  support::require_ranks("exits_from_its_failure_handler", 1);
}

NCCLPP_RANK_PROGRAM(exits_as_its_split_returns) {
  run_after_exit_handler(check_that_nothing_is_freed);
  counted_communicator comm{nc::unique_id::generate(), 0, 1, nc::device{0}};
  comm.set_connect_timeout(500ms);
  CHECK_THROWS_AS(comm.split(0, 0), nc::timeout_error);
  REQUIRE(support::eventually([] { return counted_frees::child != nullptr; }));
}

TEST_CASE("a child that nobody waits for is not freed while CUDA unloads") {
  skip_before_two_phase_abort();
  support::require_ranks("exits_as_its_split_returns", 1);
}

NCCLPP_RANK_PROGRAM(exits_with_much_to_deregister) {
  static constexpr int count = 40;
  run_after_exit_handler([] {
    check_that_nothing_is_freed();
    exit_unless(counted_frees::begun > 0 && counted_frees::begun < count,
                "the teardown was not abandoned while it deregistered\n");
  });
  const counted_communicator& comm = leave_a_communicator_open();
  static auto* const data = new nc::device_buffer<float>{comm.device(), 8};
  static auto* const registered = new std::vector<nc::registration>(count);
  for (nc::registration& each : *registered) each = comm.register_buffer(*data);
}

TEST_CASE("an abandoned teardown deregisters nothing while CUDA unloads") {
  support::require_ranks("exits_with_much_to_deregister", 1);
}

NCCLPP_RANK_PROGRAM(frees_a_buffer_after_the_exit_handler) {
  static std::optional<nc::device_buffer<float>> out;
  run_after_exit_handler([] {
    std::this_thread::sleep_for(200ms);
    out.reset();
    exit_unless(!stuck_work_ended, "the destructor waited for the endless work\n");
    unstuck = true;
  });
  const nc::device gpu{0};
  const nc::stream stream{gpu};
  out.emplace(gpu, 8);
  time_out_behind_endless_work(*out, stream);
}

TEST_CASE("a buffer that outlives the exit handler does not wait for an abandoned call", "[gpu]") {
  support::require_ranks("frees_a_buffer_after_the_exit_handler", 1);
}

NCCLPP_RANK_PROGRAM(makes_a_communicator_in_an_exit_handler) {
  run_after_exit_handler(
      [] { exit_unless(counted_frees::ended != 0, "the later communicator was not freed\n"); });
  REQUIRE(std::atexit([] { leave_a_communicator_open(); }) == 0);
  unstuck = true;
  nc::communicator{nc::unique_id::generate(), 0, 1, nc::device{0}}.close();
}

TEST_CASE("a communicator that a later exit handler makes is closed too", "[gpu]") {
  support::require_ranks("makes_a_communicator_in_an_exit_handler", 1);
}

NCCLPP_RANK_PROGRAM(exits_as_its_finalize_returns) {
  run_after_exit_handler(check_that_nothing_is_freed);
  leave_a_communicator_open();
}

TEST_CASE("an abandoned teardown frees nothing while CUDA unloads", "[gpu]") {
  support::require_ranks("exits_as_its_finalize_returns", 1);
}

}  // namespace runtime_test
