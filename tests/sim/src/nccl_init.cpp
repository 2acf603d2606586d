// Making communicators: init, split, shrink and grow.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>

#include "call.hpp"
#include "machine.hpp"

namespace ncclpp::sim::detail {
namespace {

constexpr std::uint64_t id_format = 0x01'4d49'5350'504eULL;  // "NPPSIM", version 1

struct id_contents {
  std::uint64_t format = id_format;
  process_address root{};
  std::uint64_t number = 0;
};

id_contents open_id(bool reachable) {
  const id_contents id{id_format, own_address(reachable), next_id()};
  machine().open_ids[id.number];
  return id;
}

id_contents read_id(const ncclUniqueId& id) {
  id_contents contents;
  std::memcpy(static_cast<void*>(&contents), id.internal, sizeof contents);
  if (contents.format != id_format) refuse(ncclSystemError, "The unique id is not a valid one");
  own_address(true);
  return contents;
}

/// NCCL does not look at a field that is newer than itself.
void check_newer_fields([[maybe_unused]] const ncclConfig_t& config) {
  [[maybe_unused]] const auto check = [](int since, int value, int least, int most,
                                         const char* name) {
    if (machine().nccl_version < since || value == NCCL_CONFIG_UNDEF_INT) return;
    if (value < least || value > most)
      refuse(ncclInvalidArgument, std::string{"Invalid config "} + name);
  };
#if NCCL_VERSION_CODE >= 22902
  check(22902, config.graphUsageMode, 0, 2, "graphUsageMode");
  check(22902, config.numRmaCtx, 0, INT_MAX, "numRmaCtx");
#endif
#if NCCL_VERSION_CODE >= 23007
  check(23003, config.maxP2pPeers, 1, INT_MAX, "maxP2pPeers");
  check(23007, config.graphStreamOrdering, 0, 1, "graphStreamOrdering");
#endif
#if NCCL_VERSION_CODE >= 23100
  check(23100, config.launchOrderImplicit, 0, 1, "launchOrderImplicit");
  check(23100, config.numRmaSig, 0, INT_MAX, "numRmaSig");
  check(23100, config.rmaEagerInit, 0, 1, "rmaEagerInit");
  check(23100, config.hostCftMode, 1, 3, "hostCftMode");
#endif
#if NCCL_VERSION_CODE >= 23200
  if (config.nvlsHostMode != ncclNvlsHostModeDisable) {
    check(23200, config.nvlsHostMode, 0, 3, "nvlsHostMode");
  }
#endif
}

void apply_config(comm_state& comm, const ncclConfig_t* config) {
  if (config != nullptr) {
    const auto given = [](int field) { return field != NCCL_CONFIG_UNDEF_INT; };
    const auto check = [](bool valid, const char* what) {
      if (!valid) refuse(ncclInvalidArgument, std::string{"Invalid config "} + what);
    };
    check(config->magic == 0xcafebeef, "not initialized via NCCL_CONFIG_INITIALIZER");
    check(!given(config->blocking) || config->blocking == 0 || config->blocking == 1, "blocking");
    check(!given(config->cgaClusterSize) || config->cgaClusterSize >= 0, "cgaClusterSize");
    // An older NCCL compares with maxCTAs even when that is undefined, which is the least int.
    const bool no_max = !given(config->maxCTAs) && machine().nccl_version >= since_min_ctas_alone;
    check((!given(config->minCTAs) || config->minCTAs > 0) &&
              (!given(config->maxCTAs) || config->maxCTAs > 0) &&
              (no_max || config->minCTAs <= config->maxCTAs),
          "min/max channels");
    check(!given(config->splitShare) || config->splitShare == 0 || config->splitShare == 1,
          "splitShare");
    check_newer_fields(*config);
    comm.blocking = config->blocking != 0;
    comm.shares_on_split = config->splitShare == 1;
#if NCCL_VERSION_CODE >= 22700
    if (machine().nccl_version >= since_shrink) {
      comm.shares_on_shrink = config->shrinkShare == 1;
      comm.name = config->commName;
      comm.name_as_given = comm.name != nullptr ? comm.name : "";
    }
#endif
#if NCCL_VERSION_CODE >= 23100
    comm.eager_signals = config->rmaEagerInit == 1;
#endif
  }
  const auto override_with = [](const char* variable, bool& field) {
    if (!environment(variable).empty()) field = environment(variable) == "1";
  };
  override_with("NCCL_COMM_SPLIT_SHARE_RESOURCES", comm.shares_on_split);
  override_with("NCCL_COMM_SHRINK_SHARE_RESOURCES", comm.shares_on_shrink);
  override_with("NCCL_RMA_EAGER_INIT", comm.eager_signals);
  const std::string forced = environment("NCCL_COMM_BLOCKING");
  if (forced == "0" || forced == "1") comm.blocking = forced == "1";
}

std::string host_identity() {
  if (std::string given = environment("NCCL_HOSTID"); !given.empty()) return given;
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

member describe_rank(const comm_state& comm) {
  const device_state& device = device_at(comm.device);
  const std::string host = device.host_id.empty() ? host_identity() : device.host_id;
  member own{own_address(false), comm.id,     std::hash<std::string>{}(host),
             device.physical,    comm.device, machine().nccl_version,
             comm.size};
  own.bus = std::hash<std::string>{}(bus_id(device));
  return own;
}

std::string shared_gpu_warning(int first, int second) {
  if (machine().nccl_version < since_multi_rank_gpu) {
    return "Duplicate GPU detected : rank " + std::to_string(first) + " and rank " +
           std::to_string(second) + " both on one CUDA device";
  }
  const std::string problem = machine().nccl_version < since_gpu_partitions
                                  ? "Multiple ranks detected using the same GPU on this node."
                                  : "Multiple Ranks are using the same GPU/Partition.";
  return problem + " Set NCCL_MULTI_RANK_GPU_ENABLE=1 to enable this configuration.";
}

void check_members(const comm_state& comm) {
  const bool may_share = environment_flag("NCCL_MULTI_RANK_GPU_ENABLE");
  for (int a = 0; a < comm.size; ++a) {
    if (comm.at(a).version != machine().nccl_version) {
      refuse(ncclInvalidUsage, "Mismatched NCCL version detected : rank " + std::to_string(a));
    }
    for (int b = 0; b < a && !may_share; ++b) {
      // Partitions of one GPU share a bus id, which is all that an older NCCL compares.
      const bool same_gpu = machine().nccl_version >= since_gpu_partitions
                                ? comm.at(a).gpu == comm.at(b).gpu
                                : comm.at(a).bus == comm.at(b).bus;
      if (comm.at(a).host != comm.at(b).host || !same_gpu) continue;
      refuse(ncclInvalidUsage, shared_gpu_warning(b, a));
    }
  }
}

/// What init and split both do once the members are known.
class setup {
 public:
  explicit setup(comm_ptr comm) : comm_{std::move(comm)} {
    connects_ =
        machine().nccl_version < since_lazy_connect || environment("NCCL_RUNTIME_CONNECT") == "0";
  }

  bool poll() {
    if (!barrier_) {
      check_members(*comm_);
      barrier_.emplace(comm_);
    }
    if (!barrier_->poll() || (connects_ && !connect_collectives(*comm_))) return false;
    comm_->resets = device_at(comm_->device).resets;
    return comm_->initialized = true;
  }

 private:
  comm_ptr comm_;
  bool connects_ = false;
  std::optional<exchange> barrier_;
};

comm_ptr new_rank(int size, int rank, int device) {
  require_driver();
  context_of(device);
  if (size < 1 || rank < 0 || rank >= size) {
    refuse(ncclInvalidArgument,
           "Invalid rank requested : " + std::to_string(rank) + "/" + std::to_string(size));
  }
  auto comm = std::make_shared<comm_state>();
  comm->device = device;
  comm->rank = rank;
  comm->size = size;
  return comm;
}

/// Meets the other ranks at the maker of the id, and connects.
poll_function meet_at(const id_contents& id, const comm_ptr& comm, std::int32_t other_ids = 0) {
  member own = describe_rank(*comm);
  own.key = other_ids;
  return [comm, id, own, rest = setup{comm}, joined = false]() mutable {
    stop_if_aborted(*comm);
    if (!std::exchange(joined, true)) {
      post(id.root, {{id.number, message_kind::join, comm->rank}, pack({own})});
    }
    if (comm->members.empty()) {
      if (!comm->roster && !has_ended(id.root)) return false;
      if (comm->roster) comm->members = unpack(*comm->roster->payload);
      if (comm->members.empty()) {
        refuse(ncclRemoteError, "The unique id is used up, or its maker has gone");
      }
    }
    return rest.poll();
  };
}

/// The ranks meet at the first id, and only if they agree on the others. The maker of each must be
/// alive for its share of the ranks.
poll_function meet_at_several(const ncclUniqueId* ids, int count, const comm_ptr& comm) {
  std::uint32_t digest = 0;
  for (int i = 1; i < count; ++i)
    digest = digest * 31 + static_cast<std::uint32_t>(read_id(ids[i]).number);
  const id_contents own = read_id(ids[std::int64_t{comm->rank} * count / comm->size]);
  return [own, comm, meet = meet_at(read_id(ids[0]), comm, static_cast<std::int32_t>(digest))] {
    if (!comm->roster && has_ended(own.root))
      refuse(ncclRemoteError, "The maker of a unique id has gone");
    return meet();
  };
}

comm_ptr begin_init(const id_contents& id, int size, int rank, int device,
                    const ncclConfig_t* config, job_kind kind = job_kind::reported) {
  comm_ptr comm = new_rank(size, rank, device);
  apply_config(*comm, config);
  add_job({comm, meet_at(id, comm), kind});
  machine().comms[comm->id] = comm;
  return comm;
}

ncclResult_t init_rank(const char* name, ncclComm_t* handle, int size, const ncclUniqueId* id,
                       int rank, const ncclConfig_t* config) {
  const auto body = [&] {
    check_pointer(handle);
    *handle = nullptr;
    check_pointer(id);
    require_driver();
    *handle =
        to_handle<ncclComm_t>(begin_init(read_id(*id), size, rank, current_context(), config)->id);
  };
  return grouped_call(name, body);
}

/// Frees what a failed init made, and clears its handles.
ncclResult_t discard_on_failure(ncclResult_t result, ncclComm_t* handles, std::size_t count) {
  if (result == ncclSuccess || result == ncclInProgress) return result;
  const entry held;
  for (std::size_t i = 0; i < count; ++i) {
    machine().comms.erase(to_id(std::exchange(handles[i], nullptr)));
  }
  return result;
}

/// Splits among the listed ranks of the parent, or all of them.
void begin_split(const comm_ptr& parent, int color, int key, std::vector<int> ranks,
                 ncclComm_t* handle, const ncclConfig_t* config, bool shares_flag) {
  require_driver();
  context_of(parent->device);
  auto child = std::make_shared<comm_state>();
  child->device = parent->device;
  child->blocking = parent->blocking;
  child->shares_on_split = parent->shares_on_split;
  child->shares_on_shrink = parent->shares_on_shrink;
  child->eager_signals = parent->eager_signals;
  child->name = parent->name;
  child->name_as_given = parent->name_as_given;
  apply_config(*child, config);
  if (shares_flag) child->abort_flag = parent->abort_flag;
  member own = parent->at(parent->rank);
  own.comm = child->id;
  own.color = color;
  own.key = key;

  auto form = [child, own, meeting = exchange{parent, own, std::move(ranks)},
               rest = setup{child}]() mutable {
    if (child->members.empty()) {
      if (!meeting.poll()) return false;
      if (own.color == NCCL_SPLIT_NOCOLOR) return true;
      for (const member& other : meeting.shares()) {
        if (other.color == own.color) child->members.push_back(other);
      }
      std::stable_sort(child->members.begin(), child->members.end(),
                       [](const member& a, const member& b) { return a.key < b.key; });
      child->size = static_cast<int>(child->members.size());
      while (child->at(child->rank).comm != own.comm || !is_own(child->at(child->rank).address)) {
        ++child->rank;
      }
    }
    return rest.poll();
  };
  // The handle is written at the end, even of a split that failed.
  auto poll = [parent, child, handle, color, form = std::move(form), begun = false]() mutable {
    if (!std::exchange(begun, true) && color != NCCL_SPLIT_NOCOLOR) {
      machine().comms[child->id] = child;
      parent->child_abort_flag = child->abort_flag;
    }
    bool finished = true;
    const ncclResult_t result = guarded([&] {
      stop_if_aborted(*parent);
      finished = form();
    });
    if (!finished) return false;
    parent->child_abort_flag.reset();
    if (color != NCCL_SPLIT_NOCOLOR) *handle = to_handle<ncclComm_t>(child->id);
    if (result != ncclSuccess) throw nccl_failure{result};
    return true;
  };
  *handle = nullptr;
  add_job({parent, std::move(poll), job_kind::unreported});
}

void tell_id(const comm_state& comm, int other, message_kind kind, const id_contents& id) {
  member carrier;
  carrier.address = id.root;
  carrier.comm = id.number;
  comm.tell(other, {0, kind}, pack({carrier}));
}

/// Takes the oldest id, if one has come. Only an abort of `parent` ends the wait for it.
std::optional<id_contents> take_id(const comm_state& parent, std::deque<message>& queue) {
  stop_if_aborted(parent);
  if (queue.empty()) return std::nullopt;
  const member carrier = unpack(*queue.front().payload).at(0);
  queue.pop_front();
  return id_contents{id_format, carrier.address, carrier.comm};
}

/// An old rank's part. As in NCCL, the first and the last rank wait for the id inside the call, and
/// each rank but the last then waits for a message from the next, through the parent. The last rank
/// sends none if its new communicator is aborted first.
comm_ptr begin_grow(const comm_ptr& parent, int size, const ncclUniqueId* given,
                    const ncclConfig_t* config) {
  const bool is_last = parent->rank == parent->size - 1;
  std::optional<id_contents> id;
  if (parent->size == 1) {
    check_pointer(given);
    id = read_id(*given);
  } else if (parent->rank == 0 || is_last) {
    wait([&] { return (id = take_id(*parent, parent->grow_ids)).has_value(); });
  }
  comm_ptr comm = new_rank(size, parent->rank, parent->device);
  if (config == nullptr) comm->blocking = parent->blocking;
  apply_config(*comm, config);
  auto poll = [parent, comm, id, is_last, meet = poll_function{}]() mutable {
    if (!meet) {
      if (parent->released) misuse("a communicator was freed while ncclCommGrow used it");
      if (is_last) stop_if_aborted(*comm);
      if (!is_last) id = take_id(*parent, parent->grow_links);
      if (!id) return false;
      if (parent->rank > 0) tell_id(*parent, parent->rank - 1, message_kind::grow_link, *id);
      meet = meet_at(*id, comm);
    }
    return meet();
  };
  add_job({comm, std::move(poll), job_kind::unreported});
  machine().comms[comm->id] = comm;
  return comm;
}

}  // namespace

NCCLPP_SIM_API ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  return nccl_call(__func__, [&] {
    check_pointer(uniqueId);
    const id_contents id = open_id(true);
    *uniqueId = {};
    std::memcpy(uniqueId->internal, &id, sizeof id);
  });
}

NCCLPP_SIM_API ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId,
                                             int rank) {
  if (comm != nullptr) *comm = nullptr;
  const ncclResult_t result = init_rank(__func__, comm, nranks, &commId, rank, nullptr);
  if (comm == nullptr) return result;
  // A newer NCCL runs this in a group, and so leaves the handle for the caller to abort.
  if (const entry held; machine().nccl_version >= since_grouped_init_rank) return result;
  return discard_on_failure(result, comm, 1);
}

NCCLPP_SIM_API ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks,
                                                   ncclUniqueId commId, int rank,
                                                   ncclConfig_t* config) {
  return init_rank(__func__, comm, nranks, &commId, rank, config);
}

NCCLPP_SIM_API ncclResult_t ncclCommInitRankScalable(ncclComm_t* newcomm, int nranks, int myrank,
                                                     int nId, ncclUniqueId* commIds,
                                                     ncclConfig_t* config) {
  const auto body = [&] {
    check_pointer(newcomm);
    *newcomm = nullptr;
    if (nId < 1 || nId > nranks) refuse(ncclInvalidArgument, "There must be 1 to nranks ids");
    check_pointer(commIds);
    require_driver();
    const comm_ptr comm = new_rank(nranks, myrank, current_context());
    apply_config(*comm, config);
    add_job({comm, meet_at_several(commIds, nId, comm)});
    machine().comms[comm->id] = comm;
    *newcomm = to_handle<ncclComm_t>(comm->id);
  };
  return grouped_call(__func__, body, since_scalable_init);
}

NCCLPP_SIM_API ncclResult_t ncclCommInitAll(ncclComm_t* comm, int ndev, const int* devlist) {
  std::size_t made = 0;
  const ncclResult_t result = grouped_call(__func__, [&] {
    check_pointer(comm);
    if (ndev < 0) refuse(ncclInvalidArgument, "Invalid device count requested");
    require_driver();
    std::vector<int> devices;
    for (int rank = 0; rank < ndev; ++rank) {
      const int device = devlist != nullptr ? devlist[rank] : rank;
      if (devlist != nullptr && (device < 0 || device >= device_count())) {
        refuse(ncclInvalidArgument, "Invalid device " + std::to_string(device));
      }
      if (std::count(devices.begin(), devices.end(), device) != 0 &&
          !environment_flag("NCCL_MULTI_RANK_GPU_ENABLE")) {
        throw nccl_failure{ncclInvalidUsage};
      }
      devices.push_back(device);
    }
    const id_contents id = open_id(false);
    for (; made < devices.size(); ++made) {
      comm[made] = to_handle<ncclComm_t>(
          begin_init(id, ndev, static_cast<int>(made), devices[made], nullptr)->id);
    }
  });
  return discard_on_failure(result, comm, made);
}

NCCLPP_SIM_API ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm,
                                          ncclConfig_t* config) {
  return grouped_call(__func__, [&] {
    check_pointer(newcomm);
    const comm_ptr parent = ready_comm(comm);
    begin_split(parent, color, key, {}, newcomm, config,
                parent->shares_on_split && !parent->revoked);
  });
}

NCCLPP_SIM_API ncclResult_t ncclCommShrink(ncclComm_t comm, int* excludeRanksList,
                                           int excludeRanksCount, ncclComm_t* newcomm,
                                           ncclConfig_t* config, int shrinkFlags) {
  const auto body = [&] {
    check_pointer(newcomm);
    check_pointer(excludeRanksList);
    const comm_ptr parent = find_comm(comm);
    if ((shrinkFlags & 1) != 0) stop_kernels(parent);  // NCCL_SHRINK_ABORT
    ready_comm(comm);
    int* const end = excludeRanksList + std::max(excludeRanksCount, 0);
    if (excludeRanksCount <= 0 || std::count(excludeRanksList, end, parent->rank) != 0) {
      refuse(ncclInvalidArgument, "A shrink must exclude some ranks, and not the caller");
    }
    std::vector<int> ranks;
    for (int rank = 0; rank < parent->size; ++rank) {
      if (std::count(excludeRanksList, end, rank) == 0) ranks.push_back(rank);
    }
    begin_split(parent, 0, parent->rank, std::move(ranks), newcomm, config,
                parent->shares_on_shrink && !parent->revoked && (shrinkFlags & 1) == 0);
  };
  return grouped_call(__func__, body, since_shrink);
}

NCCLPP_SIM_API ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId* uniqueId) {
  const auto body = [&] {
    const comm_ptr parent = ready_comm(comm);
    check_pointer(uniqueId);
    const id_contents id = open_id(true);
    if (parent->size > 1) {
      for (const int rank : {0, parent->size - 1})
        tell_id(*parent, rank, message_kind::grow_id, id);
    }
    *uniqueId = {};
    std::memcpy(uniqueId->internal, &id, sizeof id);
  };
  return nccl_call(__func__, body, since_grow);
}

NCCLPP_SIM_API ncclResult_t ncclCommGrow(ncclComm_t comm, int nRanks, const ncclUniqueId* uniqueId,
                                         int rank, ncclComm_t* newcomm, ncclConfig_t* config) {
  const auto body = [&] {
    check_pointer(newcomm);
    *newcomm = nullptr;
    comm_ptr made;
    if (comm == nullptr) {
      check_pointer(uniqueId);
      require_driver();
      made = begin_init(read_id(*uniqueId), nRanks, rank, current_context(), config,
                        job_kind::unreported);
    } else {
      const comm_ptr parent = ready_comm(comm);
      if (nRanks <= parent->size || rank != -1) {
        refuse(ncclInvalidArgument,
               "ncclCommGrow: existing ranks must pass rank=-1, and more ranks");
      }
      made = begin_grow(parent, nRanks, uniqueId, config);
    }
    *newcomm = to_handle<ncclComm_t>(made->id);
  };
  return grouped_call(__func__, body, since_grow);
}

}  // namespace ncclpp::sim::detail
