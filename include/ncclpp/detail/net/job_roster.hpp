#pragma once

/// \file
/// The result of a rendezvous: who the ranks of a job are, and how to reach them.

#include <ncclpp/detail/net/digest.hpp>
#include <ncclpp/detail/net/listener.hpp>
#include <ncclpp/detail/net/roster_table.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The bytes of an `ncclUniqueId`.
using nccl_id_bytes = std::array<char, 128>;

/// Every rank has the same roster, except for `rank` and `own_listener`.
struct job_roster {
  int rank = 0;
  nccl_id_bytes nccl_id{};
  digest key{};  ///< The source of `key_of`. It is random, and new for each `connect`.
  roster_table entries;
  /// This listens before any rank learns its address, so a refused connection means that this rank
  /// has exited. It is a Unix socket if the job is on one host, and TCP otherwise.
  listener own_listener;
  std::string extra_ids = {};  ///< What follows `nccl_id`: see runtime/scalable_init.hpp.

  int size() const noexcept { return entries.size(); }
  roster_entry operator[](int of) const { return entries[of]; }

  /// Authenticates the connections to one rank. Every other rank refuses a proof of it.
  NCCLPP_COLD digest key_of(int listening_rank) const {
    return hmac(key, writer{}.raw("rank").i32(listening_rank).take());
  }
};

}  // namespace detail
NCCLPP_END_NAMESPACE
