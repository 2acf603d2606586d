// CUDA and NCCL unload after ncclpp's exit handler, so from then on the background frees nothing.

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <thread>
#include <type_traits>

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

/// Other processes on a real GPU can hold up an abort for over a second. Here that is simulated.
milliseconds slow_freeing() { return support::on_simulator() ? 1800ms : 300ms; }

/// Counts the calls that free.
struct counted_frees : nc::linked_api {
  // NOLINTBEGIN(readability-identifier-naming): these hide NCCL's and CUDA's functions.
  static ncclResult_t ncclGroupEnd() {
    if (!aborting) return linked_api::ncclGroupEnd();
    return counted([] {
      std::this_thread::sleep_for(slow_freeing());
      return linked_api::ncclGroupEnd();
    });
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
    return counted([event] { return linked_api::cudaEventDestroy(event); });
  }
  // NOLINTEND(readability-identifier-naming)

  template <class Free>
  static std::invoke_result_t<Free> counted(Free free) {
    ++begun;
    const auto result = free();
    ++ended;
    return result;
  }

  static inline std::atomic<bool> aborting{false};  ///< ncclGroupEnd is then an abort's freeing.
  static inline std::atomic<int> begun{0};
  static inline std::atomic<int> ended{0};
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
void time_out_behind_endless_work(nc::device_buffer<float>& out, const nc::stream& stream) {
  const nc::device_buffer<float> in{out.device(), floats(out.size(), 1)};
  const counted_communicator comm{nc::unique_id::generate(), 0, 1, out.device()};
  comm.send_recv(in, 0, out, 0, stream);
  comm.wait();
  const cudaHostFn_t hold = [](void*) { stay_stuck(); };
  REQUIRE(cudaLaunchHostFunc(stream.native(), hold, nullptr) == cudaSuccess);
  comm.send_recv(in, 0, out, 0, stream);
  counted_frees::aborting = true;
  CHECK_THROWS_AS(comm.wait(500ms), nc::timeout_error);
}

void leave_a_communicator_open() {
  static const auto* const comm =
      new counted_communicator{nc::unique_id::generate(), 0, 1, nc::device{0}};
  comm->barrier();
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
  if (nc::nccl_version() < 22200) SKIP("before NCCL 2.22, an abort frees inside its one call");
  support::check_with_each_argument("exits_as_its_endless_work_ends", {"before", "during"});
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
