#pragma once

/// \file
/// Wraps `ncclCommInitRankScalable(&comm, size, rank, count, ids, config)`.
///
/// In NCCL's init every rank reports to the process that made the id, one after another. With
/// several ids, made by several processes, each of those serves only its share of the ranks. Here
/// the ids after the first are kept as bytes, one behind the other.

#include <ncclpp/collectives/unique_id.hpp>
#include <ncclpp/detail/call/comm_state.hpp>

#include <algorithm>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The default of options::ranks_per_id.
inline constexpr int usual_ranks_per_id = 128;
/// `connect` makes no more than this, because it sends every rank all of them.
inline constexpr int most_ids = 1024;

inline std::string_view bytes_of(const unique_id& id) noexcept {
  return {id.native().internal, sizeof(ncclUniqueId)};
}

inline bool has_scalable_init(const api_table& nccl, int version) noexcept {
  return version >= since::scalable_init && nccl.ncclCommInitRankScalable != nullptr;
}

NCCLPP_COLD inline void require_scalable_init(const api_table& nccl, int version,
                                              const char* request, const error_context& context) {
  require_nccl(since::scalable_init, version, request, context);
  if (has_scalable_init(nccl, version)) return;
  refuse<unsupported_error>(context, "the Api lacks ncclCommInitRankScalable");
}

/// The id that this rank of a job adds to that of rank 0. It is empty on most ranks.
NCCLPP_COLD inline std::string extra_id_of(const api_table& nccl, int version, int rank, int size,
                                           const options& settings, const error_context& context) {
  if (settings.ranks_per_id) require_scalable_init(nccl, version, "options::ranks_per_id", context);
  const int stride =
      (std::max)(settings.ranks_per_id.value_or(usual_ranks_per_id), (size - 1) / most_ids + 1);
  if (rank == 0 || rank % stride != 0 || !has_scalable_init(nccl, version)) return {};
  const unique_id made = generate_id(nccl, context);
  // With this variable every id names rank 0. Only now has NCCL read its configuration files.
  return std::getenv("NCCL_COMM_ID") != nullptr ? std::string{} : std::string{bytes_of(made)};
}

/// Checks a list of ids that the program has given, and returns those after the first.
NCCLPP_COLD inline std::string extra_ids_in(array_view<const unique_id> ids, int size,
                                            const api_table& nccl, const error_context& context) {
  require_scalable_init(nccl, open_nccl(nccl, context), "a list of ids", context);
  if (ids.size() == 0 || ids.size() > static_cast<std::size_t>((std::max)(size, 1))) {
    refuse<size_error>(context, "there are ", ids.size(), " ids, and must be from 1 to the ", size,
                       " ranks");
  }
  std::string bytes;
  for (const unique_id& id : ids) {
    const auto index = &id - ids.first;
    if (id == unique_id{}) refuse(context, "id ", index, " is blank");
    if (std::find(ids.first, &id, id) != &id) refuse(context, "id ", index, " repeats another");
    if (index != 0) bytes += bytes_of(id);
  }
  return bytes;
}

/// Starts NCCL's init, with one id or with several.
inline ncclResult_t start_init(comm_state& comm, const unique_id& id, std::string_view extra_ids,
                               ncclConfig_t& config) {
  if (extra_ids.empty()) {
    return comm.api.ncclCommInitRankConfig(&comm.handle, comm.size, id.native(), comm.rank,
                                           &config);
  }
  std::string all{bytes_of(id)};  // NCCL copies them before it returns.
  all += extra_ids;
  return comm.api.ncclCommInitRankScalable(&comm.handle, comm.size, comm.rank,
                                           static_cast<int>(all.size() / sizeof(ncclUniqueId)),
                                           reinterpret_cast<ncclUniqueId*>(all.data()), &config);
}

}  // namespace detail
NCCLPP_END_NAMESPACE
