#pragma once

/// \file
/// The wire format of all that ranks send each other: little-endian fields, inside frames.

#include <ncclpp/detail/base/config.hpp>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Covers the rendezvous, its ticket and the side channel. Increment it when any message changes.
inline constexpr std::uint32_t protocol_version = 2;

/// The most ranks in a job.
inline constexpr int max_ranks = 65536;

template <std::size_t N>
std::string_view as_bytes(const std::array<char, N>& bytes) noexcept {
  return {bytes.data(), N};
}

/// Builds a message. Calls chain: `writer{}.u32(rank).text(host).take()`.
class writer {
 public:
  NCCLPP_COLD writer& integer(std::uint64_t value, std::size_t width) {
    char bytes[sizeof value];
    for (std::size_t i = 0; i < width; ++i) bytes[i] = static_cast<char>(value >> (8 * i));
    return raw({bytes, width});
  }

  writer& u8(std::uint8_t value) { return integer(value, 1); }
  writer& u16(std::uint16_t value) { return integer(value, 2); }
  writer& u32(std::uint32_t value) { return integer(value, 4); }
  writer& u64(std::uint64_t value) { return integer(value, 8); }
  writer& i32(std::int32_t value) { return u32(static_cast<std::uint32_t>(value)); }
  writer& i64(std::int64_t value) { return u64(static_cast<std::uint64_t>(value)); }

  /// The length of a list or string.
  writer& count(std::size_t value) { return integer(value, 4); }

  /// Bytes whose length the reader knows.
  writer& raw(std::string_view bytes) {
    bytes_ += bytes;
    return *this;
  }

  /// Bytes preceded by their length.
  writer& text(std::string_view bytes) { return count(bytes.size()).raw(bytes); }

  std::string take() noexcept { return std::move(bytes_); }

 private:
  std::string bytes_;
};

/// Reads a message that may be malformed, without owning its bytes. After the first bad read, every
/// read gives zero or nothing, so a decoder can read all its fields and then ask `complete()` once.
class reader {
 public:
  explicit reader(std::string_view bytes) noexcept : rest_{bytes} {}

  std::uint64_t integer(std::size_t width) noexcept {
    const std::string_view bytes = raw(width);
    std::uint64_t value = 0;
    for (std::size_t i = 0; i < bytes.size(); ++i) {
      value |= std::uint64_t{static_cast<unsigned char>(bytes[i])} << (8 * i);
    }
    return value;
  }

  std::uint8_t u8() noexcept { return static_cast<std::uint8_t>(integer(1)); }
  std::uint16_t u16() noexcept { return static_cast<std::uint16_t>(integer(2)); }
  std::uint32_t u32() noexcept { return static_cast<std::uint32_t>(integer(4)); }
  std::uint64_t u64() noexcept { return integer(8); }
  std::int32_t i32() noexcept { return static_cast<std::int32_t>(u32()); }
  std::int64_t i64() noexcept { return static_cast<std::int64_t>(u64()); }

  /// An `i32` in [0, limit), such as a rank.
  int index(int limit) noexcept {
    const int value = i32();
    return require(value >= 0 && value < limit) ? value : 0;
  }

  /// The length of a list whose items take at least `item_bytes` each. A length that the rest of
  /// the message cannot hold fails, so the result is safe to reserve or loop over.
  std::size_t count(std::size_t item_bytes = 1) noexcept {
    const std::size_t value = u32();
    return require(value <= rest_.size() / item_bytes) ? value : 0;
  }

  std::string_view raw(std::size_t size) noexcept {
    if (!require(size <= rest_.size())) return {};
    const std::string_view bytes{rest_.data(), size};
    rest_.remove_prefix(size);
    return bytes;
  }

  template <std::size_t N>
  void raw(std::array<char, N>& out) noexcept {
    const std::string_view bytes = raw(N);
    if (ok_) std::memcpy(out.data(), bytes.data(), N);
  }

  NCCLPP_COLD std::string text(std::size_t max_size = std::string::npos) {
    const std::size_t size = count();
    return std::string{raw(require(size <= max_size) ? size : 0)};
  }

  /// Makes the message count as malformed unless `condition` holds. Returns `ok()`.
  bool require(bool condition) noexcept { return ok_ = ok_ && condition; }

  /// What has not been read yet.
  std::string_view rest() const noexcept { return rest_; }

  bool ok() const noexcept { return ok_; }

  /// Whether every read succeeded and nothing is left over.
  bool complete() const noexcept { return ok_ && rest_.empty(); }

 private:
  std::string_view rest_;
  bool ok_ = true;
};

/// The largest payload. It holds the roster of `max_ranks` ranks.
inline constexpr std::size_t max_frame_bytes = std::size_t{16} << 20;
inline constexpr std::size_t frame_header_bytes = 5;

/// One message on a byte stream, where it is a 32-bit length, a type byte and the payload.
struct frame {
  std::uint8_t type = 0;
  std::string payload;
};

/// An encoded frame. It is shared, so that many connections can queue it without a copy.
using packet = std::shared_ptr<const std::string>;

/// `type` is a byte or an enumeration.
template <class Type>
NCCLPP_COLD packet make_packet(Type type, std::string_view payload = {}) {
  return packet{new const std::string{
      writer{}.count(payload.size()).u8(static_cast<std::uint8_t>(type)).raw(payload).take()}};
}

/// Cuts a byte stream into frames. It allocates for the bytes that arrive, never for a length that
/// a header claims.
class frame_decoder {
 public:
  void feed(std::string_view bytes) {
    buffer_.erase(0, std::exchange(consumed_, 0));
    buffer_ += bytes;
  }

  /// Whether the next frame is too large. If so, `next` never gives another.
  bool broken() const noexcept { return next_size() > max_frame_bytes; }

  bool has_frame() const noexcept {
    return !broken() && pending().size() >= frame_header_bytes + next_size();
  }

  NCCLPP_COLD std::optional<frame> next() {
    if (!has_frame()) return std::nullopt;
    reader in{pending()};
    const std::size_t size = in.u32();
    frame result{in.u8(), std::string{in.raw(size)}};
    consumed_ += frame_header_bytes + size;
    if (pending().empty()) {  // An idle connection holds no memory.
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
