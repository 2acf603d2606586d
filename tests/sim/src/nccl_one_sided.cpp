// Puts and signals. NCCL runs them as copies and stream waits, which look at no abort flag.
#include "call.hpp"
#include "machine.hpp"
#include "stream.hpp"

namespace ncclpp::sim::detail {
namespace {

#if NCCL_VERSION_CODE >= 22900
using target_window = ncclWindow_t;
using signal_wait = ncclWaitSignalDesc_t;
#else
using target_window = void*;
struct signal_wait {
  int opCnt;
  int peer;
  int sigIdx;
  int ctx;
};
#endif

class one_sided_run {
 public:
  one_sided_run(const comm_ptr& comm, std::vector<one_sided_call> calls, bool in_graph)
      : comm_{comm}, calls_{std::move(calls)}, in_graph_{in_graph}, turn_{comm->launched++} {}

  bool operator()() {
    if (comm_->finished != turn_) return false;
    for (; next_ < calls_.size(); ++next_) {
      const one_sided_call& call = calls_[next_];
      if (!(call.waits ? take_signal(call.peer) : put(call))) return false;
    }
    for (const one_sided_call& call : calls_) {
      if (!flushed(comm_->at(call.peer).address)) return false;
    }
    ++comm_->finished;
    return true;
  }

 private:
  bool take_signal(int from) {
    peer_state& peer = comm_->peers[from];
    if (!in_graph_) {
      if (peer.signals == 0) return false;
      --peer.signals;
      return true;
    }
    if (!std::exchange(peer.graph_signal, false)) return false;
    comm_->tell(from, {0, message_kind::ack});
    return true;
  }

  bool put(const one_sided_call& call) {
    if (in_graph_ && std::exchange(comm_->peers[call.peer].awaits_ack, true)) return false;
    if (!call.in.reachable_from(comm_->device, call.bytes)) {
      fault_device(comm_->device, cudaErrorIllegalAddress);
      return false;
    }
    const auto data = std::make_shared<block>(call.bytes);
    copy_bytes(data->data(), call.in.data, call.bytes);
    comm_->tell(call.peer, {0, message_kind::put, 0, call.window, call.offset, int{in_graph_}},
                data);
    return true;
  }

  comm_ptr comm_;
  std::vector<one_sided_call> calls_;
  bool in_graph_;
  std::uint64_t turn_;
  std::size_t next_ = 0;
};

void check_signal(int index, int context, unsigned flags = 0) {
  if (index != 0) refuse(ncclInvalidArgument, "Signal index is invalid");
  if (context != 0) refuse(ncclInvalidArgument, "Context is invalid");
  if (flags != 0) refuse(ncclInvalidArgument, "Flags is invalid (must be 0)");
}

void check_target_rank(const comm_state& comm, int peer) {
  if (peer < 0 || peer >= comm.size) refuse(ncclInvalidArgument, "invalid root");
}

bool lies_in_symmetric_window(const comm_state& comm, const location& source) {
  for (const auto& [id, window] : comm.windows) {
    const std::byte* const start = window.memory.data;
    if (window.memory.owner != source.owner || !window.symmetric) continue;
    if (source.data >= start && source.data < start + window.bytes) return true;
  }
  return false;
}

/// From NCCL 2.32 on, a window or the init does this. Before, the first call does, as a collective.
void set_up_signals(const comm_ptr& comm) {
  if (comm->signals_set_up) return;
  if (machine().nccl_version < since_signals_with_windows) {
    comm->signals_set_up = true;
    return add_job({comm, [barrier = exchange{comm}]() mutable { return barrier.poll(); }});
  }
  if (comm->eager_signals) return;
  refuse(ncclInvalidUsage, "ncclSignal/ncclWaitSignal called before RMA is initialized");
}

/// `describe` checks the arguments, and returns the calls that they stand for.
template <class Describe>
ncclResult_t one_sided_function(const char* name, ncclComm_t handle, cudaStream_t stream,
                                const Describe& describe) {
  const auto body = [&] {
    const comm_ptr comm = ready_comm(handle);
    run_data_call(*comm, [&] {
      if (!supports_windows(*comm)) {
        refuse(ncclInvalidArgument, "One sided RMA: host RMA is not supported");
      }
      const std::vector<one_sided_call> calls = describe(*comm);
      require_driver();
      set_up_signals(comm);
      for (const one_sided_call& call : calls) add_call(comm, call, stream);
    });
  };
  return grouped_call(name, body, since_one_sided);
}

}  // namespace

poll_function make_one_sided(const comm_ptr& comm, std::vector<one_sided_call> calls,
                             bool in_graph) {
  return one_sided_run{comm, std::move(calls), in_graph};
}

void receive_put(comm_state& comm, const message& item) {
  const std::size_t offset = item.header.bytes;
  const std::size_t bytes = item.payload->size();
  for (const auto& [id, window] : comm.windows) {
    if (window.number != item.header.sequence) continue;
    if (offset > window.bytes || bytes > window.bytes - offset) {
      misuse("a put ends outside the peer's window");
    } else {
      copy_bytes(window.memory.data + offset, item.payload->data(), bytes);
    }
  }
  peer_state& from = comm.peers[item.header.from];
  if (item.header.shape != 0) {
    from.graph_signal = true;
  } else {
    ++from.signals;
  }
}

NCCLPP_SIM_API ncclResult_t ncclPutSignal(const void* localbuff, size_t count,
                                          ncclDataType_t datatype, int peer, target_window peerWin,
                                          size_t peerWinOffset, int sigIdx, int ctx,
                                          unsigned int flags, ncclComm_t comm,
                                          cudaStream_t stream) {
  return one_sided_function(__func__, comm, stream, [&](const comm_state& state) {
    check_target_rank(state, peer);
    if (size_of(datatype) == 0) refuse(ncclInvalidArgument, "invalid type");
    check_signal(sigIdx, ctx, flags);
    check_pointer(peerWin);
    check_pointer(localbuff);
    const auto target = state.windows.find(to_id(peerWin));
    if (target == state.windows.end()) {
      misuse("the window is released, or is another communicator's");
      refuse(ncclInternalError, "Device object does not exist in shadow pool");
    }
    const location source = locate(localbuff);
    if (!lies_in_symmetric_window(state, source)) {
      refuse(ncclInvalidArgument, "ncclPutSignal: srcWinHost is not in a valid symmetric window");
    }
    return std::vector<one_sided_call>{
        {peer, false, source, count * size_of(datatype), target->second.number, peerWinOffset}};
  });
}

NCCLPP_SIM_API ncclResult_t ncclSignal(int peer, int sigIdx, int ctx, unsigned int flags,
                                       ncclComm_t comm, cudaStream_t stream) {
  return one_sided_function(__func__, comm, stream, [&](const comm_state& state) {
    check_target_rank(state, peer);
    check_signal(sigIdx, ctx, flags);
    return std::vector<one_sided_call>{{peer}};
  });
}

NCCLPP_SIM_API ncclResult_t ncclWaitSignal(int nDesc, signal_wait* signalDescs, ncclComm_t comm,
                                           cudaStream_t stream) {
  return one_sided_function(__func__, comm, stream, [&](const comm_state& state) {
    if (signalDescs == nullptr || nDesc == 0) {
      refuse(ncclInvalidArgument, "ncclWaitSignal: invalid arguments");
    }
    std::vector<one_sided_call> waits;
    for (int i = 0; i < nDesc; ++i) {
      const signal_wait& wanted = signalDescs[i];
      if (wanted.opCnt <= 0) refuse(ncclInvalidArgument, "ncclWaitSignal: invalid opCnt");
      check_signal(wanted.sigIdx, wanted.ctx);
      if (wanted.peer < 0 || wanted.peer >= state.size) {
        misuse("a wait names a rank that does not exist");
        continue;
      }
      waits.insert(waits.end(), static_cast<std::size_t>(wanted.opCnt), {wanted.peer, true});
    }
    return waits;
  });
}

}  // namespace ncclpp::sim::detail
