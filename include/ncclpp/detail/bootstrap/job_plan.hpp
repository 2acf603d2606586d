#pragma once

#include <ncclpp/detail/bootstrap/address.hpp>
#include <ncclpp/detail/bootstrap/job_ticket.hpp>
#include <ncclpp/job/placement.hpp>

#include <string>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Every way of starting a job comes down to this.
struct job_plan {
  std::string_view launcher;
  placement place;
  bool one_host = false;  ///< Known before the ranks have met.

  // Where rank 0 is: at `address`, or where the ticket says, which is in `file` if one is named.
  job_ticket pass;
  host_and_port address;
  std::string file;
  std::string address_source;  ///< The variable that `address` came from, for messages.

  std::string secret;  ///< Proved along with the ticket's token.

  digest key_for(const job_ticket& held) const {
    return hmac(sha256(secret), as_bytes(held.token));
  }

  /// The ports that rank 0 may be listening on.
  std::vector<std::uint16_t> ports_for(const job_ticket& held) const {
    return address.port == 0 ? held.ports() : std::vector<std::uint16_t>{address.port};
  }

  /// A plan whose ranks know `name` without being told. NCCLPP_JOB_ID extends it.
  static job_plan named(std::string_view launcher, const placement& place, std::string_view name) {
    job_plan plan;
    plan.launcher = launcher;
    plan.place = place;
    plan.one_host = place.size == 1 || place.local_size == place.size;
    plan.pass.token = sha256(writer{}.text(name).text(setting("NCCLPP_JOB_ID")).take());
    plan.secret = setting("NCCLPP_SECRET");
    return plan;
  }

  /// Loopback means one host, unless the launcher says otherwise: people often give it to the ranks
  /// on rank 0's host, and a real name to the rest.
  void meet_at(host_and_port where, std::string source) {
    one_host = one_host || (where.is_loopback() && place.local_size == 0);
    address = std::move(where);
    address_source = std::move(source);
  }
};

}  // namespace detail
NCCLPP_END_NAMESPACE
