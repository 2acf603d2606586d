#pragma once

#include <ncclpp/comm/color.hpp>
#include <ncclpp/comm/communicator_ref.hpp>
#include <ncclpp/comm/unique_id.hpp>
#include <ncclpp/core/result.hpp>
#include <ncclpp/watch/options.hpp>

#include <exception>
#include <memory>
#include <utility>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

shared_state open_rank(const api_table& api, const unique_id& id, int rank, int size, device on,
                       const options& settings, call_site where);
shared_state adopt_state(const api_table& api, ncclComm_t handle, const options& settings,
                         call_site where);
void dispose(const shared_state& state, bool unwinding) noexcept;
void close_state(const comm_state& comm, call_site where);
void let_go_of_handle(const comm_state& comm, call_site where);
/// With the parent's options if `settings` is null.
shared_state split_off(const shared_state& parent, int color, int key, const options* settings,
                       call_site where);
shared_state shrink_off(const shared_state& parent, std::vector<int> excluded, call_site where);
const std::vector<int>& previous_ranks_of(const shared_state& state, call_site where);

}  // namespace detail

/// Owns one rank of a communicator, with a stream, a deadline on every call and a flight recorder.
/// Move-only. Its calls are those of the classes in `members`.
///
/// The destructor does what close() does, without throwing. During unwinding it aborts instead.
template <class Api = linked_api>
class basic_communicator : public members::registering {
 public:
  /// An empty communicator, to assign to.
  basic_communicator() noexcept = default;

  /// Joins the communicator of `id`, and blocks until all `size` ranks have. The others may use raw
  /// NCCL. Throws timeout_error, a usage_error, nccl_error, cuda_error and unsupported_error.
  basic_communicator(const unique_id& id, int rank, int size, ncclpp::device on,
                     const options& settings = {}, call_site where = call_site::current())
      : registering(detail::open_rank(detail::api_of<Api>, id, rank, size, on, settings, where)) {}

  /// The same, but returns the error instead of throwing it.
  static result<basic_communicator> try_create(const unique_id& id, int rank, int size,
                                               ncclpp::device on, const options& settings = {},
                                               call_site where = call_site::current()) {
    return detail::access::attempt<result<basic_communicator>>(
        [&] { return basic_communicator{id, rank, size, on, settings, where}; });
  }

  /// Takes over a handle, and puts its calls under a deadline. NCCL's fields in `settings` are
  /// ignored, but do set `blocking` to false if it is non-blocking. One that a communicator
  /// owns already is a usage_error. After a usage_error or nccl_error the handle is untouched;
  /// after any other it has been aborted.
  [[nodiscard]] static basic_communicator adopt(ncclComm_t handle, const options& settings = {},
                                                call_site where = call_site::current()) {
    return basic_communicator{detail::adopt_state(detail::api_of<Api>, handle, settings, where)};
  }

  /// \cond
  basic_communicator(basic_communicator&& other) noexcept : registering(std::move(other.state_)) {}
  basic_communicator& operator=(basic_communicator&& other) noexcept {
    basic_communicator taken{std::move(other)};
    state_.swap(taken.state_);
    return *this;
  }
  ~basic_communicator() {
    // The failure handler may still ask it for its history.
    detail::dispose(state_, std::uncaught_exceptions() > exceptions_);
    detail::drop_when_unused(std::move(state_));
  }
  /// \endcond

  /// A reference that shares its stream, deadlines and failure.
  operator basic_communicator_ref<Api>() const& {
    return detail::access::construct<basic_communicator_ref<Api>>(state_);
  }
  /// A temporary would be closed before the reference could be used.
  operator basic_communicator_ref<Api>() const&& = delete;

  /// Finishes outstanding work under the deadline, frees the communicator, and then throws its
  /// failure if it has one. If NCCL or the driver will not return, it logs what it abandons and
  /// goes on within five seconds. Does nothing the second time. Not in a group or capture.
  void close(call_site where = call_site::current()) {
    if (state_) detail::close_state(*state_, where);
  }

  /// Finishes outstanding work, and gives the handle up to the caller, who must destroy it. Its
  /// registrations and graphs end. Throws its failure, and then gives up nothing.
  [[nodiscard]] ncclComm_t release(call_site where = call_site::current()) {
    ncclComm_t handle = native(where);
    detail::let_go_of_handle(*state_, where);
    detail::drop_when_unused(std::move(state_));
    return handle;
  }

  /// A collective that gives the ranks of each `color` a communicator of their own, ordered by
  /// `key` and then by rank, with this one's options. For no_color the result is empty. Blocks
  /// under the connect timeout, whose passing fails this communicator. For a team, see
  /// basic_team::split.
  [[nodiscard]] basic_communicator split(int color, int key = 0,
                                         call_site where = call_site::current()) const {
    return basic_communicator{detail::split_off(state_, color, key, nullptr, where)};
  }

  /// The same, with other options. The child is blocking if this one is.
  [[nodiscard]] basic_communicator split(int color, int key, const options& settings,
                                         call_site where = call_site::current()) const {
    return basic_communicator{detail::split_off(state_, color, key, &settings, where)};
  }

  /// For a planned change: gives the ranks that stay, which all call this, a communicator without
  /// the `excluded`, which do not. Waits for outstanding work first. Throws as split() does, and
  /// unsupported_error before NCCL 2.27. After a failure, use `recover` instead.
  [[nodiscard]] basic_communicator shrink(std::vector<int> excluded,
                                          call_site where = call_site::current()) const {
    return basic_communicator{detail::shrink_off(state_, std::move(excluded), where)};
  }

  /// After shrink() or `recover`, the rank that each rank had before. Otherwise empty.
  [[nodiscard]] const std::vector<int>& previous_ranks(
      call_site where = call_site::current()) const {
    return detail::previous_ranks_of(state_, where);
  }

 private:
  friend detail::access;

  explicit basic_communicator(detail::shared_state state) noexcept
      : registering(std::move(state)) {}

  int exceptions_ = std::uncaught_exceptions();
};

/// basic_communicator for the linked libraries.
using communicator = basic_communicator<>;

NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/comm/communicator.ipp>
#endif
