#pragma once

/// \file
/// A mesh of communicators, which fails and recovers as one. This header brings in the runtime.

#include <ncclpp/job.hpp>
#include <ncclpp/team.hpp>

#include <climits>

NCCLPP_BEGIN_NAMESPACE

/// The size of the one axis that takes as many ranks as the others leave. It is the axis that
/// shrinks in a recovery, and that grows.
inline constexpr int rest = INT_MIN;

/// One axis of a mesh, as in `{"tp", 4}`.
struct axis {
  /// The name has 1 to 64 bytes and no control character. The size is positive, or `rest`.
  template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
  axis(std::string axis_name, Integer axis_size)
      : name(std::move(axis_name)), size(static_cast<std::int64_t>(axis_size)) {}

  std::string name;   ///< Also the name of its communicators.
  std::int64_t size;  ///< How many ranks lie along it.
};

namespace detail {

/// A mesh's shape, and this process's place in it.
struct mesh_layout {
  static constexpr int newcomer = -2;  ///< The position of a process that has just made its mesh.
  static constexpr int spare = -1;

  std::vector<axis> axes = {};  ///< As the program gave them.
  int position = newcomer;      ///< Counts through the places, with the last axis fastest.
  int places = 0;               ///< How many ranks have one.
};

/// A collective that places the ranks, and returns this one's axes. A spare has none.
team_states split_mesh(const shared_state& world, mesh_layout& layout,
                       const error_context& context);
[[noreturn]] void refuse_axis(const mesh_layout& layout, std::string_view name);
/// Refuses a mesh unless its world and axes are all there, and open.
void require_whole_mesh(const team_states& mesh, const error_context& context);
/// `kind` is call_kind::suspend or resume.
void change_mesh_suspension(const team_states& mesh, const mesh_layout& layout, call_kind kind,
                            call_site where);
/// Lets spares wait for the other ranks without a deadline. Returns false if those have closed.
bool meet_spares(const shared_state& world, const mesh_layout& layout, call_site where);
/// Returns the grown world and then its axes, and updates `layout`. Empty if nobody was admitted.
team_states grow_mesh(const shared_state& world, mesh_layout& layout, call_site where);

}  // namespace detail

template <class Api>
class basic_mesh;

/// Ends `failed`, recovers its world as the other `recover` does, and returns a mesh of the
/// survivors. All processes call it, spares too.
///
/// A *slice* is the ranks that share a coordinate on the `rest` axis, or the whole mesh if it has
/// no such axis. The new mesh has as many slices as the survivors can fill. Those with the fewest
/// holes are kept, and their ranks keep their other coordinates. The remaining processes fill the
/// holes, and any that are left over are spares.
template <class Api>
[[nodiscard]] basic_mesh<Api> recover(basic_mesh<Api>&& failed,
                                      call_site where = call_site::current());

/// Admits the processes that are waiting in `join`, as the other `grow` does, and returns a mesh
/// with them. They and the spares fill whole slices, and any that are left over are spares. If
/// nobody is admitted it returns `running` itself, and if it throws it leaves that as it is.
///
/// All processes call it, and it first waits for the mesh's work. A spare waits here for the other
/// ranks without a deadline; if those close the mesh instead, it gets back a closed mesh.
template <class Api>
[[nodiscard]] basic_mesh<Api> grow(basic_mesh<Api>&& running,
                                   call_site where = call_site::current());

/// Arranges the ranks of a job along named axes, and owns a communicator for each. Move-only.
///
///     nc::mesh mesh{nc::connect(job), {{"dp", nc::rest}, {"tp", 4}}};
///     mesh["tp"].all_reduce(x, nc::sum);
///
/// A failure in one of its communicators fails them all, on every rank, and runs
/// options::on_failure once. The destructor does what close() does, without throwing; during
/// unwinding it aborts instead.
template <class Api = linked_api>
class basic_mesh {
 public:
  /// An empty mesh, to assign to.
  basic_mesh() noexcept = default;

  /// A collective that takes over `world`, and lays its ranks out in order, with the last axis
  /// varying fastest. A process that has just joined a running mesh makes its own in the same way.
  ///
  /// Throws size_error if the sizes do not fit the job, and usage_error for a bad or repeated name
  /// or a `world` without a side channel; `world` is then left as it is. Throws call_mismatch_error
  /// if the ranks pass different axes, rendezvous_error if a running mesh has gone on without this
  /// process, and otherwise what `split` throws.
  basic_mesh(basic_communicator<Api>&& world, std::vector<axis> axes,
             call_site where = call_site::current())
      : layout_{std::move(axes)} {
    const detail::shared_state& state = detail::access::state(world);
    take_axes(detail::split_mesh(state, layout_, {"mesh", where}));
    if (state->await_admission) std::exchange(state->await_admission, {})({"mesh", where});
    world_ = std::move(world);
  }

  /// \cond
  basic_mesh(basic_mesh&& other) noexcept
      : layout_(std::exchange(other.layout_, {})),
        world_(std::move(other.world_)),
        axes_(std::move(other.axes_)) {}
  basic_mesh& operator=(basic_mesh&& other) noexcept {
    basic_mesh taken{std::move(other)};
    std::swap(layout_, taken.layout_);
    std::swap(world_, taken.world_);
    axes_.swap(taken.axes_);
    return *this;
  }
  ~basic_mesh() {
    const auto member = [this](std::size_t i) -> const detail::shared_state& {
      return detail::access::state(i == 0 ? world_ : axes_[i - 1]);
    };
    detail::destroy_team(1 + axes_.size(), member, std::uncaught_exceptions() > exceptions_);
  }
  /// \endcond

  /// The communicator of the ranks that differ from this one only along that axis. Its rank() is
  /// this process's coordinate. Throws usage_error if there is no such axis, or this is a spare.
  [[nodiscard]] basic_communicator<Api>& operator[](std::string_view name) {
    return axes_[index_of(name)];
  }
  /// \copydoc operator[]
  [[nodiscard]] const basic_communicator<Api>& operator[](std::string_view name) const {
    return axes_[index_of(name)];
  }

  /// The communicator of all processes, spares included.
  [[nodiscard]] basic_communicator<Api>& world() noexcept { return world_; }
  /// \copydoc world
  [[nodiscard]] const basic_communicator<Api>& world() const noexcept { return world_; }

  /// Whether this process has no place, because a recovery or `grow` left too few to fill another
  /// slice. It can close the mesh, or wait in `grow` until it is needed.
  [[nodiscard]] bool is_spare() const noexcept {
    return layout_.position == detail::mesh_layout::spare;
  }

  /// How many processes have a place. With none, all are spares.
  [[nodiscard]] int size() const noexcept { return layout_.places; }

  /// Whether it holds communicators that have not been closed.
  explicit operator bool() const noexcept { return static_cast<bool>(world_); }

  /// Blocks until all that its communicators have enqueued is done. Throws the mesh's failure.
  void wait(call_site where = call_site::current()) const {
    detail::wait_team(whole({"wait", where}), std::nullopt, where);
  }

  /// The same, with `timeout` in place of the communicators' own.
  void wait(std::chrono::milliseconds timeout, call_site where = call_site::current()) const {
    detail::wait_team(whole({"wait", where}), timeout, where);
  }

  /// communicator::verify, for the world and every axis.
  void verify(call_site where = call_site::current()) const {
    detail::verify_team(whole({"verify", where}), where);
  }

  /// Throws its failure, if it has failed. Does not wait for the GPU.
  void check(call_site where = call_site::current()) const {
    detail::check_team(whole({"check", where}), where);
  }

  /// Whether any of its communicators has failed. Never throws.
  [[nodiscard]] bool failed() const noexcept {
    bool any = world_.failed();
    for (const basic_communicator<Api>& each : axes_) any = any || each.failed();
    return any;
  }

  /// Fails it with aborted_error, and tells the other ranks. Returns without waiting for that.
  void abort(call_site where = call_site::current()) const { abort(std::string_view{}, where); }

  /// The same, with a reason that every rank's error quotes.
  template <class = void>
  void abort(std::string_view reason, call_site where = call_site::current()) const {
    detail::abort_team(states(), reason, where);
  }

  /// communicator::suspend, for each of its communicators that is not suspended yet. All processes
  /// that have a place call it. If the mesh has spares, they need not, and the world is left alone.
  void suspend(call_site where = call_site::current()) const {
    detail::change_mesh_suspension(whole({"suspend", where}), layout_, call_kind::suspend, where);
  }

  /// communicator::resume, in the same way.
  void resume(call_site where = call_site::current()) const {
    detail::change_mesh_suspension(whole({"resume", where}), layout_, call_kind::resume, where);
  }

  /// Whether any of its communicators is suspended. Never throws.
  [[nodiscard]] bool suspended() const noexcept {
    bool any = world_.suspended();
    for (const basic_communicator<Api>& each : axes_) any = any || each.suspended();
    return any;
  }

  /// The sum of communicator::memory_use over this process's communicators.
  [[nodiscard]] memory_usage memory_use(call_site where = call_site::current()) const {
    memory_usage sum = world_.memory_use(where);
    for (const basic_communicator<Api>& each : axes_) {
      const memory_usage part = each.memory_use(where);
      sum = {sum.total + part.total, sum.persistent + part.persistent,
             sum.suspendable + part.suspendable, sum.released + part.released};
    }
    return sum;
  }

  /// Closes all its communicators, as basic_communicator::close does, and throws its failure.
  void close(call_site where = call_site::current()) {
    const detail::shared_state& world = detail::access::state(world_);
    const detail::at_scope_exit withdraw{[&] {
      if (world) world->withdraw_invitations();
    }};
    detail::close_team(states(), where);
  }

 private:
  template <class Other>
  friend basic_mesh<Other> recover(basic_mesh<Other>&& failed, call_site where);
  template <class Other>
  friend basic_mesh<Other> grow(basic_mesh<Other>&& running, call_site where);

  // How often in a row the axes may fail to connect after a recovery that lost no rank.
  static constexpr int attempts = 3;

  [[nodiscard]] detail::team_states states() const {
    detail::team_states all{detail::access::state(world_)};
    for (const basic_communicator<Api>& each : axes_) all.push_back(detail::access::state(each));
    return all;
  }

  [[nodiscard]] detail::team_states whole(const error_context& context) const {
    detail::team_states all = states();
    detail::require_whole_mesh(all, context);
    return all;
  }

  [[nodiscard]] std::size_t index_of(std::string_view name) const {
    for (std::size_t i = 0; i < axes_.size(); ++i) {
      if (layout_.axes[i].name == name) return i;
    }
    detail::refuse_axis(layout_, name);
  }

  void take_axes(detail::team_states made) {
    axes_.reserve(made.size());
    for (detail::shared_state& each : made) {
      axes_.push_back(detail::access::construct<basic_communicator<Api>>(std::move(each)));
    }
  }

  // The mesh of a world that has just been recovered. It recovers from losses meanwhile.
  static basic_mesh rebuild(detail::shared_state world, detail::mesh_layout layout,
                            const error_context& context) {
    basic_mesh made;
    made.world_ = detail::access::construct<basic_communicator<Api>>(std::move(world));
    made.layout_ = std::move(layout);
    for (int in_vain = 0;;) {
      detail::shared_state& state = detail::access::state(made.world_);
      try {
        made.take_axes(detail::split_mesh(state, made.layout_, context));
        return made;
      } catch (const comm_error&) {
        if (in_vain == attempts) throw;
      }
      const std::vector<int> before = state->previous_ranks;
      made.world_ = recover(std::move(made.world_), context.where);
      for (int& rank : state->previous_ranks) rank = before[static_cast<std::size_t>(rank)];
      in_vain = state->previous_ranks.size() < before.size() ? 0 : in_vain + 1;
    }
  }

  detail::mesh_layout layout_;
  basic_communicator<Api> world_;
  std::vector<basic_communicator<Api>> axes_;
  int exceptions_ = std::uncaught_exceptions();
};

/// basic_mesh for the linked libraries.
using mesh = basic_mesh<>;

template <class Api>
basic_mesh<Api> recover(basic_mesh<Api>&& failed, call_site where) {
  detail::mesh_layout layout = failed.layout_;
  detail::shared_state world = detail::recover_state(
      detail::api_of<Api>, detail::access::state(failed.world_), [&] { failed = {}; }, where);
  return basic_mesh<Api>::rebuild(std::move(world), std::move(layout), {"recover", where});
}

template <class Api>
basic_mesh<Api> grow(basic_mesh<Api>&& running, call_site where) {
  detail::team_states states = running.whole({"grow", where});
  detail::job_world(states.front(), "grow", where);
  running.wait(where);
  if (running.suspended())
    detail::refuse({"grow", where}, "the mesh is suspended: call resume() first");
  if (!detail::meet_spares(states.front(), running.layout_, where)) {
    running.close(where);
    return std::move(running);
  }
  basic_mesh<Api> grown;
  grown.layout_ = running.layout_;
  states = detail::grow_mesh(states.front(), grown.layout_, where);
  if (states.empty()) return std::move(running);
  grown.world_ = detail::access::construct<basic_communicator<Api>>(std::move(states.front()));
  states.erase(states.begin());
  grown.take_axes(std::move(states));
  running = {};
  return grown;
}

NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/detail/bootstrap/grow_mesh.ipp>
#include <ncclpp/detail/bootstrap/mesh.ipp>
#endif
