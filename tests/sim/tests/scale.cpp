#include <sys/resource.h>

#include "rig.hpp"

namespace raw {
namespace {

long peak_mib() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss / 1024;
}

}  // namespace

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
  for (int i = 0; i < 10'000'000; ++i) {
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
