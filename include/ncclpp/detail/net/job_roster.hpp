#pragma once

/// \file
/// The result of a rendezvous: who the ranks of a job are, and how to reach them.

#include <ncclpp/detail/net/listener.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The bytes of an `ncclUniqueId`.
using nccl_id_bytes = std::array<char, 128>;

/// The longest host name or bus id. It keeps the roster of the largest job within one frame.
inline constexpr std::size_t max_name_bytes = 64;

/// One rank, as the other ranks know it.
struct roster_entry {
  std::string host;
  int pid = 0;
  std::string gpu;   ///< The PCI bus id.
  endpoint address;  ///< The address of its `job_roster::own_listener`.

  void write(writer& out) const { address.write(out.text(host).i32(pid).text(gpu)); }

  NCCLPP_COLD static roster_entry read(reader& in) {
    return {in.text(max_name_bytes), in.i32(), in.text(max_name_bytes), endpoint::read(in)};
  }
};

/// Every rank has the same roster, except for `rank` and `own_listener`.
struct job_roster {
  int rank = 0;
  nccl_id_bytes nccl_id{};
  digest key{};  ///< Authenticates the connections between the ranks. It is new for each `connect`.
  std::shared_ptr<const std::vector<roster_entry>> entries;  ///< Indexed by rank.
  /// This listens before any rank learns its address, so a refused connection means that this rank
  /// has exited. It is a Unix socket if the job is on one host, and TCP otherwise.
  listener own_listener;

  int size() const noexcept { return static_cast<int>(entries->size()); }
  const roster_entry& operator[](int of) const { return (*entries)[static_cast<std::size_t>(of)]; }
};

}  // namespace detail
NCCLPP_END_NAMESPACE
