#include "sockets.hpp"

#include <ncclpp/detail/net/acceptor.hpp>

#include <fcntl.h>
#include <sys/wait.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <csignal>
#include <support/environment.hpp>

namespace nd = ncclpp::detail;

namespace {

// Both ends of some connections, on one poll loop.
struct connection_fixture {
  explicit connection_fixture(bool tcp, std::size_t peers = 1)
      : acceptor{tcp ? nd::listener{sockets::loopback()} : nd::listener::local(), key, peers} {}

  nd::connection& dial() {
    return clients.emplace_back(nd::connection::dial(acceptor.address(), key));
  }

  template <class Condition>
  bool run_until(Condition done) {
    const auto deadline = support::clock::now() + std::chrono::seconds{20};
    while (!done()) {
      if (support::clock::now() > deadline) return false;
      acceptor.watch(events);
      for (nd::connection& each : clients) events.watch(each);
      for (nd::connection& each : served) events.watch(each);
      events.wait(support::clock::now() + std::chrono::milliseconds{20});
      for (nd::connection& each : acceptor.take()) served.push_back(std::move(each));
    }
    return true;
  }

  void connect_pair() {
    const nd::connection& client = dial();
    REQUIRE(run_until([&] { return client.authenticated() && !served.empty(); }));
  }

  nd::digest key = nd::random_digest();
  nd::acceptor acceptor;
  nd::poller events;
  std::list<nd::connection> clients;
  std::list<nd::connection> served;
};

bool peer_has_closed(const nd::descriptor& socket) {
  std::array<char, 256> ignored{};
  ssize_t count = 0;
  while ((count = ::recv(socket.get(), ignored.data(), ignored.size(), MSG_DONTWAIT)) > 0) continue;
  return count == 0 || errno != EAGAIN;
}

}  // namespace

TEST_CASE("frames that are sent early reach a server that runs only after the client has gone") {
  connection_fixture net{GENERATE(false, true)};
  nd::connection& client = net.dial();
  client.send(1, "before");
  client.send_early();
  client.send(2, "after");
  REQUIRE(support::eventually([&] {
    client.flush();
    return client.flushed();
  }));
  CHECK_FALSE(client.authenticated());
  net.clients.clear();
  REQUIRE(net.run_until([&] { return !net.served.empty(); }));
  for (const char* const expected : {"before", "after"}) {
    const std::optional<nd::frame> next = net.served.front().receive();
    CHECK((next ? next->payload : "") == expected);
  }
}

TEST_CASE("sending early to a port where nothing listens still ends as refused") {
  connection_fixture net{true};
  const nd::endpoint where = net.acceptor.address();
  net.acceptor = {};
  nd::connection& client = net.clients.emplace_back(nd::connection::dial(where, net.key));
  client.send_early();
  REQUIRE(net.run_until([&] { return client.ended(); }));
  CHECK(client.end() == nd::end_reason::refused);
}

TEST_CASE("a connection delivers its frames in order, and its end after them") {
  connection_fixture net{GENERATE(false, true)};
  const std::string large(3 << 20, 'x');
  nd::connection& client = net.dial();
  client.send(1, "early");
  client.send(2, large);
  client.send(3, "");
  REQUIRE(net.run_until([&] { return client.flushed(); }));
  net.clients.clear();
  REQUIRE(net.run_until(
      [&] { return !net.served.empty() && net.served.front().end() == nd::end_reason::closed; }));

  nd::connection& server = net.served.front();
  CHECK_FALSE(server.ended());
  CHECK(server.receive().value().payload == "early");
  CHECK((server.receive().value().payload == large));
  CHECK(server.receive().value().type == 3);
  CHECK(server.ended());
}

TEST_CASE("one poll loop serves 1,024 peers under the usual limit on open files") {
  constexpr std::size_t peers = 1024;
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  if (limit.rlim_max < 3 * peers) SKIP("the hard limit on open files is too low");
  limit.rlim_cur = 1024;
  REQUIRE(::setrlimit(RLIMIT_NOFILE, &limit) == 0);

  connection_fixture net{true, peers};
  for (std::size_t i = 0; i < peers; ++i) net.dial().send(1, "hello");
  std::size_t heard = 0;
  CHECK(net.run_until([&] {
    for (nd::connection& each : net.served) heard += each.receive().has_value();
    return heard == peers;
  }));
}

TEST_CASE("garbage and silent clients are dropped, and delay nobody") {
  connection_fixture net{GENERATE(false, true)};
  const nd::endpoint where = net.acceptor.address();
  const nd::descriptor web = sockets::plain_client(where, "GET / HTTP/1.1\r\n\r\n");
  const nd::descriptor huge = sockets::plain_client(where, std::string(64, '\xff'));
  std::vector<nd::descriptor> silent;
  for (std::size_t i = 0; i < 2 * nd::acceptor::max_unexpected; ++i) {
    silent.push_back(sockets::plain_client(where, i % 2 == 0 ? "" : "nccl"));
  }

  net.connect_pair();
  CHECK(net.served.size() == 1);
  CHECK(peer_has_closed(web));
  CHECK(peer_has_closed(huge));
  const auto kept = silent.size() - static_cast<std::size_t>(std::count_if(
                                        silent.begin(), silent.end(), peer_has_closed));
  CHECK(kept <= nd::acceptor::max_unexpected + 1);
}

TEST_CASE("a connection says why it ended") {
  connection_fixture net{GENERATE(false, true)};
  const auto ending_of = [&](nd::connection& conn) {
    REQUIRE(net.run_until([&] { return conn.end() != nd::end_reason::none; }));
    return conn.end();
  };

  SECTION("nothing listens") {
    const nd::endpoint where = net.acceptor.address();
    net.acceptor = {};
    CHECK(ending_of(net.clients.emplace_back(nd::connection::dial(where, net.key))) ==
          nd::end_reason::refused);
  }
  SECTION("another key") {
    net.key = nd::random_digest();
    CHECK(ending_of(net.dial()) == nd::end_reason::wrong_key);
    CHECK(net.served.empty());
    CHECK(net.acceptor.last_refusal().find("NCCLPP_SECRET") != std::string::npos);
  }
  SECTION("another version") {
    const nd::descriptor future = sockets::plain_client(
        net.acceptor.address(), nd::writer{}.raw(nd::handshake::magic).u32(99).take());
    REQUIRE(net.run_until([&] { return peer_has_closed(future); }));
    CHECK(net.acceptor.last_refusal().find("version 99") != std::string::npos);
  }
  SECTION("a huge length from an authenticated peer") {
    net.connect_pair();
    net.clients.front().send(std::make_shared<const std::string>(5, '\xff'));
    CHECK(ending_of(net.served.front()) == nd::end_reason::garbage);
  }
  SECTION("a peer that has stopped reading") {
    net.connect_pair();
    const nd::packet megabyte = nd::make_packet(1, std::string(1 << 20, 'x'));
    for (int i = 0; i < 100; ++i) net.clients.front().send(megabyte);
    CHECK(net.clients.front().end() == nd::end_reason::backlog);
  }
}

TEST_CASE("writing to a dead peer raises no SIGPIPE") {
  std::signal(SIGPIPE, SIG_DFL);
  connection_fixture net{GENERATE(false, true)};
  net.connect_pair();
  net.served.clear();
  nd::connection& client = net.clients.front();
  for (int i = 0; i < 100; ++i) client.send(1, "anyone?");
  CHECK(net.run_until([&] { return client.ended(); }));
  CHECK(client.end() == nd::end_reason::closed);
}

TEST_CASE("a child process holds none of a rank's sockets") {
  connection_fixture net{GENERATE(false, true)};
  net.connect_pair();
  const nd::endpoint where = net.acceptor.address();
  for (const nd::connection* each : {&net.clients.front(), &net.served.front()}) {
    CHECK((::fcntl(each->socket().get(), F_GETFD) & FD_CLOEXEC) != 0);
  }

  const pid_t child = ::fork();
  REQUIRE(child >= 0);
  if (child == 0) {
    // The child may reuse a number, and then run the destructor that once owned it.
    const int number = ::open("/dev/null", O_RDONLY);
    net.acceptor = {};
    if (::fcntl(number, F_GETFD) < 0) ::_exit(1);
    ::alarm(60);
    ::raise(SIGSTOP);
    ::_exit(0);
  }
  int status = 0;
  ::waitpid(child, &status, WUNTRACED);
  REQUIRE(WIFSTOPPED(status));

  net.served.clear();
  net.acceptor = {};
  CHECK(net.run_until([&] { return net.clients.front().ended(); }));
  CHECK_FALSE(sockets::plain_client(where));
  ::kill(child, SIGKILL);
  ::waitpid(child, nullptr, 0);
}

TEST_CASE("a Unix socket refuses another user, even one with the key") {
  constexpr uid_t nobody = 65534;
  connection_fixture net{false};
  if (::geteuid() != 0 || ::seteuid(nobody) != 0) SKIP("only root can act as another user");
  const nd::descriptor other_user = sockets::plain_client(net.acceptor.address());
  const nd::end_reason own_end = net.dial().end();
  const nd::listener foreign = nd::listener::local();
  REQUIRE(::seteuid(0) == 0);

  CHECK(own_end == nd::end_reason::wrong_user);
  CHECK(nd::connection::dial(foreign.address(), net.key).end() == nd::end_reason::wrong_user);
  char byte = 0;
  ssize_t count = -1;
  CHECK(net.run_until(
      [&] { return (count = ::recv(other_user.get(), &byte, 1, MSG_DONTWAIT)) >= 0; }));
  CHECK(count == 0);  // Closed without the first message of the handshake.
  CHECK(net.served.empty());
}
