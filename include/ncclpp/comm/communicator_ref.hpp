#pragma once

#include <ncclpp/comm/group.hpp>
#include <ncclpp/comm/registration.hpp>

#include <memory>
#include <utility>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

shared_state borrow_state(const api_table& api, ncclComm_t handle, call_site where);

}  // namespace detail

/// A communicator that somebody else owns. Cheap to copy.
///
/// One made from a basic_communicator shares its stream, deadlines and failure, and throws
/// usage_error once that is closed. One that borrows a raw handle checks arguments and nothing
/// else: it starts no thread, records nothing, and every call must name its stream.
template <class Api = linked_api>
class basic_communicator_ref : public members::registering {
 public:
  /// Borrows `handle`, which must outlive this and its copies. Throws usage_error if it is null,
  /// and nccl_error if it has failed.
  explicit basic_communicator_ref(ncclComm_t handle, call_site where = call_site::current())
      : registering(detail::borrow_state(detail::api_of<Api>, handle, where)) {}

  /// \cond
  basic_communicator_ref(const basic_communicator_ref& other) noexcept
      : registering(other.state_) {}
  basic_communicator_ref(basic_communicator_ref&& other) noexcept
      : registering(std::move(other.state_)) {}
  basic_communicator_ref& operator=(basic_communicator_ref other) noexcept {
    state_.swap(other.state_);
    return *this;
  }
  /// \endcond

 private:
  friend detail::access;

  explicit basic_communicator_ref(detail::shared_state state) noexcept
      : registering(std::move(state)) {}
};

/// basic_communicator_ref for the linked libraries.
using communicator_ref = basic_communicator_ref<>;

NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/comm/communicator_ref.ipp>
#endif
