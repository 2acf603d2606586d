#pragma once

/// \file
/// The steps by which old ranks and joiners alike make a grown world.

#include <ncclpp/detail/bootstrap/grow_protocol.hpp>
#include <ncclpp/detail/bootstrap/nccl_grow.hpp>
#include <ncclpp/detail/bootstrap/rendezvous.hpp>
#include <ncclpp/detail/net/socket_transport.hpp>
#include <ncclpp/detail/runtime/join.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// One rank of a grown world, until the old ranks have agreed that it works. Its failure runs no
/// handler and touches no other communicator. Unless it is released, the destructor aborts it.
class provisional_world {
 public:
  /// `old` is null on a joiner.
  provisional_world(const api_table& api, std::shared_ptr<owned_comm> old, grow_offer offer,
                    const error_context& context)
      : api_{api}, old_{std::move(old)}, offer_{std::move(offer)}, context_{context} {
    context_.rank = offer_.rank;
  }
  provisional_world(const provisional_world&) = delete;
  provisional_world& operator=(const provisional_world&) = delete;
  ~provisional_world() { abort(); }

  /// Holds an ordinary rendezvous, and opens the side channel. Throws `error`.
  NCCLPP_COLD void meet(const options& settings) {
    job_plan plan = job_plan::named("grow", {offer_.rank, offer_.size}, {});
    plan.ticket = offer_.ticket;
    plan.one_host = offer_.one_host;
    arrival self = describe_rank(plan.place, bus_id_of(api_, context_.device, context_),
                                 open_nccl(api_, context_));
    self.uuid = uuid_of(context_.device);
    job_roster met = rendezvous{plan, std::move(self),
                                wait_limit{offer_.meeting_limit(), no_timeout, settings.stop}}
                         .run([&] { return make_id(); }, context_);
    ncclUniqueId id{};
    std::memcpy(&id, met.nccl_id.data(), sizeof id);
    id_ = unique_id{id};
    channel_ = std::static_pointer_cast<rank_channel>(make_side_channel(std::move(met), settings));
    if (old_) channel_->update_and_send([](reported_state& state) { state.provisional = true; });
  }

  /// Connects NCCL, and makes one collective. From now on every call has `limit`. Throws `error`.
  NCCLPP_COLD void connect(options settings, milliseconds limit) {
    settings.timeout = settings.connect_timeout = limit;
    comm_builder builder{context_};
    rank_spec spec{id_,      offer_.rank,        offer_.size, device{context_.device},
                   settings, std::move(channel_)};
    if (offer_.uses_nccl_grow) spec.maker.reset(new nccl_grow{old_, id_});
    const shared_state world = states_.emplace_back(add_rank(builder, api_, spec));
    world->provisional = true;
    builder.finish(id_);
    for (int rank = 0; rank < offer_.size; ++rank) {
      world->previous_ranks.push_back(rank < offer_.old_size ? rank : -1);
    }
    calls_on(world).barrier({}, context_.where);
    calls_on(world).wait(context_.where);
  }

  /// The world, and then any that were added to share its fate. Empty before `connect`.
  [[nodiscard]] std::vector<shared_state>& states() noexcept { return states_; }

  /// Gives its communicators to the caller, with the deadlines of `settings`.
  [[nodiscard]] std::vector<shared_state> release(const options& settings) noexcept {
    for (const shared_state& each : states_) {
      each->timeout = settings.timeout;
      each->connect_timeout = settings.connect_timeout;
    }
    return std::exchange(states_, {});
  }

  /// Ends its communicators. Returns false if a second passes in which NCCL's calls on them do not
  /// return, and options::stop is not set.
  NCCLPP_COLD bool abort() noexcept {
    channel_.reset();
    if (states_.empty()) return true;
    comm_list comms;
    for (const shared_state& each : states_) comms.push_back(as_owned(*each).shared_from_this());
    abort_together(comms, "was given up, and the job stays as it was", /*cancelled=*/true,
                   context_.where);
    end_together(comms, stop_waiting::also_after_failure, context_.where);
    states_.clear();
    const owned_comm& world = *comms.front();
    return poll_until([&] { return world.callers_gone() || is_set(world.settings.stop); },
                      milliseconds{1000});
  }

  /// Makes `world` an ordinary one.
  static void confirm(comm_state& world) {
    owned_comm& comm = as_owned(world);
    comm.provisional = false;
    comm.family.handler->enabled = true;
    static_cast<rank_channel&>(*comm.channel).update_and_send([](reported_state& state) {
      state.provisional = false;
    });
  }

 private:
  nccl_id_bytes make_id() const {
    ncclUniqueId id{};
    if (offer_.uses_nccl_grow) {
      const call_lock lock = old_->lock(context_.operation, context_.where);
      old_->nccl_grow_tried = true;
      NCCLPP_CALL(api_, context_, ncclCommGetUniqueId, old_->handle, &id);
    } else {
      NCCLPP_CALL(api_, context_, ncclGetUniqueId, &id);
    }
    nccl_id_bytes bytes{};
    std::memcpy(bytes.data(), &id, sizeof id);
    return bytes;
  }

  const api_table& api_;
  std::shared_ptr<owned_comm> old_;
  grow_offer offer_;
  error_context context_;
  unique_id id_;
  std::shared_ptr<rank_channel> channel_;  // Until the world has it.
  std::vector<shared_state> states_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
