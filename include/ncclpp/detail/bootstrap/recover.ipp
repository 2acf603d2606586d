#pragma once

#include <ncclpp/detail/bootstrap/recovery_agreement.hpp>
#include <ncclpp/detail/runtime/join.hpp>
#include <ncclpp/job.hpp>

#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// How often in a row a recovery may fail without losing a rank.
inline constexpr int recovery_attempts = 3;

inline std::shared_ptr<rank_channel> channel_to_recover(const owned_comm& comm,
                                                        const error_context& context) {
  if (in_forked_child()) refuse(context, "a communicator cannot be used in a forked child");
  refuse_inside_group(context);
  auto channel = std::static_pointer_cast<rank_channel>(comm.channel);
  if (!channel || channel->is_team()) {
    refuse(context,
           "only a communicator from connect(), or one made from it, can find out which "
           "ranks are left");
  }
  if (comm.closed()) {
    refuse(context, "the communicator has been closed, so the other ranks count this one as gone");
  }
  if (comm.provisional) {
    refuse<rendezvous_error>(context,
                             "the job has not admitted this process, and goes on without it. Call "
                             "ncclpp::join again");
  }
  return channel;
}

/// Null if the attempt failed before NCCL was asked.
inline shared_state try_to_rejoin(const api_table& api, recovery_agreement& way,
                                  const options& settings, const comm_origin& origin,
                                  const error_context& context) {
  ncclUniqueId id{};
  const std::optional<std::string> bytes = way.share([&] {
    NCCLPP_CALL(api, context, ncclGetUniqueId, &id);
    return std::string{id.internal, sizeof id.internal};
  });
  if (!bytes) return nullptr;
  bytes->copy(id.internal, sizeof id.internal);
  shared_state state = join(api,
                            {unique_id{id}, way.rank(), way.size(), device{context.device},
                             settings, way.channel(), nullptr, &origin},
                            context);
  state->previous_ranks = way.previous_ranks();
  return state;
}

inline shared_state rejoin(const api_table& api, recovery_agreement& way, const options& settings,
                           const comm_origin& origin, const error_context& context) {
  way.next_attempt();
  for (int in_vain = 0;;) {
    std::exception_ptr own_fault;
    try {
      if (auto state = try_to_rejoin(api, way, settings, origin, context)) {
        way.finish();
        return state;
      }
    } catch (const comm_error&) {
      throw_if_stopped(settings.stop, context);  // Otherwise the verdict says why.
    } catch (const nccl_error&) {
      // This is also how NCCL reports a peer that died during init. The next plan will tell.
      own_fault = std::current_exception();
      way.channel()->announce({fault_kind::nccl, "it could not connect", context});
    }
    const int before = way.size();
    const std::string why = way.verdict();
    way.next_attempt();
    in_vain = way.size() < before ? 0 : in_vain + 1;
    if (in_vain > 0 && own_fault) std::rethrow_exception(own_fault);
    if (in_vain == recovery_attempts) way.give_up("the survivors cannot connect. " + why, {});
  }
}

/// Fails `old`, and all that was split from it, so that no rank goes on waiting there for this one.
/// Returns once the kernels of the latter have been released, or after a bounded time.
inline void give_up_with_descendants(owned_comm& old, call_site where) {
  comm_list descendants;
  for (const auto& other : registry().snapshot()) {
    if (other->member != old.member || !other->failure_state().descends_from(old.family.id))
      continue;
    descendants.push_back(other);
    // This comes before `old` fails, because the side channel may then fail the others at once.
    if (other.get() != &old && !other->failed()) {
      other->family.handler->enabled = false;
      other->failure_state().ended_by_recovery = true;
    }
  }
  abort_together({old.shared_from_this()}, text("was given up for a recovery at ", where),
                 /*cancelled=*/true, where);
  if (!old.failed()) return;
  for (const auto& each : descendants) each->inherit(old.failure_state().cause, /*cancelled=*/true);
  for (const auto& each : descendants) {
    poll_until([&] { return !each->failed() || each->flags_raised.is_open() || is_set(old.stop); },
               handler_limit + milliseconds{1000});
  }
}

NCCLPP_INLINE shared_state recover_state(const api_table& api, const shared_state& state,
                                         function_ref<void()> destroy_old, call_site where) {
  owned_comm& old = as_owned(checked(state, "recover", where));
  const error_context context = old.context("recover", where);
  const options settings = old.current_settings();
  recovery_agreement way{channel_to_recover(old, context), settings.connect_timeout, context,
                         settings.stop};
  give_up_with_descendants(old, where);
  const comm_origin origin{old.name, old.family.ancestors, old.member};
  const std::uint64_t id = old.family.id;
  const invitations invited = old.current_invitations();
  destroy_old();
  taints().expire_descendants(id);
  shared_state made = rejoin(api, way, settings, origin, context);
  made->invited = invited;
  return made;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
