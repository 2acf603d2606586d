#pragma once

#include <ncclpp/core/failure_registry.hpp>

#include <algorithm>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// A set of addresses. A program writes the same few buffers again and again, so it stays small.
class range_set {
 public:
  void add(byte_range range) {
    if (range.begin == range.end) return;
    const auto first = std::partition_point(
        ranges_.begin(), ranges_.end(), [&](byte_range known) { return known.end < range.begin; });
    auto last = first;
    for (; last != ranges_.end() && last->begin <= range.end; ++last) {
      range.begin = (std::min)(range.begin, last->begin);
      range.end = (std::max)(range.end, last->end);
    }
    if (first == last) {
      ranges_.insert(first, range);
    } else {
      *first = range;
      ranges_.erase(first + 1, last);
    }
  }

  void clear() noexcept { ranges_.clear(); }

  void append_to(std::vector<byte_range>& out) const {
    out.insert(out.end(), ranges_.begin(), ranges_.end());
  }

 private:
  std::vector<byte_range> ranges_;  // in order, with gaps between them
};

}  // namespace detail
NCCLPP_END_NAMESPACE
