#pragma once

#include <conformance/raw.hpp>
#include <deque>
#include <ncclpp/sim.hpp>

namespace raw {

namespace sim = ncclpp::sim;

/// A fresh machine with one rank per GPU. Each has a stream, and 1,024 floats of its rank plus one.
struct rig : immovable {
  struct rank_state {
    rank_state(ncclComm_t of, int number)
        : comm{of}, rank{number}, x{floats(1024, static_cast<float>(number + 1))} {}
    ncclResult_t sum() const { return sum_in_place(x, comm, s); }

    ncclComm_t comm;
    int rank;
    stream s;
    buffer<> x;
  };

  /// `prepare` can change the machine before the ranks meet.
  explicit rig(
      int size, const std::function<void()>& prepare = [] {}) {
    sim::reset(size);
    prepare();
    std::vector<ncclComm_t> comms(static_cast<std::size_t>(size));
    ok(ncclCommInitAll(comms.data(), size, nullptr));
    for (int rank = 0; rank < size; ++rank) {
      ok(cudaSetDevice(rank));
      ranks.emplace_back(comms[static_cast<std::size_t>(rank)], rank);
    }
  }

  ~rig() {
    ncclGroupStart();
    for (const rank_state& r : ranks) ncclCommAbort(r.comm);
    ncclGroupEnd();
  }

  rank_state& operator[](std::size_t rank) { return ranks[rank]; }

  /// Makes a call for every rank, in one group.
  void all(const std::function<ncclResult_t(rank_state&)>& call) {
    ok(ncclGroupStart());
    for (rank_state& r : ranks) ok(call(r));
    ok(ncclGroupEnd());
  }

  /// Runs a first collective, after which calls do not block on the host.
  void connect() {
    all([](rank_state& r) { return ncclBcast(r.x, 1, ncclFloat, 0, r.comm, r.s); });
    for (rank_state& r : ranks) {
      const auto own = static_cast<float>(r.rank + 1);
      ok(cudaMemcpyAsync(r.x, &own, sizeof own, cudaMemcpyDefault, r.s));
      ok(cudaStreamSynchronize(r.s));
    }
  }

  void abort(std::size_t rank) { ok(ncclCommAbort(std::exchange(ranks[rank].comm, nullptr))); }

  std::deque<rank_state> ranks;
};

/// Lazy connection and grouped aborts, even when built against older headers.
inline void recent_nccl() {
  if (nccl_version() < 22200) sim::set_nccl_version(22203);
}

inline void one_host_each() {
  int count = 0;
  ok(cudaGetDeviceCount(&count));
  for (int device = 0; device < count; ++device) sim::set_host_id(device, std::to_string(device));
}

}  // namespace raw
