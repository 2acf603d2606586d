#pragma once

/// \file
/// Peer access is one bit per ordered pair of GPUs, which NCCL and other libraries also set and
/// rely on. So nothing here keeps a copy of it: the driver is asked every time.

#include <ncclpp/cuda/device_guard.hpp>
#include <ncclpp/detail/base/process.hpp>

#include <pthread.h>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Runs `change` with GPU `from` current, as it must be already, and returns its result. CUDA says
/// "already enabled" and "not enabled" with errors, which would replace one that the program has
/// not read yet. Each thread has its own last error, so in that case another thread makes the call.
inline cudaError_t change_peer_access(const cuda_table& cuda, int from,
                                      function_ref<cudaError_t()> change) noexcept {
  const unread_error unread{cuda};
  cudaError_t code = cudaSuccess;
  auto elsewhere = [&] {
    code = cuda.cudaSetDevice(from);
    if (code != cudaSuccess) return;
    const relaxed_capture relaxed{cuda};
    code = change();
  };
  const auto start = [](void* body) -> void* {
    (*static_cast<decltype(elsewhere)*>(body))();
    return nullptr;
  };
  pthread_t thread{};
  if (!unread.exists() || pthread_create(&thread, nullptr, start, &elsewhere) != 0) {
    return unread.tolerate(change());
  }
  pthread_join(thread, nullptr);
  return code;
}

[[noreturn]] NCCLPP_COLD inline void peer_access_failed(const cuda_table& cuda, cudaError_t code,
                                                        int to, const error_context& context) {
  std::string message = cuda_message(cuda, code, text("enabling access to GPU ", to), context);
  if (code == cudaErrorTooManyPeers) {
    message +=
        ". One of the two has reached the limit on peers, which is eight without NVSwitch: "
        "enable only the pairs that the program needs";
  }
  throw_cuda_error(message, context, code);
}

}  // namespace detail

/// What enabling peer access found.
enum class peer_state : std::uint8_t {
  enabled,          ///< This call enabled it.
  already_enabled,  ///< It was on already, which works just as well.
  same_device,      ///< A GPU reaches its own memory.
  unsupported,      ///< The pair cannot. Copies and collectives still work, more slowly.
};

/// The enumerator's name, such as "already_enabled".
constexpr const char* name_of(peer_state state) noexcept {
  switch (state) {
    case peer_state::enabled: return "enabled";
    case peer_state::already_enabled: return "already_enabled";
    case peer_state::same_device: return "same_device";
    case peer_state::unsupported: break;
  }
  return "unsupported";
}

/// The outcome for one ordered pair of GPUs.
struct peer_link {
  device from;       ///< Whose kernels.
  device to;         ///< Whose memory.
  peer_state state;  ///< What was found.
};

/// Whether kernels on `from` could be given access to the memory of `to`. Makes no context. Throws
/// usage_error for a GPU that does not exist, and cuda_error.
template <class Api = linked_api>
[[nodiscard]] bool can_access_peer(device from, device to, call_site where = call_site::current()) {
  const detail::cuda_table& cuda = detail::cuda_of<Api>;
  const error_context context{"peer access", where, -1, from.index()};
  detail::check_device(cuda, from.index(), context);
  detail::check_device(cuda, to.index(), context);
  int capable = 1;
  if (from != to) {
    NCCLPP_CALL(cuda, context, cudaDeviceCanAccessPeer, &capable, from.index(), to.index());
  }
  return capable != 0;
}

/// Lets kernels on `from` reach the memory of `to`, in that direction only. It is idempotent and
/// thread-safe, and does not change what cudaGetLastError reports. Throws usage_error for a GPU
/// that does not exist, and cuda_error, as at the limit on peers.
template <class Api = linked_api>
peer_state enable_peer_access(device from, device to, call_site where = call_site::current()) {
  if (!can_access_peer<Api>(from, to, where)) return peer_state::unsupported;
  if (from == to) return peer_state::same_device;
  const detail::cuda_table& cuda = detail::cuda_of<Api>;
  const error_context context{"enable_peer_access", where, -1, from.index()};
  const detail::device_scope scope{cuda, from, context};
  const detail::relaxed_capture relaxed{cuda};
  const cudaError_t code = detail::change_peer_access(
      cuda, from.index(), [&] { return cuda.cudaDeviceEnablePeerAccess(to.index(), 0); });
  if (code == cudaSuccess) return peer_state::enabled;
  if (code == cudaErrorPeerAccessAlreadyEnabled) return peer_state::already_enabled;
  if (code == cudaErrorPeerAccessUnsupported) return peer_state::unsupported;
  detail::peer_access_failed(cuda, code, to.index(), context);
}

/// Enables every ordered pair of different GPUs in the list, and returns what it found for each.
template <class Api = linked_api>
std::vector<peer_link> enable_peer_access(const device_list& devices,
                                          call_site where = call_site::current()) {
  std::vector<peer_link> links;
  for (const device from : devices) {
    for (const device to : devices) {
      if (from != to) links.push_back({from, to, enable_peer_access<Api>(from, to, where)});
    }
  }
  return links;
}

/// Lets `from` reach what is allocated from `pool`, which lives on `to`: pools ignore peer access.
/// Idempotent and thread-safe. Throws as enable_peer_access does.
template <class Api = linked_api>
peer_state grant_pool_access(device from, device to, cudaMemPool_t pool,
                             call_site where = call_site::current()) {
  // An unused pool would accept an incapable peer, and fail its next allocation.
  if (!can_access_peer<Api>(from, to, where)) return peer_state::unsupported;
  if (from == to) return peer_state::same_device;
  const detail::cuda_table& cuda = detail::cuda_of<Api>;
  const error_context context{"grant_pool_access", where, -1, to.index()};
  const detail::device_scope scope{cuda, to, context};
  if (pool == nullptr) NCCLPP_CALL(cuda, context, cudaDeviceGetMemPool, &pool, to.index());
  cudaMemAccessDesc grant{};
  grant.location.type = cudaMemLocationTypeDevice;
  grant.location.id = from.index();
  NCCLPP_CALL(cuda, context, cudaMemPoolGetAccess, &grant.flags, pool, &grant.location);
  if (grant.flags == cudaMemAccessFlagsProtReadWrite) return peer_state::already_enabled;
  grant.flags = cudaMemAccessFlagsProtReadWrite;
  NCCLPP_CALL(cuda, context, cudaMemPoolSetAccess, pool, &grant, std::size_t{1});
  return peer_state::enabled;
}

/// The same for the current pool of `to`, which memory_kind::pool uses.
template <class Api = linked_api>
peer_state grant_pool_access(device from, device to, call_site where = call_site::current()) {
  return grant_pool_access<Api>(from, to, nullptr, where);
}

/// What a peer_access does when it is destroyed.
enum class on_exit : std::uint8_t {
  keep,     ///< Leaves access on: NCCL may have come to rely on it meanwhile.
  restore,  ///< Turns it off if, and only if, this object turned it on.
};

/// Enables peer access as enable_peer_access does, and remembers what it found. Move-only.
template <class Api = linked_api>
class basic_peer_access {
 public:
  /// Throws as enable_peer_access does.
  basic_peer_access(device from, device to, ncclpp::on_exit exit = ncclpp::on_exit::keep,
                    call_site where = call_site::current())
      : link_{from, to, enable_peer_access<Api>(from, to, where)},
        restores_(exit == ncclpp::on_exit::restore && link_.state == peer_state::enabled) {
    detail::watch_for_fork();
  }

  /// \cond
  basic_peer_access(basic_peer_access&& other) noexcept
      : link_(other.link_), restores_(std::exchange(other.restores_, false)) {}
  basic_peer_access& operator=(basic_peer_access&& other) noexcept {
    basic_peer_access taken{std::move(other)};
    std::swap(link_, taken.link_);
    std::swap(restores_, taken.restores_);
    return *this;
  }
  ~basic_peer_access() {
    if (!restores_) return;
    detail::release_when_unused([link = link_] {
      const detail::cuda_table& cuda = detail::cuda_of<Api>;
      const auto disable = [&] { return cuda.cudaDeviceDisablePeerAccess(link.to.index()); };
      detail::release_on(cuda, link.from.index(), [&] {
        return detail::change_peer_access(cuda, link.from.index(), disable);
      });
    });
  }
  /// \endcond

  /// What the constructor found.
  [[nodiscard]] peer_state state() const noexcept { return link_.state; }
  /// Whether kernels on the first GPU can reach the second's memory.
  explicit operator bool() const noexcept { return link_.state != peer_state::unsupported; }

 private:
  peer_link link_;
  bool restores_;
};

/// basic_peer_access for the linked libraries.
using peer_access = basic_peer_access<>;

NCCLPP_END_NAMESPACE
