#include "group.hpp"

#include <algorithm>

#include "call.hpp"
#include "machine.hpp"
#include "stream.hpp"

namespace ncclpp::sim::detail {
namespace {

std::vector<comm_ptr> comms_in(const open_group& group) {
  std::vector<comm_ptr> comms;
  for (const job& work : group.jobs) {
    if (work.kind != job_kind::teardown) comms.push_back(work.comm);
  }
  for (const launch& kernel : group.launches) comms.push_back(kernel.comm);
  return comms;
}

/// Polls every connection that the calls need, so that all are asked for at once.
bool connect(const launch& kernel) {
  bool connected = true;
  bool has_collective = false;
  for (const data_call& call : kernel.calls) {
    has_collective = has_collective || call.is_collective();
    if (call.is_collective()) continue;
    connected = connect_peer(*kernel.comm, call.peer, call.what == operation::send) && connected;
  }
  return (!has_collective || connect_collectives(*kernel.comm)) && connected;
}

void check_self_sends(const launch& kernel) {
  int balance = 0;
  for (const data_call& call : kernel.calls) {
    if (call.is_collective() || call.peer != kernel.comm->rank) continue;
    balance += call.what == operation::send ? 1 : -1;
  }
  if (balance > 0) refuse(ncclInvalidUsage, "Trying to send to self without a matching recv");
  if (balance < 0) refuse(ncclInvalidUsage, "Trying to recv to self without a matching send");
}

/// Puts the kernel on the first stream, joined with the others.
void enqueue(launch& kernel) {
  comm_state& comm = *kernel.comm;
  require_driver();
  context_of(comm.device);
  check_self_sends(kernel);
  std::vector<stream_ptr> streams;
  for (cudaStream_t handle : kernel.streams) {
    streams.push_back(find_stream(handle, comm.device));
    require(streams.back()->device == comm.device, cudaErrorInvalidResourceHandle);
  }
  const stream_ptr first = streams.front();
  streams.erase(streams.begin());
  for (const stream_ptr& other : streams) follow(first, mark(other));
  const bool in_graph = first->capture != nullptr;
  if (in_graph && std::exchange(comm.last_capture, first->capture->id) == first->capture->id) {
    first->frontier.insert(comm.last_captured_nodes.begin(), comm.last_captured_nodes.end());
  }
  // Only a graph keeps a factory, and with it the token.
  if (!kernel.one_sided.empty()) {
    submit_factory(first,
                   [owner = kernel.comm, calls = std::move(kernel.one_sided), in_graph,
                    token = comm.graph_token] { return make_one_sided(owner, calls, in_graph); });
  }
  if (!kernel.calls.empty()) {
    submit_factory(first, [owner = kernel.comm, calls = std::move(kernel.calls),
                           token = comm.graph_token] { return make_kernel(owner, calls); });
  }
  if (in_graph) comm.last_captured_nodes = first->frontier;
  for (const stream_ptr& other : streams) follow(other, mark(first));
}

ncclResult_t run_group(open_group& group) {
  for (const launch& kernel : group.launches) {
    group.jobs.push_back({kernel.comm, [&kernel] { return connect(kernel); }});
  }
  const ncclResult_t result = run_jobs(std::move(group.jobs));
  if (result != ncclSuccess) return result;
  return guarded([&] {
    for (launch& kernel : group.launches) {
      if (kernel.comm->released) refuse(ncclInternalError, "The communicator was freed");
      enqueue(kernel);
    }
  });
}

ncclResult_t run_here(open_group& group, const std::vector<comm_ptr>& comms) {
  // NCCL ends by setting the caller's device again, which makes its context.
  guarded([] {
    require_driver();
    current_context();
  });
  for (const comm_ptr& comm : comms) ++comm->callers;
  const ncclResult_t result = run_group(group);
  for (const comm_ptr& comm : comms) --comm->callers;
  return result;
}

void run_in_background(open_group group, const std::vector<comm_ptr>& comms) {
  for (const comm_ptr& comm : comms) comm->in_progress = true;
  spawn([group = std::move(group), comms = comms, born_on = machine().id]() mutable {
    const entry held;
    const ncclResult_t result = machine().id == born_on ? run_group(group) : ncclInternalError;
    for (const comm_ptr& comm : comms) {
      comm->in_progress = false;
      if (comm->async_error == ncclSuccess) comm->async_error = result;
    }
    group = {};
    comms.clear();
    kick();
  });
}

/// Before 2.23 a non-blocking launch takes a thread only to connect a new peer.
bool needs_thread(const open_group& group) {
  if (!group.jobs.empty() || machine().nccl_version >= since_threaded_launch) return true;
  for (const launch& kernel : group.launches) {
    for (const data_call& call : kernel.calls) {
      if (call.is_collective() || call.peer == kernel.comm->rank) continue;
      const auto answer =
          call.what == operation::send ? message_kind::will_recv : message_kind::will_send;
      if (kernel.comm->peers[call.peer].heard.count(answer) == 0) return true;
    }
  }
  return false;
}

/// A poisoned group runs nothing.
ncclResult_t drop(const open_group& group) {
  for (const job& work : group.jobs) {
    if (work.kind == job_kind::teardown) work.comm->releasing = false;
  }
  for (const comm_ptr& comm : comms_in(group)) {
    if (!comm->blocking && comm->async_error == ncclSuccess) comm->async_error = group.error;
  }
  return group.error;
}

bool blocks(const job& work) { return work.kind == job_kind::teardown || work.comm->blocking; }

}  // namespace

ncclResult_t run_jobs(std::vector<job> jobs) {
  ncclResult_t first_error = ncclSuccess;
  const auto advance = [&](job& work) {
    bool finished = true;
    const ncclResult_t result = guarded([&] { finished = work.poll(); });
    if (finished) work.poll = nullptr;
    if (result == ncclSuccess || first_error != ncclSuccess) return;
    first_error = result;
    for (const job& sibling : jobs) {
      if (sibling.poll && sibling.kind != job_kind::teardown) *sibling.comm->abort_flag = true;
    }
    kick();
  };
  const auto advance_all = [&] {
    for (job& work : jobs) {
      if (work.poll) advance(work);
    }
    return std::none_of(jobs.begin(), jobs.end(), [](const job& w) { return bool{w.poll}; });
  };
  if (advance_all()) return first_error;
  const ncclResult_t waited = guarded([&] { wait(advance_all); });
  return waited != ncclSuccess ? waited : first_error;
}

void add_job(job work) {
  std::vector<job>& jobs = this_thread().group.jobs;
  if (!jobs.empty() && blocks(jobs.front()) != blocks(work)) {
    refuse(ncclInvalidArgument, "Blocking and nonblocking communicators are in the same group");
  }
  jobs.push_back(std::move(work));
}

// As in NCCL, a thread-local pointer names a communicator of the open group.
thread_local volatile ncclComm_t first_in_group = nullptr;

/// The open group's launch for the communicator, which is to include that stream.
static launch& launch_on(const comm_ptr& comm, cudaStream_t stream) {
  std::vector<launch>& launches = this_thread().group.launches;
  auto kernel = std::find_if(launches.begin(), launches.end(),
                             [&](const launch& known) { return known.comm == comm; });
  const auto capture = find_stream(stream, comm->device)->capture;
  if (kernel == launches.end()) {
    kernel = launches.insert(launches.end(), launch{comm});
  } else if (capture != find_stream(kernel->streams.front(), comm->device)->capture) {
    refuse(ncclInvalidUsage, "Streams of a group must all be uncaptured, or in one capture");
  }
  if (std::count(kernel->streams.begin(), kernel->streams.end(), stream) == 0) {
    kernel->streams.push_back(stream);
  }
  first_in_group = to_handle<ncclComm_t>(launches.front().comm->id);
  return *kernel;
}

void add_call(const comm_ptr& comm, data_call call, cudaStream_t stream) {
  launch_on(comm, stream).calls.push_back(std::move(call));
}

void add_call(const comm_ptr& comm, one_sided_call call, cudaStream_t stream) {
  launch_on(comm, stream).one_sided.push_back(std::move(call));
}

int& open_groups() noexcept {
  thread_local int depth = 0;
  return depth;
}

ncclResult_t end_group() {
  open_group& open = this_thread().group;
  if (open_groups() == 0) {
    warn("ncclGroupEnd: not in a group call.");
    return ncclInvalidUsage;
  }
  if (--open_groups() > 0) return ncclSuccess;
  open_group group = std::exchange(open, {});
  first_in_group = nullptr;
  if (group.error != ncclSuccess) return drop(group);
  if (group.jobs.empty() && group.launches.empty()) return ncclSuccess;

  const std::vector<comm_ptr> comms = comms_in(group);
  if (std::any_of(comms.begin(), comms.end(), [](const comm_ptr& c) { return c->released; })) {
    misuse("a communicator was freed while a group held calls on it");
    return ncclInvalidArgument;
  }
  const bool blocking =
      group.launches.empty() ? blocks(group.jobs.front()) : group.launches.back().comm->blocking;
  if (blocking || !needs_thread(group)) return run_here(group, comms);
  const bool unreported = this_thread().function->name != "ncclGroupEnd" && !group.jobs.empty() &&
                          group.jobs.front().kind == job_kind::unreported;
  run_in_background(std::move(group), comms);
  return unreported ? ncclSuccess : ncclInProgress;
}

NCCLPP_SIM_API ncclResult_t ncclGroupStart() {
  return nccl_call(__func__, [] { ++open_groups(); });
}

NCCLPP_SIM_API ncclResult_t ncclGroupEnd() {
  ncclResult_t result = ncclSuccess;
  const ncclResult_t entered = nccl_call(__func__, [&] {
    thread_state& thread = this_thread();
    // Made to fail, it drops what the group holds, unless that is teardown.
    if (thread.injected != 0 && !comms_in(thread.group).empty()) {
      thread.group.error = static_cast<ncclResult_t>(thread.injected);
    }
    result = end_group();
  });
  return entered != ncclSuccess ? entered : result;
}

}  // namespace ncclpp::sim::detail
