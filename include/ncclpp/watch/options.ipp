#pragma once

#include <ncclpp/watch/options.hpp>

#include <cstdio>
#include <cstdlib>

NCCLPP_BEGIN_NAMESPACE

NCCLPP_INLINE void exit_on_failure(const error& failure) noexcept {
  log_failure(failure);
  (void)std::fflush(stderr);
  // Another thread may hold the lock for ever, and exit() would wait for the stuck kernels.
  if (ftrylockfile(stdout) == 0) (void)std::fflush(stdout);
  std::_Exit(70);
}

NCCLPP_END_NAMESPACE
