#pragma once

/// \file
/// Makes the communicator of a split or a shrink.

#include <ncclpp/detail/runtime/comm_builder.hpp>

#include <memory>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Where NCCL puts a child. It may do so from another thread, after the caller has given up, and
/// even when the call fails. A child that nobody takes is aborted.
struct child_slot {
  child_slot(std::shared_ptr<owned_comm> of, std::shared_ptr<owned_comm> made) noexcept
      : parent(std::move(of)), child(std::move(made)) {}
  child_slot(const child_slot&) = delete;
  child_slot& operator=(const child_slot&) = delete;

  NCCLPP_COLD ~child_slot() {
    if (handle == nullptr) return;
    // Its abort may release the parent's kernels too.
    if (child->family.relatives == parent->family.relatives) {
      parent->fail({fault_kind::aborted, "a child with the same abort flags could not be set up"});
    }
    const auto done = start_awaitable_task([of = parent, unwanted = handle] {
      // After a failed split the parent still points to the child's flags, which its abort raises.
      if (of->failed()) of->flags_raised.wait();
      unless_exiting([&] {
        succeeded(of->api, of->api.cudaSetDevice(of->device));
        (void)of->api.ncclCommAbort(unwanted);
      });
    });
    if (done) done->wait_for(milliseconds{100});
  }

  const std::shared_ptr<owned_comm> parent;
  const std::shared_ptr<owned_comm> child;  ///< `config` points into its settings.
  ncclComm_t handle = nullptr;
  ncclConfig_t config = {};
  std::uint64_t tag = 0;     ///< Equal on exactly the ranks of the child.
  std::uint64_t number = 0;  ///< Of the parent's call.
};

/// Tells this child from earlier ones with the same key. It needs the parent's call lock.
inline std::uint64_t child_tag(owned_comm& parent, call_kind kind, std::uint64_t key) {
  if (is_collective(kind)) return mix(mix(1, parent.calls.current().number), key);
  // A shrink has no number, because the excluded ranks do not make the call.
  parent.shrinks.push_front(key);
  std::uint64_t repeats = 0;
  for (const std::uint64_t earlier : parent.shrinks) repeats += earlier == key ? 1 : 0;
  return mix(key, repeats);
}

/// An abort fails the communicators that share its flags, but only those that were in the registry
/// when it began. Call this once `child` is in it.
inline void inherit_earlier_failure(owned_comm& child, const std::shared_ptr<owned_comm>& parent) {
  const auto inherit_from = [&](const owned_comm& other) {
    if (other.failed()) child.inherit(other.failure_state().cause, other.failure_state().cancelled);
  };
  if (parent->family.relatives == child.family.relatives) inherit_from(*parent);
  for (std::size_t place = 0; const auto other = registry().next(place);) {
    if (other->family.abort_flags == child.family.abort_flags) inherit_from(*other);
  }
}

/// `number` is that of the call which makes the child.
NCCLPP_COLD inline std::string child_name(const owned_comm& parent, const child_call& call,
                                          const options* given, std::uint64_t number) {
  if (!call.axis.empty()) return std::string{call.axis};
  if (given != nullptr && given->comm_name) return *given->comm_name;
  if (call.kind != call_kind::split) return text(parent.name, '/', name_of(call.kind));
  return text(parent.name, "/split", number, ':', call.key);
}

inline shared_state make_child(comm_state& state, const child_call& call, const options* given) {
  owned_comm& parent = as_owned(state);
  const error_context context = parent.context(name_of(call.kind), call.where);
  comm_builder builder{context};
  parent.throw_if_unusable(context);
  const options settings = given != nullptr ? *given : parent.current_settings();
  check_options(settings, context);

  const auto child = std::make_shared<owned_comm>(parent.api, parent.ops, *parent.owner, settings);
  if (parent.sharing.with_child(call.kind)) child->family.relatives = parent.family.relatives;
  if (parent.sharing.surely_with_child(call.kind)) {
    child->family.abort_flags = parent.family.abort_flags;
  }
  const auto slot = std::make_shared<child_slot>(parent.shared_from_this(), child);
  slot->config = make_config(child->settings, parent.version, context);
  slot->config.blocking = !parent.nonblocking;
  const auto run = [slot, call] {
    slot->tag = child_tag(*slot->parent, call.kind, call.key);
    slot->number = slot->parent->calls.current().number;
    return call.run(*slot->parent, &slot->handle, &slot->config);
  };
  async_setup_call{parent, {call.kind, call.nccl_function, call.where, run}}.complete();

  child->attach(slot->handle, settings.connect_timeout, context);
  child->note_config(slot->config);
  child->nonblocking = parent.nonblocking.load();
  child->name = child_name(parent, call, given, slot->number);
  comm_family& family = child->family;
  family.id = 1 | mix(parent.family.id, slot->tag);
  family.ancestors = parent.family.ancestors;
  family.ancestors.push_back(parent.family.id);
  family.mesh_axis = !call.axis.empty();
  family.handler =
      family.mesh_axis ? parent.family.handler : parent.family.handler->child(slot->tag);
  child->set_member(parent.member);
  std::shared_ptr<peer_channel> channel;
  if (parent.channel && call.wanted) {
    channel = parent.channel->child(slot->tag, child->rank, child->size, settings.check_calls,
                                    {child->name, /*new_world=*/false, family.mesh_axis});
  }
  shared_state made = builder.add(child, std::move(channel));
  slot->handle = nullptr;
  inherit_earlier_failure(*child, slot->parent);
  builder.finish({}, &parent);
  // From here on, the loss of any rank of the child is noticed, and peers() need not wait.
  if (child->channel) (void)child->channel->members(milliseconds{1000});
  if (call.wanted) return made;
  begin_teardown(child, call.where);
  leave_to_background(child);
  return nullptr;
}

}  // namespace detail
NCCLPP_END_NAMESPACE
