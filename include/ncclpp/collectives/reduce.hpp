#pragma once

/// \file
/// Wraps `ncclReduce(in, out, count, type, op, root, comm, stream)`.

#include <ncclpp/collectives/communicator_base.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_FLAT inline ncclResult_t launch_reduce(comm_state& comm, const pending_call& c) {
  return comm.api.ncclReduce(c.in, c.out, c.count, c.nccl_type, c.nccl_op, c.peer, comm.handle,
                             c.stream_handle);
}

inline constexpr call_descriptor reduce_call{call_kind::reduce, launch_reduce};

inline void reduce(call_builder& call, const memory_view& in, const memory_view& out,
                   const reduction& op, int root) {
  const bool is_root = call.set_peer(root, "root");
  if (is_root) {
    call.reads_and_writes(in, out);
    call.check_size(out, "output", in.size);
    call.check_in_place(in, out, 0);
  } else {
    call.reads(in);
  }
  call.reduces(op, in);

  call.submit(in.data, is_root ? out.data : nullptr, in.size);
}

}  // namespace detail

template <class In, class Out, class Op, detail::if_buffer<In>, detail::if_buffer<Out>,
          detail::if_reduction<Op>>
NCCLPP_FLAT void communicator_base::reduce(In&& in, Out&& out, const Op& op, int root,
                                           const detail::optional_stream& stream,
                                           call_site where) const {
  detail::check_reducing_call<In, Out, Op>();
  detail::call_builder call{state_, detail::reduce_call, stream, where};
  detail::reduce(call, call.view(in), call.view(out), op, root);
}

template <class Data, class Op, detail::if_buffer<Data>, detail::if_reduction<Op>>
NCCLPP_FLAT void communicator_base::reduce(Data&& data, const Op& op, int root,
                                           const detail::optional_stream& stream,
                                           call_site where) const {
  detail::check_reducing_call<Data, Data, Op>();
  detail::call_builder call{state_, detail::reduce_call, stream, where};
  const detail::memory_view both = call.view(data);
  detail::reduce(call, both, both, op, root);
}

NCCLPP_END_NAMESPACE
