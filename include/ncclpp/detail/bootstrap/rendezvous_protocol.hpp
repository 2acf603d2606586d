#pragma once

/// \file
/// What both sides of a rendezvous share: its messages and its deadline. Each rank sends rank 0 an
/// `arrival`, and rank 0 answers all of them with the same `admission` or `rejection`.

#include <ncclpp/detail/base/threads.hpp>
#include <ncclpp/detail/bootstrap/gpu_identity.hpp>
#include <ncclpp/detail/bootstrap/nccl_settings.hpp>
#include <ncclpp/detail/net/job_roster.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

enum class rendezvous_message : std::uint8_t {
  arrive = 1,       ///< To rank 0: an `arrival`.
  out_of_time = 2,  ///< To rank 0: the sender's deadline has passed, so say now who is missing.
  admit = 3,        ///< From rank 0: an `admission`.
  reject = 4,       ///< From rank 0: a `rejection`.
  leave = 5,        ///< To rank 0: the sender's options::stop is set.
};

/// What a rank tells rank 0 about itself. Each `decode` here gives nothing for malformed bytes.
struct arrival {
  static constexpr std::size_t max_problem_bytes = 2048;

  int rank = 0;
  int size = 0;
  roster_entry self;       ///< Its address is the rank's Unix socket.
  std::uint16_t port = 0;  ///< The rank's TCP port, if it has opened one.
  digest socket_domain{};  ///< Equal among ranks that can use each other's Unix sockets.
  digest nccl_host{};      ///< Equal among ranks that NCCL takes to be on one host.
  gpu_uuid uuid{};
  int nccl_version = 0;
  bool may_share_gpu = false;
  std::string nccl_settings;  ///< From `own_nccl_settings`.
  std::string extra_id;       ///< From `extra_id_of`.
  std::string problem;        ///< Why the rank cannot take part, or empty if it can.
  endpoint seen_from;  ///< Not sent. Rank 0 notes here the address of a rank on another host.

  NCCLPP_COLD std::string encode() const {
    writer out;
    self.write(out.i32(rank).i32(size));
    out.u16(port).raw(as_bytes(socket_domain)).raw(as_bytes(nccl_host)).raw(as_bytes(uuid));
    out.i32(nccl_version).u8(may_share_gpu ? 1 : 0).text(nccl_settings).text(extra_id);
    return out.text(problem.substr(0, max_problem_bytes)).take();
  }

  NCCLPP_COLD static std::optional<arrival> decode(std::string_view bytes) {
    reader in{bytes};
    arrival result;
    result.rank = in.index(max_ranks);
    result.size = in.index(max_ranks + 1);
    result.self = roster_entry::read(in);
    result.port = in.u16();
    in.raw(result.socket_domain);
    in.raw(result.nccl_host);
    in.raw(result.uuid);
    result.nccl_version = in.i32();
    result.may_share_gpu = in.u8() != 0;
    result.nccl_settings = in.text(max_settings_bytes);
    result.extra_id = in.text(sizeof(nccl_id_bytes));
    in.require(result.extra_id.size() % sizeof(nccl_id_bytes) == 0);
    result.problem = in.text(max_problem_bytes);
    if (!in.complete() || result.rank >= result.size) return std::nullopt;
    return result;
  }
};

/// Says that all ranks have arrived, and that they can form a communicator.
struct admission {
  nccl_id_bytes nccl_id{};
  digest salt{};  ///< The ranks derive `job_roster::key` from this, so that it is never sent.
  roster_table entries;
  std::string extra_ids = {};  ///< Those of the arrivals, in rank order.

  NCCLPP_COLD std::string encode() const {
    writer out;
    entries.write(out.raw(as_bytes(nccl_id)).raw(as_bytes(salt)).text(extra_ids));
    return out.take();
  }

  NCCLPP_COLD static std::optional<admission> decode(std::string_view bytes) {
    reader in{bytes};
    admission result;
    in.raw(result.nccl_id);
    in.raw(result.salt);
    result.extra_ids = in.text();
    in.require(result.extra_ids.size() % sizeof(nccl_id_bytes) == 0);
    result.entries = roster_table::read(in);
    if (!in.complete()) return std::nullopt;
    return result;
  }
};

/// Says why the rendezvous failed. It is also thrown, until `rendezvous::run` makes it an error.
struct rejection {
  std::string reason;
  std::vector<int> suspects = {};

  NCCLPP_COLD std::string encode() const {
    writer out;
    out.text(reason).count(suspects.size());
    for (const int rank : suspects) out.i32(rank);
    return out.take();
  }

  NCCLPP_COLD static std::optional<rejection> decode(std::string_view bytes) {
    reader in{bytes};
    rejection result{in.text()};
    for (auto n = in.count(4); n > 0; --n) result.suspects.push_back(in.index(max_ranks));
    if (!in.complete()) return std::nullopt;
    return result;
  }
};

/// Throws a `rejection` that has one suspect.
[[noreturn]] NCCLPP_COLD inline void throw_rejection(int suspect, const std::string& reason) {
  throw rejection{reason, {suspect}};
}

/// The deadline of a rendezvous, and the time at which a long wait is logged, once.
class wait_limit {
 public:
  explicit wait_limit(milliseconds timeout, milliseconds warn_after = no_timeout,
                      const stop_flag* stop = nullptr)
      : deadline_{timeout, stop}, warning_{warn_after} {}

  const countdown& deadline() const noexcept { return deadline_; }
  bool expired() const noexcept { return deadline_.expired(); }
  const stop_flag* stop() const noexcept { return deadline_.stop(); }
  /// Whether options::stop is why it has expired.
  bool stopped() const noexcept { return is_set(stop()); }
  milliseconds waited() const noexcept { return elapsed_since(start_); }
  bool warning_due() const noexcept { return warning_.expired(); }
  /// When a wait must end, to check for the warning or the deadline.
  clock::time_point next_check() const noexcept {
    return (std::min)(deadline_.next_check(), warning_.next_check());
  }

  /// `limit`, or the time left if that is less.
  milliseconds at_most(milliseconds limit) const noexcept {
    return std::clamp(deadline_.left(), milliseconds{1}, limit);
  }

  NCCLPP_COLD void warn(int rank, std::string_view awaited) {
    warning_ = countdown{no_timeout};
    log_without_blocking(
        text("connect on rank ", rank, " has waited ", waited(), " for ", printable(awaited)));
  }

 private:
  clock::time_point start_ = clock::now();
  countdown deadline_;
  countdown warning_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
