#pragma once

/// \file
/// Communicators whose ranks are all in this process. This header brings in the runtime.

#include <ncclpp/detail/runtime/comm_factory.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// By rank. Null for a member that was moved out.
using team_states = std::vector<shared_state>;

team_states open_team(const api_table& api, const device_list& devices, const options& settings,
                      call_site where);
/// Refuses a team unless all its members are there, and open.
void require_whole(const team_states& team, const error_context& context);
void wait_team(const team_states& team, std::optional<milliseconds> limit, call_site where);
void verify_team(const team_states& team, call_site where);
void check_team(const team_states& team, call_site where);
void abort_team(const team_states& team, std::string_view reason, call_site where);
/// `kind` is call_kind::suspend or resume.
void change_team_suspension(const team_states& team, call_kind kind, call_site where);
void close_team(const team_states& team, call_site where);
/// It takes the members one by one, so that a destructor has no list to allocate.
void destroy_team(std::size_t size, function_ref<const shared_state&(std::size_t)> member,
                  bool unwinding) noexcept;
void run_team(const team_states& team, function_ref<void(std::size_t)> body, call_site where);
/// The children, in the order of their colours.
std::vector<team_states> split_team(const team_states& team, const std::vector<int>& colors,
                                    call_site where);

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
                      call_site where = call_site::current())
      : basic_team(detail::open_team(detail::api_of<Api>, devices, settings, where)) {}

  /// A team of every GPU, or the error instead of an exception.
  static result<basic_team> try_create(const options& settings = {},
                                       call_site where = call_site::current()) {
    return detail::access::attempt<result<basic_team>>([&] { return basic_team{settings, where}; });
  }

  /// A team of those GPUs, or the error instead of an exception.
  static result<basic_team> try_create(const device_list& devices, const options& settings = {},
                                       call_site where = call_site::current()) {
    return detail::access::attempt<result<basic_team>>([&] {
      return basic_team{devices, settings, where};
    });
  }

  /// \cond
  basic_team(basic_team&& other) noexcept : members_(std::exchange(other.members_, {})) {}
  basic_team& operator=(basic_team&& other) noexcept {
    basic_team taken{std::move(other)};
    members_.swap(taken.members_);
    return *this;
  }
  ~basic_team() {
    const auto member = [this](std::size_t i) -> const detail::shared_state& {
      return detail::access::state(members_[i]);
    };
    detail::destroy_team(members_.size(), member, std::uncaught_exceptions() > exceptions_);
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
  /// Where several have failed, the error is that of the one that knows the cause.
  void wait(call_site where = call_site::current()) const {
    detail::wait_team(states(), std::nullopt, where);
  }
  void wait(std::chrono::milliseconds timeout, call_site where = call_site::current()) const {
    detail::wait_team(states(), timeout, where);
  }
  void verify(call_site where = call_site::current()) const {
    detail::verify_team(states(), where);
  }
  void check(call_site where = call_site::current()) const {
    detail::check_team(states(), where);
    for (const value_type& member : members_) member.check(where);
  }
  [[nodiscard]] bool failed() const noexcept {
    for (const value_type& member : members_) {
      if (member.failed()) return true;
    }
    return false;
  }
  void set_timeout(std::chrono::milliseconds timeout,
                   call_site where = call_site::current()) const {
    detail::require_whole(states(), {"set_timeout", where});
    for (const value_type& member : members_) member.set_timeout(timeout, where);
  }
  void abort(call_site where = call_site::current()) const { abort(std::string_view{}, where); }
  template <class = void>
  void abort(std::string_view reason, call_site where = call_site::current()) const {
    detail::abort_team(states(), reason, where);
  }
  void suspend(call_site where = call_site::current()) const {
    detail::change_team_suspension(states(), call_kind::suspend, where);
  }
  void resume(call_site where = call_site::current()) const {
    detail::change_team_suspension(states(), call_kind::resume, where);
  }
  [[nodiscard]] bool suspended() const noexcept {
    return !members_.empty() && members_.front().suspended();
  }
  void close(call_site where = call_site::current()) { detail::close_team(states(), where); }
  /// @}

  /// Calls `body(member)` for every member at once, each on a thread with its GPU current, and
  /// returns when all have. This is the place for calls that block until every rank has made them.
  /// If one throws, the team is aborted so that the others return, and that exception is rethrown.
  template <class Body>
  void run(const Body& body, call_site where = call_site::current()) {
    detail::run_team(
        states(), [&](std::size_t rank) { body(members_[rank]); }, where);
  }

  /// Makes a team of the members of each colour, in the order of the colours. `color_of(rank)` may
  /// give no_color. Throws as basic_communicator::split does.
  template <class ColorOf>
  [[nodiscard]] std::vector<basic_team> split(const ColorOf& color_of,
                                              call_site where = call_site::current()) {
    std::vector<int> colors;
    for (int rank = 0; rank < size(); ++rank) colors.push_back(color_of(rank));
    std::vector<detail::team_states> children = detail::split_team(states(), colors, where);
    std::vector<basic_team> teams;
    teams.reserve(children.size());
    for (detail::team_states& child : children) teams.push_back(basic_team{std::move(child)});
    return teams;
  }

 private:
  template <class States, std::enable_if_t<std::is_same_v<States, detail::team_states>, int> = 0>
  explicit basic_team(States&& states) {
    members_.reserve(states.size());
    for (detail::shared_state& state : states) {
      members_.push_back(detail::access::construct<value_type>(std::move(state)));
    }
  }

  [[nodiscard]] std::size_t checked_rank(long long rank) const {
    if (rank >= 0 && rank < size()) return static_cast<std::size_t>(rank);
    detail::refuse<rank_error>({"team"}, "there is no rank ", rank, " among ", size());
  }

  [[nodiscard]] detail::team_states states() const {
    detail::team_states all;
    all.reserve(members_.size());
    for (const value_type& member : members_) all.push_back(detail::access::state(member));
    return all;
  }

  std::vector<value_type> members_;
  int exceptions_ = std::uncaught_exceptions();
};

/// basic_team for the linked libraries.
using team = basic_team<>;

NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/detail/bootstrap/team.ipp>
#endif
