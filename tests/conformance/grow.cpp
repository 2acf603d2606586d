// ncclCommGrow, between processes that are each a host of their own.
#include "raw.hpp"

namespace raw {
namespace {

ncclResult_t grow(ncclComm_t old, int size, const ncclUniqueId* id, int rank, ncclComm_t* made) {
  return call_by_name("ncclCommGrow", old, size, id, rank, made,
                      static_cast<ncclConfig_t*>(nullptr));
}

ncclUniqueId grow_id(ncclComm_t old) {
  ncclUniqueId id{};
  ok(call_by_name("ncclCommGetUniqueId", old, &id));
  return id;
}

float count_ranks(ncclComm_t comm) {
  const stream s;
  const buffer<> x{floats{1}};
  ok(sum_in_place(x, comm, s));
  return x.read(s)[0];
}

/// The communicator of three ranks, or null on a fourth.
ncclComm_t three_old_ranks(support::rank_context& self) {
  if (nccl_version() < 22902) SKIP("ncclCommGrow needs NCCL 2.29.2");
  ok(cudaSetDevice(self.device()));
  const ncclUniqueId id = self.from_root(new_id);
  ncclComm_t old = nullptr;
  if (self.rank() < 3) ok(ncclCommInitRank(&old, 3, id, self.rank()));
  if (self.rank() < 3) CHECK(count_ranks(old) == 3);
  return old;
}

support::launch_options with_grow() {
  support::launch_options options;
  options.env["NCCLPP_SIM_NCCL_VERSION"] = "22902";
  for (int rank = 0; rank < 4; ++rank) {
    options.rank_env[rank]["NCCL_HOSTID"] = "host" + std::to_string(rank);
  }
  return options;
}

}  // namespace

NCCLPP_RANK_PROGRAM(grown) {
  ncclComm_t old = three_old_ranks(self);
  ncclComm_t made = nullptr;
  if (old != nullptr) {
    CHECK(grow(old, 3, nullptr, -1, &made) == ncclInvalidArgument);
    CHECK(grow(old, 4, nullptr, self.rank(), &made) == ncclInvalidArgument);
  } else {
    CHECK(grow(nullptr, 4, nullptr, 3, &made) == ncclInvalidArgument);
  }
  const ncclUniqueId id = self.from_root([&] { return grow_id(old); });
  ok(grow(old, 4, self.rank() == 0 || old == nullptr ? &id : nullptr, old != nullptr ? -1 : 3,
          &made));
  int rank = -1;
  ok(ncclCommUserRank(made, &rank));
  CHECK(rank == self.rank());
  if (old != nullptr) CHECK(count_ranks(old) == 3);
  if (old != nullptr) ok(ncclCommDestroy(old));
  CHECK(count_ranks(made) == 4);
  ok(ncclCommDestroy(made));
}

TEST_CASE("NCCL: a grow keeps the old ranks' numbers, and outlives the old handle", "[gpu]") {
  support::require_ranks("grown", 4, with_grow());
}

NCCLPP_RANK_PROGRAM(never_grown) {
  ncclComm_t old = three_old_ranks(self);
  const ncclUniqueId id = self.from_root([&] { return grow_id(old); });
  std::promise<ncclComm_t> handle;
  auto growing = in_background(
      [&] {
        ncclComm_t made = nullptr;
        ok(ncclGroupStart());
        const ncclResult_t begun = grow(old, 4, self.rank() == 0 ? &id : nullptr, -1, &made);
        handle.set_value(made);
        const ncclResult_t ended = ncclGroupEnd();
        return begun != ncclSuccess ? begun : ended;
      },
      self.device());
  ncclComm_t made = handle.get_future().get();
  REQUIRE(made != nullptr);
  CHECK(still_blocked(growing, 500ms));
  self.barrier();
  ok(ncclGroupStart());
  ok(ncclCommAbort(made));
  CHECK(growing.get() != ncclSuccess);
  ok(ncclGroupEnd());

  CHECK(count_ranks(old) == 3);
  ncclComm_t child = nullptr;
  ok(ncclCommSplit(old, 0, 0, &child, nullptr));
  CHECK(count_ranks(child) == 3);
  ok(ncclCommDestroy(child));
  ok(ncclCommDestroy(old));
}

TEST_CASE("NCCL: aborting a grow that nobody joins leaves the old handle whole", "[gpu]") {
  support::require_ranks("never_grown", 3, with_grow());
}

}  // namespace raw
