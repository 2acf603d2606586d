// Two ranks on one GPU. They are processes, each its own host to NCCL, unless they must map each
// other's memory.
#include <catch2/generators/catch_generators.hpp>
#include <csignal>
#include <cstdint>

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

NCCLPP_RANK_PROGRAM(suspends) {
  if (nccl_version() < 22907) SKIP("ncclCommSuspend needs NCCL 2.29.7");
  ncclComm_t comm = join(self);
  const auto stat = [&](int which) {
    std::uint64_t value = 0;
    ok(call_by_name("ncclCommMemStats", comm, which, &value));
    return value;
  };
  enum : int { suspendable, is_suspended, persistent, total };
  const stream s;
  const buffer<> x{floats{1}};
  ok(sum_in_place(x, comm, s));
  CHECK(x.read(s) == floats{2});
  const std::uint64_t before = stat(suspendable);
  CHECK(stat(total) == before + stat(persistent));
  ok(call_by_name("ncclCommSuspend", comm, 0));
  CHECK(stat(is_suspended) == 0);

  check_connects(self, [&] { return call_by_name("ncclCommSuspend", comm, 1); });
  CHECK(stat(is_suspended) == 1);
  CHECK(stat(suspendable) == before);
  check_connects(self, [&] { return call_by_name("ncclCommResume", comm); });
  CHECK(stat(is_suspended) == 0);
  ok(sum_in_place(x, comm, s));
  CHECK(x.read(s) == floats{4});

  // An abort ends the wait for a rank that does not come.
  if (self.rank() == 0) {
    auto alone =
        in_background([&] { return call_by_name("ncclCommSuspend", comm, 1); }, self.device());
    CHECK(still_blocked(alone, 300ms));
    ok(ncclGroupStart());
    ok(ncclCommAbort(comm));
    (void)alone.get();
    ok(ncclGroupEnd());
  }
  self.barrier();
  if (self.rank() == 1) ok(ncclCommAbort(comm));
}

TEST_CASE("NCCL: suspend and resume wait for all ranks, and leave the counts alone", "[gpu]") {
  auto options = on_two_hosts();
  options.env["NCCLPP_SIM_NCCL_VERSION"] = "22907";
  support::require_ranks("suspends", 2, options);
}

NCCLPP_RANK_PROGRAM(two_ids) {
  if (nccl_version() < 22304) SKIP("ncclCommInitRankScalable needs NCCL 2.23.4");
  ok(cudaSetDevice(self.device()));
  self.put_value("id" + std::to_string(self.rank()), new_id());
  ncclUniqueId ids[3] = {self.get_value<ncclUniqueId>("id0"), self.get_value<ncclUniqueId>("id1")};
  ncclComm_t comm = nullptr;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  const auto init = [&](int count) {
    return call_by_name("ncclCommInitRankScalable", &comm, 2, self.rank(), count, &ids[0], &config);
  };
  CHECK(init(0) == ncclInvalidArgument);
  CHECK(init(3) == ncclInvalidArgument);

  // In a group the handle comes first, and the ids are not needed once the call has returned.
  ok(ncclGroupStart());
  ok(init(2));
  CHECK(comm != nullptr);
  ids[0] = ids[1] = {};
  ok(ncclGroupEnd());
  const stream s;
  const buffer<> x{floats{1}};
  ok(sum_in_place(x, comm, s));
  CHECK(x.read(s) == floats{2});
  ok(ncclCommDestroy(comm));
}

TEST_CASE("NCCL: an init takes up to one id for each rank", "[gpu]") {
  auto options = on_two_hosts();
  options.env["NCCLPP_SIM_NCCL_VERSION"] = "22304";
  support::require_ranks("two_ids", 2, options);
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

namespace {

/// ncclCollConfig_t, as NCCL 2.32's initializer leaves it.
struct collective_config {
  std::size_t size = sizeof(collective_config);
  unsigned magic = 0xcafebeef;
  unsigned version = 23200;
  void* extensions = nullptr;
  int min_ctas = NCCL_CONFIG_UNDEF_INT;
  int max_ctas = NCCL_CONFIG_UNDEF_INT;
  int nvls_ctas = NCCL_CONFIG_UNDEF_INT;
  int cluster_size = NCCL_CONFIG_UNDEF_INT;
  const char* algorithms = nullptr;
  int force_algorithms = 1;
  int cta_policy = NCCL_CONFIG_UNDEF_INT;
  std::uint64_t profiler_tag = 0;
  cudaEvent_t launch_event = nullptr;
};

}  // namespace

NCCLPP_RANK_PROGRAM(configured) {
  if (nccl_version() < 23200) SKIP("ncclAllReduceConfig needs NCCL 2.32");
  ncclComm_t comm = join(self);
  const stream s;
  const buffer<> x{floats{1}};
  const auto sum = [&](const collective_config* config) {
    return call_by_name("ncclAllReduceConfig", x.data, x.data, x.size, ncclFloat, ncclSum, comm,
                        s.handle, config);
  };
  ok(sum(nullptr));
  collective_config config;
  config.max_ctas = 1;
  config.algorithms = "ring";
  ok(sum(&config));
  config.algorithms = "nonsense";
  CHECK(sum(&config) == ncclInvalidArgument);
  config.force_algorithms = 0;
  ok(sum(&config));
  config.cta_policy = 4;
  CHECK(sum(&config) == ncclInvalidArgument);
  config = {};
  config.magic = 0;
  CHECK(sum(&config) == ncclInvalidArgument);
  CHECK(x.read(s) == floats{8});
  ok(ncclCommDestroy(comm));
}

TEST_CASE("NCCL: a collective's configuration is checked, and changes no result", "[gpu]") {
  support::launch_options options = on_two_hosts();
  options.env["NCCLPP_SIM_NCCL_VERSION"] = "23207";
  support::require_ranks("configured", 2, options);
}

namespace {

/// One of two ranks in this process, with a window of four floats.
struct window_rank {
  int gpu = 0;
  ncclComm_t comm = nullptr;
  cudaStream_t on = nullptr;
  float* data = nullptr;
  void* window = nullptr;

  ncclResult_t put(const float* from, std::size_t count, int to, std::size_t offset) const {
    return call_by_name("ncclPutSignal", from, count, ncclFloat, to, window, offset, 0, 0, 0U, comm,
                        on);
  }
  ncclResult_t signal(int to) const { return call_by_name("ncclSignal", to, 0, 0, 0U, comm, on); }
  ncclResult_t wait(int from, int count) const {
    int wanted[] = {count, from, 0, 0};
    return call_by_name("ncclWaitSignal", 1, +wanted, comm, on);
  }
};

void add_window(window_rank& rank) {
  const floats values{1, 2, 3, 4};
  ok(cudaStreamCreateWithFlags(&rank.on, cudaStreamNonBlocking));
  ok(ncclMemAlloc(reinterpret_cast<void**>(&rank.data), 4096));
  ok(cudaMemcpyAsync(rank.data, values.data(), 16, cudaMemcpyHostToDevice, rank.on));
  ok(cudaStreamSynchronize(rank.on));
  ok(call_by_name("ncclCommWindowRegister", rank.comm, rank.data, std::size_t{4096}, &rank.window,
                  /*NCCL_WIN_COLL_SYMMETRIC*/ 1));
}

}  // namespace

NCCLPP_RANK_PROGRAM(one_sided) {
  if (nccl_version() < 23200) SKIP("before NCCL 2.32, the first one-sided call is a collective");
  const int gpus[] = {0, support::on_simulator() ? 1 : 0};
  ncclComm_t comms[2] = {};
  ok(ncclCommInitAll(comms, 2, gpus));
  window_rank sender{gpus[0], comms[0]};
  window_rank receiver{gpus[1], comms[1]};
  ok(cudaSetDevice(sender.gpu));
  CHECK(sender.signal(1) == ncclInvalidUsage);  // There is no window yet.
  auto other = in_background([&] { add_window(receiver); }, receiver.gpu);
  add_window(sender);
  other.get();

  const buffer<> outside{floats{9}};
  CHECK(sender.put(outside, 1, 1, 0) == ncclInvalidArgument);
  CHECK(sender.signal(2) == ncclInvalidArgument);
  CHECK(receiver.wait(0, 0) == ncclInvalidArgument);

  // The offset is in bytes, and a put counts as one signal.
  ok(sender.put(sender.data, 2, 1, 8));
  ok(cudaStreamSynchronize(sender.on));
  ok(receiver.wait(0, 2));
  CHECK(stays_busy(receiver.on));

  // An abort that has raised its flags does not end the wait. The signal still does.
  std::promise<void> raised;
  std::promise<void> may_free;
  auto aborting = in_background([&] {
    ncclGroupStart();
    ncclCommAbort(receiver.comm);
    raised.set_value();
    may_free.get_future().wait();
    return ncclGroupEnd();
  });
  raised.get_future().wait();
  CHECK(stays_busy(receiver.on, 300ms));
  CHECK(sender.signal(1) == ncclSuccess);
  floats seen(4);
  CHECK(cudaStreamSynchronize(receiver.on) == cudaSuccess);
  CHECK(cudaMemcpy(seen.data(), receiver.data, 16, cudaMemcpyDeviceToHost) == cudaSuccess);
  CHECK(seen == floats{1, 2, 1, 2});
  may_free.set_value();
  ok(ncclCommAbort(sender.comm));
  ok(aborting.get());
}

TEST_CASE("NCCL: a put signals its peer, and an abort does not end a wait for that", "[gpu]") {
  support::launch_options options;
  options.time_limit = 30s;
  options.env = {{"NCCL_MULTI_RANK_GPU_ENABLE", "1"},
                 {"NCCL_NVLS_ENABLE", "0"},
                 {"NCCL_MAX_CTAS", "16"},
                 {"CUDA_DEVICE_MAX_CONNECTIONS", "32"},
                 {"NCCLPP_SIM_NCCL_VERSION", "23207"}};
  support::require_ranks("one_sided", 1, options);
}

}  // namespace raw
