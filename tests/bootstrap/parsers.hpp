#pragma once

/// \file
/// Every parser of the job layer behind one function, for fuzzing.

#include <ncclpp/detail/bootstrap/arrival_table.hpp>
#include <ncclpp/detail/bootstrap/job_ticket.hpp>
#include <ncclpp/detail/net/frame.hpp>
#include <ncclpp/detail/net/handshake.hpp>
#include <ncclpp/detail/net/message_codec.hpp>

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

// A stream of arrivals, as rank 0 hears them.
inline bool arrivals(std::string_view bytes) {
  const std::vector<std::string> payloads = cut_frames(bytes, bytes.size());
  expect(payloads == cut_frames(bytes, 3), "frames do not depend on how the stream is cut");
  nd::attendance room;
  nd::arrival root;
  root.size = 3;
  room.add(root);
  for (const std::string& payload : payloads) {
    if (round_trip<nd::arrival>(payload)) room.add(*nd::arrival::decode(payload));
  }
  const auto objection = room.objection();
  expect(!objection || !objection->suspects.empty(), "an objection names a rank");
  expect(objection || !room.full() || room.missing().empty(), "a full room lacks nobody");
  return room.full();
}

inline bool handshake(nd::handshake::role side, std::string_view bytes) {
  nd::handshake end{side, nd::sha256("a key that no sample has"), {}};
  end.feed(bytes);
  expect(end.state() != nd::handshake::status::accepted, "nobody gets in without the key");
  return end.state() == nd::handshake::status::wrong_key;
}

template <class Message>
bool side_message(std::string_view bytes) {
  nd::seat_address seat;
  Message message;
  if (!nd::decode_for(bytes, 4, seat, message)) return false;
  expect(seat.rank >= 0 && seat.rank < seat.size && seat.size <= 4, "a seat is within the job");
  return true;
}

/// The first byte picks a parser for the rest. Returns whether that read the input to its end, and
/// throws if a property is broken.
inline bool feed(std::string_view input) {
  if (input.empty()) return false;
  const std::string_view bytes = input.substr(1);
  std::string why;
  switch (input.front()) {
    case 'f':
      return arrivals(bytes);
    case 'a':
      return round_trip<nd::admission>(bytes);
    case 'r':
      return round_trip<nd::rejection>(bytes);
    case 's':
      return handshake(nd::handshake::role::server, bytes);
    case 'c':
      return handshake(nd::handshake::role::client, bytes);
    case 't':
      return nd::job_ticket::decode(bytes, why).has_value();
    case 'h':
      return nd::parse_address(bytes).has_value();
    case 'n':
      return nd::first_slurm_node(bytes).has_value();
    case 'i':
      return nd::interface_selected("eth0", bytes);
    case 'S':
      return side_message<nd::statement>(bytes);
    case 'D':
      return side_message<nd::directive>(bytes);
    case 'R':
      return nd::decode_record(bytes, 4).has_value();
    default:
      return false;
  }
}

/// A well-formed input for each parser.
inline std::vector<std::string> samples() {
  const nd::endpoint address = *nd::endpoint::numeric("2001:db8::1", 80);
  const nd::member member{"node7", 4711, "0000:1c:00.0", address};
  std::string stream;
  for (const int rank : {1, 2}) {
    nd::arrival newcomer;
    newcomer.rank = rank;
    newcomer.size = 3;
    newcomer.self = member;
    stream += *nd::make_packet(nd::rendezvous_message::arrive, newcomer.encode());
  }
  const std::string greeting =
      nd::handshake{nd::handshake::role::server, {}, {}}.take_output() + std::string(32, 'p');
  nd::seat_record record;
  record.seat.size = 4;
  return {'f' + stream,
          'S' + nd::encode_for(record.seat, nd::statement{}),
          'D' + nd::encode_for(record.seat, nd::directive{}),
          'R' + nd::encode_record(record),
          'a' + nd::admission{{}, {}, {member, member}}.encode(),
          'r' + nd::rejection{"ranks 1-2 never arrived", {1, 2}}.encode(),
          's' + greeting,
          'c' + greeting,
          't' + nd::job_ticket{{}, {address}}.encode(),
          "h[2001:db8::1]:29500",
          "nr[2-3]n[07,09-12],login",
          "i^=lo,docker0"};
}

}  // namespace parsers
