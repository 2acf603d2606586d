#pragma once

#include <ncclpp/comm/communicator.hpp>
#include <ncclpp/comm/connect_state.hpp>
#include <ncclpp/core/version.hpp>
#include <ncclpp/cuda/device.hpp>
#include <ncclpp/job/job.hpp>
#include <ncclpp/job/rendezvous.hpp>
#include <ncclpp/job/side_channel.hpp>

#include <cstring>
#include <optional>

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
    rendezvous{plan, self, wait_limit{(std::min)(timeout, reception::linger)}}.run({}, {});
  } catch (const rendezvous_error&) {
    // The only way that it can end.
  }
}

inline std::shared_ptr<comm_state> join_job(const api_table& api, const job_plan& plan,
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
  roster met = rendezvous{plan, std::move(self), limit}.run(make_id, context);
  std::memcpy(&id, met.nccl_id.data(), sizeof id);

  const comm_spec spec{unique_id{id},
                       plan.place.rank,
                       plan.place.size,
                       device{context.device},
                       settings,
                       make_side_channel(std::move(met), settings),
                       {},
                       context};
  std::shared_ptr<comm_state> state = open.add(api, spec, {});
  open.finish();
  return state;
}

}  // namespace detail

/// Meets the other ranks of a job and returns this rank's communicator, whose failures name the
/// rank at fault. Its GPU is that of the local rank, or the only one that is visible.
///
/// All ranks make their calls of `connect` in the same order, one at a time. It blocks for
/// `connect_timeout` at most in the rendezvous, plus a few seconds to tell who is at fault, and
/// as long again in NCCL's init. Throws rendezvous_error if the ranks do not all arrive or do not
/// fit together, and otherwise what the constructor of a communicator throws.
template <class Api = linked_api>
[[nodiscard]] basic_communicator<Api> connect(const job& ranks, const options& settings = {},
                                              call_site where = call_site::current()) {
  return detail::access::construct<basic_communicator<Api>>(
      detail::join_job(detail::api_of<Api>, detail::plan_of(ranks), std::nullopt, settings, where));
}

/// The same, on a GPU of the caller's choice.
template <class Api = linked_api>
[[nodiscard]] basic_communicator<Api> connect(const job& ranks, device gpu,
                                              const options& settings = {},
                                              call_site where = call_site::current()) {
  return detail::access::construct<basic_communicator<Api>>(
      detail::join_job(detail::api_of<Api>, detail::plan_of(ranks), gpu, settings, where));
}

NCCLPP_END_NAMESPACE
