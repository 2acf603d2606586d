#pragma once

#include <ncclpp/comm/shared_state.hpp>
#include <ncclpp/cuda/memory_view.hpp>
#include <ncclpp/watch/call_record.hpp>

#include <type_traits>
#include <utility>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The optional last argument of a call: whatever converts to a stream_ref.
class stream_choice {
 public:
  stream_choice() noexcept = default;
  template <class Stream, std::enable_if_t<std::is_convertible_v<Stream, stream_ref>, int> = 0>
  stream_choice(Stream&& stream) : stream_(info_of(std::forward<Stream>(stream))), given_(true) {}

  explicit operator bool() const noexcept { return given_; }
  [[nodiscard]] const stream_info& operator*() const noexcept { return stream_; }

 private:
  static stream_info info_of(stream_ref stream) noexcept { return access::state(stream); }

  stream_info stream_;
  bool given_ = false;
};

/// A call as the program made it, its buffers apart. This is all that a member template knows of.
struct call_request {
  const shared_state& state;
  call_kind kind;
  const stream_choice& stream;
  call_site where;
  const char* operation = name_of(kind);

  template <class B>
  [[nodiscard]] memory_view view(B& buffer) const {
    if constexpr (knows_location<B>) {
      return unlocated_view(buffer);
    } else {
      return view_of(buffer, context());
    }
  }

  /// Refuses a communicator that cannot be used, before CUDA is asked anything on its behalf.
  [[nodiscard]] error_context context() const;
};

}  // namespace detail
NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/comm/call_request.ipp>
#endif
