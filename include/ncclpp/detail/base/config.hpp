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

// The runtime's entry points are declared in team.hpp and job.hpp, and defined in .ipp files. By
// default those are inline. With NCCLPP_SEPARATE_COMPILATION, only the file that defines
// NCCLPP_IMPLEMENTATION includes them.
#if defined(NCCLPP_IMPLEMENTATION)
#undef NCCLPP_NO_RUNTIME
#define NCCLPP_DEFINITIONS 1
#define NCCLPP_INLINE
#elif defined(NCCLPP_SEPARATE_COMPILATION)
#define NCCLPP_DEFINITIONS 0
#else
#define NCCLPP_DEFINITIONS 1
#define NCCLPP_INLINE inline
#endif

// Each NCCL call evicts the caller's code from the processor's first-level cache, so the cost of a
// call depends on how many cache lines it runs through. A FLAT function has everything that it
// calls inlined, except functions that are FLAT or COLD themselves. COLD keeps a rarely used
// function out of its callers. Both go on definitions only. The hints keep the usual path straight.
#define NCCLPP_FLAT __attribute__((flatten, noinline, hot))
#define NCCLPP_COLD __attribute__((cold, noinline))
#define NCCLPP_LIKELY(condition) __builtin_expect(static_cast<bool>(condition), true)
#define NCCLPP_UNLIKELY(condition) __builtin_expect(static_cast<bool>(condition), false)
