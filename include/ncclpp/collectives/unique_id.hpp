#pragma once

#include <ncclpp/api.hpp>

#include <cstring>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

inline ncclUniqueId generate_id(const nccl_table& nccl, const error_context& context) {
  open_nccl(nccl, context);
  ncclUniqueId made{};
  NCCLPP_CALL(nccl, context, ncclGetUniqueId, &made);
  return made;
}

}  // namespace detail

/// What the ranks of one communicator find each other by. Trivially copyable: one rank generates it
/// and sends its bytes to the others. It can be used once, and its maker must live until then.
class unique_id {
 public:
  /// A blank, to receive an id into.
  unique_id() noexcept = default;
  /// From NCCL's own.
  unique_id(const ncclUniqueId& id) noexcept : id_(id) {}

  /// A new id. NCCL opens a listening socket for it. Throws nccl_error and unsupported_error.
  template <class Api = linked_api>
  [[nodiscard]] static unique_id generate(call_site where = call_site::current()) {
    return detail::generate_id(detail::nccl_of<Api>, {"unique_id::generate", where});
  }

  /// NCCL's own.
  [[nodiscard]] const ncclUniqueId& native() const noexcept { return id_; }

  /// \cond
  friend bool operator==(const unique_id& a, const unique_id& b) noexcept {
    return std::memcmp(a.id_.internal, b.id_.internal, sizeof a.id_.internal) == 0;
  }
  friend bool operator!=(const unique_id& a, const unique_id& b) noexcept { return !(a == b); }
  /// \endcond

 private:
  ncclUniqueId id_ = {};
};

NCCLPP_END_NAMESPACE
