#pragma once

// The collectives, with the sizes and bus bandwidths that nccl-tests gives them.

#include <ncclpp/core/datatype.hpp>
#include <ncclpp/core/reduction_kind.hpp>

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace bench {

enum class pattern : std::uint8_t {
  all_reduce,
  all_gather,
  reduce_scatter,
  broadcast,
  reduce,
  all_to_all,
  gather,
  scatter,
  send_recv,  ///< Each rank sends to the next, in a ring.
};

struct collective {
  enum trait : unsigned {
    reduces = 1,
    rooted = 2,
    shared_input = 4,   ///< The input holds a share for each rank.
    shared_output = 8,  ///< So does the output.
    never_in_place = 16,
  };

  pattern kind;
  std::string_view name;
  unsigned traits;

  [[nodiscard]] constexpr bool is(unsigned any_of) const { return (traits & any_of) != 0; }
};

inline constexpr std::array<collective, 9> all_collectives{{
    {pattern::all_reduce, "all_reduce", collective::reduces},
    {pattern::all_gather, "all_gather", collective::shared_output},
    {pattern::reduce_scatter, "reduce_scatter", collective::reduces | collective::shared_input},
    {pattern::broadcast, "broadcast", collective::rooted},
    {pattern::reduce, "reduce", collective::reduces | collective::rooted},
    {pattern::all_to_all, "alltoall",
     collective::shared_input | collective::shared_output | collective::never_in_place},
    {pattern::gather, "gather", collective::rooted | collective::shared_output},
    {pattern::scatter, "scatter", collective::rooted | collective::shared_input},
    {pattern::send_recv, "sendrecv", collective::never_in_place},
}};

/// nccl-tests' names, in the order of ncclpp::datatype.
inline constexpr std::array<std::string_view, 12> type_names{
    "int8", "uint8", "int32",  "uint32",   "int64",  "uint64",
    "half", "float", "double", "bfloat16", "f8e4m3", "f8e5m2"};

/// One line of the table.
struct trial {
  collective what;
  ncclpp::datatype type;
  ncclpp::reduction_kind op;  ///< `none` unless it reduces.
  int root;                   ///< -1 unless it has one.
  int ranks;
  std::size_t requested_bytes;

  [[nodiscard]] std::size_t element_bytes() const { return ncclpp::size_of(type); }
  [[nodiscard]] std::string_view type_name() const {
    return type_names.at(static_cast<std::size_t>(type));
  }

  /// The count that NCCL is given. A rank's share is rounded down to a multiple of 16 bytes.
  [[nodiscard]] std::size_t count() const {
    if (!shared()) return requested_bytes / element_bytes();
    return requested_bytes / shares(true) / 16 * 16 / element_bytes();
  }
  [[nodiscard]] std::size_t input_shares() const {
    return shares(what.is(collective::shared_input));
  }
  [[nodiscard]] std::size_t output_shares() const {
    return shares(what.is(collective::shared_output));
  }

  /// The larger of input and output, which the algorithm bandwidth is reckoned from.
  [[nodiscard]] std::size_t bytes() const { return count() * shares(shared()) * element_bytes(); }

  /// Bus bandwidth over algorithm bandwidth: how much of the data must cross one rank's link.
  [[nodiscard]] double bus_factor() const {
    const double others = static_cast<double>(ranks - 1) / ranks;
    if (what.kind == pattern::all_reduce) return 2 * others;
    return shared() ? others : 1;
  }

 private:
  [[nodiscard]] bool shared() const {
    return what.is(collective::shared_input | collective::shared_output);
  }
  [[nodiscard]] std::size_t shares(bool one_each) const {
    return one_each ? static_cast<std::size_t>(ranks) : 1;
  }
};

}  // namespace bench
