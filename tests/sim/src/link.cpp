#include "link.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <deque>
#include <list>
#include <map>
#include <system_error>
#include <vector>

#include "call.hpp"
#include "machine.hpp"

namespace ncclpp::sim::detail {
namespace {

class descriptor {
 public:
  descriptor() = default;
  ~descriptor() { reset(); }
  descriptor(const descriptor&) = delete;
  descriptor& operator=(const descriptor&) = delete;

  [[nodiscard]] int get() const { return fd_; }
  void reset(int fd = -1) {
    if (fd_ >= 0) close(fd_);
    fd_ = fd;
  }

 private:
  int fd_ = -1;
};

struct frame {
  message_header header{};
  std::uint64_t payload_bytes = 0;
};

struct outbound {
  descriptor socket;
  std::deque<message> queue;
  std::size_t sent = 0;  ///< of the first message
  bool broken = false;
  bool ended = false;
};

struct inbound {
  descriptor socket;
  frame head;
  std::shared_ptr<block> payload;
  std::size_t received = 0;
};

struct link_state {
  process_address address;
  descriptor listener;
  descriptor path;
  descriptor wake;
  std::map<std::uint64_t, outbound> peers;  ///< by token
  std::list<inbound> callers;
};

link_state* current_link = nullptr;

link_state& the_link() {
  if (current_link == nullptr) {
    current_link = new link_state;
    process_address& address = current_link->address;
    address.pid = getpid();
    if (getrandom(&address.token, sizeof address.token, 0) < 0) {
      address.token = static_cast<std::uint64_t>(clock::now().time_since_epoch().count());
    }
  }
  return *current_link;
}

int open_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }

sockaddr_un socket_address(const std::string& path) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  return address;
}

bool would_block() { return errno == EAGAIN || errno == EINTR; }

void write_some(outbound& peer) {
  while (!peer.queue.empty() && !peer.broken) {
    const message& item = peer.queue.front();
    const frame head{item.header, item.payload ? item.payload->size() : 0};
    const bool in_head = peer.sent < sizeof head;
    const std::byte* const next = in_head ? reinterpret_cast<const std::byte*>(&head) + peer.sent
                                          : item.payload->data() + (peer.sent - sizeof head);
    const std::size_t total = sizeof head + head.payload_bytes;
    const ssize_t n =
        send(peer.socket.get(), next, (in_head ? sizeof head : total) - peer.sent, MSG_NOSIGNAL);
    if (n < 0) {
      peer.broken = !would_block();
      break;
    }
    peer.sent += static_cast<std::size_t>(n);
    if (peer.sent < total) continue;
    peer.sent = 0;
    peer.queue.pop_front();
  }
  if (peer.broken) peer.queue.clear();
}

/// Like recv, but commits no memory for zeros.
ssize_t receive_sparse(int socket, std::byte* to, std::size_t size) {
  static std::array<std::byte, 4 * chunk_bytes> buffer;
  const ssize_t n = recv(socket, buffer.data(), std::min(size, buffer.size()), 0);
  if (n > 0) copy_sparse(to, buffer.data(), static_cast<std::size_t>(n));
  return n;
}

/// Delivers all that has arrived. Returns false once the other end has closed.
bool read_some(inbound& caller) {
  constexpr std::size_t head_bytes = sizeof(frame);
  for (;;) {
    const bool in_head = caller.received < head_bytes;
    std::byte* const next = in_head ? reinterpret_cast<std::byte*>(&caller.head) + caller.received
                                    : caller.payload->data() + (caller.received - head_bytes);
    const std::size_t wanted = head_bytes + (in_head ? 0 : caller.head.payload_bytes);
    const ssize_t n = !in_head && caller.head.payload_bytes >= lazy_from
                          ? receive_sparse(caller.socket.get(), next, wanted - caller.received)
                          : recv(caller.socket.get(), next, wanted - caller.received, 0);
    if (n <= 0) return n < 0 && would_block();
    caller.received += static_cast<std::size_t>(n);
    if (caller.received < head_bytes) continue;
    if (!caller.payload) caller.payload = std::make_shared<block>(caller.head.payload_bytes);
    if (caller.received < head_bytes + caller.head.payload_bytes) continue;
    caller.received = 0;
    deliver({caller.head.header, std::exchange(caller.payload, nullptr)});
  }
}

/// Sleeps until a socket needs attention, and marks the peers that hung up as broken.
void await_sockets(link_state& link) {
  std::vector<pollfd> watched;
  std::vector<outbound*> peers;
  for (auto& [token, peer] : link.peers) {
    if (peer.ended) continue;
    if (peer.broken) return;
    peers.push_back(&peer);
    watched.push_back({peer.socket.get(), peer.queue.empty() ? short{0} : short{POLLOUT}, 0});
  }
  for (const inbound& caller : link.callers) watched.push_back({caller.socket.get(), POLLIN, 0});
  watched.push_back({link.listener.get(), POLLIN, 0});
  watched.push_back({link.wake.get(), POLLIN, 0});
  big_lock().unlock();
  poll(watched.data(), watched.size(), -1);
  big_lock().lock();
  eventfd_t wakes = 0;
  if (watched.back().revents != 0) eventfd_read(link.wake.get(), &wakes);
  for (std::size_t i = 0; i < peers.size(); ++i) {
    if ((watched[i].revents & (POLLHUP | POLLERR)) != 0) peers[i]->broken = true;
  }
}

void run_link() {
  const entry held;
  link_state& link = the_link();
  for (;;) {
    await_sockets(link);
    std::vector<outbound*> dying;
    for (auto& [token, peer] : link.peers) {
      write_some(peer);
      if (peer.broken && !peer.ended) dying.push_back(&peer);
    }
    const auto accept_one = [&] {
      return accept4(link.listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    };
    for (int fd = accept_one(); fd >= 0; fd = accept_one()) {
      link.callers.emplace_back().socket.reset(fd);
    }
    link.callers.remove_if([](inbound& caller) { return !read_some(caller); });
    // Only now, so that a process's last messages come before the news of its end.
    for (outbound* peer : dying) {
      peer->ended = true;
      peer->socket.reset();
    }
    settle();
  }
}

void start_listening(link_state& link) {
  link.wake.reset(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
  link.listener.reset(open_socket());
  for (const char* folder : {"/tmp", "/dev/shm", "."}) {
    const std::string name = folder + ("/.ncclpp-sim-" + std::to_string(link.address.token));
    const sockaddr_un address = socket_address(name);
    if (bind(link.listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) ==
        0) {
      link.path.reset(open(name.c_str(), O_PATH | O_CLOEXEC));
      unlink(name.c_str());
      break;
    }
  }
  if (link.wake.get() < 0 || link.path.get() < 0 || listen(link.listener.get(), SOMAXCONN) != 0) {
    refuse(ncclSystemError, "Cannot listen: " + std::generic_category().message(errno));
  }
  link.address.descriptor = link.path.get();
  spawn(run_link);
}

void connect_to(outbound& peer, const process_address& to) {
  const sockaddr_un address =
      socket_address("/proc/" + std::to_string(to.pid) + "/fd/" + std::to_string(to.descriptor));
  peer.socket.reset(open_socket());
  peer.broken =
      connect(peer.socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0;
}

}  // namespace

process_address own_address(bool listen) {
  link_state& link = the_link();
  if (listen && link.address.descriptor < 0) start_listening(link);
  return link.address;
}

bool is_own(const process_address& address) { return address.token == the_link().address.token; }

void post(const process_address& to, message item) {
  if (is_own(to)) return deliver(std::move(item));
  link_state& link = the_link();
  const auto [found, is_new] = link.peers.try_emplace(to.token);
  outbound& peer = found->second;
  if (peer.ended) return;
  if (is_new) connect_to(peer, to);
  peer.queue.push_back(std::move(item));
  write_some(peer);
  if (is_new || peer.broken || !peer.queue.empty()) eventfd_write(link.wake.get(), 1);
}

bool flushed(const process_address& to) {
  const auto found = the_link().peers.find(to.token);
  return found == the_link().peers.end() || found->second.queue.empty();
}

bool has_ended(const process_address& address) {
  const auto found = the_link().peers.find(address.token);
  return found != the_link().peers.end() && found->second.ended;
}

void forget_link() { delete std::exchange(current_link, nullptr); }

}  // namespace ncclpp::sim::detail
