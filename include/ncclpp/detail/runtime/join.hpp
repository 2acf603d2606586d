#pragma once

/// \file
/// Makes communicators from NCCL's unique id.

#include <ncclpp/detail/runtime/operations.hpp>

#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// What a communicator hands on to the one that takes its place.
struct comm_origin {
  std::string name;
  lean_vector<std::uint64_t> ancestors;
  std::shared_ptr<world_member> member;
};

/// One rank of a new communicator.
struct rank_spec {
  unique_id id;
  int rank;
  int size;
  ncclpp::device device;
  const ncclpp::options& options;
  std::shared_ptr<peer_channel> channel = {};
  std::shared_ptr<handler_run> handler = {};  ///< If it shares one with other ranks.
  const comm_origin* replaced = nullptr;      ///< Null unless it takes the place of another.
  std::shared_ptr<handle_maker> maker = {};
};

/// Adds a rank, which joins its communicator in `builder.finish(spec.id)`.
NCCLPP_COLD inline shared_state add_rank(comm_builder& builder, const api_table& api,
                                         const rank_spec& spec) {
  const error_context& context = builder.context();
  check_options(spec.options, context);
  if (spec.size < 1 || spec.rank < 0 || spec.rank >= spec.size) {
    refuse<rank_error>(context, "there is no rank ", spec.rank, " among ", spec.size);
  }
  const int version = open_nccl(api, context);
  check_device(api, spec.device.index(), context);
  if (spec.options.ranks_per_id)
    require_scalable_init(api, version, "options::ranks_per_id", context);
  if (spec.id == unique_id{}) refuse(context, "the unique_id is blank");

  const std::shared_ptr<owned_comm> comm = new_owned_comm(api, spec.options);
  comm->version = version;
  comm->rank = spec.rank;
  comm->size = spec.size;
  comm->device = spec.device.index();
  comm->family.id = 1 | std::hash<std::string_view>{}(bytes_of(spec.id));
  if (spec.handler) comm->family.handler = spec.handler;
  if (spec.options.comm_name) comm->name = *spec.options.comm_name;
  if (spec.replaced != nullptr) {
    comm->name = spec.replaced->name;
    comm->family.ancestors = spec.replaced->ancestors;
  }
  comm->set_member(comm->is_world() ? std::make_shared<world_member>(comm->family.id, spec.rank)
                                    : spec.replaced->member);
  return builder.add(comm, spec.channel, spec.maker);
}

/// Joins a communicator. Throws what went wrong, with nothing left behind.
inline shared_state join(const api_table& api, const rank_spec& spec,
                         const error_context& context) {
  comm_builder builder{context};
  shared_state state = add_rank(builder, api, spec);
  builder.finish(spec.id);
  return state;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
