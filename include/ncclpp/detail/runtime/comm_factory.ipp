#pragma once

#include <ncclpp/detail/runtime/comm_factory.hpp>
#include <ncclpp/detail/runtime/join.hpp>

#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

NCCLPP_INLINE shared_state join_by_id(const api_table& api, const unique_id& id, int rank, int size,
                                      device on, const options& settings, call_site where) {
  return join(api, {id, rank, size, on, settings}, {"communicator", where});
}

NCCLPP_INLINE shared_state join_by_ids(const api_table& api, array_view<const unique_id> ids,
                                       int rank, int size, device on, const options& settings,
                                       call_site where) {
  comm_builder builder{{"communicator", where}};
  builder.add_ids(extra_ids_in(ids, size, api, builder.context()));
  shared_state state = add_rank(builder, api, {*ids.first, rank, size, on, settings});
  builder.finish(*ids.first);
  return state;
}

NCCLPP_INLINE shared_state adopt_handle(const api_table& api, ncclComm_t handle,
                                        const options& settings, call_site where) {
  const error_context context{"communicator::adopt", where};
  comm_builder builder{context};
  check_options(settings, context);
  for (const auto& other : registry().snapshot()) {
    if (other->owns(handle)) refuse(context, "a communicator owns this handle; release() it first");
  }
  const std::shared_ptr<owned_comm> comm = new_owned_comm(api, settings);
  comm->attach(handle, settings.connect_timeout, context);
  comm->note_config(declared_config(settings), /*adopted=*/true);
  if (is_suspended_in_nccl(*comm)) comm->flags |= comm_state::suspended_flag;
  if (settings.blocking == false) comm->nonblocking = true;
  if (settings.comm_name) comm->name = *settings.comm_name;
  comm->family.id =
      2 * comm->family.abort_flags;  // Unique, and even, unlike an id that ranks share.
  comm->set_member(std::make_shared<world_member>(comm->family.id, comm->rank));
  shared_state state = builder.add(comm, nullptr);
  builder.finish();
  return state;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
