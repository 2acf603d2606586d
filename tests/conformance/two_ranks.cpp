// Two processes, each its own host to NCCL, so that they can share one GPU.
#include <catch2/generators/catch_generators.hpp>
#include <csignal>

#include "raw.hpp"

namespace raw {
namespace {

ncclComm_t join(support::rank_context& self) {
  ncclComm_t comm = nullptr;
  ok(cudaSetDevice(self.device()));
  ok(ncclCommInitRank(&comm, 2, self.from_root(new_id), self.rank()));
  return comm;
}

support::launch_options on_two_hosts() {
  support::launch_options options;
  options.time_limit = 30s;
  options.rank_env[0]["NCCL_HOSTID"] = "first";
  options.rank_env[1]["NCCL_HOSTID"] = "second";
  return options;
}

/// Rank 1 comes late. Rank 0 must be held on the host until then.
template <class Call>
void check_connects(support::rank_context& self, const Call& call) {
  std::future<ncclResult_t> early;
  if (self.rank() == 0) {
    early = in_background(call, self.device());
    CHECK(still_blocked(early, 300ms));
  }
  self.barrier();
  ok(self.rank() == 0 ? early.get() : call());
}

void check_results(ncclComm_t comm, int rank, cudaStream_t s) {
  const auto own = static_cast<float>(rank + 1);
  const buffer<> x{floats{own, 10 * own}};
  const buffer<> y{floats(2)};
  const buffer<> wide{floats(4)};
  ok(ncclAllReduce(x, y, 2, ncclFloat, ncclAvg, comm, s));
  CHECK(y.read(s) == floats{1.5F, 15});
  ok(ncclAllGather(x, wide, 2, ncclFloat, comm, s));
  CHECK(wide.read(s) == floats{1, 10, 2, 20});
  ok(ncclReduceScatter(wide, y, 2, ncclFloat, ncclProd, comm, s));
  CHECK(y.read(s) == floats{own * own, 100 * own * own});
  ok(ncclBroadcast(rank == 1 ? x.data : nullptr, y, 2, ncclFloat, 1, comm, s));
  CHECK(y.read(s) == floats{2, 20});
  ok(ncclReduce(x, y, 2, ncclFloat, ncclMin, 0, comm, s));
  CHECK(y.read(s) == floats{own, 10 * own});
#if NCCL_VERSION_CODE >= 22803
  ok(ncclAlltoAll(x, y, 1, ncclFloat, comm, s));
  CHECK(y.read(s) == (rank == 0 ? floats{1, 2} : floats{10, 20}));
#endif

  // An integer average divides the wrapped sum, towards zero.
  using bytes = std::vector<std::int8_t>;
  const buffer<std::int8_t> small{rank == 0 ? bytes{100, -3, 3} : bytes{100, -4, 4}};
  ok(ncclAllReduce(small, small, 3, ncclInt8, ncclAvg, comm, s));
  CHECK(small.read(s) == bytes{-28, -3, 3});
}

void check_unnoticed_mismatch(ncclComm_t comm, int rank, cudaStream_t s) {
  const buffer<> x{floats(1024, static_cast<float>(rank + 1))};
  const buffer<> y{floats(1024)};
  ok(ncclAllReduce(x, y, 1024, rank == 0 ? ncclFloat : ncclInt32, ncclSum, comm, s));
  const bool wrong = y.read(s) != floats(1024, 3);
  CHECK(async_error(comm) == ncclSuccess);
  // Which rank is left with wrong data depends on the algorithm.
  const buffer<> votes{floats{wrong ? 1.0F : 0.0F}};
  ok(sum_in_place(votes, comm, s));
  CHECK(votes.read(s)[0] > 0);
}

void check_split(ncclComm_t comm, int rank) {
  ncclComm_t reversed = nullptr;
  ok(ncclCommSplit(comm, 0, -rank, &reversed, nullptr));
  int new_rank = -1;
  ok(ncclCommUserRank(reversed, &new_rank));
  CHECK(new_rank == 1 - rank);
  ok(ncclCommFinalize(reversed));
  CHECK(ncclCommFinalize(reversed) == ncclInvalidArgument);
  ok(ncclCommDestroy(reversed));
}

}  // namespace

NCCLPP_RANK_PROGRAM(healthy_then_stuck) {
  ncclComm_t comm = join(self);
  const stream s;
  const buffer<> x{floats(1024, 1)};
  if (nccl_version() >= 22200) check_connects(self, [&] { return sum_in_place(x, comm, s); });
  ok(cudaStreamSynchronize(s));
  check_connects(self, [&] {
    return self.rank() == 0 ? ncclSend(x, 4, ncclFloat, 1, comm, s)
                            : ncclRecv(x, 4, ncclFloat, 0, comm, s);
  });
  check_results(comm, self.rank(), s);
  check_unnoticed_mismatch(comm, self.rank(), s);
  check_split(comm, self.rank());
  if (self.rank() == 1 || nccl_version() < 22200) {
    self.barrier();
    return ok(ncclCommAbort(comm));
  }

  // Rank 1 skips a collective. An abort inside a group frees the kernel and the call behind it.
  void* spare = nullptr;
  ok(cudaMalloc(&spare, 1024));
  const buffer<> y{floats(1024)};
  ok(ncclAllReduce(x, y, 1024, ncclFloat, ncclSum, comm, s));
  CHECK(stays_busy(s, 200ms));
  CHECK(async_error(comm) == ncclSuccess);
  auto freeing = in_background([spare] { return cudaFree(spare); }, self.device());
  CHECK(still_blocked(freeing));
  ok(ncclGroupStart());
  ok(ncclCommAbort(comm));
  CHECK(freeing.get() == cudaSuccess);
  CHECK(cudaStreamSynchronize(s) == cudaSuccess);
  CHECK(y.read(s) != floats(1024, 4));
  int size = 0;
  ok(ncclCommCount(comm, &size));  // the handle lives until the group ends
  ok(ncclGroupEnd());
  self.barrier();
}

TEST_CASE("NCCL: two ranks connect lazily, compute, split, and abort in two phases", "[gpu]") {
  support::require_ranks("healthy_then_stuck", 2, on_two_hosts());
}

NCCLPP_RANK_PROGRAM(killed) {
  ncclComm_t comm = join(self);
  const stream s;
  const buffer<> x{floats(1024, 1)};
  ok(sum_in_place(x, comm, s));
  ok(cudaStreamSynchronize(s));
  self.barrier();
  if (self.rank() == 1) {
    self.get("waiting");
    std::raise(SIGKILL);
  }
  ok(sum_in_place(x, comm, s));
  self.put("waiting");
  CHECK(support::eventually([&] { return async_error(comm) != ncclSuccess; }, 10s));
  CHECK(async_error(comm) == ncclRemoteError);
  CHECK(stays_busy(s));
  CHECK(sum_in_place(x, comm, s) == ncclRemoteError);
  ok(ncclCommAbort(comm));
  CHECK(cudaStreamSynchronize(s) == cudaSuccess);

  // A kernel that touches pageable memory loses the context.
  ok(ncclCommInitRank(&comm, 1, new_id(), 0));
  floats pageable(1024);
  ok(ncclGroupStart());
  ok(ncclSend(pageable.data(), 1024, ncclFloat, 0, comm, s));
  ok(ncclRecv(x, 1024, ncclFloat, 0, comm, s));
  ok(ncclGroupEnd());
  CHECK(cudaStreamSynchronize(s) == cudaErrorIllegalAddress);
  cudaGetLastError();
  void* memory = nullptr;
  CHECK(cudaMalloc(&memory, 16) == cudaErrorIllegalAddress);
  int device = -1;
  CHECK(cudaGetDevice(&device) == cudaSuccess);
  CHECK(cudaSetDevice(device) == cudaSuccess);
}

TEST_CASE("NCCL: a killed peer is a remote error, and pageable memory a sticky one", "[gpu]") {
  const auto result = support::run_ranks("killed", 2, on_two_hosts());
  INFO(result.report());
  CHECK(result[0].ok());
  CHECK(result[1].signal == SIGKILL);
}

NCCLPP_RANK_PROGRAM(one_gpu) {
  const int version = nccl_version();
  if (version > 22907 && version < 23007) {
    SKIP("in NCCL 2.30.3 and 2.30.4 only a host's first rank notices that a GPU is shared");
  }
  ncclComm_t comm = nullptr;
  ok(cudaSetDevice(0));
  CHECK(ncclCommInitRank(&comm, 2, self.from_root(new_id), self.rank()) == ncclInvalidUsage);
  if (version <= 23007) CHECK(comm == nullptr);
  if (version >= 23102) CHECK(comm != nullptr);
  const char* warning =
      version <= 22907 ? "Duplicate GPU" : "Multiple Ranks are using the same GPU";
  CHECK(std::string{ncclGetLastError(nullptr)}.find(warning) != std::string::npos);
  self.barrier();
}

TEST_CASE("NCCL: two ranks of one host cannot share a GPU", "[gpu]") {
  auto options = on_two_hosts();
  options.rank_env[1]["NCCL_HOSTID"] = "first";
  support::require_ranks("one_gpu", 2, options);
}

TEST_CASE("NCCL: a shared GPU, on each side of every change of behaviour") {
  support::launch_options options;
  options.env["NCCL_HOSTID"] = "first";
  options.env["NCCLPP_SIM_NCCL_VERSION"] = GENERATE("22907", "23007", "23102");
  CAPTURE(*options.env["NCCLPP_SIM_NCCL_VERSION"]);
  support::require_ranks("one_gpu", 2, options);
}

}  // namespace raw
