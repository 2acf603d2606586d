// NCCL's groups: what calls leave in them, and how it is run when the outermost one ends.
#pragma once

#include <memory>
#include <vector>

#include "comm.hpp"

namespace ncclpp::sim::detail {

enum class operation { all_reduce, reduce, broadcast, all_gather, reduce_scatter, send, recv };

/// A collective, send or receive.
struct data_call {
  operation what{};
  location in{};
  location out{};
  std::size_t bytes = 0;  ///< of one rank's part
  ncclDataType_t type{};
  ncclRedOp_t op = ncclSum;
  std::shared_ptr<const premultiplier> factor{};
  int peer = 0;  ///< or the root

  [[nodiscard]] bool is_collective() const { return what < operation::send; }
};

/// A put, a signal, which is a put of no bytes, or a wait for one signal.
struct one_sided_call {
  int peer = 0;
  bool waits = false;
  location in{};
  std::size_t bytes = 0;
  std::uint64_t window = 0;  ///< its window_state::number
  std::size_t offset = 0;
};

/// All that a group holds for one communicator. Its `calls` become one kernel.
struct launch {
  comm_ptr comm;
  std::vector<data_call> calls{};
  std::vector<cudaStream_t> streams{};
  std::vector<one_sided_call> one_sided{};  ///< these run first, in order
};

enum class job_kind {
  reported,    ///< a non-blocking call returns ncclInProgress
  unreported,  ///< it returns success although unfinished, as a split does
  teardown,    ///< always blocks, and is not stopped by the failure of another job
};

/// Host-side work. The jobs of a group run side by side. The poll throws to fail.
struct job {
  comm_ptr comm;
  poll_function poll;
  job_kind kind = job_kind::reported;
};

/// How many groups the calling thread has open. Like NCCL's count, it is a thread-local int.
int& open_groups() noexcept;

struct open_group {
  ncclResult_t error = ncclSuccess;
  std::vector<job> jobs;
  std::vector<launch> launches;
};

/// Adds to the calling thread's group.
void add_job(job work);
void add_call(const comm_ptr& comm, data_call call, cudaStream_t stream);
void add_call(const comm_ptr& comm, one_sided_call call, cudaStream_t stream);
/// Leaves one level of the group, and runs it if that was the outermost.
ncclResult_t end_group();
/// Runs jobs to their end, on the calling thread.
ncclResult_t run_jobs(std::vector<job> jobs);

/// The work that runs the calls on the device, after the communicator's earlier kernels.
poll_function make_kernel(const comm_ptr& comm, const std::vector<data_call>& calls);
/// The same for one-sided calls. They are no kernel, so an abort does not stop them.
poll_function make_one_sided(const comm_ptr& comm, std::vector<one_sided_call> calls,
                             bool in_graph);

}  // namespace ncclpp::sim::detail
