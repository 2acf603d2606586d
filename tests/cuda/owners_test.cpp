#include <sys/wait.h>
#include <unistd.h>

#include <base/expect.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <ncclpp/cuda/device_buffer.hpp>
#include <ncclpp/cuda/event.hpp>
#include <ncclpp/cuda/peer_access.hpp>
#include <ncclpp/cuda/pinned_buffer.hpp>

namespace {

using four_gpus = expect::clean_machine<4>;

struct owners_on {
  nc::device gpu;
  nc::stream stream{gpu};
  nc::event event{gpu};
  nc::device_buffer<int> standard{gpu, {1, 2}};
  nc::device_buffer<int> pooled{gpu, {3, 4}, nc::memory_kind::pool};
  nc::device_buffer<int> from_nccl{gpu, 2, nc::memory_kind::nccl};
  nc::device_buffer<int> ordered{stream, 2};
  nc::pinned_buffer<int> pinned{gpu, 2};
};

/// Notes which GPU is current whenever something is released.
struct watching_api : nc::linked_api {
  static inline std::vector<int> released_on;

  template <class Result>
  static Result note(Result result) {
    released_on.push_back(nc::device::current().index());
    return result;
  }
  static cudaError_t cudaFree(void* data) { return note(::cudaFree(data)); }
  static cudaError_t cudaFreeHost(void* data) { return note(::cudaFreeHost(data)); }
  static ncclResult_t ncclMemFree(void* data) { return note(::ncclMemFree(data)); }
  static cudaError_t cudaStreamDestroy(cudaStream_t s) { return note(::cudaStreamDestroy(s)); }
  static cudaError_t cudaEventDestroy(cudaEvent_t e) { return note(::cudaEventDestroy(e)); }
};

}  // namespace

TEST_CASE_METHOD(four_gpus, "owners release on their own GPU, whichever is current") {
  const nc::device own{2};
  const nc::device_guard guard{nc::device{1}};
  (void)nc::device_buffer<int, watching_api>(own, 1);
  (void)nc::device_buffer<int, watching_api>(own, 1, nc::memory_kind::nccl);
  (void)nc::pinned_buffer<int, watching_api>(own, 1);
  (void)nc::basic_stream<watching_api>(own);
  (void)nc::basic_event<watching_api>(own);
  // Freeing NCCL's memory first waits for the GPU, by freeing a byte of its own.
  CHECK(watching_api::released_on == std::vector(6, 2));
  CHECK(nc::device::current() == nc::device{1});
}

TEST_CASE_METHOD(four_gpus, "assignment releases what an owner held, and moving nothing") {
  owners_on a{nc::device{1}};
  const std::size_t one_set = sim::live().total();
  owners_on b{nc::device{2}};
  a = take(b);
  CHECK(sim::live().total() == one_set);
  owners_on& same = a;
  a = std::move(same);
  CHECK(sim::live().total() == one_set);
  CHECK(a.standard.device() == nc::device{2});
  CHECK(a.pooled.to_host(a.stream) == std::vector{3, 4});
  CHECK_ERROR(nc::usage_error, "moved from", b.standard.subspan(0, 0));
}

TEST_CASE_METHOD(four_gpus, "owners release during unwinding, even on a GPU that has faulted") {
  const bool faulted = GENERATE(false, true);
  const auto work = [&] {
    const owners_on owners{nc::device{1}};
    if (faulted) sim::inject_device_fault(1);
    owners.stream.synchronize();
    throw nc::error{"the program's own", {}};
  };
  if (faulted) {
    CHECK_THROWS_AS(work(), nc::device_fault_error);
    // A lost context takes its resources with it.
    sim::reset(4);
  } else {
    CHECK_THROWS_WITH(work(), "the program's own");
  }
}

TEST_CASE_METHOD(four_gpus, "no failing call makes an owner leak, or leaves an error behind") {
  int failures = 0;
  for (int nth = 1;; ++nth) {
    sim::reset(4);
    REQUIRE(cudaSetDevice(1) == cudaSuccess);
    sim::fail_any_on_this_thread(nth);
    try {
      const owners_on owners{nc::device{2}};
    } catch (const nc::error&) {
      ++failures;
    }
    const std::string failed = sim::failed_function();
    sim::cancel_failures();
    if (failed.empty()) break;
    CAPTURE(nth, failed);
    CHECK(cudaGetLastError() == cudaSuccess);
    CHECK(sim::misuses() == 0);
    CHECK(support::eventually([] { return sim::live().total() == 0; }, std::chrono::seconds{1}));
  }
  CHECK(failures >= 10);
}

TEST_CASE_METHOD(four_gpus, "a failed allocation of any kind is an out_of_memory_error") {
  const nc::device gpu{1};
  const nc::stream stream{gpu};
  sim::set_device_memory(1, 1 << 20);
  for (const auto kind :
       {nc::memory_kind::standard, nc::memory_kind::pool, nc::memory_kind::nccl}) {
    CHECK_ERROR(nc::out_of_memory_error, "GPU 1", nc::device_buffer<int>(gpu, 1 << 20, kind));
  }
  CHECK_ERROR(nc::out_of_memory_error, "4194304 bytes", nc::device_buffer<int>(stream, 1 << 20));
  sim::fail("cudaHostAlloc", cudaErrorMemoryAllocation);
  CHECK_ERROR(nc::out_of_memory_error, "8 bytes", nc::pinned_buffer<int>(2));
}

TEST_CASE_METHOD(four_gpus, "owners in a forked child make no CUDA call") {
  std::optional<owners_on> owners{{nc::device{1}}};
  std::optional<nc::peer_access> access{{nc::device{1}, nc::device{2}, nc::on_exit::restore}};
  const std::uint64_t before = sim::calls_on_this_thread();
  const pid_t child = ::fork();
  REQUIRE(child >= 0);
  if (child == 0) {
    ::alarm(30);
    owners.reset();
    access.reset();
    ::_exit(sim::calls_on_this_thread() == before ? 0 : 1);
  }
  int status = -1;
  REQUIRE(::waitpid(child, &status, 0) == child);
  CHECK(status == 0);
}

TEST_CASE_METHOD(four_gpus, "owners make no context on a GPU that the program did not name") {
  {
    owners_on a{nc::device{1}};
    owners_on b{nc::device{2}};
    nc::copy(a.pooled, b.ordered, b.stream);
    a.event.record(a.stream.native());
    b.stream.wait_for(a.event);
    a.stream.wait_for(b.stream);
    CHECK(nc::device_span{b.ordered.data(), 2}.to_host(b.stream) == std::vector{3, 4});
    CHECK(b.standard.to_host(nc::stream_ref::null_stream()) == std::vector{1, 2});
    const nc::peer_access access{a.gpu, b.gpu, nc::on_exit::restore};
    (void)nc::grant_pool_access(a.gpu, b.gpu);
#if CUDART_VERSION >= 12080
    (void)nc::device_buffer<int>(a.stream.native(), 1);
#endif
    const nc::device_guard guard{b.gpu};
  }
  (void)nc::device{3}.bus_id();
  (void)nc::device{3}.attribute(cudaDevAttrWarpSize);
  CHECK_FALSE(sim::has_context(0));
  CHECK_FALSE(sim::has_context(3));
  CHECK(nc::device::current() == nc::device{0});
}
