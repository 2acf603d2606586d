#pragma once

#include <ncclpp/comm/call_request.hpp>
#include <ncclpp/comm/group.hpp>
#include <ncclpp/comm/open_group.hpp>
#include <ncclpp/comm/reduction.hpp>

#include <cstddef>
#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

inline bool stream_fits(const comm_state& comm, const stream_choice& chosen) noexcept {
  if (!chosen) return comm.stream != nullptr;
  return (*chosen).device == comm.device || (*chosen).device < 0;
}

[[noreturn]] NCCLPP_COLD inline void refuse_stream(const comm_state& comm,
                                                   const stream_choice& chosen,
                                                   const error_context& context) {
  if (!chosen) refuse(context, "a borrowed communicator has no stream of its own; pass one");
  refuse<device_mismatch_error>(context, "stream is on GPU ", (*chosen).device,
                                ", communicator on GPU ", comm.device);
}

/// The stream that a call runs on: the one given, or else the communicator's own. It must fit.
inline stream_info stream_of(const comm_state& comm, const stream_choice& chosen) noexcept {
  return chosen ? *chosen : info_of(*comm.stream);
}

inline stream_info choose_stream(const comm_state& comm, const stream_choice& chosen,
                                 const error_context& context) {
  if (!stream_fits(comm, chosen)) refuse_stream(comm, chosen, context);
  return stream_of(comm, chosen);
}

NCCLPP_COLD inline void check_misplaced(const memory_view& buffer, const char* role,
                                        const error_context& context) {
  check_not_moved(buffer.location, text("the ", role).c_str(), context);
  if (buffer.size == 0) return;
  refuse<device_mismatch_error>(context, role, " buffer is on GPU ", buffer.location,
                                ", communicator on GPU ", context.device);
}

NCCLPP_COLD inline void require_fp8(const connection& link, reduction_kind reduction,
                                    const error_context& context) {
  require_nccl(since::fp8, link.version, "reducing fp8", context);
  if (link.size == 1 && reduction == reduction_kind::premul_sum) {
    refuse<unsupported_error>(context, "NCCL needs two ranks or more for a premul_sum of fp8");
  }
  int major = 0;
  NCCLPP_CALL(link.api, context, cudaDeviceGetAttribute, &major, cudaDevAttrComputeCapabilityMajor,
              link.device);
  if (major >= 9) return;
  refuse<unsupported_error>(context, "reducing fp8 needs compute capability 9, and GPU ",
                            link.device, " has ", major);
}

/// Checks one call's arguments, and then submits it. Every check only compares integers.
///
/// On the way to `submit`, nothing that stays out of line gets the builder's address. So in a FLAT
/// function it lives in registers, and the call is written once, in the place where it is kept.
class call_builder {
 public:
  explicit call_builder(const call_request& request)
      : comm(checked(request.state, request.operation, request.where)), request_(request) {
    if (comm.watch && !comm.watch->usable()) comm.watch->throw_if_unusable(context());
    if (!stream_fits(comm, request.stream)) refuse_stream(comm, request.stream, context());
  }

  comm_state& comm;

  [[nodiscard]] error_context context() const noexcept {
    return comm.link->context(request_.operation, request_.where);
  }

  [[nodiscard]] stream_info stream() const noexcept { return stream_of(comm, request_.stream); }

  [[nodiscard]] std::size_t ranks() const noexcept { return static_cast<std::size_t>(comm.size); }

  /// Checks a root or peer, and returns whether it is this rank.
  bool with_rank(int rank, const char* role) {
    if (rank < 0 || rank >= comm.size) {
      refuse<rank_error>(context(), role, ' ', rank,
                         " is not among the communicator's ranks, 0 to ", comm.size - 1);
    }
    peer_ = rank;
    return rank == comm.rank;
  }

  /// Checks a buffer that this rank reads, and takes the element type from it.
  void reads(const memory_view& in) { uses(in, "input"); }

  /// Checks a buffer that this rank writes, and takes the element type from it.
  void writes(const memory_view& out) { writes_from(out, out); }

  void reads_and_writes(const memory_view& in, const memory_view& out) {
    reads(in);
    writes_from(in, out);
  }

  /// Checks that a buffer holds `shares` times `share` elements.
  void holds(const memory_view& buffer, const char* role, std::size_t share,
             std::size_t shares = 1) const {
    std::size_t needed = 0;
    if (!__builtin_mul_overflow(share, shares, &needed) && buffer.size == needed) return;
    refuse<size_error>(context(), role, " has ", buffer.size, " elements, and needs ", share,
                       shares == 1 ? "" : text(" for each of ", shares, " ranks"));
  }

  /// Checks that `part` is either apart from `whole`, or in place: at `offset` in it.
  void apart_or_at(const memory_view& part, const memory_view& whole, std::size_t offset) const {
    if (part.data == whole.at(offset) || !part.range().overlaps(whole.range())) return;
    if (part.size == whole.size) {
      refuse<overlap_error>(context(), "input and output overlap without being the same elements");
    }
    refuse<overlap_error>(context(),
                          "input and output overlap. In place, the smaller must start at element ",
                          offset, " of the larger, which is this rank's share");
  }

  void apart(const memory_view& in, const memory_view& out) const {
    if (!in.range().overlaps(out.range())) return;
    refuse<overlap_error>(context(),
                          "input and output overlap, and this call has no in-place form");
  }

  /// Checks the reduction against the elements of `in`. `op` must last until the call is submitted.
  void reduces(const reduction& op, const memory_view& in) {
    if (!allows(in.reductions, op.kind())) {
      refuse(context(), name_of(op.kind()), " makes no sense for the element type");
    }
    reduction_ = op.kind();
    if (reduction_ == reduction_kind::premul_sum) scales(op);
    if (is_fp8(type_)) require_fp8(*comm.link, reduction_, context());
  }

  /// Submits the call. `count` is in the caller's elements; `written` is the size of `out`.
  void submit(const void* in, void* out, std::size_t count, std::size_t written) const {
    if (open_group* const group = open_group::current()) {
      return group->add(request_.state,
                        [&](pending_call& call) { describe(call, in, out, count, written); });
    }
    pending_call call;
    describe(call, in, out, count, written);
    if (scale_ == nullptr) return issue_alone(comm, call);
    in_group([&call, &state = request_.state] {
      open_group::current()->add(state, [&](pending_call& kept) { kept = call; });
    });
  }

  /// Submits the call as the parts that `add_parts` gives with add_part.
  template <class AddParts>
  void submit_in_parts(void* out, std::size_t count, std::size_t written,
                       AddParts add_parts) const {
    in_group([&] {
      open_group::current()->add(request_.state, [&](pending_call& call) {
        describe(call, nullptr, out, count, written);
        call.composite = true;
      });
      add_parts();
    });
  }

  void add_part(call_kind kind, const void* in, void* out, std::size_t count, int peer) const {
    open_group::current()->add(request_.state, [&](pending_call& part) {
      describe(part, in, out, count, 0);
      part.kind = kind;
      part.peer = peer;
      part.part = true;
    });
  }

  void send_part(const void* in, std::size_t count, int to) const {
    add_part(call_kind::send, in, nullptr, count, to);
  }
  void recv_part(void* out, std::size_t count, int from) const {
    add_part(call_kind::recv, nullptr, out, count, from);
  }

  void in_group(function_ref<> body) const { run_group(comm.link->api, body, context()); }

 private:
  void uses(const memory_view& buffer, const char* role) {
    if (buffer.location != comm.device && buffer.location != anywhere) {
      check_misplaced(buffer, role, context());
    }
    if (buffer.typed) {
      type_ = buffer.type;
      lanes_ = buffer.lanes;
    } else if (!is_uneven(request_.kind)) {  // where a rank's share may well be nothing
      refuse<pointer_error>(context(), "the ", role, " is no_buffer, but this rank uses it");
    }
  }

  void writes_from(const memory_view& in, const memory_view& out) {
    uses(out, "output");
    if (!compatible(in, out)) check_compatible(in, out, context());
  }

  void scales(const reduction& op) {
    const auto& scaling = access::state(op);
    if (scaling.type != type_) {
      refuse(context(), "the factor is ", name_of(scaling.type), ", the elements ", name_of(type_));
    }
    if (scaling.location != anywhere && scaling.location != comm.device) {
      refuse<device_mismatch_error>(context(), "the factor is on GPU ", scaling.location,
                                    ", communicator on GPU ", comm.device);
    }
    scale_ = &scaling.factor;
  }

  void describe(pending_call& call, const void* in, void* out, std::size_t count,
                std::size_t written) const noexcept {
    call.count = count * lanes_;
    call.where = request_.where;
    call.peer = peer_;
    call.kind = request_.kind;
    call.type = type_;
    call.reduction = reduction_;
    call.in = in;
    call.out = out;
    call.out_bytes = written * lanes_ * size_of(type_);
    call.stream = stream();
    if (scale_ != nullptr) call.scale = *scale_;
  }

  const call_request& request_;
  int peer_ = -1;
  datatype type_ = datatype::uint8;
  std::size_t lanes_ = 1;
  reduction_kind reduction_ = reduction_kind::none;
  const factor* scale_ = nullptr;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
