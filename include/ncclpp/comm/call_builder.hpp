#pragma once

#include <ncclpp/comm/call_request.hpp>
#include <ncclpp/comm/group.hpp>
#include <ncclpp/comm/open_group.hpp>
#include <ncclpp/comm/reduction.hpp>

#include <cstddef>
#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The stream that a call runs on: the one given, or else the communicator's own.
inline stream_info choose_stream(const comm_state& comm, const stream_choice& chosen,
                                 const error_context& context) {
  if (!chosen) {
    if (!comm.stream) refuse(context, "a borrowed communicator has no stream of its own; pass one");
    return info_of(*comm.stream);
  }
  const stream_info& stream = *chosen;
  if (stream.device >= 0 && stream.device != comm.device) {
    refuse<device_mismatch_error>(context, "stream is on GPU ", stream.device,
                                  ", communicator on GPU ", comm.device);
  }
  return stream;
}

/// Checks one call's arguments, and then submits it. Every check only compares integers.
class call_builder {
 public:
  explicit call_builder(const call_request& request)
      : comm(checked(request.state, request.operation, request.where)),
        context(comm.link->context(request.operation, request.where)),
        state_(request.state) {
    if (comm.watch) comm.watch->throw_if_unusable(context);
    call_.kind = request.kind;
    call_.where = request.where;
    call_.stream = choose_stream(comm, request.stream, context);
  }

  comm_state& comm;
  const error_context context;

  [[nodiscard]] std::size_t ranks() const noexcept { return static_cast<std::size_t>(comm.size); }

  /// Checks a root or peer, and returns whether it is this rank.
  bool with_rank(int rank, const char* role) {
    if (rank < 0 || rank >= comm.size) {
      refuse<rank_error>(context, role, ' ', rank, " is not among the communicator's ranks, 0 to ",
                         comm.size - 1);
    }
    call_.peer = rank;
    return rank == comm.rank;
  }

  /// Checks a buffer that this rank reads, and takes the element type from it.
  void reads(const memory_view& in) { uses(in, "input"); }

  /// Checks a buffer that this rank writes, and takes the element type from it.
  void writes(const memory_view& out) {
    uses(out, "output");
    check_compatible(out, out, context);
  }

  void reads_and_writes(const memory_view& in, const memory_view& out) {
    reads(in);
    uses(out, "output");
    check_compatible(in, out, context);
  }

  /// Checks that a buffer holds `shares` times `share` elements.
  void holds(const memory_view& buffer, const char* role, std::size_t share,
             std::size_t shares = 1) const {
    std::size_t needed = 0;
    if (!__builtin_mul_overflow(share, shares, &needed) && buffer.size == needed) return;
    refuse<size_error>(context, role, " has ", buffer.size, " elements, and needs ", share,
                       shares == 1 ? "" : text(" for each of ", shares, " ranks"));
  }

  /// Checks that `part` is either apart from `whole`, or in place: at `offset` in it.
  void apart_or_at(const memory_view& part, const memory_view& whole, std::size_t offset) const {
    if (!part.range().overlaps(whole.range()) || part.data == whole.at(offset)) return;
    if (part.size == whole.size) {
      refuse<overlap_error>(context, "input and output overlap without being the same elements");
    }
    refuse<overlap_error>(context,
                          "input and output overlap. In place, the smaller must start at "
                          "element ",
                          offset, " of the larger, which is this rank's share");
  }

  void apart(const memory_view& in, const memory_view& out) const {
    if (!in.range().overlaps(out.range())) return;
    refuse<overlap_error>(context, "input and output overlap, and this call has no in-place form");
  }

  /// Checks the reduction against the elements of `in`.
  void reduces(const reduction& op, const memory_view& in) {
    if (!allows(in.reductions, op.kind())) {
      refuse(context, name_of(op.kind()), " makes no sense for the element type");
    }
    call_.reduction = op.kind();
    if (op.kind() == reduction_kind::premul_sum) scales(op);
    if (is_fp8(call_.type)) require_fp8();
  }

  /// Submits the call. `count` is in the caller's elements; `written` is the size of `out`.
  void submit(const void* in, void* out, std::size_t count, std::size_t written) {
    describe(call_, in, out, count, written);
    if (open_group* const group = open_group::current()) return group->add(state_, call_);
    if (call_.reduction == reduction_kind::premul_sum) {
      return in_group([&] { open_group::current()->add(state_, call_); });
    }
    issue_alone(comm, {&call_, 1}, nullptr);
  }

  /// Submits the call as the parts that `add_parts` gives with add_part.
  template <class AddParts>
  void submit_in_parts(void* out, std::size_t count, std::size_t written, AddParts add_parts) {
    describe(call_, nullptr, out, count, written);
    call_.composite = true;
    in_group([&] {
      open_group::current()->add(state_, call_);
      add_parts();
    });
  }

  void add_part(call_kind kind, const void* in, void* out, std::size_t count, int peer) const {
    pending_call part = call_;
    describe(part, in, out, count, 0);
    part.kind = kind;
    part.peer = peer;
    part.part = true;
    part.composite = false;
    open_group::current()->add(state_, part);
  }

  void send_part(const void* in, std::size_t count, int to) const {
    add_part(call_kind::send, in, nullptr, count, to);
  }
  void recv_part(void* out, std::size_t count, int from) const {
    add_part(call_kind::recv, nullptr, out, count, from);
  }

  void in_group(function_ref<> body) const { run_group(comm.link->api, body, context); }

  [[nodiscard]] const stream_info& stream() const noexcept { return call_.stream; }

 private:
  void uses(const memory_view& buffer, const char* role) {
    if (buffer.location != comm.device && buffer.location != anywhere) misplaced(buffer, role);
    if (buffer.typed) {
      call_.type = buffer.type;
      lanes_ = buffer.lanes;
      element_size_ = buffer.element_size();
    } else if (!is_uneven(call_.kind)) {  // where a rank's share may well be nothing
      refuse<pointer_error>(context, "the ", role, " is no_buffer, but this rank uses it");
    }
  }

  NCCLPP_COLD void misplaced(const memory_view& buffer, const char* role) const {
    check_not_moved(buffer.location, text("the ", role).c_str(), context);
    if (buffer.size == 0) return;
    refuse<device_mismatch_error>(context, role, " buffer is on GPU ", buffer.location,
                                  ", communicator on GPU ", comm.device);
  }

  void scales(const reduction& op) {
    const auto& scaling = access::state(op);
    if (scaling.type != call_.type) {
      refuse(context, "the factor is ", name_of(scaling.type), ", the elements ",
             name_of(call_.type));
    }
    if (scaling.location != anywhere && scaling.location != comm.device) {
      refuse<device_mismatch_error>(context, "the factor is on GPU ", scaling.location,
                                    ", communicator on GPU ", comm.device);
    }
    call_.scale = scaling.factor;
  }

  NCCLPP_COLD void require_fp8() const {
    require_nccl(since::fp8, comm.link->version, "reducing fp8", context);
    if (comm.size == 1 && call_.reduction == reduction_kind::premul_sum) {
      refuse<unsupported_error>(context, "NCCL needs two ranks or more for a premul_sum of fp8");
    }
    int major = 0;
    NCCLPP_CALL(comm.link->api, context, cudaDeviceGetAttribute, &major,
                cudaDevAttrComputeCapabilityMajor, comm.device);
    if (major >= 9) return;
    refuse<unsupported_error>(context, "reducing fp8 needs compute capability 9, and GPU ",
                              comm.device, " has ", major);
  }

  void describe(pending_call& call, const void* in, void* out, std::size_t count,
                std::size_t written) const noexcept {
    call.in = in;
    call.out = out;
    call.count = count * lanes_;
    call.out_bytes = written * element_size_;
  }

  const shared_state& state_;
  pending_call call_;
  std::size_t lanes_ = 1;
  std::size_t element_size_ = 1;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
