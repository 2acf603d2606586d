#pragma once

/// \file
/// The first step of a call: checking its arguments.

#include <ncclpp/detail/call/group_scope.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The optional stream argument of a call: anything that converts to a stream_ref, or nothing.
class optional_stream {
 public:
  // NOLINTNEXTLINE(modernize-use-equals-default): `{}` would then zero all of it on every call.
  optional_stream() noexcept {}

  template <class Stream, std::enable_if_t<std::is_convertible_v<Stream, stream_ref>, int> = 0>
  optional_stream(Stream&& stream) : stream_(info_of(std::forward<Stream>(stream))) {}

  /// The reverse of get().
  static optional_stream from(const stream_info* given) noexcept {
    optional_stream made;
    if (given != nullptr) made.stream_ = *given;
    return made;
  }

  explicit operator bool() const noexcept { return stream_.has_value(); }

  /// Null if none was given. A caller that passes this on need not make the default argument.
  [[nodiscard]] const stream_info* get() const noexcept { return stream_ ? &*stream_ : nullptr; }

  /// The stream given, or else the communicator's own. Refuses one that `comm` cannot use.
  [[nodiscard]] const stream_info& on(const comm_state& comm, const char* operation,
                                      call_site where) const {
    const stream_info& chosen = stream_ ? *stream_ : comm.stream;
    if (chosen.device != comm.device) check_foreign(chosen, comm.context(operation, where));
    return chosen;
  }

 private:
  static stream_info info_of(stream_ref stream) noexcept { return access::state(stream); }

  NCCLPP_COLD static void check_foreign(const stream_info& stream, const error_context& context) {
    if (stream.handle == nullptr) {
      refuse(context, "a borrowed communicator has no stream of its own; pass one");
    }
    if (stream.device < 0) return;
    refuse<device_mismatch_error>(context, "stream is on GPU ", stream.device,
                                  ", communicator on GPU ", context.device);
  }

  std::optional<stream_info> stream_;
};

NCCLPP_COLD inline void check_misplaced(int location, std::size_t size, const char* role,
                                        const error_context& context) {
  check_not_moved(location, text("the ", role).c_str(), context);
  if (size == 0) return;
  refuse<device_mismatch_error>(context, role, " buffer is on GPU ", location,
                                ", communicator on GPU ", context.device);
}

NCCLPP_COLD inline void require_fp8(const comm_state& comm, reduction_kind reduction,
                                    const error_context& context) {
  require_nccl(since::fp8, comm.version, "reducing fp8", context);
  if (comm.size == 1 && reduction == reduction_kind::premul_sum) {
    refuse<unsupported_error>(context, "NCCL needs two ranks or more for a premul_sum of fp8");
  }
  int major = 0;
  NCCLPP_CALL(comm.api, context, cudaDeviceGetAttribute, &major, cudaDevAttrComputeCapabilityMajor,
              comm.device);
  if (major >= 9) return;
  refuse<unsupported_error>(context, "reducing fp8 needs compute capability 9, and GPU ",
                            comm.device, " has ", major);
}

/// Says that the newest call of the open group also uses `memory`, in a part that launches nothing.
inline void store_memory_use(const shared_state& comm, const memory_access& memory,
                             const stream_info& stream, call_site where) {
  pending_call use = call_without_data(call_kind::wait, where);
  use.part = true;
  use.launch = launch_nothing;
  use.memory = memory;
  use.set_stream(stream);
  open_group& group = *open_group::current();
  use.order = group.size();
  group.calls_for(comm, stream.handle).append(stream.handle) = use;
}

/// A factor in GPU memory is read too.
NCCLPP_COLD inline void store_factor(const shared_state& comm, const factor& scale,
                                     const stream_info& stream, call_site where) {
  if (!scale.on_device) return;
  const void* address = nullptr;
  std::memcpy(&address, scale.bytes, sizeof address);
  store_memory_use(comm, {{address, 1}, {}}, stream, where);
}

/// Submits a call in a group of its own, which a premul_sum needs: see launch_with_helpers.
NCCLPP_COLD inline void submit_in_group(const shared_state& comm, pending_call& call,
                                        const stream_info& stream) {
  const auto store = [&] {
    open_group& group = *open_group::current();
    call.order = group.next_order();
    group.calls_for(comm, call.stream_handle).append(call.stream_handle) = call;
    store_factor(comm, call.scale, stream, call.where);
  };
  run_group(comm->api, store, call.where);
}

/// Checks the arguments of one call, and then submits it. The checks only compare integers.
///
/// Nothing between the constructor and submit() passes the builder's address to a function that is
/// not inlined. So in a FLAT function it lives in registers, and most checks fold into constants.
class call_builder {
 public:
  /// `operation` names the call in errors, if the descriptor's name is not the one to use.
  call_builder(const shared_state& state, const call_descriptor& descriptor,
               const optional_stream& stream, call_site where, const char* operation = nullptr)
      : state_(state),
        descriptor_(descriptor),
        operation_(operation != nullptr ? operation : name_of(descriptor.kind)),
        where_(where),
        comm_(checked(state, operation_, where)),
        stream_(usable_stream(stream)) {}

  [[nodiscard]] comm_state& comm() const noexcept { return comm_; }
  [[nodiscard]] const stream_info& stream() const noexcept { return stream_; }
  [[nodiscard]] error_context context() const noexcept { return comm_.context(operation_, where_); }
  [[nodiscard]] std::size_t rank() const noexcept { return static_cast<std::size_t>(comm_.rank); }
  [[nodiscard]] std::size_t ranks() const noexcept { return static_cast<std::size_t>(comm_.size); }

  /// Whether the NCCL in use has the descriptor's C call.
  [[nodiscard]] bool nccl_has_it() const noexcept { return comm_.version >= descriptor_.since; }

  template <class B>
  [[nodiscard]] memory_view view(B& buffer) const {
    return view_of(buffer, context());
  }

  /// Checks a root or peer, and returns whether it is this rank.
  bool set_peer(int rank, const char* role) {
    if (rank < 0 || rank >= comm_.size) {
      refuse<rank_error>(context(), role, ' ', int{rank},
                         " is not among the communicator's ranks, 0 to ", comm_.size - 1);
    }
    peer_ = rank;
    return rank == comm_.rank;
  }

  /// Checks a buffer that this rank reads, and takes the element type from it.
  void reads(const memory_view& in) {
    uses(in, "input");
    memory_.read = in.range();
  }

  /// Checks a buffer that this rank writes, and takes the element type from it.
  void writes(const memory_view& out) { writes_from(out, out); }

  void reads_and_writes(const memory_view& in, const memory_view& out) {
    reads(in);
    writes_from(in, out);
  }

  /// For a bucket, whose tensors were checked as they were added.
  void uses_tensors(datatype type, const memory_access& memory) noexcept {
    type_ = type;
    lanes_ = 1;
    memory_ = memory;
  }

  /// For a call whose output already holds the result.
  void writes_nothing() noexcept { memory_.written = {}; }

  /// Checks that a buffer holds `shares` times `share` elements.
  void check_size(const memory_view& buffer, const char* role, std::size_t share,
                  std::size_t shares = 1) const {
    std::size_t needed = 0;
    if (!__builtin_mul_overflow(share, shares, &needed) && buffer.size == needed) return;
    wrong_size(context(), role, buffer.size, share, shares);
  }

  /// Checks that `part` either does not overlap `whole`, or starts at element `offset` of it, which
  /// is NCCL's in-place form.
  void check_in_place(const memory_view& part, const memory_view& whole, std::size_t offset) const {
    if (part.data == whole.at(offset) || !part.range().overlaps(whole.range())) return;
    wrong_overlap(context(), part.size == whole.size, offset);
  }

  void check_no_overlap(const memory_view& in, const memory_view& out) const {
    if (!in.range().overlaps(out.range())) return;
    refuse<overlap_error>(context(),
                          "input and output overlap, and this call has no in-place form");
  }

  /// Checks the reduction against the elements of `in`.
  void reduces(const reduction& op, const memory_view& in) {
    if (!allows(in.reductions, op.kind())) {
      refuse(context(), name_of(op.kind()), " makes no sense for the element type");
    }
    reduction_ = op.kind();
    if (reduction_ == reduction_kind::premul_sum) scales(op);
    if (is_fp8(type_)) require_fp8(comm_, reduction_, context());
  }

  /// Stores the call in the open group, or else submits it now. The arguments are those of NCCL's
  /// C call, but `count` is in the caller's elements. Throws unsupported_error if NCCL lacks it.
  void submit(const void* in, void* out, std::size_t count) const {
    if (descriptor_.since != since::supported && !nccl_has_it()) {
      require_nccl(descriptor_.since, comm_.version, operation_, context());
    }
    // An empty collective does nothing, but an empty send still pairs with its receive.
    const bool empty = count == 0 && is_collective(descriptor_.kind) && has_data(descriptor_.kind);
    const launch_function launch = empty ? launch_nothing : descriptor_.launch;
    const bool scaled = reduction_ == reduction_kind::premul_sum;
    if (open_group* const group = scaled ? nullptr : open_group::current()) {
      store_in_group(*group, descriptor_.kind, launch, in, out, count, peer_);
      return;
    }
    pending_call call;
    describe(call, descriptor_.kind, launch, in, out, count, peer_);
    if (!scaled) return comm_.ops.submit(comm_, {&call, 1}, nullptr);
    submit_in_group(state_, call, stream_);
  }

  /// Submits the call as a group of the parts that `add_parts` adds. See noted_call.
  void submit_in_parts(const void* in, void* out, std::size_t count,
                       function_ref<void()> add_parts) const {
    in_group([&] {
      store_in_group(*open_group::current(), descriptor_.kind, launch_nothing, in, out, count,
                     peer_);
      add_parts();
      if (reduction_ == reduction_kind::premul_sum) store_factor(state_, scale_, stream_, where_);
    });
  }

  void add_part(const call_descriptor& what, const void* in, void* out, std::size_t count,
                int peer) const {
    pending_call& part =
        store_in_group(*open_group::current(), what.kind, count == 0 ? launch_nothing : what.launch,
                       in, out, count, peer);
    part.part = true;
    part.memory = {};  // The collective's own record covers the buffers.
  }

  void in_group(function_ref<void()> body) const { run_group(comm_.api, body, where_); }

 private:
  const stream_info& usable_stream(const optional_stream& stream) const {
    if (!comm_.usable()) comm_.throw_if_unusable(context());
    const stream_info& chosen = stream.on(comm_, operation_, where_);
    if (NCCLPP_UNLIKELY(current_thread.capture != nullptr) && !stream) {
      comm_.ops.require_captured(comm_, context());
    }
    return chosen;
  }

  void uses(const memory_view& buffer, const char* role) {
    if (buffer.location != comm_.device && buffer.location != anywhere) {
      check_misplaced(buffer.location, buffer.size, role, context());
    }
    if (buffer.typed) {
      type_ = buffer.type;
      lanes_ = buffer.lanes;
    } else if (!is_uneven(descriptor_.kind)) {  // In an uneven call, a share may be nothing.
      refuse<pointer_error>(context(), "the ", role, " is no_buffer, but this rank uses it");
    }
  }

  void writes_from(const memory_view& in, const memory_view& out) {
    uses(out, "output");
    if (!compatible(in, out)) check_compatible(memory_view{in}, memory_view{out}, context());
    memory_.written = out.range();
  }

  void scales(const reduction& op) {
    const auto& scaling = access::state(op);
    if (scaling.type != type_) {
      refuse(context(), "the factor is ", name_of(scaling.type), ", the elements ", name_of(type_));
    }
    if (scaling.location != anywhere && scaling.location != comm_.device) {
      refuse<device_mismatch_error>(context(), "the factor is on GPU ", int{scaling.location},
                                    ", communicator on GPU ", comm_.device);
    }
    scale_ = scaling.factor;
  }

  [[noreturn]] NCCLPP_COLD static void wrong_size(const error_context& context, const char* role,
                                                  std::size_t size, std::size_t share,
                                                  std::size_t shares) {
    refuse<size_error>(context, role, " has ", size, " elements, and needs ", share,
                       shares == 1 ? "" : text(" for each of ", shares, " ranks"));
  }

  [[noreturn]] NCCLPP_COLD static void wrong_overlap(const error_context& context, bool same_size,
                                                     std::size_t offset) {
    if (same_size) {
      refuse<overlap_error>(context, "input and output overlap without being the same elements");
    }
    refuse<overlap_error>(context,
                          "input and output overlap. In place, the smaller must start at element ",
                          offset, " of the larger, which is this rank's share");
  }

  pending_call& store_in_group(open_group& group, call_kind kind, launch_function launch,
                               const void* in, void* out, std::size_t count, int peer) const {
    group_calls& calls = group.calls_for(state_, stream_.handle);
    pending_call& call = calls.append(stream_.handle);
    describe(call, kind, launch, in, out, count, peer);
    call.order = group.next_order();
    if (is_transfer(kind) && !is_one_sided(kind) && peer == comm_.rank) {
      calls.note_self_transfer(kind == call_kind::send, count * lanes_ * size_of(type_));
    }
    return call;
  }

  void describe(pending_call& call, call_kind kind, launch_function launch, const void* in,
                void* out, std::size_t count, int peer) const noexcept {
    call.reset(kind, count * lanes_, type_, peer, where_);
    call.launch = launch;
    call.in = in;
    call.out = out;
    call.memory = memory_;
    if (reduction_ != reduction_kind::none) {
      call.reduction = reduction_;
      call.nccl_type = static_cast<ncclDataType_t>(type_);
      // With one rank every reduction is a copy, and NCCL would fail an average of fp8.
      const bool built_in = reduction_ != reduction_kind::premul_sum && comm_.size > 1;
      call.nccl_op = built_in ? static_cast<ncclRedOp_t>(reduction_) : ncclSum;
    }
    call.set_stream(stream_);
    if (NCCLPP_UNLIKELY(reduction_ == reduction_kind::premul_sum ||
                        stream_.handle == cudaStreamPerThread) &&
        launch != launch_nothing) {
      call.plain_launch = std::exchange(call.launch, comm_.ops.launch_with_helpers);
      call.scale = scale_;
    }
  }

  const shared_state& state_;
  const call_descriptor& descriptor_;
  const char* const operation_;
  const call_site where_;
  comm_state& comm_;
  const stream_info& stream_;
  int peer_ = -1;
  datatype type_ = datatype::uint8;
  std::size_t lanes_ = 1;
  memory_access memory_;
  reduction_kind reduction_ = reduction_kind::none;
  factor scale_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
