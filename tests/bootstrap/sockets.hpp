#pragma once

/// \file
/// Peers that do not use ncclpp's connections, for the tests' own listeners.

#include <ncclpp/detail/net/listener.hpp>

#include <poll.h>

#include <string_view>

namespace sockets {

namespace nd = ncclpp::detail;

inline nd::endpoint loopback(int port = 0) {
  return *nd::endpoint::numeric("127.0.0.1", static_cast<std::uint16_t>(port));
}

/// A blocking connection that has sent `bytes`. Empty if nothing listens.
inline nd::descriptor plain_client(const nd::endpoint& where, std::string_view bytes = {}) {
  nd::native_address address = where.native();
  nd::descriptor socket = nd::descriptor::open(
      [&] { return ::socket(address.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0); });
  if (::connect(socket.get(), address.get(), address.size) != 0) return {};
  ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  return socket;
}

/// Waits for a connection, and sends it `bytes`.
inline nd::descriptor plain_server(const nd::listener& listening, std::string_view bytes) {
  pollfd readable{listening.fd(), POLLIN, 0};
  ::poll(&readable, 1, 30000);
  nd::descriptor socket = listening.accept();
  ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  return socket;
}

}  // namespace sockets
