#pragma once

/// \file
/// The library's version, namespace and symbol visibility.

/// @{
/// The version of ncclpp.
#define NCCLPP_VERSION_MAJOR 0
#define NCCLPP_VERSION_MINOR 2
#define NCCLPP_VERSION_PATCH 0
/// @}

// Each release has an inline namespace of its own, such as v0_2_0. Two releases in one process
// therefore share no symbol, and so no singleton.
#define NCCLPP_JOIN_VERSION(major, minor, patch) v##major##_##minor##_##patch
#define NCCLPP_VERSION_NAME(major, minor, patch) NCCLPP_JOIN_VERSION(major, minor, patch)
#define NCCLPP_BEGIN_NAMESPACE                                                     \
  namespace ncclpp {                                                               \
  inline namespace NCCLPP_VERSION_NAME(NCCLPP_VERSION_MAJOR, NCCLPP_VERSION_MINOR, \
                                       NCCLPP_VERSION_PATCH) {
#define NCCLPP_END_NAMESPACE \
  }                          \
  }

// Marks what all shared libraries of a process must agree on, even under -fvisibility=hidden.
#define NCCLPP_SHARED __attribute__((visibility("default")))

// Each x.ipp holds the function bodies of its x.hpp. By default they are inline, and in every file.
// With NCCLPP_SEPARATE_COMPILATION they are only in the one that defines NCCLPP_IMPLEMENTATION.
#if defined(NCCLPP_IMPLEMENTATION)
#define NCCLPP_DEFINITIONS 1
#define NCCLPP_INLINE
#elif defined(NCCLPP_SEPARATE_COMPILATION)
#define NCCLPP_DEFINITIONS 0
#else
#define NCCLPP_DEFINITIONS 1
#define NCCLPP_INLINE inline
#endif

// NCCL and the driver empty the processor's first caches in every call, so the call path is laid
// out as a few straight pieces. A FLAT function has all that it calls inlined, except what is COLD
// or FLAT itself. Both go on definitions only.
#define NCCLPP_FLAT __attribute__((flatten, noinline))
#define NCCLPP_COLD __attribute__((cold, noinline))
