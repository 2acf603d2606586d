#include <ncclpp/detail/bootstrap/job_ticket.hpp>
#include <ncclpp/detail/bootstrap/rendezvous_protocol.hpp>
#include <ncclpp/detail/net/handshake.hpp>
#include <ncclpp/detail/net/job_roster.hpp>
#include <ncclpp/detail/net/wire.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

namespace nd = ncclpp::detail;

namespace {

std::string hex_of(const nd::digest& hash) { return nd::to_hex(nd::as_bytes(hash)); }

// Moves what one end has to say to the other, and returns it.
std::string relay(nd::handshake& from, nd::handshake& to) {
  std::string bytes = from.take_output();
  std::string_view rest = bytes;
  to.feed(rest);
  return bytes;
}

}  // namespace

TEST_CASE("SHA-256 and HMAC match their published test vectors") {
  CHECK(hex_of(nd::sha256("")) ==
        "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  CHECK(hex_of(nd::sha256("abc")) ==
        "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  CHECK(hex_of(nd::sha256("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq")) ==
        "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
  CHECK(hex_of(nd::sha256(std::string(1000000, 'a'))) ==
        "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
  // RFC 4231, case 2. HMAC pads a short key with zeros.
  CHECK(hex_of(nd::hmac({'J', 'e', 'f', 'e'}, "what do ya want for nothing?")) ==
        "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
}

TEST_CASE("a reader fails for good at the first bad field") {
  const std::string bytes = nd::writer{}.i32(-2).text("abc").u16(0x0102).take();
  CHECK(nd::to_hex(bytes) == "feffffff030000006162630201");

  nd::reader good{bytes};
  CHECK(good.i32() == -2);
  CHECK(good.text() == "abc");
  CHECK_FALSE(good.complete());
  CHECK(good.u16() == 0x0102);
  CHECK(good.complete());

  nd::reader bad{bytes};
  CHECK(bad.count() == 0);
  CHECK(bad.text().empty());
  CHECK_FALSE(bad.ok());
}

TEST_CASE("a frame beyond the limit is refused from its header") {
  nd::frame_decoder decoder;
  decoder.feed(*nd::make_packet(7, "first"));
  decoder.feed(nd::writer{}.count(nd::max_frame_bytes + 1).take());
  CHECK(decoder.next().value().payload == "first");
  CHECK(decoder.broken());
  CHECK_FALSE(decoder.next());
}

TEST_CASE("the roster of the largest job fits in a frame") {
  std::vector<nd::roster_entry> entries;
  for (int rank = 0; rank < nd::max_ranks; ++rank) {
    std::string longest = std::to_string(rank);
    longest.resize(nd::max_name_bytes, 'x');
    nd::digest name{};
    longest.copy(name.data(), name.size());
    entries.push_back({longest, rank, longest, nd::endpoint::local(name)});
  }
  const std::string bytes = nd::admission{{}, {}, nd::roster_table{entries}}.encode();
  CHECK(bytes.size() <= nd::max_frame_bytes);
  const nd::roster_entry last = nd::admission::decode(bytes).value().entries[nd::max_ranks - 1];
  CHECK(last.host == entries.back().host);
  CHECK(last.address == entries.back().address);
}

TEST_CASE("a roster gives back every entry, and decodes only whole") {
  const std::vector<nd::roster_entry> entries{
      {"node7", 4711, "0000:1c:00.0", *nd::endpoint::numeric("10.1.0.0", 80)},
      {"node7", 1 << 22, "0000:2c:00.0", *nd::endpoint::numeric("10.1.0.0", 65535)},
      {"node8", 1, "0000:1c:00.0", *nd::endpoint::numeric("2001:db8::1", 1)},
      {"node7", 2, "", nd::endpoint::local(nd::sha256("name"))},
      {"", 0, "", {}}};
  const std::string bytes = nd::admission{{}, {}, nd::roster_table{entries}}.encode();
  const nd::roster_table table = nd::admission::decode(bytes).value().entries;
  REQUIRE(table.size() == 5);
  int rank = 0;
  for (const nd::roster_entry& expected : entries) {
    const nd::roster_entry found = table[rank++];
    CHECK(found.host == expected.host);
    CHECK(found.pid == expected.pid);
    CHECK(found.gpu == expected.gpu);
    CHECK(found.address == expected.address);
  }
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    CHECK_FALSE(nd::admission::decode(bytes.substr(0, size)));
  }
  std::string unknown_host = bytes;
  unknown_host[bytes.size() - 12] = 3;
  CHECK_FALSE(nd::admission::decode(unknown_host));
}

TEST_CASE("the handshake admits the holder of the key and nobody else") {
  using role = nd::handshake::role;
  using status = nd::handshake::status;
  const nd::digest key = nd::sha256("key");
  nd::handshake server{role::server, key, nd::random_digest()};

  SECTION("the same key, and then a replay of it") {
    nd::handshake client{role::client, key, nd::random_digest()};
    CHECK(client.take_output().empty());
    relay(server, client);
    const std::string recorded = relay(client, server);
    relay(server, client);
    CHECK(server.state() == status::accepted);
    CHECK(client.state() == status::accepted);

    nd::handshake later{role::server, key, nd::random_digest()};
    std::string_view replay = recorded;
    later.feed(replay);
    CHECK(later.state() == status::wrong_key);
  }
  SECTION("an early proof, after any part of the server's hello") {
    const std::string hello = server.take_output();
    const std::size_t heard = GENERATE(0U, 5U, 12U, 20U, 44U);
    nd::handshake client{role::client, key, nd::random_digest()};
    std::string_view first = std::string_view{hello}.substr(0, heard);
    std::string_view rest = std::string_view{hello}.substr(heard);
    client.feed(first);
    client.prove_early();
    relay(client, server);
    CHECK(server.state() == status::accepted);
    client.feed(rest);
    CHECK(client.state() == status::pending);
    relay(server, client);
    CHECK(client.state() == status::accepted);
    CHECK(client.take_output().empty());
  }
  SECTION("an early proof that was made for another rank") {
    nd::job_roster job;
    nd::handshake client{role::client, job.key_of(1), nd::random_digest()};
    nd::handshake other{role::server, job.key_of(2), nd::random_digest()};
    client.prove_early();
    relay(client, other);
    CHECK(other.state() == status::wrong_key);
  }
  SECTION("another key learns nothing") {
    nd::handshake client{role::client, nd::sha256("other"), nd::random_digest()};
    relay(server, client);
    relay(client, server);
    CHECK(relay(server, client) == std::string(32, '\0'));
    CHECK(server.state() == status::wrong_key);
    CHECK(client.state() == status::wrong_key);
  }
  SECTION("a client's own proof, sent back to it") {
    nd::handshake client{role::client, key, {}};
    nd::handshake keyless_server{role::server, {}, {}};
    relay(keyless_server, client);
    const std::string said = client.take_output();
    std::string_view echo = std::string_view{said}.substr(said.size() - 32);
    client.feed(echo);
    CHECK(client.state() == status::wrong_key);
  }
}

TEST_CASE("a ticket of another version is refused by name") {
  std::string bytes = nd::job_ticket{}.encode();
  bytes[nd::job_ticket::magic.size()] = 99;
  std::string why;
  CHECK_FALSE(nd::job_ticket::decode(bytes, why));
  CHECK(why.find("version 99") != std::string::npos);
}
