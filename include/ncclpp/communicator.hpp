#pragma once

/// \file
/// Communicators and all their calls. This header is light: it is enough to use a communicator, and
/// to borrow a raw handle. A file that makes an owning one includes team.hpp or job.hpp, which
/// bring in the runtime.

#include <ncclpp/collectives/all_gather.hpp>
#include <ncclpp/collectives/all_reduce.hpp>
#include <ncclpp/collectives/all_to_all.hpp>
#include <ncclpp/collectives/arena.hpp>
#include <ncclpp/collectives/barrier.hpp>
#include <ncclpp/collectives/broadcast.hpp>
#include <ncclpp/collectives/bucket.hpp>
#include <ncclpp/collectives/gather.hpp>
#include <ncclpp/collectives/group.hpp>
#include <ncclpp/collectives/one_sided.hpp>
#include <ncclpp/collectives/reduce.hpp>
#include <ncclpp/collectives/reduce_scatter.hpp>
#include <ncclpp/collectives/registration.hpp>
#include <ncclpp/collectives/scatter.hpp>
#include <ncclpp/collectives/send_recv.hpp>
#include <ncclpp/collectives/shares.hpp>
#include <ncclpp/collectives/split.hpp>
#include <ncclpp/collectives/suspend.hpp>
#include <ncclpp/collectives/unique_id.hpp>
#include <ncclpp/collectives/values.hpp>
#include <ncclpp/collectives/window.hpp>
#include <ncclpp/collectives/with_config.hpp>
#include <ncclpp/collectives/work.hpp>
#include <ncclpp/cuda.hpp>
#include <ncclpp/detail/call/borrowed.hpp>
#include <ncclpp/options.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Makes owning communicators. The real one is a specialisation, in runtime/comm_factory.hpp.
template <class Api, class = void>
struct comm_factory {
  static_assert(sizeof(Api) == 0,
                "ncclpp: making a communicator needs the runtime. In this file, include "
                "<ncclpp/team.hpp> or <ncclpp/job.hpp>, or do not define NCCLPP_NO_RUNTIME");
};

}  // namespace detail

/// A communicator that somebody else owns. Cheap to copy.
///
/// One made from a basic_communicator shares its stream, deadlines and failure, and throws
/// usage_error once that is closed. One that borrows a raw handle checks arguments and nothing
/// else: it starts no thread, records nothing, and every call must name its stream.
template <class Api = linked_api>
class basic_communicator_ref : public communicator_base {
 public:
  /// Borrows `handle`, which must outlive this and its copies. Throws usage_error if it is null,
  /// and nccl_error if it has failed.
  explicit basic_communicator_ref(ncclComm_t handle, call_site where = call_site::current())
      : communicator_base(detail::borrow(detail::api_of<Api>, handle, where)) {}

  /// \cond
  basic_communicator_ref(const basic_communicator_ref& other) noexcept
      : communicator_base(other.state_) {}
  basic_communicator_ref(basic_communicator_ref&& other) noexcept
      : communicator_base(std::move(other.state_)) {}
  basic_communicator_ref& operator=(basic_communicator_ref other) noexcept {
    state_.swap(other.state_);
    return *this;
  }
  /// \endcond

 private:
  friend detail::access;

  explicit basic_communicator_ref(detail::shared_state state) noexcept
      : communicator_base(std::move(state)) {}
};

/// basic_communicator_ref for the linked libraries.
using communicator_ref = basic_communicator_ref<>;

/// Owns one rank of a communicator, with a stream, a deadline on every call and a flight recorder.
/// Move-only. Its calls are those of communicator_base.
///
/// The destructor does what close() does, without throwing. During unwinding it aborts instead.
template <class Api = linked_api>
class basic_communicator : public communicator_base {
 public:
  /// An empty communicator, to assign to.
  basic_communicator() noexcept = default;

  /// Joins the communicator of `id`, and blocks until all `size` ranks have. The others may use raw
  /// NCCL. Throws timeout_error, a usage_error, nccl_error, cuda_error and unsupported_error.
  basic_communicator(const unique_id& id, int rank, int size, ncclpp::device on,
                     const options& settings = {}, call_site where = call_site::current())
      : communicator_base(detail::comm_factory<Api>::join(id, rank, size, on, settings, where)) {}

  /// The same, but returns the error instead of throwing it.
  static result<basic_communicator> try_create(const unique_id& id, int rank, int size,
                                               ncclpp::device on, const options& settings = {},
                                               call_site where = call_site::current()) {
    return detail::access::attempt<result<basic_communicator>>(
        [&] { return basic_communicator{id, rank, size, on, settings, where}; });
  }

  /// Joins through a vector or array of 1 to `size` ids, which is quicker in a large job if
  /// processes all over it have made them. Every rank passes the same ids in the same order. Throws
  /// as above, and unsupported_error before NCCL 2.23.4.
  template <class Ids = std::vector<unique_id>,
            class = decltype(static_cast<const unique_id*>(std::data(std::declval<const Ids&>())))>
  basic_communicator(const Ids& ids, int rank, int size, ncclpp::device on,
                     const options& settings = {}, call_site where = call_site::current())
      : communicator_base(detail::comm_factory<Api>::join(
            detail::array_view<const unique_id>{std::data(ids), std::size(ids)}, rank, size, on,
            settings, where)) {}

  /// Takes over a handle, and puts its calls under a deadline. NCCL's fields in `settings` cannot
  /// change it, but describe it: set `blocking` to false if it is non-blocking, and `split_share`
  /// and `shrink_share` to false unless it may share its abort flags. One that a communicator
  /// owns already is a usage_error. After a usage_error or nccl_error the handle is untouched;
  /// after any other it has been aborted.
  [[nodiscard]] static basic_communicator adopt(ncclComm_t handle, const options& settings = {},
                                                call_site where = call_site::current()) {
    return basic_communicator{detail::comm_factory<Api>::adopt(handle, settings, where)};
  }

  /// \cond
  basic_communicator(basic_communicator&& other) noexcept
      : communicator_base(std::move(other.state_)) {}
  basic_communicator& operator=(basic_communicator&& other) noexcept {
    basic_communicator taken{std::move(other)};
    state_.swap(taken.state_);
    return *this;
  }
  ~basic_communicator() {
    // The state stays until this returns, because the failure handler may ask for the history.
    if (state_) state_->owner->destroy(*state_, std::uncaught_exceptions() > exceptions_);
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
    if (state_) state_->owner->close(*state_, where);
  }

  /// Finishes outstanding work, and gives the handle up to the caller, who must destroy it. Its
  /// registrations and graphs end. Throws its failure, and then gives up nothing.
  [[nodiscard]] ncclComm_t release(call_site where = call_site::current()) {
    ncclComm_t handle = native(where);
    state_->owner->release(*state_, where);
    detail::drop_when_unused(std::move(state_));
    return handle;
  }

  /// A collective that gives the ranks of each `color` a communicator of their own, ordered by
  /// `key` and then by rank, with this one's options. For no_color the result is empty. Blocks
  /// under the connect timeout, whose passing fails this communicator. For a team, see
  /// basic_team::split.
  [[nodiscard]] basic_communicator split(int color, int key = 0,
                                         call_site where = call_site::current()) const {
    return basic_communicator{detail::split(state_, color, key, nullptr, where)};
  }

  /// The same, with other options. The child is blocking if this one is.
  [[nodiscard]] basic_communicator split(int color, int key, const options& settings,
                                         call_site where = call_site::current()) const {
    return basic_communicator{detail::split(state_, color, key, &settings, where)};
  }

  /// A collective that gives the ranks of each host a communicator of their own, in their present
  /// order. Hosts are told apart by name. Blocks and throws as split() does.
  [[nodiscard]] basic_communicator split_by_host(call_site where = call_site::current()) const {
    const detail::comm_state& comm = detail::owned(state_, "split_by_host", where);
    return split(comm.owner->first_rank_on_host(state_, comm.context("split_by_host", where)), 0,
                 where);
  }

  /// For a planned change: gives the ranks that stay, which all call this, a communicator without
  /// the `excluded`, which do not. Waits for outstanding work first. Throws as split() does, and
  /// unsupported_error before NCCL 2.27. After a failure, use `recover` instead.
  [[nodiscard]] basic_communicator shrink(std::vector<int> excluded,
                                          call_site where = call_site::current()) const {
    return basic_communicator{detail::shrink(state_, excluded, where)};
  }

  /// One line of text with which another process can `join` this job. It is not a collective: any
  /// rank may call it, and gets the same line each time. The line holds a key, so keep it private.
  /// It is valid, across `recover` and `grow`, until this rank closes its communicator or exits.
  ///
  /// Throws usage_error unless this is the world of a job, and `error` if it cannot listen.
  [[nodiscard]] std::string invite(call_site where = call_site::current()) const {
    detail::comm_state& comm = detail::job_world(state_, "invite", where);
    return comm.invited.issue(comm, comm.context("invite", where));
  }

  /// After shrink(), `recover`, `grow` or `join`, the rank that each rank had before, or -1 for a
  /// newcomer. Otherwise empty.
  [[nodiscard]] const std::vector<int>& previous_ranks(
      call_site where = call_site::current()) const {
    return detail::checked(state_, "previous_ranks", where).previous_ranks;
  }

 private:
  friend detail::access;

  explicit basic_communicator(detail::shared_state state) noexcept
      : communicator_base(std::move(state)) {}

  int exceptions_ = std::uncaught_exceptions();
};

/// basic_communicator for the linked libraries.
using communicator = basic_communicator<>;

NCCLPP_END_NAMESPACE
