#include <sys/resource.h>

#include "rig.hpp"

namespace raw {
namespace {

// ThreadSanitizer commits memory of its own for every mapping, and every byte that is read.
#if defined(__SANITIZE_THREAD__)
constexpr bool shadows_memory = true;
#elif defined(__has_feature)
constexpr bool shadows_memory = __has_feature(thread_sanitizer);
#else
constexpr bool shadows_memory = false;
#endif

long peak_mib() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss / 1024;
}

char* device_bytes(std::size_t size) {
  void* memory = nullptr;
  ok(cudaMalloc(&memory, size));
  return static_cast<char*>(memory);
}

char byte_at(const char* address) {
  char value = 0;
  ok(cudaMemcpy(&value, address, 1, cudaMemcpyDeviceToHost));
  return value;
}

constexpr std::size_t mib = std::size_t{1} << 20U;

}  // namespace

TEST_CASE("sim: memory that is only allocated and asked about is not committed") {
  sim::reset(1);
  const long before = peak_mib();
  std::vector<char*> all;
  for (int i = 0; i < 2000; ++i) {
    cudaPointerAttributes attributes{};
    ok(cudaPointerGetAttributes(&attributes, all.emplace_back(device_bytes(16 * mib))));
  }
  if (!shadows_memory) CHECK(peak_mib() - before < 64);  // The junk alone would be 125.
  CHECK(byte_at(all[7]) == '\xDB');
  ok(cudaMemset(all[8] + 1, 5, 1));
  CHECK(byte_at(all[8]) == '\xDB');
  CHECK(byte_at(all[8] + 1) == 5);
  CHECK(sim::live().allocations == all.size());
}

TEST_CASE("sim: scattered writes commit pages, and a copy keeps them scattered") {
  sim::reset(1);
  constexpr std::size_t size = 128 * mib;
  const long before = peak_mib();
  char* const from = device_bytes(size);
  char* const to = device_bytes(size);
  for (std::size_t at = mib; at < size; at += mib) ok(cudaMemset(from + at, 1, 1));
  CHECK(byte_at(from + mib) == 1);
  CHECK(peak_mib() - before < 32);
  ok(cudaMemset(to + mib / 2, 2, 1));
  ok(cudaMemcpy(to, from, size, cudaMemcpyDeviceToDevice));
  CHECK(byte_at(to + size - mib) == 1);
  CHECK(byte_at(to + mib / 2) == 0);
  if (!shadows_memory) CHECK(peak_mib() - before < 32);
}

NCCLPP_RANK_PROGRAM(sparse_sum) {
  constexpr std::size_t size = 64 * mib;
  ncclComm_t comm = nullptr;
  ok(cudaSetDevice(self.device()));
  ok(ncclCommInitRank(&comm, self.size(), self.from_root(new_id), self.rank()));
  const long before = peak_mib();
  char* const x = device_bytes(size);
  ok(cudaMemset(x + size - 3, self.rank() + 1, 1));
  ok(ncclAllReduce(x, x, size, ncclInt8, ncclSum, comm, nullptr));
  CHECK(byte_at(x + size - 3) == 3);
  if (!shadows_memory) CHECK(peak_mib() - before < 32);
}

TEST_CASE("sim: untouched memory stays uncommitted between processes") {
  support::require_ranks("sparse_sum", 2);
}

TEST_CASE("sim: eight threads run a thousand collectives") {
  rig team{8};
  std::vector<std::future<floats>> results;
  for (auto& r : team.ranks) {
    const auto body = [&r] {
      for (int i = 0; i < 1000; ++i) {
        ok(ncclAllReduce(r.x, r.x, 4, ncclFloat, ncclMax, r.comm, r.s));
        if (i % 2 == 0) ok(cudaStreamSynchronize(r.s));
      }
      return r.x.read(r.s);
    };
    results.push_back(in_background(body, r.rank));
  }
  for (auto& result : results) CHECK(result.get()[3] == 8);
}

TEST_CASE("sim: memory stays flat over many calls and communicators", "[slow]") {
  rig team{1};
  const buffer<> y{floats(4)};
  const event progress;
  const long before = peak_mib();
  for (int i = 0; i < 2'000'000; ++i) {  // 8 bytes for each would be 15 MiB.
    ok(ncclAllReduce(team[0].x, y, 4, ncclFloat, ncclSum, team[0].comm, team[0].s));
    ok(cudaEventRecord(progress, team[0].s));
  }
  for (int i = 0; i < 1000; ++i) {
    ncclComm_t comm = nullptr;
    ok(ncclCommInitRank(&comm, 1, new_id(), 0));
    ok(ncclCommDestroy(comm));
  }
  CHECK(y.read(team[0].s) == floats(4, 1));
  CHECK(peak_mib() - before < 4);
}

TEST_CASE("sim: a count above 2^31 commits only what is written", "[slow]") {
  constexpr std::size_t count = (std::size_t{1} << 31U) + 5;
  rig team{2};
  std::vector<char*> data;
  team.all([&](auto& r) {
    void* memory = nullptr;
    ok(cudaSetDevice(r.rank));
    ok(cudaMalloc(&memory, count));
    char* const x = data.emplace_back(static_cast<char*>(memory));
    ok(cudaMemsetAsync(x, 0, count, r.s));
    ok(cudaMemsetAsync(x + count - 1, r.rank + 1, 1, r.s));
    return ncclAllReduce(x, x, count, ncclInt8, ncclSum, r.comm, r.s);
  });
  char last = 0;
  ok(cudaMemcpyAsync(&last, data[1] + count - 1, 1, cudaMemcpyDefault, team[1].s));
  ok(cudaStreamSynchronize(team[1].s));
  CHECK(last == 3);
  CHECK(peak_mib() < 256);
}

}  // namespace raw
