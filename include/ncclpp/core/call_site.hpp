#pragma once

#include <ncclpp/core/config.hpp>

NCCLPP_BEGIN_NAMESPACE

/// A place in the caller's source. Functions take one as a defaulted last argument; a wrapper of
/// your own can do the same and pass it on, so that errors name *its* caller.
struct call_site {
  const char* file = "";  ///< The path, as the compiler was given it.
  int line = 0;           ///< From 1, or 0 if unknown.

  /// As a default argument, the place of the call.
  static constexpr call_site current(const char* file = __builtin_FILE(),
                                     int line = __builtin_LINE()) noexcept {
    return {file, line};
  }
};

NCCLPP_END_NAMESPACE
