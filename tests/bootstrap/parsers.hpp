#pragma once

/// \file
/// Every parser of net/ and bootstrap/ behind one function, for fuzzing.

#include <ncclpp/detail/bootstrap/arrival_table.hpp>
#include <ncclpp/detail/bootstrap/launcher_detector.hpp>
#include <ncclpp/detail/net/handshake.hpp>
#include <ncclpp/detail/net/message_codec.hpp>
#include <ncclpp/detail/net/wire.hpp>

#include <stdexcept>

namespace parsers {

namespace nd = ncclpp::detail;

inline void expect(bool holds, const char* property) {
  if (!holds) throw std::logic_error{property};
}

template <class Message>
bool round_trip(std::string_view bytes) {
  const auto message = Message::decode(bytes);
  if (!message) return false;
  const std::string again = message->encode();
  expect(again.size() == bytes.size(), "a message has no bytes that its decoder ignores");
  expect(Message::decode(again).value().encode() == again, "a decoded message encodes to itself");
  return true;
}

inline std::vector<std::string> cut_frames(std::string_view bytes, std::size_t step) {
  nd::frame_decoder decoder;
  std::vector<std::string> payloads;
  for (std::size_t at = 0; at < bytes.size(); at += step) {
    decoder.feed(bytes.substr(at, step));
    while (auto next = decoder.next()) payloads.push_back(std::move(next->payload));
  }
  return payloads;
}

inline bool admission(std::string_view bytes) {
  if (!round_trip<nd::admission>(bytes)) return false;
  const nd::roster_table table = nd::admission::decode(bytes)->entries;
  for (int rank = 0; rank < table.size(); ++rank) {
    expect(table[rank].host.size() <= nd::max_name_bytes, "every entry of a roster can be read");
  }
  return true;
}

// A stream of arrivals, as rank 0 reads them.
inline bool arrivals(std::string_view bytes) {
  const std::vector<std::string> payloads = cut_frames(bytes, bytes.size());
  expect(payloads == cut_frames(bytes, 3), "frames do not depend on how the stream is cut");
  nd::arrival_table table;
  nd::arrival root;
  root.size = 3;
  table.add(root);
  for (const std::string& payload : payloads) {
    if (round_trip<nd::arrival>(payload)) table.add(*nd::arrival::decode(payload));
  }
  const auto problem = table.problem();
  expect(!problem || !problem->suspects.empty(), "a problem names a rank");
  expect(problem || !table.full() || table.missing().empty(), "a full table lacks nobody");
  return table.full();
}

inline bool handshake(nd::handshake::role side, std::string_view bytes) {
  nd::handshake end{side, nd::sha256("a key that no sample has"), {}};
  end.feed(bytes);
  expect(end.state() != nd::handshake::status::accepted, "nobody gets in without the key");
  return end.state() == nd::handshake::status::wrong_key;
}

template <class Message>
bool side_message(std::string_view bytes) {
  nd::rank_address address;
  Message message;
  if (!nd::message_codec::decode(bytes, 4, address, message)) return false;
  expect(address.rank >= 0 && address.rank < address.size && address.size <= 4,
         "an address is within the job");
  return true;
}

/// The first byte picks a parser for the rest. Returns whether that read the input to its end, and
/// throws if a property is broken.
inline bool feed(std::string_view input) {
  if (input.empty()) return false;
  const std::string_view bytes = input.substr(1);
  std::string why;
  switch (input.front()) {
    case 'f': return arrivals(bytes);
    case 'a': return admission(bytes);
    case 'r': return round_trip<nd::rejection>(bytes);
    case 's': return handshake(nd::handshake::role::server, bytes);
    case 'c': return handshake(nd::handshake::role::client, bytes);
    case 't': return nd::job_ticket::decode(bytes, why).has_value();
    case 'h': return nd::parse_address(bytes).has_value();
    case 'n': return nd::first_slurm_node(bytes).has_value();
    case 'i': return nd::interface_selected("eth0", bytes);
    case 'S': return side_message<nd::rank_report>(bytes);
    case 'D': return side_message<nd::analyzer_reply>(bytes);
    case 'R': return side_message<nd::rank_record>(bytes);
    default: return false;
  }
}

/// A well-formed input for each parser.
inline std::vector<std::string> samples() {
  const nd::endpoint address = *nd::endpoint::numeric("2001:db8::1", 80);
  const nd::roster_entry entry{"node7", 4711, "0000:1c:00.0", address};
  std::string stream;
  for (const int rank : {1, 2}) {
    nd::arrival newcomer;
    newcomer.rank = rank;
    newcomer.size = 3;
    newcomer.self = entry;
    stream += *nd::make_packet(nd::rendezvous_message::arrive, newcomer.encode());
  }
  const std::string hello =
      nd::handshake{nd::handshake::role::server, {}, {}}.take_output() + std::string(32, 'p');
  const nd::rank_address first{0, 4, 0};
  return {'f' + stream,
          'S' + nd::message_codec::encode(first, nd::rank_report{}),
          'D' + nd::message_codec::encode(first, nd::analyzer_reply{}),
          'R' + nd::message_codec::encode(first, nd::rank_record{}),
          'a' + nd::admission{{}, {}, nd::roster_table{{entry, entry}}}.encode(),
          'r' + nd::rejection{"ranks 1-2 never arrived", {1, 2}}.encode(),
          's' + hello,
          'c' + hello,
          't' + nd::job_ticket{{}, {address}}.encode(),
          "h[2001:db8::1]:29500",
          "nr[2-3]n[07,09-12],login",
          "i^=lo,docker0"};
}

}  // namespace parsers
