#pragma once

/// \file
/// What an arena and a window have in common: memory of one size on every rank, registered with
/// NCCL and listed in comm_state::regions.

#include <ncclpp/collectives/registration.hpp>
#include <ncclpp/cuda/device_buffer.hpp>
#include <ncclpp/detail/call/signals.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Every allocation of an arena starts at a multiple of this, as one from cudaMalloc does.
inline constexpr std::size_t arena_alignment = 256;

constexpr std::size_t arena_padding(std::size_t end) noexcept {
  return (arena_alignment - end % arena_alignment) % arena_alignment;
}

/// Where some memory lies in an arena or window. For the same allocation, all ranks get the same.
struct arena_place {
  std::uint32_t arena = 0;  ///< memory_region::number, or 0 if it lies in none.
  std::size_t offset = 0;   ///< In bytes.
  /// How many of the bytes behind it belong to no allocation, so that a call may overwrite them.
  /// They reach up to the next allocation, and are a multiple of any datatype's size if the memory
  /// ends at one. It is 0 unless the memory ends where an allocation does.
  std::size_t padding = 0;
};

/// Looks among the arenas and windows of `comm` for one that holds all of `memory`.
inline arena_place find_in_arena(comm_state& comm, byte_range memory) {
  const std::lock_guard lock{comm.regions.mutex};
  const memory_region* const region = comm.regions.find(memory);
  if (region == nullptr) return {};
  const std::size_t end = memory.end - region->range.begin;
  arena_place found{region->number, memory.begin - region->range.begin};
  for (const std::size_t each : region->ends) {
    if (each == end) found.padding = arena_padding(end);
  }
  return found;
}

/// Puts a step that never reaches NCCL among the collectives that the ranks compare.
inline void compare_with_peers(comm_state& comm, call_kind kind, const memory_view& elements,
                               std::uint32_t place, call_site where) {
  if (comm.owner == nullptr) return;
  pending_call call = call_without_data(kind, where);
  call.count = elements.size * elements.lanes;
  call.type = elements.type;
  call.place = place;
  comm.owner->note(comm, call);
}

/// Drops an owner's share of `state`, whose destructor waits for all calls of its communicator. An
/// owner that work::keep has held must not wait for later ones, and leaves its state until they
/// end.
template <class State>
void drop_behind_calls(std::shared_ptr<State> state) noexcept {
  const bool postponed = current_thread.group != nullptr || current_thread.capture != nullptr;
  if (state && current_thread.defers_frees && !postponed) {
    comm_state& comm = *state->shared_comm();
    try {
      if (comm.owner != nullptr && comm.usable()) comm.owner->keep(comm, until_idle, state);
    } catch (const std::bad_alloc&) {
      // Then it waits.
    }
  }
  drop_when_unused(std::move(state));
}

/// The constructor is a collective. The destructor waits for the communicator's work.
template <class Api>
class symmetric_memory {
 public:
  /// `kind` is that of an arena or a window, and `elements` gives only the type and the size.
  symmetric_memory(const communicator_base& comm, call_kind kind, const memory_view& elements,
                   call_site where)
      : comm_(access::state(comm)) {
    const error_context context =
        checked(comm_, name_of(kind), where).context(name_of(kind), where);
    comm_->throw_if_unusable(context);
    refuse_inside_group(context);
    const bool is_window = kind == call_kind::window;
    if (is_window) require_nccl(register_window_call.since, comm_->version, "a window", context);
    const std::size_t bytes = checked_bytes(elements.size, elements.element_size(), context);
    if (bytes == 0) refuse<size_error>(context, "it cannot be empty");

    // Once NCCL has registered it, another rank's kernel may write to it.
    memory_ = {device{comm_->device}, bytes + arena_padding(bytes), memory_kind::nccl, where};
    const basic_stream<Api> own{device{comm_->device}, stream_priority::normal, where};
    fill_zero(memory_, own, where);
    own.synchronize(where);

    compare_with_peers(*comm_, kind, elements, 0, where);
    const bool abortable = why_abort_cannot_free(*comm_, context) == nullptr;
    if (abortable || is_window) {
      const window_kind chosen = abortable ? window_kind::symmetric : window_kind::plain;
      window_ = registration_.emplace(comm.register_window(memory_, chosen, where)).native();
      symmetric_ = abortable && window_ != nullptr;
    }
    // NCCL makes no window where the ranks cannot map each other's memory.
    if (window_ == nullptr) (void)registration_.emplace(comm.register_buffer(memory_, where));
    if (is_window && window_ != nullptr) set_up_signals(*comm_, context);

    region_.range = {memory_.data(), memory_.size()};
    region_.takes_puts = is_window;
    const std::unique_lock lock = lock_regions();
    region_.number = ++comm_->regions.made;
    region_.next = comm_->regions.first.exchange(&region_);
  }

  symmetric_memory(const symmetric_memory&) = delete;
  symmetric_memory& operator=(const symmetric_memory&) = delete;

  ~symmetric_memory() {
    const std::unique_lock lock = lock_regions();
    memory_region* before = comm_->regions.first;
    if (before == &region_) comm_->regions.first = region_.next;
    for (; before != nullptr; before = before->next) {
      if (before->next == &region_) before->next = region_.next;
    }
  }

  [[nodiscard]] comm_state& comm() const noexcept { return *comm_; }
  [[nodiscard]] const shared_state& shared_comm() const noexcept { return comm_; }
  [[nodiscard]] std::byte* data() noexcept { return memory_.data(); }
  [[nodiscard]] const memory_region& region() const noexcept { return region_; }
  /// The ncclWindow_t, or null if NCCL has made none.
  [[nodiscard]] void* window() const noexcept { return window_; }
  [[nodiscard]] bool symmetric() const noexcept { return symmetric_; }

  /// Where the newest allocation ends.
  [[nodiscard]] std::size_t end() const noexcept { return ends_.empty() ? 0 : ends_.back(); }

  void add_allocation(std::size_t end) {
    const std::lock_guard lock{comm_->regions.mutex};
    ends_.push_back(end);
    region_.ends = {ends_.data(), ends_.size()};
  }

 private:
  /// For changing the list. The calls so far must first get their places from it as it is.
  [[nodiscard]] std::unique_lock<std::mutex> lock_regions() const noexcept {
    if (comm_->owner != nullptr) comm_->owner->flush(*comm_);
    return std::unique_lock{comm_->regions.mutex};
  }

  shared_state comm_;
  device_buffer<std::byte, Api> memory_;
  std::optional<registration> registration_;
  void* window_ = nullptr;
  bool symmetric_ = false;
  memory_region region_;
  std::vector<std::size_t> ends_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
