#pragma once

#include <ncclpp/comm/moving.hpp>

#include <cstddef>
#include <initializer_list>
#include <type_traits>

NCCLPP_BEGIN_NAMESPACE

/// An argument that gives a number of elements for each rank: a braced list, or a vector or
/// std::array of std::size_t. It refers to them, and is not for keeping.
class count_list {
 public:
  /// For counts in a C array.
  [[nodiscard]] static count_list from(const std::size_t* counts, std::size_t size) noexcept {
    count_list made;
    made.counts_ = counts;
    made.size_ = size;
    return made;
  }

  /// \cond
  count_list() noexcept = default;
  count_list(std::initializer_list<std::size_t> counts) noexcept
      : count_list(from(counts.begin(), counts.size())) {}
  template <
      class Counts,
      std::enable_if_t<std::is_same_v<detail::element_of<const Counts>, std::size_t>, int> = 0>
  count_list(const Counts& counts) noexcept : count_list(from(counts.data(), counts.size())) {}

  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  std::size_t operator()(int rank) const noexcept { return counts_[rank]; }
  /// \endcond

 private:
  const std::size_t* counts_ = nullptr;
  std::size_t size_ = 0;
};

namespace detail {

void all_gather_v(const call_request& request, const memory_view& in, const memory_view& out,
                  count_list counts);

void reduce_scatter_v(const call_request& request, const memory_view& in, const memory_view& out,
                      count_list counts, const reduction& op);

void gather_v(const call_request& request, const memory_view& in, const memory_view& out,
              count_list counts, int root);

void scatter_v(const call_request& request, const memory_view& in, const memory_view& out,
               count_list counts, int root);

void all_to_all_v(const call_request& request, const memory_view& in, count_list send_counts,
                  const memory_view& out, count_list recv_counts);

}  // namespace detail

namespace members {

/// Collectives in which the ranks' shares differ in size, and may be empty. Rank r's has
/// `counts[r]` elements, and a buffer that holds all shares has them in rank order, without gaps.
/// Otherwise each behaves as the even form does.
class uneven : public moving {
 public:
  /// all_gather. Every rank passes the same counts.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void all_gather_v(In&& in, Out&& out, count_list counts, const detail::stream_choice& stream = {},
                    call_site where = call_site::current()) const {
    detail::check_input_and_output<In, Out>();
    const detail::call_request call{state_, call_kind::all_gather_v, stream, where};
    detail::all_gather_v(call, call.view(in), call.view(out), counts);
  }

  /// reduce_scatter. Every rank passes the same counts.
  template <class In, class Out, class Op, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0,
            detail::if_reduction<Op> = 0>
  void reduce_scatter_v(In&& in, Out&& out, count_list counts, const Op& op,
                        const detail::stream_choice& stream = {},
                        call_site where = call_site::current()) const {
    detail::check_reducing_call<In, Out, Op>();
    const detail::call_request call{state_, call_kind::reduce_scatter_v, stream, where};
    detail::reduce_scatter_v(call, call.view(in), call.view(out), counts, op);
  }

  /// gather. Off the root, `counts` may be empty.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void gather_v(In&& in, Out&& out, count_list counts, int root,
                const detail::stream_choice& stream = {},
                call_site where = call_site::current()) const {
    detail::check_input_and_output<In, Out>();
    const detail::call_request call{state_, call_kind::gather_v, stream, where};
    detail::gather_v(call, call.view(in), call.view(out), counts, root);
  }

  /// scatter. Off the root, `counts` may be empty.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void scatter_v(In&& in, Out&& out, count_list counts, int root,
                 const detail::stream_choice& stream = {},
                 call_site where = call_site::current()) const {
    detail::check_input_and_output<In, Out>();
    const detail::call_request call{state_, call_kind::scatter_v, stream, where};
    detail::scatter_v(call, call.view(in), call.view(out), counts, root);
  }

  /// all_to_all. Rank i's `send_counts[j]` must be rank j's `recv_counts[i]`.
  template <class In, class Out, detail::if_buffer<In> = 0, detail::if_buffer<Out> = 0>
  void all_to_all_v(In&& in, count_list send_counts, Out&& out, count_list recv_counts,
                    const detail::stream_choice& stream = {},
                    call_site where = call_site::current()) const {
    detail::check_input_and_output<In, Out>();
    const detail::call_request call{state_, call_kind::all_to_all_v, stream, where};
    detail::all_to_all_v(call, call.view(in), send_counts, call.view(out), recv_counts);
  }

 protected:
  /// \cond
  using moving::moving;
  ~uneven() = default;
  /// \endcond
};

}  // namespace members
NCCLPP_END_NAMESPACE

#if NCCLPP_DEFINITIONS
#include <ncclpp/comm/uneven.ipp>
#endif
