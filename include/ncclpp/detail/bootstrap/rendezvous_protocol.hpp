#pragma once

/// \file
/// The messages of the rendezvous. Each decoder gives nothing for bytes that are not its message.

#include <ncclpp/detail/net/job_roster.hpp>
#include <ncclpp/detail/net/wire.hpp>

#include <optional>
#include <string>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

enum class rendezvous_message : std::uint8_t {
  arrive = 1,   ///< To rank 0: an `arrival`.
  out_of_time,  ///< To rank 0: my deadline has passed, so tell everyone who is missing.
  admit,        ///< From rank 0: an `admission`.
  reject,       ///< From rank 0: a `rejection`.
};

/// The longest host name or bus id. It keeps the largest `admission` within a frame.
inline constexpr std::size_t max_name_bytes = 64;
inline constexpr std::size_t max_problem_bytes = 2048;

/// What a rank tells rank 0 about itself.
struct arrival {
  int rank = 0;
  int size = 0;
  member self;             ///< Its address is the rank's Unix socket.
  std::uint16_t port = 0;  ///< The rank's TCP port, if it has opened one.
  digest socket_domain{};  ///< Equal among ranks that can use each other's Unix sockets.
  digest nccl_host{};      ///< Equal among ranks that NCCL takes to be on one host.
  int nccl_version = 0;
  bool may_share_gpu = false;
  std::string problem;  ///< Why it cannot take part, if it cannot.

  std::string encode() const {
    writer out;
    out.i32(rank).i32(size).text(self.host).i32(self.pid).text(self.gpu);
    self.address.write(out);
    out.u16(port).raw(as_bytes(socket_domain)).raw(as_bytes(nccl_host)).i32(nccl_version);
    return out.u8(may_share_gpu ? 1 : 0).text(problem.substr(0, max_problem_bytes)).take();
  }

  static std::optional<arrival> decode(std::string_view bytes) {
    reader in{bytes};
    arrival result;
    result.rank = in.index(max_ranks);
    result.size = in.index(max_ranks + 1);
    result.self = {in.text(max_name_bytes), in.i32(), in.text(max_name_bytes), endpoint::read(in)};
    result.port = in.u16();
    in.raw(result.socket_domain);
    in.raw(result.nccl_host);
    result.nccl_version = in.i32();
    result.may_share_gpu = in.u8() != 0;
    result.problem = in.text(max_problem_bytes);
    if (!in.complete() || result.rank >= result.size) return std::nullopt;
    return result;
  }
};

/// Everyone has arrived, and they fit together.
struct admission {
  nccl_id_bytes nccl_id{};
  digest salt{};  ///< Makes the roster's key, which is never sent, a fresh one.
  std::vector<member> members;

  std::string encode() const {
    writer out;
    out.raw(as_bytes(nccl_id)).raw(as_bytes(salt)).count(members.size());
    for (const member& each : members) {
      each.address.write(out.text(each.host).i32(each.pid).text(each.gpu));
    }
    return out.take();
  }

  static std::optional<admission> decode(std::string_view bytes) {
    constexpr std::size_t smallest_member = 31;
    reader in{bytes};
    admission result;
    in.raw(result.nccl_id);
    in.raw(result.salt);
    result.members.resize(in.count(smallest_member));
    for (member& each : result.members) {
      each = {in.text(max_name_bytes), in.i32(), in.text(max_name_bytes), endpoint::read(in)};
    }
    if (!in.complete()) return std::nullopt;
    return result;
  }
};

/// The rendezvous has failed. Thrown within it, and turned into a rendezvous_error at its edge.
struct rejection {
  std::string reason;
  std::vector<int> suspects = {};

  std::string encode() const {
    writer out;
    out.text(reason).count(suspects.size());
    for (const int rank : suspects) out.i32(rank);
    return out.take();
  }

  static std::optional<rejection> decode(std::string_view bytes) {
    reader in{bytes};
    rejection result{in.text()};
    result.suspects.resize(in.count(sizeof(std::int32_t)));
    for (int& rank : result.suspects) rank = in.index(max_ranks);
    if (!in.complete()) return std::nullopt;
    return result;
  }
};

}  // namespace detail
NCCLPP_END_NAMESPACE
