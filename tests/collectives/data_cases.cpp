// Every collective, type and reduction on random data. All ranks draw the same numbers, so each
// knows the others' inputs.

#include <algorithm>
#include <cstring>
#include <numeric>

#include "cases.hpp"

namespace cases {
namespace {

using counts = std::vector<std::size_t>;
using nc::any_span;
using nc::datatype;

words slice(const words& all, std::size_t offset, std::size_t count) {
  return {all.data() + offset, all.data() + offset + count};
}

std::size_t sum_before(const counts& shares, std::size_t rank) {
  return std::accumulate(shares.data(), shares.data() + rank, std::size_t{0});
}

/// Adds one rank's calls to a script.
struct author {
  author(script& into, const any_communicator& communicator, nc::stream_ref on, std::uint64_t seed)
      : calls(into), comm(communicator), stream(on), random(seed) {}

  script& calls;
  const any_communicator& comm;
  const nc::stream_ref stream;
  reference::generator random;
  const std::size_t me = static_cast<std::size_t>(comm.rank());
  const std::size_t ranks = static_cast<std::size_t>(comm.size());
  datatype type = datatype::float32;
  bool in_place = false;
  std::size_t longest = 70;

  std::size_t any_count() { return longest == 0 ? 0 : 1 + random() % longest; }
  int any_rank() { return static_cast<int>(random() % ranks); }

  counts any_shares(bool even) {
    counts shares(ranks, any_count());
    if (even) return shares;
    for (std::size_t& share : shares) share = random() % 4 == 0 ? 0 : any_count();
    return shares;
  }

  [[nodiscard]] std::optional<std::size_t> at(std::size_t offset) const {
    return in_place ? std::optional{offset} : std::nullopt;
  }

  reference::reduction_problem problem(nc::reduction op, std::size_t count) {
    return reference::random_reduction(random, type, op.kind(), comm.size(), count);
  }

  static std::string named(const char* collective, nc::reduction op) {
    return collective + (" by " + std::string{name_of(op.kind())});
  }

  void all_reduce(nc::reduction op) {
    const auto [inputs, result] = problem(op, any_count());
    calls.add(named("all_reduce", op), {type, inputs[me], result, at(0)},
              [&c = comm, op, s = stream, one = in_place](any_span in, any_span out) {
                one ? c.all_reduce(in, op, s) : c.all_reduce(in, out, op, s);
              });
  }

  void reduce(nc::reduction op) {
    const auto [inputs, result] = problem(op, any_count());
    const int root = any_rank();
    calls.add(named("reduce", op), {type, inputs[me], result, at(0), root == comm.rank()},
              [&c = comm, op, root, s = stream, one = in_place](any_span in, any_span out) {
                one ? c.reduce(in, op, root, s) : c.reduce(in, out, op, root, s);
              });
  }

  void reduce_scatter(nc::reduction op, bool even) {
    const counts shares = any_shares(even);
    const auto [inputs, result] = problem(op, sum_before(shares, ranks));
    const std::size_t offset = sum_before(shares, me);
    calls.add(named(even ? "reduce_scatter" : "reduce_scatter_v", op),
              {type, inputs[me], slice(result, offset, shares[me]), at(offset)},
              [&c = comm, op, even, shares, s = stream](any_span in, any_span out) {
                even ? c.reduce_scatter(in, out, op, s)
                     : c.reduce_scatter_v(in, out, shares, op, s);
              });
  }

  void broadcast() {
    const words sent = reference::random_bits(random, type, any_count());
    const words ignored = reference::random_bits(random, type, sent.size());
    const int root = any_rank();
    calls.add("broadcast", {type, root == comm.rank() ? sent : ignored, sent, at(0)},
              [&c = comm, root, s = stream, one = in_place](any_span in, any_span out) {
                one ? c.broadcast(in, root, s) : c.broadcast(in, out, root, s);
              });
  }

  /// A buffer of all the shares, and this rank's.
  struct shared_out {
    counts shares;
    std::size_t offset;
    words whole;
    words own;
  };

  shared_out share_out(bool even) {
    shared_out made{any_shares(even), 0, {}, {}};
    made.offset = sum_before(made.shares, me);
    made.whole = reference::random_bits(random, type, sum_before(made.shares, ranks));
    made.own = slice(made.whole, made.offset, made.shares[me]);
    return made;
  }

  void all_gather(bool even) {
    const shared_out d = share_out(even);
    calls.add(even ? "all_gather" : "all_gather_v", {type, d.own, d.whole, at(d.offset)},
              [&c = comm, even, shares = d.shares, s = stream](any_span in, any_span out) {
                even ? c.all_gather(in, out, s) : c.all_gather_v(in, out, shares, s);
              });
  }

  void gather(bool even) {
    const shared_out d = share_out(even);
    const int root = any_rank();
    calls.add(even ? "gather" : "gather_v",
              {type, d.own, d.whole, at(d.offset), root == comm.rank()},
              [&c = comm, even, root, shares = d.shares, s = stream](any_span in, any_span out) {
                even ? c.gather(in, out, root, s) : c.gather_v(in, out, shares, root, s);
              });
  }

  void scatter(bool even) {
    shared_out d = share_out(even);
    const int root = any_rank();
    if (root != comm.rank()) d.whole.assign(d.whole.size(), 0);
    calls.add(even ? "scatter" : "scatter_v", {type, d.whole, d.own, at(d.offset)},
              [&c = comm, even, root, shares = d.shares, s = stream](any_span in, any_span out) {
                even ? c.scatter(in, out, root, s) : c.scatter_v(in, out, shares, root, s);
              });
  }

  void all_to_all(bool even) {
    const std::size_t each = any_count();
    script::buffers data{type, {}, {}};
    counts sent;
    counts received;
    for (std::size_t from = 0; from < ranks; ++from) {
      const counts row = even ? counts(ranks, each) : any_shares(false);
      const words input = reference::random_bits(random, type, sum_before(row, ranks));
      const words for_me = slice(input, sum_before(row, me), row[me]);
      data.output.insert(data.output.end(), for_me.begin(), for_me.end());
      received.push_back(row[me]);
      if (from != me) continue;
      data.input = input;
      sent = row;
    }
    calls.add(even ? "all_to_all" : "all_to_all_v", data,
              [&c = comm, even, sent, received, s = stream](any_span in, any_span out) {
                even ? c.all_to_all(in, out, s) : c.all_to_all_v(in, sent, out, received, s);
              });
  }

  /// Each rank sends to the next: in one call, or as a group of two.
  void ring(bool one_call) {
    const shared_out d = share_out(false);
    const std::size_t previous = (me + ranks - 1) % ranks;
    const auto to = static_cast<int>((me + 1) % ranks);
    const auto from = static_cast<int>(previous);
    calls.add(one_call ? "send_recv" : "send and recv",
              {type, d.own, slice(d.whole, sum_before(d.shares, previous), d.shares[previous])},
              [&c = comm, one_call, to, from, s = stream](any_span in, any_span out) {
                if (one_call) return c.send_recv(in, to, out, from, s);
                nc::group([&] {
                  c.recv(out, from, s);
                  c.send(in, to, s);
                });
              });
  }

  template <class Add>
  void in_each(placements which, Add add) {
    for (int round = 0; round < (which == placements::both ? 2 : 1); ++round) {
      in_place = !in_place;
      add();
    }
  }

  void every_movement(placements which) {
    in_each(which, [&] {
      broadcast();
      for (const bool even : {true, false}) {
        all_gather(even);
        gather(even);
        scatter(even);
      }
      ring(in_place);
    });
    all_to_all(true);
    all_to_all(false);
  }
};

bool can_reduce(datatype type) { return !reference::is_fp8(type) || nc::nccl_version() >= 22400; }

/// NCCL 2.27 has no all-to-all, gather or scatter.
struct nccl_2_27 : nc::linked_api {
  static ncclResult_t ncclGetVersion(int* version) {
    const ncclResult_t result = linked_api::ncclGetVersion(version);
    *version = std::min(*version, 22703);
    return result;
  }
  template <class... Args>
  static ncclResult_t ncclAlltoAll(Args... /*args*/) {
    return ncclInvalidUsage;
  }
  template <class... Args>
  static ncclResult_t ncclGather(Args... /*args*/) {
    return ncclInvalidUsage;
  }
  template <class... Args>
  static ncclResult_t ncclScatter(Args... /*args*/) {
    return ncclInvalidUsage;
  }
};

template <class T>
void add_scaled(author& a, std::vector<nc::device_buffer<unsigned char>>& factors) {
  a.type = nc::datatype_of<T>;
  // NCCL cannot do the second, and ncclpp's refusal has a test of its own.
  if (!can_reduce(a.type) || (reference::is_fp8(a.type) && a.comm.size() == 1)) return;
  const std::uint64_t bits = reference::encode(a.type, reference::factor_of(a.type, a.comm.rank()));
  std::vector<unsigned char> bytes(8);  // NCCL reads all eight, whatever the type.
  std::memcpy(bytes.data(), &bits, sizeof(T));
  T on_host;
  std::memcpy(static_cast<void*>(&on_host), &bits, sizeof(T));
  const void* const on_device = factors.emplace_back(a.comm.device(), bytes).data();

  a.in_place = !a.in_place;
  a.all_reduce(nc::premul_sum{on_host});
  const nc::premul_sum<T> op{nc::device_span<const T>{static_cast<const T*>(on_device), 1}};
  if (factors.size() % 3 == 0) return a.reduce(op);
  a.reduce_scatter(op, factors.size() % 3 == 1);
}

template <class... T>
void add_scaled_for(author& a, std::vector<nc::device_buffer<unsigned char>>& factors) {
  (add_scaled<T>(a, factors), ...);
}

}  // namespace

void add_reductions(script& calls, const any_communicator& comm, placements which) {
  const nc::reduction ops[] = {nc::sum, nc::prod, nc::min, nc::max, nc::avg};
  author a{calls, comm, comm.stream(), 1};
  for (const datatype type : reference::all_types) {
    if (!can_reduce(type)) continue;
    a.type = type;
    for (const nc::reduction& op : ops) {
      a.in_each(which, [&] {
        a.all_reduce(op);
        a.reduce(op);
        a.reduce_scatter(op, true);
        const bool its_turn = &op == &ops[static_cast<int>(type) % 5];
        if (which == placements::both || its_turn) a.reduce_scatter(op, false);
      });
    }
  }
  // Long enough for several of NCCL's channels.
  a.type = datatype::int32;
  a.longest = 20'000;
  a.all_reduce(nc::sum);
}

void add_movements(script& calls, const any_communicator& comm, placements which) {
  author a{calls, comm, comm.stream(), 2};
  for (const datatype type : reference::all_types) {
    a.type = type;
    a.every_movement(which);
  }
}

void add_empty_calls(script& calls, const any_communicator& comm) {
  author a{calls, comm, comm.stream(), 3};
  a.longest = 0;
  a.every_movement(placements::both);
  a.all_reduce(nc::sum);
  a.reduce(nc::max);
  a.reduce_scatter(nc::avg, true);
  a.reduce_scatter(nc::avg, false);
  // The ranks are still in step.
  a.longest = 9;
  a.all_reduce(nc::sum);
}

void scale_by_factors(participant& self) {
  script calls;
  std::vector<nc::device_buffer<unsigned char>> factors;
  author a{calls, self.comm, self.comm.stream(), 4};
  add_scaled_for<std::int8_t, std::uint8_t, std::int32_t, std::uint32_t, std::int64_t,
                 std::uint64_t, __half, float, double, __nv_bfloat16, __nv_fp8_e4m3, __nv_fp8_e5m2>(
      a, factors);
  self.play(calls, self.comm.stream());
}

void fall_back_to_send_and_recv(participant& self) {
  const nc::basic_communicator_ref<nccl_2_27> old{self.comm.native()};
  script calls;
  author a{calls, old, self.comm.stream(), 5};
  for (const datatype type : {datatype::uint8, datatype::float64, datatype::float8_e5m2}) {
    a.type = type;
    a.in_each(placements::both, [&] {
      a.gather(true);
      a.scatter(true);
    });
    a.all_to_all(true);
  }
  self.play(calls, self.comm.stream());
}

}  // namespace cases
