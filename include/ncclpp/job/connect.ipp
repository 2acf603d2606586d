#pragma once

#include <ncclpp/comm/connect_state.hpp>
#include <ncclpp/detail/bootstrap/rendezvous.hpp>
#include <ncclpp/detail/net/socket_transport.hpp>
#include <ncclpp/job/connect.hpp>

#include <array>
#include <cstring>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// With one GPU visible the launcher has done the choosing.
inline int device_for(const cuda_table& cuda, int local_rank, const error_context& context) {
  const int count = count_devices(cuda, context);
  if (count == 1) return 0;
  if (local_rank < count) return local_rank;
  throw rendezvous_error{
      heading(context) + text("local rank ", local_rank,
                              " needs a GPU of its own, and this process sees ", count,
                              ". Start fewer ranks per host, or check CUDA_VISIBLE_DEVICES"),
      context,
      {context.rank}};
}

/// Spares the other ranks the wait for one that cannot take part, if they can be found soon.
inline void excuse_rank(const job_plan& plan, const error& problem, milliseconds timeout,
                        const error_context& context) {
  arrival self = describe_rank(plan.place, {}, 0);
  self.problem = problem.what();
  if (const std::string own = heading(context); self.problem.rfind(own, 0) == 0) {
    self.problem.erase(0, own.size());
  }
  try {
    rendezvous{plan, self, wait_limit{(std::min)(timeout, rendezvous_server::late_arrival_wait)}}
        .run({}, {});
  } catch (const rendezvous_error&) {
    // The only way that it can end.
  }
}

NCCLPP_INLINE shared_state join_job(const api_table& api, const job_plan& plan,
                                    std::optional<device> chosen, const options& settings,
                                    call_site where) {
  error_context context{"connect", where, plan.place.rank};
  opening open{context};  // Refuses a call inside a group before any rank has waited for it.
  check_options(settings, context);
  const wait_limit limit{settings.connect_timeout, settings.warn_after};

  arrival self;
  try {
    const int version = open_nccl(api, context);
    context.device = chosen ? chosen->index() : device_for(api, plan.place.local_rank, context);
    check_device(api, context.device, context);
    std::array<char, max_name_bytes> bus_id{};
    NCCLPP_CALL(api, context, cudaDeviceGetPCIBusId, bus_id.data(), int{max_name_bytes},
                context.device);
    self = describe_rank(plan.place, bus_id.data(), version);
  } catch (const error& problem) {
    if (plan.place.size > 1) excuse_rank(plan, problem, settings.connect_timeout, context);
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

  const comm_spec spec{unique_id{id},
                       plan.place.rank,
                       plan.place.size,
                       device{context.device},
                       settings,
                       make_side_channel(std::move(met), settings),
                       {},
                       context};
  shared_state state = open.add(api, spec, {});
  open.finish();
  return state;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
