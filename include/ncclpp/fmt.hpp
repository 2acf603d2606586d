#pragma once

/// \file
/// Makes ncclpp's types formattable with fmt 9 or later, as strings: `{:>10}` works. It uses the
/// fmt that the program finds, and nothing else in ncclpp.hpp depends on one.

#include <ncclpp/ncclpp.hpp>

#include <fmt/format.h>

NCCLPP_BEGIN_NAMESPACE
namespace detail::display {

template <class Enum>
auto of(Enum value) -> std::enable_if_t<std::is_enum_v<Enum>, decltype(text(name_of(value)))> {
  return text(name_of(value));
}

inline std::string of(device gpu) { return text("GPU ", gpu.index()); }
inline std::string of(call_site where) { return text(where); }
inline std::string of(const call_record& call) { return to_string(call); }
inline std::string of(const reduction& op) { return of(op.kind()); }

inline std::string of(const peer_link& link) {
  return text(of(link.from), " -> ", of(link.to), ": ", name_of(link.state));
}

inline std::string of(const call_history& calls) {
  std::string lines;
  for (const call_record& call : calls) lines += text(of(call), ": ", name_of(call.state), '\n');
  return lines;
}

inline std::string of(const communicator_base& comm) {
  if (!comm) return "no communicator";
  return text("rank ", comm.rank(), " of ", comm.size(), " on ", of(comm.device()));
}

inline std::string of(const memory_view& view) {
  return text(view.size * view.lanes, " x ", name_of(view.type),
              view.location < 0 ? "" : text(" on GPU ", view.location));
}

template <class B, std::enable_if_t<knows_location<B>, int> = 0>
std::string of(const B& buffer) {
  return of(unlocated_view(buffer));
}

struct formatter : fmt::formatter<fmt::string_view> {
  template <class T, class Context>
  auto format(const T& value, Context& context) const {
    return fmt::formatter<fmt::string_view>::format(of(value), context);
  }
};

}  // namespace detail::display
NCCLPP_END_NAMESPACE

/// \cond
#define NCCLPP_X(...) \
  struct fmt::formatter<__VA_ARGS__> : ncclpp::detail::display::formatter {}
// clang-format off
template <> NCCLPP_X(ncclpp::datatype);
template <> NCCLPP_X(ncclpp::reduction_kind);
template <> NCCLPP_X(ncclpp::call_kind);
template <> NCCLPP_X(ncclpp::call_state);
template <> NCCLPP_X(ncclpp::peer_state);
template <> NCCLPP_X(ncclpp::peer_link);
template <> NCCLPP_X(ncclpp::device);
template <> NCCLPP_X(ncclpp::call_site);
template <> NCCLPP_X(ncclpp::call_record);
template <> NCCLPP_X(ncclpp::call_history);
template <> NCCLPP_X(ncclpp::reduction);
template <> NCCLPP_X(ncclpp::any_span);
template <ncclpp::reduction_kind Kind> NCCLPP_X(ncclpp::reduction_tag<Kind>);
template <class T> NCCLPP_X(ncclpp::premul_sum<T>);
template <class T> NCCLPP_X(ncclpp::device_span<T>);
template <class T, class Api> NCCLPP_X(ncclpp::pinned_buffer<T, Api>);
template <class T, class Api> NCCLPP_X(ncclpp::device_buffer<T, Api>);
template <class Api> NCCLPP_X(ncclpp::basic_communicator<Api>);
template <class Api> NCCLPP_X(ncclpp::basic_communicator_ref<Api>);
// clang-format on
#undef NCCLPP_X

// Otherwise <fmt/ranges.h> would offer a second formatter for it.
FMT_BEGIN_NAMESPACE
template <class T, class Char>
struct is_range;
template <class T, class Api, class Char>
struct is_range<ncclpp::pinned_buffer<T, Api>, Char> : std::false_type {};
FMT_END_NAMESPACE
/// \endcond
