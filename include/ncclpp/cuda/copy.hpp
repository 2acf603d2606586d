#pragma once

#include <ncclpp/cuda/memory_view.hpp>

#include <type_traits>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

void copy_memory(const memory_view& in, const memory_view& out, const stream_info& stream,
                 const error_context& context);

void zero_memory(const memory_view& out, const stream_info& stream, const error_context& context);

/// Copies to the host, waits, and makes sure that what arrived is not garbage.
void read_back(const memory_view& in, void* host, const stream_info& stream,
               const error_context& context);

template <class T>
std::vector<T> to_vector(const memory_view& in, const stream_info& stream, call_site where) {
  const error_context context{"to_host", where, -1, in.location};
  // A vector<bool> has no array to copy into.
  std::vector<std::conditional_t<std::is_same_v<T, bool>, unsigned char, T>> host(in.size);
  read_back(in, host.data(), stream, context);
  if constexpr (std::is_same_v<T, bool>) {
    return std::vector<bool>(host.begin(), host.end());
  } else {
    return host;
  }
}

}  // namespace detail

/// Enqueues a copy between buffers of one size and type, each on the host or on any GPU. Anything
/// with data() and size() will do, a std::vector too; keep both alive until the stream is done.
/// Throws size_error, overlap_error, cuda_error, and the failure of a communicator whose
/// unfinished work the stream or the input carries. In a group it goes before the group's calls.
template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
void copy(In&& in, Out&& out, stream_ref stream, call_site where = call_site::current()) {
  detail::check_input_and_output<In, Out>();
  detail::copy_memory(detail::unlocated_view(in), detail::unlocated_view(out),
                      detail::access::state(stream), {"copy", where});
}

/// Enqueues setting every byte of a device buffer to 0. Throws usage_error and cuda_error.
template <class Out, detail::if_buffer<Out> = 0>
void fill_zero(Out&& out, stream_ref stream, call_site where = call_site::current()) {
  detail::check_output<Out>();
  const error_context context{"fill_zero", where};
  detail::zero_memory(detail::view_of(out, context), detail::access::state(stream), context);
}

NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/cuda/copy.ipp>
#endif
