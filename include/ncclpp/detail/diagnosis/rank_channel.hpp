#pragma once

/// \file
/// The `peer_channel` of both teams and jobs, and the transport interface in which they differ.

#include <ncclpp/detail/diagnosis/rank_reporter.hpp>

#include <atomic>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Carries reports and replies between reporters and analyzers, for a *root* communicator and all
/// that are split or recovered from it. It stops when their last channel is gone. Thread-safe.
/// local_transport serves a team, and socket_transport (in net/) a job.
class transport {
 public:
  virtual ~transport() = default;

  /// Serves one rank of the communicator `id` until it has `detached`. `root_rank` is the rank that
  /// the same GPU has in the root communicator.
  virtual void add(std::uint64_t id, int root_rank,
                   const std::shared_ptr<rank_reporter>& reporter) = 0;

  /// Says that a reporter has news.
  virtual void notify() = 0;

  /// Like `notify`, but delivery may be later. It is safe inside a call to a `channel_member`.
  virtual void notify_later() noexcept = 0;

  /// The host and process id of a rank of the root communicator.
  [[nodiscard]] virtual peer process_of(int root_rank) const = 0;

  /// Whether all the ranks live in this process.
  [[nodiscard]] virtual bool is_team() const noexcept = 0;
};

/// The id of a child communicator, which all its ranks compute alike. The root has the id 0.
constexpr std::uint64_t child_id(std::uint64_t parent, std::uint64_t tag) noexcept {
  return mix(parent, tag);
}

/// The identity of `rank` in the child `id`, from that of the same process in the parent.
NCCLPP_COLD inline rank_identity identity_of_child(rank_identity identity, std::uint64_t parent,
                                                   std::uint64_t id, int rank,
                                                   const child_role& role) {
  if (!role.name.empty()) identity.name = role.name;
  identity.mesh = role.mesh_axis ? parent : id;
  identity.is_world = role.new_world;
  if (role.new_world) identity.world = id;
  if (role.new_world) identity.world_rank = rank;
  return identity;
}

/// Turns each operation of a `peer_channel` into a change of the rank's reported state, and then
/// waits a bounded time for the analyzer's reply.
class rank_channel final : public peer_channel {
 public:
  /// The channel of a root communicator. Its only rank needs no transport, and then logs nothing.
  rank_channel(const std::shared_ptr<transport>& carrier, std::uint64_t id, int rank, int size,
               std::optional<call_check> check, std::string name = "world")
      : rank_channel{size > 1 ? carrier : nullptr,   id, rank, size, check, rank,
                     {std::move(name), id, id, rank}} {}
  rank_channel(const rank_channel&) = delete;
  rank_channel& operator=(const rank_channel&) = delete;

  NCCLPP_COLD ~rank_channel() override {
    if (!transport_) return;
    reporter_->update([&](reported_state& state) {
      if (!state.left && !state.failure) state.failure = abandoned_;
      state.left = state.detached = true;
      state.recovery.reset();
    });
    transport_->notify_later();
  }

  NCCLPP_COLD void attach(std::weak_ptr<channel_member> member) override {
    if (transport_) reporter_->attach(std::move(member));
  }

  void note(const noted_call* first, std::size_t count, std::size_t stride) override {
    if (transport_) reporter_->calls().note(first, count, stride);
  }

  void note_tensors(const tensor_list& tensors) override {
    if (transport_) reporter_->calls().note_tensors(tensors);
  }

  NCCLPP_COLD void confirm(bool launch) override {
    if (!transport_) return;
    const std::uint64_t position =
        launch && is_team() ? 0 : reporter_->calls().position_to_confirm();
    update_and_send([&](reported_state& state) {
      ++state.confirm;
      state.confirm_up_to = position;
    });
    await_confirmation();
  }

  NCCLPP_COLD bool verify() override {
    if (!transport_) return true;
    update_and_send([](reported_state& state) { state.verify = ++state.confirm; });
    await_confirmation();
    return !reporter_->decisions().not_compared;
  }

  NCCLPP_COLD void note_native() override {
    if (!transport_) return;
    // By asking for checks, the program has promised to make no calls through the handle.
    const std::optional<call_check> check = reporter_->check();
    if ((check && *check != call_check::off) || reporter_->state().log_incomplete) return;
    reporter_->update([](reported_state& state) { state.log_incomplete = true; });
    transport_->notify_later();
  }

  NCCLPP_COLD void note_unseen_launches() noexcept override {
    if (!transport_ || reporter_->check().value_or(call_check::off) != call_check::off) return;
    reporter_->update([](reported_state& state) { state.unseen_launches = true; });
    transport_->notify_later();
  }

  NCCLPP_COLD fault explain(const fault& seen) override {
    if (is_finished()) return seen;
    const clock::time_point asked = clock::now();
    update_and_send([&](reported_state& state) { state.observed = share_fault(seen); });
    const auto decided = [](auto& known, auto&) { return known.verdict || known.unexplained; };
    // The survey of a large or busy job takes longer. One may be under way already, and count too.
    if (!reporter_->wait_for(milliseconds{290}, decided) &&
        reporter_->last_survey() > asked - milliseconds{600}) {
      reporter_->wait_for(milliseconds{600}, decided);
    }
    const analyzer_decisions known = reporter_->decisions();
    fault result = known.verdict ? *known.verdict : seen;
    result.context = seen.context;
    return result;
  }

  NCCLPP_COLD std::string waiting_for() override { return query().waiting_for; }

  NCCLPP_COLD void announce(const fault& cause) override {
    if (is_finished() || reporter_->decisions().verdict) return;
    update_and_send([&](reported_state& state) {
      if (!state.failure) state.failure = share_fault(cause);
    });
    // The analyzer may run in this process, so only its verdict shows that the others were told.
    reporter_->wait_for(milliseconds{150}, [](auto& known, auto&) { return bool{known.verdict}; });
  }

  NCCLPP_COLD void await_abort_permission(milliseconds limit = peer_ack_limit) override {
    if (is_finished()) return;
    update_and_send([](reported_state& state) { state.ready_to_abort = true; });
    reporter_->wait_for(limit, [](auto& known, auto&) { return known.may_abort; });
  }

  NCCLPP_COLD void leave() override {
    if (!transport_) return;
    update_and_send([](reported_state& state) {
      state.left = true;
      ++state.query;
    });
    last_query_ = clock::now();
    reporter_->wait_for(milliseconds{950},
                        [](auto& known, auto&) { return known.leave_acknowledged; });
  }

  NCCLPP_COLD bool peers_busy() override {
    // `leave` got the first answer, so a job whose ranks end together sends no further query.
    if (!transport_ || !reporter_->decisions().result.peers_busy) return false;
    if (elapsed_since(last_query_) < milliseconds{1000}) return true;
    last_query_ = clock::now();
    return query().peers_busy;
  }

  NCCLPP_COLD std::shared_ptr<peer_channel> child(std::uint64_t tag, int rank, int size,
                                                  std::optional<call_check> check,
                                                  const child_role& role) override {
    const std::uint64_t id = child_id(id_, tag);
    const rank_identity parent = reporter_ ? reporter_->identity() : rank_identity{};
    auto* const made = new rank_channel{transport_,
                                        id,
                                        rank,
                                        size,
                                        check,
                                        root_rank_,
                                        identity_of_child(parent, id_, id, rank, role)};
    made->root_ranks_ = root_ranks_;
    return std::shared_ptr<peer_channel>{made};
  }

  NCCLPP_COLD std::vector<int> members(milliseconds limit) override {
    if (!transport_ || reporter_->identity().is_world) {
      std::vector<int> all;
      for (int rank = 0; rank < (reporter_ ? reporter_->size() : 1); ++rank) all.push_back(rank);
      return all;
    }
    if (limit > milliseconds{} && reporter_->decisions().members.empty()) {
      transport_->notify();
      reporter_->wait_for(
          limit, [](auto& known, auto&) { return !known.members.empty() || known.verdict; });
    }
    return reporter_->decisions().members.expanded();
  }

  [[nodiscard]] NCCLPP_COLD peer process_of(int world_rank) const override {
    const int root_rank = root_rank_of(world_rank);
    peer found = transport_ && root_rank >= 0 ? transport_->process_of(root_rank) : peer{};
    found.world_rank = world_rank;
    return found;
  }

  NCCLPP_COLD bool await_next_collective() override {
    if (!transport_) return false;
    const std::shared_ptr<channel_member> member = reporter_->member();
    member->flush_calls();
    const std::uint64_t made = reporter_->calls().collectives();
    update_and_send([](reported_state& state) { state.standing_by = true; });
    bool called = false;
    poll_until([&] {
      const analyzer_decisions known = reporter_->decisions();
      called = known.furthest > made || member->failed();
      return called || known.deserted;
    });
    // A rank that is deserted goes on standing by, so that the others like it are told too.
    if (called) update_and_send([](reported_state& state) { state.standing_by = false; });
    return called;
  }

  NCCLPP_COLD void publish_calls() override {
    if (!transport_) return;
    if (const std::shared_ptr<channel_member> member = reporter_->member()) member->flush_calls();
    update_and_send([](reported_state&) {});
  }

  /// Begins a two-phase commit, which all ranks begin after the same number of collectives. The
  /// analyzer grants it once all have, unless it has a verdict by then.
  NCCLPP_COLD void prepare_commit() {
    if (!transport_) return;
    reporter_->member()->flush_calls();
    const std::uint64_t position = reporter_->calls().collectives();
    update_and_send([&](reported_state& state) { state.prepared = position; });
  }

  /// Whether that was granted, which is the same on all ranks. Nothing if no analyzer answers.
  NCCLPP_COLD std::optional<bool> await_commit() {
    if (!transport_) return std::nullopt;
    const auto decided = [](const analyzer_decisions& known, const reported_state& state) {
      return known.committed >= state.prepared || known.verdict;
    };
    if (!reporter_->wait_for(milliseconds{2000}, decided)) return std::nullopt;
    return reporter_->decisions().committed >= reporter_->state().prepared;
  }

  /// For a new world: `previous` has, for each of its ranks, the rank in the world before it.
  NCCLPP_COLD void renumber_world(std::vector<int> previous) {
    for (int& rank : previous) rank = root_rank_of(rank);
    root_ranks_.reset(new const std::vector<int>(std::move(previous)));
  }

  [[nodiscard]] bool is_team() const noexcept { return transport_ && transport_->is_team(); }

  /// Null if the rank is alone.
  [[nodiscard]] rank_reporter* reporter() const noexcept { return reporter_.get(); }

  /// Calls `change(reported_state&)`, and has the result sent. The rank must not be alone.
  template <class Change>
  void update_and_send(Change change) {
    reporter_->update(change);
    transport_->notify();
  }

  /// Keeps the channel of the communicator that this one recovers, so that a rank which comes late
  /// can still learn from it that the job has continued without it.
  void keep_alive(std::shared_ptr<rank_channel> failed) noexcept { failed_ = std::move(failed); }

  /// Lets go of the channels that it keeps, except those that such a rank may still need.
  NCCLPP_COLD void drop_unneeded() {
    for (std::shared_ptr<rank_channel>* link = &failed_; *link;) {
      const std::shared_ptr<const recovery_plan> plan = (*link)->reporter_->decisions().plan;
      if (plan && plan->excluded != 0) {
        link = &(*link)->failed_;
      } else {
        *link = std::shared_ptr<rank_channel>{(*link)->failed_};
      }
    }
  }

 private:
  NCCLPP_COLD rank_channel(std::shared_ptr<transport> carrier, std::uint64_t id, int rank, int size,
                           std::optional<call_check> check, int root_rank, rank_identity identity)
      : transport_{std::move(carrier)}, id_{id}, root_rank_{root_rank} {
    if (!transport_) return;
    reporter_.reset(new rank_reporter{rank, size, check, std::move(identity)});
    transport_->add(id, root_rank_, reporter_);
  }

  NCCLPP_COLD void await_confirmation() const {
    const auto answered = [](const analyzer_decisions& known, const reported_state& state) {
      return known.confirmed >= state.confirm || known.verdict || state.failure;
    };
    while (!reporter_->wait_for(milliseconds{50}, answered)) {
      const std::shared_ptr<channel_member> member = reporter_->member();
      if (!member || member->failed()) return;
    }
  }

  // -1 if there is no such rank.
  int root_rank_of(int world_rank) const noexcept {
    if (!root_ranks_) return world_rank;
    const auto index = static_cast<std::size_t>(world_rank);
    return index < root_ranks_->size() ? (*root_ranks_)[index] : -1;
  }

  NCCLPP_COLD bool is_finished() const { return !transport_ || reporter_->state().left; }

  NCCLPP_COLD query_result query() {
    if (!transport_) return {};
    std::uint64_t number = 0;
    update_and_send([&](reported_state& state) { number = ++state.query; });
    return reporter_->wait_for_query(milliseconds{900}, number);
  }

  std::shared_ptr<transport> transport_;  // Null if the rank is alone.
  std::uint64_t id_;
  int root_rank_;
  std::shared_ptr<const std::vector<int>> root_ranks_;  // By world rank. Null while they are equal.
  std::shared_ptr<rank_reporter> reporter_;
  std::shared_ptr<rank_channel> failed_;
  std::atomic<clock::time_point> last_query_{clock::time_point{}};
  // This is made in advance, because the destructor must not allocate.
  std::shared_ptr<const fault> abandoned_ =
      share_fault({fault_kind::aborted, "it gave up the communicator without closing it"});
};

}  // namespace detail
NCCLPP_END_NAMESPACE
