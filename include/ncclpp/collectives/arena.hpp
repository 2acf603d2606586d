#pragma once

/// \file
/// Wraps `ncclMemAlloc`, and `ncclCommWindowRegister` or `ncclCommRegister`.

#include <ncclpp/detail/call/symmetric_memory.hpp>

NCCLPP_BEGIN_NAMESPACE

/// GPU memory on which a communicator's calls are fastest. Every rank makes the same allocations
/// from it, which so have the same offsets. Move-only; one thread may use it at a time.
///
/// Its spans are valid while it lives. The destructor waits for the communicator's work under the
/// deadline, and then for the GPU, as cudaFree does. It may outlive an owning communicator.
template <class Api = linked_api>
class basic_arena {
 public:
  /// Each allocation starts at the next multiple of this many bytes.
  static constexpr std::size_t alignment = detail::arena_alignment;

  /// An empty arena, to assign to.
  basic_arena() noexcept = default;

  /// A collective: every rank passes the same `bytes`. It blocks under the deadline, so it cannot
  /// be in a group, and each rank of a team needs a thread. Throws out_of_memory_error, size_error
  /// for no bytes, and the communicator's failure.
  basic_arena(const communicator_base& comm, std::size_t bytes,
              call_site where = call_site::current())
      : state_(new state{comm, call_kind::arena, detail::memory_view{nullptr, bytes}, where}),
        capacity_(bytes) {}

  /// \cond
  basic_arena(basic_arena&& other) noexcept
      : state_(std::move(other.state_)), capacity_(std::exchange(other.capacity_, 0)) {}
  basic_arena& operator=(basic_arena&& other) noexcept {
    basic_arena taken{std::move(other)};
    state_.swap(taken.state_);
    std::swap(capacity_, taken.capacity_);
    return *this;
  }
  ~basic_arena() { detail::drop_behind_calls(std::move(state_)); }
  /// \endcond

  /// The next `count` elements, whose bytes are zero. It does not block, but counts as a
  /// collective: ranks that differ in the count, the type or the order of calls get a
  /// call_mismatch_error, as they do for any other. Throws out_of_memory_error if they do not fit,
  /// which changes nothing, size_error, and the communicator's failure.
  template <class T>
  [[nodiscard]] device_span<T> allocate(std::size_t count, call_site where = call_site::current()) {
    static_assert(detail::is_element<T> && alignof(T) <= alignment,
                  "ncclpp: the element type must be trivially copyable, and aligned to at most "
                  "256 bytes");
    if (!state_) detail::refuse({"allocate", where}, "the arena is empty or was moved from");
    detail::comm_state& comm = state_->comm();
    const error_context context = comm.context("allocate", where);
    comm.throw_if_unusable(context);
    const std::size_t bytes = detail::checked_bytes(count, sizeof(T), context);
    const std::size_t offset = used();
    if (bytes > capacity_ - offset) {
      throw out_of_memory_error(detail::text(detail::heading(context), bytes,
                                             " bytes do not fit in the arena, which has ",
                                             capacity_ - offset, " of ", capacity_, " left"),
                                context, cudaErrorMemoryAllocation);
    }
    T* const data = reinterpret_cast<T*>(state_->data() + offset);
    const detail::memory_view elements = detail::view_of_elements(data, count);
    detail::compare_with_peers(comm, call_kind::allocate, elements,
                               state_->region().place_of(elements.range().begin), where);
    if (bytes != 0) state_->add_allocation(offset + bytes);
    return detail::access::construct<device_span<T>>(detail::known_location{comm.device}, data,
                                                     count);
  }

  /// The number of bytes that it was made with.
  [[nodiscard]] std::size_t capacity() const noexcept { return capacity_; }

  /// How many of them are taken, padding included.
  [[nodiscard]] std::size_t used() const noexcept {
    const std::size_t end = state_ ? state_->end() : 0;
    const std::size_t padded = end + detail::arena_padding(end);
    return padded < capacity_ ? padded : capacity_;
  }

  /// Whether it is a symmetric window. It is one if the ranks can map each other's memory, and an
  /// abort can free all of NCCL's calls on it. Otherwise it is a registered buffer.
  [[nodiscard]] bool symmetric() const noexcept { return state_ && state_->symmetric(); }

 private:
  using state = detail::symmetric_memory<Api>;

  std::shared_ptr<state> state_;
  std::size_t capacity_ = 0;
};

/// basic_arena for the linked libraries.
using arena = basic_arena<>;

NCCLPP_END_NAMESPACE
