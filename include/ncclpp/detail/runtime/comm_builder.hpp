#pragma once

#include <ncclpp/collectives/unique_id.hpp>
#include <ncclpp/detail/runtime/async_setup_call.hpp>
#include <ncclpp/detail/runtime/close.hpp>
#include <ncclpp/detail/runtime/nccl_config.hpp>
#include <ncclpp/detail/runtime/scalable_init.hpp>
#include <ncclpp/detail/runtime/shared_memory.hpp>

#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Makes NCCL's handle by a call of `start`, and returns once NCCL has connected it.
inline ncclResult_t init_in_group(owned_comm& comm, const ncclConfig_t& config,
                                  function_ref<ncclResult_t()> start,
                                  const error_context& context) {
  const api_table& api = comm.api;
  // In a group, NCCL gives out the handle first and blocks later, so that an abort can reach it.
  check(api, api.ncclGroupStart(), "ncclGroupStart", context);
  const ncclResult_t begun = start();
  // This is a guess until ncclGroupEnd returns. An abort needs one by then, because it must not
  // interrupt a non-blocking init.
  comm.nonblocking = !nccl_switch("NCCL_COMM_BLOCKING").value_or(config.blocking != 0);
  if (!is_error(begun)) comm.handle_known.open();
  const ncclResult_t ended = api.ncclGroupEnd();
  if (is_error(begun)) return begun;
  comm.nonblocking = ended == ncclInProgress;
  return ended;
}

/// A way to make NCCL's handle other than ncclCommInitRankConfig. It runs as a task, which may
/// outlive whoever made it.
class handle_maker {
 public:
  virtual ~handle_maker() = default;
  virtual ncclResult_t make(owned_comm& comm, ncclConfig_t& config, const error_context&) = 0;
};

/// Takes new communicators from their first state to their owner. Unless finish() succeeds, the
/// destructor aborts them.
class comm_builder {
 public:
  explicit comm_builder(const error_context& context) : context_(context) {
    context_.where = in_program(context.where);
    if (in_forked_child()) refuse(context, "CUDA cannot be used in a forked child");
    if (current_thread.group == nullptr) return;
    refuse(context,
           "this waits for the other ranks, and cannot be called inside a group. To "
           "create several ranks from one thread, use ncclpp::team");
  }
  comm_builder(const comm_builder&) = delete;
  comm_builder& operator=(const comm_builder&) = delete;

  NCCLPP_COLD ~comm_builder() {
    if (comms_.empty()) return;
    abort_together(comms_, "could not be set up", /*cancelled=*/true, context_.where);
    end_together(comms_, stop_waiting::also_after_failure, context_.where);
    register_close_at_exit();
  }

  [[nodiscard]] const error_context& context() const noexcept { return context_; }

  /// Puts `comm` under the watchdog. Its rank, size, device and member must be set. Unless this
  /// throws, it takes over the handle if `comm` has one. The result is usable once finish() has
  /// returned. With a `maker`, it is left to that to attach the channel.
  shared_state add(const std::shared_ptr<owned_comm>& comm, std::shared_ptr<peer_channel> channel,
                   const std::shared_ptr<handle_maker>& maker = nullptr) {
    comm->channel = std::move(channel);
    comm->calls.channel = comm->channel.get();
    if (comm->handle != nullptr) comm->handle_known.open();
    const auto share = std::make_shared<program_share>();
    share->comm = comm;
    share->maker = maker;
    shared_state made = comm_hold::for_program({share, comm.get()});
    shares_.push_front(share);
    comms_.reserve(comms_.size() + 1);
    watch_for_fork();
    if (!the_watchdog().watch(comm)) refuse<error>(context_, "the system has no thread to give");
    comms_.push_back(comm);
    if (comm->channel && !maker) comm->channel->attach(comm);
    return made;
  }

  /// Makes finish() use these ids after its own: see scalable_init.hpp.
  void add_ids(std::string extra_ids) noexcept { extra_ids_ = std::move(extra_ids); }

  /// Initialises them all at once, under the connect timeout. Those without a handle join `id`.
  /// The error of a child numbers ranks as its `parent` does, whose call throws it.
  NCCLPP_COLD void finish(const unique_id& id = {}, const owned_comm* parent = nullptr) {
    const clock::time_point began = clock::now();
    shares_.reverse();
    // This can refuse the options, so it comes before any rank has started.
    for (const auto& share : shares_) {
      owned_comm& comm = *share->comm;
      fail_if_stopped(comm);
      share->extra_ids = extra_ids_;
      if (comm.handle == nullptr)
        share->config = make_config(comm.settings, comm.version, context_);
    }
    std::forward_list<async_setup_call> inits;
    for (const auto& share : shares_) {
      const auto run = [share, id, context = context_] { return init(*share, id, context); };
      inits.emplace_front(*share->comm,
                          setup_call{call_kind::init, "connecting", context_.where, run});
    }
    inits.reverse();
    for (const async_setup_call& each : inits) {
      each.await();
      throw_if_any_failed(parent);
    }
    register_close_at_exit();
    for (const auto& share : shares_) {
      if (share->config) share->comm->note_config(*share->config);
    }
    for (const auto& comm : comms_) {
      comm->connected = true;
      comm->init_time = elapsed_since(began);
      if (!(parent != nullptr ? *parent : *comm).provisional) comm->family.handler->enabled = true;
      comm->member->note_call(clock::now());
    }
    throw_if_any_failed(parent);
    comms_.clear();
  }

 private:
  /// What the program's communicator and its references point into. The stream must stay valid
  /// after close(), but must not live on for as long as ncclpp's threads hold the owned_comm.
  struct program_share {
    program_share() = default;
    program_share(const program_share&) = delete;
    program_share& operator=(const program_share&) = delete;
    ~program_share() {
      // If the teardown still has the stream, it looks for itself.
      if (stream.use_count() == 1 && comm->look_for_reset()) stream->released = true;
    }

    std::shared_ptr<owned_comm> comm;
    std::shared_ptr<owned_stream> stream;
    std::shared_ptr<handle_maker> maker;
    std::string extra_ids;
    std::optional<ncclConfig_t> config;  ///< Empty if the handle came ready.
  };

  static ncclResult_t init(program_share& share, const unique_id& id, error_context context) {
    owned_comm& comm = *share.comm;
    const api_table& api = comm.api;
    context = comm.context(context.operation, context.where);
    share.stream = comm.own_stream = make_stream(api, comm.device, 0, context);
    comm.stream = info_of(*share.stream);
    comm.calls.add_stream(comm.stream.id, comm.stream.owner, /*permanent=*/true);
    (void)comm.scratch(0, context);
    comm.events.restock(2, context);
    comm.driver.enable(api, comm.device);
    find_group_depth(api);
    if (!share.config) return ncclSuccess;

    if (share.maker) return share.maker->make(comm, *share.config, context);
    const auto start = [&] { return start_init(comm, id, share.extra_ids, *share.config); };
    return init_in_group(comm, *share.config, start, context);
  }

  NCCLPP_COLD void throw_if_any_failed(const owned_comm* parent) const {
    first_cause first{/*to_throw=*/true};
    for (const auto& comm : comms_) first.consider(*comm);
    if (first.get() == nullptr) return;
    fault why = first.get()->cause;
    if (parent != nullptr) parent->adopt_numbering(why);
    if (parent != nullptr) why.context.rank = parent->rank;
    // A rank can get the verdict before its own init has begun, and then has no call site.
    why.context.where = context_.where;
    if (why.kind == fault_kind::transport) why.kind = fault_kind::nccl;
    if (why.message.back() != '.') why.message += '.';
    // NCCL's wording depends on its version.
    const bool shared_gpu = why.detail.find("Duplicate GPU") != std::string::npos ||
                            why.detail.find("using the same GPU") != std::string::npos;
    if (why.code == ncclInvalidUsage && shared_gpu) {
      why.message += " Two ranks are on one GPU: give each its own.";
      if (comms_.front()->version < since::gpu_partitions) {
        why.message += " Partitions of a GPU count as one before NCCL 2.30.7.";
      }
    }
    if (why.kind == fault_kind::nccl && why.code == ncclSystemError) {
      why.message += shared_memory_advice();
    }
    why.message += text(' ', versions_in_use(comms_.front()->api, comms_.front()->version));
    throw_fault(why);
  }

  error_context context_;
  std::string extra_ids_;
  comm_list comms_;
  std::forward_list<std::shared_ptr<program_share>> shares_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
