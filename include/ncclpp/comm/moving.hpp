#pragma once

#include <ncclpp/comm/reducing.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

void broadcast(const call_request& request, const memory_view& in, const memory_view& out,
               int root);

void all_gather(const call_request& request, const memory_view& in, const memory_view& out);

void all_to_all(const call_request& request, const memory_view& in, const memory_view& out);

void gather(const call_request& request, const memory_view& in, const memory_view& out, int root);

void scatter(const call_request& request, const memory_view& in, const memory_view& out, int root);

}  // namespace detail

namespace members {

/// Collectives that only move elements, of any trivially copyable type. They behave as those of
/// `reducing` do. A buffer that a rank does not use may be no_buffer, empty or real.
class moving : public reducing {
 public:
  /// Copies the root's `in` to every rank's `out`.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void broadcast(In&& in, Out&& out, int root, const detail::stream_choice& stream = {},
                 call_site where = call_site::current()) const {
    detail::check_input_and_output<In, Out>();
    const detail::call_request call{state_, call_kind::broadcast, stream, where};
    detail::broadcast(call, call.view(in), call.view(out), root);
  }

  /// The same, in place.
  template <class Data, detail::if_buffer<Data> = 0>
  void broadcast(Data&& data, int root, const detail::stream_choice& stream = {},
                 call_site where = call_site::current()) const {
    detail::check_output<Data>();
    const detail::call_request call{state_, call_kind::broadcast, stream, where};
    const detail::memory_view both = call.view(data);
    detail::broadcast(call, both, both, root);
  }

  /// Copies rank r's `in` to part r of every rank's `out`, which is size() times as large. In
  /// place, `in` is this rank's part of `out`.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void all_gather(In&& in, Out&& out, const detail::stream_choice& stream = {},
                  call_site where = call_site::current()) const {
    detail::check_input_and_output<In, Out>();
    const detail::call_request call{state_, call_kind::all_gather, stream, where};
    detail::all_gather(call, call.view(in), call.view(out));
  }

  /// Copies part j of rank i's `in` to part i of rank j's `out`. NCCL has no in-place form.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void all_to_all(In&& in, Out&& out, const detail::stream_choice& stream = {},
                  call_site where = call_site::current()) const {
    detail::check_input_and_output<In, Out>();
    const detail::call_request call{state_, call_kind::all_to_all, stream, where};
    detail::all_to_all(call, call.view(in), call.view(out));
  }

  /// Copies rank r's `in` to part r of the root's `out`. In place, the root's `in` is its part.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void gather(In&& in, Out&& out, int root, const detail::stream_choice& stream = {},
              call_site where = call_site::current()) const {
    detail::check_input_and_output<In, Out>();
    const detail::call_request call{state_, call_kind::gather, stream, where};
    detail::gather(call, call.view(in), call.view(out), root);
  }

  /// Copies part r of the root's `in` to rank r's `out`. In place, the root's `out` is its part.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void scatter(In&& in, Out&& out, int root, const detail::stream_choice& stream = {},
               call_site where = call_site::current()) const {
    detail::check_input_and_output<In, Out>();
    const detail::call_request call{state_, call_kind::scatter, stream, where};
    detail::scatter(call, call.view(in), call.view(out), root);
  }

 protected:
  /// \cond
  using reducing::reducing;
  ~moving() = default;
  /// \endcond
};

}  // namespace members
NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/comm/moving.ipp>
#endif
