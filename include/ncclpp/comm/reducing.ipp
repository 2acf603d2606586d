#pragma once

#include <ncclpp/comm/call_builder.hpp>
#include <ncclpp/comm/reducing.hpp>
#include <ncclpp/cuda/copy.hpp>

#include <mutex>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_FLAT NCCLPP_INLINE void all_reduce(const call_request& request, const memory_view& in,
                                          const memory_view& out, const reduction& op) {
  call_builder call{request};
  call.reads_and_writes(in, out);
  call.holds(out, "output", in.size);
  call.apart_or_at(in, out, 0);
  call.reduces(op, in);
  call.submit(in.data, out.data, in.size, out.size);
}

NCCLPP_FLAT NCCLPP_INLINE void reduce(const call_request& request, const memory_view& in,
                                      const memory_view& out, const reduction& op, int root) {
  call_builder call{request};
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

NCCLPP_FLAT NCCLPP_INLINE void reduce_scatter(const call_request& request, const memory_view& in,
                                              const memory_view& out, const reduction& op) {
  call_builder call{request};
  call.reads_and_writes(in, out);
  call.holds(in, "input", out.size, call.ranks());
  call.apart_or_at(out, in, out.size * static_cast<std::size_t>(call.comm.rank));
  call.reduces(op, in);
  call.submit(in.data, out.data, out.size, out.size);
}

NCCLPP_INLINE void all_reduce_on_host(const call_request& request, const memory_view& host,
                                      const reduction& op) {
  const call_builder call{request};
  const error_context context = call.context();
  static_assert(largest_value <= connection::value_size);
  connection& link = *call.comm.link;
  const device_scope scope{link.api, link.device, context};
  const stream_info stream = call.stream();
  check_waitable(stream, context);
  const std::lock_guard lock{call.comm.value_mutex};
  // Teardown frees the scratch memory only once this gate is empty.
  gate unwatched;
  const gate::pass inside{call.comm.watch ? call.comm.watch->scratch_gate : unwatched};
  if (!inside) call.comm.watch->throw_if_unusable(context);

  memory_view scratch = host;
  scratch.data = link.scratch(connection::value_offset, context);
  scratch.location = link.device;
  copy_memory(host, scratch, stream, context);
  all_reduce(request, scratch, scratch, op);
  call.comm.wait(&stream, std::nullopt, link.context("wait", request.where));
  read_back(scratch, host.data, stream, context);
}

NCCLPP_INLINE void barrier(const call_request& request) {
  call_builder call{request};
  char* const byte = call.comm.link->scratch(connection::barrier_offset, call.context());
  call.submit(byte, byte, 0, 0);
}

}  // namespace detail
NCCLPP_END_NAMESPACE
