#pragma once

#include <ncclpp/core/check.hpp>
#include <ncclpp/core/errors.hpp>
#include <ncclpp/job/launchers.hpp>
#include <ncclpp/job/placement.hpp>

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>

NCCLPP_BEGIN_NAMESPACE

class job;

namespace detail {
inline const job_plan& plan_of(const job& described) noexcept;
}  // namespace detail

/// Says which rank this process is and how to find the others; `connect` does the rest. A plain
/// value: it holds no connection, and making one calls neither CUDA nor NCCL.
class job {
 public:
  /// The job that torchrun, Open MPI, Hydra or srun started, or that RANK, WORLD_SIZE, LOCAL_RANK,
  /// MASTER_ADDR and MASTER_PORT describe. With none of them, a job of one rank.
  /// Throws a rendezvous_error that names a missing, malformed or contradictory variable.
  [[nodiscard]] static job from_environment(call_site where = call_site::current()) {
    return job{detail::launcher_detector{{"job::from_environment", where}}.detect()};
  }

  /// A job whose rank 0 listens at `address`: "node7:29500", "10.0.0.7:29500" or "[fd00::7]:29500".
  /// Throws usage_error for a bad argument.
  [[nodiscard]] static job from_address(const placement& place, std::string_view address,
                                        call_site where = call_site::current()) {
    const error_context context{"job::from_address", where};
    const auto parsed = detail::parse_address(address);
    if (!parsed || parsed->port == 0) {
      detail::refuse(context, '"', detail::trimmed(address), "\" is not of the form HOST:PORT");
    }
    auto plan = checked("address", place, detail::text("port ", parsed->port), context);
    plan.meet_at(*parsed, "job::from_address");
    return job{std::move(plan)};
  }

  /// A job that meets through a file which every rank can see. Rank 0 writes it during `connect`
  /// and removes it afterwards; one that a dead job left behind does no harm.
  /// Throws usage_error for a bad argument.
  [[nodiscard]] static job from_file(const placement& place, std::string path,
                                     call_site where = call_site::current()) {
    const error_context context{"job::from_file", where};
    if (path.empty()) detail::refuse(context, "the path is empty");
    auto plan = checked("file", place, {}, context);
    plan.file = std::move(path);
    plan.one_host = plan.one_host || detail::job_ticket::own_addresses().empty();
    return job{std::move(plan)};
  }

  /// A job that meets through the program's own bootstrap. Every rank calls this, and it calls
  /// `broadcast(data, size)` once, to copy rank 0's bytes to the other ranks. It blocks as long as
  /// that does, and passes on what that throws. Throws usage_error for a bad argument, and
  /// rendezvous_error if the bytes do not arrive.
  [[nodiscard]] static job from_broadcast(const placement& place,
                                          const std::function<void(void*, std::size_t)>& broadcast,
                                          call_site where = call_site::current()) {
    const error_context context{"job::from_broadcast", where};
    if (!broadcast) detail::refuse(context, "the callback is empty");
    auto plan = checked("broadcast", place, {}, context);
    std::string bytes = place.rank == 0 ? detail::job_ticket::issue(plan.one_host).encode()
                                        : std::string(detail::ticket_bytes, '\0');
    broadcast(bytes.data(), bytes.size());

    std::string why;
    const auto received = detail::job_ticket::decode(bytes, why);
    if (!received)
      detail::refuse<rendezvous_error>(context, "cannot use what was broadcast: ", why);
    plan.pass = *received;
    plan.one_host = received->addresses.empty();
    return job{std::move(plan)};
  }

  /// This process's rank, from 0.
  [[nodiscard]] int rank() const noexcept { return plan_.place.rank; }
  /// The number of ranks.
  [[nodiscard]] int size() const noexcept { return plan_.place.size; }
  /// This process's index among the ranks of its host.
  [[nodiscard]] int local_rank() const noexcept { return plan_.place.local_rank; }
  /// Where the above came from, for a log: "torchrun", "Open MPI", "Hydra", "Slurm", "environment",
  /// "none", "address", "file" or "broadcast".
  [[nodiscard]] std::string_view launcher() const noexcept { return plan_.launcher; }

 private:
  explicit job(detail::job_plan plan) : plan_{std::move(plan)} {}

  static detail::job_plan checked(std::string_view launcher, const placement& place,
                                  std::string_view name, const error_context& context) {
    if (place.size < 1 || place.size > detail::max_ranks) {
      detail::refuse<size_error>(context, "a job has 1 to ", detail::max_ranks, " ranks, not ",
                                 place.size);
    }
    if (place.rank < 0 || place.rank >= place.size) {
      detail::refuse<rank_error>(context, "a job of ", place.size, " has no rank ", place.rank);
    }
    if (place.local_rank < 0 || place.local_size < 0 || place.local_size > place.size ||
        (place.local_size != 0 && place.local_rank >= place.local_size)) {
      detail::refuse<rank_error>(context, "local rank ", place.local_rank, " and local size ",
                                 place.local_size, " do not fit a job of ", place.size);
    }
    return detail::job_plan::named(launcher, place, name);
  }

  friend const detail::job_plan& detail::plan_of(const job& described) noexcept;

  detail::job_plan plan_;
};

inline const detail::job_plan& detail::plan_of(const job& described) noexcept {
  return described.plan_;
}

NCCLPP_END_NAMESPACE
