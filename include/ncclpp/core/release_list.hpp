#pragma once

#include <ncclpp/core/config.hpp>

#include <functional>
#include <utility>
#include <vector>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Releases that have been put off. They run, in order, when this is destroyed.
class release_list {
 public:
  release_list() = default;
  release_list(const release_list&) = delete;
  release_list& operator=(const release_list&) = delete;
  ~release_list() {
    for (const auto& release : releases_) release();
  }

  void add(std::function<void()> release) { releases_.push_back(std::move(release)); }

 private:
  std::vector<std::function<void()>> releases_;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
