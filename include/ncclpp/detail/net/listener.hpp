#pragma once

/// \file
/// A non-blocking listening socket, and the socket calls that it shares with `connection`.

#include <ncclpp/detail/net/descriptor.hpp>
#include <ncclpp/detail/net/endpoint.hpp>

#include <netinet/tcp.h>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

inline void set_socket_option(const descriptor& socket, int level, int name, int value) noexcept {
  ::setsockopt(socket.get(), level, name, &value, sizeof value);
}

/// A socket of the family of `where`. Empty on failure, with `errno` set.
NCCLPP_COLD inline descriptor open_socket(const endpoint& where) {
  const int family = where.native().storage.ss_family;
  return descriptor::open(
      [&] { return ::socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
}

enum class socket_end : std::uint8_t { own, peer };

/// The IP address of one end of a socket, or `kind::none` for a Unix socket.
inline endpoint address_of(const descriptor& socket, socket_end end) noexcept {
  native_address address;
  if (end == socket_end::own) ::getsockname(socket.get(), address.get(), &address.size);
  if (end == socket_end::peer) ::getpeername(socket.get(), address.get(), &address.size);
  return endpoint::from_native(address.get());
}

/// Whether the other end of a Unix socket belongs to this user, according to the kernel.
inline bool same_user(const descriptor& socket) noexcept {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == ::geteuid();
}

/// A listening socket. Connections wait in the kernel until an `acceptor` serves it.
class listener {
 public:
  listener() = default;

  /// Throws `std::system_error`; its code is `std::errc::address_in_use` if `where` is taken.
  NCCLPP_COLD explicit listener(endpoint where) : socket_{open_socket(where)} {
    if (!socket_ && where.is_any()) {  // The kernel may lack IPv6.
      where.family = endpoint::kind::ipv4;
      socket_ = open_socket(where);
    }
    if (socket_ && where.is_tcp()) {
      set_socket_option(socket_, SOL_SOCKET, SO_REUSEADDR, 1);
      if (where.family == endpoint::kind::ipv6) {
        set_socket_option(socket_, IPPROTO_IPV6, IPV6_V6ONLY, 0);
      }
    }
    native_address native = where.native();
    if (!socket_ || ::bind(socket_.get(), native.get(), native.size) != 0 ||
        ::listen(socket_.get(), max_ranks) != 0) {
      const int code = errno;
      throw std::system_error{code, std::generic_category(),
                              text("cannot listen on ", where.to_string())};
    }
    address_ = where.is_tcp() ? address_of(socket_, socket_end::own) : where;
  }

  /// A listener for this host and user only, under a fresh name.
  static listener local() { return listener{endpoint::local(random_digest())}; }

  /// Where it listens, with the port that the kernel chose.
  const endpoint& address() const noexcept { return address_; }
  int fd() const noexcept { return socket_.get(); }
  explicit operator bool() const noexcept { return fd() >= 0; }

  /// The next waiting connection. Empty if there is none, with `errno` set.
  NCCLPP_COLD descriptor accept() const {
    return descriptor::open(
        [&] { return ::accept4(fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  }

 private:
  descriptor socket_;
  endpoint address_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
