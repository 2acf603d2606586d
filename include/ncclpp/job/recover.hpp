#pragma once

#include <ncclpp/comm/communicator.hpp>
#include <ncclpp/job/recover_agreement.hpp>

#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <utility>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// How often in a row a recovery may fail without losing a rank.
inline constexpr int recovery_attempts = 3;

inline std::shared_ptr<refereed_channel> channel_to_recover(const comm_state& comm,
                                                            const error_context& context) {
  if (in_forked_child()) refuse(context, "a communicator cannot be used in a forked child");
  refuse_inside_group(context);
  auto channel = std::static_pointer_cast<refereed_channel>(comm.watch->channel());
  if (!channel || channel->is_team()) {
    refuse(context,
           "only a communicator from connect(), or one made from it, can find out which "
           "ranks are left");
  }
  if (comm.watch->teardown_begun) {
    refuse(context, "the communicator has been closed, so the other ranks count this one as gone");
  }
  return channel;
}

/// Null if the attempt failed before NCCL was asked.
inline std::shared_ptr<comm_state> try_to_rejoin(const api_table& api, regrouping& way,
                                                 const options& settings,
                                                 const error_context& context) {
  ncclUniqueId id{};
  const std::optional<std::string> bytes = way.share([&] {
    NCCLPP_CALL(api, context, ncclGetUniqueId, &id);
    return std::string{id.internal, sizeof id.internal};
  });
  if (!bytes) return nullptr;
  bytes->copy(id.internal, sizeof id.internal);
  return open_state(api, {unique_id{id}, way.rank(), way.size(), device{context.device}, settings,
                          way.channel(), way.previous_ranks(), context});
}

inline std::shared_ptr<comm_state> rejoin(const api_table& api, regrouping& way,
                                          const options& settings, const error_context& context) {
  way.next_attempt();
  for (int in_vain = 0;;) {
    std::exception_ptr own_fault;
    try {
      if (auto state = try_to_rejoin(api, way, settings, context)) {
        way.finish();
        return state;
      }
    } catch (const comm_error&) {
      // The verdict says why.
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

}  // namespace detail

/// Ends `comm`, agrees with the other survivors on who is gone, and returns a new communicator of
/// the survivors in their old order, on the same GPU and with the same options. Its
/// `previous_ranks()` maps new ranks to those of `comm`. If `comm` has not failed, this fails it.
///
/// It needs a majority of the ranks that are not known to have exited; an exact half needs the
/// lowest of them. Each attempt blocks for `connect_timeout` at most to agree and as long to
/// connect, and a loss meanwhile starts another.
///
/// Throws rendezvous_error if there is no majority or the others have gone on without this rank,
/// and cuda_error or nccl_error if this rank cannot connect. Throws usage_error, and leaves `comm`
/// as it is, if that is closed, has no side channel or belongs to a team.
template <class Api>
[[nodiscard]] basic_communicator<Api> recover(basic_communicator<Api>&& comm,
                                              call_site where = call_site::current()) {
  const detail::comm_state& old = detail::checked(detail::access::state(comm), "recover", where);
  const error_context context = old.link->context("recover", where);
  const options settings = old.watch->current_settings();
  detail::regrouping way{detail::channel_to_recover(old, context), settings.connect_timeout,
                         context};
  detail::abort_together({old.watch}, detail::text("was given up for a recovery at ", where),
                         /*cancelled=*/true, where);
  // The program knows, even if nothing has thrown. Its streams must not pass the failure on.
  if (old.watch->failed()) old.watch->cause().thrown = true;
  comm = basic_communicator<Api>{};
  return detail::access::construct<basic_communicator<Api>>(
      detail::rejoin(detail::api_of<Api>, way, settings, context));
}

NCCLPP_END_NAMESPACE
