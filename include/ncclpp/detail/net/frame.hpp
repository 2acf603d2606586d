#pragma once

/// \file
/// Messages on a byte stream: a 32-bit length, a type byte and the payload.

#include <ncclpp/detail/net/wire.hpp>

#include <memory>
#include <optional>
#include <utility>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The largest payload. It holds the roster of `max_ranks` ranks.
inline constexpr std::size_t max_frame_bytes = std::size_t{16} << 20;
inline constexpr std::size_t frame_header_bytes = 5;

struct frame {
  std::uint8_t type = 0;
  std::string payload;
};

/// An encoded frame. Any number of links can queue it for the memory of one.
using packet = std::shared_ptr<const std::string>;

/// `type` is a byte or an enumeration.
template <class Type>
packet make_packet(Type type, std::string_view payload = {}) {
  return std::make_shared<const std::string>(
      writer{}.count(payload.size()).u8(static_cast<std::uint8_t>(type)).raw(payload).take());
}

/// Cuts a byte stream into frames. It allocates for the bytes that arrive, never for a length that
/// a header claims.
class frame_decoder {
 public:
  void feed(std::string_view bytes) {
    buffer_.erase(0, std::exchange(consumed_, 0));
    buffer_ += bytes;
  }

  /// Whether the next frame is too large. No frame follows.
  bool broken() const noexcept { return next_size() > max_frame_bytes; }

  bool has_frame() const noexcept {
    return !broken() && pending().size() >= frame_header_bytes + next_size();
  }

  std::optional<frame> next() {
    if (!has_frame()) return std::nullopt;
    reader in{pending()};
    const std::size_t size = in.u32();
    frame result{in.u8(), std::string{in.raw(size)}};
    consumed_ += frame_header_bytes + size;
    if (pending().empty()) {  // An idle link holds no memory.
      std::string{}.swap(buffer_);
      consumed_ = 0;
    }
    return result;
  }

 private:
  std::string_view pending() const noexcept {
    return {buffer_.data() + consumed_, buffer_.size() - consumed_};
  }
  std::size_t next_size() const noexcept { return reader{pending()}.u32(); }

  std::string buffer_;
  std::size_t consumed_ = 0;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
