// Collectives, sends and receives, and pre-multiplied sums.
#include <cstring>

#include "call.hpp"
#include "machine.hpp"
#include "nccl_call_config.hpp"
#include "stream.hpp"

namespace ncclpp::sim::detail {
namespace {

constexpr int since_all_to_all = 22803;

/// A call as the program made it.
struct request {
  const void* in;
  void* out;
  std::size_t count;
  ncclDataType_t type;
  ncclComm_t comm;
  cudaStream_t stream;
  int peer = 0;
  std::optional<ncclRedOp_t> op{};
  std::optional<const call_config*> config{};  ///< set by the functions that take one

  [[nodiscard]] std::size_t bytes() const { return count * size_of(type); }
};

void check_type(ncclDataType_t type) {
  if (size_of(type) == 0 || (is_fp8(type) && machine().nccl_version < since_fp8)) {
    refuse(ncclInvalidArgument, "invalid type " + std::to_string(type));
  }
}

/// Fills in how the call reduces.
void resolve_op(const comm_state& comm, ncclRedOp_t op, data_call& call) {
  if (is_fp8(call.type) && comm.size > 1 &&
      attribute_of(device_at(comm.device), cudaDevAttrComputeCapabilityMajor) < 9) {
    refuse(ncclInvalidArgument, "FP8 reduction support begins with sm90 capable devices.");
  }
  if (op == ncclAvg && is_floating(call.type)) {
    call.factor =
        std::make_shared<premultiplier>(premultiplier{call.type, reciprocal(call.type, comm.size)});
  } else if (static_cast<unsigned>(op) < ncclNumOps) {
    call.op = op;
  } else if (const auto own = comm.ops.find(op); own == comm.ops.end()) {
    refuse(ncclInvalidArgument, "reduction operation " + std::to_string(op) + " is unknown");
  } else if (own->second->type != call.type) {
    refuse(ncclInvalidArgument, "Data type of the user-created ncclRedOp_t does not match");
  } else {
    call.factor = own->second;
  }
}

data_call checked(const comm_state& comm, operation what, const request& r) {
  if (r.peer < 0 || r.peer >= comm.size) {
    refuse(ncclInvalidArgument, "invalid root " + std::to_string(r.peer) +
                                    " (root should be in the 0.." + std::to_string(comm.size) +
                                    " range)");
  }
  check_type(r.type);
  data_call call{what, locate(r.in), locate(r.out), r.bytes(), r.type};
  call.peer = r.peer;
  if (r.op) resolve_op(comm, *r.op, call);
  return call;
}

/// With one rank a collective is a copy, made at once, whatever group is open.
void copy_alone(const comm_state& comm, const data_call& call, const request& r) {
  if (!call.factor && r.in == r.out) return;
  // NCCL's host code leaves out the kernels that would scale these.
  if (call.factor && is_fp8(call.type)) throw nccl_failure{ncclInvalidArgument};
  require_driver();
  const stream_ptr stream = use_stream(r.stream);
  if (!call.factor) return enqueue_copy(stream, r.out, r.in, call.bytes, cudaMemcpyDefault);
  submit(stream, [call, device = comm.device, scaling = task{}]() mutable {
    const auto& held = call.factor->on_device;
    if (!call.in.reachable_from(device, call.bytes) ||
        !call.out.reachable_from(device, call.bytes) ||
        (held && !held->reachable_from(device, size_of(call.type)))) {
      fault_device(device, cudaErrorIllegalAddress);
      return true;
    }
    return scaling.run(call.bytes, [call] {
      copy_bytes(call.out.data, call.in.data, call.bytes);
      scale(call.type, call.out.data, call.bytes, call.factor->read());
    });
  });
}

/// Checks a call, and hands it to `add` unless it is empty or only a copy.
template <class Add>
ncclResult_t data_function(const char* name, operation what, const request& r, int since,
                           const Add& add) {
  const auto body = [&] {
    const comm_ptr comm = ready_comm(r.comm);
    run_data_call(*comm, [&] {
      data_call call = checked(*comm, what, r);
      if (const call_config* const config = r.config.value_or(nullptr)) {
        check_call_config(*config, since == since_all_to_all ? std::nullopt : std::optional{what});
      }
      if (call.is_collective() && call.bytes == 0) return;
      if (call.is_collective() && comm->size == 1) return copy_alone(*comm, call, r);
      require_driver();
      add(comm, std::move(call));
    });
  };
  return grouped_call(name, body, r.config ? since_call_config : since);
}

ncclResult_t simple(const char* name, operation what, const request& r) {
  return data_function(name, what, r, 0, [&](const comm_ptr& comm, data_call call) {
    add_call(comm, std::move(call), r.stream);
  });
}

/// NCCL builds all-to-all, gather and scatter from sends and receives.
enum class pattern { all_to_all, gather, scatter };

ncclResult_t pairwise(const char* name, pattern shape, const request& r) {
  const auto add = [&](const comm_ptr& comm, const data_call& whole) {
    const auto add_part = [&](operation what, const void* base, int block_index, int peer) {
      const location part = locate(
          to_handle<void*>(to_id(base) + static_cast<std::size_t>(block_index) * whole.bytes));
      data_call call{what, part, part, whole.bytes, whole.type};
      call.peer = peer;
      add_call(comm, std::move(call), r.stream);
    };
    const bool sends_all =
        shape == pattern::all_to_all || (shape == pattern::scatter && comm->rank == r.peer);
    const bool receives_all =
        shape == pattern::all_to_all || (shape == pattern::gather && comm->rank == r.peer);
    for (int peer = 0; peer < comm->size; ++peer) {
      if (sends_all) add_part(operation::send, r.in, peer, peer);
      if (receives_all) add_part(operation::recv, r.out, peer, peer);
    }
    if (shape == pattern::gather) add_part(operation::send, r.in, 0, r.peer);
    if (shape == pattern::scatter) add_part(operation::recv, r.out, 0, r.peer);
  };
  return data_function(name, operation::all_gather, r, since_all_to_all, add);
}

}  // namespace

void run_data_call(comm_state& comm, body_ref body) {
  const ncclResult_t result = guarded([&] {
    if (comm.revoked) refuse(ncclInvalidUsage, "communicator was revoked");
    if (comm.finalized) misuse("the communicator is finalized");
    body();
  });
  if (result == ncclSuccess) return;
  const bool harmless =
      result == ncclInvalidArgument && machine().nccl_version >= since_harmless_bad_argument;
  if (!comm.blocking && !harmless) comm.async_error = result;
  throw nccl_failure{result};
}

NCCLPP_SIM_API ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                                          ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                          cudaStream_t stream) {
  return simple(__func__, operation::all_reduce,
                {sendbuff, recvbuff, count, datatype, comm, stream, 0, op});
}

NCCLPP_SIM_API ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count,
                                       ncclDataType_t datatype, ncclRedOp_t op, int root,
                                       ncclComm_t comm, cudaStream_t stream) {
  return simple(__func__, operation::reduce,
                {sendbuff, recvbuff, count, datatype, comm, stream, root, op});
}

NCCLPP_SIM_API ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff,
                                              size_t recvcount, ncclDataType_t datatype,
                                              ncclRedOp_t op, ncclComm_t comm,
                                              cudaStream_t stream) {
  return simple(__func__, operation::reduce_scatter,
                {sendbuff, recvbuff, recvcount, datatype, comm, stream, 0, op});
}

NCCLPP_SIM_API ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                                          ncclDataType_t datatype, int root, ncclComm_t comm,
                                          cudaStream_t stream) {
  return simple(__func__, operation::broadcast,
                {sendbuff, recvbuff, count, datatype, comm, stream, root});
}

NCCLPP_SIM_API ncclResult_t ncclBcast(void* buff, size_t count, ncclDataType_t datatype, int root,
                                      ncclComm_t comm, cudaStream_t stream) {
  return simple(__func__, operation::broadcast, {buff, buff, count, datatype, comm, stream, root});
}

NCCLPP_SIM_API ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                                          ncclDataType_t datatype, ncclComm_t comm,
                                          cudaStream_t stream) {
  return simple(__func__, operation::all_gather,
                {sendbuff, recvbuff, sendcount, datatype, comm, stream});
}

NCCLPP_SIM_API ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype,
                                     int peer, ncclComm_t comm, cudaStream_t stream) {
  return simple(__func__, operation::send,
                {sendbuff, nullptr, count, datatype, comm, stream, peer});
}

NCCLPP_SIM_API ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype,
                                     int peer, ncclComm_t comm, cudaStream_t stream) {
  return simple(__func__, operation::recv,
                {nullptr, recvbuff, count, datatype, comm, stream, peer});
}

NCCLPP_SIM_API ncclResult_t ncclAlltoAll(const void* sendbuff, void* recvbuff, size_t count,
                                         ncclDataType_t datatype, ncclComm_t comm,
                                         cudaStream_t stream) {
  return pairwise(__func__, pattern::all_to_all,
                  {sendbuff, recvbuff, count, datatype, comm, stream});
}

NCCLPP_SIM_API ncclResult_t ncclGather(const void* sendbuff, void* recvbuff, size_t count,
                                       ncclDataType_t datatype, int root, ncclComm_t comm,
                                       cudaStream_t stream) {
  return pairwise(__func__, pattern::gather,
                  {sendbuff, recvbuff, count, datatype, comm, stream, root});
}

NCCLPP_SIM_API ncclResult_t ncclScatter(const void* sendbuff, void* recvbuff, size_t count,
                                        ncclDataType_t datatype, int root, ncclComm_t comm,
                                        cudaStream_t stream) {
  return pairwise(__func__, pattern::scatter,
                  {sendbuff, recvbuff, count, datatype, comm, stream, root});
}

NCCLPP_SIM_API ncclResult_t ncclAllReduceConfig(const void* sendbuff, void* recvbuff, size_t count,
                                                ncclDataType_t datatype, ncclRedOp_t op,
                                                ncclComm_t comm, cudaStream_t stream,
                                                const call_config* config) {
  return simple(__func__, operation::all_reduce,
                {sendbuff, recvbuff, count, datatype, comm, stream, 0, op, config});
}

NCCLPP_SIM_API ncclResult_t ncclReduceConfig(const void* sendbuff, void* recvbuff, size_t count,
                                             ncclDataType_t datatype, ncclRedOp_t op, int root,
                                             ncclComm_t comm, cudaStream_t stream,
                                             const call_config* config) {
  return simple(__func__, operation::reduce,
                {sendbuff, recvbuff, count, datatype, comm, stream, root, op, config});
}

NCCLPP_SIM_API ncclResult_t ncclReduceScatterConfig(const void* sendbuff, void* recvbuff,
                                                    size_t count, ncclDataType_t datatype,
                                                    ncclRedOp_t op, ncclComm_t comm,
                                                    cudaStream_t stream,
                                                    const call_config* config) {
  return simple(__func__, operation::reduce_scatter,
                {sendbuff, recvbuff, count, datatype, comm, stream, 0, op, config});
}

NCCLPP_SIM_API ncclResult_t ncclBroadcastConfig(const void* sendbuff, void* recvbuff, size_t count,
                                                ncclDataType_t datatype, int root, ncclComm_t comm,
                                                cudaStream_t stream, const call_config* config) {
  return simple(__func__, operation::broadcast,
                {sendbuff, recvbuff, count, datatype, comm, stream, root, {}, config});
}

NCCLPP_SIM_API ncclResult_t ncclAllGatherConfig(const void* sendbuff, void* recvbuff, size_t count,
                                                ncclDataType_t datatype, ncclComm_t comm,
                                                cudaStream_t stream, const call_config* config) {
  return simple(__func__, operation::all_gather,
                {sendbuff, recvbuff, count, datatype, comm, stream, 0, {}, config});
}

NCCLPP_SIM_API ncclResult_t ncclAlltoAllConfig(const void* sendbuff, void* recvbuff, size_t count,
                                               ncclDataType_t datatype, ncclComm_t comm,
                                               cudaStream_t stream, const call_config* config) {
  return pairwise(__func__, pattern::all_to_all,
                  {sendbuff, recvbuff, count, datatype, comm, stream, 0, {}, config});
}

NCCLPP_SIM_API ncclResult_t ncclGatherConfig(const void* sendbuff, void* recvbuff, size_t count,
                                             ncclDataType_t datatype, int root, ncclComm_t comm,
                                             cudaStream_t stream, const call_config* config) {
  return pairwise(__func__, pattern::gather,
                  {sendbuff, recvbuff, count, datatype, comm, stream, root, {}, config});
}

NCCLPP_SIM_API ncclResult_t ncclScatterConfig(const void* sendbuff, void* recvbuff, size_t count,
                                              ncclDataType_t datatype, int root, ncclComm_t comm,
                                              cudaStream_t stream, const call_config* config) {
  return pairwise(__func__, pattern::scatter,
                  {sendbuff, recvbuff, count, datatype, comm, stream, root, {}, config});
}

NCCLPP_SIM_API ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar,
                                                     ncclDataType_t datatype,
                                                     ncclScalarResidence_t residence,
                                                     ncclComm_t comm) {
  return nccl_call(__func__, [&] {
    const comm_ptr state = ready_comm(comm);
    check_type(datatype);
    check_pointer(op);
    check_pointer(scalar);
    premultiplier factor{datatype};
    if (residence == ncclScalarDevice) {
      factor.on_device = locate(scalar);
    } else {
      std::memcpy(factor.value.data(), scalar, size_of(datatype));
    }
    static int last_op = ncclNumOps;
    state->ops[++last_op] = std::make_shared<premultiplier>(factor);
    *op = static_cast<ncclRedOp_t>(last_op);
  });
}

NCCLPP_SIM_API ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  return nccl_call(__func__, [&] {
    if (find_comm(comm)->ops.erase(op) == 0) {
      refuse(ncclInvalidArgument, "ncclRedOpDestroy : operator unknown to this communicator.");
    }
  });
}

}  // namespace ncclpp::sim::detail
