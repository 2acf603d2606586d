#pragma once

/// \file
/// The other ranks' side of the rendezvous.

#include <ncclpp/detail/bootstrap/job_plan.hpp>
#include <ncclpp/detail/bootstrap/rendezvous_protocol.hpp>
#include <ncclpp/detail/bootstrap/wait_limit.hpp>
#include <ncclpp/detail/net/poller.hpp>

#include <list>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Looks for rank 0, at every place that it could be at once, until one proves the job's key.
class approach {
 public:
  explicit approach(const job_plan& plan) : plan_{plan}, pass_{plan.pass} {}

  /// A proven link, or nothing at the deadline. Throws a `rejection` for another protocol version.
  std::optional<link> find(wait_limit& limit) {
    constexpr milliseconds longest_pause{250};
    milliseconds pause{2};
    for (auto next_round = clock::now();;) {
      if (clock::now() >= next_round) {
        dial_all(limit);
        next_round = clock::now() + pause;
        pause = (std::min)(2 * pause, longest_pause);
      }
      for (attempt& each : attempts_) events_.watch(each.connection);
      events_.wake_at(next_round);
      events_.wait(limit.remind(plan_.place.rank, [&] { return "rank 0: " + obstacle(); }));
      for (attempt& each : attempts_) {
        if (each.connection.proven()) return std::move(each.connection);
      }
      attempts_.remove_if([&](const attempt& each) { return has_failed(each); });
      if (limit.expired()) return std::nullopt;
    }
  }

  /// The key of the link that was found.
  digest key() const { return plan_.key_for(pass_); }

  /// What stood in the way, for a message.
  std::string obstacle() const {
    std::string out = obstacle_;
    if (!attempts_.empty() && worst_end_ <= link_end::refused) {
      out = text("at ", attempts_.front().where.to_string(), ", no answer");
    }
    if (!plan_.address_source.empty() && !plan_.one_host) {
      out += text(". The address, ", plan_.address.host, ", is from ", plan_.address_source);
    }
    if (plan_.one_host) out += ". The job is taken to be on this host alone";
    return out;
  }

 private:
  struct attempt {
    endpoint where;
    link connection;
    clock::time_point started;
  };

  void dial_all(const wait_limit& limit) {
    if (!plan_.file.empty() && !read_ticket()) return;
    for (const endpoint& where : candidates(limit)) {
      const bool under_way = std::any_of(attempts_.begin(), attempts_.end(),
                                         [&](const attempt& each) { return each.where == where; });
      if (!under_way) attempts_.push_back({where, link::dial(where, key()), clock::now()});
    }
  }

  // Each round reads the file again: it may be a dead job's, which rank 0 is about to replace.
  bool read_ticket() {
    const auto bytes = file_contents(plan_.file, ticket_bytes + 1);
    std::string why = bytes ? "" : std::generic_category().message(errno);
    const auto found = bytes ? job_ticket::decode(*bytes, why) : std::nullopt;
    if (!found) {
      obstacle_ = text("cannot use ", plan_.file, ": ", why);
      return false;
    }
    if (found->token != pass_.token) {
      attempts_.clear();
      worst_end_ = link_end::none;
    }
    pass_ = *found;
    return true;
  }

  // A token that a launcher's name stands for may be in use on this host too, by a job whose rank 0
  // is here. So the Unix socket is not tried when the address points elsewhere.
  std::vector<endpoint> candidates(const wait_limit& limit) {
    const bool by_address = !plan_.address.host.empty();
    std::vector<endpoint> result;
    if (plan_.one_host || !by_address || plan_.address.is_loopback()) {
      result.push_back(pass_.local_address());
    }
    if (plan_.one_host) return result;

    if (by_address && clock::now() >= next_lookup_) {
      // A new container's name often appears only after its peers have started.
      resolution found = resolve(plan_.address.host, limit.at_most(std::chrono::seconds{30}));
      if (found.addresses.empty()) obstacle_ = "the name does not resolve: " + found.failure;
      pass_.addresses = std::move(found.addresses);
      next_lookup_ = clock::now() + std::chrono::seconds{2};
    }
    for (const std::uint16_t port : plan_.ports_for(pass_)) {
      for (const endpoint& ip : pass_.addresses) result.push_back(ip.with_port(port));
    }
    return result;
  }

  bool has_failed(const attempt& tried) {
    // Longer than rank 0 keeps an unproven connection, and short of TCP's slowest retries.
    constexpr std::chrono::seconds patience{35};
    const link_end end = tried.connection.end();
    if (end == link_end::none) return clock::now() - tried.started > patience;

    const std::string what = text("at ", tried.where.to_string(), ", ", tried.connection.why());
    // A port that was only a guess may be another job's.
    if (end == link_end::wrong_version && (!tried.where.is_tcp() || plan_.address.port != 0)) {
      throw rejection{"cannot join rank 0: " + what, {0}};
    }
    if (end > worst_end_) {  // The later reasons tell more.
      worst_end_ = end;
      obstacle_ = what;
    }
    return true;
  }

  const job_plan& plan_;
  job_ticket pass_;
  std::list<attempt> attempts_;
  poller events_;
  clock::time_point next_lookup_;
  link_end worst_end_ = link_end::none;
  std::string obstacle_ = "no answer";
};

/// Presents `self` to rank 0 and waits for its answer. Throws a `rejection`.
inline admission present(link root, const arrival& self, wait_limit& limit) {
  // Only rank 0 knows who is missing, so at the deadline it gets this long to say.
  constexpr milliseconds grace{2000};
  std::optional<clock::time_point> final_deadline;

  root.send(rendezvous_message::arrive, self.encode());
  for (poller events;;) {
    if (const auto message = root.receive()) {
      const auto type = static_cast<rendezvous_message>(message->type);
      if (type == rendezvous_message::reject) {
        if (auto why = rejection::decode(message->payload)) throw std::move(*why);
      } else if (type == rendezvous_message::admit) {
        auto result = admission::decode(message->payload);
        if (result && result->members.size() == static_cast<std::size_t>(self.size)) {
          return std::move(*result);
        }
      }
      throw rejection{"rank 0 sent an answer that makes no sense", {0}};
    }
    if (root.ended()) {
      throw rejection{"rank 0 arrived, and then left without an answer: " + root.why(), {0}};
    }

    if (!final_deadline && limit.expired()) {
      root.send(rendezvous_message::out_of_time, {});
      final_deadline = clock::now() + grace;
    } else if (final_deadline && clock::now() >= *final_deadline) {
      throw rejection{text("rank 0 arrived, and has given no answer in ", limit.waited(),
                           ": it is frozen or cut off"),
                      {0}};
    }
    const auto reminder =
        limit.remind(self.rank, [] { return "the ranks that rank 0's log names"; });
    events.watch(root);
    events.wait(final_deadline.value_or(reminder));
  }
}

}  // namespace detail
NCCLPP_END_NAMESPACE
