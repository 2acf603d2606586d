// Owners at the ends of a process's life.

#include <sys/wait.h>
#include <unistd.h>

#include <base/expect.hpp>
#include <ncclpp/cuda/device_buffer.hpp>
#include <ncclpp/cuda/event.hpp>
#include <ncclpp/cuda/pinned_buffer.hpp>
#include <support/support.hpp>

#include "gpu.hpp"

namespace {

struct one_of_each {
  nc::stream stream{gpu};
  nc::event event{gpu};
  nc::device_buffer<int> standard{gpu, {1, 2}};
  nc::device_buffer<int> pooled{gpu, 2, nc::memory_kind::pool};
  nc::device_buffer<int> from_nccl{gpu, 2, nc::memory_kind::nccl};
  nc::device_buffer<int> ordered{stream, 2};
  nc::pinned_buffer<int> pinned{gpu, 2};
};

// Made before CUDA starts, and so destroyed after it has shut down.
std::optional<one_of_each> outliving_cuda;

}  // namespace

NCCLPP_RANK_PROGRAM(static_owners) {
  outliving_cuda.emplace();
  CHECK(outliving_cuda->standard.to_host(outliving_cuda->stream) == std::vector{1, 2});
}

TEST_CASE("static owners end quietly after CUDA has shut down", "[gpu]") {
  CHECK_FALSE(support::require_ranks("static_owners", 1)[0].printed("ncclpp:"));
}

TEST_CASE("owners in a forked child leave the parent's resources alone", "[gpu]") {
  std::optional<one_of_each> owners{std::in_place};
  const pid_t child = ::fork();
  REQUIRE(child >= 0);
  if (child == 0) {
    ::alarm(30);
    owners.reset();
    ::_exit(7);
  }
  int status = 0;
  REQUIRE(::waitpid(child, &status, 0) == child);
  CHECK(WIFEXITED(status));
  CHECK(WEXITSTATUS(status) == 7);
  CHECK(owners->standard.to_host(owners->stream) == std::vector{1, 2});
}
