#pragma once

#include <ncclpp/cuda/device_span.hpp>
#include <ncclpp/cuda/stream.hpp>
#include <ncclpp/detail/cuda/allocation.hpp>

#include <algorithm>
#include <initializer_list>

NCCLPP_BEGIN_NAMESPACE

/// Owns an array in page-locked host memory, which the host, copies and every GPU's collectives
/// can use. Move-only; a moved-from buffer is refused with usage_error. The constructors throw
/// out_of_memory_error, size_error and cuda_error. The destructor waits as device_buffer's does.
template <class T, class Api = linked_api>
class pinned_buffer {
  static_assert(detail::is_element<T> && !std::is_const_v<T>,
                "ncclpp: the element type must be trivially copyable and not const");

 public:
  /// `T`.
  using value_type = T;

  /// An empty buffer.
  pinned_buffer() noexcept = default;

  /// `count` uninitialised elements. CUDA makes a context on the current GPU if it has none.
  explicit pinned_buffer(std::size_t count, call_site where = call_site::current())
      : pinned_buffer(device::current<Api>(where), count, where) {}

  /// The same, through the context of the GPU given.
  pinned_buffer(device through, std::size_t count, call_site where = call_site::current())
      : device_(through.index()) {
    const error_context context{"pinned_buffer", where, -1, device_};
    const std::size_t bytes = detail::checked_bytes(count, sizeof(T), context);
    data_ = static_cast<T*>(detail::allocate_pinned(cuda(), through, bytes, context));
    size_ = count;
  }

  /// A copy of `host`.
  explicit pinned_buffer(const std::vector<T>& host, call_site where = call_site::current())
      : pinned_buffer(host.size(), where) {
    std::copy(host.begin(), host.end(), data_);
  }

  /// The same, through the context of the GPU given.
  pinned_buffer(device through, const std::vector<T>& host, call_site where = call_site::current())
      : pinned_buffer(through, host.size(), where) {
    std::copy(host.begin(), host.end(), data_);
  }

  /// A copy of `values`, through the context of the GPU given.
  pinned_buffer(device through, std::initializer_list<T> values,
                call_site where = call_site::current())
      : pinned_buffer(through, std::vector<T>(values), where) {}

  /// Takes over memory from cudaHostAlloc or cudaMallocHost. Throws pointer_error for any other.
  [[nodiscard]] static pinned_buffer adopt(T* data, std::size_t count,
                                           call_site where = call_site::current()) {
    pinned_buffer made;
    if (data == nullptr && count == 0) return made;
    made.device_ = detail::pinned_through(cuda(), data, {"pinned_buffer::adopt", where});
    detail::watch_for_fork();
    made.data_ = data;
    made.size_ = count;
    return made;
  }

  /// \cond
  pinned_buffer(pinned_buffer&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)),
        size_(std::exchange(other.size_, 0)),
        device_(other.device_),
        location_(std::exchange(other.location_, detail::moved_from)) {}
  pinned_buffer& operator=(pinned_buffer&& other) noexcept {
    pinned_buffer taken{std::move(other)};
    std::swap(data_, taken.data_);
    std::swap(size_, taken.size_);
    std::swap(device_, taken.device_);
    std::swap(location_, taken.location_);
    return *this;
  }
  ~pinned_buffer() {
    if (data_ != nullptr) detail::free_pinned(cuda(), device_, data_, size_bytes());
  }
  /// \endcond

  /// @{
  /// As for a vector.
  /// Wait for the streams that use the elements before touching them.
  [[nodiscard]] T* data() noexcept { return data_; }
  [[nodiscard]] const T* data() const noexcept { return data_; }
  [[nodiscard]] T* native() noexcept { return data_; }
  [[nodiscard]] const T* native() const noexcept { return data_; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] std::size_t size_bytes() const noexcept { return size_ * sizeof(T); }
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }
  [[nodiscard]] T& operator[](std::size_t i) noexcept { return data_[i]; }
  [[nodiscard]] const T& operator[](std::size_t i) const noexcept { return data_[i]; }
  [[nodiscard]] T* begin() noexcept { return data_; }
  [[nodiscard]] const T* begin() const noexcept { return data_; }
  [[nodiscard]] T* end() noexcept { return data_ + size_; }
  [[nodiscard]] const T* end() const noexcept { return data_ + size_; }
  /// @}

  /// Gives the memory up to the caller, who must free it with cudaFreeHost.
  [[nodiscard]] T* release() noexcept {
    location_ = detail::moved_from;
    size_ = 0;
    return std::exchange(data_, nullptr);
  }

  /// @{
  /// As for device_span.
  [[nodiscard]] device_span<T> subspan(std::size_t offset, std::size_t count,
                                       call_site where = call_site::current()) & {
    return device_span<T>{*this, where}.subspan(offset, count, where);
  }
  [[nodiscard]] device_span<const T> subspan(std::size_t offset, std::size_t count,
                                             call_site where = call_site::current()) const& {
    return device_span<const T>{*this, where}.subspan(offset, count, where);
  }
  void subspan(std::size_t, std::size_t) const&& = delete;
  [[nodiscard]] device_span<T> part(int index, int parts,
                                    call_site where = call_site::current()) & {
    return device_span<T>{*this, where}.part(index, parts, where);
  }
  [[nodiscard]] device_span<const T> part(int index, int parts,
                                          call_site where = call_site::current()) const& {
    return device_span<const T>{*this, where}.part(index, parts, where);
  }
  void part(int, int) const&& = delete;
  /// @}

 private:
  friend detail::access;

  static const detail::cuda_table& cuda() noexcept { return detail::cuda_of<Api>; }

  T* data_ = nullptr;
  std::size_t size_ = 0;
  int device_ = -1;
  int location_ = detail::anywhere;
};

NCCLPP_END_NAMESPACE
