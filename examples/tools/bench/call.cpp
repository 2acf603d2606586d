#include "call.hpp"

#include "reference.hpp"

namespace bench {
namespace {

/// Data goes between host and GPU in pieces, so that the host needs little memory.
constexpr std::size_t piece_elements = 256 * data_period;

nc::reduction reduction_for(nc::reduction_kind kind) {
  switch (kind) {
    case nc::reduction_kind::prod: return nc::prod;
    case nc::reduction_kind::max: return nc::max;
    case nc::reduction_kind::min: return nc::min;
    case nc::reduction_kind::avg: return nc::avg;
    default: return nc::sum;
  }
}

nc::device_span<unsigned char> bytes_in(const nc::any_span& span) {
  return {static_cast<unsigned char*>(span.data()), span.size_bytes()};
}

}  // namespace

call::call(const trial& run, const local_rank& who, const nc::any_span& input,
           const nc::any_span& output, bool in_place)
    : run_(run),
      who_(who),
      count_(run.count()),
      op_(reduction_for(run.op)),
      next_((who.rank + 1) % run.ranks),
      previous_((who.rank + run.ranks - 1) % run.ranks),
      nccl_has_gather_(nc::nccl_version() >= 22800) {
  // In place, the smaller buffer is this rank's share of the larger.
  const std::size_t own = in_place ? count_ * static_cast<std::size_t>(who.rank) : 0;
  in_ = (in_place ? output : input)
            .subspan(run.output_shares() > 1 ? own : 0, count_ * run.input_shares());
  out_ = output.subspan(run.input_shares() > 1 ? own : 0, count_ * run.output_shares());
}

void call::through_ncclpp() const {
  const communicator& comm = *who_.comm;
  switch (run_.what.kind) {
    case pattern::all_reduce: return comm.all_reduce(in_, out_, op_);
    case pattern::all_gather: return comm.all_gather(in_, out_);
    case pattern::reduce_scatter: return comm.reduce_scatter(in_, out_, op_);
    case pattern::broadcast: return comm.broadcast(in_, out_, run_.root);
    case pattern::reduce: return comm.reduce(in_, out_, op_, run_.root);
    case pattern::all_to_all: return comm.all_to_all(in_, out_);
    case pattern::gather: return comm.gather(in_, out_, run_.root);
    case pattern::scatter: return comm.scatter(in_, out_, run_.root);
    case pattern::send_recv: return comm.send_recv(in_, next_, out_, previous_);
  }
}

void call::raw() const {
  // linked_api stands for the functions that older headers lack.
  using newer = nc::linked_api;
  const void* const in = in_.data();
  void* const out = out_.data();
  const auto type = static_cast<ncclDataType_t>(run_.type);
  const auto op = static_cast<ncclRedOp_t>(op_.kind());
  const auto run = [&](auto function, auto... more) {
    settle(function(in, out, count_, type, more..., who_.handle, who_.stream), who_.handle);
  };
  const auto run_newer = [&](auto function, auto... more) {
    nccl_has_gather_ ? run(function, more...) : raw_transfers();
  };
  switch (run_.what.kind) {
    case pattern::all_reduce: return run(ncclAllReduce, op);
    case pattern::all_gather: return run(ncclAllGather);
    case pattern::reduce_scatter: return run(ncclReduceScatter, op);
    case pattern::broadcast: return run(ncclBroadcast, run_.root);
    case pattern::reduce: return run(ncclReduce, op, run_.root);
    case pattern::all_to_all: return run_newer([](auto... a) { return newer::ncclAlltoAll(a...); });
    case pattern::gather:
      return run_newer([](auto... a) { return newer::ncclGather(a...); }, run_.root);
    case pattern::scatter:
      return run_newer([](auto... a) { return newer::ncclScatter(a...); }, run_.root);
    case pattern::send_recv: return raw_transfers();
  }
}

void call::raw_transfers() const {
  const auto type = static_cast<ncclDataType_t>(run_.type);
  const auto share = [&](const nc::any_span& span, int index) {
    return static_cast<char*>(span.data()) +
           count_ * run_.element_bytes() * static_cast<std::size_t>(index);
  };
  const auto send = [&](int index, int peer) {
    check(ncclSend(share(in_, index), count_, type, peer, who_.handle, who_.stream));
  };
  const auto recv = [&](int index, int peer) {
    check(ncclRecv(share(out_, index), count_, type, peer, who_.handle, who_.stream));
  };
  const pattern kind = run_.what.kind;

  check(ncclGroupStart());
  if (kind == pattern::send_recv) {
    send(0, next_);
    recv(0, previous_);
  } else if (kind == pattern::all_to_all || who_.rank == run_.root) {
    for (int peer = 0; peer < run_.ranks; ++peer) {
      if (kind != pattern::gather) send(peer, peer);
      if (kind != pattern::scatter) recv(peer, peer);
    }
  }
  if (kind == pattern::gather) send(0, run_.root);
  if (kind == pattern::scatter) recv(0, run_.root);
  settle(ncclGroupEnd(), who_.handle);
}

void call::prepare(unsigned seed) const {
  if (count_ == 0) return;
  const nc::device_guard current{who_.comm->device()};
  const nc::stream_ref stream = who_.comm->stream();
  check(cudaMemsetAsync(out_.data(), 0xff, out_.size_bytes(), who_.stream));

  const byte_string period = input_period(run_, who_.rank, seed);
  byte_string piece;
  for (std::size_t done = 0; done < in_.size(); done += piece_elements) {
    const auto target = bytes_in(in_.subspan(done, std::min(piece_elements, in_.size() - done)));
    while (piece.size() < target.size()) piece.insert(piece.end(), period.begin(), period.end());
    piece.resize(target.size());
    nc::copy(piece, target, stream);
    who_.comm->wait(stream);
  }
}

std::size_t call::count_wrong(unsigned seed) const {
  if (!has_output(run_, who_.rank)) return 0;
  std::size_t wrong = 0;
  for (std::size_t share = 0; share < run_.output_shares(); ++share) {
    const expectation expected{run_, who_.rank, share, seed};
    for (std::size_t done = 0; done < count_; done += piece_elements) {
      const auto piece =
          out_.subspan(share * count_ + done, std::min(piece_elements, count_ - done));
      wrong += expected.count_wrong(bytes_in(piece).to_host(who_.comm->stream()));
    }
  }
  return wrong;
}

}  // namespace bench
