#pragma once

/// \file
/// Wraps a group of `ncclAllReduce` or `ncclBroadcast` calls, between two launches of a kernel that
/// copies the small tensors to scratch memory and back.

#include <ncclpp/detail/call/prepared_bucket.hpp>

NCCLPP_BEGIN_NAMESPACE

/// Tensors of any sizes and types that a communicator all-reduces or broadcasts in one call, in
/// place. Every rank adds the same sizes and types in the same order. Move-only; one thread may use
/// it at a time.
///
///     nc::bucket gradients{comm};
///     for (auto& layer : layers) gradients.add(layer.gradient);
///     comm.all_reduce(gradients, nc::sum);
///
/// It refers to its tensors, and owns the scratch memory into which it packs the small ones. If it
/// has any, the destructor waits for the GPU, as that of a device_buffer does. A graph from
/// `capture` keeps what it needs, and a graph of the program's own needs the bucket to live.
template <class Api = linked_api>
class basic_bucket {
 public:
  /// A bucket of no communicator, to assign to.
  basic_bucket() noexcept = default;

  /// An empty bucket for the calls of `comm`. This is no collective. The first on a GPU loads a
  /// kernel, and for that waits for the calls there. Throws cuda_error if the kernel cannot be
  /// loaded, and the communicator's failure.
  explicit basic_bucket(const communicator_base& comm, call_site where = call_site::current()) {
    const detail::shared_state& shared = detail::access::state(comm);
    const error_context context = detail::checked(shared, "bucket", where).context("bucket", where);
    shared->throw_if_unusable(context);
    state_.reset(new state);
    state_->resources.reset(new detail::bucket_resources<Api>{shared, context});
  }

  /// \cond
  basic_bucket(basic_bucket&&) noexcept = default;
  basic_bucket& operator=(basic_bucket&& other) noexcept {
    basic_bucket taken{std::move(other)};
    state_.swap(taken.state_);
    return *this;
  }
  ~basic_bucket() { detail::drop_when_unused(std::move(state_)); }
  /// \endcond

  /// Appends a tensor, which is any writable buffer and must outlive the bucket's calls. It may
  /// allocate scratch memory, so that no call has to. Throws overlap_error if it overlaps an
  /// earlier one, another usage_error as a call would, and out_of_memory_error. Nothing has then
  /// changed.
  template <class Data, detail::if_buffer<Data> = 0>
  void add(Data&& tensor, call_site where = call_site::current()) {
    detail::check_output<Data>();
    if (!state_) detail::refuse({"bucket::add", where}, no_communicator);
    const error_context context = state_->resources->comm->context("bucket::add", where);
    add_view(detail::view_of(tensor, context), context);
  }

  /// The number of tensors.
  [[nodiscard]] std::size_t size() const noexcept { return state_ ? state_->tensors.size() : 0; }

  /// Whether it has none.
  [[nodiscard]] bool empty() const noexcept { return size() == 0; }

 private:
  friend communicator_base;

  static constexpr const char* no_communicator =
      "the bucket was moved from, or was not made for a communicator";

  struct entry : detail::bucket_tensor {};

  /// Stands for all the tensors that take the same reductions.
  struct sample {
    detail::memory_view view;
  };

  struct state {
    std::shared_ptr<detail::bucket_resources<Api>> resources;
    std::vector<entry> tensors;
    std::vector<sample> samples;
    detail::lean_vector<detail::byte_range> ranges;  // By address.
    detail::plan_bounds bounds;
    std::shared_ptr<detail::prepared_bucket<Api>> prepared;  // Null until the next call.
  };

  void add_view(const detail::memory_view& view, const error_context& context) {
    state& self = *state_;
    detail::comm_state& comm = *self.resources->comm;
    comm.throw_if_unusable(context);
    if (!view.typed) detail::refuse<pointer_error>(context, "no_buffer is no tensor");
    if (view.location != comm.device && view.location != detail::anywhere) {
      detail::check_misplaced(view.location, view.size, "added", context);
    }
    detail::check_compatible(view, view, context);
    const detail::byte_range range = view.range();
    const auto later = std::partition_point(self.ranges.begin(), self.ranges.end(),
                                            [&](auto known) { return known.end <= range.begin; });
    if (later != self.ranges.end() && later->overlaps(range)) refuse_overlap(range, context);

    const entry added{{static_cast<char*>(view.data), view.bytes(), view.type,
                       detail::find_in_arena(comm, range)}};
    detail::plan_bounds bounds = self.bounds;
    bounds.add(added.bytes, added.place.padding);
    if (bounds.may_pack()) {
      self.resources->scratch.reserve(bounds.scratch_bytes(), context);
      self.resources->pieces.reserve(bounds.pieces() * sizeof(detail::copy_piece), context);
    }
    const bool is_new = std::none_of(self.samples.begin(), self.samples.end(), [&](auto& known) {
      return known.view.type == view.type && known.view.reductions == view.reductions;
    });
    if (is_new) self.samples.reserve(self.samples.size() + 1);
    self.tensors.push_back(added);
    try {
      if (added.bytes != 0) self.ranges.insert(later, range);
    } catch (...) {
      self.tensors.pop_back();
      throw;
    }
    if (is_new) self.samples.push_back({view});
    self.bounds = bounds;
    detail::drop_when_unused(std::move(self.prepared));
  }

  [[noreturn]] void refuse_overlap(detail::byte_range range, const error_context& context) const {
    const std::vector<entry>& tensors = state_->tensors;
    std::size_t index = 0;
    while (!range.overlaps(detail::byte_range{tensors[index].data, tensors[index].bytes})) ++index;
    detail::refuse<overlap_error>(context, "tensor ", tensors.size(), " overlaps tensor ", index);
  }

  /// Refuses a call that this bucket cannot make.
  void check(const detail::call_builder& call) const {
    if (!state_) detail::refuse(call.context(), no_communicator);
    if (!detail::is_same_communicator(*state_->resources->comm, call.comm())) {
      detail::refuse(call.context(), "the bucket was made for another communicator");
    }
    if (detail::in_raw_group()) {
      detail::refuse(call.context(),
                     "a bucket is unpacked when its group ends, which ncclpp cannot see of the "
                     "program's own ncclGroupStart. Use ncclpp::group");
    }
  }

  void submit(detail::call_builder& call, bool reads, bool writes) const {
    auto& prepared = state_->prepared;
    if (!prepared) {
      prepared.reset(
          new detail::prepared_bucket<Api>{state_->resources, state_->tensors, state_->ranges});
    }
    prepared->prepare_stream(call.stream(), call.context());
    if (detail::current_thread.capture != nullptr) {
      detail::current_thread.capture->add([kept = prepared] {});
    }
    const detail::byte_range all = prepared->memory();
    const detail::byte_range none;
    call.uses_tensors(prepared->type(), {reads ? all : none, writes ? all : none});
    const bool needs_steps =
        prepared->launch().pieces.size() != 0 || detail::open_group::current() != nullptr;
    call.in_group([&] {
      call.submit(&prepared->launch(), nullptr, prepared->count());
      if (needs_steps) detail::open_group::current()->add_steps(detail::bucket_steps);
    });
  }

  std::shared_ptr<state> state_;
};

/// basic_bucket for the linked libraries.
using bucket = basic_bucket<>;

template <class Api>
void communicator_base::all_reduce(const basic_bucket<Api>& tensors, const reduction& op,
                                   const detail::optional_stream& stream, call_site where) const {
  detail::call_builder call{state_, detail::bucket_all_reduce_call, stream, where};
  tensors.check(call);
  for (const auto& each : tensors.state_->samples) {
    call.reads(each.view);
    call.reduces(op, each.view);
  }
  tensors.submit(call, /*reads=*/true, /*writes=*/true);
}

template <class Api>
void communicator_base::broadcast(const basic_bucket<Api>& tensors, int root,
                                  const detail::optional_stream& stream, call_site where) const {
  detail::call_builder call{state_, detail::bucket_broadcast_call, stream, where};
  tensors.check(call);
  const bool is_root = call.set_peer(root, "root");
  tensors.submit(call, /*reads=*/is_root, /*writes=*/!is_root);
}

NCCLPP_END_NAMESPACE
