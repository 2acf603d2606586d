// NCCL's kernels. Each rank sends a copy of its input to the others, and works out its own output
// once it has theirs.
#include <algorithm>

#include "call.hpp"
#include "group.hpp"
#include "machine.hpp"

namespace ncclpp::sim::detail {
namespace {

using payload_list = std::vector<std::shared_ptr<const block>>;

std::size_t bytes_read(const comm_state& comm, const data_call& call) {
  if (call.what == operation::recv) return 0;
  if (call.what == operation::broadcast && comm.rank != call.peer) return 0;
  return call.bytes *
         (call.what == operation::reduce_scatter ? static_cast<std::size_t>(comm.size) : 1);
}

std::size_t bytes_written(const comm_state& comm, const data_call& call) {
  if (call.what == operation::send) return 0;
  if (call.what == operation::reduce && comm.rank != call.peer) return 0;
  return call.bytes *
         (call.what == operation::all_gather ? static_cast<std::size_t>(comm.size) : 1);
}

void write_output(const data_call& call, std::size_t rank, const payload_list& inputs) {
  std::byte* const out = call.out.data;
  if (call.what == operation::recv) return copy_bytes(out, inputs[0]->data(), call.bytes);
  if (call.what == operation::broadcast) {
    // In place, NCCL's root only sends, so the program may read the buffer meanwhile.
    if (rank == static_cast<std::size_t>(call.peer) && out == call.in.data) return;
    return copy_bytes(out, inputs[static_cast<std::size_t>(call.peer)]->data(), call.bytes);
  }
  const std::size_t offset = call.what == operation::reduce_scatter ? rank * call.bytes : 0;
  std::vector<const std::byte*> parts;
  for (const auto& input : inputs) parts.push_back(input->data() + offset);
  if (call.what != operation::all_gather) return reduce(call.type, call.op, parts, out, call.bytes);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    copy_bytes(out + i * call.bytes, parts[i], call.bytes);
  }
}

/// One call of a running kernel.
class transfer {
 public:
  transfer(comm_state& comm, data_call call) : comm_{&comm}, call_{std::move(call)} {}

  [[nodiscard]] bool is_collective() const { return call_.is_collective(); }

  /// Takes the call's place among those to the same peer.
  void number() {
    if (is_collective()) return;
    peer_state& peer = comm_->peers[call_.peer];
    sequence_ = call_.what == operation::send ? peer.sends++ : peer.receives++;
  }

  /// Whether the kernel may touch all that the call names.
  [[nodiscard]] bool addressable() const {
    const bool has_scalar = call_.factor && call_.factor->on_device;
    return call_.in.reachable_from(comm_->device, bytes_read(*comm_, call_)) &&
           call_.out.reachable_from(comm_->device, bytes_written(*comm_, call_)) &&
           (!has_scalar ||
            call_.factor->on_device->reachable_from(comm_->device, size_of(call_.type)));
  }

  bool poll() {
    if (done_) return true;
    if (is_collective()) sequence_ = comm_->collectives;
    if (comm_->aborted() && inputs_.empty()) return abandon();
    if (!published_ && !publish()) return false;
    if (call_.what == operation::send) {
      return comm_->peers[call_.peer].receipts.erase(sequence_) != 0 ? finish()
                                                                     : missing(call_.peer);
    }
    if (inputs_.empty()) {
      if (neighbour_aborted()) return finish_with_garbage();
      if (!collect()) return false;
    }
    const std::size_t written = bytes_written(*comm_, call_);
    const bool ready =
        written == 0 || writing_.run(written, [call = call_, inputs = inputs_, written,
                                               rank = static_cast<std::size_t>(comm_->rank),
                                               bad = link_corrupts()] {
          write_output(call, rank, inputs);
          if (bad) corrupt(call.out.data, written);
        });
    return ready && finish();
  }

 private:
  // The ranks that this call deals with.
  [[nodiscard]] int first() const { return is_collective() ? 0 : call_.peer; }
  [[nodiscard]] int last() const { return is_collective() ? comm_->size : call_.peer + 1; }

  [[nodiscard]] std::map<std::uint64_t, message>& inbox(int from) const {
    return is_collective() ? comm_->peers[from].shares : comm_->peers[from].data;
  }

  [[nodiscard]] const message* arrival(int from) const {
    const auto found = inbox(from).find(sequence_);
    return found != inbox(from).end() ? &found->second : nullptr;
  }

  /// Type and reduction are left out: NCCL does not notice when ranks disagree on them.
  [[nodiscard]] message_header header() const {
    if (!is_collective()) return {0, message_kind::data, 0, sequence_, call_.bytes};
    const int shape = static_cast<int>(call_.what) + 8 * call_.peer;
    return {0, message_kind::collective, 0, sequence_, call_.bytes, shape};
  }

  bool publish() {
    if (call_.what == operation::recv) return published_ = true;
    const std::size_t size = bytes_read(*comm_, call_);
    if (!copy_) copy_ = std::make_shared<block>(size);
    const bool copied = reading_.run(size, [call = call_, copy = copy_] {
      copy_bytes(copy->data(), call.in.data, copy->size());
      if (call.factor) scale(call.type, copy->data(), copy->size(), call.factor->read());
    });
    if (!copied) return false;
    for (int rank = first(); rank < last(); ++rank) comm_->tell(rank, header(), copy_);
    return published_ = true;
  }

  /// On one host, an aborted kernel still signals the others, which take that for data.
  [[nodiscard]] bool neighbour_aborted() const {
    for (int rank = first(); rank < last(); ++rank) {
      const message* item = arrival(rank);
      if (item != nullptr && item->header.abandoned != 0 && comm_->same_host(rank)) return true;
    }
    return false;
  }

  bool missing(int rank) {
    if (comm_->lost(rank)) {
      comm_->fail(ncclRemoteError, "socketProgress: Connection closed by remote peer");
    }
    return false;
  }

  bool agrees(int rank, const message_header& theirs) {
    const message_header ours = header();
    // The socket transport notices a message that overflows its buffer. Collectives go in padded
    // pieces, so there a small difference stays hidden.
    if (!comm_->same_host(rank) && theirs.bytes > ours.bytes * (is_collective() ? 4 : 1)) {
      comm_->fail(ncclInvalidUsage, "NET/Socket : message truncated : receiving " +
                                        std::to_string(theirs.bytes) + " bytes instead of " +
                                        std::to_string(ours.bytes));
    }
    return theirs.bytes == ours.bytes && theirs.shape == ours.shape;
  }

  bool collect() {
    bool complete = true;
    for (int rank = first(); rank < last(); ++rank) {
      const message* item = arrival(rank);
      const bool usable = item != nullptr && item->header.abandoned == 0;
      complete = (usable ? agrees(rank, item->header) : missing(rank)) && complete;
    }
    if (!complete) return false;
    for (int rank = first(); rank < last(); ++rank) {
      if (!flushed(comm_->at(rank).address)) return false;
    }
    for (int rank = first(); rank < last(); ++rank) inputs_.push_back(arrival(rank)->payload);
    return true;
  }

  [[nodiscard]] bool link_corrupts() const {
    for (int rank = first(); rank < last(); ++rank) {
      for (const device_state& source : machine().devices) {
        if (rank != comm_->rank && source.physical == comm_->at(rank).gpu &&
            source.corrupts.count(comm_->device) != 0) {
          return true;
        }
      }
    }
    return false;
  }

  bool abandon() {
    if (reading_.busy()) return false;
    message_header signal = header();
    signal.abandoned = 1;
    if (call_.what != operation::recv) {
      for (int rank = first(); rank < last(); ++rank) comm_->tell(rank, signal);
    }
    return finish_with_garbage();
  }

  bool finish_with_garbage() {
    const std::size_t written = bytes_written(*comm_, call_);
    if (call_.out.reachable_from(comm_->device, written)) scribble(call_.out.data, written);
    return finish();
  }

  bool finish() {
    if (call_.what != operation::send) {
      for (int rank = first(); rank < last(); ++rank) inbox(rank).erase(sequence_);
    }
    if (call_.what == operation::recv && (!inputs_.empty() || comm_->same_host(call_.peer))) {
      comm_->tell(call_.peer, {0, message_kind::received, 0, sequence_});
    }
    if (is_collective()) ++comm_->collectives;
    return done_ = true;
  }

  comm_state* comm_;
  data_call call_;
  std::uint64_t sequence_ = 0;
  std::shared_ptr<block> copy_;
  payload_list inputs_;
  task reading_;
  task writing_;
  bool published_ = false;
  bool done_ = false;
};

class kernel_run {
 public:
  kernel_run(const comm_ptr& comm, const std::vector<data_call>& calls)
      : comm_{comm}, turn_{comm->launched++} {
    for (const data_call& call : calls) transfers_.emplace_back(*comm, call);
  }

  bool operator()() {
    if (comm_->finished != turn_) return false;
    if (!start_ && !begin()) return false;
    const bool held_up = device_at(comm_->device).stalled || comm_->async_error != ncclSuccess ||
                         clock::now() < *start_;
    if (held_up && !comm_->aborted()) return false;
    // Collectives go one by one. Sends and receives follow, all at once.
    for (transfer& one : transfers_) {
      if (one.is_collective() && !one.poll()) return false;
    }
    bool finished = true;
    for (transfer& one : transfers_) finished = one.poll() && finished;
    if (!finished) return false;
    ++comm_->finished;
    return true;
  }

 private:
  bool begin() {
    if (comm_->suspended) {
      misuse("a kernel ran on a suspended communicator, whose memory is not mapped");
      fault_device(comm_->device, cudaErrorIllegalAddress);
      return false;
    }
    for (transfer& one : transfers_) {
      if (!one.addressable() && !comm_->aborted()) {
        fault_device(comm_->device, cudaErrorIllegalAddress);
        return false;
      }
      one.number();
    }
    const auto delay = device_at(comm_->device).delay;
    start_ = clock::now() + delay;
    if (delay.count() > 0) kick_at(*start_);
    return true;
  }

  comm_ptr comm_;
  std::uint64_t turn_;
  std::optional<clock::time_point> start_;
  std::vector<transfer> transfers_;
};

}  // namespace

poll_function make_kernel(const comm_ptr& comm, const std::vector<data_call>& calls) {
  return kernel_run{comm, calls};
}

}  // namespace ncclpp::sim::detail
