#pragma once

#include <ncclpp/detail/bootstrap/join_listener.hpp>
#include <ncclpp/detail/bootstrap/rendezvous.hpp>
#include <ncclpp/detail/net/socket_transport.hpp>
#include <ncclpp/detail/runtime/join.hpp>
#include <ncclpp/job.hpp>

#include <array>
#include <cstring>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// If only one GPU is visible, the launcher has already chosen it.
inline int device_for(const cuda_table& cuda, int local_rank, const error_context& context) {
  const int count = count_devices(cuda, context);
  if (count == 1) return 0;
  if (local_rank < 0) {
    throw rendezvous_error{
        heading(context) + text("LOCAL_RANK is not set, and nothing else says which of ", count,
                                " GPUs to take. Set it, make only one visible, or pass a device"),
        context,
        {context.rank}};
  }
  if (local_rank < count) return local_rank;
  throw rendezvous_error{
      heading(context) + text("local rank ", local_rank,
                              " needs a GPU of its own, and this process sees ", count,
                              ". Start fewer ranks per host, or check CUDA_VISIBLE_DEVICES"),
      context,
      {context.rank}};
}

/// Tells rank 0 that this rank cannot take part, if it can be found soon, so that nobody waits.
inline void report_own_problem(const job_plan& plan, const error& problem, const wait_limit& limit,
                               const error_context& context) {
  arrival self = describe_rank(plan.place, {}, 0);
  self.problem = problem.what();
  if (const std::string own = heading(context); self.problem.rfind(own, 0) == 0) {
    self.problem.erase(0, own.size());
  }
  try {
    rendezvous{
        plan, self,
        wait_limit{limit.at_most(rendezvous_server::late_arrival_wait), no_timeout, limit.stop()}}
        .run({}, context);
  } catch (const rendezvous_error&) {
    // A rendezvous with a rank that has a problem always ends like this.
  }
}

NCCLPP_INLINE shared_state join_job(const api_table& api, const job_plan& plan,
                                    std::optional<device> chosen, const options& settings,
                                    call_site where) {
  error_context context{"connect", where, plan.place.rank};
  comm_builder builder{context};  // Refuses a call inside a group before any rank waits for it.
  check_options(settings, context);
  const wait_limit limit{settings.connect_timeout, settings.warn_after, settings.stop};

  arrival self;
  try {
    const int version = open_nccl(api, context);
    context.device = chosen ? chosen->index() : device_for(api, plan.place.local_rank, context);
    check_device(api, context.device, context);
    std::array<char, max_name_bytes> bus_id{};
    NCCLPP_CALL(api, context, cudaDeviceGetPCIBusId, bus_id.data(), int{max_name_bytes},
                context.device);
    self = describe_rank(plan.place, bus_id.data(), version);
    self.uuid = uuid_of(context.device);
    self.extra_id = extra_id_of(api, version, self.rank, self.size, settings, context);
  } catch (const error& problem) {
    if (plan.place.size > 1) report_own_problem(plan, problem, limit, context);
    throw;
  }

  ncclUniqueId id{};
  static_assert(sizeof id == sizeof(nccl_id_bytes));
  const auto make_id = [&] {
    NCCLPP_CALL(api, context, ncclGetUniqueId, &id);
    nccl_id_bytes bytes{};
    std::memcpy(bytes.data(), &id, sizeof id);
    return bytes;
  };
  job_roster met = rendezvous{plan, std::move(self), limit}.run(make_id, context);
  std::memcpy(&id, met.nccl_id.data(), sizeof id);

  const unique_id agreed{id};
  builder.add_ids(std::move(met.extra_ids));
  shared_state state = add_rank(builder, api,
                                {agreed, plan.place.rank, plan.place.size, device{context.device},
                                 settings, make_side_channel(std::move(met), settings)});
  builder.finish(agreed);
  state->invited.issue = issue_invitation;
  return state;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
