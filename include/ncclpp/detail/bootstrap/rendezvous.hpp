#pragma once

/// \file
/// Brings the ranks of a job together before NCCL is involved.

#include <ncclpp/core/errors.hpp>
#include <ncclpp/detail/bootstrap/rendezvous_client.hpp>
#include <ncclpp/detail/bootstrap/rendezvous_server.hpp>
#include <ncclpp/detail/net/job_roster.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// This process, as it presents itself to rank 0.
inline arrival describe_rank(const placement& place, std::string gpu, int nccl_version) {
  constexpr int first_with_multi_rank_gpu = 23003;
  const std::string host_id = setting("NCCL_HOSTID");
  arrival self;
  self.rank = place.rank;
  self.size = place.size;
  self.self = {this_host_name(), ::getpid(), std::move(gpu), {}};
  self.socket_domain = unix_socket_domain();
  self.nccl_host = sha256(host_id.empty() ? this_machine() : host_id);
  self.nccl_version = nccl_version;
  self.may_share_gpu = nccl_version >= first_with_multi_rank_gpu &&
                       parse_integer(setting("NCCL_MULTI_RANK_GPU_ENABLE"), 1, 1 << 30);
  return self;
}

/// One rendezvous of one rank. It leaves nothing behind, so a job can hold any number in turn.
class rendezvous {
 public:
  rendezvous(const job_plan& plan, arrival self, wait_limit limit)
      : plan_{plan}, self_{std::move(self)}, limit_{limit} {}

  /// Blocks until the limit, or a few seconds beyond it to learn or tell who is at fault. Throws
  /// rendezvous_error, or what `make_id` throws, which only rank 0 calls.
  roster run(const std::function<nccl_id_bytes()>& make_id, const error_context& context) {
    try {
      if (self_.size == 1) return roster_from({make_id(), random_digest(), {self_.self}});
      open_doors();
      return roster_from(self_.rank == 0 ? as_root(make_id) : as_guest());
    } catch (rejection& failure) {
      throw rendezvous_error{heading(context) + failure.reason, context,
                             std::move(failure.suspects)};
    } catch (const std::system_error& failure) {
      throw rendezvous_error{heading(context) + failure.what(), context, {self_.rank}};
    }
  }

 private:
  // Which of the two the job will use is known only once all ranks have arrived.
  void open_doors() {
    local_door_ = listener::local();
    self_.self.address = local_door_.address();
    if (plan_.one_host) return;
    tcp_door_ = listener{endpoint::any()};
    self_.port = tcp_door_.address().port;
  }

  admission as_guest() {
    approach search{plan_};
    auto root = search.find(limit_);
    if (!root) {
      throw rejection{text("rank 0 never arrived, or had given up. Looked for ", limit_.waited(),
                           ": ", search.obstacle()),
                      {0}};
    }
    key_ = search.key();
    return present(std::move(*root), self_, limit_);
  }

  admission as_root(const std::function<nccl_id_bytes()>& make_id) {
    const bool by_file = !plan_.file.empty();
    if (by_file) check_file_is_free();
    const job_ticket pass = by_file ? job_ticket::issue(plan_.one_host) : plan_.pass;
    key_ = plan_.key_for(pass);
    reception desk{open_entrances(pass), key_, self_};
    std::optional<ticket_file> offer;
    if (by_file) offer.emplace(plan_.file, pass);
    return desk.run(limit_, make_id);
  }

  std::vector<listener> open_entrances(const job_ticket& pass) {
    std::vector<listener> entrances;
    if (!try_listen(pass.local_address(), entrances)) {
      throw rejection{
          text("another process holds this job's socket, ", pass.local_address().to_string(),
               ". If it is another job, give each its own port or NCCLPP_JOB_ID"),
          {0}};
    }
    if (plan_.one_host) return entrances;

    // Not the given address itself, which may be a gateway's, or resolve to loopback only here.
    std::string taken;
    for (const std::uint16_t port : plan_.ports_for(pass)) {
      if (try_listen(endpoint::any(port), entrances)) return entrances;
      taken += text(taken.empty() ? "" : ", ", port);
    }
    throw rejection{text("rank 0 cannot listen on port ", taken, ": another program does. ",
                         plan_.address.port == 0 ? "Choose one with NCCLPP_ADDR=HOST:PORT"
                                                 : "The port is from " + plan_.address_source),
                    {0}};
  }

  bool try_listen(const endpoint& where, std::vector<listener>& entrances) {
    try {
      entrances.emplace_back(where);
      return true;
    } catch (const std::system_error& failure) {
      if (failure.code() != std::errc::address_in_use) throw;
    }
    // Any other rank 0 of this job holds the Unix socket, so a taken port needs no look.
    if (!where.is_tcp()) look_for_rival();
    return false;
  }

  void check_file_is_free() {
    const auto bytes = file_contents(plan_.file, job_ticket::magic.size());
    if (!bytes || bytes->empty()) return;
    if (*bytes != job_ticket::magic) {
      throw rejection{plan_.file + " exists and is not ncclpp's, so it is not overwritten", {0}};
    }
    look_for_rival();
  }

  // Joins a live rank 0 of the same name as a second rank 0, which it rejects for everyone. The
  // ranks of two jobs that cannot be told apart must not be left to mix.
  void look_for_rival() {
    wait_limit briefly{limit_.at_most(milliseconds{500})};
    job_plan nearby = plan_;
    nearby.one_host = nearby.one_host || nearby.file.empty();
    if (auto rival = approach{nearby}.find(briefly)) present(std::move(*rival), self_, limit_);
  }

  roster roster_from(admission granted) {
    roster result;
    result.rank = self_.rank;
    result.nccl_id = granted.nccl_id;
    result.key = hmac(key_, text("roster", as_bytes(granted.salt)));
    result.members = std::make_shared<const std::vector<member>>(std::move(granted.members));
    result.door = std::move(result[self_.rank].address.is_tcp() ? tcp_door_ : local_door_);
    return result;
  }

  const job_plan& plan_;
  arrival self_;
  wait_limit limit_;
  digest key_{};
  listener local_door_;
  listener tcp_door_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
