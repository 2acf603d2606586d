#pragma once

#include <ncclpp/detail/cuda/memory_view.hpp>

#include <initializer_list>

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

NCCLPP_END_NAMESPACE
