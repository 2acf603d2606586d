#pragma once

/// \file
/// Bringing owned communicators into being, and letting go of them.

#include <ncclpp/comm/comm_state.hpp>
#include <ncclpp/comm/nccl_config.hpp>
#include <ncclpp/comm/unique_id.hpp>
#include <ncclpp/watch/call_apart.hpp>
#include <ncclpp/watch/teardown.hpp>

#include <algorithm>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// One rank of a new communicator.
struct comm_spec {
  unique_id id;
  int rank;
  int size;
  ncclpp::device device;
  ncclpp::options options;
  std::shared_ptr<peer_channel> channel;
  std::vector<int> previous_ranks;
  error_context context;
};

/// Ends communicators together, and waits for that as long as is reasonable. Returns whether this
/// was the call that ended any.
inline bool end_together(const monitor_list& members, patience mood, call_site where) {
  monitor_list ours;
  ours.reserve(members.size());
  for (const auto& m : members) {
    if (begin_teardown(m, where)) ours.push_back(m);
  }
  await_teardown(ours, mood);
  return !ours.empty();
}

/// What close() does.
inline void close_together(const monitor_list& members, call_site where) {
  if (in_forked_child()) return;
  const error_context context{"close", where};
  refuse_inside_group(context);
  if (thread_scopes.capture != nullptr) refuse(context, "this waits, and cannot be captured");
  const bool had_failed =
      std::any_of(members.begin(), members.end(), [](const auto& m) { return m->failed(); });
  if (end_together(members, had_failed ? patience::normal : patience::brief, where)) {
    throw_first_cause(members);
  }
}

/// What a destructor does. An exception means that the other ranks may wait for calls that will
/// never be made, and this rank for theirs, so then it aborts instead of waiting.
inline void dispose_together(monitor_list members, bool unwinding) noexcept {
  release_when_unused([members = std::move(members), unwinding] {
    monitor_list unwound;
    for (const auto& m : members) {
      if (unwinding && !m->teardown_begun) unwound.push_back(m);
      if (main_thread_ended) m->limits.hurry();
    }
    if (!unwound.empty())
      abort_together(unwound, "was unwound by an exception", /*cancelled=*/true, {});
    end_together(members, patience::normal, {});
  });
}

/// Communicators on their way to their owner. Unless finish() succeeds, they are aborted.
class opening {
 public:
  explicit opening(const error_context& context) : context_(context) {
    if (in_forked_child()) refuse(context, "CUDA cannot be used in a forked child");
    if (thread_scopes.group == nullptr) return;
    refuse(context,
           "this waits for the other ranks, and cannot be called inside a group. To "
           "create several ranks from one thread, use ncclpp::team");
  }
  opening(const opening&) = delete;
  opening& operator=(const opening&) = delete;
  ~opening() {
    if (monitors_.empty()) return;
    abort_together(monitors_, "could not be set up", /*cancelled=*/true, context_.where);
    end_together(monitors_, patience::brief, context_.where);
    close_at_exit_from_now_on();
  }

  /// Takes over the handle in `link`, if it has one, unless this throws.
  shared_state add(const std::shared_ptr<connection>& link, const options& chosen,
                   std::shared_ptr<peer_channel> channel, kinship kin) {
    auto state = std::make_shared<comm_state>(link);
    state->watch = std::make_shared<monitor>(link, chosen, std::move(channel), std::move(kin));
    if (link->handle != nullptr) state->watch->handle_known.open();
    states_.reserve(states_.size() + 1);
    monitors_.reserve(states_.size() + 1);
    watch_for_fork();
    if (!shared_watchdog().watch(state->watch)) {
      throw error(heading(context_) + "the system has no thread to give", context_);
    }
    states_.push_back(state);
    monitors_.push_back(state->watch);
    if (state->watch->channel()) state->watch->channel()->attach(state->watch);
    return state;
  }

  /// Adds a rank that has yet to join its communicator.
  shared_state add(const api_table& api, const comm_spec& spec, kinship kin) {
    check_options(spec.options, context_);
    if (spec.size < 1 || spec.rank < 0 || spec.rank >= spec.size) {
      refuse<rank_error>(context_, "there is no rank ", spec.rank, " among ", spec.size);
    }
    const auto link = std::make_shared<connection>(api, open_nccl(api, context_));
    check_device(api, spec.device.index(), context_);
    if (spec.id == unique_id{}) refuse(context_, "the unique_id is blank");
    link->rank = spec.rank;
    link->size = spec.size;
    link->device = spec.device.index();
    id_ = spec.id;
    kin.clique = 1 | std::hash<std::string_view>{}({id_.native().internal, NCCL_UNIQUE_ID_BYTES});
    auto state = add(link, spec.options, spec.channel, std::move(kin));
    state->previous_ranks = spec.previous_ranks;
    return state;
  }

  /// Connects them all at once, under the connect timeout.
  void finish() {
    std::vector<ncclConfig_t> configs;
    for (const auto& m : monitors_) {
      configs.push_back(m->link.handle != nullptr
                            ? ncclConfig_t{}
                            : make_config(m->settings(), m->link.version, context_));
    }
    std::vector<call_apart> inits;
    for (std::size_t i = 0; i < states_.size(); ++i) {
      inits.emplace_back(monitors_[i], call_kind::init, context_.where, "connecting",
                         [state = states_[i], id = id_, config = configs[i], context = context_](
                             const call_record&) { return set_up(*state, id, config, context); });
    }
    for (const call_apart& init : inits) {
      init.await();
      throw_if_any_failed();
    }
    close_at_exit_from_now_on();
    for (const auto& m : monitors_) {
      m->connected = true;
      m->kin.alarm->armed = true;
    }
    throw_if_any_failed();
    monitors_.clear();
  }

 private:
  static ncclResult_t set_up(comm_state& state, const unique_id& id, ncclConfig_t config,
                             error_context context) {
    connection& link = *state.link;
    context = link.context(context.operation, context.where);
    state.watch->keeps_stream = state.stream = make_stream(link.api, link.device, 0, context);
    state.watch->calls.know(info_of(*state.stream));
    (void)link.scratch(0, context);
    state.watch->events.reserve(1, context);
    link.direct.learn(link.api, link.device);
    if (link.handle != nullptr) return ncclSuccess;

    // In a group NCCL gives the handle first and blocks later, so that an abort can reach it.
    check(link.api, link.api.ncclGroupStart(), "ncclGroupStart", context);
    const ncclResult_t begun =
        link.api.ncclCommInitRankConfig(&link.handle, link.size, id.native(), link.rank, &config);
    const bool refused = begun != ncclSuccess && begun != ncclInProgress;
    // Not known yet, and an abort must not meet a non-blocking init in mid-call.
    link.nonblocking = !nccl_switch("NCCL_COMM_BLOCKING").value_or(config.blocking != 0);
    if (!refused) state.watch->handle_known.open();
    const ncclResult_t ended = link.api.ncclGroupEnd();
    if (refused) return begun;
    link.nonblocking = ended == ncclInProgress;
    return ended;
  }

  void throw_if_any_failed() const {
    first_cause first{/*told=*/true};
    for (const auto& m : monitors_) first.consider(*m);
    if (first.get() == nullptr) return;
    fault why = first.get()->cause;
    // A member can hear the verdict before its own init begins.
    why.context.where = context_.where;
    if (why.kind == fault_kind::transport) why.kind = fault_kind::nccl;
    if (why.message.back() != '.') why.message += '.';
    if (why.code == ncclInvalidUsage && why.detail.find("Duplicate GPU") != std::string::npos) {
      why.message += " Two ranks are on one GPU: give each its own.";
    }
    const connection& link = monitors_.front()->link;
    why.message += ' ' + versions_in_use(link.api, link.version);
    throw_fault(why);
  }

  error_context context_;
  unique_id id_;
  std::vector<shared_state> states_;
  monitor_list monitors_;
};

/// Joins a communicator. Throws what went wrong, with nothing left behind.
inline shared_state open_state(const api_table& api, const comm_spec& spec) {
  opening open{spec.context};
  shared_state state = open.add(api, spec, {});
  open.finish();
  return state;
}

/// Describes a handle that the program made, once NCCL has finished making it.
inline std::shared_ptr<connection> connect_to(const api_table& api, ncclComm_t handle,
                                              milliseconds limit, const error_context& context) {
  if (handle == nullptr) refuse(context, "the handle is null");
  auto link = std::make_shared<connection>(api, open_nccl(api, context));
  link->handle = handle;
  link->nonblocking = nccl_switch("NCCL_COMM_BLOCKING") == false;
  const clock::time_point deadline = after(clock::now(), limit);
  const ncclResult_t state = link->settle([&] { return clock::now() >= deadline; });
  if (state == ncclInProgress) {
    refuse<timeout_error>(context, "NCCL is still busy with the handle after ", limit);
  }
  check(api, state, "the communicator", context);
  link->describe(context);
  return link;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
