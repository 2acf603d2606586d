#pragma once

#include <ncclpp/cuda/device_span.hpp>
#include <ncclpp/cuda/stream.hpp>
#include <ncclpp/detail/cuda/allocation.hpp>

#include <initializer_list>

NCCLPP_BEGIN_NAMESPACE

/// Owns an array in one GPU's memory. Move-only; a moved-from buffer is refused with usage_error.
/// The constructors throw out_of_memory_error, size_error, usage_error for a GPU that does not
/// exist, and cuda_error. The destructor waits for the GPU, as cudaFree does, unless the buffer is
/// stream-ordered or an exception is unwinding past a busy communicator.
template <class T, class Api = linked_api>
class device_buffer {
  static_assert(detail::is_element<T> && !std::is_const_v<T>,
                "ncclpp: the element type must be trivially copyable and not const");

 public:
  /// `T`.
  using value_type = T;

  /// An empty buffer on no GPU.
  device_buffer() noexcept = default;

  /// `count` uninitialised elements, ready for use on any stream.
  device_buffer(ncclpp::device on, std::size_t count, memory_kind kind = memory_kind::standard,
                call_site where = call_site::current())
      : device_buffer(allocate(on, count, kind, nullptr, where)) {}

  /// A copy of `host`, ready for use on any stream.
  device_buffer(ncclpp::device on, const std::vector<T>& host,
                memory_kind kind = memory_kind::standard, call_site where = call_site::current())
      : device_buffer(allocate(on, host.size(), kind, contiguous(host).data(), where)) {}

  /// A copy of `values`, ready for use on any stream.
  device_buffer(ncclpp::device on, std::initializer_list<T> values,
                memory_kind kind = memory_kind::standard, call_site where = call_site::current())
      : device_buffer(allocate(on, values.size(), kind, values.begin(), where)) {}

  /// `count` uninitialised elements from the pool, allocated and freed in the order of `stream`
  /// without waiting. Other streams must wait for it, and it for them. A raw stream must outlive
  /// the buffer.
  device_buffer(stream_ref stream, std::size_t count, call_site where = call_site::current())
      : device_buffer(detail::allocate_on(detail::cuda_of<Api>, detail::access::state(stream),
                                          bytes_for(count, where), {"device_buffer", where})) {}

  /// `(stream, {3})` would look like a copy of one value, and make three uninitialised ones.
  device_buffer(stream_ref, std::initializer_list<T>) = delete;

  /// Takes over memory of that kind. Throws pointer_error unless it is device memory.
  [[nodiscard]] static device_buffer adopt(T* data, std::size_t count,
                                           memory_kind kind = memory_kind::standard,
                                           call_site where = call_site::current()) {
    const error_context context{"device_buffer::adopt", where};
    if (data == nullptr && count == 0) return {};
    const int on = detail::locate(data, count == 0 ? 1 : count, sizeof(T), alignof(T), context);
    if (on < 0) detail::refuse<pointer_error>(context, "the memory is pinned or managed");
    detail::watch_for_fork();
    return device_buffer{detail::allocation{data, count * sizeof(T), on, kind}};
  }

  /// \cond
  device_buffer(device_buffer&& other) noexcept
      : memory_(std::exchange(other.memory_, {})),
        location_(std::exchange(other.location_, detail::moved_from)) {}
  device_buffer& operator=(device_buffer&& other) noexcept {
    device_buffer taken{std::move(other)};
    std::swap(memory_, taken.memory_);
    std::swap(location_, taken.location_);
    return *this;
  }
  ~device_buffer() { memory_.free(detail::cuda_of<Api>, detail::nccl_of<Api>); }
  /// \endcond

  /// @{
  /// The elements, which the host cannot read.
  [[nodiscard]] T* data() noexcept { return static_cast<T*>(memory_.data); }
  [[nodiscard]] const T* data() const noexcept { return static_cast<const T*>(memory_.data); }
  [[nodiscard]] T* native() noexcept { return data(); }
  [[nodiscard]] const T* native() const noexcept { return data(); }
  [[nodiscard]] std::size_t size() const noexcept { return memory_.bytes / sizeof(T); }
  [[nodiscard]] std::size_t size_bytes() const noexcept { return memory_.bytes; }
  [[nodiscard]] bool empty() const noexcept { return memory_.bytes == 0; }
  /// @}

  /// Where its memory came from.
  [[nodiscard]] memory_kind kind() const noexcept { return memory_.kind; }

  /// Its GPU. Throws usage_error if it has none.
  [[nodiscard]] ncclpp::device device(call_site where = call_site::current()) const {
    if (location_ < 0) detail::refuse({"device", where}, "the buffer is on no GPU");
    return ncclpp::device{location_};
  }

  /// Gives the memory up to the caller, who must free it as kind() said.
  [[nodiscard]] T* release() noexcept {
    location_ = detail::moved_from;
    return static_cast<T*>(std::exchange(memory_, {}).data);
  }

  /// @{
  /// As for device_span.
  /// A view of a temporary buffer does not compile.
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
  [[nodiscard]] std::vector<T> to_host(stream_ref stream,
                                       call_site where = call_site::current()) const {
    return detail::to_vector<T>(detail::unlocated_view(*this), detail::access::state(stream),
                                where);
  }
  /// @}

 private:
  friend detail::access;

  explicit device_buffer(detail::allocation memory) noexcept
      : memory_(std::move(memory)), location_(memory_.device) {}

  static std::size_t bytes_for(std::size_t count, call_site where) {
    return detail::checked_bytes(count, sizeof(T), {"device_buffer", where});
  }

  static detail::allocation allocate(ncclpp::device on, std::size_t count, memory_kind kind,
                                     const void* host, call_site where) {
    return detail::allocate(detail::cuda_of<Api>, detail::nccl_of<Api>, on, bytes_for(count, where),
                            kind, host, {"device_buffer", where, -1, on.index()});
  }

  static decltype(auto) contiguous(const std::vector<T>& host) {
    if constexpr (std::is_same_v<T, bool>) {
      return std::vector<unsigned char>(host.begin(), host.end());
    } else {
      return (host);
    }
  }

  detail::allocation memory_;
  int location_ = detail::anywhere;
};

NCCLPP_END_NAMESPACE
