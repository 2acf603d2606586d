#pragma once

#include <ncclpp/core/access.hpp>
#include <ncclpp/core/open_scopes.hpp>
#include <ncclpp/core/stream_id.hpp>
#include <ncclpp/core/timeout.hpp>
#include <ncclpp/cuda/device_guard.hpp>

#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

NCCLPP_BEGIN_NAMESPACE

template <class Api>
class basic_event;

namespace detail {

/// A stream that ncclpp destroys. Whatever must use it later shares it or watches it.
struct owned_stream : std::enable_shared_from_this<owned_stream> {
  owned_stream(const cuda_table& table, int index) noexcept : cuda(table), device(index) {}
  owned_stream(const owned_stream&) = delete;
  owned_stream& operator=(const owned_stream&) = delete;
  ~owned_stream();

  const cuda_table& cuda;
  const int device;
  cudaStream_t handle = nullptr;
  stream_id id = unknown_stream;
  std::atomic<bool> released{false};  ///< The program has taken it, and may have destroyed it.
};

/// What is known of a stream.
struct stream_info {
  cudaStream_t handle = cudaStreamLegacy;
  owned_stream* owner = nullptr;
  stream_id id = unknown_stream;
  int device = -1;

  /// Whether the handle means another stream on each GPU or thread.
  [[nodiscard]] bool is_implicit() const noexcept {
    return handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  }

  [[nodiscard]] const cuda_table& cuda() const noexcept {
    return owner != nullptr ? owner->cuda : cuda_of<linked_api>;
  }

  /// Unknown during a capture, which the question would invalidate. For an implicit stream, the GPU
  /// meant must be current.
  [[nodiscard]] stream_id identify() const noexcept;
};

inline stream_info info_of(owned_stream& stream) noexcept {
  return {stream.handle, &stream, stream.id, stream.device};
}

inline bool is_capturing(const cuda_table& cuda, cudaStream_t handle,
                         const error_context& context) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  NCCLPP_CALL(cuda, context, cudaStreamIsCapturing, handle, &status);
  return status != cudaStreamCaptureStatusNone;
}

/// Refuses a wait on the host that could never end, or would invalidate a capture.
void check_waitable(const stream_info& stream, const error_context& context);

/// Asks CUDA about a stream that the program owns.
stream_info inspect(cudaStream_t handle) noexcept;

/// A failure comes first: it is the cause of whatever CUDA has to say.
void finish_wait(const stream_info& stream, cudaError_t code, const char* call,
                 const error_context& context);

/// The GPU meant must be current.
void synchronize(const stream_info& stream, const error_context& context);

// Other libraries' streams, by their shape: cuda::stream_ref has get(), RMM's views have value().
template <class T>
auto foreign_stream(const T& stream, int) -> decltype(stream.get()) {
  return stream.get();
}
template <class T>
auto foreign_stream(const T& stream, long) -> decltype(stream.value()) {
  return stream.value();
}

// A std::array owns its elements although it has no destructor.
template <class T, class = void>
inline constexpr bool is_array_class = false;
template <class T>
inline constexpr bool is_array_class<T, std::void_t<decltype(std::tuple_size<T>::value)>> = true;

/// Whether a temporary `T` can be used without outliving what it refers to.
template <class T>
inline constexpr bool is_lvalue_or_view =
    std::is_lvalue_reference_v<T> ||
    (std::is_trivially_destructible_v<std::remove_reference_t<T>> &&
     !is_array_class<std::decay_t<T>>);

}  // namespace detail

/// A stream that somebody else owns. Cheap to copy, and usable from any thread.
class stream_ref {
 public:
  /// Borrows `handle`, and asks CUDA about it once: keep the reference where speed matters. A null
  /// handle is the legacy default stream, as it is to NCCL.
  stream_ref(cudaStream_t handle) noexcept : state_(detail::inspect(handle)) {}

  /// Borrows another library's stream: anything whose get() or value() is a cudaStream_t.
  template <class Stream,
            class Handle = decltype(detail::foreign_stream(std::declval<Stream>(), 0)),
            std::enable_if_t<std::is_same_v<std::decay_t<Handle>, cudaStream_t> &&
                                 detail::is_lvalue_or_view<Stream>,
                             int> = 0>
  stream_ref(Stream&& stream) : stream_ref(detail::foreign_stream(stream, 0)) {}

  /// A literal 0 is too easily a misplaced root. Write null_stream().
  stream_ref(int) = delete;
  /// Write null_stream().
  stream_ref(std::nullptr_t) = delete;

  /// The legacy default stream of the GPU that it is used with, else of the current one.
  [[nodiscard]] static stream_ref null_stream() noexcept { return cudaStreamLegacy; }
  /// The calling thread's default stream on the GPU that it is used with, else on the current one.
  [[nodiscard]] static stream_ref per_thread() noexcept { return cudaStreamPerThread; }

  /// CUDA's handle.
  [[nodiscard]] cudaStream_t native() const noexcept { return state_.handle; }

  /// Its GPU. For a raw handle CUDA can tell only from 12.8 on, and not during capture.
  [[nodiscard]] std::optional<ncclpp::device> device() const noexcept {
    return state_.device < 0 ? std::nullopt : std::optional{ncclpp::device{state_.device}};
  }

  /// Blocks until its work is done. Throws the failure of any communicator whose unfinished work
  /// it carried or waited for, usage_error in a group or capture, and cuda_error.
  void synchronize(call_site where = call_site::current()) const;

  /// Whether its work is done. Does not block. Throws as synchronize() does.
  [[nodiscard]] bool done(call_site where = call_site::current()) const;

  /// Makes later work on this stream wait for what `other` holds now; the host does not wait. Works
  /// across GPUs and in a capture. Throws cuda_error.
  void wait_for(stream_ref other, call_site where = call_site::current()) const;

  /// Makes later work on this stream wait for the event's last record. Throws cuda_error.
  template <class Api>
  void wait_for(const basic_event<Api>& event, call_site where = call_site::current()) const {
    const error_context context{"wait_for", where, -1, state_.device};
    const auto& recorded = event.checked(context);
    const detail::device_scope scope{state_.cuda(), state_.device, context};
    follow(recorded.handle, recorded.stream, recorded.time, context);
  }

  /// Its priority; a lower number goes first. Throws cuda_error.
  [[nodiscard]] int priority(call_site where = call_site::current()) const;

  /// \cond
  friend bool operator==(stream_ref a, stream_ref b) noexcept { return a.native() == b.native(); }
  friend bool operator!=(stream_ref a, stream_ref b) noexcept { return a.native() != b.native(); }
  /// \endcond

 private:
  friend detail::access;

  explicit stream_ref(const detail::stream_info& info) noexcept : state_(info) {}

  void follow(cudaEvent_t event, detail::stream_id source, detail::clock::time_point as_of,
              const error_context& context) const;

  detail::stream_info state_;
};

NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/cuda/stream_ref.ipp>
#endif
