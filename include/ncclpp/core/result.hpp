#pragma once

#include <ncclpp/core/access.hpp>
#include <ncclpp/core/errors.hpp>

#include <exception>
#include <optional>
#include <utility>

NCCLPP_BEGIN_NAMESPACE

/// What `try_create` returns: a value, or the error that its constructor would have thrown.
template <class T>
class [[nodiscard]] result {
 public:
  /// Whether there is a value.
  [[nodiscard]] bool has_value() const noexcept { return value_.has_value(); }
  /// Whether there is a value.
  explicit operator bool() const noexcept { return has_value(); }

  /// The value. Throws the error, with its own type, if there is none.
  T& value() & {
    if (!value_) std::rethrow_exception(exception_);
    return *value_;
  }
  /// \copydoc value()&
  const T& value() const& {
    if (!value_) std::rethrow_exception(exception_);
    return *value_;
  }
  /// \copydoc value()&
  T value() && { return std::move(value()); }
  /// \copydoc value()&
  T& operator*() & { return value(); }
  /// \copydoc value()&
  const T& operator*() const& { return value(); }
  /// \copydoc value()&
  T operator*() && { return std::move(value()); }
  /// \copydoc value()&
  T* operator->() { return &value(); }
  /// \copydoc value()&
  const T* operator->() const { return &value(); }

  /// The error, valid while this result lives. Throws usage_error if there is a value.
  [[nodiscard]] const ncclpp::error& error(call_site where = call_site::current()) const {
    if (error_ == nullptr) throw usage_error("this result holds no error", {"error", where});
    return *error_;
  }

 private:
  friend detail::access;

  result() = default;

  /// Calls `make`, and keeps what it returns or the ncclpp::error that it throws.
  template <class Make>
  static result of(Make&& make) {
    result made;
    try {
      made.value_.emplace(std::forward<Make>(make)());
    } catch (const ncclpp::error& thrown) {
      made.exception_ = std::current_exception();
      made.error_ = &thrown;
    }
    return made;
  }

  std::optional<T> value_;
  std::exception_ptr exception_;  // keeps *error_ alive
  const ncclpp::error* error_ = nullptr;
};

NCCLPP_END_NAMESPACE
