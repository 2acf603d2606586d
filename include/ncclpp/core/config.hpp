#pragma once

/// \file
/// The library's version, namespace and symbol visibility.

/// @{
/// The version of ncclpp.
#define NCCLPP_VERSION_MAJOR 0
#define NCCLPP_VERSION_MINOR 1
#define NCCLPP_VERSION_PATCH 0
/// @}

// The inline namespace keeps releases with different layouts apart in one process.
#define NCCLPP_BEGIN_NAMESPACE \
  namespace ncclpp {           \
  inline namespace v1 {
#define NCCLPP_END_NAMESPACE \
  }                          \
  }

// Marks what all shared libraries of a process must agree on, even under -fvisibility=hidden.
#define NCCLPP_SHARED __attribute__((visibility("default")))

// Keeps the code that builds a message out of the call path.
#define NCCLPP_COLD __attribute__((cold))
