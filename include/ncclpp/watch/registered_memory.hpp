#pragma once

#include <ncclpp/core/config.hpp>

NCCLPP_BEGIN_NAMESPACE
namespace detail {

/// A buffer or window that NCCL knows of.
struct registered_memory {
  void* handle = nullptr;
  bool window = false;
};

}  // namespace detail
NCCLPP_END_NAMESPACE
