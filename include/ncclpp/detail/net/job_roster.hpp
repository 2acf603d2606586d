#pragma once

/// \file
/// What the rendezvous leaves each rank with.

#include <ncclpp/detail/net/listener.hpp>

#include <memory>
#include <string>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The bytes of an `ncclUniqueId`.
using nccl_id_bytes = std::array<char, 128>;

/// One rank, as the others know it.
struct member {
  std::string host;
  int pid = 0;
  std::string gpu;   ///< The PCI bus id.
  endpoint address;  ///< Where its `roster::door` listens.
};

/// Every rank has the same roster, but for `rank` and `door`.
struct roster {
  int rank = 0;
  nccl_id_bytes nccl_id{};
  digest key{};  ///< Fresh for each `connect`. Links between the members prove it.
  std::shared_ptr<const std::vector<member>> members;  ///< Indexed by rank.

  /// Listening since before any rank learned its address, so that a refused connection means that
  /// this rank is gone. A Unix socket if the job is on one host, else TCP.
  listener door;

  int size() const noexcept { return static_cast<int>(members->size()); }
  const member& operator[](int of) const noexcept {
    return (*members)[static_cast<std::size_t>(of)];
  }
};

}  // namespace detail
NCCLPP_END_NAMESPACE
