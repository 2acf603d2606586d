#pragma once

#include <ncclpp/core/config.hpp>

#include <type_traits>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// Refers to a lambda for the length of a call, so that the function called need not be a template.
template <class... Args>
class function_ref {
 public:
  template <class Lambda, std::enable_if_t<!std::is_same_v<Lambda, function_ref>, int> = 0>
  function_ref(const Lambda& lambda) noexcept
      : lambda_(&lambda), call_([](const void* self, Args... args) {
          (*static_cast<const Lambda*>(self))(args...);
        }) {}

  void operator()(Args... args) const { call_(lambda_, args...); }

 private:
  const void* lambda_;
  void (*call_)(const void*, Args...);
};

}  // namespace detail
NCCLPP_END_NAMESPACE
