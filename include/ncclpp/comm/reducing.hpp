#pragma once

#include <ncclpp/comm/control.hpp>
#include <ncclpp/cuda/copy.hpp>

#include <mutex>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

inline void all_reduce(call_builder& call, const memory_view& in, const memory_view& out,
                       const reduction& op) {
  call.reads_and_writes(in, out);
  call.holds(out, "output", in.size);
  call.apart_or_at(in, out, 0);
  call.reduces(op, in);
  call.submit(in.data, out.data, in.size, out.size);
}

inline void reduce(call_builder& call, const memory_view& in, const memory_view& out,
                   const reduction& op, int root) {
  const bool is_root = call.with_rank(root, "root");
  if (is_root) {
    call.reads_and_writes(in, out);
    call.holds(out, "output", in.size);
    call.apart_or_at(in, out, 0);
  } else {
    call.reads(in);
  }
  call.reduces(op, in);
  call.submit(in.data, is_root ? out.data : nullptr, in.size, is_root ? out.size : 0);
}

inline void reduce_scatter(call_builder& call, const memory_view& in, const memory_view& out,
                           const reduction& op) {
  call.reads_and_writes(in, out);
  call.holds(in, "input", out.size, call.ranks());
  call.apart_or_at(out, in, out.size * static_cast<std::size_t>(call.comm.rank));
  call.reduces(op, in);
  call.submit(in.data, out.data, out.size, out.size);
}

/// Reduces the one element at `host` in place, through the communicator's scratch memory. `wait`
/// waits for the call's stream under the deadline.
template <class Wait>
void all_reduce_on_host(call_builder& call, const memory_view& host, const reduction& op,
                        Wait wait) {
  connection& link = *call.comm.link;
  const device_scope scope{link.api, link.device, call.context};
  check_waitable(call.stream(), call.context);
  const std::lock_guard lock{call.comm.value_mutex};
  // Teardown frees the scratch memory only once this gate is empty.
  gate unwatched;
  const gate::pass inside{call.comm.watch ? call.comm.watch->scratch_gate : unwatched};
  if (!inside) call.comm.watch->throw_if_unusable(call.context);

  memory_view scratch = host;
  scratch.data = link.scratch(connection::value_offset, call.context);
  scratch.location = link.device;
  copy_memory(host, scratch, call.stream(), call.context);
  all_reduce(call, scratch, scratch, op);
  wait();
  read_back(scratch, host.data, call.stream(), call.context);
}

}  // namespace detail

namespace members {

/// Collectives that combine the ranks' elements.
///
/// Like every collective, each is enqueued on `stream`, or on the communicator's own, and returns
/// without waiting for the GPU. NCCL may block while it connects to other ranks; the deadline
/// covers that. It throws a usage_error if its arguments are wrong, with nothing enqueued, and the
/// communicator's failure if it has one. Buffers must live until the call has finished.
class reducing : public control {
 public:
  /// Gives every rank the reduction of all ranks' `in`. Both have one size.
  template <class In, class Out, class Op, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0,
            detail::if_reduction<Op> = 0>
  void all_reduce(In&& in, Out&& out, const Op& op, const detail::stream_choice& stream = {},
                  call_site where = call_site::current()) const {
    detail::check_reducing_call<In, Out, Op>();
    detail::call_builder call{state_, call_kind::all_reduce, stream, where};
    detail::all_reduce(call, call.view(in), call.view(out), op);
  }

  /// The same, in place.
  template <class Data, class Op, detail::if_buffer<Data> = 0, detail::if_reduction<Op> = 0>
  void all_reduce(Data&& data, const Op& op, const detail::stream_choice& stream = {},
                  call_site where = call_site::current()) const {
    detail::check_reducing_call<Data, Data, Op>();
    detail::call_builder call{state_, call_kind::all_reduce, stream, where};
    const detail::memory_view both = call.view(data);
    detail::all_reduce(call, both, both, op);
  }

  /// Gives `root` the reduction of all ranks' `in`. Other ranks' `out` is left alone.
  template <class In, class Out, class Op, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0,
            detail::if_reduction<Op> = 0>
  void reduce(In&& in, Out&& out, const Op& op, int root, const detail::stream_choice& stream = {},
              call_site where = call_site::current()) const {
    detail::check_reducing_call<In, Out, Op>();
    detail::call_builder call{state_, call_kind::reduce, stream, where};
    detail::reduce(call, call.view(in), call.view(out), op, root);
  }

  /// The same, in place.
  template <class Data, class Op, detail::if_buffer<Data> = 0, detail::if_reduction<Op> = 0>
  void reduce(Data&& data, const Op& op, int root, const detail::stream_choice& stream = {},
              call_site where = call_site::current()) const {
    detail::check_reducing_call<Data, Data, Op>();
    detail::call_builder call{state_, call_kind::reduce, stream, where};
    const detail::memory_view both = call.view(data);
    detail::reduce(call, both, both, op, root);
  }

  /// Reduces all ranks' `in`, and gives rank r part r of the result. `in` is size() times as large
  /// as `out`. In place, `out` is this rank's part of `in`.
  template <class In, class Out, class Op, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0,
            detail::if_reduction<Op> = 0>
  void reduce_scatter(In&& in, Out&& out, const Op& op, const detail::stream_choice& stream = {},
                      call_site where = call_site::current()) const {
    detail::check_reducing_call<In, Out, Op>();
    detail::call_builder call{state_, call_kind::reduce_scatter, stream, where};
    detail::reduce_scatter(call, call.view(in), call.view(out), op);
  }

  /// Returns the reduction of all ranks' `value`. It waits for the stream, so it cannot be in a
  /// group or capture, and each rank of a team needs a thread: see basic_team::run.
  template <class T, class Op, detail::if_reduction<Op> = 0>
  [[nodiscard]] T all_reduce_value(T value, const Op& op, const detail::stream_choice& stream = {},
                                   call_site where = call_site::current()) const {
    static_assert(sizeof(T) <= detail::connection::value_size,
                  "ncclpp: all_reduce_value takes at most 128 bytes; use a buffer");
    detail::check_reduction<T>(&op);
    detail::call_builder call{state_, call_kind::all_reduce, stream, where, "all_reduce_value"};
    detail::all_reduce_on_host(call, detail::view_of_elements(&value, 1), op, [&] {
      wait_for(detail::access::construct<stream_ref>(call.stream()), {}, where);
    });
    return value;
  }

  /// Holds back later work on each rank's stream until every rank's stream has come this far. The
  /// host goes on: it waits with wait().
  void barrier(const detail::stream_choice& stream = {},
               call_site where = call_site::current()) const {
    detail::call_builder call{state_, call_kind::barrier, stream, where};
    char* const byte = call.comm.link->scratch(detail::connection::barrier_offset, call.context);
    call.submit(byte, byte, 0, 0);
  }

 protected:
  using control::control;
};

}  // namespace members
NCCLPP_END_NAMESPACE
