#pragma once

#include <ncclpp/comm/control.hpp>
#include <ncclpp/comm/reduction.hpp>

#include <cstddef>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

void all_reduce(const call_request& request, const memory_view& in, const memory_view& out,
                const reduction& op);

void reduce(const call_request& request, const memory_view& in, const memory_view& out,
            const reduction& op, int root);

void reduce_scatter(const call_request& request, const memory_view& in, const memory_view& out,
                    const reduction& op);

/// The most bytes that all_reduce_value takes.
inline constexpr std::size_t largest_value = 128;

/// Reduces the one element at `host` in place, through the communicator's scratch memory.
void all_reduce_on_host(const call_request& request, const memory_view& host, const reduction& op);

void barrier(const call_request& request);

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
    const detail::call_request call{state_, call_kind::all_reduce, stream, where};
    detail::all_reduce(call, call.view(in), call.view(out), op);
  }

  /// The same, in place.
  template <class Data, class Op, detail::if_buffer<Data> = 0, detail::if_reduction<Op> = 0>
  void all_reduce(Data&& data, const Op& op, const detail::stream_choice& stream = {},
                  call_site where = call_site::current()) const {
    detail::check_reducing_call<Data, Data, Op>();
    const detail::call_request call{state_, call_kind::all_reduce, stream, where};
    const detail::memory_view both = call.view(data);
    detail::all_reduce(call, both, both, op);
  }

  /// Gives `root` the reduction of all ranks' `in`. Other ranks' `out` is left alone.
  template <class In, class Out, class Op, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0,
            detail::if_reduction<Op> = 0>
  void reduce(In&& in, Out&& out, const Op& op, int root, const detail::stream_choice& stream = {},
              call_site where = call_site::current()) const {
    detail::check_reducing_call<In, Out, Op>();
    const detail::call_request call{state_, call_kind::reduce, stream, where};
    detail::reduce(call, call.view(in), call.view(out), op, root);
  }

  /// The same, in place.
  template <class Data, class Op, detail::if_buffer<Data> = 0, detail::if_reduction<Op> = 0>
  void reduce(Data&& data, const Op& op, int root, const detail::stream_choice& stream = {},
              call_site where = call_site::current()) const {
    detail::check_reducing_call<Data, Data, Op>();
    const detail::call_request call{state_, call_kind::reduce, stream, where};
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
    const detail::call_request call{state_, call_kind::reduce_scatter, stream, where};
    detail::reduce_scatter(call, call.view(in), call.view(out), op);
  }

  /// Returns the reduction of all ranks' `value`. It waits for the stream, so it cannot be in a
  /// group or capture, and each rank of a team needs a thread: see basic_team::run.
  template <class T, class Op, detail::if_reduction<Op> = 0>
  [[nodiscard]] T all_reduce_value(T value, const Op& op, const detail::stream_choice& stream = {},
                                   call_site where = call_site::current()) const {
    static_assert(sizeof(T) <= detail::largest_value,
                  "ncclpp: all_reduce_value takes at most 128 bytes; use a buffer");
    detail::check_reduction<T>(&op);
    const detail::call_request call{state_, call_kind::all_reduce, stream, where,
                                    "all_reduce_value"};
    detail::all_reduce_on_host(call, detail::view_of_elements(&value, 1), op);
    return value;
  }

  /// Holds back later work on each rank's stream until every rank's stream has come this far. The
  /// host goes on: it waits with wait().
  void barrier(const detail::stream_choice& stream = {},
               call_site where = call_site::current()) const {
    detail::barrier({state_, call_kind::barrier, stream, where});
  }

 protected:
  /// \cond
  using control::control;
  ~reducing() = default;
  /// \endcond
};

}  // namespace members
NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/comm/reducing.ipp>
#endif
