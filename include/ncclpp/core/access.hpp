#pragma once

#include <ncclpp/core/config.hpp>

#include <utility>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// The one friend of the public classes, through which the library reaches their private parts.
struct access {
  template <class T, class... Args>
  static T construct(Args&&... args) {
    return T(std::forward<Args>(args)...);
  }

  template <class Result, class Make>
  static Result attempt(Make&& make) {
    return Result::of(std::forward<Make>(make));
  }

  template <class T>
  static auto state(T& object) noexcept -> decltype((object.state_)) {
    return object.state_;
  }

  template <class T>
  static auto location(const T& buffer) noexcept -> decltype(buffer.location_) {
    return buffer.location_;
  }
};

}  // namespace detail
NCCLPP_END_NAMESPACE
