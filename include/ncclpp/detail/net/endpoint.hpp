#pragma once

/// \file
/// Socket addresses as plain values.

#include <ncclpp/detail/base/text.hpp>
#include <ncclpp/detail/net/digest.hpp>

#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// An address in the form that the socket calls take.
struct native_address {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  template <class Address>
  static native_address of(const Address& address, std::size_t size = sizeof(Address)) noexcept {
    native_address result;
    std::memcpy(&result.storage, &address, sizeof address);
    result.size = static_cast<socklen_t>(size);
    return result;
  }

  sockaddr* get() noexcept { return reinterpret_cast<sockaddr*>(&storage); }
};

/// Where a rank listens: a TCP address, or a name in Linux's abstract namespace of Unix sockets,
/// which vanishes with its process and so cannot go stale.
struct endpoint {
  enum class kind : std::uint8_t { none = 0, local = 1, ipv4 = 2, ipv6 = 3 };

  kind family = kind::none;
  std::array<char, 16> bytes{};  ///< The name, or the IP address in network order.
  std::uint16_t port = 0;

  /// The Unix socket that is named after the first half of `name`.
  static endpoint local(const digest& name) noexcept {
    endpoint result{kind::local};
    std::memcpy(result.bytes.data(), name.data(), result.bytes.size());
    return result;
  }

  /// Every interface, over both IPv4 and IPv6. Port 0 lets the kernel choose.
  static endpoint any(std::uint16_t port = 0) noexcept { return {kind::ipv6, {}, port}; }

  /// A numeric IPv4 or IPv6 address, or nothing.
  static std::optional<endpoint> numeric(const std::string& ip, std::uint16_t port = 0) noexcept {
    endpoint result{kind::ipv4, {}, port};
    if (::inet_pton(AF_INET, ip.c_str(), result.bytes.data()) == 1) return result;
    result.family = kind::ipv6;
    if (::inet_pton(AF_INET6, ip.c_str(), result.bytes.data()) == 1) return result.unmapped();
    return std::nullopt;
  }

  /// An IP address from the system. Any other family gives `kind::none`.
  NCCLPP_COLD static endpoint from_native(const sockaddr* address) noexcept {
    endpoint result;
    if (address->sa_family == AF_INET) {
      sockaddr_in v4{};
      std::memcpy(&v4, address, sizeof v4);
      result = {kind::ipv4, {}, ntohs(v4.sin_port)};
      std::memcpy(result.bytes.data(), &v4.sin_addr, sizeof v4.sin_addr);
    } else if (address->sa_family == AF_INET6) {
      sockaddr_in6 v6{};
      std::memcpy(&v6, address, sizeof v6);
      result = {kind::ipv6, {}, ntohs(v6.sin6_port)};
      std::memcpy(result.bytes.data(), &v6.sin6_addr, sizeof v6.sin6_addr);
    }
    return result.unmapped();
  }

  NCCLPP_COLD native_address native() const {
    if (family == kind::ipv4) {
      sockaddr_in v4{};
      v4.sin_family = AF_INET;
      v4.sin_port = htons(port);
      std::memcpy(&v4.sin_addr, bytes.data(), sizeof v4.sin_addr);
      return native_address::of(v4);
    }
    if (family == kind::ipv6) {
      sockaddr_in6 v6{};
      v6.sin6_family = AF_INET6;
      v6.sin6_port = htons(port);
      std::memcpy(&v6.sin6_addr, bytes.data(), sizeof v6.sin6_addr);
      return native_address::of(v6);
    }
    sockaddr_un unix_socket{};
    unix_socket.sun_family = AF_UNIX;
    const std::string name = local_name();
    name.copy(&unix_socket.sun_path[1], name.size());  // A leading zero byte makes it abstract.
    return native_address::of(unix_socket, offsetof(sockaddr_un, sun_path) + 1 + name.size());
  }

  bool is_tcp() const noexcept { return family == kind::ipv4 || family == kind::ipv6; }
  bool is_any() const noexcept { return is_tcp() && bytes == decltype(bytes){}; }
  bool is_loopback() const noexcept {
    if (family == kind::ipv4) return bytes[0] == 127;
    return family == kind::ipv6 && std::memcmp(bytes.data(), &in6addr_loopback, bytes.size()) == 0;
  }

  endpoint with_port(std::uint16_t other) const noexcept { return {family, bytes, other}; }

  NCCLPP_COLD std::string to_string() const {
    if (!is_tcp()) return family == kind::local ? text('@', local_name()) : "nowhere";
    char ip[INET6_ADDRSTRLEN] = {};
    ::inet_ntop(family == kind::ipv4 ? AF_INET : AF_INET6, bytes.data(), ip, sizeof ip);
    return family == kind::ipv4 ? text(ip, ':', port) : text('[', ip, "]:", port);
  }

  NCCLPP_COLD void write(writer& out) const {
    out.u8(static_cast<std::uint8_t>(family)).raw(as_bytes(bytes)).u16(port);
  }

  NCCLPP_COLD static endpoint read(reader& in) noexcept {
    endpoint result{static_cast<kind>(in.u8())};
    in.raw(result.bytes);
    result.port = in.u16();
    in.require(result.is_tcp() || result.family == kind::local || result.family == kind::none);
    return in.ok() ? result : endpoint{};
  }

  friend bool operator==(const endpoint& a, const endpoint& b) noexcept {
    return a.family == b.family && a.bytes == b.bytes && a.port == b.port;
  }

 private:
  std::string local_name() const { return text("ncclpp-", to_hex(as_bytes(bytes))); }

  // Turns ::ffff:a.b.c.d, which is how a dual-stack socket shows an IPv4 peer, into a.b.c.d.
  endpoint unmapped() const noexcept {
    constexpr std::string_view prefix{"\0\0\0\0\0\0\0\0\0\0\xff\xff", 12};
    if (family != kind::ipv6 || as_bytes(bytes).substr(0, prefix.size()) != prefix) return *this;
    return {kind::ipv4, {bytes[12], bytes[13], bytes[14], bytes[15]}, port};
  }
};

}  // namespace detail
NCCLPP_END_NAMESPACE
