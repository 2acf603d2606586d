#pragma once

#include <ncclpp/comm/communicator.hpp>
#include <ncclpp/watch/team_channel.hpp>

#include <algorithm>
#include <deque>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

inline void check_team_devices(const cuda_table& cuda, const device_list& devices,
                               const error_context& context) {
  if (devices.empty()) refuse(context, "a team needs at least one GPU");
  const bool may_share = nccl_switch("NCCL_MULTI_RANK_GPU_ENABLE").value_or(false);
  for (auto one = devices.begin(); one != devices.end(); ++one) {
    check_device(cuda, one->index(), context);
    if (may_share || std::find(devices.begin(), one, *one) == one) continue;
    refuse(context, "duplicate GPU: GPU ", one->index(),
           " is in the list twice. Give each rank its "
           "own, or from NCCL 2.30.3 on set NCCL_MULTI_RANK_GPU_ENABLE=1");
  }
}

/// Starts every member's wait before it blocks in any, so that all are under their deadline.
inline void wait_together(const monitor_list& members, std::optional<milliseconds> limit,
                          call_site where) {
  if (limit) check_timeout(*limit, {"wait", where});
  std::deque<wait_in_progress> waits;
  try {
    for (const auto& m : members) {
      waits.emplace_back(*m, nullptr, limit, m->link.context("wait", where));
    }
  } catch (const error&) {
    throw_first_cause(members);
    throw;
  }
  for (wait_in_progress& wait : waits) wait.await();
  throw_first_cause(members);
}

}  // namespace detail

/// Owns one communicator whose ranks are all in this process, one for each GPU. Move-only.
///
/// Drive it from one thread, with the members' calls in a `group`, or from a thread for each rank,
/// as run() does. The members compare their calls and fail together. The destructor does what
/// close() does, without throwing; during unwinding it aborts instead.
template <class Api = linked_api>
class basic_team {
 public:
  /// The type of a member.
  using value_type = basic_communicator<Api>;

  /// Every GPU that this process sees.
  basic_team() : basic_team(options{}, call_site{}) {}

  /// Every GPU that this process sees.
  explicit basic_team(const options& settings, call_site where = call_site::current())
      : basic_team(device_list::all<Api>(where), settings, where) {}

  /// Rank r is on `devices[r]`. Blocks while NCCL connects. Throws cuda_error with advice if there
  /// is no driver or GPU, usage_error for a GPU that does not exist or is there twice, nccl_error,
  /// timeout_error and unsupported_error.
  explicit basic_team(const device_list& devices, const options& settings = {},
                      call_site where = call_site::current()) {
    const error_context context{"team", where};
    detail::opening open{context};
    detail::check_options(settings, context);
    detail::check_team_devices(detail::cuda_of<Api>, devices, context);
    std::vector<std::string> bus_ids;
    for (const device on : devices) bus_ids.push_back(on.bus_id<Api>(where));
    const unique_id id = unique_id::generate<Api>(where);
    const auto channels = detail::make_team_channels(bus_ids, settings);
    const auto alarm = std::make_shared<detail::failure_alarm>();

    std::vector<std::shared_ptr<detail::comm_state>> states;
    for (std::size_t i = 0; i < devices.size(); ++i) {
      detail::kinship kin;
      kin.alarm = alarm;
      const detail::comm_spec spec{id,
                                   static_cast<int>(i),
                                   static_cast<int>(devices.size()),
                                   devices[i],
                                   settings,
                                   channels[i],
                                   {},
                                   context};
      states.push_back(open.add(detail::api_of<Api>, spec, kin));
    }
    members_.reserve(states.size());
    open.finish();
    for (auto& state : states) {
      members_.push_back(detail::access::construct<value_type>(std::move(state)));
    }
  }

  /// A team of every GPU, or the error instead of an exception.
  static result<basic_team> try_create(const options& settings = {},
                                       call_site where = call_site::current()) {
    return result<basic_team>::of([&] { return basic_team{settings, where}; });
  }

  /// A team of those GPUs, or the error instead of an exception.
  static result<basic_team> try_create(const device_list& devices, const options& settings = {},
                                       call_site where = call_site::current()) {
    return result<basic_team>::of([&] { return basic_team{devices, settings, where}; });
  }

  /// \cond
  basic_team(basic_team&& other) noexcept : members_(std::exchange(other.members_, {})) {}
  basic_team& operator=(basic_team&& other) noexcept {
    basic_team taken{std::move(other)};
    members_.swap(taken.members_);
    return *this;
  }
  ~basic_team() {
    if (detail::in_forked_child()) return;
    detail::dispose_together(monitors(), std::uncaught_exceptions() > exceptions_);
  }
  /// \endcond

  /// @{
  /// The members, by rank.
  /// Indexing throws rank_error if there is no such rank.
  [[nodiscard]] int size() const noexcept { return static_cast<int>(members_.size()); }
  template <class Integer>
  [[nodiscard]] value_type& operator[](Integer rank) {
    return members_[checked_rank(static_cast<long long>(rank))];
  }
  template <class Integer>
  [[nodiscard]] const value_type& operator[](Integer rank) const {
    return members_[checked_rank(static_cast<long long>(rank))];
  }
  [[nodiscard]] auto begin() noexcept { return members_.begin(); }
  [[nodiscard]] auto end() noexcept { return members_.end(); }
  [[nodiscard]] auto begin() const noexcept { return members_.begin(); }
  [[nodiscard]] auto end() const noexcept { return members_.end(); }
  /// @}

  /// @{
  /// As for one communicator, on every member.
  /// Where several have failed, the error is that of the one who failed first.
  void wait(call_site where = call_site::current()) const {
    detail::wait_together(monitors("wait", where), std::nullopt, where);
  }
  void wait(std::chrono::milliseconds timeout, call_site where = call_site::current()) const {
    detail::wait_together(monitors("wait", where), timeout, where);
  }
  void check(call_site where = call_site::current()) const {
    detail::throw_first_cause(monitors("check", where));
    for (const value_type& member : members_) member.check(where);
  }
  [[nodiscard]] bool failed() const noexcept {
    return std::any_of(begin(), end(), [](const value_type& member) { return member.failed(); });
  }
  void set_timeout(std::chrono::milliseconds timeout,
                   call_site where = call_site::current()) const {
    (void)monitors("set_timeout", where);
    for (const value_type& member : members_) member.set_timeout(timeout, where);
  }
  void abort(call_site where = call_site::current()) const {
    if (detail::in_forked_child()) return;
    detail::abort_together(monitors(), detail::text("was aborted at ", where), false, where);
  }
  void close(call_site where = call_site::current()) { detail::close_together(monitors(), where); }
  /// @}

  /// Calls `body(member)` for every member at once, each on a thread with its GPU current, and
  /// returns when all have. This is the place for calls that block until every rank has made them.
  /// If one throws, the team is aborted so that the others return, and that exception is rethrown.
  template <class Body>
  void run(const Body& body, call_site where = call_site::current()) {
    const detail::monitor_list all = monitors("run", where);
    detail::refuse_inside_group({"run", where});
    std::mutex mutex;
    std::exception_ptr first;
    const auto note_exception = [&](std::size_t rank) {
      const std::lock_guard lock{mutex};
      if (first) return;
      first = std::current_exception();
      detail::abort_together({all[rank]}, "was unwound by an exception", true, where);
    };
    std::vector<std::thread> threads;
    try {
      for (std::size_t rank = 0; rank < members_.size(); ++rank) {
        threads.emplace_back([&, rank] {
          try {
            const basic_device_guard<Api> guard{members_[rank].device(), where};
            body(members_[rank]);
          } catch (...) {
            note_exception(rank);
          }
        });
      }
    } catch (...) {
      note_exception(threads.size());
    }
    for (std::thread& thread : threads) thread.join();
    if (first) std::rethrow_exception(first);
  }

  /// Makes a team of the members of each colour, in the order of the colours. `color_of(rank)` may
  /// give no_color. Throws as basic_communicator::split does.
  template <class ColorOf>
  [[nodiscard]] std::vector<basic_team> split(const ColorOf& color_of,
                                              call_site where = call_site::current()) {
    std::vector<int> colors;
    for (int rank = 0; rank < size(); ++rank) {
      colors.push_back(color_of(rank));
      detail::check_color(colors.back(), {"split", where, rank});
    }
    basic_team children{std::vector<value_type>(members_.size())};
    run(
        [&](value_type& member) {
          const auto rank = static_cast<std::size_t>(member.rank());
          children.members_[rank] = member.split(colors[rank], 0, where);
        },
        where);

    std::map<int, std::vector<value_type>> by_color;
    for (std::size_t rank = 0; rank < colors.size(); ++rank) {
      if (colors[rank] == no_color) continue;
      by_color[colors[rank]].push_back(std::move(children.members_[rank]));
    }
    std::vector<basic_team> teams;
    teams.reserve(by_color.size());
    for (auto& colored : by_color) teams.push_back(basic_team{std::move(colored.second)});
    return teams;
  }

 private:
  template <class Members,
            std::enable_if_t<std::is_same_v<Members, std::vector<value_type>>, int> = 0>
  explicit basic_team(Members&& members) noexcept : members_(std::forward<Members>(members)) {}

  [[nodiscard]] std::size_t checked_rank(long long rank) const {
    if (rank >= 0 && rank < size()) return static_cast<std::size_t>(rank);
    detail::refuse<rank_error>({"team"}, "there is no rank ", rank, " among ", size());
  }

  /// Of the members that have not been moved out.
  [[nodiscard]] detail::monitor_list monitors() const {
    detail::monitor_list all;
    all.reserve(members_.size());
    for (const value_type& member : members_) {
      if (const auto& state = detail::access::state(member)) all.push_back(state->watch);
    }
    return all;
  }

  /// Of all members, which must be there and open.
  [[nodiscard]] detail::monitor_list monitors(const char* operation, call_site where) const {
    const auto is_open = [](const value_type& member) { return static_cast<bool>(member); };
    if (members_.empty() || !std::all_of(begin(), end(), is_open)) {
      detail::refuse({operation, where}, "the team, or a member, was moved from or closed");
    }
    return monitors();
  }

  std::vector<value_type> members_;
  int exceptions_ = std::uncaught_exceptions();
};

/// basic_team for the linked libraries.
using team = basic_team<>;

NCCLPP_END_NAMESPACE
