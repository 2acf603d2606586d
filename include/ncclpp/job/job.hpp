#pragma once

#include <ncclpp/core/access.hpp>
#include <ncclpp/core/errors.hpp>
#include <ncclpp/job/placement.hpp>

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

NCCLPP_BEGIN_NAMESPACE
namespace detail {
struct job_plan;
}  // namespace detail

/// Says which rank this process is and how to find the others; `connect` does the rest. A plain
/// value: it holds no connection, and making one calls neither CUDA nor NCCL.
class job {
 public:
  /// The job that torchrun, Open MPI, Hydra or srun started, or that RANK, WORLD_SIZE, LOCAL_RANK,
  /// MASTER_ADDR and MASTER_PORT describe. With none of them, a job of one rank.
  /// Throws a rendezvous_error that names a missing, malformed or contradictory variable.
  [[nodiscard]] static job from_environment(call_site where = call_site::current());

  /// A job whose rank 0 listens at `address`: "node7:29500", "10.0.0.7:29500" or "[fd00::7]:29500".
  /// Throws usage_error for a bad argument.
  [[nodiscard]] static job from_address(const placement& place, std::string_view address,
                                        call_site where = call_site::current());

  /// A job that meets through a file which every rank can see. Rank 0 writes it during `connect`
  /// and removes it afterwards; one that a dead job left behind does no harm.
  /// Throws usage_error for a bad argument.
  [[nodiscard]] static job from_file(const placement& place, std::string path,
                                     call_site where = call_site::current());

  /// A job that meets through the program's own bootstrap. Every rank calls this, and it calls
  /// `broadcast(data, size)` once, to copy rank 0's bytes to the other ranks. It blocks as long as
  /// that does, and passes on what that throws. Throws usage_error for a bad argument, and
  /// rendezvous_error if the bytes do not arrive.
  [[nodiscard]] static job from_broadcast(const placement& place,
                                          const std::function<void(void*, std::size_t)>& broadcast,
                                          call_site where = call_site::current());

  /// \cond
  // No moves, so that a job is never empty.
  job(const job&) = default;
  job& operator=(const job&) = default;
  /// \endcond

  /// This process's rank, from 0.
  [[nodiscard]] int rank() const noexcept;
  /// The number of ranks.
  [[nodiscard]] int size() const noexcept;
  /// This process's index among the ranks of its host.
  [[nodiscard]] int local_rank() const noexcept;
  /// Where the above came from, for a log: "torchrun", "Open MPI", "Hydra", "Slurm", "environment",
  /// "none", "address", "file" or "broadcast".
  [[nodiscard]] std::string_view launcher() const noexcept;

 private:
  friend detail::access;

  explicit job(detail::job_plan plan);

  static detail::job_plan checked(std::string_view launcher, const placement& place,
                                  std::string_view name, const error_context& context);

  std::shared_ptr<const detail::job_plan> state_;
};

NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/job/job.ipp>
#endif
