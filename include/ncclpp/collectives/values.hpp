#pragma once

/// \file
/// Broadcast, all-gather and all-to-all of values on the host. detail/call/value_exchange.hpp
/// explains which of NCCL's collectives they make.

#include <ncclpp/collectives/all_gather.hpp>
#include <ncclpp/collectives/all_to_all.hpp>
#include <ncclpp/detail/call/value_bytes.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

inline constexpr call_descriptor all_gather_value_call{call_kind::all_gather_value,
                                                       launch_all_gather};
inline constexpr call_descriptor all_to_all_value_call{call_kind::all_to_all_value,
                                                       launch_all_to_all, all_to_all_call.since};
inline constexpr call_descriptor broadcast_value_opening{call_kind::broadcast_value,
                                                         launch_all_gather};
inline constexpr call_descriptor broadcast_value_call{call_kind::broadcast_value, launch_broadcast};

/// Returns what each rank has sent to this one or, if there is a root, only what that has.
/// `value_at(i)` gives one of this rank's values.
template <class T, class ValueAt>
std::vector<T> exchange_values(const shared_state& state, const optional_stream& stream,
                               const value_route& route, ValueAt value_at,
                               const error_context& context) {
  std::vector<std::string> received(static_cast<std::size_t>(state->size));
  std::string packed;
  value_exchange<>{state, stream.on(*state, context.operation, context.where), route, context}.run(
      type_of_value<T>(), [&](std::size_t i) { return value_bytes<T>::of(value_at(i), packed); },
      [&](std::size_t rank, std::size_t length, std::string_view bytes) {
        received[rank].reserve(length);
        received[rank] += bytes;
      });
  std::vector<T> values;
  for (int rank = 0; rank < state->size; ++rank) {
    if (route.root >= 0 && rank != route.root) continue;
    values.push_back(
        value_bytes<T>::from(std::exchange(received[static_cast<std::size_t>(rank)], {})));
  }
  return values;
}

}  // namespace detail

template <class T>
T communicator_base::broadcast_value(const T& value, int root,
                                     const detail::optional_stream& stream, call_site where) const {
  const char* const name = "broadcast_value";
  const detail::comm_state& comm = detail::checked(state_, name, where);
  const error_context context = comm.context(name, where);
  if (root < 0 || root >= comm.size) {
    detail::refuse<rank_error>(context, "root ", root,
                               " is not among the communicator's ranks, 0 to ", comm.size - 1);
  }
  const auto gather = [](auto&... arguments) { detail::all_gather(arguments...); };
  const auto spread = [=](auto&... arguments) { detail::broadcast(arguments..., root); };
  return std::move(detail::exchange_values<T>(
      state_, stream,
      {detail::broadcast_value_opening, gather, detail::broadcast_value_call, spread, 1, root},
      [&](std::size_t) -> const T& { return value; }, context)[0]);
}

template <class T>
std::vector<T> communicator_base::all_gather_value(const T& value,
                                                   const detail::optional_stream& stream,
                                                   call_site where) const {
  const char* const name = "all_gather_value";
  const error_context context = detail::checked(state_, name, where).context(name, where);
  const auto gather = [](auto&... arguments) { detail::all_gather(arguments...); };
  return detail::exchange_values<T>(
      state_, stream,
      {detail::all_gather_value_call, gather, detail::all_gather_value_call, gather, 1},
      [&](std::size_t) -> const T& { return value; }, context);
}

template <class T>
std::vector<T> communicator_base::all_to_all_value(const std::vector<T>& values,
                                                   const detail::optional_stream& stream,
                                                   call_site where) const {
  const char* const name = "all_to_all_value";
  const detail::comm_state& comm = detail::checked(state_, name, where);
  const error_context context = comm.context(name, where);
  if (values.size() != static_cast<std::size_t>(comm.size)) {
    detail::refuse<size_error>(context, values.size(), " values for ", comm.size, " ranks");
  }
  const auto swap = [](auto&... arguments) { detail::all_to_all(arguments...); };
  return detail::exchange_values<T>(
      state_, stream,
      {detail::all_to_all_value_call, swap, detail::all_to_all_value_call, swap, values.size()},
      [&](std::size_t rank) -> decltype(auto) { return values[rank]; }, context);
}

NCCLPP_END_NAMESPACE
