#pragma once

/// \file
/// The *rendezvous* brings the ranks of a job together at rank 0 before NCCL is involved. It checks
/// that they fit together, and gives each of them NCCL's id and the addresses of the others.

#include <ncclpp/detail/bootstrap/rendezvous_client.hpp>
#include <ncclpp/detail/bootstrap/rendezvous_server.hpp>
#include <ncclpp/detail/bootstrap/ticket_file.hpp>
#include <ncclpp/detail/runtime/stop.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Describes this process for rank 0.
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
  self.nccl_settings = own_nccl_settings();
  return self;
}

/// One rendezvous of one rank. It leaves nothing behind, so a job can hold any number in turn.
class rendezvous {
 public:
  NCCLPP_COLD rendezvous(const job_plan& plan, arrival self, wait_limit limit)
      : plan_{plan}, self_{std::move(self)}, limit_{limit} {}

  /// Blocks until the limit, or a few seconds beyond it to learn or tell who is at fault. Throws
  /// rendezvous_error, aborted_error for options::stop, or what `make_id` throws, which only rank 0
  /// calls.
  NCCLPP_COLD job_roster run(const std::function<nccl_id_bytes()>& make_id,
                             const error_context& context) {
    try {
      if (self_.size == 1)
        return make_roster({make_id(), random_digest(), roster_table{{self_.self}}});
      open_side_channel_listeners();
      return make_roster(self_.rank == 0 ? run_server(make_id) : run_client());
    } catch (rejection& failure) {
      throw_if_stopped(limit_.stop(), context);
      throw rendezvous_error{heading(context) + printable(failure.reason), context,
                             std::move(failure.suspects)};
    } catch (const std::system_error& failure) {
      throw rendezvous_error{heading(context) + printable(failure.what()), context, {self_.rank}};
    }
  }

 private:
  // Which of the two the side channel will use is known only once all ranks have arrived.
  void open_side_channel_listeners() {
    local_listener_ = listener::local();
    self_.self.address = local_listener_.address();
    if (plan_.one_host) return;
    tcp_listener_ = listener{endpoint::any()};
    self_.port = tcp_listener_.address().port;
  }

  admission run_client() {
    rendezvous_client client{plan_};
    std::optional<connection> root = client.find(limit_);
    if (!root) {
      throw_rejection(0, text("rank 0 never arrived, or had given up. Looked for ", limit_.waited(),
                              ": ", client.last_error()));
    }
    key_ = client.key();
    return client.join(*root, self_, limit_);
  }

  NCCLPP_COLD admission run_server(const std::function<nccl_id_bytes()>& make_id) {
    const bool by_file = !plan_.file.empty();
    if (by_file) remove_dead_jobs_file();
    const job_ticket ticket = by_file ? job_ticket::create(plan_.one_host) : plan_.ticket;
    key_ = plan_.key_for(ticket);
    listener local = try_listen(ticket.local_address());
    if (!local) {
      check_for_second_root();
      throw_rejection(
          0, text("another process holds this job's socket, ", ticket.local_address().to_string(),
                  ". If it is another job, give each its own port or NCCLPP_JOB_ID"));
    }
    rendezvous_server server{std::move(local), plan_.one_host ? listener{} : listen_on_tcp(ticket),
                             key_, self_, plan_.loopback_note};
    if (!by_file) return server.run(limit_, make_id);
    const ticket_file published{plan_.file, ticket};
    return server.run(limit_, make_id);
  }

  // Listens on all interfaces. The given address may be a gateway's, or be loopback only here.
  listener listen_on_tcp(const job_ticket& ticket) const {
    std::string taken;
    for (const int port : plan_.ports_for(ticket)) {
      if (listener made = try_listen(endpoint::any(static_cast<std::uint16_t>(port)))) return made;
      taken += text(taken.empty() ? "" : ", ", port);
    }
    throw_rejection(0, text("rank 0 cannot listen on port ", taken, ": another program does. ",
                            plan_.address.port == 0 ? "Choose one with NCCLPP_ADDR=HOST:PORT"
                                                    : "The port is from " + plan_.address_source));
  }

  // The result is empty if the address is in use.
  NCCLPP_COLD static listener try_listen(const endpoint& where) {
    try {
      return listener{where};
    } catch (const std::system_error& failure) {
      if (failure.code().value() != EADDRINUSE) throw;
      return {};
    }
  }

  void remove_dead_jobs_file() {
    std::string why;
    if (const std::optional<std::string> left = ticket_at(plan_.file, why)) {
      check_for_second_root();
      remove_ticket(plan_.file, *left);
    } else if (!why.empty()) {
      throw_rejection(0, text(plan_.file, ' ', why,
                              ", so it is not overwritten. Give a path where nothing is yet"));
    }
  }

  // If another rank 0 with this job's name is running, this joins it as a second rank 0. That fails
  // both jobs, whose ranks cannot be told apart and would otherwise mix.
  NCCLPP_COLD void check_for_second_root() {
    wait_limit briefly{limit_.at_most(milliseconds{500}), no_timeout, limit_.stop()};
    rendezvous_client client{plan_, /*local_only=*/plan_.file.empty()};
    if (std::optional<connection> other = client.find(briefly)) client.join(*other, self_, limit_);
  }

  NCCLPP_COLD job_roster make_roster(admission&& granted) {
    job_roster result;
    result.rank = self_.rank;
    result.nccl_id = granted.nccl_id;
    result.extra_ids = std::move(granted.extra_ids);
    result.key = hmac(key_, text("roster", as_bytes(granted.salt)));
    result.entries = std::move(granted.entries);
    const bool tcp = result[self_.rank].address.is_tcp();
    result.own_listener = std::move(tcp ? tcp_listener_ : local_listener_);
    return result;
  }

  const job_plan& plan_;
  arrival self_;
  wait_limit limit_;
  digest key_{};
  listener local_listener_;
  listener tcp_listener_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
