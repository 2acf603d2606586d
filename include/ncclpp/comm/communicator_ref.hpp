#pragma once

#include <ncclpp/comm/connect_state.hpp>
#include <ncclpp/comm/registration.hpp>

#include <memory>
#include <utility>

NCCLPP_BEGIN_NAMESPACE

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
  explicit basic_communicator_ref(ncclComm_t handle, call_site where = call_site::current()) {
    const error_context context{"communicator_ref", where};
    detail::check_timeout_variables(context);
    state_ = std::make_shared<detail::comm_state>(detail::connect_to(
        detail::api_of<Api>, handle, detail::default_timeout("NCCLPP_CONNECT_TIMEOUT"), context));
    state_->borrowed_timeout = detail::default_timeout("NCCLPP_TIMEOUT");
  }

 private:
  friend detail::access;

  explicit basic_communicator_ref(std::shared_ptr<detail::comm_state> state) noexcept
      : registering(std::move(state)) {}
};

/// basic_communicator_ref for the linked libraries.
using communicator_ref = basic_communicator_ref<>;

NCCLPP_END_NAMESPACE
